"""A bundle's precision plan. Earlier releases stored none, so theirs is rebuilt from what they did store."""

from __future__ import annotations

from collections.abc import Collection

import onnx
import onnx_ir as ir

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.precision_plan import LayerPlan, PlannedPart, narrowest
from swin_deploy.kernels import DOMAIN
from swin_deploy.making.model.model import Model
from swin_deploy.making.parts.from_module.submodule import Submodule


def plan_of(manifest: Manifest, model: Model, graph: onnx.ModelProto, calibrated: Collection[str]) -> list[PlannedPart]:
    """The parts that replace submodules. `calibrated` names the layers whose scales the bundle stores."""
    if manifest.plan is not None:
        return [part for part in manifest.plan if not part.in_trace]
    submodules = {submodule.name: submodule for submodule in model.submodules}
    if manifest.whole:
        names = {found.name: found.values for found in manifest.whole.parts if found.values}
    else:
        names = _bare_value_names(model, ir.from_proto(graph).graph)
    planned = []
    for name, (input_name, *results) in names.items():
        layers = _layers(manifest, submodules[name], calibrated) if name in submodules else {}
        kind = submodules[name].kind if name in submodules else ""
        planned.append(PlannedPart(name, kind, narrowest(layers), layers, tuple(results), input_name or None))
    return planned


def _layers(manifest: Manifest, submodule: Submodule, calibrated: Collection[str]) -> LayerPlan:
    recipe = manifest.recipe
    layers: LayerPlan = {}
    for part in submodule.parts:
        is_wide = f"{submodule.name} {part.step or submodule.kind}" in manifest.kept_in_16_bits
        for layer in part.layers:
            if layer.name in calibrated or (recipe.int8 == "dynamic" and not is_wide):
                layers[layer.name] = "int8"
            else:
                layers[layer.name] = "fp32" if recipe.exact else "fp16"
    return layers


def _bare_value_names(model: Model, graph: ir.Graph) -> dict[str, tuple[str, ...]]:
    """Each part's result has the part's name. An attention's is the first residual sum after the part before."""
    values = {value.name: value for node in graph for value in node.outputs}
    names: dict[str, tuple[str, ...]] = {}
    for before, submodule in zip((None, *model.submodules), model.submodules, strict=False):
        names[submodule.name] = ("", submodule.name)
        if before and len(submodule.parts) > 1:
            readers = list(values[before.name].consumers())
            readers += [node for cast in readers if cast.op_type == "Cast" for node in cast.outputs[0].consumers()]
            attention = next(node for node in readers if node.op_type == "Add" or node.domain == DOMAIN)
            names[submodule.name] = ("", str(attention.outputs[0].name), submodule.name)
    return names
