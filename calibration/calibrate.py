"""From images, or from a cache, to a calibration."""

from __future__ import annotations

from collections.abc import Callable

from swin_deploy.calibration import cache
from swin_deploy.calibration.fit import fit_scales
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.calibration.search import choose_fallback
from swin_deploy.calibration.simulate import Simulation
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.model import Model
from swin_deploy.making.options import CalibrationOptions
from swin_deploy.support.options import flag
from swin_deploy.support.progress import log, step
from swin_deploy.support.sqnr import decibels

_MOST_HELD_OUT = 32

# Adds to a new calibration before it is stored, given the images to fit on and those that are held out.
Extension = Callable[[cache.Calibration, Feed, Feed], cache.Calibration]


def calibrate_model(
    model: Model, options: CalibrationOptions, feed: Feed, extend: Extension | None = None
) -> cache.Calibration:
    """A quarter of the images, up to 32, are held out to choose the layers that stay in FP16."""
    simulation = Simulation(model.submodules, model.surroundings)
    path = options.calibration_cache
    if path and path.exists():
        stored = cache.load_for(path, model.calibration_subject, simulation.layers.values(), model.earlier_hashes)
        for keyword, made_with in (("calibration_method", stored.method), ("calibration_sqnr", stored.min_sqnr)):
            if keyword in options.model_fields_set and getattr(options, keyword) != made_with:
                raise InputError(
                    f"The calibration cache {path} was made with {flag(keyword)} {made_with}. "
                    "Remove the flag, or name a new --calibration-cache."
                )
        log.info("Using the scales in %s; delete it to calibrate again", path)
        return stored

    count = len(feed.items)
    if count < 2:
        raise InputError(
            "Calibration needs at least 2 images that the gate does not judge, and about 100 are best. "
            "Add to --calibration-data."
        )
    held = range(1, count, max(4, -(-count // _MOST_HELD_OUT)))
    fitting = feed.subset([item for index, item in enumerate(feed.items) if index not in held])
    held_out = feed.subset([feed.items[index] for index in held])
    layers: dict[str, LayerScales] = {}
    fallback: list[str] = []
    sqnr = decibels(signal=1, noise=0)
    if simulation.layers:  # A model in which no block was replaced has only traced layers.
        with step(f"Calibrating on {len(fitting.items)} of {feed.description}"):
            layers = fit_scales(simulation, fitting, options.calibration_method)
        with step(f"Choosing FP16 layers on the other {len(held)}"):
            fallback, sqnr = choose_fallback(simulation, held_out, layers, options.calibration_sqnr)
    for note in feed.notes:
        log.warning("%s", note)
    result = cache.Calibration(
        subject=model.calibration_subject,
        method=options.calibration_method,
        min_sqnr=options.calibration_sqnr,
        images=count,
        held_out_sqnr=sqnr,
        fp16_layers=tuple(fallback),
        layers=layers,
    )
    if extend:
        result = extend(result, fitting, held_out)
    if path:
        cache.save(result, path)
    return result
