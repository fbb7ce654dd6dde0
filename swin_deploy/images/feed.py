"""A set of images, decoded one batch at a time so that memory does not grow with their number."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.sizes import size_text
from swin_deploy.images.depth import Levels
from swin_deploy.images.files import list_names
from swin_deploy.images.inputs import as_bytes, read_input
from swin_deploy.images.placement import Placement
from swin_deploy.images.preprocess import normalise, on_scale_of_255, padded, place, size_of
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.images.tiles import central_tile
from swin_deploy.images.transforms import Transform, WrongSize, transformed
from swin_deploy.images.trimaps import without_trimaps
from swin_deploy.support.arrays import Array, Arrays, Size
from swin_deploy.support.names import printable
from swin_deploy.support.progress import track

SYNTHETIC_COUNT = 8
_MOST_SYNTHETIC = 32
# A graph with a batch range is checked at several sizes, so that one which works at only a single size cannot pass.
_BATCH_SIZES = (1, 2, 5)
# The smallest size of a range comes this many times more, so that it makes a batch.
_REPEATS = 2


@dataclass(frozen=True)
class ImageBatch:
    """The same images as the graph takes them and as the eager model does, and where each lies in the input.

    `inputs` replace the examples of the model's other inputs.
    """

    names: list[str]
    graph_input: Array
    eager_input: Array
    placements: Sequence[Placement] = ()
    inputs: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class Feed:
    """The images that one check or one calibration runs on.

    items: each is an image file, the number of a synthetic image, or ready pixels.
    transform: if given, the eager model's input comes from it, and a synthetic image stands for a file.
    first_seed: the seed of synthetic image 0.
    inputs: the model's other inputs, where they are not the bundle's examples.
    """

    description: str
    items: Sequence[Path | int | Array]
    signature: Signature
    preprocessing: Preprocessing
    root: Path | None = None
    skipped: tuple[str, ...] = ()
    transform: Transform | None = None
    levels: Levels = field(default_factory=Levels, compare=False)
    first_seed: int = 0
    inputs: Arrays = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        """What the user should know of the images that have been read so far."""
        return [*self.skipped, *self.levels.warnings(self.signature.input_type == "uint8")]

    @classmethod
    def of(cls, folder: Path | None, signature: Signature, preprocessing: Preprocessing) -> Feed:
        """The images under a folder, or synthetic ones if there is none."""
        if folder is None and signature.trials:
            described = f"seeded synthetic images at {', '.join(map(size_text, signature.trials))}"
            return cls(described, range(len(signature.trials) + _REPEATS), signature, preprocessing)
        if folder is None:
            count = max(SYNTHETIC_COUNT, min(signature.batch.min, _MOST_SYNTHETIC))
            return cls(f"{count} seeded synthetic images", range(count), signature, preprocessing)
        names, skipped = list_names(folder)
        if preprocessing.trimap:
            names = without_trimaps(names)
        described = f"{len(names)} images from {printable(folder.resolve().name)}"
        return cls(described, list(map(Path, names)), signature, preprocessing, folder, skipped)

    def subset(self, items: Sequence[Path | int | Array]) -> Feed:
        return replace(self, items=items)

    def spread(self, most: int) -> Feed:
        """At most this many of the images, evenly spaced."""
        return self.subset(self.items[:: -(-len(self.items) // most)])

    def batches(self, title: str, sizes: Sequence[int] = _BATCH_SIZES) -> Iterator[ImageBatch]:
        """Batches of the given sizes in turn, each moved into the graph's range. One ends early where the size does."""
        allowed = self.signature.batch
        turns = itertools.cycle(sizes)
        for _, alike in itertools.groupby(self._prepared(title), key=lambda entry: entry[1].shape):
            while chosen := list(itertools.islice(alike, min(max(next(turns), allowed.min), allowed.max))):
                yield self._batch(chosen)

    def singles(self, title: str) -> Iterator[ImageBatch]:
        """One image at a time, whatever the graph's batch."""
        return (self._batch([entry]) for entry in self._prepared(title))

    def _prepared(self, title: str) -> Iterator[tuple[int, Array, Placement]]:
        return ((index, *self.placed(index)) for index in track(range(len(self.items)), title))

    def pixels(self, index: int) -> Array:
        return self.placed(index)[0]

    def placed(self, index: int) -> tuple[Array, Placement]:
        item = self.items[index]
        signature = self.signature
        if isinstance(item, Path) and signature.takes_volumes:
            middle = on_scale_of_255(central_tile(self._whole_image(index), signature.size), self.preprocessing)
            item = padded(middle, signature.size, self.preprocessing)
        if isinstance(item, Path) or self.transform:
            return place(self.image(index), signature, self.preprocessing)
        if isinstance(item, int):
            item = dead_leaves(self.first_seed + item, self._size(item), signature.channels)
        return item, Placement.filling(size_of(item))

    def _size(self, number: int) -> Size:
        trials = self.signature.trials
        return trials[max(number - _REPEATS, 0)] if trials else self.signature.size

    def image(self, index: int) -> Image.Image | Array:
        """An item before any resizing. For a model that never resizes, it is the central tile of a large image."""
        image = self._whole_image(index)
        return central_tile(image, self.signature.largest_size) if self.preprocessing.keeps_every_pixel else image

    def _whole_image(self, index: int) -> Image.Image | Array:
        """Synthetic images are wide and tall by turns, so that a crop shows."""
        item = self.items[index]
        white = self.preprocessing.full_scale
        if isinstance(item, Path):
            return read_input(item, item, self.signature, self.preprocessing, self.levels).covered()
        if not isinstance(item, int):
            return item
        side = max(*self.signature.size, 64)
        size = (side * 5 // 4 + item, side * 7 // 4 + 3 * item)
        size = size[::-1] if item % 2 else size
        if sizes := self.signature.sizes:  # No transform is meant for the shapes of a range's corners.
            size = (max(sizes.opt[0] - item, sizes.min[0]), max(sizes.opt[1] - 3 * item, sizes.min[1]))
        pixels = dead_leaves(self.first_seed + item, size, self.signature.channels)
        return (pixels * (white / 255)).astype(np.uint16 if 255 < white <= 65535 else np.float32) if white else pixels

    def _batch(self, entries: list[tuple[int, Array, Placement]]) -> ImageBatch:
        indices = [index for index, _, _ in entries]
        pixels = np.stack([own for _, own, _ in entries]).astype(np.float32)
        if self.signature.input_type == "uint8":
            pixels = as_bytes(pixels)
        tensor = eager = normalise(pixels, self.preprocessing)
        if self.transform:
            theirs = [transformed(self.transform, self.image(index)) for index in indices]
            if other := {image.shape[1:] for image in theirs} - {tensor.shape[2:]}:
                raise WrongSize(f"your transform gives images of {size_text(other.pop())}")
            eager = np.stack(theirs)
        names = [self.name(index) for index in indices]
        placements = [placement for _, _, placement in entries]
        return ImageBatch(
            names, pixels if self.signature.input_type == "uint8" else tensor, eager, placements, self.inputs
        )

    def name(self, index: int) -> str:
        item = self.items[index]
        if isinstance(item, Path):
            return printable(str(item.relative_to(self.root) if self.root else item))
        if self.signature.trials and isinstance(item, int) and not self.transform:
            return f"synthetic {index} at {size_text(self._size(item))}"
        return f"synthetic {index}"
