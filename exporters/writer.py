"""What a part is given to write itself with. It hides the build variant, so that a part is written only once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from swin_deploy.bundle.recipes import Lowering
from swin_deploy.exporters import metadata
from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.fused import Functions, Kernel
from swin_deploy.exporters.geometry import Geometry
from swin_deploy.exporters.integer import IntegerLinears, unless_not_finite
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.exporters.panels import PanelLinears
from swin_deploy.exporters.per_image import per_image
from swin_deploy.kernels.contract import FLOAT
from swin_deploy.making.swin.weights import Linear

# Writes one step's nodes into a graph, given how to write linear layers and the input. Returns the result.
WriteStep = Callable[[Graph, FloatLinears, str], str]


@dataclass(frozen=True)
class Style:
    """How the parts of one graph are written.

    linears: writes the linear layers, but for those in `float_layers`, which the precision plan keeps out of INT8.
    fused: whether a step that has a kernel becomes one fused node.
    """

    linears: FloatLinears = field(default_factory=FloatLinears)
    float_layers: frozenset[str] = frozenset()
    fused: bool = False
    lowering: Lowering = "gather"


class Writer:
    """The graph that parts are written into, its geometry, and its style."""

    def __init__(self, graph: Graph, geometry: Geometry[Any], style: Style, single_image: bool) -> None:
        self.graph = graph
        self.geometry = geometry
        self.style = style
        self.functions = Functions()
        self._single_image = single_image

    def step(self, x: str, layers: Sequence[Linear], kernel: Kernel | None, write: WriteStep) -> str:
        """Write one step that has these linear layers: as a fused node if it can be, or else in standard operators."""
        linears = self.style.linears
        if layers and all(layer.name in self.style.float_layers for layer in layers):
            linears = FloatLinears()
        if kernel and self.style.fused and (result := self._fused(x, layers, kernel, linears, write)):
            return result
        if not layers:
            return write(self.graph, linears, x)
        return self._keeping_images_apart(self.graph, linears, x, write)

    def _fused(
        self, x: str, layers: Sequence[Linear], kernel: Kernel, linears: FloatLinears, write: WriteStep
    ) -> str | None:
        """Float layers are written in FP32. `fp16_fused.py` then converts those that the plan puts in FP16."""
        prefix = ""
        if layers and not isinstance(linears, IntegerLinears):
            prefix = FLOAT
            linears = PanelLinears()
        body = FunctionBody(self.graph.scope, self.graph.opset)
        body.rename(self._keeping_images_apart(body, linears, "x", write), "y")
        result = self.functions.call(self.graph, x, kernel, prefix, body)
        if result:
            metadata.set_layers(self.graph.nodes[-1], [layer.name for layer in layers])
        return result

    def _keeping_images_apart(self, g: Graph, linears: FloatLinears, x: str, write: WriteStep) -> str:
        if not linears.mixes_images:
            return write(g, linears, x)

        def write_image(image: str) -> str:
            return unless_not_finite(g, image, write(g, linears, image))

        return write_image(x) if self._single_image else per_image(g, x, write_image)
