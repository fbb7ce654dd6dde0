"""Our preprocessing against the user's own transform, and the settings that would make the two agree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

import numpy as np
from PIL import Image

from swin_deploy.errors import InputError
from swin_deploy.images.decode import white_level
from swin_deploy.images.feed import Feed
from swin_deploy.images.preprocess import normalise, prepare, resize
from swin_deploy.images.transforms import transformed
from swin_deploy.values.options import flag
from swin_deploy.values.results import StageResult
from swin_deploy.values.sizes import size_text
from swin_deploy.values.spec import Array, CropOffset, Interpolation, Preprocessing, ResizeMode, Size

# In levels of 255, root mean square. It leaves room for resizing in floats and not in bytes.
_MOST_LEVELS = 1.0
_MOST_IMAGES = 16
_SMALLEST_CROP = 0.65
_CROPPING: tuple[ResizeMode, ...] = ("crop", "squash-crop", "border")

Pair = tuple[Image.Image | Array, Array]


def check_pixels(feed: Feed) -> StageResult:
    """`feed` has the transform. The comparison of the outputs that follows sees every image, and this a few."""
    transform = feed.transform
    assert transform
    settings, size, feed = feed.preprocessing, feed.signature.size, feed.spread(_MOST_IMAGES)
    worst, name, pair = -1.0, "", None
    for index in range(len(feed.items)):
        image = feed.image(index)
        theirs = transformed(transform, image)
        if not np.array_equal(theirs, transformed(transform, image), equal_nan=True):
            raise InputError("Your transform is random. Give the one for evaluation, not the one for training.")
        ours = normalise(prepare(image, feed.signature, settings)[None], settings)[0]
        spread = 255 * np.array(settings.std)[:, None, None]
        levels = _rms((ours - theirs) * spread) if ours.shape == theirs.shape else math.inf
        if not levels <= worst:
            worst, name, pair, size = levels, feed.name(index), (image, theirs), (ours.shape[1], ours.shape[2])
    if worst <= _MOST_LEVELS:
        return StageResult(
            "Preprocessing", "passed", f"within {worst:.2f} of 255 levels of your transform", check="pixels"
        )
    assert pair
    own_size = (pair[1].shape[1], pair[1].shape[2])
    if not feed.signature.sizes:
        advice = _advice(pair, settings, size, own_size)
    elif own_size == size:  # Keeping an image's shape is squashing it to the size that it then has.
        advice = _advice(pair, replace(settings, resize="squash"), size, size)
    else:
        advice = (
            f"it gives {size_text(own_size)} and we {size_text(size)}; check --size, --shortest-edge and --longest-edge"
        )
    fault = (
        f"{worst:.1f} of 255 levels from your transform" if own_size == size else "another size than your transform's"
    )
    return StageResult("Preprocessing", "failed", f"{name} is {fault}; {advice}", check="pixels")


def _advice(pair: Pair, settings: Preprocessing, size: Size, own_size: Size) -> str:
    image, theirs = pair
    if not np.isfinite(theirs).all():
        return "that gives NaN or infinity"

    best, levels, mean, std = _nearest(image, theirs, settings)
    if levels > _MOST_LEVELS:
        reverses = len(theirs) == 3 and _nearest(image, theirs[::-1], settings)[1] <= _MOST_LEVELS
        cause = "it reverses the channels (BGR)" if reverses else "no settings match it"
        return f"{cause}, so export without the transform and give runner.run its tensors"
    flags = {} if own_size == size else {"size": size_text(own_size)}
    if (best.resize, best.crop_fraction) != (settings.resize, settings.crop_fraction):
        flags["resize"] = best.resize
        if best.resize not in ("squash", "fit"):
            flags["crop_fraction"] = f"{math.floor(best.crop_fraction * 1e5) / 1e5:g}"
    flags |= {
        key: getattr(best, key)
        for key in ("interpolation", "crop_offset")
        if getattr(best, key) != getattr(settings, key)
    }
    stretch = float(np.mean(std) / np.mean(settings.std))
    if isinstance(image, np.ndarray) and image.dtype != np.uint8 and not 0.5 < stretch < 2:
        flags["full_scale"] = f"{stretch * white_level(image, settings.full_scale, 'An image'):.4g}"
        mean, std = (tuple(value / stretch for value in part) for part in (mean, std))
    for key, values in (("mean", mean), ("std", std)):
        if not np.allclose(values, getattr(settings, key), atol=5e-4):
            flags[key] = ",".join(f"{round(value, 4) + 0:g}" for value in values)
    return "these settings would match: " + " ".join(f"{flag(key)} {value}" for key, value in flags.items())


def _nearest(
    image: Image.Image | Array, theirs: Array, settings: Preprocessing
) -> tuple[Preprocessing, float, tuple[float, ...], tuple[float, ...]]:
    """The best resize, and what `_fit` says of it."""
    size = (theirs.shape[1], theirs.shape[2])

    def miss(candidate: Preprocessing) -> float:
        return _fit(resize(image, size, candidate), theirs)[0]

    # The frame is found with one filter, and the filter then among the best frames.
    frames = sorted(_frames(settings, size), key=miss)[:3]
    details = itertools.product(frames, get_args(CropOffset), get_args(Interpolation))
    best = min((settings, *(replace(f, crop_offset=o, interpolation=i) for f, o, i in details)), key=miss)
    for _ in range(3 * (best.resize in ("border", "fit"))):  # These pad with the mean, which is itself being fitted.
        best = replace(best, mean=_fit(resize(image, size, best), theirs)[1])
    return best, *_fit(resize(image, size, best), theirs)


def _frames(settings: Preprocessing, size: Size) -> Iterator[Preprocessing]:
    """Every way to choose the pixels: each kind of resize, to each side that a crop may start from."""
    base = replace(settings, width_fraction=None)
    yield from (replace(base, resize="squash"), replace(base, resize="fit"))
    for side in range(size[0], int(size[0] / _SMALLEST_CROP) + 1):
        yield from (replace(base, resize=mode, crop_fraction=size[0] / side) for mode in _CROPPING)


def _fit(pixels: Array, theirs: Array) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    """The mean and std that bring these pixels nearest to their tensor, and the levels that are then left."""
    x, y = pixels.reshape(-1, len(theirs)).T.astype(np.float64), theirs.reshape(len(theirs), -1).astype(np.float64)
    centred_x, centred_y = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
    std = np.sqrt((np.square(centred_x).sum(1) + 1e-12) / (np.square(centred_y).sum(1) + 1e-12))
    mean = x.mean(1) - std * y.mean(1)
    # In the levels of an image that spans the whole scale, so that a wrong white level cannot shrink the error.
    contrast = min(max(float(x.max()), 1e-6) / 255, 1)
    return _rms(centred_x - std[:, None] * centred_y) / contrast, tuple(mean / 255), tuple(std / 255)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
