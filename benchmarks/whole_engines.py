"""The engines of whole models beside a stock export's, with their graphs' fidelity. `benchmarks.engines` runs this."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import swin_deploy
from benchmarks.cache import once, our_code
from benchmarks.whole_models import MODELS
from swin_deploy.bundle.decoding import Enlargement
from swin_deploy.bundle.signature import INPUT_NAME, Signature
from swin_deploy.bundle.store import MODEL, Bundle, open_bundle
from swin_deploy.exporters.tensorrt import A100, Target, build_engine
from swin_deploy.images.files import find_images
from swin_deploy.making.options import EngineOptions
from swin_deploy.making.whole.eager.forward import call
from swin_deploy.making.whole.eager.rewrites import Rewrites
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.tasks.figures import figures_text
from tests import networks
from tests.trained import models, shapes

RTX: dict[str, Any] = {"backend": "tensorrt", "engine": "tensorrt-rtx", "compute_capability": A100}
COUNTS = ["layers", "fused Swin attentions", "other fused attentions", "INT8 multiplies"]
TITLES = ["Model", "Engine", *COUNTS, "SQNR, dB", "In the task's units"]
_MASKS = "class_queries_logits,masks_queries_logits"
# The submodules of these families that hold attentions besides their Swin's, as either export names them.
_AROUND_THE_SWIN = re.compile(r"transformer_module|text_backbone|model/model/(encoder|decoder)/layers")


@dataclass(frozen=True)
class Case:
    """A model and its export options. `trained` names a tiny model of the tests, which knows only generated shapes.

    `converted` says that PyTorch's float16 export does not build, so ONNX Runtime's tool converts its FP32 one.
    """

    build: Callable[[], nn.Module]
    options: dict[str, Any]
    trained: str | None = None
    precisions: tuple[str, ...] = ("fp16", "int8")
    converted: bool = False

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().eval()


def _lightweight_swinir() -> nn.Module:
    from spandrel.architectures.SwinIR import SwinIR

    sizes = {"img_size": 64, "embed_dim": 60, "depths": [6] * 4, "num_heads": [6] * 4, "window_size": 8, "mlp_ratio": 2}
    return SwinIR(**sizes, upscale=2, upsampler="pixelshuffledirect")


def _trained(name: str) -> Case:
    options = models.EXPORTS[name] | {"batch": 1}
    return Case(partial(models.trained, name), options, name, converted=name == "mask2former")


def _seeded(build: Callable[[], nn.Module], size: str, converted: bool = False, **options: Any) -> Case:
    """A family's small model of the tests. Its weights mean nothing, so it is not calibrated."""
    options |= {"outputs": "model", "size": size}
    return Case(partial(networks.seeded, build), options, precisions=("fp16",), converted=converted)


CASES = {
    "upernet": Case(MODELS["upernet"].build, {"task": "segmentation", "size": 128}),
    "mask2former": Case(
        MODELS["mask2former"].build, {"task": "segmentation", "size": 128, "keep": _MASKS}, converted=True
    ),
    "swinir": Case(_lightweight_swinir, {"task": "image", "size": 48}),
    **{f"tiny-{name}": _trained(name) for name in ("upernet", "mask2former", "swinir")},
    "tiny-maskformer": _seeded(networks.maskformer, "64", converted=True),
    "tiny-dpt": _seeded(networks.dpt, "64"),
    "tiny-donut": _seeded(networks.donut, "32"),
    "tiny-grounding-dino": _seeded(
        networks.grounding_dino, "128", converted=True, example_inputs=networks.PROMPT, keep="logits,pred_boxes"
    ),
    "tiny-swin2sr": _seeded(networks.swin2sr, "16"),
    "tiny-hat": _seeded(networks.hat, "16"),
    "tiny-uformer": _seeded(networks.uformer, "64"),
    "tiny-timm": _seeded(networks.timm_any_size, "64"),
    "tiny-swin3d": _seeded(networks.video_swin, "6x24x28"),
    "tiny-swin-unetr": _seeded(networks.swin_unetr, "32x32x64", converted=True),
}


class _Stock(nn.Module):
    """A model in one float type, with the inputs and outputs of a signature."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, signature: Signature) -> None:
        super().__init__()
        self.model = model.to(dtype)
        self.dtype = dtype
        self.signature = signature
        self.eval()

    def forward(self, pixel_values: torch.Tensor, *others: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = {INPUT_NAME: pixel_values.to(self.dtype), **dict(zip(self.signature.inputs, others, strict=True))}
        torch.set_default_dtype(self.dtype)  # SwinIR makes its masks in the default type.
        try:
            outputs = call(self.model, inputs, {})
        finally:
            torch.set_default_dtype(torch.float32)
        return tuple(outputs[name].float() for name in self.signature.outputs)


def rows(name: str, calibration: Path, validation: Path, count: int, work: Path) -> Iterator[list[object]]:
    """The rows under `TITLES`. The figures are the gate's, on `count` images of `validation` or on generated ones."""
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
        options = case.options | {"backend": "tensorrt", "engine": "none", "precision": precision}
        if "int8" in case.precisions:
            options["check_data"] = validation
        if precision == "int8":
            options["calibration_data"] = calibration
        swin_deploy.export(source, path, **options)

    for precision in case.precisions:
        bundle = open_bundle(once(folder / precision, partial(export, precision), our_code(), calibration, validation))
        if precision == "fp16":
            stock = once(folder / "stock.onnx", partial(_stock_export, case, bundle))
            yield [name, "Stock FP16", *_counts(stock, bundle), "", ""]
        counts = _counts(bundle.path / MODEL, bundle, bundle.manifest.enlargement)
        yield [name, f"swin-deploy {precision.upper()}", *counts, *_fidelity(bundle)]


def _some_of(source: Path, count: int, folder: Path) -> Path:
    """A folder with `count` evenly spaced images."""
    images = find_images(source)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, image in enumerate(images[:: max(len(images) // count, 1)][:count]):
        shutil.copyfile(image, folder / f"{number}{image.suffix}")
    return folder


def _stock_export(case: Case, bundle: Bundle, path: Path) -> None:
    signature = bundle.manifest.signature
    stock = _Stock(case.module(), torch.float32 if case.converted else torch.float16, signature)
    inputs = (torch.zeros(1, *signature.input_shape), *map(torch.from_numpy, read_examples(bundle).values()))
    with torch.no_grad(), Rewrites():  # Without these, UperNet's pooling and Mask2Former's sampling do not build.
        options = {"dynamo": False, "opset_version": 17, "input_names": [INPUT_NAME, *signature.inputs]}
        torch.onnx.export(stock, inputs, path, **options)
    if case.converted:
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)


def _counts(model: Path, bundle: Bundle, enlargement: Enlargement | None = None) -> list[object]:
    """The `COUNTS` of a graph's engine."""
    softmaxes = (node.name for node in onnx.load(model).graph.node if node.op_type == "Softmax")
    of_swin = {name.rpartition("/")[0] for name in softmaxes if not _AROUND_THE_SWIN.search(name)}
    target = Target("tensorrt-rtx", A100)
    options = EngineOptions.take({})
    examples = read_examples(bundle)
    _, engine = build_engine(model, bundle.manifest.signature, target, options, of_swin, examples, enlargement)
    assert engine.fused_attentions is not None
    assert engine.fused_in_blocks is not None
    others = engine.fused_attentions - engine.fused_in_blocks
    return [engine.layers, engine.fused_in_blocks, others, engine.int8_multiplies]


def _fidelity(bundle: Bundle) -> list[object]:
    assert bundle.manifest.parity
    stages = {stage.check: stage for stage in bundle.manifest.parity.stages if stage.path == "graph"}
    return [f"{stages['outputs'].sqnr:.1f}", figures_text(stages["task"].measures) if "task" in stages else ""]
