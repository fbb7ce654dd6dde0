"""Writing ONNX nodes one call at a time."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters import metadata
from swin_deploy.support.arrays import Array, Arrays

# A node that is written with this tag stays in float32 in an FP16 graph.
KEEP_FP32 = "fp32"

Operand = str | float | list[int] | Array | None


class Graph:
    """A growing list of ONNX nodes and initializers, whose values are known by name.

    A node's name starts with `scope`, so that a viewer groups nodes by block. Nothing reads facts from names.
    `taken` has the names of another graph that these nodes will join.
    """

    def __init__(self, scope: str = "", opset: int = 17, taken: Collection[str] = ()) -> None:
        self.scope = scope
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self.parameters: Arrays = {}
        self._taken = taken
        self._origin: metadata.Origin | None = None
        self._values: dict[str, ir.Value] = {}
        self._numbers = itertools.count()
        self._names_by_content: dict[tuple[Any, ...], str] = {}
        self._contents_by_name: dict[str, tuple[Any, ...]] = {}

    @contextmanager
    def geometry(self) -> Iterator[None]:
        """Nodes that are written inside this context may compute with shapes, which no others of ours may."""
        before = self.scope, self._origin
        self.scope = self._origin = "geometry"
        try:
            yield
        finally:
            self.scope, self._origin = before

    def value(self, name: str) -> ir.Value:
        if name not in self._values:
            self._values[name] = ir.val(name)
        return self._values[name]

    def op(self, kind: str, *operands: Operand, tag: str = "", domain: str = "", **attributes: Any) -> str:
        """Add a node and return its output. A float is a float32 constant, and a list an int64 one."""
        return self.multiple(kind, [], *operands, tag=tag, domain=domain, **attributes)[0]

    def multiple(
        self, kind: str, extras: list[str], *operands: Operand, tag: str = "", domain: str = "", **attributes: Any
    ) -> list[str]:
        """As `op`, for a node that has more outputs than one. `extras` names the others."""
        inputs = [None if item is None else self._operand(item) for item in operands]
        name = self._unused_name("/".join(filter(None, (self.scope, tag, kind))))
        names = [name, *(f"{name}/{extra}" for extra in extras)]
        typed = [_attribute(key, value) for key, value in attributes.items()]
        node = ir.Node(domain, kind, inputs, typed, outputs=list(map(self.value, names)), name=name)
        if tag == KEEP_FP32:
            metadata.keep_in_fp32(node)
        if self._origin:
            metadata.set_origin(node, self._origin)
        self.nodes.append(node)
        return names

    def reduce(self, kind: str, x: str, axis: int, **attributes: Any) -> str:
        """The axes of most reductions became an input at opset 18."""
        if self.opset < 18:
            return self.op(kind, x, axes=[axis], **attributes)
        return self.op(kind, x, [axis], **attributes)

    def epsilon(self, value: float) -> float | ir.Attr:
        """What a LayerNormalization node takes as its epsilon."""
        return value

    def setting(self, name: str, value: Any) -> Any:
        """What a node takes as its attribute of this name."""
        return value

    def take_nodes_from(self, start: int) -> list[ir.Node]:
        """Remove and return the nodes from this position on, for a subgraph."""
        taken = self.nodes[start:]
        del self.nodes[start:]
        return taken

    def initializers(self) -> list[ir.Value]:
        """The parameters, as values that hold their tensors."""
        for name, array in self.parameters.items():
            self.value(name).const_value = ir.Tensor(array, name=name)
        return list(map(self.value, self.parameters))

    def adopt(self, value: ir.Value) -> str:
        """A value of another graph, which these nodes will join."""
        self._values[str(value.name)] = value
        return str(value.name)

    def rename(self, value: str, name: str) -> str:
        """Give a node's output a name that other steps can rely on."""
        if name in self._values:
            raise ValueError(f"two values are named {name}")
        self._values[name] = self._values.pop(value)
        self._values[name].name = name
        return name

    def parameter(self, name: str, array: Array) -> str:
        """A tensor of the model. Equal tensors, such as one stage's window indices, are stored once."""
        array = np.asarray(array, order="C")
        name = self._names_by_content.setdefault(self._claim(name, array), name)
        self.parameters[name] = array
        return name

    def computed(self, name: str, value: str) -> str:
        """A value of the main graph that stands where a parameter of this name otherwise would."""
        return value

    def constant(self, array: Array) -> str:
        """A shape, an axis or a scalar."""
        array = np.asarray(array, order="C")
        return self._names_by_content.get(_content(array)) or self.parameter(self._unused_name("constant"), array)

    def _unused_name(self, stem: str) -> str:
        names = (f"{stem}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)

    def _operand(self, item: str | float | list[int] | Array) -> ir.Value:
        return self.value(item if isinstance(item, str) else self.constant(_as_array(item)))

    def _claim(self, name: str, array: Array) -> tuple[Any, ...]:
        """A second tensor of one name would silently replace the first in every node that reads it."""
        content = _content(array)
        if self._contents_by_name.setdefault(name, content) != content:
            raise ValueError(f"two different initializers are named {name}")
        return content


class FunctionBody(Graph):
    """The body of a local function, and the arguments of one call to it.

    Parameters become inputs and constants become attributes, so blocks of any width share one body.
    """

    def __init__(self, owner: str, opset: int = 17) -> None:
        super().__init__(opset=opset)
        self.attributes: dict[str, Any] = {}
        self.arguments: dict[str, str] = {}
        self._owner = owner

    def epsilon(self, value: float) -> float | ir.Attr:
        """A reference to the calling node's `epsilon`, so that blocks may differ in it."""
        return ir.RefAttr("epsilon", "epsilon", ir.AttributeType.FLOAT)

    def setting(self, name: str, value: Any) -> ir.Attr:
        """A reference to an attribute of the calling node, so that calls may differ in it."""
        self.attributes[f"setting_{name}"] = value
        return ir.RefAttr(name, f"setting_{name}", _attribute(name, value).type)

    def parameter(self, name: str, array: Array) -> str:
        name = name.removeprefix(f"{self._owner}.")
        self.parameters[name] = np.asarray(array, order="C")
        self._claim(name, self.parameters[name])
        return name

    def computed(self, name: str, value: str) -> str:
        name = name.removeprefix(f"{self._owner}.")
        self.arguments[name] = value
        return name

    def constant(self, array: Array) -> str:
        name = f"constant_{len(self.attributes)}"
        self.attributes[name] = ir.Tensor(array)
        reference = ir.RefAttr("value", name, ir.AttributeType.TENSOR)
        self.nodes.append(ir.Node("", "Constant", [], [reference], outputs=[self.value(name)], name=""))
        return name


def _attribute(name: str, value: Any) -> ir.Attr:
    """onnx-ir can infer the type, but its tests for a tensor would take a sixth of a small export's time."""
    if isinstance(value, int):
        return ir.AttrInt64(name, int(value))
    if isinstance(value, list):
        return ir.AttrInt64s(name, value)
    if isinstance(value, ir.Tensor):
        return ir.AttrTensor(name, value)
    return ir.convenience.convert_attribute(name, value)


def _content(array: Array) -> tuple[Any, ...]:
    return array.dtype.str, array.shape, hashlib.sha1(array.data, usedforsecurity=False).digest()


def _as_array(value: float | list[int] | Array) -> Array:
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, np.int64 if isinstance(value, list) else np.float32)
