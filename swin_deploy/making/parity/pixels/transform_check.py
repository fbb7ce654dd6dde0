"""Our preprocessing against the user's own transform, and the settings that would make the two agree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from PIL import Image

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.preprocessing import CropOffset, Interpolation, Preprocessing, ResizeMode
from swin_deploy.bundle.sizes import size_text
from swin_deploy.errors import InputError
from swin_deploy.images.decode import white_level
from swin_deploy.images.feed import Feed
from swin_deploy.images.preprocess import normalise, prepare, resize
from swin_deploy.images.transforms import MOST_LEVELS, levels_between, transformed
from swin_deploy.making.sources.transform_reading import changed_flags, colours_of, flags_text
from swin_deploy.support.arrays import Array, Size

_MOST_IMAGES = 16
_SMALLEST_CROP = 0.65
_CROPPING: tuple[ResizeMode, ...] = ("crop", "squash-crop", "border")


@dataclass(frozen=True)
class _Difference:
    """One image, what the user's transform makes of it, the size that we give it, and the levels between the two."""

    name: str
    image: Image.Image | Array
    theirs: Array
    our_size: Size
    levels: float

    @property
    def their_size(self) -> Size:
        return self.theirs.shape[1], self.theirs.shape[2]


@dataclass(frozen=True)
class _Fit:
    """The mean and std that bring some pixels nearest to the user's tensor, and the levels that are then left."""

    levels: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


def check_pixels(feed: Feed) -> StageResult:
    """`feed` has the transform. This looks at a few of its images, and the check of the outputs then sees all."""
    feed = feed.spread(_MOST_IMAGES)
    differences = (_difference(feed, index) for index in range(len(feed.items)))
    worst = max(differences, key=lambda each: math.inf if math.isnan(each.levels) else each.levels)
    own = feed.preprocessing
    theirs = _with_their_colours(feed)
    if worst.levels <= MOST_LEVELS and "background" in (flags := changed_flags(own, theirs)):
        advice = flags_text({"background": flags["background"]})
        detail = f"your transform lays transparent pixels on another colour; these settings would match: {advice}"
        return StageResult("Preprocessing", "failed", detail, check="pixels")
    if worst.levels <= MOST_LEVELS:
        detail = f"within {worst.levels:.2f} of 255 levels of your transform"
        return StageResult("Preprocessing", "passed", detail, check="pixels")

    same_size = worst.their_size == worst.our_size
    if not feed.signature.sizes:
        advice = _advice(worst, own, theirs)
    elif same_size:  # Keeping an image's shape is squashing it to the size that it then has.
        advice = _advice(worst, replace(own, resize="squash"), replace(theirs, resize="squash"))
    else:
        advice = (
            f"it gives {size_text(worst.their_size)} and we {size_text(worst.our_size)}; "
            "check --size, --shortest-edge and --longest-edge"
        )
    fault = "another size than your transform's"
    if same_size:
        fault = f"{worst.levels:.1f} of 255 levels from your transform"
    return StageResult("Preprocessing", "failed", f"{worst.name} is {fault}; {advice}", check="pixels")


def _with_their_colours(feed: Feed) -> Preprocessing:
    """Our settings, with the transform's order of channels, padding and background."""
    assert feed.transform
    own = feed.preprocessing
    colours = colours_of(feed.transform, feed.signature.size) if feed.signature.channels == 3 else None
    if not colours:
        return own
    return replace(own, bgr=colours.bgr, fill=colours.fill or own.fill, background=colours.background or own.background)


def _difference(feed: Feed, index: int) -> _Difference:
    assert feed.transform
    settings = feed.preprocessing
    image = feed.image(index)
    theirs = transformed(feed.transform, image)
    if not np.array_equal(theirs, transformed(feed.transform, image), equal_nan=True):
        raise InputError("Your transform is random. Give the one for evaluation, not the one for training.")
    ours = normalise(prepare(image, feed.signature, settings)[None], settings)[0]
    levels = levels_between(ours, theirs, settings)
    return _Difference(feed.name(index), image, theirs, (ours.shape[1], ours.shape[2]), levels)


def _advice(difference: _Difference, settings: Preprocessing, start: Preprocessing) -> str:
    """The flags that change our `settings` into the best that a search from `start` finds."""
    image = difference.image
    theirs = difference.theirs[start.channel_order]
    if not np.isfinite(theirs).all():
        return "that gives NaN or infinity"

    best, fit = _nearest(image, theirs, start)
    if fit.levels > MOST_LEVELS:
        return "no settings match it, so export without the transform and give runner.run its tensors"
    flags = changed_flags(settings, start)
    if difference.their_size != difference.our_size:
        flags["size"] = size_text(difference.their_size)
    if (best.resize, best.crop_fraction) != (settings.resize, settings.crop_fraction):
        flags["resize"] = best.resize
        if best.resize in _CROPPING:
            flags["crop_fraction"] = f"{math.floor(best.crop_fraction * 1e5) / 1e5:g}"
    for key in ("interpolation", "crop_offset"):
        if getattr(best, key) != getattr(settings, key):
            flags[key] = getattr(best, key)
    normalisation = {"mean": np.array(fit.mean), "std": np.array(fit.std)}
    stretch = float(np.mean(fit.std) / np.mean(settings.std))
    if isinstance(image, np.ndarray) and image.dtype != np.uint8 and not 0.5 < stretch < 2:
        flags["full_scale"] = f"{stretch * white_level(image, settings.full_scale, 'An image'):.4g}"
        normalisation = {key: values / stretch for key, values in normalisation.items()}
    for key, values in normalisation.items():
        if not np.allclose(values, getattr(settings, key), atol=5e-4):
            flags[key] = tuple(values.tolist())
    return f"these settings would match: {flags_text(flags)}"


def _nearest(image: Image.Image | Array, theirs: Array, settings: Preprocessing) -> tuple[Preprocessing, _Fit]:
    """The resize that comes nearest to their tensor, and its fit."""
    size = (theirs.shape[1], theirs.shape[2])

    def fit(candidate: Preprocessing) -> _Fit:
        return _fit(resize(image, size, candidate), theirs)

    # The frame is found with one filter, and the filter then among the best frames.
    frames = sorted(_frames(settings, size), key=lambda frame: fit(frame).levels)[:3]
    candidates = [settings]
    for frame, offset, interpolation in itertools.product(frames, get_args(CropOffset), get_args(Interpolation)):
        candidates.append(replace(frame, crop_offset=offset, interpolation=interpolation))
    best = min(candidates, key=lambda candidate: fit(candidate).levels)
    # These pad with the mean, which is itself being fitted.
    if best.resize in ("border", "fit", "square") and not best.fill:
        for _ in range(3):
            best = replace(best, mean=fit(best).mean)
    return best, fit(best)


def _frames(settings: Preprocessing, size: Size) -> Iterator[Preprocessing]:
    """Every way to choose the pixels: each kind of resize, to each side that a crop may start from."""
    base = replace(settings, width_fraction=None)
    yield from (replace(base, resize=mode) for mode in ("squash", "fit", "square"))
    for side in range(size[0], int(size[0] / _SMALLEST_CROP) + 1):
        yield from (replace(base, resize=mode, crop_fraction=size[0] / side) for mode in _CROPPING)


def _fit(pixels: Array, theirs: Array) -> _Fit:
    x = pixels.reshape(-1, len(theirs)).T.astype(np.float64)
    y = theirs.reshape(len(theirs), -1).astype(np.float64)
    centred_x = x - x.mean(1, keepdims=True)
    centred_y = y - y.mean(1, keepdims=True)
    std = np.sqrt((np.square(centred_x).sum(1) + 1e-12) / (np.square(centred_y).sum(1) + 1e-12))
    mean = x.mean(1) - std * y.mean(1)
    # In the levels of an image that spans the whole scale, so that a wrong white level cannot shrink the error.
    contrast = min(max(float(x.max()), 1e-6) / 255, 1)
    return _Fit(_rms(centred_x - std[:, None] * centred_y) / contrast, tuple(mean / 255), tuple(std / 255))


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
