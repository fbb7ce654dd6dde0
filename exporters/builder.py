"""Writing ONNX nodes one call at a time."""

from __future__ import annotations

import hashlib
import itertools
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper, numpy_helper

from swin_deploy.values.spec import Array, Arrays

Operand = str | float | list[int] | Array


class Graph:
    """Nodes and initializers. Names start with `scope`, so a viewer groups them by block."""

    def __init__(self, scope: str = "") -> None:
        self.scope = scope
        self.nodes: list[NodeProto] = []
        self.parameters: Arrays = {}
        self._numbers = itertools.count()
        self._names_by_content: dict[tuple[Any, ...], str] = {}

    def op(self, kind: str, *operands: Operand, tag: str = "", **attributes: Any) -> str:
        """Add a node and return its output. A float is a float32 constant, and a list an int64 one."""
        inputs = [item if isinstance(item, str) else self.constant(_as_array(item)) for item in operands]
        name = "/".join(filter(None, (self.scope, tag, f"{kind}_{next(self._numbers)}")))
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def rename(self, value: str, name: str) -> str:
        """Give the newest node's output a name that other steps can rely on."""
        assert self.nodes[-1].output[0] == value
        self.nodes[-1].output[0] = name
        return name

    def parameter(self, name: str, array: Array) -> str:
        """A tensor of the model. Equal tensors, such as one stage's window indices, are stored once."""
        array = np.asarray(array, order="C")
        content = (array.dtype.str, array.shape, hashlib.sha1(array.data, usedforsecurity=False).digest())
        name = self._names_by_content.setdefault(content, name)
        self.parameters[name] = array
        return name

    def constant(self, array: Array) -> str:
        """A shape, an axis or a scalar."""
        return self.parameter(f"constant_{len(self.parameters)}", array)


class FunctionBody(Graph):
    """The body of a local function, and the arguments of one call to it.

    Parameters become inputs and constants become attributes, so blocks of any width share one body.
    """

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.attributes: dict[str, Any] = {}
        self._owner = owner

    def parameter(self, name: str, array: Array) -> str:
        name = name.removeprefix(f"{self._owner}.")
        self.parameters[name] = array
        return name

    def constant(self, array: Array) -> str:
        name = f"constant_{len(self.attributes)}"
        self.attributes[name] = numpy_helper.from_array(array)
        node = helper.make_node("Constant", [], [name])
        node.attribute.append(AttributeProto(name="value", type=AttributeProto.TENSOR, ref_attr_name=name))
        self.nodes.append(node)
        return name


def _as_array(value: float | list[int] | Array) -> Array:
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, np.int64 if isinstance(value, list) else np.float32)
