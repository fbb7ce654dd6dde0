"""Putting each traced part's node in the place of its placeholder."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters import metadata
from swin_deploy.exporters.builder import FunctionBody
from swin_deploy.exporters.integer import IntegerLinears, unpack_dequantised
from swin_deploy.exporters.panels import unpack_panels
from swin_deploy.exporters.writer import Writer
from swin_deploy.kernels.contract import FLOAT, OPERATORS
from swin_deploy.making.parts.from_graph.base import Inputs, TracedPart, Unpack
from swin_deploy.making.parts.from_graph.editor import placeholders_of
from swin_deploy.support.progress import log


def write_traced_parts(graph: ir.Graph, parts: dict[str, TracedPart], writer: Writer) -> None:
    """Float layers are written in FP32. `fp16_fused.py` then converts those that the plan puts in FP16."""
    g = writer.graph
    style = writer.style
    for name, node, values in placeholders_of(graph):
        part = parts[name]
        g.scope = name
        inputs = {role: g.adopt(value) for role, value in values.items()}
        is_wide = not part.takes_int8 or not style.float_layers.isdisjoint(part.layer_names)
        in_int8 = isinstance(style.linears, IntegerLinears) and not is_wide
        prefix = FLOAT if part.multiplies and not in_int8 else ""
        unpack = unpack_dequantised if in_int8 else unpack_panels
        result = g.value(_as_fused_node(part, inputs, prefix, unpack, writer) or part.write(g, inputs, unpack))
        (placeholder,) = node.outputs
        result.name = placeholder.name
        result.type = placeholder.type
        result.shape = placeholder.shape
        ir.convenience.replace_all_uses_with(placeholder, result)
        graph.insert_before(node, g.take_nodes_from(0))
        graph.remove(node, safe=True)


def _as_fused_node(part: TracedPart, inputs: Inputs, prefix: str, unpack: Unpack, writer: Writer) -> str | None:
    """None means that the operator's every variant has another body already."""
    g = writer.graph
    kernel = part.kernel(inputs)
    operator = OPERATORS[prefix + kernel.operator]
    body = FunctionBody(part.name, g.opset)
    own = {role: role if role == "x" else body.computed(role, value) for role, value in inputs.items()}
    body.rename(part.write(body, own, unpack), "y")
    for unread in operator.tensors.keys() - {"x", *body.parameters, *body.arguments}:
        body.parameter(unread, np.zeros(1, np.float32))
    for variant in operator.variants:
        if result := writer.functions.call(g, inputs["x"], replace(kernel, variant=variant), prefix, body):
            metadata.set_layers(g.nodes[-1], part.layer_names)
            return result
    log.warning("%s runs in standard operators, as the model has too many forms of %s.", part.name, kernel.operator)
    return None
