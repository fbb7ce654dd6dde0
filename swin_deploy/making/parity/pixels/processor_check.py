"""Our preprocessing against the image processor that came with a model.

A bundle may take another size than the processor gives, so ours is applied at the processor's own size.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from PIL import Image

from swin_deploy.bundle.parity_report import StageResult, Status
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.sizes import size_text
from swin_deploy.errors import InputError, first_line
from swin_deploy.images import scaling
from swin_deploy.images.feed import Feed
from swin_deploy.images.preprocess import normalise, prepare, resize, size_of
from swin_deploy.images.transforms import MOST_LEVELS, Processor, levels_between, transformed
from swin_deploy.making.options import Overrides
from swin_deploy.making.sources.preprocessing import overridden
from swin_deploy.support.arrays import Array, Size
from swin_deploy.support.options import flag

_MOST_IMAGES = 4
_FLAGS = ("resize", "crop_fraction", "interpolation", "mean", "std", "shortest_edge", "longest_edge", "bgr", "fill")
_OTHER_NAMES = {"bgr": "channel_order", "fill": "pad_colour"}


def check_processor(processor: Processor, feed: Feed) -> StageResult:
    return StageResult("Preprocessing", *_verdict(processor, feed), check="pixels")


def _verdict(processor: Processor, feed: Feed) -> tuple[Status, str]:
    """Where a flag replaces a setting, the processor's other steps must still be reproduced."""
    if processor.inexact:
        return "not run", f"{processor.name} {processor.inexact}, and the resize that you chose stands in for that"
    own = overridden(processor.preprocessing, feed.signature.channels, Overrides(), [])
    changed = [key for key in _FLAGS if getattr(feed.preprocessing, key) != getattr(own, key)]
    flags = " and ".join(flag(_OTHER_NAMES.get(key, key)) for key in changed)
    replaced = f"the bundle's {flags} replaces that of {processor.name}"
    if {"resize", "crop_fraction"} & set(changed) or len(own.mean) != len(feed.preprocessing.mean):
        return "not run", replaced
    settings = replace(feed.preprocessing, **{key: getattr(own, key) for key in changed})
    status, detail = _compared(processor, feed, settings)
    if status == "failed":
        detail += "; choose a resize to stand in for it with --resize"
    return ("not run", replaced) if changed and status == "passed" else (status, detail)


def _compared(processor: Processor, feed: Feed, settings: Preprocessing) -> tuple[Status, str]:
    signature = feed.signature
    feed = feed.spread(_MOST_IMAGES)
    if not feed.root or not _has_8_bits(feed.image(0)):  # Synthetic images are then wide and tall by turns.
        eight_bits = replace(settings, full_scale=None)
        feed = replace(feed, root=None, items=range(2), signature=signature.at(None), preprocessing=eight_bits)
    worst = 0.0
    other_size = ""
    for index in range(len(feed.items)):
        image = feed.image(index)
        if not _has_8_bits(image):
            continue  # Processors take 8 bits.
        try:
            theirs = transformed(processor.call, image)
        except InputError as error:
            status: Status = "failed" if signature.channels == 3 else "not run"  # Many take only RGB.
            return status, f"{processor.name} fails ({first_line(error.__cause__ or error)})"
        size = (theirs.shape[1], theirs.shape[2])
        if size not in _sizes_by_rule(size_of(image), processor.size or size, settings):
            return "failed", f"{processor.name} gives {feed.name(index)} the size {size_text(size)}, and we another"
        ours = normalise(resize(image, size, settings)[None], settings)[0]
        levels = levels_between(ours, theirs, settings)
        if not levels <= MOST_LEVELS:
            return "failed", f"{feed.name(index)} is {levels:.1f} of 255 levels from {processor.name}"
        worst = max(worst, levels)
        own_size = size_of(prepare(image, signature, settings))
        if own_size != size and not settings.keeps_every_pixel:
            other_size = f" at its size; it gives {size_text(size)} where this bundle takes {size_text(own_size)}"
    return "passed", f"within {worst:.2f} of 255 levels of {processor.name}{other_size}"


def _has_8_bits(image: Image.Image | Array) -> bool:
    return isinstance(image, Image.Image) or image.dtype == np.uint8


def _sizes_by_rule(image: Size, usual: Size, settings: Preprocessing) -> list[Size]:
    """The sizes that our settings allow for an image. `usual` is that of a rule that aims at one size."""
    if settings.resize == "edges":
        return [scaling.processor_size(image, settings)]
    if settings.keeps_every_pixel:
        return [image, scaling.padded_size(image, settings)]
    return [usual]
