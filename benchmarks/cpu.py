"""Time and score eager PyTorch, stock ONNX Runtime, OpenVINO and our bundles on this CPU."""

from __future__ import annotations

import json
import os
import subprocess
import sys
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
from swin_deploy.timing.footprint import measure_footprint
from swin_deploy.timing.hardware import describe_cpu
from swin_deploy.timing.interleave import interleave, wall_clock
from swin_deploy.values.spec import Array

EAGER, FUSED, OPENVINO = "Eager PyTorch", "swin-deploy INT8", "OpenVINO INT8"
DYNAMIC, STOCK = "Stock ORT dynamic INT8", "Stock ORT FP32"
STANDARD = "swin-deploy INT8, standard operators"
FEW = (EAGER, DYNAMIC, OPENVINO, STANDARD, FUSED)
# Each of ours is compared with the fastest of its peers that is there.
PEERS = {
    FUSED: (OPENVINO,),
    "swin-deploy FP16": ("OpenVINO BF16", "OpenVINO FP32"),
    "swin-deploy FP32": ("OpenVINO FP32", STOCK),
}
# Only these are timed at batches above 1.
RIVALS = {name for ours, theirs in PEERS.items() for name in (ours, *theirs)}
PEAK = "peak"
STOCK_MEMORY = """
import sys, numpy, onnxruntime, swin_deploy.timing.footprint as footprint
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[1], options)
for _ in range(3):
    session.run(None, {"pixel_values": numpy.ones((1, *session.get_inputs()[0].shape[1:]), "float32")})
print(footprint.memory_mb())
"""


def contenders(
    source: str, folder: Path, calibration: Path | None, threads: int, avx2: bool
) -> dict[str, Callable[[int], Run]]:
    """For each name, a function from the batch size to a runner."""

    def ours(precision: str, kernels: bool, batch: int) -> Run:
        bundle = common.our_bundle(source, folder / f"{precision}-{batch}", precision=precision, batch=batch)
        runner = swin_deploy.load(bundle, threads=threads, kernels=kernels)
        return lambda x: runner.run(x)["logits"]

    images = common.images_for(common.our_bundle(source, folder / "int8-1", precision="int8"), calibration)
    stock = common.stock_export(source, folder / "stock.onnx")
    vnni = peers.has_vnni() and not avx2

    def openvino(path: Path, precision: str | None, batch: int) -> Run:
        return peers.openvino_run(path, (batch, *images[0].shape[1:]), threads, precision)

    torch.set_num_threads(threads)
    eager = common.eager(common.Logits(source))
    makers = {
        EAGER: lambda batch: eager,
        STOCK: lambda batch: peers.ort(stock, batch, threads),
        "Stock ORT static INT8": lambda batch: peers.ort(peers.ort_static(stock, images, not vnni), batch, threads),
        DYNAMIC: lambda batch: peers.ort(peers.ort_dynamic(stock, not vnni), batch, threads),
        "OpenVINO FP32": partial(openvino, stock, "f32"),
        "OpenVINO BF16": partial(openvino, stock, "bf16"),
        OPENVINO: lambda batch: openvino(peers.openvino_int8(stock, images, vnni), "f32" if avx2 else None, batch),
        "swin-deploy FP32, standard operators": partial(ours, "fp32", False),
        "swin-deploy FP16, standard operators": partial(ours, "fp16", False),
        STANDARD: partial(ours, "int8", False),
        "swin-deploy FP32": partial(ours, "fp32", True),
        "swin-deploy FP16": partial(ours, "fp16", True),
        FUSED: partial(ours, "int8", True),
    }
    if avx2 or not peers.openvino_has_bf16():
        del makers["OpenVINO BF16"]
    # ONNX Runtime's own operators cannot be capped. Eager stays as the reference for quality.
    return {name: make for name, make in makers.items() if not avx2 or name in {EAGER, *RIVALS} - {STOCK}}


def print_memory(folder: Path, threads: int) -> None:
    def peak(precision: str, kernels: bool) -> str:
        return f"{measure_footprint(folder / f'{precision}-1', 1, threads=threads, kernels=kernels)[1]:.0f}"

    rows = ([precision, peak(precision, True), peak(precision, False)] for precision in ("fp32", "fp16", "int8"))
    common.print_table(["Peak MB at batch 1", "Fused kernels", "Standard operators"], rows)
    stock = subprocess.check_output([sys.executable, "-c", STOCK_MEMORY, folder / "stock.onnx", str(threads)])
    click.echo(f"The stock FP32 export peaks at {float(stock):.0f} MB.")


def peak_timer(work: Path, threads: int, macs: int) -> Callable[[], dict[str, float]]:
    """How long the model's multiplies would take at the rate of the bare INT8 instruction."""
    program = work / "peak"
    subprocess.run(
        ["g++", "-O2", "-march=native", "-pthread", Path(__file__).with_name("peak.cpp"), "-o", program], check=True
    )
    return lambda: {"wall": macs / 1e6 / float(subprocess.check_output([program, str(threads)]))}


def time_cells(times: dict[str, float], name: str) -> tuple[str, str]:
    theirs = [times[peer] for peer in PEERS.get(name, ()) if peer in times]
    return f"{times[name]:.1f}" if name in times else "", f"{min(theirs) / times[name]:.2f}" if theirs else ""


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
@click.option("--avx2", is_flag=True, help="Cap our kernels and OpenVINO at AVX2.")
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
    avx2: bool,
    plot: Path | None,
    work: Path,
) -> None:
    common.show_progress()
    if avx2:
        os.environ.update(SWIN_DEPLOY_ISA="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
    source, folder = common.source_of(model, work), work / model
    makers = contenders(source, folder, calibration, threads, avx2)
    makers = {name: make for name, make in makers.items() if name in FEW or not few}
    images: list[Array] = common.images_for(folder / "int8-1", validation)
    checkpoint = load_source(source)
    macs = summarise(checkpoint, checkpoint.spec.size)["macs"]

    times = {}
    for batch in batches:
        x = np.concatenate([images[index % len(images)] for index in range(batch)])
        timers = {
            name: wall_clock(partial(make(batch), x)) for name, make in makers.items() if batch == 1 or name in RIVALS
        }
        timings = interleave(timers | {PEAK: peak_timer(work, threads, macs * batch)}, 0.25 * rounds, rounds)
        times[batch] = {name: timing.median for name, timing in timings.items()}
    scores = common.score({name: make(1) for name, make in makers.items()}, images) if validation else {}

    click.echo(f"{model}, {threads} threads, {json.dumps(describe_cpu())}\n")
    common.print_table(
        [
            "",
            *(title for b in batches for title in (f"Batch {b}, ms", "Lead over its peer")),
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
    if not (few or avx2):
        print_memory(folder, threads)
    for batch, t in () if avx2 else times.items():
        share, rate = t[PEAK] / t[FUSED], macs * batch / t[PEAK] / 1e6
        click.echo(f"Batch {batch}: the INT8 kernels reach {share:.0%} of the INT8 peak of {rate:.0f} GMAC/s.")
    if plot and scores and 1 in times:
        plot_tradeoff(
            {name: (times[1][name], scores[name].sqnr) for name in makers if name in {*RIVALS, DYNAMIC}},
            times[1][EAGER],
            plot,
        )


if __name__ == "__main__":
    main()
