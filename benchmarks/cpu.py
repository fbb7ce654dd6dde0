"""Time and score eager PyTorch, stock ONNX Runtime, OpenVINO and our bundles on this CPU."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

import swin_deploy
from benchmarks import common, peers
from benchmarks.common import Run
from benchmarks.plot import plot_tradeoff
from swin_deploy.sources import load_source
from swin_deploy.static.summary import summarise
from swin_deploy.timing.hardware import describe_cpu
from swin_deploy.timing.interleave import interleave, wall_clock
from swin_deploy.values.spec import Array

EAGER, FUSED, OPENVINO = "Eager PyTorch", "swin-deploy INT8, fused kernels", "OpenVINO INT8"
DYNAMIC = "Stock ORT dynamic INT8"
STANDARD = "swin-deploy INT8, standard operators"
# Only these are timed at batches above 1.
FEW = (DYNAMIC, OPENVINO, STANDARD, FUSED)
PEAK = "peak"


def contenders(source: str, folder: Path, calibration: Path | None, threads: int) -> dict[str, Callable[[int], Run]]:
    """For each name, a function from the batch size to a runner."""

    def ours(precision: str, kernels: bool, batch: int) -> Run:
        bundle = common.our_bundle(source, folder / f"{precision}-{batch}", precision=precision, batch=batch)
        runner = swin_deploy.load(bundle, threads=threads, kernels=kernels)
        return lambda x: runner.run(x)["logits"]

    images = common.images_for(common.our_bundle(source, folder / "int8-1", precision="int8"), calibration)
    stock = common.stock_export(source, folder / "stock.onnx")
    vnni = peers.has_vnni()
    float_type = "bf16" if peers.openvino_has_bf16() else "f32"

    def openvino(path: Path, precision: str | None, batch: int) -> Run:
        return peers.openvino_run(path, (batch, *images[0].shape[1:]), threads, precision)

    torch.set_num_threads(threads)
    eager = common.eager(common.Logits(source))
    return {
        EAGER: lambda batch: eager,
        "Stock ORT FP32": lambda batch: peers.ort(stock, batch, threads),
        "Stock ORT static INT8": lambda batch: peers.ort(peers.ort_static(stock, images, not vnni), batch, threads),
        DYNAMIC: lambda batch: peers.ort(peers.ort_dynamic(stock, not vnni), batch, threads),
        f"OpenVINO {'BF16' if float_type == 'bf16' else 'FP32'}": partial(openvino, stock, float_type),
        OPENVINO: lambda batch: openvino(peers.openvino_int8(stock, images, vnni), None, batch),
        "swin-deploy FP32": partial(ours, "fp32", False),
        "swin-deploy FP16": partial(ours, "fp16", False),
        STANDARD: partial(ours, "int8", False),
        FUSED: partial(ours, "int8", True),
    }


def peak_timer(work: Path, threads: int, macs: int) -> Callable[[], dict[str, float]]:
    """How long the model's multiplies would take at the rate of the bare INT8 instruction."""
    program = work / "peak"
    subprocess.run(
        ["g++", "-O2", "-march=native", "-pthread", Path(__file__).with_name("peak.cpp"), "-o", program], check=True
    )
    return lambda: {"wall": macs / 1e6 / float(subprocess.check_output([program, str(threads)]))}


def time_cells(times: dict[str, float], name: str) -> tuple[str, str]:
    return (f"{times[name]:.1f}", f"{times[name] / times[FUSED]:.2f}") if name in times else ("", "")


@click.command(help=__doc__)
@click.option(
    "--model", type=click.Choice(["swin-t", *common.SHAPES]), default="swin-t", help="Only swin-t has real weights."
)
@click.option("--calibration", type=common.FOLDER, help="Images that the peers calibrate on. Default: synthetic.")
@click.option("--validation", type=common.FOLDER, help="Images to score on. Without them, only speed is measured.")
@click.option("--batch", "batches", multiple=True, type=int, default=(1, 8))
@click.option("--threads", default=2)
@click.option("--rounds", default=20)
@click.option("--few", is_flag=True, help="Only eager PyTorch, the two usable INT8 peers and our INT8.")
@click.option("--plot", type=click.Path(path_type=Path), help="Write the speed-against-accuracy plot here.")
@common.work_option
def main(
    model: str,
    calibration: Path | None,
    validation: Path | None,
    batches: tuple[int, ...],
    threads: int,
    rounds: int,
    few: bool,
    plot: Path | None,
    work: Path,
) -> None:
    common.show_progress()
    source, folder = common.source_of(model, work), work / model
    makers = contenders(source, folder, calibration, threads)
    makers = {name: make for name, make in makers.items() if name in (EAGER, *FEW) or not few}
    images: list[Array] = common.images_for(folder / "int8-1", validation)
    checkpoint = load_source(source)
    macs = summarise(checkpoint, checkpoint.spec.size)["macs"]

    times = {}
    for batch in batches:
        x = np.concatenate([images[index % len(images)] for index in range(batch)])
        timers = {
            name: wall_clock(partial(make(batch), x)) for name, make in makers.items() if batch == 1 or name in FEW
        }
        timings = interleave(timers | {PEAK: peak_timer(work, threads, macs * batch)}, 0.25 * rounds, rounds)
        times[batch] = {name: timing.median for name, timing in timings.items()}
    scores = common.score({name: make(1) for name, make in makers.items()}, images) if validation else {}

    click.echo(f"{model}, {threads} threads, {json.dumps(describe_cpu())}\n")
    common.print_table(
        [
            "",
            *(title for b in batches for title in (f"Batch {b}, ms", "Time ÷ fused INT8")),
            *["Agreement", "SQNR, dB"] * bool(scores),
        ],
        (
            [name, *(cell for t in times.values() for cell in time_cells(t, name))]
            + (
                [f"{scores[name].agreement:.1f}%", f"{scores[name].sqnr:.1f}"]
                if scores and name != EAGER
                else [""] * 2 * bool(scores)
            )
            for name in makers
        ),
    )
    for batch, t in times.items():
        share, rate = t[PEAK] / t[FUSED], macs * batch / t[PEAK] / 1e6
        click.echo(f"Batch {batch}: the fused kernels reach {share:.0%} of the INT8 peak of {rate:.0f} GMAC/s.")
    if plot and scores and 1 in times:
        plot_tradeoff(
            {name: (times[1][name], scores[name].sqnr) for name in makers if name != EAGER},
            times[1][EAGER],
            plot,
        )


if __name__ == "__main__":
    main()
