"""Measuring the largest magnitude of every tensor in a graph, to see what FP16 can hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx.inliner import inline_local_functions

from swin_deploy.exporters.probes import probe_name, probed
from swin_deploy.exporters.simplify import with_shapes
from swin_deploy.images.feed import Feed
from swin_deploy.runners.onnxruntime import explain_failure, open_session
from swin_deploy.values.signature import repeat_rows
from swin_deploy.values.spec import INPUT_NAME, Arrays


@dataclass(frozen=True)
class Peaks:
    """The largest magnitude of each computed tensor. `owners` has the fused node that each inner one lies in."""

    values: dict[str, float]
    owners: dict[str, str]


def measure_peaks(model: ir.Model, element: ir.DataType, feeds: Sequence[Feed], examples: Arrays) -> Peaks:
    """Over all the images, for the tensors of one element type."""
    model, owners, constant = _inlined(model) if model.functions else (with_shapes(model), {}, set())
    values = (value for node in model.graph for value in node.outputs if value.dtype == element)
    names = [value.name for value in values if value.name and value.name not in constant]
    signature = feeds[0].signature
    graph = probed(model, names, any_batch=not signature.holds_batch, peaks=True)
    session = open_session(graph, ranged=True, optimise=False)
    peaks = np.zeros(len(names))
    for feed in feeds if names else ():
        for image in feed.singles("Measuring ranges"):
            pixel_values = repeat_rows(image.graph_input, signature.least_rows)
            inputs = {INPUT_NAME: pixel_values, **signature.repeated(examples, len(pixel_values))}
            try:
                peaks = np.maximum(peaks, session.run(list(map(probe_name, names)), inputs))
            except Exception as error:
                raise explain_failure(error, pixel_values.shape) from error
    return Peaks(dict(zip(names, peaks.tolist(), strict=True)), owners)


def _inlined(model: ir.Model) -> tuple[ir.Model, dict[str, str], set[str]]:
    """The graph as a stock session runs it, the node of each inner tensor, and those that the image does not reach."""
    outer = {value.name: str(node.name) for node in model.graph for value in node.outputs}
    flat = ir.from_proto(inline_local_functions(ir.to_proto(model)))
    owners = {}
    owner = ""
    for node in reversed(flat.graph):  # A function's result is its last node's.
        if node.outputs[0].name in outer:
            owner = outer[node.outputs[0].name]
            continue
        for value in node.outputs:
            value.name = f"{owner}/{value.name}"
            owners[value.name] = owner
    derived: set[str | None] = {*(value.name for value in flat.graph.inputs), *outer}
    for node in flat.graph:
        if any(value.name in derived for value in node.inputs if value):
            derived.update(value.name for value in node.outputs)
    return with_shapes(flat), owners, owners.keys() - derived
