"""Commands that judge bundles: verify, bench, report."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import swin_deploy
from swin_deploy.cli import display, flags
from swin_deploy.errors import GateError, InputError, SwinDeployError
from swin_deploy.parity.junit import to_junit
from swin_deploy.support.textfiles import write_file
from swin_deploy.values.options import MAX_BATCH, MAX_THREADS, Depth, Limits, OneSize
from swin_deploy.values.results import ParityError, ParityReport, StageResult


@click.command()
@click.argument("bundle", type=flags.PATH)
@flags.data
@flags.moved_model
@flags.flags_of(Limits, Depth)
@flags.provider
@click.option("--layers", is_flag=True, help="Compare block by block, to find where an error starts.")
@click.option("--junit", type=flags.PATH, help="Also write the result as JUnit XML.")
@flags.as_json
def verify(bundle: Path, junit: Path | None, as_json: bool, **options: Any) -> None:
    """Check a bundle's files and stored outputs; with --data, also compare it with eager PyTorch."""
    from swin_deploy.bundle.store import check_not_in_bundle

    def publish(report: ParityReport) -> None:
        if junit:
            write_file(junit, to_junit(report, str(bundle)))
        if as_json:
            display.document(report.to_document())

    if junit:
        check_not_in_bundle(junit, "--junit", bundle)
    try:
        report = swin_deploy.verify(bundle, **options)
    except BaseException as error:
        # A pipeline must not find an earlier run's green file.
        cause = str(error) if isinstance(error, SwinDeployError) else f"stopped by {type(error).__name__}"
        publish(ParityReport("none", "no images", (StageResult("Starting the check", "failed", cause, check="files"),)))
        raise
    publish(report)
    if not as_json:
        display.parity(report)
    if not report.passed:
        raise ParityError(
            report,
            "Do not release it."
            if options["layers"] or report.first_divergence or not _drifts(report.failures[0])
            else "Add --layers to see where it starts.",
        )


def _drifts(stage: StageResult) -> bool:
    """Whether the graph's numbers are what failed, and not its pixels or its accuracy."""
    return stage.check in ("samples", "outputs") and (stage.sqnr or 0) < (stage.min_sqnr or 0)


@click.command()
@click.argument("bundles", nargs=-1, required=True, type=flags.PATH)
@flags.sweep("--batch", MAX_BATCH, "Batch sizes. Default: each bundle's own.")
@flags.sweep("--threads", MAX_THREADS, "Thread counts. Default: all cores.")
@flags.flags_of(OneSize)
@flags.provider
@flags.kernels
@click.option("--eager/--no-eager", default=True, help="Also time the first bundle's source in eager PyTorch.")
@flags.seconds
@click.option("--baseline", type=flags.PATH, help="Fail if a bundle is slower than this one, timed in the same run.")
@click.option("--max-regression", type=float, default=10.0, show_default=True, help="Allowed slowdown, in percent.")
@flags.as_json
def bench(bundles: tuple[Path, ...], baseline: Path | None, batch: list[int], as_json: bool, **options: Any) -> None:
    """Time bundles in turns: p50, p90, p99, throughput, load time and memory."""
    from swin_deploy.bundle.store import open_bundle
    from swin_deploy.timing.bench import Settings, run_benchmark

    options["size"] = OneSize.take(options).size
    opened = [open_bundle(bundle) for bundle in bundles]
    result = run_benchmark(opened, Settings(batch, **options), open_bundle(baseline) if baseline else None)
    if as_json:
        display.document(asdict(result))
    else:
        display.benchmark(result)
    if result.regressions:
        raise GateError("\n".join(result.regressions))


@click.command()
@click.argument("bundles", nargs=-1, required=True, type=flags.PATH)
@click.option("--output", type=flags.PATH, required=True, help="The HTML file to write.")
@flags.data
@flags.moved_model
@flags.sweep("--batch", MAX_BATCH, "Batch sizes. Default: the smallest that all bundles take.")
@flags.flags_of(OneSize)
@flags.threads
@flags.seconds
def report(
    bundles: tuple[Path, ...],
    output: Path,
    data: Path | None,
    model: str | None,
    batch: list[int],
    threads: int | None,
    seconds: float,
    size: str | None,
) -> None:
    """Verify and time bundles, and write one self-contained HTML page."""
    from swin_deploy.bundle.store import check_not_in_bundle, open_bundle
    from swin_deploy.report.page import render_report
    from swin_deploy.timing.bench import Settings

    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"--output {output} is not an HTML file. Give a name such as report.html.")
    check_not_in_bundle(output, "--output")
    settings = Settings(batch, [threads] if threads else [], seconds=seconds, size=OneSize.take({"size": size}).size)
    page, passed = render_report([open_bundle(bundle) for bundle in bundles], data, model, settings)
    write_file(output, page.encode(errors="replace"))
    display.line(f"Wrote {output}")
    if not passed:
        raise GateError(f"Parity failed. {output} shows where.")


COMMANDS = [verify, bench, report]
