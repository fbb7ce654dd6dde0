"""The steps around the model, each in a graph of its own, against the code that `results` runs."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from swin_deploy.bundle.decoding import Cover, Decoding
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Batch, Port, Signature
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.exporters.builder import Graph
from swin_deploy.images.inputs import as_input
from swin_deploy.images.preprocess import place
from swin_deploy.images.tiles import cut, tiles_of
from swin_deploy.making.portable.answers import Outputs
from swin_deploy.making.portable.assembly import LAST_STEPS
from swin_deploy.making.portable.pixels import largest_picture, model_input
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.tasks import TASKS
from swin_deploy.tasks.prompts import Phrase

ONE_SIZE = Signature("float32", 3, (24, 32), Batch(), {})
RANGE = replace(ONE_SIZE, sizes=SizeRange((16, 16), (24, 32), (48, 56), multiple=4))
SQUARES = replace(ONE_SIZE, size=(24, 24), sizes=SizeRange((16, 16), (24, 24), (48, 48), 8, square=True))
SIZES = [(24, 32), (1, 1), (1, 40), (90, 2), (48, 64), (36, 48), *np.random.default_rng(0).integers(2, 120, (16, 2))]
EDGES = {"resize": "edges", "shortest_edge": 22, "longest_edge": 31}


def function_of(manifest, last_steps=None, outputs=None):
    """From a picture to the model's input or, with a model that always gives `outputs`, to the answer."""
    g = Graph()
    g.value("image").dtype = ir.DataType.UINT8
    g.value("image").shape = ir.Shape(["height", "width", manifest.signature.channels])
    pixels, axes = model_input(g, "image", manifest)
    results = {"pixels": pixels}
    if last_steps:
        values = {name: g.constant(array) for name, array in outputs.items()}
        results = {name: answer.value for name, answer in last_steps(Outputs(g, manifest, values, axes)).items()}
    ends = list(map(g.value, results.values()))
    graph = ir.Graph([g.value("image")], ends, nodes=g.nodes, initializers=g.initializers(), opset_imports={"": 17})
    session = open_session(ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString(), threads=1, optimise=False)
    return lambda image: dict(zip(results, session.run(None, {"image": image}), strict=True))


def noise(size, channels=3):
    return np.random.default_rng(size).integers(0, 256, (*size, channels), np.uint8)


@pytest.mark.parametrize(
    ("signature", "settings"),
    [
        *((ONE_SIZE, {"interpolation": name}) for name in ("nearest", "box", "bilinear", "hamming", "lanczos")),
        *((ONE_SIZE, {"resize": name}) for name in ("crop", "squash", "fit", "border", "mirror", "reflect")),
        (ONE_SIZE, {"resize": "squash-crop", "width_fraction": 0.7, "crop_offset": "floor"}),
        (ONE_SIZE, {"crop_fraction": 1.15}),
        (ONE_SIZE, {"resize": "square", "fill": (1, 0.4, 0), "bgr": True}),
        (ONE_SIZE, {"resize": "thumbnail", "turn": True}),
        (ONE_SIZE, {"resize": "fit", "padding": "edge", "antialias": False}),
        (ONE_SIZE, {**EDGES, "size_divisor": 4, "fill": (0, 0, 0), "masks_padding": True}),
        (replace(ONE_SIZE, input_type="uint8", channels=1), {"resize": "fit", "mean": (0.3,), "std": (1,)}),
        (RANGE, EDGES),
        (RANGE, {**EDGES, "round_down": True, "padding": "black"}),
        (RANGE, {"resize": "mirror", "size_divisor": 8}),
        (SQUARES, {"padding": "mean"}),
    ],
)
def test_the_models_input_is_the_one_that_the_bundle_gets(signature, settings):
    settings = Preprocessing(**settings)
    run = function_of(SimpleNamespace(task="single-label", signature=signature, preprocessing=settings))
    for image in (*(noise(size, signature.channels) for size in SIZES), np.zeros((9, 7, signature.channels), "u1")):
        wanted = as_input(place(image, signature, settings)[0], signature, settings)
        np.testing.assert_allclose(run(image)["pixels"], wanted, atol=1e-5, err_msg=str(image.shape))


@pytest.mark.parametrize("signature", [ONE_SIZE, RANGE])
@pytest.mark.parametrize("cover", [None, Cover(1, (3, 3), 3)])
def test_a_model_that_gives_pictures_takes_one_tile_and_fails_on_more(signature, cover):
    settings = Preprocessing(resize="mirror", size_divisor=8)
    decoding = Decoding("map", {"map": "map"}, 3, cover=cover)
    manifest = SimpleNamespace(task="image", signature=signature, preprocessing=settings, decoding=decoding)
    run = function_of(manifest)
    height, width = largest_picture(manifest)
    for size in ((1, 1), (2, 17), (16, 9), (height, width)):
        (tile,) = tiles_of(size, signature, settings, 8, None, decoding.border)
        wanted = as_input(cut(noise(size), tile, 3, settings), signature, settings)
        np.testing.assert_allclose(run(noise(size))["pixels"], wanted, atol=1e-5)
    for size in ((height + 1, 5), (5, width + 1)):
        with pytest.raises(Exception, match=f"must be at most {height}x{width}"):
            run(noise(size))


def normal(*shape):
    return 3 * np.random.default_rng(shape).standard_normal(shape, np.float32)


def shares(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def found_boxes(count):
    boxes = np.sort(shares(count, 2, 2) * 30, axis=1).reshape(count, 4)
    return {"boxes": boxes, "scores": shares(count), "labels": np.arange(count), "masks": shares(count, 1, 24, 32)}


QUERIES = {"logits": normal(40, 4), "boxes": shares(40, 4)}
MASK_QUERIES = {"logits": normal(6, 4), "masks": normal(6, 6, 8)}
MASKED = np.concatenate([normal(2, 6, 8), np.full((1, 6, 8), -np.inf, np.float32)])


def task_and_function(name, form, outputs, settings, **options):
    decoding = Decoding(form, {role: role for role in outputs}, **options)
    ports = {role: Port(array.dtype.name, array.shape) for role, array in outputs.items()}
    signature = replace(ONE_SIZE, outputs={role: port.shape for role, port in ports.items()}, ports=ports)
    manifest = SimpleNamespace(task=name, signature=signature, preprocessing=settings, decoding=decoding)
    phrases = (Phrase("a", slice(0, 1)), Phrase("b", slice(2, 4)))
    task = TASKS[name](decoding, (), settings, decoding.threshold, phrases)
    return task, function_of(manifest, lambda values: LAST_STEPS[name](values, task), outputs)


@pytest.mark.parametrize(
    "resize", ["crop", *(pytest.param(rule, marks=pytest.mark.thorough) for rule in ("border", "square"))]
)
@pytest.mark.parametrize(
    ("name", "form", "outputs", "options"),
    [
        ("segmentation", "map", {"map": MASKED}, {"classes": 3}),
        ("segmentation", "map", {"map": normal(300, 3, 4)}, {"classes": 300}),
        ("segmentation", "map", {"map": shares(12, 16)}, {"classes": 2}),
        ("segmentation", "map", {"map": (5 * shares(12, 16)).astype(np.int64)}, {"classes": 5}),
        ("segmentation", "map", {"map": normal(3, 9, 13)}, {"classes": 3, "cover": Cover(2, (3, 3), 3)}),
        ("segmentation", "mask-queries", MASK_QUERIES, {"classes": 3, "mask_side": 20}),
        ("regions", "map", {"map": normal(2, 6, 8)}, {"classes": 2, "scale": "logits"}),
        ("depth", "map", {"map": normal(4, 6)}, {"cover": Cover(5, (0, 0), 0)}),
        ("matte", "map", {"map": normal(1, 12, 16)}, {"scale": "signed"}),
        ("detection", "softmax-queries", QUERIES, {}),
        ("detection", "softmax-queries", QUERIES, {"threshold": 1}),
        ("detection", "sigmoid-queries", QUERIES, {"threshold": 0.01}),
        ("detection", "phrase-queries", QUERIES, {}),
        ("instances", "mask-queries", MASK_QUERIES, {"threshold": 0.2, "mask_side": 20}),
        ("instances", "boxes", found_boxes(5), {}),
        ("instances", "boxes", found_boxes(0), {}),
    ],
)
def test_the_answer_is_the_tasks(name, form, outputs, options, resize):
    settings = Preprocessing(resize)
    task, run = task_and_function(name, form, outputs, settings, **options)
    for size in ((24, 32), (1, 1), (71, 19), (37, 101)):
        wanted = task.decode(outputs, place(noise(size), ONE_SIZE, settings)[1])
        found = run(noise(size))
        if task.is_dense:
            (array,) = found.values()
            expected = next(value for value in vars(wanted).values() if isinstance(value, np.ndarray))
            np.testing.assert_allclose(array, expected, atol=1e-5, strict=True)
            continue
        kept = wanted.detections
        assert found["classes"].tolist() == [each.index for each in kept]
        np.testing.assert_allclose(found["scores"], [each.score for each in kept], atol=1e-6)
        np.testing.assert_allclose(found["boxes"], np.reshape([each.box for each in kept], (-1, 4)), atol=1e-4)
        if name == "instances":
            np.testing.assert_array_equal(found["masks"], np.reshape([x.mask_pixels() for x in kept], (-1, *size)))


@pytest.mark.parametrize(
    ("name", "output", "cause"),
    [
        ("segmentation", np.where(MASKED > 5, np.nan, MASKED), "no NaN"),
        ("depth", MASKED[-1], "no infinity"),
        ("segmentation", np.full((6, 8), 3), "from 0 to 2"),
    ],
)
def test_outputs_that_the_bundle_refuses_fail_the_run(name, output, cause):
    _, run = task_and_function(name, "map", {"map": output}, Preprocessing(), classes=3)
    with pytest.raises(Exception, match=cause):
        run(noise((8, 8)))
