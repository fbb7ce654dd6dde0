"""The whole portable graph: the picture's way in, the bundle's graph, and the task's last steps."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError
from swin_deploy.exporters.builder import Graph
from swin_deploy.making.portable import boxes, maps
from swin_deploy.making.portable.answers import SIDES, Answer, Outputs, sigmoid
from swin_deploy.making.portable.network import run_on, standard_model
from swin_deploy.making.portable.pixels import model_input
from swin_deploy.support.arrays import Arrays
from swin_deploy.tasks import Task
from swin_deploy.version import VERSION

IMAGE = "image"

LAST_STEPS: dict[TaskName, Callable[[Outputs, Any], dict[str, Answer]]] = {
    "segmentation": maps.mask,
    "regions": maps.regions,
    "detection": boxes.detections,
    "instances": boxes.detections,
    "depth": maps.depth,
    "matte": maps.alpha,
    "image": maps.picture,
}


def check_expressible(manifest: Manifest) -> None:
    if manifest.signature.takes_volumes:
        raise InputError(
            "A portable file takes a picture, and this bundle takes volumes. Use its model.onnx, or serve."
        )
    if not (manifest.scores or manifest.decoding):
        raise InputError(
            "A portable file gives classes, masks, boxes or a picture, and this bundle has only raw outputs. "
            "Export the model with --task, or with --outputs logits."
        )
    if manifest.decoding and manifest.task not in LAST_STEPS:
        raise InputError(f"A portable file has no outputs for the task {manifest.task}. Export with another --task.")
    if manifest.decoding and manifest.decoding.form == "oneformer-queries":
        raise InputError("A portable file does not have OneFormer's rule for instances. Use its model.onnx, or serve.")
    if manifest.preprocessing.bands:
        raise InputError("A portable file does not pick bands. Export without --bands, and give it only those bands.")
    if manifest.preprocessing.trimap:
        raise InputError("A portable file takes one picture, and this model needs a trimap too. Use serve.")


def portable_model(bundle: Bundle, task: Task[Any] | None, inputs: Arrays) -> ir.Model:
    """A classifier has no `task`. `inputs` are the values of the model's other inputs, which become constants."""
    manifest = bundle.manifest
    inner = standard_model(bundle)
    g = Graph("picture", inner.opset_imports[""])
    image = g.value(IMAGE)
    image.dtype = ir.DataType.UINT8
    image.shape = ir.Shape([*SIDES, manifest.signature.channels])
    pixels, axes = model_input(g, IMAGE, manifest)
    outputs = Outputs(g, manifest, run_on(g, inner.graph, pixels, inputs, manifest.signature), axes)
    g.scope = "answer"
    answers = LAST_STEPS[manifest.task](outputs, task) if task else _classes(outputs)
    for name, answer in answers.items():
        value = g.value(g.rename(answer.value, name))
        value.dtype = answer.dtype
        value.shape = ir.Shape(answer.shape)

    weights = list(inner.graph.initializers.values())
    inner.graph.initializers.clear()
    graph = ir.Graph(
        [image],
        list(map(g.value, answers)),
        nodes=g.nodes,
        initializers=[*weights, *g.initializers()],
        opset_imports={"": g.opset},
        name=manifest.task,
    )
    labels = task.class_names if task else manifest.labels
    model = ir.Model(graph, ir_version=inner.ir_version, producer_name="swin-deploy", producer_version=VERSION)
    model.metadata_props.update(task=manifest.task, labels=json.dumps(labels))
    if background := manifest.preprocessing.background:
        model.metadata_props["background"] = json.dumps([round(255 * share) for share in background])
    RemoveUnusedNodesPass()(model)
    return model


def _classes(outputs: Outputs) -> dict[str, Answer]:
    g = outputs.g
    manifest = outputs.manifest
    assert manifest.scores
    is_regression = manifest.task == "regression"
    logits = outputs.finite(manifest.scores, may_mask=not is_regression)
    shape = manifest.signature.outputs[manifest.scores]
    if is_regression:
        return {"values": Answer(logits, ir.DataType.FLOAT, shape)}
    probabilities = sigmoid(g, logits) if manifest.task == "multi-label" else g.op("Softmax", logits)
    return {"probabilities": Answer(probabilities, ir.DataType.FLOAT, shape)}
