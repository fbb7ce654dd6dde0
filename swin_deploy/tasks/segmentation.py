"""Semantic segmentation: a class for every pixel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image

from swin_deploy.bundle.decoding import HALF_WAY
from swin_deploy.errors import InputError
from swin_deploy.images.encode import write_png
from swin_deploy.images.geotiff import Raster
from swin_deploy.images.header import Header
from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import Resampler, blended, nearest_indices
from swin_deploy.images.tiles import Mosaic, Tile
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.base import WITHOUT_TIES, Stitcher, Task, sigmoid, softmax
from swin_deploy.tasks.drawing import palette
from swin_deploy.tasks.enlarged import Enlarged
from swin_deploy.tasks.results import MapResult
from swin_deploy.tasks.winners import mark_winners, mark_winners_of_queries

# A pixel is a near tie if eager's lead over the bundle's class is under this share of its usual lead over the mean.
NEAR_TIE = 0.05
# A class with a smaller share of the pixels is left out of the judged mIoU, as a few pixels would decide its figure.
SMALLEST_JUDGED_SHARE = 0.002
_PIXELS_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Mask(MapResult):
    """`classes` is [rows, columns] of class indices, or for a volume [slices, rows, columns].

    Pixels for which the model gave nothing have the type's highest value, unless the model has so many classes, its
    `class_count`, that this is one of them.
    """

    classes: Array
    labels: tuple[str, ...]
    class_count: int | None = None

    def to_dict(self) -> dict[str, Any]:
        flat = self.classes.ravel()
        highest = np.iinfo(flat.dtype).max
        counts = np.zeros(highest + 1, np.int64)
        for start in range(0, len(flat), _PIXELS_AT_ONCE):  # bincount makes a copy of 8 bytes a pixel.
            counts += np.bincount(flat[start : start + _PIXELS_AT_ONCE], minlength=len(counts))
        counts = counts[: self.class_count or highest]
        present = [index for index in np.argsort(-counts, kind="stable").tolist() if counts[index]]
        return {"shares": [share_entry(index, self.labels, int(counts[index]) / len(flat)) for index in present]}

    @property
    def suffix(self) -> str:
        return ".npy" if self.classes.ndim == 3 else ".png"

    def write(self, file: IO[bytes]) -> None:
        if self.suffix == ".npy":
            np.save(file, self.classes)
        elif self.classes.dtype == np.uint8:
            image = _coloured(self)
            if self.missing is not None:  # That is how a PNG states its no-data value.
                image.info["transparency"] = np.iinfo(np.uint8).max
            write_png(file, image)
        else:
            write_png(file, self.classes)

    def raster(self) -> Raster:
        classes = self.with_spare_value()
        colours = palette() if classes.dtype == np.uint8 else ()
        return Raster(classes[..., None], no_data=np.iinfo(classes.dtype).max, palette=colours)

    def with_spare_value(self) -> Array:
        """`classes`, in a type whose highest value is no class."""
        return self.classes.astype(np.uint16) if self.class_count == 256 else self.classes


class Segmentation(Task[Mask]):
    name = "segmentation"
    columns: ClassVar[dict[str, Any]] = {"shares": [{"index": int, "label": str, "share": float}]}
    default_limits: ClassVar = {"pixel_agreement" + WITHOUT_TIES: 99, "miou" + WITHOUT_TIES: 90}

    def decode(self, outputs: Arrays, placement: Placement) -> Mask:
        if self.takes_volumes:
            return self._mask(seen_part(*self._scores(outputs, placement)).argmax(axis=0).astype(self.dtype))
        classes = np.full(placement.image, np.iinfo(self.dtype).max, self.dtype)
        if enlarged := [output for output in outputs.values() if isinstance(output, Enlarged)]:
            mark_winners(classes, enlarged[0], placement)
        elif self.decoding.form == "mask-queries":
            logits = self.output(outputs, "masks")
            mark_winners_of_queries(classes, logits, self._shares(outputs), self.decoding.mask_side, placement)
        elif self._gives_indices(outputs):
            indices, placement = self._checked_indices(outputs, placement)
            sources = np.ix_(*(nearest_indices(indices.shape[axis], placement, axis) for axis in (0, 1)))
            classes[np.ix_(placement.seen(0), placement.seen(1))] = indices.astype(self.dtype)[sources]
        else:
            mark_winners(classes, *self._scores(outputs, placement))
        return self._mask(classes)

    def stitcher(
        self, image: Image.Image | Array, channels: int, header: Header | None = None, in_strips: bool = False
    ) -> Stitcher[Mask]:
        mosaic = Mosaic(self.dtype, in_strips=in_strips)

        def add(tile: Tile, outputs: Arrays) -> None:
            mosaic.add(tile, lambda placement: self.decode(outputs, placement).classes)

        return Stitcher(add, lambda: self._mask(mosaic.whole))

    def without_missing(self, result: Mask, missing: Array) -> Mask:
        classes = result.with_spare_value()
        classes[missing] = np.iinfo(classes.dtype).max
        return self._mask(classes)

    def joined(self, strips: Sequence[tuple[dict[str, Any], int]]) -> dict[str, Any]:
        return {"shares": sorted(joined_shares(strips, self.labels), key=lambda entry: -entry["share"])}

    def describe(self, row: dict[str, Any]) -> list[str]:
        return [f"{entry['share']:6.1%}  {entry['label']}" for entry in row["shares"]]

    @property
    def suffix(self) -> str:
        return ".npy" if self.takes_volumes else ".png"

    def draw(self, result: Mask, photograph: Image.Image) -> Image.Image:
        photograph.paste(_coloured(result).convert("RGB"), mask=Image.new("L", photograph.size, 128))
        return photograph

    def difference(self, reference: Mask, result: Mask) -> Array:
        return reference.classes != result.classes

    def compare(self, reference: Arrays, outputs: Arrays, placement: Placement) -> Array:
        """[with near ties or without, 3, classes], as `overlaps` counts them, at the resolution of the scores."""
        return self.compare_each([reference], outputs, placement)[0]

    def compare_each(self, references: Sequence[Arrays], outputs: Arrays, placement: Placement) -> list[Array]:
        if self._gives_indices(references[0]):
            found, *wanted = (seen_part(*self._checked_indices(side, placement)) for side in (outputs, *references))
            return [np.stack([overlaps(each, found, self.decoding.classes)] * 2) for each in wanted]
        found, _ = _winners(seen_part(*self._scores(outputs, placement)))
        return [self._counts(seen_part(*self._scores(each, placement)), found) for each in references]

    def _counts(self, scores: Array, found: Array) -> Array:
        wanted, best = _winners(scores)
        mean = scores.mean()
        if not np.isfinite(mean):
            mean = scores.mean(where=np.isfinite(scores))
        is_tie = best - np.take_along_axis(scores, found[None], axis=0)[0] <= NEAR_TIE * (best.mean() - mean)
        forgiven = np.where(is_tie, wanted, found)
        return np.stack([overlaps(wanted, side, self.decoding.classes) for side in (found, forgiven)])

    def compare_results(self, reference: Mask, result: Mask) -> Array:
        return np.stack([overlaps(reference.classes, result.classes, self.decoding.classes)] * 2)

    def measures(self, counts: Array) -> dict[str, float]:
        judged = overlap_measures(counts[1], SMALLEST_JUDGED_SHARE)
        return overlap_measures(counts[0]) | {name + WITHOUT_TIES: figure for name, figure in judged.items()}

    def _mask(self, classes: Array) -> Mask:
        return Mask(classes, self.labels, self.decoding.classes)

    @property
    def dtype(self) -> type[np.unsignedinteger[Any]]:
        spare = 1 if self.preprocessing.crops or self.decoding.border else 0
        return np.uint8 if self.decoding.classes + spare <= 256 else np.uint16

    def _gives_indices(self, outputs: Arrays) -> bool:
        return self.decoding.form == "map" and self.output(outputs, "map").dtype.kind != "f"

    def _checked_indices(self, outputs: Arrays, placement: Placement) -> tuple[Array, Placement]:
        (indices,), placement = self.placed_map(outputs, placement)
        if indices.min() < 0 or indices.max() >= self.decoding.classes:
            raise InputError(
                f"The model gives classes from {indices.min()} to {indices.max()}, and the bundle has "
                f"{self.decoding.classes}. Export it with --labels that name every class."
            )
        return indices, placement

    def _shares(self, outputs: Arrays) -> Array:
        """[queries, classes], without the last class, which is no object."""
        return softmax(self.output(outputs, "logits"))[:, :-1]

    def _scores(self, outputs: Arrays, placement: Placement) -> tuple[Array, Placement]:
        """[classes, rows, columns], and a placement whose canvas they span."""
        if self.decoding.form == "mask-queries":
            return _shared_out(self.output(outputs, "masks"), self._shares(outputs), self.decoding.mask_side), placement
        scores, placement = self.placed_map(outputs, placement)
        if len(scores) == 1:
            scores = np.concatenate([np.full_like(scores, HALF_WAY[self.decoding.scale]), scores])
        return scores, placement


def share_entry(index: int, labels: Sequence[str], share: float) -> dict[str, Any]:
    return {"index": index, "label": labels[index] if index < len(labels) else str(index), "share": share}


def joined_shares(strips: Sequence[tuple[dict[str, Any], int]], labels: Sequence[str]) -> list[dict[str, Any]]:
    """The shares of a whole result, by index. The first argument is that of `Task.joined`."""
    counts = Counter[int]()
    for row, pixels in strips:
        counts.update({entry["index"]: round(entry["share"] * pixels) for entry in row["shares"]})
    total = sum(pixels for _, pixels in strips)
    return [share_entry(index, labels, count / total) for index, count in sorted(counts.items())]


def _winners(scores: Array) -> tuple[Array, Array]:
    """The argmax and the max along the first axis. NumPy's own argmax would first transpose all the scores."""
    best = scores.max(axis=0)
    classes = np.zeros(best.shape, np.intp)
    for index in reversed(range(len(scores))):
        np.putmask(classes, scores[index] == best, index)
    return classes, best


def _shared_out(masks: Array, shares: Array, side: int | None) -> Array:
    """Each class's share of every query's mask, summed. The masks are first resized to a square, a block at a time."""
    if not side:
        return np.tensordot(shares.T, sigmoid(masks), axes=1)
    scores = np.empty((shares.shape[1], side, side), np.float32)
    for rows, columns in Resampler(masks.shape[1:], Placement.filling((side, side))).blocks():
        block = sigmoid(blended(masks[:, rows.source, columns.source], rows, columns))
        scores[:, rows.target, columns.target] = np.tensordot(shares.T, block, axes=1)
    return scores


def overlaps(wanted: Array, found: Array, classes: int) -> Array:
    """[3, classes]: the pixels of each class that both sides have, that `wanted` has, and that `found` has."""
    sides = (wanted[wanted == found], wanted, found)
    return np.stack([np.bincount(side.ravel(), minlength=classes)[:classes] for side in sides])


def overlap_measures(counts: Array, smallest_share: float = 0) -> dict[str, float]:
    """The mIoU is over the classes that either side has on more than this share of the pixels."""
    both, wanted, found = counts
    either = wanted + found - both
    if not wanted.sum():
        return {}
    counted = (either > smallest_share * wanted.sum()) | (either == either.max())
    return {
        "pixel_agreement": float(100 * both.sum() / wanted.sum()),
        "miou": float(100 * np.mean(both[counted] / either[counted])),
    }


def seen_part(planes: Array, placement: Placement) -> Array:
    """The part of some planes, or of a volume's, that is not padding."""
    seen = placement.within_canvas
    stretches: list[Any] = [...]
    for axis, length in enumerate(planes.shape[-len(seen.canvas) :]):
        start = seen.offset[axis] * length // seen.canvas[axis]
        stop = -(-(seen.offset[axis] + seen.image[axis]) * length // seen.canvas[axis])
        stretches.append(slice(start, stop))
    return planes[tuple(stretches)]


def _coloured(mask: Mask) -> Image.Image:
    """A palette image. Past 256 classes, the colours repeat."""
    image = Image.fromarray(mask.classes.astype(np.uint8, copy=False))
    image.putpalette(palette())
    return image
