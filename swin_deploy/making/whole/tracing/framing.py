"""Turning a trace into the surroundings' graph: the user's names, our image input, and the guards."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.recipes import Recipe
from swin_deploy.bundle.signature import INPUT_NAME, Signature
from swin_deploy.errors import InputError
from swin_deploy.exporters import metadata
from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.geometry.dynamic import guarded_size
from swin_deploy.exporters.graph import declare, normalised_image
from swin_deploy.images.inputs import as_bytes
from swin_deploy.making.model.model import Frame
from swin_deploy.making.parts.finding.by_graph import find_parts
from swin_deploy.making.parts.from_graph.editor import Facts
from swin_deploy.making.parts.kinds.node_layer import find_node_layers
from swin_deploy.making.parts.placeholders import placeholders
from swin_deploy.making.whole.eager.watcher import ASSERTION, Escape
from swin_deploy.making.whole.tracing.deformable import numbered_placeholders
from swin_deploy.making.whole.tracing.dependence import Dependence, ancestors
from swin_deploy.making.whole.tracing.guards import Guard, guarded
from swin_deploy.making.whole.tracing.trace import Trace, untraceable
from swin_deploy.support.arrays import Arrays

# The number with which each comparison tells a length of one from all others.
_BOUNDS_OF_ONE = {"Equal": 1, "Greater": 1, "LessOrEqual": 1, "Less": 2, "GreaterOrEqual": 2}


@dataclass(frozen=True)
class Framed:
    """The graph of a module's surroundings. After the signature's outputs come the scores of its `selections`.

    ragged: the outputs whose shape depends on the image's content.
    feeds: an example of each input, and of each placeholder's result by its value's name.
    guarded: the places at which the trace holds only for the sizes that Python saw.
    """

    model: ir.Model
    signature: Signature
    selections: tuple[str, ...]
    ragged: tuple[str, ...]
    feeds: Arrays
    guarded: tuple[Escape, ...]

    def with_parts_found(self, recipe: Recipe) -> Frame:
        """With the parts that this recipe writes better than the trace does. This edits `model`."""
        if not recipe.fused:
            return Frame(self.model, find_node_layers(self.model.graph) if recipe.calibrated else {})
        found = Dependence(self.model.graph)
        signature = self.signature
        facts = Facts(
            self.feeds, found.on_values, found.ragged, signature.one_size, signature.one_shape, self.selections
        )
        return Frame(self.model, *find_parts(self.model, facts, recipe))


def input_name(submodule: str) -> str:
    return f"{submodule}/input"


def framed(traced: Trace, signature: Signature, preprocessing: Preprocessing, left_out: set[str]) -> Framed:
    """The outputs in `left_out` are dropped."""
    graph = traced.model.graph
    values = iter(list(graph.outputs))
    results = {name: next(values) for name in signature.outputs}
    scores = {name: next(values) for name in traced.selections}
    dependence = Dependence(graph)
    guards = _guards(traced, list(values), dependence, signature)

    results = {name: value for name, value in results.items() if name not in left_out}
    ragged = tuple(name for name, value in results.items() if value in dependence.ragged)
    outputs = {name: signature.outputs[name] for name in results}
    signature = replace(signature, outputs=outputs, ports={name: signature.ports[name] for name in results})
    for name in ragged:
        signature = _with_proven_shape(signature, name, results[name].shape)

    graph.outputs.clear()
    inputs = _rename(graph, traced.inputs, signature)
    g = Graph("frame", graph.opset_imports[""])
    _prepare_image(g, graph, signature, preprocessing)
    computed = [name for name in results if name not in inputs]
    if guards and computed:
        fed = inputs | {INPUT_NAME: graph.inputs[0]}  # With bytes as its input, the graph has a new one.
        checked = guarded(g, g.adopt(results[computed[0]]), [guard for guard, _ in guards], fed)
        results[computed[0]] = g.value(checked)
    graph.extend(g.nodes)
    for initializer in g.initializers():
        graph.register_initializer(initializer)

    for name, result in results.items():
        if name in inputs and _source(result) is not inputs[name]:
            raise InputError(f"The model has both an input and another output named {name}. Rename the output.")
        graph.outputs.append(inputs.get(name) or _named(graph, result, name))
        declare(graph.outputs[-1], signature, name)
    # A selection that no output depends on, such as one in an assertion, is not checked.
    needed = ancestors(list(graph.outputs))
    selections = {name: _source(value) for name, value in scores.items() if _source(value) in needed}
    for name, value in selections.items():
        graph.outputs.append(_named(graph, value, name))
    for name, node in placeholders(graph).items():
        assert node.inputs[0]
        node.replace_input_with(0, _named(graph, node.inputs[0], input_name(name), traced=False))
    graph.sort()
    RemoveUnusedNodesPass()(traced.model)
    feeds = {str(node.outputs[0].name): traced.results[name] for name, node in placeholders(graph).items()}
    for number, node in numbered_placeholders(graph).items():
        feeds[str(node.outputs[0].name)] = traced.convolved[number]
    feeds |= traced.examples
    if signature.input_type == "uint8":
        planes = np.moveaxis(traced.examples[INPUT_NAME], 1 + signature.channel_axis, -1)
        planes = planes[..., preprocessing.channel_order]
        feeds[INPUT_NAME] = as_bytes(255 * (planes * preprocessing.std + preprocessing.mean))
    return Framed(traced.model, signature, tuple(selections), ragged, feeds, tuple(escape for _, escape in guards))


def _guards(
    traced: Trace, values: list[ir.Value], dependence: Dependence, signature: Signature
) -> list[tuple[Guard, Escape]]:
    """A decision that depends on the input's shape gets a guard. One that depends on its content is refused.

    Such a decision in a library is guarded instead, as the user cannot rewrite it. torchvision's detectors test that
    they have any proposals at all.
    """
    guards = {}
    for (escape, expected), value in zip(traced.escapes, values, strict=True):
        source = _source(value)
        on_content = source in dependence.on_values
        if on_content and not escape.line.in_library and escape.call != ASSERTION:
            cause = (
                f"{escape.line} takes a length or a value that depends on the image into Python, "
                "and a trace would fix it for every image"
            )
            raise untraceable(escape.path, cause)
        if (on_content or not signature.one_shape) and ir.convenience.get_const_tensor(source) is None:
            is_shortcut = not on_content and _compares_with_one(source)
            unless_one = _tried_at_one(signature, escape.line.in_library) if is_shortcut else []
            guards[source] = (Guard(source, expected, escape.place, unless_one), escape)
    return list(guards.values())


def _tried_at_one(signature: Signature, with_batch: bool) -> list[tuple[str, int]]:
    """Each input and axis that the gate runs at a length of 1, where it compares the graph with the model.

    A decoder has a shortcut for one token, and a library may have one for one image.
    """
    axes = [length.axes[0] for length in signature.lengths if length.min == 1]
    if with_batch and not signature.sizes and signature.batch.min == 1 < signature.batch.max:
        axes.append((INPUT_NAME, 0))
    return axes


def _compares_with_one(value: ir.Value) -> bool:
    """Whether this is a test such as `length > 1` or `length < 2`."""
    while (node := value.producer()) and node.op_type in ("Not", "Cast", "Identity") and node.inputs[0]:
        value = node.inputs[0]
    if not node or node.op_type not in _BOUNDS_OF_ONE or not node.inputs[1]:
        return False
    bound = ir.convenience.get_const_tensor(node.inputs[1])
    return bound is not None and bound.numpy().ravel().tolist() == [_BOUNDS_OF_ONE[node.op_type]]


def _rename(graph: ir.Graph, traced_inputs: list[str], signature: Signature) -> dict[str, ir.Value]:
    """Give the inputs the user's names, and move every other name out of the way. Returns the inputs."""
    for node in graph.all_nodes():
        node.name = f"traced/{(node.name or node.op_type).lstrip('/')}"
        metadata.set_origin(node, "traced")
    values = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    for value in dict.fromkeys(values):
        value.name = f"traced/{value.name}" if value.name else ""
    kept = {value.name: value for value in graph.inputs}
    names = zip([INPUT_NAME, *signature.inputs], traced_inputs, strict=True)
    inputs = {name: kept.get(traced_name) or ir.val(traced_name) for name, traced_name in names}
    graph.inputs.clear()
    graph.inputs.extend(inputs.values())
    for name, value in inputs.items():
        value.name = name
        declare(value, replace(signature, input_type="float32"), name)
    return inputs


def _prepare_image(g: Graph, graph: ir.Graph, signature: Signature, preprocessing: Preprocessing) -> None:
    """Normalise bytes, and refuse a size outside the range, before the traced nodes see the image."""
    traced_image = graph.inputs[0]
    x = normalised_image(g, signature, preprocessing)
    if signature.sizes:
        size = guarded_size(g, x, signature.sizes)
        with g.geometry():
            x = g.op("Reshape", x, g.op("Concat", [0, 0], g.op("Gather", size, [0, 1]), axis=0))
    if x != INPUT_NAME:
        g.value(x).dtype = ir.DataType.FLOAT
        g.value(x).shape = traced_image.shape
        ir.convenience.replace_all_uses_with(traced_image, g.value(x))
        graph.inputs[0] = g.value(INPUT_NAME)
        declare(graph.inputs[0], signature, INPUT_NAME)


def _named(graph: ir.Graph, source: ir.Value, name: str, traced: bool = True) -> ir.Value:
    value = ir.val(name, source.dtype, source.shape)
    node = ir.node("Identity", [source], outputs=[value], name=f"{name}/Identity")
    if traced:
        metadata.set_origin(node, "traced")
    graph.append(node)
    return value


def _source(value: ir.Value) -> ir.Value:
    """The value that a chain of Identity nodes hands on."""
    while (node := value.producer()) and node.op_type == "Identity" and node.inputs[0]:
        value = node.inputs[0]
    return value


def _with_proven_shape(signature: Signature, name: str, inferred: ir.Shape | None) -> Signature:
    """In a ragged output, any length that inference cannot prove may differ for the next image."""
    port = signature.ports[name]
    seen = (signature.batch.min, *port.shape) if port.batched else port.shape
    shape: list[int | None] = [None] * len(seen)
    if inferred is not None and len(inferred) == len(seen):
        shape = [length if isinstance(proven, int) else None for length, proven in zip(seen, inferred, strict=True)]
    outputs = signature.outputs
    if port.batched and shape[0] is None and signature.batch.max == 1:
        # It had one row by chance, as a list of one detection does.
        port = replace(port, batched=False)
        outputs = outputs | {name: (1, *outputs[name])}
    port = replace(port, shape=tuple(shape[1:] if port.batched else shape))
    return replace(signature, outputs=outputs, ports=signature.ports | {name: port})
