"""The check of each traced layer that has Q/DQ, against the FP32 graph's node with the rounding that was calibrated.

That node is given the graph's own input to the layer, so no error of an earlier layer counts against it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.signature import Batch
from swin_deploy.bundle.store import Bundle
from swin_deploy.calibration.traced_layers import TracedLayer, find_traced_layers
from swin_deploy.exporters.probes import probe_name
from swin_deploy.images.feed import Feed
from swin_deploy.making.parity.compare import run_batch
from swin_deploy.making.parity.parts.window_scores import Score, judge_scores
from swin_deploy.making.parity.routes import title, with_probes
from swin_deploy.serving.runners.onnxruntime import CheckRunner, open_session
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.sqnr import decibels

# What FP16 operands and an FP16 result may add, as a share of the result's energy.
_FP16_NOISE = 1e-5


def check_traced_layers(bundle: Bundle, fp32: bytes, scales: Mapping[str, float], examples: Arrays) -> StageResult:
    """`scales` has the calibrated scale of each such layer's input."""
    manifest = bundle.manifest
    original = ir.from_proto(onnx.load_from_string(fp32))
    layers = [layer for layer in find_traced_layers(original.graph).values() if layer.name in scales]
    assert len(layers) == len(scales), "the FP32 graph and the INT8 one come from one trace"
    graph = with_probes(bundle, None, list({name for layer in layers for name in (layer.input, layer.result)}))
    rows = manifest.signature.least_rows
    signature = replace(manifest.signature, batch=Batch(rows, rows, rows))
    image = next(Feed.of(None, signature.at(signature.size), manifest.preprocessing).singles("Layers"))
    with CheckRunner(bundle.taking(signature), model=graph, kernels=False) as runner:
        tensors = run_batch(runner, replace(image, inputs=examples))
    scores = []
    for layer in layers:
        x, actual = (tensors[probe_name(name)] for name in (layer.input, layer.result))
        scores.append(_score(layer, _alone(layer, original), scales[layer.name], x, actual))
    name = f"{title(manifest.recipe, 'graph')}, each INT8 layer around the Swin"
    return replace(judge_scores(scores), name=name, check="blocks", path="graph")


def _alone(layer: TracedLayer, model: ir.Model) -> Callable[[Array, Array], Array]:
    """The layer's node with its bias, as a function of its input and its weights."""
    operands = [ir.val(name, ir.DataType.FLOAT) for name in ("x", "weight")]
    biases = [value for value in layer.node.inputs[2:] if value]
    constants = [ir.val("bias", const_value=ir.tensor(bias.const_value.numpy())) for bias in biases if bias.const_value]
    result = ir.val("result", ir.DataType.FLOAT)
    node = ir.Node("", layer.node.op_type, [*operands, *constants], layer.node.attributes.values(), outputs=[result])
    graph = ir.Graph(operands, [result], nodes=[node], initializers=constants, opset_imports=dict(model.opset_imports))
    session = open_session(ir.to_proto(ir.Model(graph, ir_version=model.ir_version)).SerializeToString())
    return lambda x, weight: session.run(None, {"x": x, "weight": weight})[0]


def _score(
    layer: TracedLayer, compute: Callable[[Array, Array], Array], scale: float, x: Array, actual: Array
) -> Score:
    """The worst output channel. It may differ from the simulation by as much as rounding does from no rounding."""
    x = x.clip(-128 * scale, 127 * scale)  # What is clipped could be large enough to hide a fault.
    integers, steps = layer.integer_weights()
    exact = compute(x, layer.weight)
    rounded = compute(np.rint(x / scale) * scale, integers * steps)

    def by_channel(y: Array) -> Array:
        channels_last = np.moveaxis(y, 1, -1) if layer.kind == "convolution" else y
        return np.square(channels_last).reshape(-1, layer.outputs).sum(axis=0, dtype=np.float64)

    signal, error, rounding = map(by_channel, (exact, actual - rounded, rounded - exact))
    # A channel of few values may round well by chance, so each gets at least the mean.
    allowed = np.maximum(rounding, rounding.mean()) + _FP16_NOISE * signal + np.finfo(np.float32).tiny
    worst = int(np.argmax(error / allowed))
    level = max(signal[worst], allowed[worst])
    return Score(layer.name, "", f"channel {worst}", decibels(level, error[worst]), decibels(level, allowed[worst]))
