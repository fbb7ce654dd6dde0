"""One self-contained HTML page about one or more bundles."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from swin_deploy.bundle.samples import read_samples
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import SwinDeployError, UnavailableError, first_line
from swin_deploy.images.feed import Feed
from swin_deploy.parity.provenance import reopen
from swin_deploy.parity.verify import verify_bundle
from swin_deploy.report import charts
from swin_deploy.timing.bench import Benchmark, Settings, run_benchmark
from swin_deploy.values.results import ParityReport, StageResult
from swin_deploy.version import VERSION

_THUMBNAIL = (128, 128)


@dataclass(frozen=True)
class Section:
    """`stage` is the path that `load` runs by default, or the nearest one that could run here."""

    bundle: Bundle
    parity: ParityReport
    stage: StageResult
    thumbnails: dict[str, str]


def render_report(bundles: Sequence[Bundle], data: Path | None, model: object, settings: Settings) -> tuple[str, bool]:
    """Verify and time the bundles. Returns the page, and whether all of them passed."""
    sections = [_examine(bundle, data, model) for bundle in bundles]
    benchmark: Benchmark | None = None
    untimed = ""
    runnable = [s.bundle for s in sections if not s.bundle.manifest.recipe.has_engine or s.stage.path == "engine"]
    if runnable:
        shared = max(bundle.manifest.signature.batch.min for bundle in runnable)
        common = all(shared in bundle.manifest.signature.batch for bundle in runnable)
        try:
            benchmark = run_benchmark(runnable, replace(settings, batches=settings.batches or [shared] * common))
        except UnavailableError as error:
            untimed = str(error)
    if skipped := [str(bundle.path) for bundle in bundles if bundle not in runnable]:
        untimed += f" Not timed, because the TensorRT engine cannot run here: {', '.join(skipped)}."

    rows = benchmark.results if benchmark else []
    scores = {str(section.bundle.path): section.stage.sqnr for section in sections}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    passed = all(section.parity.passed for section in sections)
    page = environment.get_template("page.html").render(
        version=VERSION,
        passed=passed,
        sections=sections,
        benchmark=benchmark,
        untimed=untimed,
        tradeoff=charts.tradeoff([(row.name, row.p50 / row.batch, s) for row in rows if (s := scores.get(row.name))]),
        latency=charts.distributions([(f"{row.name}, batch {row.batch}", row.samples) for row in rows]),
    )
    return page, passed


def _examine(bundle: Bundle, data: Path | None, model: object) -> Section:
    notes = []
    if data is None and model is None:
        try:
            reopen(bundle)
        except SwinDeployError as error:
            notes.append(f"Error by block was not measured: {first_line(error)}.")
    parity = verify_bundle(bundle, data, model=model, layers=not notes)
    ran = [stage for stage in parity.stages if stage.status != "not run"]
    stage = ([s for s in ran if s.check in ("samples", "outputs")] or [s for s in ran if s.check == "unordered"])[-1]
    notes += bundle.manifest.whole.summary if bundle.manifest.whole else ()
    manifest = bundle.manifest
    feed = Feed.of(data, manifest.signature, manifest.preprocessing) if data or model else read_samples(bundle)[0]
    places = {feed.name(index): index for index in range(len(feed.items))}
    thumbnails = {image.name: _thumbnail(feed.pixels(places[image.name])) for image in stage.worst_images}
    return Section(bundle, replace(parity, notes=(*parity.notes, *notes)), stage, thumbnails)


def _thumbnail(pixels: np.ndarray) -> str:
    image = Image.fromarray((pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]).clip(0, 255).astype(np.uint8))
    image.thumbnail(_THUMBNAIL)
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
