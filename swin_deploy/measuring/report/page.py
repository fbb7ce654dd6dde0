"""One self-contained HTML page about one or more bundles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import numpy as np
from PIL import Image

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import ParityReport, StageResult
from swin_deploy.bundle.store import Bundle, read_tokenizer
from swin_deploy.errors import InputError, SwinDeployError, UnavailableError, first_line
from swin_deploy.images.feed import Feed
from swin_deploy.making.parity.cut_feeds import tile_feed
from swin_deploy.making.parity.truth.answers import images_of, read_answers
from swin_deploy.making.parity.verify import reopened, verify_opened
from swin_deploy.measuring.comparing.comparison import Comparison, compare_runners
from swin_deploy.measuring.comparing.interface import interface_changes
from swin_deploy.measuring.comparing.pair import Pair
from swin_deploy.measuring.report import charts
from swin_deploy.measuring.report.gallery import Row, against_reference, changed_answers, data_url
from swin_deploy.measuring.timing.bench import Benchmark, Settings, run_benchmark
from swin_deploy.scoring.options import DEFAULT_MAX_DROP, TruthOptions
from swin_deploy.serving.runners import open_runner
from swin_deploy.serving.runners.routes import route_of
from swin_deploy.serving.runners.samples import read_samples
from swin_deploy.tasks.figures import figure_text, figures_text, is_of_one_class
from swin_deploy.tasks.options import Reading, ResultOptions
from swin_deploy.version import VERSION

if TYPE_CHECKING:
    from swin_deploy.making.model.model import Model

_THUMBNAIL = 128


@dataclass(frozen=True)
class Section:
    """One bundle's part of the page.

    `stage` is the check whose figures are shown first: the outputs as `load` runs the bundle by default, or in the
    nearest way that this machine can. `thumbnails` maps the names of its worst images to data URLs.
    For a task such as segmentation, `of_task` is its check on that route, and `comparisons` shows the results.
    """

    bundle: Bundle
    parity: ParityReport
    stage: StageResult
    thumbnails: dict[str, str]
    of_task: StageResult | None = None
    comparisons: Sequence[Row] = ()


def render_report(
    bundles: Sequence[Bundle], data: Path | None, truth: TruthOptions, model: object, settings: Settings
) -> tuple[str, bool]:
    """Verify and time the bundles, and compare each with the last. Returns the page, and whether all passed parity."""
    sections = _sections(bundles, data, truth, model)
    changes = [_against(section, sections[-1], data, truth) for section in sections[:-1]]
    benchmark: Benchmark | None = None
    untimed = ""
    runnable = [section.bundle for section in sections if _can_run(section)]
    if runnable:
        try:
            benchmark = run_benchmark(runnable, replace(settings, batches=settings.batches or _shared_batch(runnable)))
        except UnavailableError as error:
            untimed = str(error)
    if skipped := [str(bundle.path) for bundle in bundles if bundle not in runnable]:
        untimed += f" Not timed, because the TensorRT engine cannot run here: {', '.join(skipped)}."

    rows = benchmark.results if benchmark else []
    scores = {str(section.bundle.path): section.stage.sqnr for section in sections}
    points = [(row.name, row.p50 / row.batch, sqnr) for row in rows if (sqnr := scores.get(row.name))]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    passed = all(section.parity.passed for section in sections)
    outcome = "passed" if passed else "failed"
    if passed and any(section.parity.unproven for section in sections):
        outcome = "not proven"
    page = environment.get_template("page.html").render(
        version=VERSION,
        figures_text=figures_text,
        figure_text=figure_text,
        is_of_one_class=is_of_one_class,
        changes=changes,
        outcome=outcome,
        sections=sections,
        benchmark=benchmark,
        untimed=untimed,
        tradeoff=charts.tradeoff(points),
        latency=charts.distributions([(f"{row.name}, batch {row.batch}", row.samples) for row in rows]),
    )
    return page, passed


def _can_run(section: Section) -> bool:
    """False for a TensorRT bundle whose engine did not run on this machine."""
    return not section.bundle.manifest.recipe.has_engine or route_of(section.stage).is_engine


def _shared_batch(bundles: Sequence[Bundle]) -> list[int]:
    """The smallest batch size that all bundles take. If there is none, the empty list lets each run at its own."""
    ranges = [bundle.manifest.signature.batch for bundle in bundles]
    smallest = max(allowed.min for allowed in ranges)
    return [smallest] if all(smallest in allowed for allowed in ranges) else []


def _sections(bundles: Sequence[Bundle], data: Path | None, truth: TruthOptions, model: object) -> list[Section]:
    """Bundles may have different weights. Then `model` is the source of some, and an old one's may be gone."""
    errors = []
    sections = []
    for bundle in bundles:
        source = None
        notes = []
        for given in (None,) if model is None else (model, None):
            try:
                source = reopened(bundle, given, data=data)
                break
            except SwinDeployError as error:
                if given is not None:
                    errors.append(error)
                if len(errors) == len(bundles) or (data and len(bundles) == 1):
                    raise
                notes = [f"Error by block was not measured, nor parity on any images: {first_line(error)}."]
        against_eager = source is not None and bool(data or model is not None or bundle.manifest.decoding)
        sections.append(_examine(bundle, data, truth, source, against_eager, [] if source else notes))
    return sections


def _against(new: Section, old: Section, data: Path | None, truth: TruthOptions) -> tuple[Comparison, list[Row]]:
    """Each bundle runs where its check ran."""
    manifest = old.bundle.manifest
    names = (str(new.bundle.path), str(old.bundle.path))
    bare = Comparison(*names, DEFAULT_MAX_DROP, interface_changes(new.bundle.manifest, manifest))
    if not data:
        return bare, []
    feed = Feed.of(data, manifest.signature, manifest.preprocessing)
    images = images_of(feed, ResultOptions(tile=truth.tile), Reading())
    with (
        open_runner(new.bundle, provider=route_of(new.stage).provider) as ours,
        open_runner(old.bundle, provider=route_of(old.stage).provider) as theirs,
    ):
        try:
            comparison = compare_runners(ours, theirs, names, images, truth, DEFAULT_MAX_DROP)
        except InputError as error:  # Such as a model that needs other inputs. The rest of the page still stands.
            return replace(bare, no_answers=first_line(error), no_accuracy=first_line(error)), []
        return comparison, changed_answers(Pair(ours, theirs, images), comparison) if comparison.answers else []


def _examine(
    bundle: Bundle, data: Path | None, truth: TruthOptions, source: Model | None, against_eager: bool, notes: list[str]
) -> Section:
    """Verify a bundle, block by block if it has its source. A task is checked on synthetic images if on no others."""
    manifest = bundle.manifest
    feed = Feed.of(data, manifest.signature, manifest.preprocessing)
    answers = read_answers(bundle, feed, truth, Limits(), read_tokenizer(bundle), Reading())
    tiles = tile_feed(manifest, feed) if truth.tile else None
    parity = verify_opened(bundle, feed, source, against_eager, source is not None, Limits(), None, answers, tiles)
    feed = tiles or feed
    ran = [stage for stage in parity.stages if stage.status != "not run"]
    of_outputs = [stage for stage in ran if stage.check in ("samples", "outputs")]
    of_sorted_outputs = [stage for stage in ran if stage.check == "unordered"]
    stage = (of_outputs or of_sorted_outputs or ran)[-1]
    notes += bundle.manifest.whole.summary if bundle.manifest.whole else ()
    if not against_eager:
        feed, _ = read_samples(bundle)
    places = {feed.name(index): index for index in range(len(feed.items))}
    thumbnails = {image.name: _thumbnail(feed.pixels(places[image.name])) for image in stage.worst_images}
    section = Section(bundle, replace(parity, notes=(*parity.notes, *notes)), stage, thumbnails)
    of_task = [each for each in parity.stages if each.check == "task" and each.worst_images]
    if not (source and of_task) or manifest.signature.takes_volumes:
        return section
    rows = against_reference(bundle, source.reference, feed, of_task[-1])
    return replace(section, of_task=of_task[-1], comparisons=rows)


def _thumbnail(pixels: np.ndarray) -> str:
    """A small JPEG as a data URL: the first three channels in colour, or the first one in grey."""
    if pixels.ndim == 4:  # A volume is shown by its middle slice.
        pixels = pixels[len(pixels) // 2]
    shown = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return data_url(Image.fromarray(shown.clip(0, 255).astype(np.uint8)), _THUMBNAIL)
