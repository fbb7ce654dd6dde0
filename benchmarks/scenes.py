"""`predict --tile --save` on a GeoTIFF: its peak memory on a large scene, and its rate beside the model's own.

    python -m benchmarks.scenes memory rate

Memory is measured with a model that costs almost nothing, so that a large scene takes minutes. The rate is measured
with a real one, on a small scene.
"""

from __future__ import annotations

import itertools
import math
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import tifffile
import torch
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock

import swin_deploy
from benchmarks import common, figures
from benchmarks.cache import once, our_code
from benchmarks.figures import Figure
from benchmarks.repeat import Spread, repeat, repeats_option
from benchmarks.whole_models import MODELS
from swin_deploy.bundle.store import open_bundle
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.images.tiles import tiles_of
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.predict.scorer import Scorer
from swin_deploy.tasks.options import ResultOptions

TILE = 512
BLOCK = 256
# UTM zone 33 north, with pixels of half a metre.
GEO_TAGS = [
    (33550, "d", 3, (0.5, 0.5, 0)),
    (33922, "d", 6, (0, 0, 0, 500000, 4000000, 0)),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)),
]
# A child's peak starts from its parent's memory, so a small process stands between.
PEAK_OF_CHILD = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Cheapest(nn.Module):
    """A segmenter whose class is the strongest colour in each 32×32 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(3, 16)
        self.block = SwinTransformerBlock(16, 2, [4, 4], [0, 0])

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        colours = nn.functional.avg_pool2d(image, 32)
        features = self.block(self.stem(colours.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return colours + 0.01 * features[:, :3]


def scene(side: int, work: Path) -> Path:
    """A tiled, compressed GeoTIFF in which a few synthetic pictures take turns."""

    def make(path: Path) -> None:
        blocks = [zlib.compress(dead_leaves(seed, (BLOCK, BLOCK), 3).astype(np.uint8).tobytes()) for seed in range(7)]
        layout = {"shape": (side, side, 3), "dtype": np.uint8, "tile": (BLOCK, BLOCK), "compression": "zlib"}
        each = itertools.islice(itertools.cycle(blocks), math.ceil(side / BLOCK) ** 2)
        tifffile.imwrite(path, each, bigtiff=True, photometric="rgb", extratags=GEO_TAGS, **layout)

    return once(work / f"{side}.tif", make)


def exported(build: Callable[[], nn.Module], folder: Path, **options: Any) -> Path:
    def make(path: Path) -> None:
        torch.manual_seed(0)
        swin_deploy.export(build().eval(), path, task="segmentation", size=TILE, **options)

    return once(folder, make, our_code())


def memory(side: int, work: Path) -> list[Figure]:
    bundle = exported(Cheapest, work / "cheapest")
    command = [sys.executable, "-m", "swin_deploy", "predict", bundle, scene(side, work), "--tile", "--save"]
    kibibytes = int(subprocess.check_output([sys.executable, "-c", PEAK_OF_CHILD, *command, work / "saved"]))
    return [Figure("cheapest", f"{side}x{side}", "swin-deploy", "peak memory", "GB", f"{kibibytes * 1024 / 1e9:.2f}")]


def _shares_of_rate(bundle: Path, image: Path, side: int, threads: int) -> tuple[float, float]:
    """The time of the model alone on as many tiles, over that from file to file: by the clock, and in CPU time."""
    job = Job(open_bundle(bundle), options=ResultOptions(tile=True), save=image.parent / "saved", overwrite=True)
    manifest = job.bundle.manifest
    assert manifest.decoding
    tiles = list(tiles_of((side, side), manifest.signature, manifest.preprocessing, manifest.decoding.tile_step, None))
    runner = swin_deploy.load(bundle, threads=threads, spin=False)
    pixel_values = runner.preprocess(dead_leaves(0, manifest.signature.size, 3).astype(np.uint8))

    def model_alone(count: int) -> None:
        for _ in range(count):
            runner.run_for_task(pixel_values, {}, list(manifest.signature.outputs))

    def file_to_file(path: Path) -> None:
        (row,) = Scorer(job, runner).rows([Item(path.name, str(path), str(path.parent / "saved" / path.stem))])
        assert "error" not in row, row

    def seconds(call: Callable[[], None]) -> Any:
        start = np.array([time.perf_counter(), time.process_time()])
        call()
        return np.array([time.perf_counter(), time.process_time()]) - start

    file_to_file(scene(TILE, image.parent))  # It loads rasterio, and warms the model up.
    before = seconds(partial(model_alone, len(tiles) // 2))
    ours = seconds(partial(file_to_file, image))
    after = seconds(partial(model_alone, len(tiles) - len(tiles) // 2))
    return tuple(100 * (before + after) / ours)


def rate(side: int, bundle: Path | None, threads: int, repeats: int, work: Path) -> list[Figure]:
    name = bundle.name if bundle else "upernet"
    bundle = bundle or exported(MODELS[name].build, work / name, precision="int8", **MODELS[name].options)
    runs = repeat(partial(_shares_of_rate, bundle, scene(side, work), side, threads), repeats)
    found = []
    measures = ("share of the model's rate", "share of the model's rate, in CPU time")
    for measure, shares in zip(measures, zip(*runs, strict=True), strict=True):
        digits = figures.digits(Spread.of(shares), 0)[: 3 if repeats > 1 else 1]
        found.append(Figure(name, f"{side}x{side}", "swin-deploy", measure, "%", *digits))
    return found


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, required=True, type=click.Choice(["memory", "rate"]))
@click.option("--side", type=click.IntRange(TILE), help="The scene's side. Default: 30000, or 3000 for the rate.")
@click.option("--bundle", type=common.FOLDER, help="The model for the rate. Default: UperNet in INT8.")
@click.option("--threads", type=click.IntRange(1), default=2, show_default=True)
@repeats_option
@figures.record_option
@common.work_option
def main(parts: tuple[str, ...], side: int | None, record: str | None, work: Path, **options: Any) -> None:
    work = work.resolve() / "scenes"
    for part in parts:
        found = memory(side or 30_000, work) if part == "memory" else rate(side or 3000, work=work, **options)
        common.print_figures(found)
        if record:
            figures.record("scenes", found, record)


if __name__ == "__main__":
    main()
