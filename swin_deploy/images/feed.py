"""A set of images, decoded one batch at a time so that memory does not grow with their number."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from swin_deploy.images.files import find_images, open_image
from swin_deploy.images.preprocess import normalise, resize
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.support.progress import track
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import Array, Preprocessing

SYNTHETIC_COUNT = 8
_MOST_SYNTHETIC = 32
# A graph with a batch range is checked at several sizes, so that a frozen batch cannot pass.
_BATCH_SIZES = (1, 2, 5)


@dataclass(frozen=True)
class ImageBatch:
    """The same images as the graph takes them and as the eager model does."""

    names: list[str]
    graph_input: Array
    eager_input: Array


@dataclass(frozen=True)
class Feed:
    """An item is an image file, the seed of a synthetic image, or ready pixels."""

    description: str
    items: Sequence[Path | int | Array]
    signature: Signature
    preprocessing: Preprocessing
    root: Path | None = None

    @classmethod
    def of(cls, folder: Path | None, signature: Signature, preprocessing: Preprocessing) -> Feed:
        """The images under a folder, or synthetic ones if there is none."""
        if folder is None:
            count = max(SYNTHETIC_COUNT, min(signature.batch.min, _MOST_SYNTHETIC))
            return cls(f"{count} seeded synthetic images", range(count), signature, preprocessing)
        paths = find_images(folder)
        return cls(
            f"{len(paths)} images from {printable(folder.resolve().name)}", paths, signature, preprocessing, folder
        )

    def subset(self, items: Sequence[Path | int | Array]) -> Feed:
        return replace(self, items=items)

    def spread(self, most: int) -> Feed:
        """At most this many of the images, evenly spaced."""
        return self.subset(self.items[:: -(-len(self.items) // most)])

    def batches(self, title: str, sizes: Sequence[int] = _BATCH_SIZES) -> Iterator[ImageBatch]:
        """Batches of the given sizes in turn, each moved into the graph's range. The last may be short."""
        allowed, indices = self.signature.batch, iter(track(range(len(self.items)), title))
        for size in itertools.cycle(sizes):
            if not (chosen := list(itertools.islice(indices, min(max(size, allowed.min), allowed.max)))):
                return
            yield self._batch(chosen)

    def singles(self, title: str) -> Iterator[ImageBatch]:
        """One image at a time, whatever the graph's batch."""
        return (self._batch([index]) for index in track(range(len(self.items)), title))

    def pixels(self, index: int) -> Array:
        item, signature = self.items[index], self.signature
        if isinstance(item, Path):
            return resize(open_image(item, signature.channels), signature.size, self.preprocessing)
        return dead_leaves(item, signature.size, signature.channels) if isinstance(item, int) else item

    def _batch(self, indices: list[int]) -> ImageBatch:
        pixels = np.stack([self.pixels(index) for index in indices]).astype(np.float32)
        names = [self.name(index) for index in indices]
        if self.signature.input_type == "uint8":
            pixels = np.rint(pixels).clip(0, 255).astype(np.uint8)
            return ImageBatch(names, pixels, normalise(pixels, self.preprocessing))
        tensor = normalise(pixels, self.preprocessing)
        return ImageBatch(names, tensor, tensor)

    def name(self, index: int) -> str:
        item = self.items[index]
        if not isinstance(item, Path):
            return f"synthetic {index}"
        return printable(str(item.relative_to(self.root) if self.root else item))


def printable(name: str) -> str:
    """A file name need not be valid UTF-8, but a report must be."""
    return name.encode(errors="surrogateescape").decode(errors="replace")
