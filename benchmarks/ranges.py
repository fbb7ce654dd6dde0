"""One bundle for a range of sizes, beside static bundles and beside OpenVINO with dynamic shapes."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np

import swin_deploy
from benchmarks import common, peers
from swin_deploy.bundle.sizes import size_text
from swin_deploy.bundle.store import open_bundle
from swin_deploy.images.feed import Feed
from swin_deploy.making.options import DEFAULT_MODEL
from swin_deploy.measuring.timing.interleave import interleave, wall_clock
from swin_deploy.support.arrays import Array, Size
from swin_deploy.support.hardware import describe_cpu
from swin_deploy.support.sqnr import sqnr

RANGE = "224:800x1216:1344"
OPT = (800, 1216)
SIZES = ((224, 224), (480, 640), (800, 1344))
_MEMORY = """import json, sys, numpy, swin_deploy
from swin_deploy.measuring.timing.footprint import memory_mb
runner, seen = swin_deploy.load(sys.argv[1], threads=2), []
for sizes in json.loads(sys.argv[2]):
    for size in sizes:
        runner.run(numpy.ones((1, 3, *size), "float32"))
    seen.append(memory_mb())
print(*seen)"""


def stream(count: int) -> list[Size]:
    """Different sizes, drawn evenly from the range."""
    sides = np.random.RandomState(0).randint(224, 1345, (2 * count, 2)).tolist()
    return list(dict.fromkeys(map(tuple, sides)))[:count]


def image(size: Size) -> Array:
    return np.random.default_rng(0).standard_normal((1, 3, *size), np.float32)


def run_of(work: Path, precision: str, size: str) -> common.Run:
    runner = swin_deploy.load(bundle_of(work, precision, size), threads=2)
    return lambda x: runner.run(x)["logits"]


def folder_of(work: Path, precision: str, size: str) -> Path:
    return work / "swin-t" / f"{precision}-{size.replace(':', '-')}"


def bundle_of(work: Path, precision: str, size: str) -> Path:
    return common.our_bundle(DEFAULT_MODEL, folder_of(work, precision, size), size=size, precision=precision)


def against_static(work: Path, precision: str, rounds: int) -> None:
    rows = []
    for size in SIZES:
        runs = {key: run_of(work, precision, key) for key in (size_text(size), RANGE)}
        x = image(size)
        timings = interleave({key: wall_clock(partial(run, x)) for key, run in runs.items()}, 0.3 * rounds, rounds)
        static, ranged = (timing.median for timing in timings.values())
        rows.append(
            [size_text(size), f"{static:.1f}", f"{ranged / static:.3f}", f"{sqnr(*(r(x) for r in runs.values())):.0f}"]
        )
    common.print_table([precision, "Static, ms", "Range ÷ static", "SQNR against static, dB"], rows)


def on_a_stream(
    work: Path, precisions: list[str], count: int, calibration: Path | None, validation: Path | None
) -> None:
    """Time a stream of changing sizes, in parts that the contenders take in turn.

    For comparison, a bundle of one fixed size runs a quarter as many pixels after each part.
    """
    source = common.Logits(DEFAULT_MODEL)
    stock = common.stock_ranged_export(source, work / "swin-t/stock-ranged.onnx")
    images = common.images_for(bundle_of(work, precisions[0], "224x224"), calibration)
    vnni = peers.has_vnni()
    runs = {f"swin-deploy {p.upper()}": run_of(work, p, RANGE) for p in precisions}
    runs["OpenVINO INT8"] = peers.openvino_run(peers.openvino_int8(stock, images, vnni), (1, 3, -1, -1), 2)
    statics = {f"swin-deploy {p.upper()}": run_of(work, p, size_text(SIZES[1])) for p in precisions}
    sizes = stream(count)
    fixed = image(SIZES[1])
    seconds = {key: 0.0 for name in runs for key in (name, (name, "static"))}

    def timed(key: object, run: Callable[[Array], object], inputs: list[Array]) -> None:
        time.sleep(0.3)  # The last contender's threads stop spinning.
        start = time.perf_counter()
        for x in inputs:
            run(x)
        seconds[key] += time.perf_counter() - start

    repeats = 0
    for part in np.array_split(np.array(sizes), min(count, 20)):
        inputs = [image(size) for size in part]
        copies = max(round(sum(x.size for x in inputs) / fixed.size / 4), 1)
        repeats += copies
        for name, run in runs.items():
            timed(name, run, inputs)
            if name in statics:
                timed((name, "static"), statics[name], [fixed] * copies)
    pixels = sum(height * width for height, width in sizes)
    manifest = open_bundle(bundle_of(work, precisions[0], RANGE)).manifest
    feed = Feed.of(validation, manifest.signature.at((333, 517)), manifest.preprocessing).spread(50)
    scores = common.score({"eager": common.eager(source), **runs}, [one.eager_input for one in feed.singles("Images")])
    rows = []
    for name in runs:
        against_fixed = ""
        if name in statics:
            fixed_per_pixel = seconds[name, "static"] / repeats / fixed[0, 0].size
            against_fixed = f"{seconds[name] / pixels / fixed_per_pixel:.3f}"
        lead = seconds["OpenVINO INT8"] / seconds[name]
        quality = [f"{scores[name].sqnr:.1f}", f"{scores[name].agreement:.0f}%"]
        rows.append([name, f"{seconds[name]:.1f}", against_fixed, f"{lead:.2f}", *quality])
    titles = [f"{count} sizes", "Seconds", "Time a pixel ÷ static", "OpenVINO INT8 ÷ this", "SQNR, dB", "Agreement"]
    common.print_table(titles, rows)


def memory(work: Path, precision: str, count: int) -> None:
    def peaks(*parts: list[Size]) -> list[float]:
        command = [sys.executable, "-c", _MEMORY, bundle_of(work, precision, RANGE), json.dumps(parts)]
        return list(map(float, subprocess.check_output(command, text=True).split()))

    sizes = stream(count)
    (alone,) = peaks([max(sizes, key=np.prod)] * 3)
    halfway, at_end = peaks(sizes[: count // 2], sizes[count // 2 :])
    click.echo(
        f"{precision}: the peak is {halfway:.0f} MB halfway and {at_end:.0f} MB at the end, "
        f"{at_end / alone:.2f} times the largest size's alone.\n"
    )


def export_cost(work: Path, precision: str) -> None:
    seconds = []
    sizes = []
    for size in (size_text(OPT), RANGE):
        shutil.rmtree(folder_of(work, precision, size), ignore_errors=True)
        start = time.perf_counter()
        bundle = bundle_of(work, precision, size)
        seconds.append(time.perf_counter() - start)
        sizes.append((bundle / "model.onnx").stat().st_size)
    click.echo(
        f"{precision}: a range takes {seconds[1]:.0f} s to export, {seconds[1] / seconds[0]:.2f} times OPT alone, "
        f"and its file is {sizes[1] / sizes[0]:.3f} times the size.\n"
    )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["static", "stream", "memory", "export"]))
@click.option("--precision", "precisions", multiple=True, default=("int8", "fp32"))
@click.option("--count", default=200, help="How many sizes the stream has.")
@click.option("--rounds", default=20)
@click.option("--calibration", type=common.FOLDER, help="Images that OpenVINO calibrates on. Default: synthetic.")
@click.option("--validation", type=common.FOLDER, help="50 of these are scored at 333x517. Default: synthetic.")
@common.work_option
def main(
    parts: tuple[str, ...],
    precisions: tuple[str, ...],
    count: int,
    rounds: int,
    calibration: Path | None,
    validation: Path | None,
    work: Path,
) -> None:
    common.show_progress()
    click.echo(f"Swin-T at {RANGE}, 2 threads, {json.dumps(describe_cpu())}\n")
    for part in parts or ("export", "static", "stream", "memory"):
        if part == "stream":
            on_a_stream(work, list(precisions), count, calibration, validation)
            continue
        for precision in precisions:
            if part == "static":
                against_static(work, precision, rounds)
            elif part == "memory":
                memory(work, precision, count)
            else:
                export_cost(work, precision)


if __name__ == "__main__":
    main()
