"""Whole models with Swin-T inside, at full size and with seeded weights, against eager PyTorch and the peers."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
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
from benchmarks.repeat import Spread, in_fresh_process, repeat, repeats_option
from swin_deploy.bundle.store import MODEL, open_bundle
from swin_deploy.timing.hardware import describe_cpu
from swin_deploy.timing.interleave import interleave, wall_clock
from swin_deploy.tracing.rewrites import Rewrites
from swin_deploy.values.measures import decibels
from swin_deploy.values.options import DEFAULT_MODEL
from swin_deploy.values.spec import INPUT_NAME, Array

OURS = "swin-deploy INT8"
EAGER = "Eager PyTorch"


class Headed(nn.Module):
    """Swin-T with a two-layer classification head."""

    def __init__(self) -> None:
        super().__init__()
        self.swin = tf.SwinModel.from_pretrained(DEFAULT_MODEL)
        self.head = nn.Sequential(nn.Linear(768, 512), nn.GELU(), nn.Linear(512, 100))

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.head(self.swin(pixel_values).pooler_output)}


class OneOutput(nn.Module):
    """A model reduced to the one output that is scored. The peers run this; our bundle computes every output."""

    def __init__(self, model: nn.Module, output: str) -> None:
        super().__init__()
        self.model = model
        self.output = output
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
        file = Path(session.end_profiling())
        events = json.loads(file.read_text())
        file.unlink()
        times: dict[str, list[int]] = {}
        for event in events:
            if event.get("args", {}).get("op_name", "").endswith(("Embed", "Attention", "Mlp", "Merge")):
                times.setdefault(event["name"], []).append(event["dur"])
        return {"wall": sum(float(np.median(own[1:])) for own in times.values()) / 1e3}

    return timer


@dataclass(frozen=True)
class Case:
    """One model and the command's options, as each fresh process receives them."""

    name: str
    calibration: Path
    validation: Path
    threads: int
    rounds: int
    folder: Path

    def model(self) -> nn.Module:
        build, _, _ = MODELS[self.name]
        torch.manual_seed(0)
        return build().eval()

    def bundle(self, precision: str) -> Path:
        _, side, _ = MODELS[self.name]
        options = {"outputs": "model", "size": side, "precision": precision}
        return once(self.folder / precision, lambda path: swin_deploy.export(self.model(), path, **options), our_code())

    def bare_bundle(self) -> Path | None:
        """The same Swin exported alone. Swin2SR has no such counterpart."""
        if self.name == "swin2sr":
            return None
        _, side, _ = MODELS[self.name]
        return common.our_bundle(DEFAULT_MODEL, self.folder / "bare", size=side, precision="int8", outputs="features")

    def images(self, folder: Path, count: int) -> list[Array]:
        return common.images_for(self.bundle("int8"), folder, count)


def contenders(case: Case) -> dict[str, common.Run]:
    torch.set_num_threads(case.threads)
    _, side, output = MODELS[case.name]
    runner = swin_deploy.load(case.bundle("int8"), threads=case.threads)
    model = OneOutput(case.model(), output)
    shape = (1, 3, side, side)

    def export(path: Path) -> None:
        with Rewrites():  # PyTorch cannot export UperNet's pooling by itself.
            options = {"dynamo": False, "opset_version": 17, "input_names": [INPUT_NAME]}
            torch.onnx.export(model, (torch.zeros(shape),), path, **options)

    stock = once(case.folder / "stock.onnx", export)
    quantised = peers.openvino_int8(stock, case.images(case.calibration, 8), peers.has_vnni())
    return {
        EAGER: common.eager(model),
        "Stock ORT FP32": peers.ort(stock, 1, case.threads),
        "OpenVINO FP32": peers.openvino_run(stock, shape, case.threads, "f32"),
        "OpenVINO INT8": peers.openvino_run(quantised, shape, case.threads),
        OURS: lambda x: runner.run(x)[output],
    }


def build_and_score(case: Case) -> dict[str, float]:
    """Build every model, and return each contender's SQNR against eager PyTorch."""
    common.show_progress()
    case.bundle("fp32")
    case.bare_bundle()
    images = case.images(case.validation, 4)
    runs = contenders(case)
    outputs = {name: np.concatenate([np.array(run(x), np.float64) for x in images]) for name, run in runs.items()}
    reference = outputs.pop(EAGER)
    return {name: decibels(np.square(reference).sum(), np.square(y - reference).sum()) for name, y in outputs.items()}


def time_contenders(case: Case) -> tuple[dict[str, float], dict[str, float]]:
    """One process's median times: of each contender, and of the Swin "inside" our bundle and "alone"."""
    common.show_progress()
    (x,) = case.images(case.validation, 1)
    timers = {name: wall_clock(partial(run, x)) for name, run in contenders(case).items()}
    times = {name: timing.median for name, timing in interleave(timers, 1.0, case.rounds).items()}
    if not (bare := case.bare_bundle()):
        return times, {}
    timers = {"inside": swin_time(case.bundle("int8"), x, case.threads), "alone": swin_time(bare, x, case.threads)}
    return times, {name: timer()["wall"] for name, timer in timers.items()}


def measure(case: Case, repeats: int) -> None:
    sqnrs = in_fresh_process(partial(build_and_score, case))
    processes, swins = zip(*repeat(partial(time_contenders, case), repeats), strict=True)
    rows = []
    for name in processes[0]:
        time = Spread.of(times[name] for times in processes)
        ratio = Spread.of(times[name] / times[OURS] for times in processes)
        rows.append([name, f"{time:.1f}", f"{ratio:.2f}", f"{sqnrs[name]:.1f}" if name in sqnrs else ""])
    _, side, _ = MODELS[case.name]
    common.print_table([f"{case.name} at {side}", "ms", "Time ÷ ours", "SQNR, dB"], rows)

    parity = open_bundle(case.folder / "fp32").manifest.parity
    assert parity
    click.echo(f"Our FP32 bundle's worst output has {min(parity.stages[0].outputs.values()):.1f} dB.")
    if swins[0]:
        inside = Spread.of(times["inside"] for times in swins)
        alone = Spread.of(times["alone"] for times in swins)
        ratio = Spread.of(times["inside"] / times["alone"] for times in swins)
        click.echo(f"The Swin takes {inside:.1f} ms, and {alone:.1f} as a bare bundle: {ratio:.2f} times.\n")


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, type=click.Choice(list(MODELS)), default=list(MODELS))
@click.option("--calibration", type=common.FOLDER, required=True, help="Images that OpenVINO calibrates on.")
@click.option("--validation", type=common.FOLDER, required=True, help="Images to score on.")
@click.option("--threads", default=2, show_default=True, help="How many threads each contender gets.")
@click.option("--rounds", default=2, show_default=True, help="How many turns each contender gets in each process.")
@repeats_option
@common.work_option
def main(
    models: tuple[str, ...], calibration: Path, validation: Path, threads: int, rounds: int, repeats: int, work: Path
) -> None:
    click.echo(f"{threads} threads, {json.dumps(describe_cpu())}")
    click.echo(f"The median of {repeats} processes, with their range.\n")
    for name in models:
        measure(Case(name, calibration, validation, threads, rounds, work / f"whole-{name}"), repeats)


if __name__ == "__main__":
    main()
