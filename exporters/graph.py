"""The frame of a graph: its declared inputs and outputs, the normalisation of its image, and its size limit."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import INPUT_NAME, Signature
from swin_deploy.errors import InputError
from swin_deploy.exporters.builder import KEEP_FP32, Graph

# Protobuf cannot hold more than 2 GiB.
MAX_WEIGHT_BYTES = 2_000_000_000
# The oldest IR version that knows each opset, so that old runtimes load the file.
IR_VERSIONS = {17: 8, 18: 8, 19: 9, 20: 9}


def normalised_image(g: Graph, signature: Signature, settings: Preprocessing) -> str:
    """The graph's input as normalised NCHW. Any padding comes after this, as it does in the source."""
    if signature.input_type != "uint8":
        return INPUT_NAME
    # TensorRT accepts uint8 only as the input of a Cast.
    sides = range(1, len(signature.size) + 1)
    before = signature.channel_axis
    order = [0, *sides[:before], sides.stop, *sides[before:]]
    x = g.op("Transpose", g.op("Cast", INPUT_NAME, to=ir.DataType.FLOAT), perm=order, tag=KEEP_FP32)
    by_channel = (-1,) + (1,) * (len(sides) - before)
    mean = 255 * np.array(settings.mean, np.float32).reshape(by_channel)
    std = 255 * np.array(settings.std, np.float32).reshape(by_channel)
    x = g.op("Div", g.op("Sub", x, mean, tag=KEEP_FP32), std, tag=KEEP_FP32)
    return g.op("Gather", x, [2, 1, 0], axis=1 + before, tag=KEEP_FP32) if settings.bgr else x


def batch_axis(signature: Signature) -> int | str:
    return signature.batch.min if signature.batch.fixed else "batch"


def declare(value: ir.Value, signature: Signature, name: str) -> None:
    """Give an input or an output its type and shape."""
    port = signature.port(name)
    free_axes = iter(signature.free_axis_names(name))
    shape = [next(free_axes) if length is None else length for length in port.shape]
    if port.batched:
        shape.insert(0, batch_axis(signature))
    value.dtype = ir.DataType.from_numpy(np.dtype(port.dtype))
    value.shape = ir.Shape(shape)


def check_fits_one_file(size: float) -> None:
    if size > MAX_WEIGHT_BYTES:
        raise InputError(
            f"The FP32 graph would hold {size / 1e9:.1f} GB, and one ONNX file is limited to 2 GB. "
            "Use a smaller model or window."
        )
