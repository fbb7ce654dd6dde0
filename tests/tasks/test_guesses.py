"""What export assumes of a model's outputs and inputs is tested against the model, or asked for."""

import json
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

import swin_deploy
from swin_deploy import GateError, InputError
from swin_deploy.bundle.decoding import Cover
from swin_deploy.images.preprocess import normalise
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.loading import load_model
from swin_deploy.making.options import GraphOptions, Overrides
from swin_deploy.making.pipeline.request import parse_request
from swin_deploy.making.sources import load_source
from swin_deploy.making.sources.adapters import merged_tensors
from swin_deploy.making.sources.processor_objects import open_processor
from swin_deploy.making.whole.loader import survey_module
from swin_deploy.making.whole.opening.modules import load_module
from swin_deploy.scoring.class_folders import classes_of
from swin_deploy.tasks.coco import Annotations
from tests.models import hf_swin, randomised, small_swin
from tests.trained import models
from tests.whole.tiny import Tiny, export

AS_IT_IS = {"mean": 0, "std": 1}


def pointwise(function):
    """`function(image)`, to which the Swin adds almost nothing."""
    return Tiny(lambda self, image, scores: function(image + 1e-7 * scores.mean((1, 2, 3), keepdim=True)))


def surveyed(module, **options):
    options = {"size": 32, **options}
    return survey_module(module, GraphOptions.take(options), Overrides.take(options)).loaded


def noise(rows, columns):
    return np.random.RandomState(0).randint(0, 256, (rows, columns, 3), np.uint8)


def two_classes(x):
    return torch.cat([x[:, :1], 1 - x[:, :1]], 1)


def padded(x, step):
    return F.pad(x, (0, -x.shape[3] % step, 0, -x.shape[2] % step))


@pytest.mark.parametrize(
    ("task", "function", "scale"),
    [
        ("image", lambda x: x / 2, "unit"),
        ("image", lambda x: 255 * x, "bytes"),
        ("image", lambda x: 255 - 255 * x, "bytes"),
        ("image", lambda x: 255 * x.mean(1, keepdim=True), "bytes"),
        ("image", lambda x: 2 * x - 1, "signed"),
        ("image", lambda x: 4095 * x, None),
        ("image", lambda x: (x - 0.45) / 0.22, None),
        ("matte", lambda x: 255 * x[:, :1], "bytes"),
        ("matte", lambda x: 2 * x[:, :1] - 1, "signed"),
        ("matte", lambda x: 100 * x[:, :1], None),
        ("matte", lambda x: 20 * (x[:, :1] - x[:, 1:2] - 0.6).relu() - 0.2 - 4 * (x[:, 1:2] > 0.99), "logits"),
        ("segmentation", lambda x: 0.4 * x[:, :1] - 0.2, "logits"),
        ("regions", lambda x: x, "unit"),
        ("regions", lambda x: x - 0.1, "logits"),
    ],
)
def test_the_scale_is_found_or_asked_for(task, function, scale):
    model = pointwise(lambda x: function(x.clamp(0, 1)))
    if scale:
        assert surveyed(model, task=task, **AS_IT_IS).decoding.scale == scale
    else:
        with pytest.raises(InputError, match="State it with --output-scale"):
            surveyed(model, task=task, **AS_IT_IS)


@pytest.mark.parametrize(
    ("size", "function", "cover"),
    [
        (32, lambda x: x[..., 4:-4, 4:-4], Cover(1, (4, 4), 4)),
        (32, lambda x: x[..., 8:-8, 8:-8], Cover(1, (8, 8), 8)),
        (32, lambda x: F.avg_pool2d(F.avg_pool2d(x, 2), 3, 1), Cover(2, (2, 2), 2)),
        (36, lambda x: F.avg_pool2d(padded(x, 16), 4), Cover(4, (0, 0), 0)),
        ("16:32:48", lambda x: padded(x, 16), Cover(1, (0, 0), 0)),
        (32, lambda x: F.pad(x, (4, 4, 4, 4)), Cover(1, (-4, -4), 0)),
        (34, lambda x: F.avg_pool2d(x, 4), None),
        (34, lambda x: F.avg_pool2d(x, 4, ceil_mode=True), None),
        (32, lambda x: F.interpolate(x, 28, mode="bilinear"), None),
    ],
)
def test_a_map_is_found_on_its_input(size, function, cover):
    model = pointwise(lambda x: function(two_classes(x)))
    assert surveyed(model, task="segmentation", size=size, **AS_IT_IS).decoding.cover == cover


@pytest.mark.parametrize(("kernel", "cover"), [(1, None), (3, Cover(4, (4, 4), 4))])
def test_the_map_of_a_seeded_model_is_found(kernel, cover):
    model = Tiny(lambda self, image, scores: self.last(scores.permute(0, 3, 1, 2)))
    model.last = randomised(nn.Conv2d(4, 4, kernel))
    assert surveyed(model, task="segmentation", size=64).decoding.cover == cover


def test_a_mask_without_its_border_is_placed_whole_and_in_tiles(tmp_path):
    model = pointwise(lambda x: two_classes(x)[..., 4:-4, 4:-4])
    runner = swin_deploy.load(export(model, tmp_path, task="segmentation", **AS_IT_IS))
    image = noise(70, 51)
    dark = image[..., 0] < 128
    np.testing.assert_array_equal(runner.results(image, tile=True)[0].classes, dark)
    whole = runner.results(image[:32, :32])[0].classes
    np.testing.assert_array_equal(whole, np.pad(dark[4:28, 4:28].astype(int), 4, constant_values=255))


def test_a_picture_from_0_to_255_without_its_border_is_restored(tmp_path):
    model = pointwise(lambda x: 255 * F.interpolate(x, scale_factor=2)[..., 4:-4, 4:-4])
    image = noise(70, 51)
    (picture,) = swin_deploy.load(export(model, tmp_path, task="image")).results(image)
    np.testing.assert_array_equal(picture.pixels, image.repeat(2, 0).repeat(2, 1))


def test_regions_overlap_in_tiles_and_in_their_file(cli, tmp_path):
    bundle = export(pointwise(lambda x: 8 * x - 4), tmp_path, task="regions", labels=["r", "g", "b"], **AS_IT_IS)
    stage = [stage for stage in bundle.manifest.parity.stages if stage.check == "task"][-1]
    assert (stage.measures["lowest_iou"], stage.measures["iou_of_g"]) == (100, 100)
    image = noise(70, 51)
    Image.fromarray(image).save(tmp_path / "a.png")
    cli("predict", bundle.path, tmp_path / "a.png", "--tile", "--save", tmp_path / "out", "--overlay")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a.tif"), image.transpose(2, 0, 1) > 127)


def test_tiles_of_relative_depth_share_one_scale(tmp_path):
    model = pointwise(lambda x: (x[:, 0] - x[:, 0].mean()) / x[:, 0].std())
    image = noise(70, 90) // 8 + np.arange(0, 180, 2, np.uint8)[:, None]
    (result,) = swin_deploy.load(export(model, tmp_path, task="depth")).results(image, tile=True)
    assert np.corrcoef(result.depth.ravel(), image[..., 0].ravel())[0, 1] > 0.9999


def test_a_model_of_volumes_is_not_taken_for_one_of_pictures():
    with pytest.raises(InputError, match="DEPTHxHEIGHTxWIDTH"):
        surveyed(nn.Sequential(nn.Conv3d(1, 4, 3, padding=1)))


def holding(applies=False, **attributes):
    class Holder(Tiny):
        def forward(self, image):
            return super().forward((image - self.mean) / self.std if applies else image)

    model = Holder()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    ("attributes", "mean", "std"),
    [
        ({"mean": [0.1, 0.2, 0.3], "std": [0.25] * 3}, 0.1, 0.25),
        (
            {"pixel_mean": nn.Buffer(torch.full((3, 1, 1), 102.0)), "pixel_std": nn.Buffer(torch.full((3,), 51.0))},
            0.4,
            0.2,
        ),
        ({"data_preprocessor": SimpleNamespace(mean=[102] * 3, std=[51] * 3)}, 0.4, 0.2),
        ({"applies": True, "mean": 0.1, "std": 0.2}, 0, 1),
        ({"mean": 40.0, "std": 12.0}, 0.485, 0.229),
    ],
)
def test_statistics_that_a_module_holds_are_applied_once(attributes, mean, std):
    settings = surveyed(holding(**attributes)).preprocessing
    assert (settings.mean[0], settings.std[0]) == pytest.approx((mean, std))


def test_a_detectors_labels_must_start_at_its_background():
    def boxes(self, image, scores):
        rows = scores.reshape(-1, 4)[:3]
        return {"boxes": rows, "scores": rows[:, 0].sigmoid(), "labels": rows.argmax(1)}

    model = Tiny(boxes)
    model.predictor = FastRCNNPredictor(4, 3)
    assert surveyed(model, task="detection", labels=["background", "cat", "dog"]).decoding.form == "boxes"
    with pytest.raises(InputError, match="2 labels, and the detector has 3"):
        surveyed(model, task="detection", labels=["cat", "dog"])


def test_statistics_in_a_checkpoint_are_used(tmp_path):
    state = {f"swin.{key}": tensor for key, tensor in small_swin().state_dict().items()}
    torch.save(
        state | {"pixel_mean": torch.full((3, 1, 1), 102), "pixel_std": torch.full((3, 1, 1), 51)}, tmp_path / "a.pth"
    )
    checkpoint = load_source(tmp_path / "a.pth")
    assert (checkpoint.spec.preprocessing.std, checkpoint.head_problem) == ((0.2, 0.2, 0.2), None)


def test_statistics_for_bgr_are_applied_in_that_order():
    loaded = surveyed(holding(img_norm_cfg={"mean": [104, 117, 123], "std": [1, 1, 1], "to_rgb": False}))
    red = normalise(np.array([[[[255, 0, 0]]]]), loaded.preprocessing)
    np.testing.assert_allclose(red.ravel(), [-104, -117, 132], atol=0.01)


def test_statistics_for_bgr_never_swap_a_pictures_colours():
    with pytest.raises(InputError, match="blue, green and red"):
        surveyed(holding(img_norm_cfg={"mean": [104, 117, 123], "std": [1, 1, 1], "to_rgb": False}), task="image")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A segmenter's folder and a classifier's, for a test to put a processor in."""
    root = tmp_path_factory.mktemp("processors")
    models.trained("upernet").save_pretrained(root / "whole")
    config = transformers.SwinConfig(embed_dim=16, depths=[1], num_heads=[1], window_size=4, image_size=32)
    transformers.SwinForImageClassification(config).save_pretrained(root / "classifier")
    return root


def with_processor(folder, family, **config):
    config = {"image_processor_type": f"{family}ImageProcessor", "size": {"height": 32, "width": 32}, **config}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("ranged", [False, True])
@pytest.mark.parametrize(("kind", "load"), [("whole", load_module), ("classifier", load_source)])
@pytest.mark.parametrize(
    ("family", "config", "step"),
    [
        ("MobileViT", {}, "do_flip_channel_order"),
        ("DPT", {"keep_aspect_ratio": True}, "keep_aspect_ratio"),
        ("DPT", {"do_pad": True, "size_divisor": 24}, "do_pad"),
        ("Own", {"gamma": 2.2}, "gamma"),
    ],
)
def test_a_step_that_is_not_reproduced_is_refused(family, config, step, kind, load, ranged, folders):
    with pytest.raises(InputError, match=f"sets {step}, which"):
        load(with_processor(folders / kind, family, **config), Overrides(), ranged=ranged)


def test_a_classifiers_processor_is_run_if_it_may_do_more_than_it_says(folders, tmp_path):
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    with pytest.raises(GateError, match="levels from LevitImageProcessor"):
        swin_deploy.export(with_processor(folders / "classifier", "Levit", **sizes), tmp_path / "bundle")


def test_the_older_name_of_do_reduce_labels_is_read():
    assert open_processor({"image_processor_type": "SegformerImageProcessor", "reduce_labels": True})[0].reduce_labels


@pytest.mark.parametrize(("size", "before", "origin"), [(41, 0, 0), (45, 0, 0), ("24:32:40", 0, 0), (42, 3, -3)])
def test_a_map_that_overhangs_its_input_starts_where_the_models_padding_does(size, before, origin):
    """Strided convolutions look off centre, by more than the map overhangs."""
    downs = [nn.Conv2d(3, 3, 3, 2, 1) for _ in range(3)]
    layers = randomised(nn.Sequential(*downs, nn.Conv2d(3, 128, 3, 1, 1), nn.PixelShuffle(8)))
    model = pointwise(lambda x: layers(F.pad(x, [0 if x.shape[2] % 8 == 0 else before] * 4)))
    cover = surveyed(model, task="segmentation", size=size).decoding.cover
    assert cover == Cover(1, (origin, origin), 0)


@pytest.mark.slow
def test_mask2former_gets_a_task_only_from_evidence():
    model = models.trained("mask2former")
    assert surveyed(model, size=64).decoding is None  # It was trained for instances.
    assert surveyed(models.mask2former().eval(), size=64).task == "segmentation"
    model.config.id2label = {0: "sky", 1: "car", 2: "person"}
    assert load_module(model, Overrides()).task == "segmentation"
    model.config.name_or_path = "facebook/mask2former-swin-tiny-coco-instance"
    assert load_module(model, Overrides()).task == "instances"


def test_an_adapters_weights_are_not_passed_over_for_want_of_its_config(tmp_path):
    hf_swin(depths=[1], num_heads=[1]).save_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(InputError, match="has an adapter"):
        load_module(tmp_path, Overrides())


def test_trials_run_on_the_users_images_if_the_model_refuses_synthetic_ones(tmp_path):
    def only_dark(image):
        assert image.max() < 0.3
        return image[:, :1]

    (tmp_path / "images").mkdir()
    for seed in range(2):
        Image.fromarray(dead_leaves(seed, (40, 52), 3) // 4).save(tmp_path / "images" / f"{seed}.png")
    options = {"outputs": "model", "size": 32, "task": "matte", **AS_IT_IS}
    request = parse_request(options)
    arguments = (pointwise(only_dark), request.graph, request.overrides, request.recipe, None)
    with pytest.raises(InputError, match="forward pass fails"):
        load_model(*arguments)
    bundle = swin_deploy.export(arguments[0], tmp_path / "bundle", check_data=tmp_path / "images", **options)
    assert bundle.manifest.decoding.scale == "unit"


def test_an_upscaler_that_minds_tiles_is_tried_in_them():
    model = pointwise(lambda x: x + 5 * (x.mean() - 0.45))
    model.minds_tiles = True
    model.img_size = 32
    with pytest.raises(InputError, match="looks far across a picture"):
        surveyed(model, task="image", size=None, output_scale="unit")


def test_an_adapter_whose_base_was_changed_at_random_is_refused():
    with pytest.raises(InputError, match="pissa_niter_4"):
        merged_tensors({}, {}, {"peft_type": "LORA", "init_lora_weights": "pissa_niter_4"})


def test_class_folders_match_exactly_before_loosely():
    folders = ["a", "A", unicodedata.normalize("NFD", "é"), "B_c"]
    images = [Path("root", folder, "x.png") for folder in folders]
    assert classes_of(images, Path("root"), 5, ["b c", "A", "É", "a", "é"])[0] == [3, 1, 4, 0]


@pytest.mark.parametrize(
    ("labels", "names", "categories"),
    [
        (["a", "A"], ["A", "a"], {0: 3, 1: 1}),
        (["cat", "sofa", "tv"], ["cat", "couch", "tv"], {0: 1, 1: 3, 2: 5}),
        (["tv", "sofa", "pottedplant"], ["potted plant", "couch", "tv"], {0: 5, 2: 1}),
        (["é", "x"], ["x", unicodedata.normalize("NFD", "é")], {0: 3, 1: 1}),
    ],
)
def test_coco_categories_and_files(labels, names, categories, tmp_path):
    listed = [{"id": 2 * index + 1, "name": name} for index, name in enumerate(names)]
    images = [{"id": 7, "file_name": unicodedata.normalize("NFD", "é/é.png")}]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "categories": listed}))
    annotations = Annotations(tmp_path / "coco.json")
    assert (annotations.categories_of(labels)[0], annotations.image_ids(["data/é/é.png"])) == (categories, [7])
