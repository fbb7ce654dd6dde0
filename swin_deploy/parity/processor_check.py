"""Our preprocessing against the image processor that came with a whole model.

A bundle may take another size than the processor gives, so ours is applied at the processor's own size.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from PIL import Image

from swin_deploy.errors import InputError, first_line
from swin_deploy.images import scaling
from swin_deploy.images.feed import Feed
from swin_deploy.images.preprocess import normalise, prepare, resize, size_of
from swin_deploy.images.transforms import transformed
from swin_deploy.values.loaded_module import Processor
from swin_deploy.values.options import flag
from swin_deploy.values.results import StageResult, Status
from swin_deploy.values.sizes import size_text
from swin_deploy.values.spec import Preprocessing, Size

# In levels of 255, root mean square. It leaves room for resizing in floats and not in bytes.
MOST_LEVELS = 1.0
_MOST_IMAGES = 4
_FLAGS = ("resize", "crop_fraction", "interpolation", "mean", "std", "shortest_edge", "longest_edge")


def check_processor(processor: Processor, feed: Feed) -> StageResult:
    return StageResult("Preprocessing", *_verdict(processor, feed), check="pixels")


def _verdict(processor: Processor, feed: Feed) -> tuple[Status, str]:
    settings = feed.preprocessing
    signature = feed.signature
    if changed := [flag(key) for key in _FLAGS if getattr(settings, key) != getattr(processor.preprocessing, key)]:
        return "not run", f"the bundle's {' and '.join(changed)} replaces that of {processor.name}"
    if processor.inexact:
        return "not run", f"{processor.name} {processor.inexact}, and our resize stands in for that"
    if not feed.root:  # Synthetic images are then of 8 bits, and wide and tall by turns.
        eight_bits = replace(settings, full_scale=None)
        feed = replace(feed, items=range(2), signature=feed.signature.at(None), preprocessing=eight_bits)
    feed = feed.spread(_MOST_IMAGES)
    worst = None
    other_size = ""
    for index in range(len(feed.items)):
        image = feed.image(index)
        if not isinstance(image, Image.Image) and image.dtype != np.uint8:
            continue  # Processors take 8 bits.
        try:
            theirs = transformed(processor.call, image)
        except InputError as error:
            return "not run", f"{processor.name} fails ({first_line(error.__cause__ or error)})"
        size = (theirs.shape[1], theirs.shape[2])
        if size not in _sizes_by_rule(size_of(image), size, settings):
            return "failed", f"{processor.name} gives {feed.name(index)} the size {size_text(size)}, and we another"
        ours = normalise(resize(image, size, settings)[None], settings)[0]
        levels = float(np.sqrt(np.mean(np.square((ours - theirs) * 255 * np.reshape(settings.std, (-1, 1, 1))))))
        if not levels <= MOST_LEVELS:
            return "failed", f"{feed.name(index)} is {levels:.1f} of 255 levels from {processor.name}"
        worst = max(worst or 0, levels)
        own_size = size_of(prepare(image, signature, settings))
        if own_size != size and not settings.keeps_every_pixel:
            other_size = f" at its size; it gives {size_text(size)} where this bundle takes {size_text(own_size)}"
    if worst is None:
        return "not run", f"{processor.name} takes only images of 8 bits"
    return "passed", f"within {worst:.2f} of 255 levels of {processor.name}{other_size}"


def _sizes_by_rule(image: Size, theirs: Size, settings: Preprocessing) -> list[Size]:
    """The sizes that our settings allow for an image. A rule that aims at one size takes any."""
    if settings.resize == "edges":
        return [scaling.processor_size(image, settings)]
    if settings.keeps_every_pixel:
        return [image, scaling.padded_size(image, settings)]
    return [theirs]
