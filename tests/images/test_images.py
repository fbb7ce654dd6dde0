import numpy as np
import pytest
import timm.data
import torchvision
import transformers
from PIL import Image

from swin_deploy.errors import InputError
from swin_deploy.images.files import find_images, open_image
from swin_deploy.images.preprocess import normalise, resize
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.values.spec import Preprocessing
from tests.models import hf_swin, load, saved, timm_swin, torchvision_swin

PICTURE = Image.fromarray(dead_leaves(0, (30, 44), 3))
GRAY = PICTURE.convert("L")


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("gray.PNG", GRAY.save, GRAY),
        ("cmyk.tif", PICTURE.convert("CMYK").save, PICTURE),
        ("alpha.png", PICTURE.convert("RGBA").save, PICTURE),
        ("palette.png", lambda path: PICTURE.quantize().save(path, transparency=bytes([9, 99])), PICTURE.quantize()),
        ("deep.png", Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257).save, GRAY),
        ("deep.tiff", Image.fromarray((np.asarray(GRAY).astype(np.uint16) * 257).astype(">u2")).save, GRAY),
        ("turned.png", turned, PICTURE),
    ],
)
def test_image_kinds(name, write, expected, tmp_path):
    write(tmp_path / name)
    np.testing.assert_array_equal(open_image(find_images(tmp_path)[0], 3), expected.convert("RGB"))


def test_folders_as_people_keep_them(tmp_path):
    for name in ("a/b/1.JPG", "a/._1.JPG", "2.jpeg", "notes.txt", "Thumbs.db", ".cache/3.png", "dir.png/4.webp"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert [str(path.relative_to(tmp_path)) for path in find_images(tmp_path)] == [
        "2.jpeg",
        "a/b/1.JPG",
        "dir.png/4.webp",
    ]
    with pytest.raises(InputError, match=r"Cannot read the image .*2\.jpeg"):
        open_image(tmp_path / "2.jpeg", 3)


def theirs_and_ours(library, folder):
    if library == "timm":
        settings = timm.data.resolve_data_config(timm.get_pretrained_cfg("swin_tiny_patch4_window7_224").to_dict())
        return timm.data.create_transform(**settings), load(saved(timm_swin(), folder / "m.pth"))
    if library == "torchvision":
        return torchvision.models.Swin_T_Weights.DEFAULT.transforms(), load(torchvision_swin())
    if library == "squashed":
        processor = transformers.ViTImageProcessorPil(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4], resample=3)
    else:
        processor = transformers.BitImageProcessorPil(size={"shortest_edge": 256})
    hf_swin().save_pretrained(folder)
    processor.save_pretrained(folder)
    return lambda image: processor(image)["pixel_values"][0], load(folder)


@pytest.mark.parametrize("library", ["timm", "torchvision", "squashed", "cropped"])
def test_preprocessing_is_the_sources_own(library, tmp_path):
    transform, checkpoint = theirs_and_ours(library, tmp_path)
    settings = checkpoint.spec.preprocessing
    for size in ((375, 500), (333, 251), (100, 101), (224, 224)):
        image = Image.fromarray(dead_leaves(1, size, 3))
        ours = normalise(resize(image, (224, 224), settings)[None], settings)[0]
        np.testing.assert_allclose(ours, transform(image), atol=1e-5)


def test_fit_pads_with_zeros_after_normalisation():
    settings = Preprocessing("fit")
    tensor = normalise(resize(PICTURE, (64, 88), settings)[None], settings)[0]
    assert tensor[:, 59].any()
    assert not tensor[:, 60:].any()
