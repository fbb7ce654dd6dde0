"""Prints results on standard output. Labels and file names are plain text, never markup or control codes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.table import Table

from swin_deploy.bundle.parity_report import ParityReport, StageResult
from swin_deploy.bundle.precision_plan import plan_summary
from swin_deploy.bundle.signature import INPUT_NAME, Signature
from swin_deploy.bundle.store import Bundle
from swin_deploy.bundle.whole_model import Whole
from swin_deploy.cli.documents import JsonOutput
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.figures import figures_text, is_of_one_class, overall, title_of

if TYPE_CHECKING:  # These need torch or ONNX Runtime.
    from swin_deploy.making.whole.opening.loaded_module import LoadedModule
    from swin_deploy.measuring.comparing.comparison import Comparison
    from swin_deploy.measuring.timing.bench import Benchmark
    from swin_deploy.measuring.timing.profile import KindTime
    from swin_deploy.measuring.timing.throughput import Throughput

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def document(content: Any) -> None:
    JsonOutput.current().print(content)


def rows_as_document(rows: Iterable[dict[str, Any]]) -> None:
    """Print the same as `document` does for a list, without holding all rows in memory."""
    JsonOutput.current().print_list(rows)


def rows(results: Iterable[dict[str, Any]], task: Task[Any] | None = None) -> None:
    for result in results:
        line(result["image"])
        if task and "error" not in result:
            for text in (*task.describe(result), *(f"saved {file}" for file in result.get("saved", ()))):
                line(f"  {text}")
            continue
        for key, content in result.items():
            if key == "classes":
                for entry in content:
                    score = f"{entry['value']:.6g}" if "value" in entry else f"{entry['probability']:6.1%}"
                    line(f"  {score}  {entry['label']}")
            elif key == "outputs":
                for name, output in content.items():
                    line(f"  {name}  {shape(output['shape'])}  mean {output['mean']:.4g}  std {output['std']:.4g}")
            elif key == "error":
                line(f"  error  {content}")
            elif key != "image":
                line(f"  {key}  {len(content)} values")


def plain(text: str) -> str:
    return _CONTROL.sub(" ", text)


def line(text: str) -> None:
    click.echo(plain(text))


def table(titles: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    grid = Table(*(titles or ()), box=None, show_header=bool(titles), pad_edge=False)
    for row in rows:
        grid.add_row(*("" if cell is None else plain(str(cell)) for cell in row))
    for column in grid.columns:
        column.overflow = "fold"
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    with console.capture() as captured:
        console.print(grid)
    click.echo(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE), nl=False)


def number(value: float | None, digits: int = 1, unit: str = "") -> str:
    return "" if value is None else f"{value:.{digits}f}{unit}"


def shape(sides: Iterable[int | None]) -> str:
    return "x".join("?" if side is None else str(side) for side in sides)


def parity(report: ParityReport) -> None:
    _checks(report)
    line(report.verdict)


def _checks(report: ParityReport) -> None:
    line(f"Reference: {report.reference}, on {report.data}")
    rows = ((check.name, check.status, number(check.agreement, 1, "%"), check.detail) for check in report.stages)
    table(("Check", "Result", "Agreement", "Detail"), rows)
    for check in report.stages:
        for score in check.accuracy:
            line(
                f"{check.name}: {score.title} {score.bundle:.2f}%, reference {score.reference:.2f}%; the difference "
                f"is {score.interval[0]:+.2f} to {score.interval[1]:+.2f} points at 95% confidence"
            )
        if check.check == "truth" and check.reference_measures:
            _classes(check)
    if report.blocks:
        _blocks(report)
    for note in report.notes:
        line(note)


def _classes(check: StageResult) -> None:
    rows = [
        (title_of(name), number(figure, 2, "%"), number(check.reference_measures.get(name), 2, "%"))
        for name, figure in check.measures.items()
        if is_of_one_class(name)
    ]
    if rows:
        table(("Class", "Bundle", "Reference"), rows)


def comparison(result: Comparison) -> None:
    table(("Check", "Result", "Detail"), ((check.name, check.status, check.detail) for check in result.stages))
    if result.interface:
        line("")
        changes = ((each.what, each.detail, "yes" if each.breaks else "no") for each in result.interface)
        table(("A client would notice", "Change", "Breaks it"), changes)
    for title, differences in (("Accuracy", result.accuracy), ("Classes that lost most", result.lost_most)):
        if differences:
            line("")
            table((title, "NEW", "OLD", "Difference", "95% interval"), (each.cells for each in differences))
    if result.answers and (images := result.answers.most_changed):
        line("")
        rows = ((each.name, each.answers or figures_text(overall(each.measures))) for each in images)
        table(("Images that changed most", ""), rows)
    line("")
    for text in (*result.notes, result.verdict):
        line(text)


def _blocks(report: ParityReport) -> None:
    rows = []
    for block in report.blocks:
        remark = "diverges" if block.diverges else ""
        rows.append((block.name, number(block.sqnr), number(block.own_sqnr), number(block.cost, 1, "%"), remark))
    table(("Block", "SQNR so far, dB", "Own SQNR, dB", "Share of output error", ""), rows)
    line(f"First block that diverges: {report.first_divergence or 'none'}")
    costliest = ", ".join(f"{block.name} ({block.cost:.0f}%)" for block in report.costliest)
    line(f"Costliest: {costliest}")


def _ports(signature: Signature) -> list[tuple[str, str]]:
    """Table rows for the graph's inputs and outputs."""

    def described(name: str) -> str:
        port = signature.port(name)
        if port.dtype == "float32":
            return f"{name} {shape(port.shape)}".strip()
        return f"{name} {port.dtype} {shape(port.shape)}".strip()

    image = (
        f"{signature.input_type} {shape(signature.declared(INPUT_NAME))}, batch {signature.looped or signature.batch}"
    )
    if signature.looped:
        image += " (the graph takes one image at a time)"
    if signature.sizes:
        image += f", size {signature.sizes}{signature.sizes.rule}"
    rows = [("Input", image)]
    if signature.inputs:
        rows.append(("Other inputs", ", ".join(map(described, signature.inputs))))
    rows += [("Length", f"{length} for {', '.join(dict(length.axes))}") for length in signature.lengths]
    rows.append(("Outputs", ", ".join(map(described, signature.outputs))))
    return rows


def network(shown: LoadedModule, signature: Signature, whole: Whole) -> None:
    task = [("Task", shown.task)] if shown.decoding else []
    table(None, [("Source", shown.name), *_ports(signature), *task])
    for text in (*whole.summary, *(f"Guessed: {guess}" for guess in shown.guesses)):
        line(text)


def bundle(shown: Bundle) -> None:
    manifest = shown.manifest
    signature = manifest.signature
    rows = [
        ("Bundle", f"{shown.path}: {manifest.precision} for {manifest.backend}, opset {manifest.opset}"),
        ("Source", f"{manifest.source.title} (V{manifest.source.version}, {manifest.source.overrides['dialect']})"),
        *_ports(signature),
        ("Files", ", ".join(f"{name} {(shown.path / name).stat().st_size / 1e6:.1f} MB" for name in manifest.files)),
    ]
    if calibrated := manifest.calibration:
        kept = ", ".join(calibrated.fp16_layers) or "none"
        rows.append(("INT8", f"{calibrated.int8_layers} layers; kept in FP16: {kept}"))
    if engine := manifest.engine:
        description = str(engine)
        if engine.layers:
            description += (
                f"; {engine.layers} layers, {engine.fused_attentions} fused attentions, "
                f"{engine.int8_multiplies} INT8 multiplies"
            )
        rows.append(("Engine", description))
    elif manifest.recipe.has_engine:
        rows.append(("Engine", f"not built; on the target, run: swin-deploy build {shown.path}"))
    if manifest.decoding or (manifest.scores and manifest.task != "single-label"):
        rows.append(("Task", manifest.task))
    rows += [("Blocks", text) for text in (manifest.whole.summary if manifest.whole else ())]
    rows += [("Plan", text) for text in plan_summary(manifest.plan or ())]
    if manifest.seconds:
        rows.append(("Export", f"{sum(manifest.seconds.values()):.0f} s"))
    rows += [("Guessed", guess) for guess in manifest.source.guesses]
    if manifest.parity:
        line(manifest.parity.verdict)
    table(None, rows)
    if manifest.parity:
        _checks(manifest.parity)


def source(summary: dict[str, Any]) -> None:
    settings = {key: value for key, value in summary["preprocessing"].items() if value and key != "antialias"}
    preprocessing = ", ".join(f"{key} {value}" for key, value in settings.items())
    table(
        None,
        [
            ("Source", summary["source"]),
            (
                "Model",
                f"Swin V{summary['version']}, {summary['dialect']} dialect, {summary['classes'] or 'no'} classes",
            ),
            ("Input", f"{shape([summary['channels'], *summary['size']])} in patches of {summary['patch']}"),
            ("Cost", f"{summary['parameters']:,} parameters, {summary['macs'] / 1e9:.3g} GMAC"),
            ("Preprocessing", preprocessing),
        ],
    )
    rows = [
        (
            stage["name"],
            shape(stage["shape"]),
            stage["depth"],
            stage["heads"],
            shape(stage["window"]),
            shape(stage["shift"]),
            shape(stage["padded"]),
            "yes" if stage["output_norm"] else "no",
        )
        for stage in summary["stages"]
    ]
    table(("Stage", "Map", "Blocks", "Heads", "Window", "Shift", "Padded to", "Output norm"), rows)
    if sizes := summary.get("sizes"):
        line(f"The table is for the OPT size of {sizes['range']}.")
        line(f"The gate would run {', '.join(map(shape, sizes['trials']))}.")
    for guess in summary["guesses"]:
        line(f"Guessed: {guess}")


def _hardware(hardware: dict[str, Any]) -> None:
    line(f"{hardware['model']}, {hardware['cores']} cores ({' '.join(hardware['features'])}) {hardware['gpu'] or ''}")


def throughput(result: Throughput) -> None:
    _hardware(result.hardware)
    rows = [
        [each.name, each.batch, each.sessions, each.threads, number(each.images_per_second), number(each.p50, 2)]
        for each in result.results
    ]
    table(["", "Batch", "Sessions", "Threads each", "Images/s", "p50 ms"], rows)
    for best in result.best:
        line(f"Best for {best.name}: batch {best.batch}, sessions {best.sessions}, threads {best.threads}.")


def benchmark(result: Benchmark) -> None:
    _hardware(result.hardware)
    for row in {row.name: row for row in result.results}.values():
        line(f"{row.name}: {row.path}, at {shape(row.size or ())}")
    _timings(result)
    for row in result.results:
        if row.profile:
            line(f"\n{row.name} at batch {row.batch}, threads {row.threads}:")
            _profile(row.profile)
    for winner in result.winners:
        lead = f"{winner['ratio']:.2f} times as fast as {winner['over']}"
        if not winner["clear"]:
            lead += ", which is too close to call"
        line(f"Fastest at batch {winner['batch']}, threads {winner['threads']}: {winner['name']}, {lead}.")
    for warning in result.warnings:
        line(f"Warning: {warning}")


def _profile(kinds: list[KindTime]) -> None:
    def row(name: str, group: list[KindTime]) -> list[object]:
        milliseconds = number(sum(each.milliseconds for each in group), 2)
        share = f"{sum(each.share for each in group):.1%}"
        return [name, "fused" if group[0].fused else "standard", sum(each.nodes for each in group), milliseconds, share]

    rest = [each for each in kinds if not each.fused and each.share < 0.005]
    rows = [row(each.kind, [each]) for each in kinds if each not in rest]
    if rest:
        rows.append(row("all others", rest))
    table(["Kind", "Kernel", "Nodes", "ms", "Share"], rows)
    line(f"The fused kernels take {sum(each.share for each in kinds if each.fused):.0%} of the time.")


def _timings(result: Benchmark) -> None:
    on_gpu = any(row.gpu_compute_p50 for row in result.results)
    titles = ["", "Batch", "Threads", "p50 ms", "p90 ms", "p99 ms", "Images/s", "vs eager", "Load s", "Peak MB"]
    if on_gpu:
        titles += ["GPU with copies", "GPU compute"]
    rows = []
    for row in result.results:
        cells = [row.name, row.batch, row.threads, number(row.p50, 2), number(row.p90, 2), number(row.p99, 2)]
        cells += [number(row.images_per_second), number(row.speedup_over_eager, 2, "x")]
        cells += [number(row.load_seconds, 2), number(row.peak_memory_mb, 0)]
        if on_gpu:
            cells += [number(row.gpu_with_copies_p50, 3), number(row.gpu_compute_p50, 3)]
        rows.append(cells)
    table(titles, rows)
