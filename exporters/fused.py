"""The fused graphs: one node for each half block, defined as a local function of standard operators.

A stock session inlines the function. A session with the kernel library runs the kernel of the same name.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.integer import IntegerLayers
from swin_deploy.exporters.layers import FloatLayers
from swin_deploy.exporters.panels import PanelLayers
from swin_deploy.exporters.per_image import per_image
from swin_deploy.exporters.ranged import Ranged
from swin_deploy.kernels.contract import DOMAIN, FLOAT, OPERATORS, PANEL
from swin_deploy.static.geometry import round_up
from swin_deploy.static.model import Block, StaticSwin
from swin_deploy.values.spec import Array, Size


class _Fusing(FloatLayers):
    """A part that the kernels do not cover (no norm, or not GELU) stays in standard operators."""

    prefix = ""

    def __init__(self, model: StaticSwin) -> None:
        super().__init__(model, "gather")
        if model.sizes:
            self.windows = Ranged(for_kernels=True)

    def embed(self, g: Graph, x: str) -> str:
        write = super().embed
        if "stem.norm.weight" not in self.weights:
            return write(g, x)
        return self._call(g, x, "Embed", "", write, self.spec.outer_eps, size=self.spec.patch)

    def attention(self, g: Graph, x: str, block: Block) -> str:
        write = super().attention

        def with_every_input(body: Graph, y: str) -> str:
            y = write(body, y, block)
            self.windows.masks(body, block)
            if self.spec.version == 1:
                body.parameter(f"{block.name}.logit_scale", np.ones(block.stage.heads, np.float32))
            return y

        variant = "Shifted" * block.windows.shifted + "Padded" * self.windows.pads(block.windows)
        return self._call(g, x, "Attention", variant, with_every_input, self.spec.eps)

    def mlp(self, g: Graph, x: str, block: Block) -> str:
        write = super().mlp
        if self.spec.activation != "gelu":
            return self._separately(g, x, lambda y: write(g, y, block))
        return self._call(g, x, "Mlp", "", lambda b, y: write(b, y, block), self.spec.eps, size=block.stage.hidden)

    def merge(self, g: Graph, x: str, name: str, grid: Size, width: int) -> str:
        write = super().merge
        if f"{name}.norm.weight" not in self.weights:
            return self._separately(g, x, lambda y: write(g, y, name, grid, width))
        variant = "Padded" * self.windows.pads_merge(grid)
        return self._call(g, x, "Merge", variant, lambda b, y: write(b, y, name, grid, width), self.spec.outer_eps)

    def stem_filter(self, g: Graph) -> str:
        """Stored as [channels * patch * patch, padded width]."""
        weight = self.weights["stem.proj.weight"]
        width = len(weight)
        stored = np.pad(weight.reshape(width, -1).T, ((0, 0), (0, round_up(width, PANEL) - width)))
        matrix = g.op("Slice", g.parameter("stem.proj.weight", stored), [0], [width], [1])
        return g.op("Reshape", g.op("Transpose", matrix, perm=[1, 0]), list(weight.shape))

    def offsets(self, g: Graph, block: Block) -> str:
        """The bias is stored as [heads, keys, queries], because the kernels put queries in the vector lanes."""
        name = f"{block.name}.position_bias"
        bias = g.op("Transpose", g.parameter(name, self.weights[name].swapaxes(1, 2)), perm=[0, 2, 1])
        return self.masked(g, bias, block) if block.windows.shifted else bias

    def _separately(self, g: Graph, x: str, write: Callable[[str], str]) -> str:
        """Write nodes so that no image affects another."""
        return write(x)

    def _call(
        self,
        g: Graph,
        x: str,
        kind: str,
        variant: str,
        write: Callable[[Graph, str], str],
        eps: float,
        size: int = 0,
    ) -> str:
        """Add a fused node. `size` is the patch side of an Embed, or the hidden width of an Mlp."""
        body = FunctionBody(g.scope, g.opset)
        body.rename(self._separately(body, "x", lambda y: write(body, y)), "y")
        kind = kind if kind == "Embed" else self.prefix + kind
        name, (_, *inputs) = variant + kind, OPERATORS[kind].tensors
        attributes = {"version": self.spec.version, "epsilon": float(eps), "size": size, **body.attributes}
        graph = ir.Graph(
            list(map(body.value, ["x", *inputs])), [body.value("y")], nodes=body.nodes, opset_imports={"": g.opset}
        )
        declared = [ir.Attr(key, ir.AttributeType.UNDEFINED, None) for key in attributes]
        function = ir.Function(DOMAIN, name, graph=graph, attributes=declared)
        if ir.to_proto(self.functions.setdefault(name, function)) != ir.to_proto(function):
            raise AssertionError(f"{g.scope} needs another body for {name} than the blocks before it")
        operands = (body.arguments.get(key) or g.parameter(f"{g.scope}.{key}", body.parameters[key]) for key in inputs)
        return g.op(name, x, *operands, domain=DOMAIN, **attributes)


class FusedFloatLayers(_Fusing, PanelLayers):
    """FP32. `halves.py` turns these nodes into those with FP16 weights."""

    prefix = FLOAT


class FusedLayers(_Fusing, IntegerLayers):
    """INT8, but for the steps in `wide`, which become FP32 nodes. A step is a block and a half, or a merge."""

    def __init__(self, model: StaticSwin, single_image: bool, wide: Collection[tuple[str, str]] = ()) -> None:
        super().__init__(model)
        self._single_image, self._wide = single_image, wide

    def attention(self, g: Graph, x: str, block: Block) -> str:
        return _Fusing.attention(self._for(block.name, "attention"), g, x, block)

    def mlp(self, g: Graph, x: str, block: Block) -> str:
        return _Fusing.mlp(self._for(block.name, "mlp"), g, x, block)

    def merge(self, g: Graph, x: str, name: str, grid: Size, width: int) -> str:
        return _Fusing.merge(self._for(name, "merge"), g, x, name, grid, width)

    def offer(self, g: Graph, name: str, array: Array) -> None:
        if isinstance(g, FunctionBody):
            g.parameter(name, array)

    def _for(self, name: str, step: str) -> _Fusing:
        if (name, step) not in self._wide:
            return self
        layers = FusedFloatLayers(self.model)
        layers.windows, layers.functions = self.windows, self.functions
        return layers

    def _separately(self, g: Graph, x: str, write: Callable[[str], str]) -> str:
        return write(x) if self._single_image else per_image(g, x, write)
