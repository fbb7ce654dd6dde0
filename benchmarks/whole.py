"""Whole models with Swin-T inside, at full size and with seeded weights, against eager PyTorch and the peers."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
import transformers as tf
from torch import nn

import swin_deploy
from benchmarks import common, peers
from benchmarks.cache import once, our_code
from swin_deploy.bundle.store import MODEL
from swin_deploy.exporters.rewrites import Rewrites
from swin_deploy.runners.base import Runner
from swin_deploy.timing.hardware import describe_cpu
from swin_deploy.timing.interleave import interleave, wall_clock
from swin_deploy.values.measures import decibels
from swin_deploy.values.options import DEFAULT_MODEL
from swin_deploy.values.spec import INPUT_NAME, Array

OURS, EAGER = "swin-deploy INT8", "Eager PyTorch"


class Headed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.swin = tf.SwinModel.from_pretrained(DEFAULT_MODEL)
        self.head = nn.Sequential(nn.Linear(768, 512), nn.GELU(), nn.Linear(512, 100))

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.head(self.swin(pixel_values).pooler_output)}


class One(nn.Module):
    """The peers compute only the output that is scored. We compute every one."""

    def __init__(self, model: nn.Module, output: str) -> None:
        super().__init__()
        self.model, self.output = model, output
        self.eval()

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values)[self.output]


def _over_swin(kind: type, config: type, **options: object) -> nn.Module:
    backbone = tf.SwinBackbone.from_pretrained(DEFAULT_MODEL, out_features=[f"stage{i}" for i in range(1, 5)])
    model = kind(config(backbone_config=backbone.config, num_labels=150, **options))
    next(part for part in model.modules() if isinstance(part, tf.SwinBackbone)).load_state_dict(backbone.state_dict())
    return model


# The model, its side and the output that is scored.
MODELS: dict[str, tuple[Callable[[], nn.Module], int, str]] = {
    "classifier": (Headed, 224, "logits"),
    "swin2sr": (lambda: tf.Swin2SRForImageSuperResolution(tf.Swin2SRConfig()), 64, "reconstruction"),
    "mask2former": (
        partial(_over_swin, tf.Mask2FormerForUniversalSegmentation, tf.Mask2FormerConfig),
        512,
        "masks_queries_logits",
    ),
    "upernet": (
        partial(_over_swin, tf.UperNetForSemanticSegmentation, tf.UperNetConfig, use_auxiliary_head=False),
        512,
        "logits",
    ),
}


def swin_time(bundle: Path, x: Array, threads: int) -> Callable[[], dict[str, float]]:
    """A timer for the nodes of the Swin's parts alone, by ONNX Runtime's profiler."""

    def timer() -> dict[str, float]:
        session = peers.profiled(bundle / MODEL, threads, bundle.with_name("profile"))
        for _ in range(6):
            session.run(None, {INPUT_NAME: x})
        events = json.loads((file := Path(session.end_profiling())).read_text())
        file.unlink()
        times: dict[str, list[int]] = {}
        for event in events:
            if event.get("args", {}).get("op_name", "").endswith(("Embed", "Attention", "Mlp", "Merge")):
                times.setdefault(event["name"], []).append(event["dur"])
        return {"wall": sum(float(np.median(own[1:])) for own in times.values()) / 1e3}

    return timer


def measure(name: str, calibration: Path, validation: Path, threads: int, rounds: int, folder: Path) -> None:
    build, side, output = MODELS[name]
    torch.manual_seed(0)
    model = build().eval()

    def ours(precision: str) -> Runner:
        options = {"outputs": "model", "size": side, "precision": precision}
        bundle = once(folder / precision, lambda path: swin_deploy.export(model, path, **options), our_code())
        return swin_deploy.load(bundle, threads=threads)

    def export(path: Path) -> None:
        with Rewrites():  # PyTorch cannot export UperNet's pooling by itself.
            options = {"dynamo": False, "opset_version": 17, "input_names": [INPUT_NAME]}
            torch.onnx.export(One(model, output), (torch.zeros(1, 3, side, side),), path, **options)

    exact, runner, stock = ours("fp32").manifest, ours("int8"), once(folder / "stock.onnx", export)
    tuning, images = (common.images_for(folder / "int8", each)[:8] for each in (calibration, validation))
    shape = images[0].shape
    runs = {
        EAGER: common.eager(One(model, output)),
        "Stock ORT FP32": peers.ort(stock, 1, threads),
        "OpenVINO FP32": peers.openvino_run(stock, shape, threads, "f32"),
        "OpenVINO INT8": peers.openvino_run(peers.openvino_int8(stock, tuning, peers.has_vnni()), shape, threads),
        OURS: lambda x: runner.run(x)[output],
    }
    timings = interleave({key: wall_clock(partial(run, images[0])) for key, run in runs.items()}, 1.0, rounds)
    results = {key: np.concatenate([np.array(run(x), np.float64) for x in images[:4]]) for key, run in runs.items()}

    def row(key: str) -> list[str]:
        sqnr = decibels(np.square(results[EAGER]).sum(), np.square(results[key] - results[EAGER]).sum())
        ratio = timings[key].median / timings[OURS].median
        return [key, f"{timings[key].median:.1f}", f"{ratio:.2f}", f"{sqnr:.1f}" * (key != EAGER)]

    common.print_table([f"{name} at {side}", "ms", "Time ÷ ours", "SQNR, dB"], map(row, runs))
    assert exact.parity
    click.echo(f"Our FP32 bundle's worst output has {min(exact.parity.stages[0].outputs.values()):.1f} dB.")
    if name != "swin2sr":  # That has no bare Swin.
        bare = common.our_bundle(DEFAULT_MODEL, folder / "bare", size=side, precision="int8", outputs="features")
        parts = interleave({str(b): swin_time(b, images[0], threads) for b in (folder / "int8", bare)}, 0, 3)
        inside, alone = (timing.median for timing in parts.values())
        click.echo(f"The Swin takes {inside:.1f} ms, and {alone:.1f} as a bare bundle: {inside / alone:.2f} times.\n")


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, type=click.Choice(list(MODELS)), default=list(MODELS))
@click.option("--calibration", type=common.FOLDER, required=True, help="Images that OpenVINO calibrates on.")
@click.option("--validation", type=common.FOLDER, required=True, help="Images to score on.")
@click.option("--threads", default=2)
@click.option("--rounds", default=5)
@common.work_option
def main(models: tuple[str, ...], calibration: Path, validation: Path, threads: int, rounds: int, work: Path) -> None:
    common.show_progress()
    torch.set_num_threads(threads)
    click.echo(f"{threads} threads, {json.dumps(describe_cpu())}\n")
    for name in models:
        measure(name, calibration, validation, threads, rounds, work / f"whole-{name}")


if __name__ == "__main__":
    main()
