"""Scoring masks, depth maps, mattes and pictures against a folder of true ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps

from swin_deploy.errors import InputError, first_line
from swin_deploy.images.decode import read_image, white_level
from swin_deploy.images.files import find_images
from swin_deploy.images.limits import open_with_pillow
from swin_deploy.images.preprocess import size_of
from swin_deploy.scoring.truth import Measures, Truth, distinct_names
from swin_deploy.support.arrays import Array, Size
from swin_deploy.support.names import Names
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.depth import depth_errors
from swin_deploy.tasks.matte import alpha_errors
from swin_deploy.tasks.picture import squared_errors
from swin_deploy.tasks.regions import region_measures, region_overlaps
from swin_deploy.tasks.segmentation import overlap_measures, overlaps

_UNLABELLED = 255
# Benchmarks cut an original down to whole multiples of the scale, which is at most this.
_LARGEST_SCALE = 8
_ROWS_AT_ONCE = 512
# An mIoU is near chance if it has come less than this share of the way from chance to 100.
_LEAST_SKILL = 0.1


class TrueMaps(Truth):
    """Each answer has its image's path under the folder, with any suffix."""

    def __init__(self, task: Task[Any], images: Sequence[Path], root: Path, folder: Path) -> None:
        if not folder.is_dir():
            raise InputError(f"--truth {folder} is not a folder. For the task {task.name}, give a folder of answers.")
        self._task = task
        self._files = _paired(images, root, folder)
        self._names = distinct_names(task.labels, task.decoding.classes)
        self.notes = []
        self._is_black_and_white = False
        if task.name == "segmentation":
            self._read_convention()

    def compare(self, position: int, result: Any) -> Array:
        file = self._files[position]
        if self._task.name == "segmentation":
            return self._compare_masks(file, result.classes)
        if self._task.name == "regions":
            return _compare_regions(file, result.planes)
        if self._task.name == "image":
            found = result.colours
            wanted = self._shares_of_white(file, found.shape[2])
            if all(0 <= spare < _LARGEST_SCALE for spare in np.subtract(size_of(wanted), size_of(found))):
                wanted = wanted[: found.shape[0], : found.shape[1]]
            return squared_errors(_of_size(wanted, size_of(found), file), found)
        if self._task.name == "matte":
            return alpha_errors(
                _of_size(self._shares_of_white(file, 1)[..., 0], result.alpha.shape, file), result.alpha
            )
        wanted = _of_size(np.atleast_3d(np.asarray(read_image(file, 1)))[..., 0], result.depth.shape, file)
        known = (wanted > 0) & np.isfinite(result.depth)  # Sensors give 0 where they measured nothing.
        return depth_errors(wanted[known].astype(np.float32), result.depth[known])

    def weighing(self, compared: Sequence[Array]) -> Callable[[Array], Measures]:
        counts = np.array(compared, np.float64)
        return lambda weights: self._measures(np.tensordot(weights, counts, 1))

    def near_chance(self, compared: Sequence[Array]) -> float | None:
        miou = self.measures(compared).get("miou")
        if miou is None:
            return None
        chance = self._chance(compared)
        return chance if miou < chance + _LEAST_SKILL * (100 - chance) else None

    def _measures(self, counts: Array) -> Measures:
        if self._task.name == "regions":
            figures = region_measures(counts[:3], self._names)
            each = [figure for name, figure in figures.items() if name != "lowest_iou"]
            return {"miou": float(np.mean(each)), **figures} if each else {}
        if self._task.name != "segmentation":
            return self._task.measures(counts)
        if not (figures := overlap_measures(counts)):
            return {}
        measures = {"miou": figures["miou"], "pixel_accuracy": figures["pixel_agreement"]}
        for name, (both, wanted, found) in zip(self._names, counts.T.tolist(), strict=False):
            if wanted or found:
                measures[f"iou_of_{name}"] = 100 * both / (wanted + found - both)
        return measures

    def _chance(self, compared: Sequence[Array]) -> float:
        """That of the model's own classes in shuffled places, or of the commonest class everywhere if that is more."""
        if self._task.name == "regions":  # The best is then to mark every pixel.
            _, either, pixels, wanted = np.stack(compared).sum(axis=0)
            return float(100 * np.mean((wanted / pixels)[either > 0]))
        _, wanted, found = np.stack(compared).sum(axis=0).astype(np.float64)
        if np.count_nonzero(wanted) < 2:  # Then the right answer does not depend on the image either.
            return 0.0
        shuffled = overlap_measures(np.stack([wanted * found / wanted.sum(), wanted, found]))["miou"]
        return max(shuffled, 100 * wanted.max() / wanted.sum() / np.count_nonzero(wanted + found))

    def _shares_of_white(self, file: Path, channels: int) -> Array:
        pixels = np.atleast_3d(np.asarray(read_image(file, channels)))
        full_scale = self._task.preprocessing.full_scale if self._task.name == "image" else None
        return pixels / np.float32(white_level(pixels, full_scale, file))

    def _read_convention(self) -> None:
        """255 means unlabelled, but in the masks of two classes that have no other value than it and 0."""
        if self._task.decoding.reduce_labels:
            self.notes.append("In a true mask, 0 was read as unlabelled, and the classes as counting from 1.")
        elif self._task.decoding.classes == 2:
            masks = map(self._mask_in, self._files)
            self._is_black_and_white = all(((mask == 0) | (mask == _UNLABELLED)).all() for mask in masks)
        if self._is_black_and_white:
            self.notes.append("The true masks are black and white, so white was read as class 1.")

    def _mask_in(self, file: Path) -> Array:
        return _read_mask(file, is_volume=self._task.decoding.form == "volume")

    def _compare_masks(self, file: Path, found: Array) -> Array:
        classes = self._task.decoding.classes
        mask = self._mask_in(file)
        if found.ndim == 3 and mask.shape != found.shape:
            raise InputError(
                f"{file} has the shape {mask.shape}, and its volume {found.shape}. Give one class a voxel."
            )
        mask = _of_size(mask, size_of(found), file)
        counts = np.zeros((3, classes), np.int64)
        for top in range(0, len(mask), _ROWS_AT_ONCE):
            wanted = mask[top : top + _ROWS_AT_ONCE].astype(np.int32)
            if self._is_black_and_white:
                wanted //= _UNLABELLED
            labelled = wanted != (_UNLABELLED if classes <= _UNLABELLED else 65535)
            if self._task.decoding.reduce_labels:
                labelled &= wanted > 0
                wanted -= 1
            wanted = wanted[labelled]
            if wanted.size and not 0 <= wanted.min() <= wanted.max() < classes:
                raise InputError(
                    f"{file} has classes from {wanted.min()} to {wanted.max()}, and the model has {classes}. "
                    f"A mask's pixel must be its class index, or {_UNLABELLED} for unlabelled. "
                    "If 0 means unlabelled and the classes count from 1, as in ADE20K, add --reduce-labels."
                )
            counts += overlaps(wanted, found[top : top + _ROWS_AT_ONCE][labelled], classes)
        return counts


def _compare_regions(file: Path, found: Array) -> Array:
    """As `region_overlaps`, and then the pixels of each true region."""
    try:
        wanted = np.load(file) if file.suffix.lower() == ".npy" else tifffile.imread(file)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the regions {file} ({first_line(error)}). Save them as TIFF or .npy.") from error
    if wanted.shape not in (found.shape, found.shape[1:] if len(found) == 1 else None):
        raise InputError(f"{file} has the shape {wanted.shape}. Give one plane for each region, as {found.shape}.")
    wanted = wanted.reshape(found.shape) > 0
    return np.vstack([region_overlaps(wanted, found > 0), [np.count_nonzero(plane) for plane in wanted]])


def _paired(images: Sequence[Path], root: Path, folder: Path) -> list[Path]:
    answers = Names((str(file.relative_to(folder).with_suffix("")), file) for file in find_images(folder))
    files = []
    for image in images:
        name = image.relative_to(root)
        # `predict --save` keeps the suffix in the name where two images would share it.
        found = answers.find(str(name)) or answers.find(str(name.with_suffix("")))
        if len(found) != 1:
            raise InputError(
                f"{folder} has {len(found) or 'no'} files named {name.with_suffix('')}, for the image {name}. "
                "Give each image one answer, under the same path."
            )
        if found[0].samefile(image):
            raise InputError(f"{image} would be its own answer. Give --truth another folder than --data.")
        files.append(found[0])
    return files


def _read_mask(file: Path, is_volume: bool) -> Array:
    """A palette image's indices, or a grey one's values."""
    try:
        if file.suffix.lower() == ".npy":
            mask = np.load(file)
        else:
            with file.open("rb") as stream, open_with_pillow(stream) as image:
                if image.format == "JPEG":
                    raise ValueError("JPEG changes the values")
                ImageOps.exif_transpose(image, in_place=True)
                mask = np.asarray(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the mask {file} ({first_line(error)}). Save it as PNG.") from error
    if mask.ndim == 3 and not is_volume:
        colours = mask[..., : 3 if mask.shape[2] >= 3 else 1]
        if (colours != colours[..., :1]).any():
            raise InputError(
                f"{file} is in colour. Save each mask in grey or with a palette, with the class as its pixel."
            )
        mask = mask[..., 0]
    if mask.dtype.kind == "f" and (mask != np.rint(mask)).any():
        raise InputError(f"{file} has fractions. A mask's pixel must be its class index.")
    return mask


def _of_size(answer: Array, size: Size, file: Path) -> Array:
    if size_of(answer) != size:
        raise InputError(
            f"{file} is {answer.shape[1]} wide and {answer.shape[0]} high, and the result is {size[1]} by {size[0]}. "
            "Give the answers at the size of the results."
        )
    return answer
