"""Commands that check or time bundles: verify, compare, bench, report."""

from __future__ import annotations

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import swin_deploy
from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import ParityError, ParityReport, StageResult
from swin_deploy.bundle.store import check_not_in_bundle, open_bundle
from swin_deploy.cli import display, flags
from swin_deploy.errors import GateError, InputError, SwinDeployError
from swin_deploy.making.options import MAX_BATCH, OneSize
from swin_deploy.making.parity.junit import to_junit
from swin_deploy.scoring.options import CompareOptions, TruthOptions
from swin_deploy.serving.runners import MAX_THREADS
from swin_deploy.support.textfiles import write_file
from swin_deploy.tasks.options import Reading


@click.command(
    cls=flags.GroupedCommand,
    headings={
        "Common options": "--data --model --provider --layers",
        "Masks, boxes and pictures": "--truth --tile --reduce-labels",
        "Reading the images": "--full-scale --bands",
        "Limits": "--min-sqnr --min-agreement --min-accuracy --min-psnr --max-error",
        "Results": "--json --junit",
    },
)
@click.argument("bundle", type=flags.PATH)
@flags.data
@flags.moved_model
@flags.flags_of(Limits, TruthOptions, Reading)
@flags.provider
@click.option("--layers", is_flag=True, help="Compare block by block, to find where an error starts.")
@flags.junit
@flags.as_json
def verify(bundle: Path, junit: Path | None, as_json: bool, **options: Any) -> None:
    """Check that a bundle still gives the right outputs.

    This checks the hashes of the bundle's files, and compares its outputs with those stored at export.
    With --data, it also compares the bundle with the model in PyTorch, on your images.
    """

    def publish(report: ParityReport) -> None:
        if junit:
            write_file(junit, to_junit(report, str(bundle)))
        if as_json:
            display.document(report.to_document())

    if junit:
        check_not_in_bundle(junit, "--junit", bundle)
        _check_holds_markup(junit, "--junit")
    try:
        report = swin_deploy.verify(bundle, **options)
    except BaseException as error:
        publish(_not_started(error))
        raise
    publish(report)
    if not as_json:
        display.parity(report)
    if report.passed:
        return
    if options["layers"] or report.first_divergence or not _sqnr_too_low(report.failures[0]):
        raise ParityError(report, "Do not release it.")
    raise ParityError(report, "Add --layers to see where it starts.")


def _not_started(error: BaseException) -> ParityReport:
    """A failed report, without which a CI job could read the passing JUnit file of an earlier run."""
    cause = str(error).rstrip(".") if isinstance(error, SwinDeployError) else f"stopped by {type(error).__name__}"
    return ParityReport("none", "no images", (StageResult("Starting the check", "failed", cause, check="files"),))


@click.command(
    cls=flags.GroupedCommand,
    headings={
        "Common options": "--data --max-drop --json --junit",
        "Masks, boxes and pictures": "--truth --tile --reduce-labels --prompt",
        "Reading the images": "--full-scale --bands",
        "What runs": "--provider --threads --seconds",
    },
)
@click.argument("new", type=flags.PATH)
@click.argument("old", type=flags.PATH)
@flags.flags_of(CompareOptions, TruthOptions, Reading)
@flags.provider
@flags.threads
@flags.seconds
@flags.junit
@flags.as_json
def compare(new: Path, old: Path, junit: Path | None, as_json: bool, **options: Any) -> None:
    """Say whether the bundle NEW may replace the bundle OLD.

    It may not if a client of OLD would break or misread NEW, or if accuracy drops on labelled --data.
    This also shows the answers that changed, and times both. It needs neither PyTorch nor the checkpoints.
    """
    from swin_deploy.measuring.comparing.comparison import compare_bundles

    suite = f"{new} against {old}"
    if junit:
        for bundle in (new, old):
            check_not_in_bundle(junit, "--junit", bundle)
        _check_holds_markup(junit, "--junit")
    try:
        comparison = compare_bundles(open_bundle(new), open_bundle(old), **options)
    except BaseException as error:
        if junit:
            write_file(junit, to_junit(_not_started(error), suite))
        raise
    if junit:
        write_file(junit, to_junit(ParityReport(str(old), "", tuple(comparison.stages)), suite))
    if as_json:
        display.document(comparison.to_document())
    else:
        display.comparison(comparison)
    if not comparison.passed:
        raise GateError(display.plain(comparison.verdict))
    if as_json or not (sys.stdout.isatty() and sys.stderr.isatty()):  # One terminal would show it twice.
        click.echo(display.plain(comparison.verdict), err=True)


def _check_holds_markup(path: Path, flag: str) -> None:
    """Refuse to replace a file that is neither XML nor HTML, such as an image, a checkpoint or annotations."""
    if path.is_file() and path.resolve().suffix.lower() not in (".xml", ".html", ".htm"):
        with path.open("rb") as file:
            start = file.read(1)
        if start not in (b"", b"<") and not path.is_relative_to("/dev"):
            raise InputError(f"{flag} {path} would overwrite a file of another kind. Choose another name.")


def _sqnr_too_low(stage: StageResult) -> bool:
    """Whether a check failed on the graph's outputs, as opposed to the preprocessing or the accuracy."""
    return stage.check in ("samples", "outputs") and (stage.sqnr or 0) < (stage.min_sqnr or 0)


@click.command(
    cls=flags.GroupedCommand,
    headings={
        "Common options": "--batch --threads --size --seconds --profile --throughput --json",
        "What runs": "--provider --kernels --eager",
        "Speed gate": "--baseline --max-regression",
    },
)
@click.argument("bundles", nargs=-1, required=True, type=flags.PATH)
@flags.sweep("--batch", MAX_BATCH, "Batch sizes to time. Default: the one that each bundle was tuned for.")
@flags.sweep("--threads", MAX_THREADS, "Numbers of CPU threads to time. Default: all cores.")
@flags.flags_of(OneSize)
@flags.provider
@flags.kernels
@click.option("--eager/--no-eager", default=True, help="Also time the first bundle's model in PyTorch (the default).")
@flags.seconds
@click.option("--profile", is_flag=True, help="Also show the time that each kind of part takes on the CPU.")
@click.option(
    "--throughput", is_flag=True, help="Find the split of the cores into sessions and threads that scores most images."
)
@click.option(
    "--baseline", type=flags.PATH, metavar="BUNDLE", help="Time this bundle too, and fail if another is slower than it."
)
@click.option(
    "--max-regression",
    type=float,
    metavar="PERCENT",
    default=10.0,
    show_default=True,
    help="How much slower than the baseline a bundle may be.",
)
@flags.as_json
def bench(
    bundles: tuple[Path, ...], baseline: Path | None, batch: list[int], throughput: bool, as_json: bool, **options: Any
) -> None:
    """Measure latency, throughput, load time and memory.

    The bundles take turns, so that a change in the machine's load affects all of them alike.
    """
    from swin_deploy.measuring.timing.bench import Settings, run_benchmark
    from swin_deploy.measuring.timing.throughput import find_best_splits

    options["size"] = OneSize.take(options).size
    opened = [open_bundle(bundle) for bundle in bundles]
    settings = Settings(batch, **options)
    if throughput:
        if baseline or settings.profile:
            raise InputError("--throughput cannot be combined with --baseline or --profile. Run them separately.")
        splits = find_best_splits(opened, settings)
        if as_json:
            display.document(asdict(splits))
        else:
            display.throughput(splits)
        return
    result = run_benchmark(opened, settings, open_bundle(baseline) if baseline else None)
    if as_json:
        display.document(asdict(result))
    else:
        display.benchmark(result)
    if result.regressions:
        raise GateError("\n".join(result.regressions))


@click.command()
@click.argument("bundles", nargs=-1, required=True, type=flags.PATH)
@click.option("--output", type=flags.PATH, metavar="FILE.html", required=True, help="The page to write.")
@flags.data
@flags.flags_of(TruthOptions)
@flags.moved_model
@flags.sweep("--batch", MAX_BATCH, "Batch sizes to time. Default: the smallest that all bundles take.")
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
    **options: Any,
) -> None:
    """Verify and time bundles, and write one HTML page.

    Each bundle is also compared with the last one, as `compare` does.
    """
    from swin_deploy.measuring.report.page import render_report
    from swin_deploy.measuring.timing.bench import Settings

    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"--output {output} is not an HTML file. Give a name such as report.html.")
    check_not_in_bundle(output, "--output")
    _check_holds_markup(output, "--output")
    thread_counts = [threads] if threads else []
    settings = Settings(batch, thread_counts, seconds=seconds, size=OneSize.take(options).size, model=model)
    truth = TruthOptions.take(options)
    truth.check_images(data is not None, "--data")
    page, passed = render_report([open_bundle(bundle) for bundle in bundles], data, truth, model, settings)
    write_file(output, page.encode(errors="replace"))
    display.line(f"Wrote {output}")
    if not passed:
        raise GateError(f"Parity failed. {output} shows where.")


COMMANDS = [verify, compare, bench, report]
