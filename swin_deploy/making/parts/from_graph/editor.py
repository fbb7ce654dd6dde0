"""A traced graph while parts are being found in it: what is known of its tensors, and the edits that passes make."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.recipes import Recipe
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.exporters import metadata
from swin_deploy.exporters.graph_file import GraphFile
from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.from_graph.recording import Recorder
from swin_deploy.making.parts.placeholders import DOMAIN, NAME, placeholder
from swin_deploy.support.arrays import Array, Arrays

# The most axes that a kernel takes.
MOST_AXES = 6
Shape = tuple[int, ...]
Operand = ir.Value | Array | list[int]


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    value = node.attributes[name].value if name in node.attributes else default
    return list(value) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Facts:
    """What the trace found out about a graph.

    feeds: an example of each input, and of each placeholder's result by its value's name.
    on_values: the tensors that depend on an input's values, and not only on its shape.
    ragged: those whose shape does too. They stay traced.
    one_size: only the batch can change a tensor's shape. With `one_shape`, that is fixed too.
    selections: the graph's outputs that are only scores for the gate.
    """

    feeds: Arrays
    on_values: set[ir.Value | None]
    ragged: set[ir.Value | None]
    one_size: bool
    one_shape: bool
    selections: tuple[str, ...]


class Editor:
    """`shapes` has each float tensor's shape for the example inputs. A ragged one has none, so nothing matches it."""

    def __init__(self, model: ir.Model, facts: Facts, recipe: Recipe) -> None:
        self.model = model
        self.graph = model.graph
        self.one_shape = facts.one_shape
        self.one_size = facts.one_size
        self.selections = facts.selections
        self.int8 = bool(recipe.int8)
        self.edits = 0
        self._newest_rewrites = recipe.rewrites
        self.used_rewrites: set[int] = set()
        self.on_values = set(facts.on_values)
        self.images = len(facts.feeds[INPUT_NAME])
        self._feeds = facts.feeds
        self._traced = GraphFile(model)
        self._replaced: dict[ir.Value, str] = {}
        self._parts: dict[ir.Node, Part] = {}
        self._numbers = itertools.count()
        self.shapes = self._shapes(facts.ragged)

    # Reading

    def nodes(self, *operators: str) -> Iterator[ir.Node]:
        """The nodes of these operators, or all, that an edit has not removed by the time of their turn."""
        for node in list(self.graph):
            if node.graph is self.graph and (not operators or node.op_type in operators):
                yield node

    def parts(self) -> Iterator[tuple[ir.Node, Part]]:
        """As `nodes`, for the parts that have been found so far."""
        return ((node, self._parts[node]) for node in self.nodes() if node in self._parts)

    def part_of(self, node: ir.Node | None) -> Part | None:
        return self._parts.get(node) if node else None

    def constant(self, value: ir.Value | None) -> Array | None:
        tensor = ir.convenience.get_const_tensor(value) if value else None
        return None if tensor is None else tensor.numpy()

    def float_constant(self, value: ir.Value | None) -> Array | None:
        array = self.constant(value)
        return array if array is not None and array.dtype == np.float32 else None

    def shape(self, value: ir.Value | None) -> Shape:
        """It is empty for a tensor of which nothing is known."""
        if value in self.shapes:
            return self.shapes[value]
        array = self.float_constant(value)
        return () if array is None else array.shape

    def sole_reader(self, value: ir.Value, *operators: str) -> ir.Node | None:
        """The one node that reads a value, if it is of one of these operators."""
        readers = [use.node for use in value.uses()]
        if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not self.graph:
            return None
        return readers[0] if not operators or readers[0].op_type in operators else None

    def record(self, values: Sequence[ir.Value]) -> list[Array]:
        """These tensors for the example inputs. Each must be one of the trace, or have replaced one."""
        names = [self._traced_name(value) for value in values]
        distinct = list(dict.fromkeys(names))
        recorded = dict(zip(distinct, Recorder(self._traced, distinct).run(self._feeds), strict=True))
        return [recorded[name] for name in names]

    def _traced_name(self, value: ir.Value) -> str:
        return self._replaced.get(value, str(value.name))

    # Editing

    def rewrite(self, since: int, apply: Callable[[], None]) -> None:
        """Make edits that came with the bundle format `since`, unless a bundle of an earlier one is being checked."""
        if since > self._newest_rewrites:
            return
        edits = self.edits
        apply()
        if self.edits > edits:
            self.used_rewrites.add(since)

    def add(self, operator: str, *operands: Operand | None, shape: Shape | None = None, **attributes: Any) -> ir.Value:
        """Add a standard node. A float result has a `shape`, and a list is a constant of int64."""
        name = f"fusion/{operator}_{next(self._numbers)}"
        node = ir.node(
            operator, [None if item is None else self.value_of(item) for item in operands], attributes, name=name
        )
        metadata.set_origin(node, "traced")
        return self._appended(node, name, shape)

    def add_part(self, part: Part, inputs: dict[str, ir.Value], shape: Shape) -> ir.Value:
        node = placeholder(part.name, inputs)
        self._parts[node] = part
        return self._appended(node, f"fusion/part_{next(self._numbers)}", shape)

    def declare(self, value: ir.Value, shape: Shape) -> None:
        """Record that a value is a float tensor of this shape for the example inputs."""
        self.shapes[value] = shape
        value.dtype = ir.DataType.FLOAT
        value.shape = ir.Shape(shape if self.one_shape else [None] * len(shape))

    def value_of(self, item: Operand) -> ir.Value:
        if isinstance(item, ir.Value):
            return item
        name = f"fusion/constant_{next(self._numbers)}"
        array = np.ascontiguousarray(item) if isinstance(item, np.ndarray) else np.array(item, np.int64)
        value = ir.val(name, const_value=ir.tensor(array.reshape(np.shape(item)), name=name))
        self.graph.register_initializer(value)
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Hand `new` to all that read `old`, and remove whatever only `old` needed."""
        self.edits += 1
        ir.convenience.replace_all_uses_with(old, new)
        self._replaced[new] = self._traced_name(old)
        if old in self.on_values:
            self.on_values.add(new)
        pending = [old]
        while pending:
            node = pending.pop().producer()
            is_ours = node is not None and node.graph is self.graph
            if node and is_ours and not any(value.uses() or value.is_graph_output() for value in node.outputs):
                pending += filter(None, node.inputs)
                self.graph.remove(node, safe=True)

    def finish(self) -> dict[str, Part]:
        """Give each part and its result a name of its own, and drop the weights that the parts have taken over."""
        parts: dict[str, Part] = {}
        taken = {str(value.name).rpartition("/")[0] for node in self.graph for value in node.outputs}
        for node, part in self.parts():
            names = itertools.chain([part.name], (f"{part.name}#{number}" for number in itertools.count(2)))
            node.name = next(name for name in names if name not in parts and name not in taken)
            node.attributes[NAME] = ir.AttrString(NAME, node.name)
            node.outputs[0].name = f"{node.name}/output"
            parts[node.name] = replace(part, name=node.name)
        for name, value in list(self.graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del self.graph.initializers[name]
        self.graph.opset_imports[DOMAIN] = 1
        return parts

    def _appended(self, node: ir.Node, name: str, shape: Shape | None) -> ir.Value:
        self.edits += 1
        self.graph.append(node)
        (result,) = node.outputs
        result.name = name
        if node.op_type != "Shape" and not self.on_values.isdisjoint(node.inputs):
            self.on_values.add(result)
        if shape is not None:
            self.declare(result, shape)
        return result

    def _shapes(self, ragged: set[ir.Value | None]) -> dict[ir.Value | None, Shape]:
        values = [*self.graph.inputs, *(value for node in self.graph for value in node.outputs if value.name)]
        floats = [value for value in values if value.type == ir.TensorType(ir.DataType.FLOAT) and value not in ragged]
        shapes: dict[ir.Value | None, Shape] = {}
        for value in floats:
            if value.shape is not None and value.shape.is_static():
                shapes[value] = value.shape.numpy()
        if unknown := [value for value in floats if value not in shapes]:
            recorder = Recorder(self._traced, [str(value.name) for value in unknown], only_shapes=True)
            shapes.update(zip(unknown, (tuple(shape.tolist()) for shape in recorder.run(self._feeds)), strict=True))
        return {value: shape for value, shape in shapes.items() if 0 not in shape}


@dataclass(frozen=True)
class Finder:
    """A file of `kinds` that finds its parts in a graph has one of these, named `FINDER`.

    `stage` says which graph it is given: the trace as it is, the one whose maps have their channels last, what the
    other parts have left once they have taken over their activations, residuals and norms, or what is left after that.
    One that `refines` came with format 7, and is left out when an earlier bundle is checked.
    """

    stage: Literal["trace", "channels last", "rest", "last"]
    find: Callable[[Editor], None]
    refines: bool = False


def name_of(node: ir.Node) -> str:
    """The path of the submodule that a node was traced in, such as `decode_head.fpn_convs.0.conv`."""
    scopes = str(node.name).split("/")[2:-1]
    # The scope of a list's item repeats the list's name.
    own = [
        scope
        for scope, after in itertools.zip_longest(scopes, scopes[1:], fillvalue="")
        if not after.startswith(f"{scope}.")
    ]
    return re.sub(r"\s", "_", ".".join(own)) or "model"
