"""How INT8 scales: with threads, with pixels and over many runs, and what calibration costs."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np

import swin_deploy
from benchmarks import common
from swin_deploy.images.files import find_images
from swin_deploy.making.loading import reopen_model
from swin_deploy.making.options import DEFAULT_MODEL
from swin_deploy.making.parity.parts.check import check_parts
from swin_deploy.measuring.timing.interleave import interleave

# Each prints its own memory in MB as its last line.
_MEMORY = "from swin_deploy.measuring.timing.footprint import memory_mb\n"
_CALIBRATE = f"""{_MEMORY}import sys, swin_deploy
swin_deploy.export(sys.argv[1], sys.argv[2] + ".bundle", backend="tensorrt", precision="int8", engine="none",
                   calibration_cache=sys.argv[2], calibration_data=sys.argv[3])
print(memory_mb())"""
_SERVE = f"""{_MEMORY}import sys, numpy, swin_deploy
from swin_deploy.serving.runners.onnxruntime import open_session
session = open_session(sys.argv[1], threads=2, fused=sys.argv[2] == "fused", spin=True)
x, seen = numpy.ones((1, 3, 224, 224), "float32"), []
for runs in (20, int(sys.argv[3])):
    for _ in range(runs):
        session.run(None, {{"pixel_values": x}})
    seen.append(memory_mb("VmRSS"))
print(memory_mb(), *seen)"""


def _measure(code: str, *arguments: object) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)], text=True)
    return [float(word) for word in output.splitlines()[-1].split()]


def calibration_costs(work: Path, folder: Path | None) -> None:
    """Time a TensorRT INT8 export without its engine build. The narrow model also runs on ten times the images."""
    if folder is None:
        raise click.UsageError("The calibration part needs --calibration.")
    images = find_images(folder)
    rows = []
    for model, repeats in (("swin-t", 1), ("narrow", 1), ("narrow", 10)):
        cache = work / model / "engines/scales.json"
        cache.unlink(missing_ok=True)
        source = common.source_of(model, work)
        with tempfile.TemporaryDirectory() as links:
            for index, image in enumerate(images * repeats):
                Path(links, f"{index:06}{image.suffix}").symlink_to(image.resolve())
            start = time.perf_counter()
            (peak,) = _measure(_CALIBRATE, source, cache, links)
        rows.append([model, len(images) * repeats, f"{time.perf_counter() - start:.0f}", f"{peak / 1e3:.2f}"])
    common.print_table(["Calibrated export", "Images", "Seconds", "Peak GB"], rows)


def gate_share(work: Path) -> None:
    """What the block check adds to an export in a warm process, where imports do not pad the total."""
    for size in ("224", "224", "800x1344"):
        start = time.perf_counter()
        bundle = swin_deploy.export(DEFAULT_MODEL, work / "swin-t/gate", size=size, precision="int8")
        total = time.perf_counter() - start
        model = reopen_model(bundle)
        start = time.perf_counter()
        check_parts(bundle, model, None)
        own = time.perf_counter() - start
        click.echo(f"At {size} the block check takes {own:.1f} of {total:.1f} s, adding {own / (total - own):.0%}.")


def speed(work: Path) -> None:
    timers = {}
    pixels = {}
    for size, threads in (("224", 1), ("224", 2), ("800x1344", 2)):
        bundle = common.our_bundle(DEFAULT_MODEL, work / "swin-t" / f"int8-{size}", size=size, precision="int8")
        runner = swin_deploy.load(bundle, threads=threads)
        x = np.random.RandomState(0).standard_normal((1, *runner.manifest.signature.input_shape)).astype(np.float32)
        timers[size, threads] = partial(runner.timed, x)
        pixels[size] = x.size
    ms = {key: timing.median for key, timing in interleave(timers, 15, 30).items()}
    per_pixel = ms["800x1344", 2] / pixels["800x1344"] / (ms["224", 2] / pixels["224"])
    click.echo(f"2 threads are {ms['224', 1] / ms['224', 2]:.2f} times as fast as 1.")
    click.echo(f"A pixel at 800x1344 takes {per_pixel:.2f} times as long as at 224.\n")


def memory(work: Path, runs: int) -> None:
    from benchmarks import peers

    ours = common.our_bundle(DEFAULT_MODEL, work / "swin-t/int8-224", precision="int8") / "model.onnx"
    stock = peers.ort_dynamic(common.stock_export(DEFAULT_MODEL, work / "swin-t/stock.onnx"), reduce_range=True)
    rows = [
        [name, count, *(f"{value:.1f}" for value in _measure(_SERVE, path, kind, count))]
        for name, path, kind, count in (
            ("Fused kernels", ours, "fused", runs),
            ("Stock ORT dynamic INT8", stock, "stock", 20),
        )
    ]
    common.print_table(["", "Runs", "Peak MB", "Resident MB before", "Resident MB after"], rows)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["calibration", "gate", "speed", "memory"]))
@click.option("--runs", default=5000, help="How many runs memory must stay flat over.")
@click.option("--calibration", type=common.FOLDER, help="About 100 images, for the calibration part.")
@common.work_option
def main(parts: tuple[str, ...], runs: int, calibration: Path | None, work: Path) -> None:
    common.show_progress()
    actions = {
        "calibration": lambda: calibration_costs(work, calibration),
        "gate": lambda: gate_share(work),
        "speed": lambda: speed(work),
        "memory": lambda: memory(work, runs),
    }
    for part in parts or actions:
        actions[part]()


if __name__ == "__main__":
    main()
