"""Prepare a trace's attentions to run wholly in FP16, which is the only way that TensorRT fuses one.

Masks stand in the way, as models fill them with minus infinity or with float32's lowest number. Each is replaced by
one that FP16 holds and that gives the same softmax. An attention whose scores are too large for that is left alone.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters import metadata
from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.fp16_fused import HEADROOM, survives
from swin_deploy.support.arrays import Array

_MASKED = -1e4
# Scores may pass the measured ones by the usual headroom, and a masked key must still weigh nothing.
_LARGEST_SCORE = -_MASKED / 2.5 / HEADROOM
# In float32, a score that is added to less than this is lost.
_SWALLOWING = -1e8


@dataclass(frozen=True)
class _Attention:
    """From the product of queries and keys to the softmax.

    steps: the nodes that scale or reshape the scores, or add a small constant to them.
    maskings: those that then add any other mask, or fill some of the scores with a low number.
    """

    product: ir.Node
    steps: tuple[ir.Node, ...] = ()
    maskings: tuple[ir.Node, ...] = ()

    @property
    def unmasked(self) -> ir.Value:
        return (self.product, *self.steps)[-1].outputs[0]


def prepare_attentions(model: ir.Model, peaks: dict[str, float]) -> dict[str, float]:
    """Edit the FP32 graph in place. Takes and returns the largest magnitude of each float tensor."""
    graph = model.graph
    peaks = dict(peaks)
    g = Graph("attention", graph.opset_imports[""], taken=set(ir.convenience.create_value_mapping(graph)))
    for softmax in [node for node in graph if node.op_type == "Softmax" and metadata.origin_of(node) == "traced"]:
        attention = _attention_before(softmax.inputs[0])
        if not (attention and _suits_fp16(attention, softmax, peaks)):
            continue
        for node in attention.steps:
            metadata.allow_fp16(node)
        if attention.maskings:
            _replace_masks(g, graph, attention, softmax, peaks)
    for initializer in g.initializers():
        graph.register_initializer(initializer)
    return peaks


def _attention_before(scores: ir.Value | None) -> _Attention | None:
    node = scores.producer() if scores else None
    if not (scores and node) or len(scores.uses()) != 1 or scores.is_graph_output():
        return None
    if node.op_type == "MatMul":
        return _Attention(node)
    slots = {"Add": (0, 1), "Mul": (0, 1), "Div": (0,), "Reshape": (0,), "Where": (2, 1)}.get(node.op_type, ())
    for slot in slots:
        if not (before := _attention_before(node.inputs[slot])):
            continue
        constant = _constant(node.inputs[3 - slot if node.op_type == "Where" else 1 - slot])
        is_small = constant is not None and np.abs(constant).max(initial=0) <= _LARGEST_SCORE
        fills = node.op_type == "Where" and constant is not None and (constant <= _MASKED).all()
        if node.op_type != "Where" and (is_small or node.op_type == "Reshape") and not before.maskings:
            return _Attention(before.product, (*before.steps, node))
        if node.op_type == "Add" or fills:
            return _Attention(before.product, before.steps, (*before.maskings, node))
    return None


def _constant(value: ir.Value | None) -> Array | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def _suits_fp16(attention: _Attention, softmax: ir.Node, peaks: dict[str, float]) -> bool:
    (weights,) = softmax.outputs
    readers = weights.consumers()
    if len(readers) != 1 or readers[0].op_type != "MatMul" or readers[0].inputs[0] is not weights:
        return False
    last_axes = (-1, len(weights.shape) - 1) if weights.shape else (-1,)
    if softmax.attributes.get_int("axis", -1) not in last_axes or weights.name not in peaks:
        return False
    nodes = (attention.product, *attention.steps, *readers)
    names = {value.name for node in nodes for value in (*node.inputs, *node.outputs) if value}
    is_in_range = all(survives(peak) for name, peak in peaks.items() if name in names)
    if not (is_in_range and attention.maskings):
        return is_in_range
    # Only a score that comes straight from the product is made zero by a query of zeros.
    only_scales = all(node.op_type in ("Mul", "Div") for node in attention.steps)
    return only_scales and peaks[str(attention.unmasked.name)] <= _LARGEST_SCORE


def _replace_masks(g: Graph, graph: ir.Graph, attention: _Attention, softmax: ir.Node, peaks: dict[str, float]) -> None:
    """A softmax ignores what a whole row shares, so each row of the mask is raised until its highest value is zero.

    Where that value swallows the scores, the model attends to all of the row's keys alike, and so does a query of
    zeros. A row that is all minus infinity gives NaN, as it does in the model.
    """
    mask = _whole_mask(g, attention)
    highest = g.reduce("ReduceMax", mask, -1, keepdims=1)
    raised = g.op("Sub", mask, highest)
    is_masked = g.op("Less", raised, _MASKED)
    has_scores = g.op("Greater", highest, _SWALLOWING)
    mask = g.op("Where", is_masked, _MASKED, raised)
    factor = g.op("Cast", has_scores, to=ir.DataType.FLOAT)
    for node in g.nodes:
        metadata.keep_in_fp32(node)

    assert attention.product.inputs[0]
    queries = g.op("Mul", g.adopt(attention.product.inputs[0]), factor)
    scores = g.op("Add", g.adopt(attention.unmasked), mask)
    attention.product.replace_input_with(0, g.value(queries))
    softmax.replace_input_with(0, g.value(scores))
    for node in g.nodes[-2:]:
        metadata.allow_fp16(node)
    for node in g.take_nodes_from(0):
        metadata.set_origin(node, "traced")
        graph.insert_before(softmax, node)
        if node.op_type not in ("Less", "Greater"):
            peaks[str(node.outputs[0].name)] = -_MASKED  # That bounds those that become FP16.
    for node in reversed(attention.maskings):
        del peaks[str(node.outputs[0].name)]
        graph.remove(node, safe=True)
    graph.sort()


def _whole_mask(g: Graph, attention: _Attention) -> str:
    """What the maskings make of scores of zero. A filled score is lost, whatever the number that fills it."""
    mask = g.constant(np.zeros(1, np.float32))
    scores = attention.unmasked
    for node in attention.maskings:
        operands = [mask if value is scores else g.adopt(value) for value in node.inputs if value]
        if node.op_type == "Where":
            slot = 1 if node.inputs[2] is scores else 2
            operands[slot] = g.op("Min", operands[slot], _SWALLOWING)
        mask = g.op(node.op_type, *operands)
        (scores,) = node.outputs
    return mask
