"""Whole models with Swin-T inside, at full size, against OpenVINO at the same precision."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import nn

import swin_deploy
from benchmarks import common, figures, peers
from benchmarks.cache import once, our_code
from benchmarks.figures import Figure, digits
from benchmarks.kernel_rates import kernel_rates
from benchmarks.repeat import Spread, in_fresh_process, repeat, repeats_option
from benchmarks.whole_models import MODELS, NeededOutputs, WholeModel
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import INPUT_NAME, Batch, Signature
from swin_deploy.bundle.sizes import size_text
from swin_deploy.images.feed import Feed
from swin_deploy.making.whole.eager.rewrites import Rewrites
from swin_deploy.measuring.timing.footprint import measure_footprint
from swin_deploy.measuring.timing.interleave import interleave, wall_clock
from swin_deploy.support.arrays import Array, Size
from swin_deploy.support.hardware import describe_cpu
from swin_deploy.support.sqnr import decibels

OURS = "swin-deploy"
PEER = "OpenVINO"
EAGER = "eager"
_OPENVINO_TYPES = {"int8": None, "fp16": "bf16", "fp32": "f32"}


@dataclass(frozen=True)
class Case:
    """One model at one precision, and the command's options, as each fresh process receives them."""

    name: str
    precision: str
    side: int | None
    calibration: Path
    validation: Path
    threads: int
    rounds: int
    avx2: bool
    work: Path

    @property
    def described(self) -> WholeModel:
        return MODELS[self.name]

    @property
    def size(self) -> Size:
        own = self.described.size
        return (*own[:-2], self.side, self.side) if self.side else own

    @property
    def folder(self) -> Path:
        return self.work / f"whole-{self.name}-{self.size[-1]}"

    @property
    def bundle(self) -> Path:
        return self.folder / self.precision

    @property
    def has_bf16(self) -> bool:
        return peers.openvino_has_bf16() and not self.avx2

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.described.build().eval()

    def images(self, folder: Path, count: int) -> list[Array]:
        """Batches of one. A video or a volume pans across a photograph, by one pixel from each slice to the next."""
        channels = self.described.channels
        settings = Preprocessing("squash")
        if self.described.takes_0_to_1:
            settings = replace(settings, mean=(0.0,) * channels, std=(1.0,) * channels)
        *slices, height, width = self.size
        signature = Signature.without_outputs("float32", channels, (height, width + sum(slices)), Batch())
        batches = itertools.islice(Feed.of(folder, signature, settings).singles("Images"), count)
        images = [batch.eager_input for batch in batches]
        if not slices:
            return images
        return [np.stack([image[..., left : left + width] for left in range(*slices)], axis=2) for image in images]


def export_ours(case: Case) -> None:
    common.show_progress()

    def export(path: Path) -> None:
        model = case.model()
        options = {"example_inputs": case.described.inputs or None, **case.described.options}
        swin_deploy.export(model, path, outputs="model", size=size_text(case.size), precision=case.precision, **options)

    once(case.bundle, export, our_code())


def peer(case: Case) -> common.Run:
    shape = (1, case.described.channels, *case.size)

    def export(path: Path) -> None:
        # PyTorch cannot export UperNet's pooling or a deformable convolution by itself.
        torch.onnx.register_custom_op_symbolic("torchvision::deform_conv2d", peers.deformable_convolution, 19)
        with Rewrites(), torch.no_grad():
            options = {"dynamo": False, "opset_version": 19, "input_names": [INPUT_NAME]}
            model = NeededOutputs(case.model(), case.described)
            torch.onnx.export(model, (torch.zeros(shape),), path, **options)

    graph = once(case.folder / "stock.onnx", export)
    if case.precision == "int8":
        images = case.images(case.calibration, 4)
        graph = peers.openvino_int8(graph, images, peers.has_vnni() and not case.avx2)
    return peers.openvino_run(graph, shape, case.threads, _OPENVINO_TYPES[case.precision] if case.has_bf16 else "f32")


def contenders(case: Case) -> dict[str, common.Run]:
    runner = swin_deploy.load(case.bundle, threads=case.threads)
    output = case.described.output or next(iter(runner.manifest.signature.outputs))
    return {PEER: peer(case), OURS: lambda x: runner.run(x, **case.described.inputs)[output]}


def eager(case: Case) -> common.Run:
    torch.set_num_threads(case.threads)
    model = NeededOutputs(case.model(), case.described)
    return common.eager(lambda x: model(x)[0])


def score(case: Case) -> dict[str, float]:
    """Each contender's SQNR against eager PyTorch."""
    common.show_progress()
    images = case.images(case.validation, 2)
    runs = {EAGER: eager(case), **contenders(case)}
    outputs = {name: np.concatenate([np.array(run(x), np.float64) for x in images]) for name, run in runs.items()}
    reference = outputs.pop(EAGER)
    return {name: decibels(np.square(reference).sum(), np.square(y - reference).sum()) for name, y in outputs.items()}


def time_contenders(case: Case, x: Array) -> dict[str, float]:
    """One process's median times."""
    runs = contenders(case)
    if case.described.against_eager:
        runs[EAGER] = eager(case)
    timers = {name: wall_clock(partial(run, x)) for name, run in runs.items()}
    return {name: timing.median for name, timing in interleave(timers, 1.0, case.rounds).items()}


def measure(case: Case, repeats: int) -> Iterator[Figure]:
    in_fresh_process(partial(export_ours, case))
    sqnrs = in_fresh_process(partial(score, case))
    (x,) = case.images(case.validation, 1)
    processes = repeat(partial(time_contenders, case, x), repeats)
    _, peak = measure_footprint(case.bundle, 1, threads=case.threads)
    fused_share, rates = in_fresh_process(partial(kernel_rates, case.bundle, x, case.threads, case.work))

    figure = partial(Figure, case.name, size_text(case.size))
    peer_precision = case.precision
    if case.precision == "fp16":
        peer_precision = "bf16" if case.has_bf16 else "fp32"
    names = {OURS: f"{OURS} {case.precision.upper()}", PEER: f"{PEER} {peer_precision.upper()}"}
    for who, name in names.items():
        yield figure(name, "time", "ms", *digits(Spread.of(times[who] for times in processes), 0))
        yield figure(name, "SQNR", "dB", f"{sqnrs[who]:.1f}")

    ours = partial(figure, names[OURS])
    for who, title in ((PEER, "lead"), (EAGER, "lead over eager")):
        if who in processes[0]:
            yield ours(title, "times", *digits(Spread.of(times[who] / times[OURS] for times in processes), 2))
    yield ours("time in our kernels", "%", f"{100 * fused_share:.0f}")
    yield ours("peak memory", "MB", f"{peak:.0f}")
    for kind, share in rates.items():
        yield ours(f"share of the INT8 peak: {kind}", "%", f"{100 * share:.0f}")


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, type=click.Choice(list(MODELS)), default=list(MODELS))
@click.option("--precision", "precisions", multiple=True, type=click.Choice(list(_OPENVINO_TYPES)), default=["int8"])
@click.option("--size", "side", type=int, help="Another side than each model's usual one.")
@click.option("--calibration", type=common.FOLDER, required=True, help="Images that OpenVINO calibrates on.")
@click.option("--validation", type=common.FOLDER, required=True, help="Images to score on.")
@click.option("--threads", default=2, show_default=True, help="How many threads each contender gets.")
@click.option("--rounds", default=2, show_default=True, help="How many turns each contender gets in each process.")
@click.option("--avx2", is_flag=True, help="Cap our kernels and OpenVINO at AVX2.")
@repeats_option
@figures.record_option
@common.work_option
def main(
    models: tuple[str, ...], precisions: tuple[str, ...], repeats: int, record: str | None, **options: Any
) -> None:
    if options["avx2"]:
        os.environ.update(SWIN_DEPLOY_ISA="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
    click.echo(f"{options['threads']} threads, {json.dumps(describe_cpu())}")
    click.echo(f"The median of {repeats} processes, with their range.\n")
    for name, precision in itertools.product(models, precisions):
        measured = list(measure(Case(name, precision, **options), repeats))
        common.print_figures(measured)
        if record:
            figures.record("whole", measured, record)


if __name__ == "__main__":
    main()
