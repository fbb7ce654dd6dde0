"""Writing a part into a graph: as a fused node if it can be one, or else in standard operators."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from swin_deploy.bundle.recipes import Lowering
from swin_deploy.exporters import metadata
from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.exporters.fused import Functions, Kernel
from swin_deploy.exporters.geometry import Geometry
from swin_deploy.exporters.integer import DequantisedLinears, IntegerLinears, unless_not_finite
from swin_deploy.exporters.layers import FloatLinears
from swin_deploy.exporters.panels import PanelLinears
from swin_deploy.exporters.per_image import per_image
from swin_deploy.kernels.contract import FLOAT, OPERATORS
from swin_deploy.making.parts.base import Inputs, Part
from swin_deploy.support.progress import log


@dataclass(frozen=True)
class Style:
    """How the parts of one graph are written.

    linears: writes the linear layers, but for those in `float_layers`, which the precision plan keeps out of INT8.
    fused: whether a part that has a kernel becomes one fused node.
    """

    linears: FloatLinears = field(default_factory=FloatLinears)
    float_layers: frozenset[str] = frozenset()
    fused: bool = False
    lowering: Lowering = "gather"


class Writer:
    """The graph that parts are written into, its geometry, and its style. `single_image` is of the submodules."""

    def __init__(self, graph: Graph, geometry: Geometry[Any], style: Style, single_image: bool) -> None:
        self.graph = graph
        self.geometry = geometry
        self.functions = Functions()
        self._style = style
        self._single_image = single_image

    def write(self, part: Part, inputs: Inputs) -> str:
        """Float layers are written in FP32. `fp16_fused.py` then converts those that the plan puts in FP16."""
        if self._style.fused and (kernel := part.kernel(inputs)):
            if results := self._fused(part, inputs, kernel):
                return results[0]
            log.warning("%s runs in standard operators, as the model has too many forms of it.", part.name)
        return self._nodes(self.graph, part, inputs, self._linears(part))

    def write_with(self, part: Part, inputs: Inputs, follower: Part) -> list[str] | None:
        """The results of a part and of one that reads its result, if one fused node can give both."""
        kernel = part.kernel_with(follower, inputs) if self._style.fused else None
        return self._fused(part, inputs, kernel, follower) if kernel else None

    def _stays_in_floats(self, part: Part) -> bool:
        return not part.layers or not self._style.float_layers.isdisjoint(part.layer_names)

    def _is_in_int8(self, part: Part) -> bool:
        return not self._stays_in_floats(part) and isinstance(self._style.linears, IntegerLinears)

    def _linears(self, part: Part) -> FloatLinears:
        if self._stays_in_floats(part):
            return FloatLinears()
        return DequantisedLinears() if self._is_in_int8(part) and not part.integer_operators else self._style.linears

    def _fused(self, part: Part, inputs: Inputs, kernel: Kernel, follower: Part | None = None) -> list[str] | None:
        """None means that each variant which the node could be has another body already."""
        in_int8 = self._is_in_int8(part)
        prefix = FLOAT if part.layer_names and not in_int8 else ""
        linears = self._linears(part) if in_int8 else PanelLinears()
        operator = OPERATORS[prefix + kernel.operator]
        body = FunctionBody(part.name, self.graph.opset)
        own = {role: role if role == "x" else body.computed(role, value) for role, value in inputs.items()}
        y = body.rename(self._nodes(body, part, own, linears), operator.results[0])
        if follower:  # Its parameters are named as the node's own.
            body.rename(replace(follower, name=part.name).write(body, {"x": y}, linears), operator.results[1])
        for unread in operator.tensors.keys() - {"x", *body.parameters, *body.arguments}:
            body.parameter(unread, np.zeros(1, np.float32))
        for variant in operator.variants if kernel.variant is None else [kernel.variant]:
            if results := self.functions.call(self.graph, inputs["x"], replace(kernel, variant=variant), prefix, body):
                metadata.set_layers(self.graph.nodes[-1], part.layer_names)
                return results
        return None

    def _nodes(self, g: Graph, part: Part, inputs: Inputs, linears: FloatLinears) -> str:
        if not linears.mixes_images:
            return part.write(g, inputs, linears)

        def write_image(image: str) -> str:
            return unless_not_finite(g, image, part.write(g, {"x": image}, linears))

        return write_image(inputs["x"]) if self._single_image else per_image(g, inputs["x"], write_image)
