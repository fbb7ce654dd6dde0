"""Measuring the largest magnitude of every tensor in a graph, to see what FP16 can hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.inliner import inline_local_functions

from swin_deploy.calibration.session import TrialSession
from swin_deploy.exporters.probes import probe_name
from swin_deploy.images.feed import Feed
from swin_deploy.support.arrays import Arrays


@dataclass(frozen=True)
class Peaks:
    """The largest magnitude of each computed tensor. `owners` has the fused node that each inner one lies in."""

    values: dict[str, float]
    owners: dict[str, str]


def measure_peaks(model: onnx.ModelProto, element: int, feeds: Sequence[Feed], examples: Arrays) -> Peaks:
    """Over all the images, for the tensors of one element type."""
    model, owners, constant = _inlined(model) if model.functions else (model, {}, set())
    model = onnx.shape_inference.infer_shapes(model)
    types = {value.name: value.type.tensor_type.elem_type for value in (*model.graph.value_info, *model.graph.output)}
    computed = (name for node in model.graph.node for name in node.output)
    names = [name for name in computed if types.get(name) == element and name not in constant]
    if not names:
        return Peaks({}, owners)
    # ONNX Runtime computes the last output first. In the graph's own order, every tensor would wait for its probe.
    session = TrialSession(model, feeds[0].signature, examples, reversed(names), peaks=True)
    peaks = np.zeros(len(names))
    for feed in feeds:
        for image in feed.singles("Measuring ranges"):
            tensors = session.run(image)
            peaks = np.maximum(peaks, [tensors[probe_name(name)] for name in names])
    return Peaks(dict(zip(names, peaks.tolist(), strict=True)), owners)


def _inlined(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str], set[str]]:
    """The graph as a stock session runs it, the node of each inner tensor, and those that the image does not reach."""
    outer = {name: node.name for node in model.graph.node for name in node.output}
    flat = inline_local_functions(model)
    readable = {}
    owners = {}
    owner = ""
    for node in reversed(flat.graph.node):  # A function's result is its last node's.
        if node.output[0] in outer:
            owner = outer[node.output[0]]
            continue
        for name in node.output:
            readable[name] = f"{owner}/{name}"
            owners[readable[name]] = owner
    derived = {*(value.name for value in flat.graph.input), *outer}
    for node in flat.graph.node:
        for names in (node.input, node.output):
            names[:] = [readable.get(name, name) for name in names]
        if not derived.isdisjoint(node.input):
            derived.update(node.output)
    return flat, owners, owners.keys() - derived
