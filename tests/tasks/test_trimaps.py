"""ViTMatte, which takes each image's trimap as a second file."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import swin_deploy
from swin_deploy import InputError
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.images.depth import Levels
from swin_deploy.images.inputs import as_input, read_input
from swin_deploy.images.opening import WithTrimap
from swin_deploy.images.preprocess import place
from swin_deploy.making.sources.processor_objects import trimap_hints
from swin_deploy.serving.predict.inputs import expand
from swin_deploy.serving.predict.trimaps import with_trimaps
from tests.serving.servers import served
from tests.trained.shapes import scene

IMAGE = scene(1, (50, 90)).image
TRIMAP = Image.fromarray(np.array([0, 128, 255], np.uint8)[scene(1, (50, 90)).classes])


def prepared(source):
    signature = Signature.without_outputs("float32", 4, (64, 96), Batch())
    settings = trimap_hints({}).preprocessing
    image = read_input(source, "a", signature, settings, Levels()).image
    return as_input(place(image, signature, settings)[0], signature, settings)


@pytest.fixture
def images(tmp_path):
    for name, image in {"images/a.png": IMAGE, "images/a.trimap.png": TRIMAP, "trimaps/a.bmp": TRIMAP}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name)
    return tmp_path / "images"


def test_the_pixels_are_the_processors(images):
    (theirs,) = transformers.VitMatteImageProcessorPil()(IMAGE, TRIMAP).pixel_values
    deep = np.asarray(IMAGE).astype(np.uint16) * 257
    for source in (images / "a.png", WithTrimap(IMAGE, TRIMAP.convert("RGB")), WithTrimap(deep, np.asarray(TRIMAP))):
        np.testing.assert_allclose(prepared(source), theirs, atol=1e-5)


@pytest.mark.parametrize(("dtype", "white"), [("uint16", 255), ("uint16", 65535), ("float32", 255), ("float32", 1)])
def test_a_trimaps_white_is_read_from_its_values(dtype, white):
    trimap = (np.asarray(TRIMAP, np.float64) * white / 255).astype(dtype)
    assert np.array_equal(prepared(WithTrimap(IMAGE, trimap)), prepared(WithTrimap(IMAGE, TRIMAP)))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (IMAGE.convert("RGBA"), "needs a trimap"),
        (WithTrimap(IMAGE, TRIMAP.transpose(Image.Transpose.ROTATE_90)), "its trimap 50 by 90"),
        (WithTrimap(IMAGE, np.asarray(TRIMAP) // 127), "values from 0 to 2"),
        (WithTrimap(IMAGE, np.asarray(TRIMAP).astype(np.uint16) * 16), "values from 0 to 4080"),
    ],
)
def test_a_trimap_that_is_absent_or_wrong(source, cause):
    with pytest.raises(InputError, match=cause):
        prepared(source)


def test_each_image_is_paired_with_one_trimap(images):
    folder = images.with_name("trimaps")
    for given, found in ((None, images / "a.trimap.png"), (folder, folder / "a.bmp"), (folder / "a.bmp",) * 2):
        assert [item.trimap for item in with_trimaps(expand([images]), given)] == [str(found)]
    IMAGE.save(images / "b.png")
    for given, cause in ((folder, "no files named b"), (folder / "a.bmp", "one file, and there are 2 images")):
        with pytest.raises(InputError, match=cause):
            with_trimaps(expand([images]), given)


@pytest.mark.thorough
def test_vitmatte_equals_its_library(images, tmp_path, cli):
    torch.manual_seed(0)
    swin = transformers.SwinConfig(
        num_channels=4, embed_dim=16, depths=[2, 1, 1], num_heads=[1, 2, 4], window_size=4, out_features=["stage3"]
    )
    widths = {"hidden_size": 64, "convstream_hidden_sizes": [4, 4, 8], "fusion_hidden_sizes": [8, 8, 8, 4]}
    config = transformers.VitMatteConfig(backbone_config=swin, initializer_range=0.3, **widths)
    model = transformers.VitMatteForImageMatting(config).eval()
    processor = transformers.VitMatteImageProcessorPil()
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    bundle = swin_deploy.export(tmp_path / "model", tmp_path / "b", outputs="model", size="32:64:96", check_data=images)
    assert [stage.status for stage in bundle.manifest.parity.stages if stage.check == "pixels"] == ["passed"]
    with torch.no_grad():
        theirs = model(**processor(IMAGE, TRIMAP, return_tensors="pt")).alphas[0, 0, :50, :90].numpy()
    assert theirs.std() > 0.01
    runner = swin_deploy.load(bundle, threads=1)
    np.testing.assert_allclose(runner.results(IMAGE, trimap=TRIMAP)[0].alpha, theirs, atol=1e-4)
    assert runner.results(images / "a.png", tile=True)[0].alpha.shape == (50, 90)
    (row,) = json.loads(cli("predict", bundle.path, images, "--trimap", tmp_path / "trimaps", "--json").stdout)
    assert row["foreground"] == pytest.approx(theirs.mean(), abs=1e-4)
    cli("compare", bundle.path, bundle.path, "--data", images)
    assert "needs a trimap too" in cli("portable", bundle.path, "--output", tmp_path / "a.onnx", status=2).stderr

    image, trimap = ((images / name).read_bytes() for name in ("a.png", "a.trimap.png"))
    with served(bundle.path, cores=1) as client:
        answer = client.form("/predict", ("a", image), trimap=trimap)
        assert answer.json["foreground"] == pytest.approx(theirs.mean(), abs=1e-4)
        assert client.post("/predict", image).refuses(400, "needs a trimap")
