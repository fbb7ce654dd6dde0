"""A whole model is fed what its processor gives, and what is assumed without one is true."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

import swin_deploy
from swin_deploy import GateError, InputError
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.images import preprocess
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.options import GraphOptions, Overrides
from swin_deploy.making.sources.preprocessing import overridden
from swin_deploy.making.sources.processor_objects import open_processor
from swin_deploy.making.whole.loader import survey_module
from swin_deploy.making.whole.opening.modules import load_module
from tests.networks import Restorer, seeded
from tests.trained import models
from tests.trained.shapes import scene
from tests.whole.tiny import Tiny, export

SHAPES = [(100, 133), (141, 60), (40, 50), (77, 77)]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Donut", {"size": [48, 64]}),
        ("Donut", {"size": {"height": 64, "width": 48}, "do_align_long_axis": True, "resample": 3}),
        ("Swin2SR", {"pad_size": 16}),
        ("Mask2Former", {"size": {"shortest_edge": 72, "longest_edge": 160}}),
        ("Mask2Former", {"size": 72, "max_size": 160}),
        ("Mask2Former", {"size": {"height": 50, "width": 70}}),
        ("Segformer", {"size": 48}),
        ("DPT", {"size": 50, "ensure_multiple_of": 16}),
        ("GroundingDino", {"size": {"shortest_edge": 64, "longest_edge": 100}}),
    ],
)
def test_our_pixels_are_the_processors(family, config):
    config = {"image_processor_type": f"{family}ImageProcessor", **config}
    hints, _ = open_processor(config)
    assert (hints.inexact, hints.guesses) == (None, ())
    settings = overridden(hints.preprocessing, 3, Overrides(), [])
    processor = getattr(transformers, f"{family}ImageProcessorPil").from_dict(config)
    for shape in SHAPES:
        image = Image.fromarray(dead_leaves(0, shape, 3))
        theirs = processor(image)["pixel_values"][0]
        # The size that the export would choose, and where that varies, the one size that this image gets.
        for size in {hints.sizes or hints.size or theirs.shape[1:], theirs.shape[1:]}:
            ours = preprocess.prepare(image, Signature.without_outputs("float32", 3, size, Batch()), settings)
            np.testing.assert_allclose(preprocess.normalise(ours[None], settings)[0], theirs, atol=1e-5)


def test_the_gate_compares_with_the_folders_processor(trained_bundles, tmp_path, monkeypatch):
    parity = trained_bundles("swin2sr").manifest.parity
    assert [stage.status for stage in parity.stages if stage.check == "pixels"] == ["passed"]
    monkeypatch.setattr(preprocess, "padded", lambda pixels, size, _: np.zeros((*size, 3)))
    with pytest.raises(GateError, match="levels from Swin2SRImageProcessor"):
        export(models.source("swin2sr", tmp_path), tmp_path, size=8)


@pytest.mark.slow
def test_a_processor_that_keeps_each_shape_gets_a_range(tmp_path):
    model = models.trained("upernet")
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 64})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "source")
    bundle = swin_deploy.export(tmp_path / "source", tmp_path / "bundle", outputs="model")
    assert (str(bundle.manifest.signature.sizes), bundle.manifest.source.guesses) == ("32x32:48x64:64x64", ())
    image = scene(0, (130, 70)).image
    np.testing.assert_allclose(swin_deploy.load(bundle).preprocess(image), processor(image)["pixel_values"], atol=1e-5)


class Inside(Tiny):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def forward(self, image):
        return super().forward(self.first(image))


def mean_shift():
    layer = nn.Conv2d(3, 3, 1)
    layer.weight.data = torch.eye(3)[..., None, None]
    layer.bias.data = torch.full((3,), -114.0)
    return layer


def surveyed(module, **options):
    options = {"size": 16, **options}
    return survey_module(module, GraphOptions.take(options), Overrides.take(options)).loaded


@pytest.mark.parametrize(
    ("build", "options", "mean", "std", "assumed"),
    [
        (Tiny, {}, 0.485, 0.229, "the mean is 0.485,0.456,0.406 and the std is 0.229,0.224,0.225, as for ImageNet"),
        (Tiny, {"mean": 0.5}, 0.5, 0.229, "the std is 0.229,0.224,0.225, as for ImageNet (--std)"),
        (Tiny, {"mean": 0.5, "std": 0.5}, 0.5, 0.5, None),
        (
            lambda: Inside(transforms.Normalize(0.45, 0.2)),
            {},
            0,
            1,
            "the mean is 0 and the std is 1, as the model norm",
        ),
        (lambda: Inside(mean_shift()), {}, 0, 1 / 255, "the mean is 0 and the std is 0.003922, as the model norm"),
        (lambda: models.trained("swinir"), {}, 0, 1, "the mean is 0 and the std is 1"),
        (
            lambda: seeded(Restorer),
            {"task": "image"},
            0,
            1,
            "the mean is 0 and the std is 1, as a model that gives a pic",
        ),
    ],
)
def test_the_normalisation_that_is_assumed_is_the_one_that_is_used(build, options, mean, std, assumed):
    loaded = surveyed(build(), **options)
    assert (loaded.preprocessing.mean[0], loaded.preprocessing.std[0]) == (mean, std)
    said = [guess[: len(assumed or "")] for guess in loaded.guesses if "--std" in guess]
    assert said == ([assumed] if assumed else [])


def test_an_upscaler_with_no_task_is_known_by_its_pictures():
    model = seeded(Restorer)
    for parameter in model.last.parameters():
        parameter.data *= 0.01
    assert surveyed(model).preprocessing.std == (1, 1, 1)
    assert surveyed(model, task="image", mean=0.5, std=0.5).decoding.scale == "input"


def test_a_transform_states_the_normalisation(tmp_path):
    transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    manifest = export(Tiny(), tmp_path, transform=transform).manifest
    assert (manifest.preprocessing.mean, manifest.preprocessing.std) == ((0, 0, 0), (1, 1, 1))


class Wrapped(nn.Module):
    def __init__(self, white):
        super().__init__()
        self.detector = models.trained("mask_rcnn")
        self.white = white

    def forward(self, image):
        return self.detector(image / self.white)


@pytest.mark.parametrize("white", [1, 255])
def test_a_detector_inside_a_module_gets_its_own_sizes_and_the_modules_pixels(white):
    loaded = surveyed(Wrapped(white), task="detection", size=None)
    assert (loaded.size, loaded.preprocessing.resize) == ((64, 96), "edges")
    assert loaded.preprocessing.std == (1 / white,) * 3


def test_cocos_labels_are_assumed_only_if_none_are_given():
    model = models.trained("mask_rcnn")
    model.roi_heads.box_predictor = FastRCNNPredictor(32, 91)
    assert load_module(model, Overrides()).guesses == ("the 91 classes are COCO's (--labels)",)
    assert load_module(model, Overrides.take({"labels": tuple(map(str, range(91)))})).guesses == ()


def test_an_upscaler_that_is_resized_gives_tensors_unless_its_task_was_asked_for():
    loaded = surveyed(models.trained("swin2sr"), resize="squash")
    assert (loaded.decoding, loaded.preprocessing.resize) == (None, "squash")


@pytest.mark.parametrize(("highest", "scale"), [(1.05, "unit"), (4.0, "logits")])
def test_alpha_that_overshoots_is_not_taken_for_logits(highest, scale):
    model = Tiny(lambda self, image, scores: highest * scores[..., 0].abs() / scores[..., 0].abs().max())
    assert surveyed(model, task="matte").decoding.scale == scale


def two_maps(self, image, scores):
    return {"fine": scores.permute(0, 3, 1, 2), "coarse": scores.permute(0, 3, 1, 2)[..., ::2, ::2], "note": "text"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "segmentation", "keep": "fine,coarse"}, "Each of fine, coarse could be"),
        ({"task": "depth", "keep": "fine"}, "with one channel. The model gives fine 4x4x4"),
        ({"task": "detection", "keep": "fine"}, "boxes, scores and labels"),
        ({"task": "segmentation", "keep": "fine", "labels": ("a", "b")}, "2 labels, and the model has 4 classes"),
        ({"keep": "logits"}, "outputs are fine, coarse, note"),
        ({}, "note is a str"),
        ({"task": "image", "resize": "squash"}, "never resizes"),
        ({"prompt": "a cat."}, "takes input_ids"),
    ],
)
def test_outputs_that_do_not_suit_the_task_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        surveyed(Tiny(two_maps), **options)


def test_scores_with_their_classes_last_are_refused():
    with pytest.raises(InputError, match=r"classes x rows x columns\. The model gives output 5x5x4"):
        surveyed(Tiny(lambda self, image, scores: scores), task="segmentation", size=20)


def test_keep_prunes_the_graph(tmp_path):
    model = Tiny(lambda self, image, scores: {"kept": scores.mean((1, 2)), "dropped": scores.sin()})
    bundle = export(model, tmp_path, keep="kept")
    assert b"Sin" not in (bundle.path / "model.onnx").read_bytes()
    assert swin_deploy.verify(bundle, model=model).passed
    assert json.loads((bundle.path / "manifest.json").read_text())["format_version"] == 5


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_an_upscalers_file_runs_no_code_and_gives_its_average(tmp_path):
    state = models.trained("swinir").state_dict()
    zeros = {name: 0 * tensor if name == "conv_first.bias" else tensor for name, tensor in state.items()}
    torch.save({"params": zeros, "params_ema": state, "extra": Trap(tmp_path / "ran")}, tmp_path / "4x.pth")
    loaded = surveyed(tmp_path / "4x.pth", task="image")
    assert loaded.module.model.conv_first.bias.any()
    assert "EMA weights" in loaded.guesses[0]
    assert not surveyed(tmp_path / "4x.pth", task="image", weights="raw").module.model.conv_first.bias.any()
    assert not (tmp_path / "ran").exists()
    torch.save({"weight": torch.ones(3)}, tmp_path / "other.pth")
    with pytest.raises(InputError, match="knows no such network"):
        surveyed(tmp_path / "other.pth", task="image")
