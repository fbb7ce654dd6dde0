"""Each task against its library's own processor, model and post-processing."""

import io
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import spandrel
import torch
import transformers
from PIL import Image
from torchvision.transforms.functional import to_tensor

import swin_deploy
from swin_deploy import InputError
from swin_deploy.bundle.decoding import Decoding
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.images.placement import Placement
from swin_deploy.tasks import TASKS
from tests.trained import models
from tests.trained.shapes import CLASSES, scene

WIDE = scene(1, (150, 225))
SIZE = [WIDE.pixels.shape[:2]]


@torch.no_grad()
def library(name, image, **text):
    processor = models.processor(name)
    return processor, models.trained(name)(**processor(images=image, **text, return_tensors="pt"))


def result(bundle, image, **options):
    return swin_deploy.load(bundle, threads=1).results(image, **options)[0]


def assert_same_boxes(detections, theirs, labels, fewest=2):
    order = theirs["scores"].argsort(descending=True, stable=True)
    assert len(order) >= fewest
    np.testing.assert_allclose([each.score for each in detections], theirs["scores"][order], atol=1e-3)
    np.testing.assert_allclose([each.box for each in detections], theirs["boxes"][order], atol=0.05)
    assert [each.label for each in detections] == [labels[index] for index in order]


def assert_same_instances(detections, theirs):
    ranked = sorted(theirs["segments_info"], key=lambda segment: -segment["score"])
    assert len(ranked) >= 2
    assert [each.index for each in detections] == [segment["label_id"] for segment in ranked]
    np.testing.assert_allclose([each.score for each in detections], [each["score"] for each in ranked], atol=1e-4)
    for ours, segment in zip(detections, ranked, strict=True):
        assert (ours.mask_pixels() == theirs["segmentation"][segment["id"]].numpy()).mean() >= 0.999


def test_segmentation_of_a_photograph_that_is_stored_on_its_side(trained_bundles):
    bundle = trained_bundles("upernet")
    assert (bundle.manifest.task, bundle.manifest.labels, bundle.manifest.source.guesses) == (
        "segmentation",
        CLASSES,
        (),
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    WIDE.image.transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    classes = result(bundle, file.getvalue()).classes
    processor, outputs = library("upernet", WIDE.image)
    assert (classes == processor.post_process_semantic_segmentation(outputs, SIZE)[0].numpy()).mean() >= 0.999
    assert (classes == WIDE.classes).mean() > 0.95


@pytest.mark.slow
def test_mask2formers_instances_and_classes(trained_bundles):
    runner = swin_deploy.load(trained_bundles("mask2former"), threads=1)
    assert list(runner.manifest.signature.outputs) == ["class_queries_logits", "masks_queries_logits"]
    processor, outputs = library("mask2former", WIDE.image)
    theirs = processor.post_process_instance_segmentation(outputs, target_sizes=SIZE, return_binary_maps=True)[0]
    assert_same_instances(runner.results(WIDE.image)[0].detections, theirs)

    runner.manifest = replace(runner.manifest, task="segmentation")
    theirs = processor.post_process_semantic_segmentation(outputs, SIZE)[0].numpy()
    assert (runner.results(WIDE.image)[0].classes == theirs).mean() >= 0.999


def test_depth(trained_bundles):
    processor, outputs = library("dpt", WIDE.image)
    theirs = processor.post_process_depth_estimation(outputs, SIZE)[0]["predicted_depth"]
    np.testing.assert_allclose(result(trained_bundles("dpt"), WIDE.image).depth, theirs, atol=1e-3)


@pytest.mark.slow
def test_swin2sr_is_padded_and_never_resized(trained_bundles):
    image = scene(3, (29, 30)).image
    _, outputs = library("swin2sr", image)
    theirs = 255 * outputs.reconstruction[0, :, :58, :60].clamp(0, 1).permute(1, 2, 0).numpy()
    np.testing.assert_allclose(result(trained_bundles("swin2sr"), image).pixels, theirs, atol=0.51)


@pytest.mark.slow
def test_an_upscalers_file_in_tiles_equals_spandrel_on_the_whole_picture(trained_bundles):
    bundle = trained_bundles("swinir")
    image = scene(4, (101, 75)).image
    theirs = spandrel.ModelLoader().load_from_file(bundle.path.parent / "2x.pth")(to_tensor(image)[None])
    error = result(bundle, image).pixels / 255 - theirs[0].permute(1, 2, 0).numpy()
    assert -10 * np.log10(np.mean(error**2)) > 55
    assert np.abs(error).max() < 1.5 / 255  # A seam would be a line of larger errors.


def test_a_matte_from_a_module_that_normalises_inside(trained_bundles):
    bundle = trained_bundles("matting")
    assert "the mean is 0 and the std is 1, as the model normalises" in " ".join(bundle.manifest.source.guesses)
    with torch.no_grad():
        alpha = models.trained("matting")(to_tensor(WIDE.image.resize((64, 64), Image.BILINEAR))[None]).sigmoid()
    theirs = torch.nn.functional.interpolate(alpha, SIZE[0], mode="bilinear")[0, 0]
    np.testing.assert_allclose(result(bundle, WIDE.image).alpha, theirs, atol=1e-4)


@pytest.mark.thorough
def test_grounding_dino_names_each_box_for_any_prompt(trained_bundles):
    runner = swin_deploy.load(trained_bundles("grounding_dino"), threads=1)
    image = scene(1, SIZE[0]).image
    processor, outputs = library("grounding_dino", image, text="a square. a disc.")
    theirs = processor.post_process_grounded_object_detection(outputs, threshold=0.25, target_sizes=SIZE)[0]
    (ours,) = runner.results(image, prompt="a square. a disc")
    assert_same_boxes(ours.detections, theirs, theirs["text_labels"])
    assert {each.label for each in ours.detections} == {"a square", "a disc"}
    assert {each.label for each in runner.results(image)[0].detections} == {"a disc"}
    with pytest.raises(InputError, match="tokens, and the bundle takes 16"):
        runner.results(image, prompt="a disc. " * 6)
    for method in (runner.predict, runner.results):
        with pytest.raises(InputError, match="input_ids was given without attention_mask"):
            method(image, input_ids=runner.examples["input_ids"])


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_sound_mask_rcnn_passes_where_ties_tip(precision, trained_bundles):
    bundle = trained_bundles("mask_rcnn", precision=precision, size="64x96")
    assert {stage.status for stage in bundle.manifest.parity.stages if stage.check == "outputs"} == {"passed"}
    assert swin_deploy.verify(bundle).passed


@pytest.mark.slow
def test_a_torchvision_detector(trained_bundles):
    bundle = trained_bundles("mask_rcnn")
    assert (bundle.manifest.task, bundle.manifest.preprocessing.std) == ("instances", (1, 1, 1))
    runner = swin_deploy.load(bundle, threads=1)
    others = [(scene(1, size).image, 0.98) for size in ((96, 64), (120, 120), (190, 101))]
    for image, least in ((scene(1, (64, 96)).image, 0.9999), (WIDE.image, 0.99), *others):
        with torch.no_grad():
            (theirs,) = models.trained("mask_rcnn")([to_tensor(image)])
        theirs = {key: value[theirs["scores"] >= 0.5] for key, value in theirs.items()}
        detections = runner.results(image)[0].detections
        assert_same_boxes(detections, theirs, [CLASSES[index] for index in theirs["labels"]], fewest=1)
        # torchvision pastes a mask at the photograph's size, and the graph at the input's.
        assert (
            np.stack([each.mask_pixels() for each in detections]) == (theirs["masks"][:, 0] > 0.5).numpy()
        ).mean() > least


@pytest.mark.slow
@pytest.mark.parametrize("size", [(42, 96), (69, 67)])
def test_a_torchvision_detector_takes_the_sizes_at_which_it_would_misjudge_its_stride(size, trained_bundles):
    """As a first image, either would make torchvision take the stride for 2, and find nothing."""
    model = models.trained("mask_rcnn")
    x = to_tensor(scene(1, size).image)
    with torch.no_grad():
        model([torch.zeros(3, 64, 96)])
        (theirs,) = model([x])
    ours = swin_deploy.load(trained_bundles("mask_rcnn"), threads=1).run(x[None].numpy())
    assert theirs["scores"].max() > 0.9
    for name, wanted in theirs.items():
        np.testing.assert_allclose(ours[f"output_0_{name}"], wanted, atol=1e-3)


def decoded(task, decoding, outputs):
    made = TASKS[task](decoding, (), Preprocessing("squash"), decoding.threshold)
    return made.decode({name: y[0].numpy() for name, y in outputs.items()}, Placement(SIZE[0], (64, 64), (64, 64)))


@pytest.mark.parametrize(("family", "form"), [("Detr", "softmax-queries"), ("DeformableDetr", "sigmoid-queries")])
def test_the_forms_of_detr(family, form):
    torch.manual_seed(0)
    outputs = {"logits": 3 * torch.randn(1, 60, 5), "pred_boxes": torch.rand(1, 60, 4)}
    processor = getattr(transformers, f"{family}ImageProcessorPil")()
    theirs = processor.post_process_object_detection(SimpleNamespace(**outputs), target_sizes=SIZE)[0]
    ours = decoded("detection", Decoding(form, {"logits": "logits", "boxes": "pred_boxes"}), outputs)
    assert_same_boxes(ours.detections, theirs, [str(int(index)) for index in theirs["labels"]])


def test_maskformer_reads_its_masks_at_their_own_size():
    torch.manual_seed(0)
    outputs = {"class_queries_logits": 5 * torch.randn(1, 9, 6), "masks_queries_logits": 4 * torch.randn(1, 9, 16, 16)}
    decoding = Decoding("mask-queries", dict(zip(("logits", "masks"), outputs, strict=True)), classes=5)
    processor = transformers.MaskFormerImageProcessorPil()
    theirs = processor.post_process_semantic_segmentation(SimpleNamespace(**outputs), SIZE)[0].numpy()
    assert (decoded("segmentation", decoding, outputs).classes == theirs).mean() >= 0.999
    options = {"target_sizes": SIZE, "return_binary_maps": True}
    theirs = processor.post_process_instance_segmentation(SimpleNamespace(**outputs), **options)[0]
    assert_same_instances(decoded("instances", decoding, outputs).detections, theirs)
