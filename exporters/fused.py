"""Fused nodes: one node for one step of a part, defined in the file as a local function of standard operators.

A stock session inlines the function. A session with the kernel library runs the kernel of the same name instead.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from swin_deploy.exporters.builder import FunctionBody, Graph
from swin_deploy.kernels.contract import DOMAIN, OPERATORS


@dataclass(frozen=True)
class Kernel:
    """A call of one operator of `kernels/contract.py`.

    operator: its name there, without the prefix of an arithmetic.
    variant: a prefix for a function body that differs while the kernel does not, such as `Shifted`. None
        takes the first of the operator's variants that is free.
    norm_after: whether the norm follows the branch. The attention kernel takes this to mean cosine attention too.
    size: the patch side of an embedding, or the hidden width of an MLP.
    settings: the operator's further attributes.
    """

    operator: str
    epsilon: float
    norm_after: bool = False
    variant: str | None = None
    size: int = 0
    settings: dict[str, int | float] = field(default_factory=dict)


class Functions:
    """The local functions of one graph. All the nodes that have one name must share one body."""

    def __init__(self) -> None:
        self.defined: dict[str, ir.Function] = {}
        self._bodies: dict[str, list[object]] = {}

    def call(self, g: Graph, x: str, kernel: Kernel, prefix: str, body: FunctionBody) -> list[str] | None:
        """Add a node that calls `body`, and return its results. None means that its name has another body."""
        operator = prefix + kernel.operator
        name = (kernel.variant or "") + operator
        _, *tensors = OPERATORS[operator].tensors
        results = OPERATORS[operator].results
        # The kernels know the placement of the norm as Swin's version.
        version = 2 if kernel.norm_after else 1
        attributes: dict[str, Any] = {"version": version, "epsilon": float(kernel.epsilon), "size": kernel.size}
        attributes |= kernel.settings | body.attributes
        described = _described(body.nodes)
        if self._bodies.setdefault(name, described) != described:
            return None
        if name not in self.defined:
            inputs = list(map(body.value, ["x", *tensors]))
            outputs = list(map(body.value, results))
            graph = ir.Graph(inputs, outputs, nodes=body.nodes, opset_imports={"": g.opset})
            declared = [ir.Attr(key, ir.AttributeType.UNDEFINED, None) for key in attributes]
            self.defined[name] = ir.Function(DOMAIN, name, graph=graph, attributes=declared)
        operands = [body.arguments.get(key) or g.parameter(f"{g.scope}.{key}", body.parameters[key]) for key in tensors]
        return g.multiple(name, list(results[1:]), x, *operands, domain=DOMAIN, **attributes)


def _described(nodes: list[ir.Node]) -> list[object]:
    """All that two bodies must share: each node's operator, tensors and attributes."""
    description: list[object] = []
    for node in ir.traversal.RecursiveGraphIterator(nodes):  # type: ignore[arg-type]
        tensors = [value and value.name for value in (*node.inputs, *node.outputs)]
        plain = (attribute for attribute in node.attributes.values() if attribute.type != ir.AttributeType.GRAPH)
        description.append((node.op_type, tensors, [(each.name, each.ref_attr_name, each.value) for each in plain]))
    return description
