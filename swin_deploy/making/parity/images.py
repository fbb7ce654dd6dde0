"""The stages that run on images, which `export` and `verify --data` share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError, first_line
from swin_deploy.images.feed import Feed
from swin_deploy.images.synthetic import extreme_images
from swin_deploy.images.transforms import Processor, WrongSize
from swin_deploy.making.model.model import Model, Reference
from swin_deploy.making.parity.compare import compare_with_eager
from swin_deploy.making.parity.pixels.processor_check import check_processor
from swin_deploy.making.parity.pixels.transform_check import check_pixels
from swin_deploy.making.parity.synthetic import is_excused, synthetic_or_real
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate, affordable
from swin_deploy.support.hardware import memory_limit

# The two sides' pixels may differ by rounding to 8 bits, so the limit of an FP32 or FP16 graph cannot hold here.
_FILE_TO_OUTPUT_DB = 20.0
# Nearly flat images magnify rounding in every norm, and a missing step leaves far less than this.
_EXTREME_IMAGES_DB = 50.0
# The estimate of memory is a lower bound, so the largest batch is tried only if it fits this many times.
_MEMORY_MARGIN = 3


def compare_on_images(
    bundle: Bundle,
    model: Model,
    candidates: Sequence[Candidate],
    feed: Feed,
    min_accuracy: float | None,
    task_limits: Limits | None = None,
    tiles: Feed | None = None,
) -> tuple[list[StageResult], list[str]]:
    """Every route on the images or on their `tiles`, then across the ranges, and then with the user's own transform."""
    candidates = [each if each.check == "model" else replace(each, min_accuracy=min_accuracy) for each in candidates]
    with_task = [each if each.check == "model" else replace(each, task_limits=task_limits) for each in candidates]
    stages, notes = compare_with_eager(bundle, with_task, model.reference, tiles or feed)
    synthetic = Feed.of(None, feed.signature, feed.preprocessing)
    unclassified = [replace(each, min_agreement=None, min_accuracy=None) for each in candidates]
    if feed.root and feed.signature.sizes:  # The user's images need not reach the ends of the range.
        across = [each.named("across the range", check="sizes") for each in unclassified]
        stages += synthetic_or_real(_check(bundle, across, model.reference), synthetic, feed)
        notes.append(f"The range was tried on {synthetic.description}.")
    stages += _at_other_lengths(bundle, model, unclassified, synthetic, feed)
    if model.surroundings.traced and not feed.signature.batch.fixed:
        stages += _at_largest_batch(bundle, model, last_that_runs(unclassified), synthetic, feed)
    if model.surroundings.traced:
        stages += _on_extreme_images(bundle, model, unclassified[0], synthetic, feed)
    if model.transform and tiles:  # A transform resizes the whole image, and so says nothing of a tile's results.
        stages += _with_transform(bundle, model, last_that_runs(candidates), feed)[:1]
    elif model.transform:
        stages += _with_transform(bundle, model, last_that_runs(candidates), feed)
    elif model.processor:
        stages.append(check_processor(model.processor, feed))
    return stages, notes


def last_that_runs(candidates: Sequence[Candidate]) -> Candidate:
    """That is the route which users get by default."""
    return [candidate for candidate in candidates if isinstance(candidate.runner, Runner)][-1]


def _check(
    bundle: Bundle, paths: Sequence[Candidate], reference: Reference, rows: int | None = None
) -> Callable[[Feed], list[StageResult]]:
    return lambda feed: compare_with_eager(bundle, paths, reference, feed, rows)[0]


def _at_other_lengths(
    bundle: Bundle, model: Model, paths: Sequence[Candidate], synthetic: Feed, real: Feed
) -> list[StageResult]:
    signature = synthetic.signature
    feed = replace(synthetic, signature=signature.at(signature.smallest_size), items=range(1))
    running = [path for path in paths if isinstance(path.runner, Runner)]
    stages = []
    for length in signature.lengths:
        assert model.reference_given
        for trial in length.trials:
            inputs = length.resized(model.examples, trial)
            named = [path.named(f"{length.axes[0][0]} of length {trial}", check="sizes") for path in running]
            check = _check(bundle, named, model.reference_given(inputs))
            stages += synthetic_or_real(check, replace(feed, inputs=inputs), real)
    return stages


def _at_largest_batch(bundle: Bundle, model: Model, path: Candidate, synthetic: Feed, real: Feed) -> list[StageResult]:
    """The other stages start at the smallest batch. Traced nodes may be wrong at the other end of the range."""
    signature = synthetic.signature
    rows = signature.batch.max
    path = path.named(f"at a batch of {rows}", check="batch")
    needed = model.footprint.needed(_MEMORY_MARGIN * rows)
    if needed > memory_limit() and rows > affordable(signature).batch.max:
        return [path.stage("not run", f"that batch may need {needed / 1e9:.1f} GB of memory")]
    feed = replace(synthetic, signature=signature.at(signature.smallest_size), items=range(rows))
    return synthetic_or_real(_check(bundle, [path], model.reference, rows), feed, real)


def _on_extreme_images(bundle: Bundle, model: Model, path: Candidate, synthetic: Feed, real: Feed) -> list[StageResult]:
    """A clamp, a threshold or a hook that ordinary images never reach may be missing from a trace."""
    if path.check != "model" and not (bundle.manifest.recipe.exact and not (path.route.on_gpu or path.route.fused)):
        return []  # Only the FP32 graph tells a fault from rounding on such images.
    path = path.named("extreme images", check="extremes", min_sqnr=_EXTREME_IMAGES_DB)
    signature = synthetic.signature.at(synthetic.signature.smallest_size)
    feed = replace(synthetic, signature=signature, items=extreme_images(signature.size, signature.channels))
    try:
        stages, _ = compare_with_eager(bundle, [path], model.reference, feed)
    except InputError as error:  # The model or the graph gives no answer there, which is not a wrong one.
        return [path.stage("not run", first_line(error))]
    failed = [stage.sqnr or 0 for stage in stages if stage.status == "failed"]
    if failed and real.root and is_excused(min(failed), model.reference, feed):
        reason = f"they give {min(failed):.1f} dB, which rounding may cause on images so unlike yours"
        return [path.stage("not run", reason)]
    return [stage for stage in stages if stage.status != "not run"]


def _with_transform(bundle: Bundle, model: Model, path: Candidate, feed: Feed) -> list[StageResult]:
    assert model.transform
    if feed.preprocessing.keeps_every_pixel:  # The transform's size follows the image, where ours is one tile.
        return [check_processor(Processor("your transform", model.transform, feed.preprocessing), feed)]
    feed = replace(feed, transform=model.transform)
    if feed.signature.sizes and not feed.root:
        feed = feed.spread(2)  # They are all near OPT.
    pixels = check_pixels(feed)
    path = replace(path, name="Image file to output", check="whole", min_sqnr=min(path.min_sqnr, _FILE_TO_OUTPUT_DB))
    try:
        return [pixels, *compare_with_eager(bundle, [path], model.reference, feed)[0]]
    except WrongSize as error:
        return [pixels, path.stage("failed", str(error))]
