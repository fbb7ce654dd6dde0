"""Stock ONNX Runtime and OpenVINO, each given the stock export with its batch fixed."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import nncf
import onnxruntime
import openvino
from nncf.common.quantization.quantizer_propagation.solver import PostprocessingNodeLocator
from onnxruntime import quantization

from benchmarks.cache import once
from benchmarks.common import Run
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.support.arrays import Array
from swin_deploy.support.hardware import describe_cpu

onnxruntime.disable_telemetry_events()


def ort(path: Path, batch: int, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_free_dimension_override_by_name("batch", batch)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {INPUT_NAME: x})[0]


def has_vnni() -> bool:
    """Without VNNI the peers' default 8-bit weights overflow, so each is then given its own 7-bit setting."""
    return any("vnni" in feature for feature in describe_cpu()["features"])


def ort_dynamic(stock: Path, reduce_range: bool) -> Path:
    """`reduce_range` gives 7-bit weights, which ONNX Runtime advises on CPUs without VNNI."""
    return once(
        stock.with_name(f"ort-dynamic-{7 if reduce_range else 8}.onnx"),
        lambda path: quantization.quantize_dynamic(
            stock, path, ["MatMul"], per_channel=True, reduce_range=reduce_range
        ),
        stock,
    )


def ort_static(stock: Path, images: Sequence[Array], reduce_range: bool) -> Path:
    class Reader(quantization.CalibrationDataReader):
        """The calibration images, in the form that ONNX Runtime's quantiser reads."""

        def __init__(self) -> None:
            self._inputs = ({INPUT_NAME: x} for x in images)

        def get_next(self) -> dict[str, Array] | None:
            return next(self._inputs, None)

    return once(
        stock.with_name(f"ort-static-{7 if reduce_range else 8}.onnx"),
        lambda path: quantization.quantize_static(stock, path, Reader(), per_channel=True, reduce_range=reduce_range),
        stock,
        *images,
    )


def deformable_convolution(g: Any, x: Any, weight: Any, offsets: Any, shares: Any, bias: Any, *settings: Any) -> Any:
    """torchvision's `deform_conv2d` as ONNX's DeformConv, which OpenVINO reads as an operator of its own."""
    numbers = [int(setting.node().t("value")) for setting in settings]
    geometry = {"strides_i": numbers[:2], "pads_i": numbers[2:4] * 2, "dilations_i": numbers[4:6]}
    node = g.op("DeformConv", x, weight, offsets, bias, shares, **geometry)
    return node.setType(x.type().with_sizes([None] * 4))


def openvino_has_bf16() -> bool:
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def openvino_run(path: Path, shape: Sequence[int], threads: int, precision: str | None = None) -> Run:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(shape))
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    # Pinning would also bind the main thread, which the other contenders share.
    settings["ENABLE_CPU_PINNING"] = False
    if precision:
        settings["INFERENCE_PRECISION_HINT"] = precision
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0]


def openvino_int8(stock: Path, images: Sequence[Array], vnni: bool) -> Path:
    """NNCF's best setting for Swin: the transformer preset with SmoothQuant alpha 0.5."""

    def make(path: Path) -> None:
        advanced = nncf.AdvancedQuantizationParameters(
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.5),
            overflow_fix=None if vnni else nncf.OverflowFix.ENABLE,
        )
        # NNCF takes what leads to a top-k for post-processing. In Grounding DINO its search for that is too slow.
        with mock.patch.object(PostprocessingNodeLocator, "get_post_processing_node_keys", return_value=set()):
            model = nncf.quantize(
                openvino.Core().read_model(stock),
                nncf.Dataset(images),
                model_type=nncf.ModelType.TRANSFORMER,
                subset_size=len(images),
                advanced_parameters=advanced,
            )
        openvino.save_model(model, path, compress_to_fp16=False)

    return once(stock.with_name(f"openvino-int8-{8 if vnni else 7}.xml"), make, stock, *images)
