"""The pixels and labels of image taggers: BGR, a padded square, a colour under transparency, and a table of tags."""

import json

import numpy as np
import onnxruntime
import pytest
import tifffile
from PIL import Image

import swin_deploy
from swin_deploy import InputError
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.images.decode import read_for_model
from swin_deploy.images.preprocess import place, resize
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.options import Overrides
from swin_deploy.making.sources.labels import read_labels
from swin_deploy.making.sources.preprocessing import overridden
from swin_deploy.making.sources.transform_reading import as_in_transform
from swin_deploy.measuring.comparing.interface import interface_changes
from tests.whole.tiny import Tiny, assert_right, export

COLOUR = (250, 114, 10)
SHARES = tuple(level / 255 for level in COLOUR)
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
SIGNATURE = Signature.without_outputs("float32", 3, (32, 32), Batch())
FLAGS = {"resize": "square", "background": "#fa720a", "channel_order": "bgr", "mean": MEAN, "std": STD}


def squared(image, size=(32, 32), method=Image.BICUBIC):
    side = max(image.size)
    canvas = Image.new("RGB", (side, side), COLOUR)
    canvas.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return canvas.resize(size[::-1], method)


def flattened(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, COLOUR), image.convert("RGBA")).convert("RGB")


def normalised(image):
    return ((np.asarray(image) / 255 - MEAN) / STD).transpose(2, 0, 1).astype(np.float32)


def tagger(image):
    return normalised(squared(flattened(image)))[::-1].copy()


def sticker(size=(41, 70)):
    return Image.fromarray(dead_leaves(3, size, 4))


@pytest.mark.parametrize("size", [(41, 70), (70, 41), (9, 20), (32, 32), (1, 300), (2100, 2000)])
@pytest.mark.parametrize("method", ["bicubic", "lanczos"])
def test_a_square_has_pillows_pixels(size, method):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    settings = Preprocessing("square", interpolation=method, fill=SHARES)
    assert np.array_equal(resize(image, (32, 48), settings), squared(image, (32, 48), Image.Resampling[method.upper()]))


def test_a_square_says_where_the_image_lies():
    pixels, placement = place(Image.new("RGB", (128, 64)), SIGNATURE, Preprocessing("square", fill=(1, 1, 1)))
    assert (placement.scaled, placement.offset) == ((16, 32), (8, 0))
    assert np.flatnonzero(pixels[:, 0, 0] < 128).tolist() == list(range(8, 24))
    with pytest.raises(InputError, match="too long"):
        place(Image.new("RGB", (1, 50000)), SIGNATURE, Preprocessing("square"))


@pytest.mark.parametrize("form", ["RGBA", "LA", "P", "16 bits"])
def test_transparency_lies_on_the_background(form, tmp_path):
    image = sticker().convert(form) if form.isupper() else sticker()
    source = image
    if form == "16 bits":
        source = tmp_path / "a.tif"
        tifffile.imwrite(source, np.asarray(image).astype(np.uint16) * 257, photometric="rgb", extrasamples=[2])
    ours = np.asarray(read_for_model(source, "", 3, None, background=SHARES).image)
    np.testing.assert_allclose(ours / (257 if form == "16 bits" else 1), flattened(image), atol=1)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (tagger, {"resize": "square", "bgr": True, "fill": SHARES, "background": SHARES}),
        (lambda image: normalised(squared(image.convert("RGB"), method=Image.BOX)), {"background": None, "bgr": False}),
        (lambda image: normalised(image.resize((32, 32)))[::-1], {"resize": "squash", "bgr": True, "fill": None}),
    ],
)
def test_the_settings_are_worked_out_from_a_transform(transform, expected):
    settings = as_in_transform(Preprocessing(), transform, SIGNATURE, Overrides())
    for name, value in (expected | {"mean": MEAN, "std": STD}).items():
        assert getattr(settings, name) == pytest.approx(value, abs=1e-5), name


@pytest.mark.parametrize("black", [None, (0, 0, 0)])
def test_resizing_before_dropping_alpha_is_no_background(black):
    def transform(image):
        image = image.convert("RGBA").resize((32, 32))
        if black:
            image = Image.alpha_composite(Image.new("RGBA", image.size, black), image)
        return normalised(image.convert("RGB"))

    assert as_in_transform(Preprocessing(), transform, SIGNATURE, Overrides()).background == black


def test_a_flag_wins_over_the_transform():
    assert not as_in_transform(Preprocessing(), tagger, SIGNATURE, Overrides(channel_order="rgb")).bgr


@pytest.mark.parametrize(
    ("flags", "channels", "cause"),
    [
        ({"pad_colour": "255,255,255"}, 3, "from 0 to 1"),
        ({"background": "whitish"}, 3, "unknown color"),
        ({"background": "red"}, 1, "3 numbers for 1"),
        ({"channel_order": "bgr"}, 4, "three channels"),
    ],
)
def test_colours_that_cannot_apply(flags, channels, cause):
    with pytest.raises(InputError, match=cause):
        overridden(Preprocessing(), channels, Overrides.take(flags), [])


@pytest.mark.slow
def test_a_tagger_from_its_transform_and_from_flags(checkpoint_file, bundles, cli, tmp_path):
    found = swin_deploy.export(checkpoint_file, tmp_path / "found", size=32, transform=tagger)
    given = swin_deploy.export(checkpoint_file, tmp_path / "given", size=32, input_type="uint8", **FLAGS)
    assert (found.manifest.format_version, given.manifest.format_version) == (7, 7)
    runner = swin_deploy.load(found)
    wanted = runner.run(tagger(sticker())[None])["logits"]
    np.testing.assert_allclose(runner.predict(sticker())["logits"], wanted, atol=2e-3)
    np.testing.assert_allclose(swin_deploy.load(given).predict(sticker())["logits"], wanted, atol=2e-3)

    file = tmp_path / "tagger.onnx"
    cli("portable", found.path, "--output", file)
    session = onnxruntime.InferenceSession(file)
    assert json.loads(session.get_modelmeta().custom_metadata_map["background"]) == list(COLOUR)
    (probabilities,) = session.run(None, {"image": np.asarray(flattened(sticker()))})
    np.testing.assert_allclose(probabilities, runner.results(sticker())[0].probabilities, atol=2e-3)

    changes = {change.what: change.breaks for change in interface_changes(found.manifest, bundles().manifest)}
    assert [changes[f"preprocessing {name}"] for name in ("bgr", "fill", "background")] == [True, False, False]
    report = swin_deploy.verify(bundles(), transform=tagger, data=_folder(tmp_path))
    assert "--channel-order bgr --pad-colour 0.9804,0.4471,0.0392 --background 0.9804" in report.failures[0].detail
    assert "--resize square" in report.failures[0].detail


def _folder(root):
    (root / "images").mkdir()
    sticker().save(root / "images/a.png")
    return root / "images"


@pytest.mark.thorough
def test_a_whole_model_takes_bgr_in_tiles_and_from_bytes(tmp_path):
    def build():
        return Tiny(lambda self, image, scores: image[:, :2] + 1e-7 * scores.mean())

    options = {"task": "segmentation", "channel_order": "bgr", "background": "blue", "mean": 0, "std": 1}
    bundle = export(build(), tmp_path, input_type="uint8", **options)
    pixels = np.zeros((50, 70, 4), np.uint8)
    pixels[..., 1] = 200
    pixels[:, 30:, 3] = 255
    (mask,) = swin_deploy.load(bundle).results(Image.fromarray(pixels), tile=True)
    assert np.array_equal(mask.classes, pixels[..., 3] > 0)
    bundle = export(Tiny(), tmp_path, transform=tagger)
    assert bundle.manifest.preprocessing.bgr
    assert_right(bundle, Tiny)
    with pytest.raises(InputError, match="--pad-colour has no effect"):
        export(Tiny(), tmp_path, pad_colour="white")


@pytest.mark.parametrize(
    "text",
    [
        'tag_id,name,category,count\n9999,"b, c",9,3\n470,a,0,2\n5120,;d,0,1\n',
        'Tags\n\nID;Label;Notes;\n1;"b, c";;\n2;a;x;\n3;";d";y;\n;;;\n',
        "label\tname\tcolour\n0\tb, c\tred\n1\ta\tblue\n2\t;d\tred\n",
        'name,count\n"b, c",300\na,7\n;d,7\n',
        'name,count\n"b, c",2\na,0\n;d,1\n',
        'name,notes\n"b, c",\na,\n;d,rare\n',
        'id,class_name\n17,"b, c"\n900,a\n25,;d\n',
    ],
)
def test_a_table_is_read_in_row_order(text, tmp_path):
    (tmp_path / "tags.csv").write_text(text)
    assert read_labels(tmp_path / "tags.csv") == ("b, c", "a", ";d")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,name,count\n1,b,5\n0,a,9\n", "'id' gives the classes another order"),
        ("name,count,trainId\nb,5,2\na,9,1\n", "'trainId' gives the classes another order"),
        ("code,name,colour\n1,b,red\n0,a,blue\n", "'code' gives the classes another order"),
        ("id,name,count\n1,b,5\n0,a,9\n255,void,7\n", "'id' gives the classes another order"),
        ("name,label,count\nb,x,5\na,y,9\n", "both 'name' and 'label'"),
        ("id,name,count\n0,a,5\n1,,9\n", "line 3 has an empty name"),
        ("id,name,count\n0,a,5\n1,b,c,9\n2,d,1\n", "line 3 has more cells"),
    ],
)
def test_a_table_that_is_in_doubt(text, cause, tmp_path):
    (tmp_path / "tags.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_labels(tmp_path / "tags.csv")
