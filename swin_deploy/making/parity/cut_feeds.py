"""Feeds that are cut from the user's images: their tiles, or copies at the sizes of synthetic ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.images.inputs import read_input
from swin_deploy.images.placement import Placement
from swin_deploy.images.preprocess import size_of
from swin_deploy.images.resample import resized
from swin_deploy.images.tiles import cut, tiles_of
from swin_deploy.support.arrays import Array
from swin_deploy.tasks.options import ResultOptions
from swin_deploy.tasks.setting_up import check_options, tile_settings

_Make = Callable[[int], tuple[Array, Placement]]


@dataclass(frozen=True, kw_only=True)
class _CutFeed(Feed):
    """A feed whose items are numbers, for which `make` gives the pixels."""

    make: _Make
    names: list[str]

    def placed(self, index: int) -> tuple[Array, Placement]:
        return self.make(self._number(index))

    def name(self, index: int) -> str:
        return self.names[self._number(index)]

    def _number(self, index: int) -> int:
        number = self.items[index]
        assert isinstance(number, int)
        return number


def _cut_feed(like: Feed, make: _Make, names: list[str]) -> Feed:
    return _CutFeed(**vars(replace(like, items=range(len(names)))), make=make, names=names)


def in_place_of(synthetic: Feed, real: Feed) -> Feed:
    """As many of the real images as there are synthetic ones, each stretched to the size of one of those."""

    def stretched(number: int) -> tuple[Array, Placement]:
        size = size_of(synthetic.pixels(number))
        pixels = real.pixels(number % len(real.items))
        if size_of(pixels) != size:
            pixels = resized(pixels.transpose(2, 0, 1).astype(np.float32), size).transpose(1, 2, 0)
        return pixels, Placement.filling(size)

    return _cut_feed(synthetic, stretched, [real.name(n % len(real.items)) for n in range(len(synthetic.items))])


def tile_feed(manifest: Manifest, feed: Feed) -> Feed:
    """Every tile that `predict --tile` would run for these images."""
    check_options(manifest, ResultOptions(tile=True))
    if not feed.root:
        raise InputError("--tile cuts your images into tiles. Give them with --data, or remove it.")
    decoding = manifest.decoding
    assert decoding
    signature = feed.signature
    settings = feed.preprocessing

    @functools.lru_cache(maxsize=1)
    def image(index: int) -> Image.Image | Array:
        path = feed.items[index]
        assert isinstance(path, Path)
        return read_input(path, path, signature, settings, feed.levels).covered()

    tiles = []
    names = []
    for index in range(len(feed.items)):
        for tile in tiles_of(size_of(image(index)), signature, settings, decoding.tile_step, None, decoding.border):
            tiles.append((index, tile))
            names.append(f"{feed.name(index)}, tile at {','.join(str(span.start) for span in tile.spans)}")

    def pixels(number: int) -> tuple[Array, Placement]:
        index, tile = tiles[number]
        return cut(image(index), tile, signature.channels, tile_settings(manifest, settings)), tile.placement

    return _cut_feed(replace(feed, description=f"{len(tiles)} tiles of {feed.description}"), pixels, names)
