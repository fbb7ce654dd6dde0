"""Eager PyTorch, torch.compile, a stock export on TensorRT, and our FP16 and INT8 engines on this GPU.

Results are saved after each batch size, and built engines are kept, so a run that ran out of time gets further
the next time.
"""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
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
from swin_deploy.errors import first_line
from swin_deploy.exporters.tensorrt import choose_target
from swin_deploy.making.options import DEFAULT_MODEL, EngineOptions
from swin_deploy.making.pipeline.rebuild import add_engine
from swin_deploy.measuring.timing.interleave import Timed, interleave
from swin_deploy.serving.gpu.device import find_gpu
from swin_deploy.serving.runners import open_unchecked
from swin_deploy.support.textfiles import write_file

BATCHES = (1, 8, 32)
REFERENCE = "Eager PyTorch, FP32"
CLOCKS = ("compute", "with_copies")


@dataclass(frozen=True)
class Contender:
    """One way to run the model: a function from images to logits, and one from images to their timer."""

    run: common.Run
    timer: Callable[[np.ndarray], Timed]
    runtime: str


@dataclass(frozen=True)
class Engines:
    """Builds engines for one batch size each, and keeps them in `work`."""

    source: str
    work: Path
    calibration: Path
    engine: str

    def ours(self, batch: int, precision: str = "fp16", opset: int = 17) -> Path:
        options = {"backend": "tensorrt", "batch": batch, "precision": precision, "opset": opset, **self._settings}
        if precision == "int8":
            options["calibration_data"] = self.calibration
            options["calibration_cache"] = common.scales_file(self.work, self.calibration)
        return common.our_bundle(self.source, self.work / f"{precision}-{opset}-{batch}", **options)

    def stock(self, batch: int) -> Path:
        """The stock graph borrows a manifest, to use the same runner."""
        fp16 = self.ours(batch)

        def make(folder: Path) -> None:
            graph = common.stock_export(self.source, self.work / f"stock-{batch}.onnx", half=True, batch=batch)
            settings = EngineOptions.take(self._settings)
            manifest = replace(open_bundle(fp16).manifest, parity=None)
            with staged(folder) as new:
                shutil.copyfile(graph, new / MODEL)
                seal(add_engine(Bundle(new, manifest), choose_target(settings), settings))

        return once(self.work / f"stock-{batch}", make, fp16)

    @property
    def _settings(self) -> dict[str, Any]:
        """With regular TensorRT, each build reuses the kernel timings of those before it."""
        if choose_target(EngineOptions.take({"engine": self.engine})).flavour == "tensorrt-rtx":
            return {"engine": self.engine}
        return {"engine": self.engine, "timing_cache": str(self.work / "timing.cache")}


def engine_contender(build: Callable[[], Path], stack: ExitStack) -> Contender:
    """The table has each engine's own SQNR, and the stock one has no stored samples to be checked on."""
    runner = stack.enter_context(open_unchecked(open_bundle(build())))
    return Contender(lambda x: runner.run_some(x)["logits"], lambda x: partial(runner.timed, x), runner.path)


def torch_contender(source: str, dtype: torch.dtype, compile_for: np.ndarray | None = None) -> Contender:
    model: Any = common.Logits(source).to("cuda", dtype)
    if compile_for is not None:
        model = torch.compile(model, mode="reduce-overhead", dynamic=False)
        common.eager(model, "cuda", dtype)(compile_for)  # It compiles in its first run.
    return Contender(
        common.eager(model, "cuda", dtype), partial(torch_timer, model, dtype=dtype), f"torch {torch.__version__}"
    )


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


def prepare(engines: Engines, x: np.ndarray, deadline: float, stack: ExitStack) -> dict[str, Contender | str]:
    """Each contender for a batch, or why it is missing. The most telling ones come first."""
    batch = len(x)
    makers: dict[str, Callable[[], Contender]] = {
        "swin-deploy FP16": partial(engine_contender, partial(engines.ours, batch), stack),
        "Eager PyTorch, FP16": partial(torch_contender, engines.source, torch.float16),
        "swin-deploy INT8": partial(engine_contender, partial(engines.ours, batch, "int8"), stack),
        "Stock export on TensorRT, FP16": partial(engine_contender, partial(engines.stock, batch), stack),
        "swin-deploy INT8, opset 19": partial(engine_contender, partial(engines.ours, batch, "int8", 19), stack),
        "torch.compile, FP16": partial(torch_contender, engines.source, torch.float16, compile_for=x),
    }
    contenders: dict[str, Contender | str] = {REFERENCE: torch_contender(engines.source, torch.float32)}
    for name, make in makers.items():
        try:
            contenders[name] = make() if time.monotonic() < deadline else "out of time"
        except Exception as error:  # One contender's failure is a result, and must not cost the others theirs.
            contenders[name] = f"failed: {first_line(error)}"
    return contenders


def measure(
    contenders: dict[str, Contender | str], x: np.ndarray, images: list[np.ndarray], seconds: float
) -> list[dict[str, Any]]:
    """A result for each contender. With `images`, each is also scored against the first."""
    ready = {name: contender for name, contender in contenders.items() if isinstance(contender, Contender)}
    scores = common.score({name: contender.run for name, contender in ready.items()}, images) if images else {}
    timings = interleave({name: contender.timer(x) for name, contender in ready.items()}, seconds)
    results = []
    for name, contender in contenders.items():
        result: dict[str, Any] = {"name": name, "batch": len(x)}
        if isinstance(contender, str):
            result["missing"] = contender
        else:
            result["runtime"] = contender.runtime
            result |= {clock: float(np.median(timings[name].samples(clock))) for clock in CLOCKS}
        if name in scores:
            result |= {"agreement": scores[name].agreement, "sqnr": scores[name].sqnr}
        results.append(result)
    return results


def print_results(results: list[dict[str, Any]]) -> None:
    rows: dict[str, list[str]] = {}
    for result in results:
        cell = result.get("missing") or f"{result['compute']:.2f} ({result['with_copies']:.2f})"
        rows.setdefault(result["name"], []).append(cell)
    for result in results:
        if "sqnr" in result:
            rows[result["name"]] += [f"{result['agreement']:.1f}%", f"{result['sqnr']:.1f}"]
    runtimes = ", ".join(dict.fromkeys(result["runtime"] for result in results if "runtime" in result))
    click.echo(f"\n{runtimes}. Median ms without (and with) copies; CUDA graphs on, no spin-wait.\n")
    batches = dict.fromkeys(f"Batch {result['batch']}" for result in results)
    common.print_table(["", *batches, "Agreement", "SQNR, dB"], ([name, *cells] for name, cells in rows.items()))


@click.command(help=__doc__)
@click.option("--calibration", type=common.FOLDER, required=True, help="Images to calibrate INT8 on.")
@click.option("--validation", type=common.FOLDER, required=True, help="Images to score on.")
@click.option("--engine", type=click.Choice(["auto", "tensorrt", "tensorrt-rtx"]), default="auto")
@click.option("--model", "source", default=DEFAULT_MODEL, help="A hub name or a folder that transformers loads.")
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=BATCHES, help="May be repeated.")
@click.option("--seconds", type=click.FloatRange(0), default=1.5, help="How long to time each contender.")
@click.option("--minutes", type=click.FloatRange(0), default=5.0, help="Build no further contender after this long.")
@common.work_option
def main(
    calibration: Path,
    validation: Path,
    engine: str,
    source: str,
    batches: tuple[int, ...],
    seconds: float,
    minutes: float,
    work: Path,
) -> None:
    deadline = time.monotonic() + 60 * minutes
    common.show_progress()
    if not (gpu := find_gpu()) or not torch.cuda.is_available():
        click.echo("This benchmark needs an NVIDIA GPU that both torch and cuda-bindings can use.", err=True)
        raise SystemExit(swin_deploy.UnavailableError.exit_status)
    torch.backends.cudnn.allow_tf32 = False
    engines = Engines(source, work / Path(source).name / f"sm{gpu[1]}-{engine}", calibration, engine)
    images = common.images_for(engines.ours(batches[0]), validation)
    results: list[dict[str, Any]] = []
    for batch in dict.fromkeys(batches):
        x = np.concatenate([images[index % len(images)] for index in range(batch)])
        with ExitStack() as stack:
            results += measure(prepare(engines, x, deadline, stack), x, [] if results else images, seconds)
        write_file(work / "gpu.json", json.dumps({"gpu": gpu[0], "results": results}, indent=1).encode())
        print_results(results)


if __name__ == "__main__":
    main()
