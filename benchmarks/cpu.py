"""Time and score eager PyTorch, stock ONNX Runtime, OpenVINO and our bundles on this CPU.

Each time, and each lead over a peer, is the median of several fresh processes, with their range.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

import swin_deploy
from benchmarks import common, figures, peers
from benchmarks.cache import fingerprint, once, our_code
from benchmarks.common import Run
from benchmarks.figures import Figure, digits
from benchmarks.kernel_rates import peak_program
from benchmarks.plot import plot_tradeoff
from benchmarks.repeat import Spread, in_fresh_process, repeat, repeats_option
from swin_deploy.making.bare.summary import summarise
from swin_deploy.making.sources import load_source
from swin_deploy.making.sources.files import locate
from swin_deploy.measuring.timing.footprint import measure_footprint
from swin_deploy.measuring.timing.interleave import Timed, interleave, wall_clock
from swin_deploy.support.arrays import Array
from swin_deploy.support.hardware import describe_cpu

# Milliseconds, by contender.
Times = dict[str, float]
# Agreement in percent and SQNR in dB, by contender.
Scores = dict[str, tuple[float, float]]

EAGER = "Eager PyTorch"
STOCK = "Stock ORT FP32"
DYNAMIC = "Stock ORT dynamic INT8"
OPENVINO = "OpenVINO INT8"
FUSED = "swin-deploy INT8"
STANDARD = "swin-deploy INT8, standard operators"
FEW = (EAGER, DYNAMIC, OPENVINO, STANDARD, FUSED)
# Each of ours is compared with the fastest of its peers that this CPU can run.
PEERS = {
    FUSED: (OPENVINO,),
    "swin-deploy FP16": ("OpenVINO BF16", "OpenVINO FP32"),
    "swin-deploy FP32": ("OpenVINO FP32", STOCK),
}
# Only these are timed at batches above 1.
RIVALS = {name for ours, theirs in PEERS.items() for name in (ours, *theirs)}
PEAK = "peak"
SECONDS_PER_ROUND = 0.2
STOCK_MEMORY = """
import sys, numpy, onnxruntime, swin_deploy.measuring.timing.footprint as footprint
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[1], options)
for _ in range(3):
    session.run(None, {"pixel_values": numpy.ones((1, *session.get_inputs()[0].shape[1:]), "float32")})
print(footprint.memory_mb())
"""


@dataclass(frozen=True)
class Settings:
    """The command's options, as each fresh process receives them."""

    model: str
    calibration: Path | None
    validation: Path | None
    batches: tuple[int, ...]
    threads: int
    rounds: int
    few: bool
    avx2: bool
    work: Path

    @property
    def source(self) -> str:
        return common.source_of(self.model, self.work)

    @property
    def folder(self) -> Path:
        return self.work / self.model

    def images(self, folder: Path | None) -> list[Array]:
        bundle = common.our_bundle(self.source, self.folder / "int8-1", precision="int8", batch=1)
        return common.images_for(bundle, folder)


def contenders(settings: Settings, images: list[Array]) -> dict[str, Callable[[int], Run]]:
    """For each name, a function from the batch size to a runner. The peers calibrate on `images`."""
    source = settings.source
    folder = settings.folder
    threads = settings.threads
    avx2 = settings.avx2

    def ours(precision: str, kernels: bool, batch: int) -> Run:
        bundle = common.our_bundle(source, folder / f"{precision}-{batch}", precision=precision, batch=batch)
        runner = swin_deploy.load(bundle, threads=threads, kernels=kernels)
        return lambda x: runner.run(x)["logits"]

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
    if avx2:  # ONNX Runtime's own operators cannot be capped. Eager stays as the reference for quality.
        makers = {name: make for name, make in makers.items() if name in {EAGER, *RIVALS} - {STOCK}}
    if settings.few:
        makers = {name: make for name, make in makers.items() if name in FEW}
    return makers


def build_and_score(settings: Settings) -> tuple[int, Scores]:
    """Build every model. Return the multiply-adds for one image, and the scores if there are images to score on."""
    common.show_progress()
    tuning = settings.images(settings.calibration)
    makers = contenders(settings, tuning)
    for batch in {1, *settings.batches}:
        for name in timed_at(batch, list(makers)):
            makers[name](batch)
    checkpoint = load_source(settings.source)
    macs = summarise(checkpoint, checkpoint.spec.size)["macs"]
    if not settings.validation:
        return macs, {}

    images = settings.images(settings.validation)
    machine = (describe_cpu(), settings.threads, settings.avx2, os.environ.get("SWIN_DEPLOY_ISA"))
    shared = fingerprint(locate(settings.source), machine, *tuning, "validation", *images)

    def logits(name: str) -> Array:
        """Scoring takes longer than all the timing, so the logits are kept with the built models."""
        inputs: list[object] = [shared]
        if name.startswith("swin-deploy"):
            inputs += [our_code(), swin_deploy.kernel_library_path()]

        def make(path: Path) -> None:
            np.save(path, common.logits_on(makers[name](1), images, name))

        return np.load(once(settings.folder / "logits" / f"{name}.npy", make, *inputs))

    tallies = common.compare({name: logits(name) for name in makers})
    return macs, {name: (tally.agreement, tally.sqnr) for name, tally in tallies.items()}


def timed_at(batch: int, names: list[str]) -> list[str]:
    return [name for name in names if batch == 1 or name in RIVALS]


def time_contenders(settings: Settings, macs: int) -> dict[int, Times]:
    """One process's median times at each batch size."""
    common.show_progress()
    images = settings.images(settings.calibration)
    makers = contenders(settings, images)
    times = {}
    for batch in settings.batches:
        x = np.concatenate([images[index % len(images)] for index in range(batch)])
        timers = {name: wall_clock(partial(makers[name](batch), x)) for name in timed_at(batch, list(makers))}
        timers[PEAK] = peak_timer(settings.work, settings.threads, macs * batch)
        # A larger batch takes long enough that one timed run fills a round.
        seconds = SECONDS_PER_ROUND * settings.rounds if batch == 1 else 0
        times[batch] = {name: timing.median for name, timing in interleave(timers, seconds, settings.rounds).items()}
    return times


def memory_figures(settings: Settings) -> Iterator[Figure]:
    def peak(name: str, megabytes: float) -> Figure:
        return Figure(settings.model, "batch 1", name, "peak memory", "MB", f"{megabytes:.0f}")

    for precision in ("fp32", "fp16", "int8"):
        for kernels, suffix in ((True, ""), (False, ", standard operators")):
            bundle = settings.folder / f"{precision}-1"
            _, megabytes = measure_footprint(bundle, 1, threads=settings.threads, kernels=kernels)
            yield peak(f"swin-deploy {precision.upper()}{suffix}", megabytes)
    command = [sys.executable, "-c", STOCK_MEMORY, settings.folder / "stock.onnx", str(settings.threads)]
    yield peak(STOCK, float(subprocess.check_output(command)))


def peak_timer(work: Path, threads: int, macs: int) -> Timed:
    """How long the model's multiplies would take at the rate of the bare INT8 instructions."""
    program = peak_program(work)
    return lambda: {"wall": macs / 1e6 / float(subprocess.check_output([program, str(threads)]))}


def time_figures(settings: Settings, batch: int, processes: list[Times]) -> Iterator[Figure]:
    """Each contender's time and its lead. Each lead compares two times from the same process."""
    figure = partial(Figure, settings.model, f"batch {batch}")
    for name in processes[0]:
        if name == PEAK:
            continue
        yield figure(name, "time", "ms", *digits(Spread.of(times[name] for times in processes), 1))
        if rivals := [peer for peer in PEERS.get(name, ()) if peer in processes[0]]:
            lead = Spread.of(min(times[peer] for peer in rivals) / times[name] for times in processes)
            yield figure(name, "lead", "times", *digits(lead, 2))
    if not settings.avx2:
        share = Spread.of(100 * times[PEAK] / times[FUSED] for times in processes)
        yield figure(FUSED, "share of the INT8 peak", "%", *digits(share, 0))


def score_figures(settings: Settings, scores: Scores) -> Iterator[Figure]:
    for name, (agreement, sqnr) in scores.items():
        if name != EAGER:
            yield Figure(settings.model, "batch 1", name, "agreement", "%", f"{agreement:.1f}")
            yield Figure(settings.model, "batch 1", name, "SQNR", "dB", f"{sqnr:.1f}")


def plot_medians(processes: list[Times], scores: Scores, path: Path) -> None:
    medians = {name: Spread.of(times[name] for times in processes).median for name in scores}
    points = {name: (medians[name], sqnr) for name, (_, sqnr) in scores.items() if name in {*RIVALS, DYNAMIC}}
    plot_tradeoff(points, medians[EAGER], path)


@click.command(help=__doc__)
@click.option(
    "--model", type=click.Choice(["swin-t", *common.SHAPES]), default="swin-t", help="Only swin-t has real weights."
)
@click.option("--calibration", type=common.FOLDER, help="Images that the peers calibrate on. Default: synthetic.")
@click.option("--validation", type=common.FOLDER, help="Images to score on. Without them, only speed is measured.")
@click.option("--batch", "batches", multiple=True, type=int, default=(1, 8), help="A batch size to time. Repeatable.")
@click.option("--threads", default=2, show_default=True, help="How many threads each contender gets.")
@click.option("--rounds", default=4, show_default=True, help="How many turns each contender gets in each process.")
@repeats_option
@click.option("--few", is_flag=True, help="Only eager PyTorch, the two usable INT8 peers and our INT8.")
@click.option("--avx2", is_flag=True, help="Cap our kernels and OpenVINO at AVX2.")
@click.option("--plot", type=click.Path(path_type=Path), help="Plot accuracy against speed here. Needs --validation.")
@figures.record_option
@common.work_option
def main(repeats: int, plot: Path | None, record: str | None, **options: Any) -> None:
    settings = Settings(**options)
    if settings.avx2:
        os.environ.update(SWIN_DEPLOY_ISA="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
    macs, scores = in_fresh_process(partial(build_and_score, settings))
    results = repeat(partial(time_contenders, settings, macs), repeats)
    by_batch = {batch: [result[batch] for result in results] for batch in settings.batches}

    measured = [each for batch, processes in by_batch.items() for each in time_figures(settings, batch, processes)]
    measured += score_figures(settings, scores)
    if not (settings.few or settings.avx2):
        measured += memory_figures(settings)

    click.echo(f"{settings.threads} threads, {json.dumps(describe_cpu())}")
    click.echo(f"The median of {repeats} processes, with their range.\n")
    common.print_figures(measured)
    if record:
        figures.record("cpu", measured, record)
    if plot and scores and 1 in by_batch:
        plot_medians(by_batch[1], scores, plot)


if __name__ == "__main__":
    main()
