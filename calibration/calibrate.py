"""From images, or from a cache, to a calibration."""

from __future__ import annotations

from typing import Any

from swin_deploy.calibration import cache
from swin_deploy.calibration.fallback import choose_fallback
from swin_deploy.calibration.fit import fit_scales
from swin_deploy.calibration.simulate import Simulator
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.support.progress import log, step
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.options import CalibrationOptions, flag
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import Preprocessing

_MOST_HELD_OUT = 32


def calibrate(checkpoint: Checkpoint, signature: Signature, options: CalibrationOptions) -> cache.Calibration:
    model, subject = Simulator(checkpoint, signature.kinds), cache.subject_of(checkpoint, signature)
    return calibrated(model, subject, signature, checkpoint.spec.preprocessing, options)


def calibrated(
    model: Simulator,
    subject: dict[str, Any],
    signature: Signature,
    settings: Preprocessing,
    options: CalibrationOptions,
) -> cache.Calibration:
    """A quarter of the images, up to 32, are held out to judge the fallback."""
    path = options.calibration_cache
    if path and path.exists():
        stored = cache.load_for(path, subject, model.weights)
        for keyword, made_with in (("calibration_method", stored.method), ("calibration_sqnr", stored.min_sqnr)):
            if keyword in options.model_fields_set and getattr(options, keyword) != made_with:
                raise InputError(
                    f"The calibration cache {path} was made with {flag(keyword)} {made_with}. "
                    "Drop the flag, or name a new --calibration-cache."
                )
        log.info("Using the scales in %s; delete it to calibrate again", path)
        return stored

    feed = Feed.of(options.calibration_data, signature, settings)
    count = len(feed.items)
    if count < 2:
        raise InputError("Calibration needs at least 2 images, and about 100 are best. Add to --calibration-data.")
    held = range(1, count, max(4, -(-count // _MOST_HELD_OUT)))
    fitting = feed.subset([item for index, item in enumerate(feed.items) if index not in held])
    with step(f"Calibrating on {len(fitting.items)} of {feed.description}"):
        layers = fit_scales(model, fitting, options.calibration_method)
    with step(f"Choosing FP16 layers on the other {len(held)}"):
        fallback, sqnr = choose_fallback(
            model, feed.subset([feed.items[i] for i in held]), layers, options.calibration_sqnr
        )
    for note in feed.notes:
        log.warning("%s", note)
    result = cache.Calibration(
        subject, options.calibration_method, options.calibration_sqnr, count, sqnr, tuple(fallback), layers
    )
    if path:
        cache.save(result, path)
    return result
