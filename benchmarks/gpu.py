"""Eager PyTorch, torch.compile, a stock export on TensorRT, and our FP16 and INT8 engines on this GPU."""

from __future__ import annotations

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

import swin_deploy
from benchmarks import common
from benchmarks.cache import once
from swin_deploy.bundle.publish import staged
from swin_deploy.bundle.store import MODEL, Bundle, open_bundle, seal
from swin_deploy.exporters.tensorrt import choose_target
from swin_deploy.gpu.device import find_gpu
from swin_deploy.pipeline.rebuild import add_plan
from swin_deploy.runners.base import Runner
from swin_deploy.timing.interleave import Timed, interleave
from swin_deploy.values.options import DEFAULT_MODEL, EngineOptions

BATCHES = (1, 8, 32)


def engine_bundles(work: Path, calibration: Path, batch: int, engine: str) -> dict[str, Path]:
    """Every engine is built for its one batch size. The stock graph borrows a manifest, to use the same runner."""
    options: dict[str, Any] = {"backend": "tensorrt", "batch": batch, "engine": engine}
    int8 = options | {
        "precision": "int8",
        "calibration_data": calibration,
        "calibration_cache": common.scales_file(work, calibration),
    }
    fp16 = common.our_bundle(DEFAULT_MODEL, work / f"fp16-{batch}", precision="fp16", **options)

    def stock(folder: Path) -> None:
        graph = common.stock_export(DEFAULT_MODEL, work / f"stock-{batch}.onnx", half=True, batch=batch)
        settings = EngineOptions.take({"engine": engine})
        manifest = replace(open_bundle(fp16).manifest, parity=None)
        with staged(folder) as new:
            shutil.copyfile(graph, new / MODEL)
            seal(add_plan(Bundle(new, manifest), choose_target(settings), settings))

    return {
        "Stock export on TensorRT, FP16": once(work / f"stock-{batch}", stock, fp16),
        "swin-deploy FP16": fp16,
        "swin-deploy INT8": common.our_bundle(DEFAULT_MODEL, work / f"int8-{batch}", **int8),
        "swin-deploy INT8, opset 19": common.our_bundle(DEFAULT_MODEL, work / f"int8-19-{batch}", opset=19, **int8),
    }


def torch_timer(model: Any, x: np.ndarray, dtype: torch.dtype) -> Timed:
    """A timer that measures as our runner does: CUDA events with and without the copies, from pinned memory."""
    host = torch.from_numpy(x).pin_memory()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]

    @torch.inference_mode()
    def timed() -> dict[str, float]:
        events[0].record()
        pixels = host.to("cuda", non_blocking=True)
        events[1].record()
        logits = model(pixels.to(dtype))
        events[2].record()
        logits.to("cpu", non_blocking=True)
        events[3].record()
        torch.cuda.synchronize()
        with_copies = events[0].elapsed_time(events[3])
        return {"wall": with_copies, "with_copies": with_copies, "compute": events[1].elapsed_time(events[2])}

    return timed


def logits_of(runner: Runner, x: np.ndarray) -> np.ndarray:
    return runner.run(x)["logits"]


@click.command(help=__doc__)
@click.option("--calibration", type=common.FOLDER, required=True, help="Images to calibrate INT8 on.")
@click.option("--validation", type=common.FOLDER, required=True, help="Images to score on.")
@click.option("--engine", type=click.Choice(["auto", "tensorrt", "tensorrt-rtx"]), default="auto")
@common.work_option
def main(calibration: Path, validation: Path, engine: str, work: Path) -> None:
    common.show_progress()
    if not (gpu := find_gpu()) or not torch.cuda.is_available():
        click.echo("This benchmark needs an NVIDIA GPU that both torch and cuda-bindings can use.", err=True)
        raise SystemExit(swin_deploy.UnavailableError.exit_status)
    torch.backends.cudnn.allow_tf32 = False
    half = common.Logits(DEFAULT_MODEL).cuda().half()
    models = {
        "Eager PyTorch, FP32": (common.Logits(DEFAULT_MODEL).cuda(), torch.float32),
        "Eager PyTorch, FP16": (half, torch.float16),
        "torch.compile, FP16": (torch.compile(half, mode="reduce-overhead", dynamic=False), torch.float16),
    }
    cells: dict[str, list[str]] = {}
    for batch in BATCHES:
        bundles = engine_bundles(work / f"swin-t/sm{gpu[1]}-{engine}", calibration, batch, engine)
        runners = {name: swin_deploy.load(path) for name, path in bundles.items()}
        if batch == 1:
            images = common.images_for(bundles["swin-deploy FP16"], validation)
            runs = {name: common.eager(model, "cuda", dtype) for name, (model, dtype) in models.items()}
            scores = common.score(runs | {name: partial(logits_of, runner) for name, runner in runners.items()}, images)
        x = np.concatenate([images[index % len(images)] for index in range(batch)])
        timers = {name: torch_timer(model, x, dtype) for name, (model, dtype) in models.items()}
        timings = interleave(timers | {name: partial(runner.timed, x) for name, runner in runners.items()}, seconds=3)
        for name, timing in timings.items():
            compute, with_copies = (np.median(timing.samples(clock)) for clock in ("compute", "with_copies"))
            cells.setdefault(name, []).append(f"{compute:.2f} ({with_copies:.2f})")
        fastest = min(timings, key=lambda name: float(np.median(timings[name].samples("compute"))))
        click.echo(f"Fastest at batch {batch}: {fastest}")
    click.echo(
        f"\n{runners['swin-deploy FP16'].path}. Median ms without (and with) copies; CUDA graphs on, no spin-wait.\n"
    )
    common.print_table(
        ["", *(f"Batch {batch}" for batch in BATCHES), "Agreement", "SQNR, dB"],
        ([name, *row, f"{scores[name].agreement:.1f}%", f"{scores[name].sqnr:.1f}"] for name, row in cells.items()),
    )


if __name__ == "__main__":
    main()
