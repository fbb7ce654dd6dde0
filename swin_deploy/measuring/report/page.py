"""One self-contained HTML page about one or more bundles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import ParityReport, StageResult
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import SwinDeployError, UnavailableError, first_line
from swin_deploy.images.feed import Feed
from swin_deploy.making.parity.verify import reopened, verify_opened
from swin_deploy.measuring.report import charts
from swin_deploy.measuring.report.gallery import Comparison, comparisons, data_url
from swin_deploy.measuring.timing.bench import Benchmark, Settings, run_benchmark
from swin_deploy.serving.runners.routes import route_of
from swin_deploy.serving.runners.samples import read_samples
from swin_deploy.tasks.figures import figures_text
from swin_deploy.version import VERSION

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
    comparisons: Sequence[Comparison] = ()


def render_report(bundles: Sequence[Bundle], data: Path | None, model: object, settings: Settings) -> tuple[str, bool]:
    """Verify and time the bundles. Returns the page, and whether all of them passed."""
    sections = [_examine(bundle, data, model) for bundle in bundles]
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


def _examine(bundle: Bundle, data: Path | None, model: object) -> Section:
    """Verify a bundle, block by block if its source model can be opened."""
    notes = []
    source = None
    try:
        source = reopened(bundle, model)
    except SwinDeployError as error:
        if data is not None or model is not None:
            raise
        notes.append(f"Error by block was not measured: {first_line(error)}.")
    # A task's results are compared with eager's on synthetic images, if there are no others.
    against_eager = bool(data or model is not None or (source and bundle.manifest.decoding))
    manifest = bundle.manifest
    feed = Feed.of(data, manifest.signature, manifest.preprocessing)
    parity = verify_opened(bundle, feed, source, against_eager, layers=source is not None, limits=Limits())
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
    return replace(section, of_task=of_task[-1], comparisons=comparisons(bundle, source.reference, feed, of_task[-1]))


def _thumbnail(pixels: np.ndarray) -> str:
    """A small JPEG as a data URL: the first three channels in colour, or the first one in grey."""
    if pixels.ndim == 4:  # A volume is shown by its middle slice.
        pixels = pixels[len(pixels) // 2]
    shown = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return data_url(Image.fromarray(shown.clip(0, 255).astype(np.uint8)), _THUMBNAIL)
