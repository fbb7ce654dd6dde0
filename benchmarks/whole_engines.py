"""The engines of whole models beside a stock export's, with their graphs' fidelity. `benchmarks.engines` runs this."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers as tf
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import swin_deploy
from benchmarks.cache import once, our_code
from benchmarks.whole_models import MODELS
from swin_deploy.bundle.builds import Engine
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.bundle.store import open_bundle
from swin_deploy.exporters.tensorrt import A100, Target, build_engine
from swin_deploy.images.files import find_images
from swin_deploy.making.options import EngineOptions
from swin_deploy.making.whole.eager.rewrites import Rewrites
from swin_deploy.tasks.figures import figures_text
from tests.trained import models, shapes

RTX: dict[str, Any] = {"backend": "tensorrt", "engine": "tensorrt-rtx", "compute_capability": A100}
TITLES = ["Model", "Engine", "Layers", "Fused attentions", "INT8 multiplies", "SQNR, dB", "In the task's units"]
_MASKS = "class_queries_logits,masks_queries_logits"


@dataclass(frozen=True)
class Case:
    """A model and its export options. `trained` names a tiny model of the tests, which knows only generated shapes."""

    build: Callable[[], nn.Module]
    options: dict[str, Any]
    trained: str | None = None

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().eval()


def _lightweight_swinir() -> nn.Module:
    from spandrel.architectures.SwinIR import SwinIR

    sizes = {"img_size": 64, "embed_dim": 60, "depths": [6] * 4, "num_heads": [6] * 4, "window_size": 8, "mlp_ratio": 2}
    return SwinIR(**sizes, upscale=2, upsampler="pixelshuffledirect")


def _trained(name: str) -> Case:
    return Case(partial(models.trained, name), models.EXPORTS[name] | {"batch": 1}, name)


CASES = {
    "upernet": Case(MODELS["upernet"].build, {"task": "segmentation", "size": 128}),
    "mask2former": Case(MODELS["mask2former"].build, {"task": "segmentation", "size": 128, "keep": _MASKS}),
    "swinir": Case(_lightweight_swinir, {"task": "image", "size": 48}),
    **{f"tiny-{name}": _trained(name) for name in ("upernet", "mask2former", "swinir")},
}


class _Stock(nn.Module):
    """A model in one float type, with float32 pixels and only these outputs."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, outputs: list[str]) -> None:
        super().__init__()
        self.model = model.to(dtype)
        self.dtype = dtype
        self.outputs = outputs
        self.eval()

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        torch.set_default_dtype(self.dtype)  # SwinIR makes its masks in the default type.
        try:
            result = self.model(pixel_values.to(self.dtype))
        finally:
            torch.set_default_dtype(torch.float32)
        tensors = [result] if torch.is_tensor(result) else [result[name] for name in self.outputs]
        return tuple(tensor.float() for tensor in tensors)


def rows(name: str, calibration: Path, validation: Path, count: int, work: Path) -> Iterator[list[object]]:
    """The rows under `TITLES`. The figures are the gate's, on `count` images of `validation` or on generated shapes."""
    case = CASES[name]
    folder = work / f"engines-{name}"
    if case.trained:
        calibration = once(work / "shapes-calibration", partial(shapes.write_scenes, seeds=range(1000, 1032)))
        validation = once(work / "shapes-validation", partial(shapes.write_scenes, seeds=range(64)))
    else:
        calibration = _some_of(calibration, count, folder / "calibration")
        validation = _some_of(validation, count, folder / "validation")

    def export(precision: str, path: Path) -> None:
        source = models.source(case.trained, folder) if case.trained else case.module()
        tuning = {"calibration_data": calibration} if precision == "int8" else {}
        swin_deploy.export(source, path, precision=precision, check_data=validation, **tuning, **RTX, **case.options)

    for precision in ("fp16", "int8"):
        bundle = once(folder / precision, partial(export, precision), our_code(), calibration, validation)
        manifest = open_bundle(bundle).manifest
        if precision == "fp16":
            yield [name, "Stock FP16", *_counts(_stock_engine(case, manifest, folder / "stock.onnx")), "", ""]
        yield [name, precision.upper(), *_counts(manifest.engine), *_fidelity(manifest)]


def _some_of(source: Path, count: int, folder: Path) -> Path:
    """A folder with `count` evenly spaced images."""
    images = find_images(source)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, image in enumerate(images[:: max(len(images) // count, 1)][:count]):
        shutil.copyfile(image, folder / f"{number}{image.suffix}")
    return folder


def _stock_engine(case: Case, manifest: Manifest, path: Path) -> Engine:
    signature = manifest.signature

    def export(target: Path) -> None:
        model = case.module()
        # PyTorch cannot export Mask2Former's float16 `arange`, so ONNX Runtime's tool converts its FP32 graph.
        converts = isinstance(model, tf.Mask2FormerForUniversalSegmentation)
        stock = _Stock(model, torch.float32 if converts else torch.float16, list(signature.outputs))
        with torch.no_grad(), Rewrites():  # Without these, UperNet's pooling and Mask2Former's sampling do not build.
            options = {"dynamo": False, "opset_version": 17, "input_names": [INPUT_NAME]}
            torch.onnx.export(stock, (torch.zeros(1, *signature.input_shape),), target, **options)
        if converts:
            onnx.save(convert_float_to_float16(onnx.load(target), keep_io_types=True), target)

    return build_engine(once(path, export), signature, Target("tensorrt-rtx", A100), EngineOptions.take({}))[1]


def _counts(engine: Engine | None) -> list[object]:
    assert engine
    return [engine.layers, engine.fused_attentions, engine.int8_multiplies]


def _fidelity(manifest: Manifest) -> list[object]:
    assert manifest.parity
    stages = {stage.check: stage for stage in manifest.parity.stages if stage.path == "graph"}
    return [f"{stages['outputs'].sqnr:.1f}", figures_text(stages["task"].measures)]
