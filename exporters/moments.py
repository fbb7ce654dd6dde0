"""Normalising over very many values.

ONNX Runtime's InstanceNormalization adds them one after another in float32, and keeps only about 80 dB of a volume.
A mean of means keeps 115, and so does a sum in float64, which needs no known size.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from swin_deploy.exporters.builder import KEEP_FP32, Graph

LONGEST_SUM = 2**16


def standardised(g: Graph, x: str, mean: Callable[[str], str], eps: float) -> str:
    """`x` with a mean of 0 and a variance of 1, where `mean` says which values belong together."""
    gaps = g.op("Sub", x, mean(x), tag=KEEP_FP32)
    return g.op("Div", gaps, deviation_of(g, gaps, mean, eps), tag=KEEP_FP32)


def deviation_of(g: Graph, gaps: str, mean: Callable[[str], str], eps: float) -> str:
    """The standard deviation, from each value's difference from the mean."""
    variance = mean(g.op("Mul", gaps, gaps, tag=KEEP_FP32))
    return g.op("Sqrt", g.op("Add", variance, float(eps), tag=KEEP_FP32), tag=KEEP_FP32)


def mean_by_axes(g: Graph, x: str, *axes: int) -> str:
    for axis in axes:
        x = g.reduce("ReduceMean", x, axis, tag=KEEP_FP32)
    return x


def split_long_norms(graph: ir.Graph) -> None:
    """Rewrite each InstanceNormalization whose map is large, or of a size that varies."""
    nodes = [node for node in graph if node.op_type == "InstanceNormalization" and _may_be_long(node)]
    if not nodes:
        return
    g = Graph("long_norms", graph.opset_imports[""], set(ir.convenience.create_value_mapping(graph)))
    for node in nodes:
        result = g.value(_write_with_long_sums(g, node))
        (output,) = node.outputs
        result.name = output.name
        result.type = output.type
        result.shape = output.shape
        ir.convenience.replace_all_uses_with(output, result, replace_graph_outputs=True)
        graph.insert_before(node, g.take_nodes_from(0))
        graph.remove(node, safe=True)
    for initializer in g.initializers():
        graph.register_initializer(initializer)


def _may_be_long(node: ir.Node) -> bool:
    shape = node.inputs[0].shape if node.inputs[0] else None
    if shape is None:
        return True
    return math.prod(side if isinstance(side, int) else math.inf for side in shape[2:]) > LONGEST_SUM


def _write_with_long_sums(g: Graph, node: ir.Node) -> str:
    x, weight, bias = (g.adopt(value) for value in node.inputs if value)

    def mean(values: str) -> str:
        wide = g.op("Cast", values, to=ir.DataType.DOUBLE)
        return g.op("Cast", mean_by_axes(g, wide, 2), to=ir.DataType.FLOAT)

    rows = g.op("Reshape", x, [0, 0, -1], tag=KEEP_FP32)
    y = standardised(g, rows, mean, node.attributes.get_float("epsilon", 1e-5))
    y = g.op("Mul", y, g.op("Unsqueeze", weight, [1], tag=KEEP_FP32), tag=KEEP_FP32)
    y = g.op("Add", y, g.op("Unsqueeze", bias, [1], tag=KEEP_FP32), tag=KEEP_FP32)
    with g.geometry():
        shape = g.op("Shape", x)
    return g.op("Reshape", y, shape, tag=KEEP_FP32)
