"""Linear layers, norms and activations in standard float32 operators."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters import metadata
from swin_deploy.exporters.builder import KEEP_FP32, Graph
from swin_deploy.making.swin.spec import Activation
from swin_deploy.making.swin.weights import Linear, Norm, Qkv
from swin_deploy.support.arrays import Array


class FloatLinears:
    """Writes linear layers as MatMul and Add. Each other way to write them is a subclass."""

    # Whether one scale is shared by a layer's whole input, so that a batch must go through an image at a time.
    mixes_images = False
    # Further inputs that the graph needs for these layers.
    graph_inputs: Sequence[ir.Value] = ()

    def linear(self, g: Graph, x: str, layer: Linear) -> str:
        return dense(g, x, layer, layer.name, layer.weight, layer.bias)

    def matrix(self, g: Graph, layer: Linear) -> list[str]:
        """The layer's float matrix [inputs, outputs] and its bias, for a part that multiplies in its own way."""
        bias = np.zeros(len(layer.weight), np.float32) if layer.bias is None else layer.bias
        return [g.parameter(f"{layer.name}.weight", layer.weight.T), g.parameter(f"{layer.name}.bias", bias)]

    def filters(self, g: Graph, layer: Linear, sides: Sequence[int], order: list[int]) -> list[str]:
        """As `matrix`, for a convolution. The weights are read as [outputs, *sides], with their axes put in `order`."""
        bias = np.zeros(len(layer.weight), np.float32) if layer.bias is None else layer.bias
        filters = layer.weight.reshape(-1, *sides).transpose(order)
        return [g.parameter(f"{layer.name}.weight", filters), g.parameter(f"{layer.name}.bias", bias)]

    def operands(self, g: Graph, x: str, name: str, weight: Array, axis: int) -> list[str]:
        """The input and the weights of a layer that is one traced node. `axis` counts the weights' outputs."""
        return [x, g.parameter(f"{name}.weight", weight)]

    def qkv(self, g: Graph, x: str, qkv: Qkv) -> list[str]:
        """The queries, keys and values. Three products save a split, and TensorRT joins them again by itself."""
        layer = qkv.layer
        weights = np.split(layer.weight, 3)
        biases = [None] * 3 if layer.bias is None else np.split(layer.bias, 3)
        thirds = zip("qkv", weights, biases, strict=True)
        return [dense(g, x, layer, f"{layer.name}_{letter}", weight, bias) for letter, weight, bias in thirds]

    def norm_before(self, g: Graph, x: str, norm: Norm | None, layer: Linear) -> str:
        """A norm whose result only this layer reads, so that a subclass may move a factor between the two."""
        return layer_norm(g, x, norm)


def dense(g: Graph, x: str, layer: Linear, name: str, weight: Array, bias: Array | None) -> str:
    """A product with these tensors, stored under `name`, that computes all or some of a layer."""
    x = product(g, x, g.parameter(f"{name}.weight", weight.T), layer)
    return x if bias is None else g.op("Add", x, g.parameter(f"{name}.bias", bias))


def product(g: Graph, x: str, matrix: str, layer: Linear) -> str:
    """A MatMul node that is marked as this layer's."""
    y = g.op("MatMul", x, matrix, tag=layer.name.rpartition(".")[2])
    metadata.set_layers(g.nodes[-1], [layer.name])
    return y


def layer_norm(g: Graph, x: str, norm: Norm | None) -> str:
    """A LayerNorm, or nothing if there is none."""
    if norm is None:
        return x
    weight = g.parameter(f"{norm.name}.weight", norm.weight)
    bias = g.parameter(f"{norm.name}.bias", norm.bias)
    return g.op("LayerNormalization", x, weight, bias, axis=-1, epsilon=g.epsilon(norm.eps))


def activate(g: Graph, x: str, activation: Activation) -> str:
    if activation == "relu":
        return g.op("Relu", x)
    if activation == "silu":
        return g.op("Mul", x, g.op("Sigmoid", x))
    if activation == "gelu":
        gate = g.op("Erf", g.op("Div", x, math.sqrt(2)))
    else:
        cubic = g.op("Mul", x, g.op("Add", g.op("Mul", g.op("Mul", x, x), 0.044715), 1.0))
        gate = g.op("Tanh", g.op("Mul", cubic, math.sqrt(2 / math.pi)))
    return g.op("Mul", g.op("Mul", x, g.op("Add", gate, 1.0)), 0.5)


def unit_length(g: Graph, x: str) -> str:
    """Normalise the last axis. This stays in FP32: a padded token's key is zero, and 1e-12 is zero in FP16."""
    length = g.op("ReduceSum", g.op("Mul", x, x, tag=KEEP_FP32), [-1], tag=KEEP_FP32)
    length = g.op("Max", g.op("Sqrt", length, tag=KEEP_FP32), 1e-12, tag=KEEP_FP32)
    return g.op("Div", x, length, tag=KEEP_FP32)
