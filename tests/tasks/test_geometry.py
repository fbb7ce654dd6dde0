"""Results land on the image's own pixels, through every resize and every tiling."""

from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from swin_deploy.bundle.decoding import Cover, Decoding
from swin_deploy.bundle.preprocessing import Preprocessing, ResizeMode
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.errors import InputError
from swin_deploy.images import resample
from swin_deploy.images.placement import Placement
from swin_deploy.images.preprocess import place
from swin_deploy.images.resample import Resampler, resized
from swin_deploy.images.tiles import cut, tiles_of
from swin_deploy.tasks import TASKS
from swin_deploy.tasks.run_lengths import decode_mask, encode_mask

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
sizes = st.tuples(st.integers(1, 150), st.integers(1, 150))


def signature(size):
    return Signature.without_outputs("float32", 3, size, Batch())


def task(name, preprocessing, classes=1, form="map", outputs=None):
    return TASKS[name](Decoding(form, outputs or {"map": "y"}, classes), (), preprocessing, 0.5)


@seeded
@given(sizes, sizes, st.sampled_from(["bilinear", "bicubic"]))
def test_resampling_is_pytorchs(source, target, method):
    planes = np.random.default_rng(0).random((2, *source), np.float32)
    theirs = torch.nn.functional.interpolate(torch.from_numpy(planes)[None], target, mode=method)[0]
    np.testing.assert_allclose(resized(planes, target, method), theirs, atol=1e-4)


@pytest.mark.parametrize("method", get_args(resample.Filter))
def test_resampling_in_numpy_is_the_kernels(method, monkeypatch):
    planes = np.random.default_rng(0).random((2, 3, 300, 45)).swapaxes(0, 1)
    by_kernel = resized(planes, (133, 171), method)
    monkeypatch.setattr(resample, "blending_kernel", lambda: None)
    np.testing.assert_allclose(resized(planes, (133, 171), method), by_kernel, atol=1e-6)


@seeded
@given(sizes, sizes)
def test_a_map_of_class_indices_is_enlarged_as_pytorch_does(source, target):
    indices = np.random.default_rng(0).integers(0, 300, source)
    theirs = torch.nn.functional.interpolate(torch.from_numpy(indices)[None, None].float(), target)[0, 0]
    mask = task("segmentation", Preprocessing("squash"), 300).decode({"y": indices}, Placement.filling(target))
    np.testing.assert_array_equal(mask.classes, theirs)


@seeded
@given(sizes, st.floats(0, 1), st.booleans())
def test_run_lengths_are_pycocotools(size, share, in_blocks):
    mask = np.random.default_rng(0).random(size) < share
    if in_blocks:
        mask = mask[:4, :4].repeat(90, axis=0).repeat(70, axis=1)
    encoded = encode_mask(mask)
    assert encoded["counts"].encode() == coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"]
    assert (decode_mask(encoded) == mask).all()


@pytest.mark.parametrize("size", [(48, 64), SizeRange((40, 40), (48, 64), (64, 64))])
@pytest.mark.parametrize("rule", get_args(ResizeMode))
@pytest.mark.parametrize("shape", [(120, 200), (210, 90), (30, 41)])
def test_a_pixel_and_a_box_come_back_to_their_place(rule, size, shape):
    """Each pixel holds its own row and column, and the model is the identity."""
    rows, columns = np.mgrid[: shape[0], : shape[1]].astype(np.uint8)
    preprocessing = Preprocessing(rule, interpolation="bilinear", shortest_edge=44, size_divisor=8)
    pixels, placement = place(np.dstack([rows, columns, rows]), signature(size), preprocessing)
    back = Resampler(pixels.shape, placement)(pixels.transpose(2, 0, 1), unseen=np.nan)
    seen = np.zeros(shape, bool)
    seen[np.ix_(placement.seen(0), placement.seen(1))] = True
    assert (np.isnan(back[0]) == ~seen).all()
    assert seen.all() or preprocessing.crops
    inner = np.ix_(placement.seen(0)[5:-5], placement.seen(1)[5:-5])
    np.testing.assert_allclose(back[0][inner], rows[inner], atol=0.75)
    np.testing.assert_allclose(back[1][inner], columns[inner], atol=0.75)

    top, left = np.add(placement.within_canvas.offset, 4)
    outputs = {"boxes": np.array([[left, top, left + 9, top + 7]]) + 0.5, "scores": np.ones(1), "labels": np.ones(1)}
    detector = task("detection", preprocessing, form="boxes", outputs={role: role for role in outputs})
    (found,) = detector.decode(outputs, placement).detections
    wanted = [*pixels[top, left, 1::-1], *pixels[top + 7, left + 9, 1::-1]]
    np.testing.assert_allclose(np.subtract(found.box, 0.5), wanted, atol=0.75)


@pytest.mark.slow
@seeded
@given(sizes, st.sampled_from([None, 0, 3, 8]), st.sampled_from([1, 4, 8]), st.sampled_from(["mirror", "reflect"]))
def test_tiles_of_a_model_that_sees_no_neighbours_give_the_whole_result(shape, overlap, step, rule):
    image = np.random.default_rng(0).integers(0, 65536, (*shape, 3), np.uint16)
    planes = image.transpose(2, 0, 1)
    preprocessing = Preprocessing(rule, size_divisor=step)
    models = {
        "image": lambda x: x.repeat(2, axis=1).repeat(2, axis=2),
        "segmentation": lambda x: x,
        "matte": lambda x: x[0],
    }
    results = {}
    for name, model in models.items():
        stitcher = task(name, preprocessing, classes=3).stitcher(image, 3)
        for tile in tiles_of(shape, signature((16, 24)), preprocessing, step, overlap):
            stitcher.add(tile, {"y": model(cut(image, tile, 3, preprocessing).transpose(2, 0, 1) / np.float32(255))})
        results[name] = stitcher.result()
    assert (results["image"].pixels.transpose(2, 0, 1) == models["image"](planes)).all()
    assert (results["segmentation"].classes == planes.argmax(axis=0)).all()
    np.testing.assert_allclose(results["matte"].alpha, planes[0] / 65535, atol=1e-6)


def test_a_class_that_wins_only_between_two_pixels_is_found():
    scores = np.array([[[1, -1]], [[-1, 1]], [[0.5, 0.5]], [[-np.inf, -np.inf]]], np.float32)
    mask = task("segmentation", Preprocessing("squash"), 4).decode({"y": scores}, Placement.filling((1, 8)))
    assert mask.classes.tolist() == [[0, 0, 0, 2, 2, 1, 1, 1]]


def test_no_data_is_not_the_last_of_256_classes():
    segmentation = task("segmentation", Preprocessing("squash"), 256)
    mask = segmentation.decode({"y": np.full((1, 2), 255)}, Placement.filling((1, 2)))
    assert segmentation.without_missing(mask, np.array([[False, True]])).classes.tolist() == [[255, 65535]]


@pytest.mark.parametrize("shape", [(700, 1), (1, 700)])
def test_a_crop_sees_some_pixel_of_the_thinnest_image(shape):
    cropping = Preprocessing("crop", crop_fraction=0.9)
    _, placement = place(np.zeros((*shape, 3), np.uint8), signature((16, 16)), cropping)
    task = TASKS["depth"](Decoding("map", {"map": "y"}, classes=1), (), cropping, 0.5)
    row = task.decode({"y": np.ones((16, 16), np.float32)}, placement).to_dict()
    assert row["depth"] == pytest.approx({"min": 1, "max": 1})


def test_planning_a_long_strip_lists_only_the_tiles_that_touch():
    tiles = list(tiles_of((3, 2**20), signature((32, 32)), Preprocessing("reflect"), 8, None))
    assert tiles[1000].columns.neighbours == (23976, 24000, 24024)


@pytest.mark.slow
@seeded
@given(sizes, st.sampled_from([None, 0, 8]))
def test_tiles_with_a_border_give_a_result_for_every_pixel(shape, overlap):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    preprocessing = Preprocessing("reflect")
    decoding = Decoding("map", {"map": "y"}, 3, cover=Cover(1, (4, 4), 4))
    stitcher = TASKS["image"](decoding, (), preprocessing, 0.5).stitcher(image, 3)
    for tile in tiles_of(shape, signature((16, 24)), preprocessing, 4, overlap, border=4):
        stitcher.add(tile, {"y": cut(image, tile, 3, preprocessing)[4:-4, 4:-4].transpose(2, 0, 1) / np.float32(255)})
    assert (stitcher.result().pixels == image).all()


def test_a_thin_image_is_not_enlarged_without_limit_for_a_crop():
    with pytest.raises(InputError, match="too narrow"):
        place(np.zeros((1, 2000, 3), np.uint16), signature((224, 224)), Preprocessing("crop"))
