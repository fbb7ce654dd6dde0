"""Comparing a portable file's outputs with the bundle's results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.images.depth import Levels
from swin_deploy.images.files import find_images
from swin_deploy.images.inputs import as_bytes, read_input
from swin_deploy.images.preprocess import on_scale_of_255
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.portable.pixels import largest_picture
from swin_deploy.support.arrays import Array, Arrays, Size
from swin_deploy.support.sqnr import sqnr
from swin_deploy.tasks import TASKS, Classes, DepthMap, Detection, Detections, Mask, Matte, Picture, Regions, Task
from swin_deploy.tasks.base import Limit
from swin_deploy.tasks.run_lengths import encode_mask

MOST_PICTURES = 32
# The heights and widths of the synthetic pictures, as multiples of the model's own.
_SHAPES = ((1, 1), (1.53, 2.31), (2.17, 0.93), (0.41, 0.59), (0.37, 1.7))

_MAPS: dict[str, Callable[[Array], object]] = {
    "mask": lambda classes: Mask(classes, ()),
    "regions": lambda planes: Regions(planes, ()),
    "depth": DepthMap,
    "alpha": Matte,
    "picture": Picture,
}


def pictures_for(manifest: Manifest, folder: Path | None) -> Iterator[tuple[str, Array]]:
    """Pictures of several sizes and shapes, with their names. Any that is too large for the file is cut down."""
    height, width = largest_picture(manifest) or (None, None)
    for name, pixels in _from_folder(manifest, folder) if folder else _synthetic(manifest):
        yield name, np.ascontiguousarray(pixels[:height, :width])


def _synthetic(manifest: Manifest) -> Iterator[tuple[str, Array]]:
    signature = manifest.signature
    for seed, factors in enumerate(_SHAPES):
        size = tuple(max(round(side * factor), 1) for side, factor in zip(signature.size, factors, strict=True))
        yield "a synthetic picture", dead_leaves(seed, size, signature.channels)
        if manifest.decoding and not TASKS[manifest.task].is_dense:
            yield "a picture of plain shapes", _plain_shapes(seed, size, signature.channels)


def _plain_shapes(seed: int, size: Size, channels: int) -> Array:
    """A disc and a square on a plain ground. Many detectors see no object in a crowded synthetic picture."""
    random = np.random.RandomState(seed)
    ground = random.uniform(20, 235)
    pixels = random.normal(ground, 3, (*size, channels))
    rows, columns = np.indices(size, sparse=True)
    for share, power in ((0.3, 2), (0.7, 16)):
        distance = np.abs(rows - share * size[0]) ** power + np.abs(columns - share * size[1]) ** power
        pixels[distance < (min(size) / 6) ** power] = random.uniform(0, 255, channels)
    return as_bytes(pixels)


def _from_folder(manifest: Manifest, folder: Path) -> Iterator[tuple[str, Array]]:
    """A folder's pictures often have one shape, so a part of the first one follows it."""
    paths = find_images(folder)
    count = min(len(paths), MOST_PICTURES)
    for index in range(count):
        path = paths[index * len(paths) // count]
        image = read_input(path, path, manifest.signature, manifest.preprocessing, Levels()).covered()
        pixels = as_bytes(on_scale_of_255(image, manifest.preprocessing))
        yield str(path), pixels
        if not index:
            yield f"a part of {path}", pixels[:, : min(pixels.shape[:2]) // 2 + 1]


def limits_for(manifest: Manifest, task: Task[Any] | None) -> list[Limit]:
    """A task's own. Classes are held to the SQNR of their precision."""
    return task.limits(Limits()) if task else [Limit("sqnr", manifest.recipe.tolerance.outputs)]


def measures_of(task: Task[Any] | None, wanted: Any, outputs: Arrays) -> dict[str, float]:
    """How well the file's outputs agree with a result of the bundle. It is empty if neither found anything."""
    if task is None:
        return _of_classes(wanted, *outputs.values())
    if task.is_dense:
        ((name, array),) = outputs.items()
        return task.measures(task.compare_results(wanted, _MAPS[name](array)))
    found = []
    for row, index in enumerate(outputs["classes"].tolist()):
        mask = encode_mask(outputs["masks"][row] > 0) if "masks" in outputs else None
        box = tuple(outputs["boxes"][row].tolist())
        found.append(Detection(index, task.label(index), float(outputs["scores"][row]), box, mask))
    return task.measures(task.compare_results(wanted, Detections(tuple(found), wanted.size)))


def _of_classes(wanted: Classes, found: Array) -> dict[str, float]:
    if wanted.probabilities is None:
        return {"sqnr": sqnr(wanted.logits[None], found[None])}
    # What all classes share would hide an error where the model is unsure. A little stays, to outweigh rounding.
    shared = 0.99 * wanted.probabilities.mean()
    return {"sqnr": sqnr(wanted.probabilities[None] - shared, found[None] - shared)}
