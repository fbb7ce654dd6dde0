"""A bundle's precision plan. Earlier releases stored none, so theirs is rebuilt from what they did store."""

from __future__ import annotations

from collections.abc import Collection

import onnx
import onnx_ir as ir

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.precision_plan import LayerPlan, PlannedPart, narrowest
from swin_deploy.kernels import DOMAIN
from swin_deploy.making.model.model import Model
from swin_deploy.making.parts.base import Part


def plan_of(manifest: Manifest, model: Model, graph: onnx.ModelProto, calibrated: Collection[str]) -> list[PlannedPart]:
    """The parts that replace submodules. `calibrated` names the layers whose scales the bundle stores."""
    if manifest.plan is not None:
        return [part for part in manifest.plan if not part.in_trace]
    parts = {part.name: part for part in model.parts}
    if manifest.whole:
        names = {found.name: found.values for found in manifest.whole.parts if found.values}
    else:
        names = _bare_value_names(model, ir.from_proto(graph).graph)
    planned = []
    for name, (input_name, *results) in names.items():
        layers = _layers(manifest, parts[name], calibrated) if name in parts else {}
        kind = parts[name].kind if name in parts else ""
        planned.append(PlannedPart(name, kind, narrowest(layers), layers, tuple(results), input_name or None))
    return planned


def _layers(manifest: Manifest, part: Part, calibrated: Collection[str]) -> LayerPlan:
    recipe = manifest.recipe
    layers: LayerPlan = {}
    for step in part.steps:
        is_wide = f"{part.name} {step.name}" in manifest.kept_in_16_bits
        for layer in step.layers:
            if layer.name in calibrated or (recipe.int8 == "dynamic" and not is_wide):
                layers[layer.name] = "int8"
            else:
                layers[layer.name] = "fp32" if recipe.exact else "fp16"
    return layers


def _bare_value_names(model: Model, graph: ir.Graph) -> dict[str, tuple[str, ...]]:
    """Each part's result has the part's name. An attention's is the first residual sum after the part before."""
    values = {value.name: value for node in graph for value in node.outputs}
    names: dict[str, tuple[str, ...]] = {}
    for before, part in zip((None, *model.parts), model.parts, strict=False):
        names[part.name] = ("", part.name)
        if before and len(part.steps) > 1:
            readers = list(values[before.name].consumers())
            readers += [node for cast in readers if cast.op_type == "Cast" for node in cast.outputs[0].consumers()]
            attention = next(node for node in readers if node.op_type == "Add" or node.domain == DOMAIN)
            names[part.name] = ("", str(attention.outputs[0].name), part.name)
    return names
