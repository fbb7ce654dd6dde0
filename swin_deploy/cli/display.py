"""Results on standard output, for people. Labels and file names are never read as markup."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.table import Table

from swin_deploy.values.spec import INPUT_NAME

if TYPE_CHECKING:
    from swin_deploy.bundle.store import Bundle
    from swin_deploy.timing.bench import Benchmark
    from swin_deploy.values.network import Network, Whole
    from swin_deploy.values.results import ParityReport
    from swin_deploy.values.signature import Signature

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def document(content: Any) -> None:
    click.echo(json.dumps(content, indent=1))


def rows_as_document(rows: Iterable[dict[str, Any]]) -> None:
    """What `document` gives for a list, a row at a time."""
    opening = "["
    for row in rows:
        click.echo(opening + json.dumps([row], indent=1)[1:-2], nl=False)
        opening = ","
    click.echo("\n]" if opening == "," else "[]")


def rows(results: Iterable[dict[str, Any]]) -> None:
    for result in results:
        line(result["image"])
        for key, content in result.items():
            if key == "classes":
                for entry in content:
                    score = f"{entry['value']:.6g}" if "value" in entry else f"{entry['probability']:6.1%}"
                    line(f"  {score}  {entry['label']}")
            elif key == "outputs":
                for name, output in content.items():
                    line(f"  {name}  {shape(output['shape'])}  mean {output['mean']:.4g}  std {output['std']:.4g}")
            elif key != "image":
                line(f"  {key}  {content if key == 'error' else f'{len(content)} values'}")


def line(text: str) -> None:
    click.echo(_CONTROL.sub(" ", text))


def table(titles: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    grid = Table(*(titles or ()), box=None, show_header=bool(titles), pad_edge=False)
    for row in rows:
        grid.add_row(*("" if cell is None else _CONTROL.sub(" ", str(cell)) for cell in row))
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
    line(f"Reference: {report.reference}, on {report.data}")
    rows = ((s.name, s.status, number(s.agreement, 1, "%"), s.detail) for s in report.stages)
    table(("Stage", "Result", "Agreement", "Detail"), rows)
    for stage in report.stages:
        for score in stage.accuracy:
            line(
                f"{stage.name}: {score.title} {score.bundle:.2f}%, reference {score.reference:.2f}%; the difference "
                f"is {score.interval[0]:+.2f} to {score.interval[1]:+.2f} points at 95% confidence"
            )
    if report.blocks:
        table(
            ("Block", "So far, dB", "Own, dB", "Share of output error", ""),
            (
                (b.name, number(b.sqnr), number(b.own_sqnr), number(b.cost, 1, "%"), "diverges" * b.diverges)
                for b in report.blocks
            ),
        )
        line(f"First block that diverges: {report.first_divergence or 'none'}")
        line(f"Costliest: {', '.join(f'{block.name} ({block.cost:.0f}%)' for block in report.costliest)}")
    for text in (*report.notes, report.verdict):
        line(text)


def _ports(signature: Signature) -> list[tuple[str, str]]:
    def listed(names: Iterable[str]) -> str:
        ports = {name: signature.port(name) for name in names}
        return ", ".join(
            f"{n} {f'{p.dtype} ' * (p.dtype != 'float32')}{shape(p.shape)}".strip() for n, p in ports.items()
        )

    sizes = f", size {signature.sizes}" if signature.sizes else ""
    return [
        ("Input", f"{signature.input_type} {shape(signature.declared(INPUT_NAME))}, batch {signature.batch}{sizes}"),
        *[("Other inputs", listed(signature.inputs))] * bool(signature.inputs),
        ("Outputs", listed(signature.outputs)),
    ]


def network(shown: Network, signature: Signature, whole: Whole) -> None:
    table(None, [("Source", shown.name), *_ports(signature)])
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
        rows.append(("INT8", f"{calibrated.int8_layers} linear layers; kept in FP16: {kept}"))
    if engine := manifest.engine:
        counts = f"; {engine.layers} layers, {engine.fused_attentions} fused attentions"
        counts += f", {engine.int8_multiplies} INT8 multiplies"
        target = f"{engine.flavour} {engine.version} for compute capability {engine.compute_capability}"
        rows.append(("Engine", target + counts * bool(engine.layers)))
    elif manifest.recipe.has_engine:
        rows.append(("Engine", f"not built; on the target, run: swin-deploy build {shown.path}"))
    if manifest.scores and manifest.task != "single-label":
        rows.append(("Task", manifest.task))
    rows += [("Blocks", text) for text in (manifest.whole.summary if manifest.whole else ())]
    rows += [("Assumed", guess) for guess in manifest.source.guesses]
    table(None, rows)
    if manifest.parity:
        parity(manifest.parity)


def source(summary: dict[str, Any]) -> None:
    preprocessing = ", ".join(f"{key} {value}" for key, value in summary["preprocessing"].items() if value)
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
    table(
        ("Stage", "Map", "Blocks", "Heads", "Window", "Shift", "Padded to", "Output norm"),
        (
            (
                s["name"],
                shape(s["shape"]),
                s["depth"],
                s["heads"],
                *(shape(s[k]) for k in ("window", "shift", "padded")),
                "yes" if s["output_norm"] else "no",
            )
            for s in summary["stages"]
        ),
    )
    if sizes := summary.get("sizes"):
        line(f"The table is for OPT of {sizes['range']}. The gate would run {', '.join(map(shape, sizes['trials']))}.")
    for guess in summary["guesses"]:
        line(f"Guessed: {guess}")


def benchmark(result: Benchmark) -> None:
    hardware = result.hardware
    line(f"{hardware['model']}, {hardware['cores']} cores ({' '.join(hardware['features'])}) {hardware['gpu'] or ''}")
    for name, path in {row.name: f"{row.path}, at {shape(row.size or ())}" for row in result.results}.items():
        line(f"{name}: {path}")
    gpu = any(row.gpu_compute_p50 for row in result.results)
    titles = ["", "Batch", "Threads", "p50 ms", "p90 ms", "p99 ms", "Images/s", "vs eager", "Load s", "Peak MB"]
    table(
        titles + ["GPU with copies", "GPU compute"] * gpu,
        (
            [r.name, r.batch, r.threads, *(number(v, 2) for v in (r.p50, r.p90, r.p99)), number(r.images_per_second)]
            + [number(r.speedup_over_eager, 2, "x"), number(r.load_seconds, 2), number(r.peak_memory_mb, 0)]
            + [number(r.gpu_with_copies_p50, 3), number(r.gpu_compute_p50, 3)] * gpu
            for r in result.results
        ),
    )
    for w in result.winners:
        lead = f"{w['ratio']:.2f} times as fast as {w['over']}" + ("" if w["clear"] else ", which is too close to call")
        line(f"Fastest at batch {w['batch']}, threads {w['threads']}: {w['name']}, {lead}.")
    for warning in result.warnings:
        line(f"Warning: {warning}")
