"""Refusing a range whose sizes an engine would round otherwise than Python. TensorRT computes float64 as float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.errors import InputError
from swin_deploy.making.parts.from_graph.editor import name_of, operand
from swin_deploy.support.arrays import Array

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power},
    **{"Min": np.minimum, "Max": np.maximum, "Neg": np.negative, "Abs": np.abs, "Sqrt": np.sqrt},
    **{"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Reciprocal": np.reciprocal},
}
_RESHAPINGS = {"Reshape", "Squeeze", "Unsqueeze", "Identity"}


def check_sizes_survive_float32(graph: ir.Graph, sizes: SizeRange) -> None:
    """Try each whole number that is worked out in float64 from one side of a map, or from two."""
    for node in graph:
        if node.op_type != "Cast" or operand(node, 0).dtype != ir.DataType.DOUBLE:
            continue
        if node.outputs[0].dtype == ir.DataType.INT64:
            wide, narrow = (_evaluated(operand(node, 0), {}, max(sizes.max), kind) for kind in (np.float64, np.float32))
            if wide is not None and narrow is not None and (np.trunc(wide) != np.trunc(narrow)).any():
                raise InputError(
                    f"{name_of(node)} rounds a size times a fraction, and TensorRT, which has no float64, would get "
                    "another size than PyTorch for some images. Export one --size, or use --backend onnxruntime."
                )


def _evaluated(value: ir.Value, sides: dict[ir.Value, Array], longest: int, kind: type) -> Array | None:
    """For every length of the sides that it is made from, which are added to `sides`. None if it is made otherwise."""
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        return constant.numpy().astype(kind) if constant.size == 1 else None
    node = value.producer()
    if node is None:
        return None
    if node.op_type in _RESHAPINGS or node.op_type == "Cast":
        return _evaluated(operand(node, 0), sides, longest, kind)
    if node.op_type in _OPERATIONS and value.dtype == ir.DataType.DOUBLE:
        operands = [_evaluated(each, sides, longest, kind) for each in node.inputs if each]
        return None if any(each is None for each in operands) else _OPERATIONS[node.op_type](*operands)
    source = operand(node, 0).producer() if node.op_type == "Gather" else None
    if value not in sides and source and source.op_type == "Shape" and len(sides) < 2:
        sides[value] = np.arange(1, longest + 1, dtype=kind).reshape(-1, *[1] * len(sides))
    return sides.get(value)
