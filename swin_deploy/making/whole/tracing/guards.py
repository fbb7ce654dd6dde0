"""Making a graph fail, and not answer, where the model would take another path than the one that was traced."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters.builder import Graph
from swin_deploy.support.arrays import Array


@dataclass(frozen=True)
class Guard:
    """A tensor computed from sizes, and the value that Python read from it at `place` during the trace.

    unless_one: inputs and axes. Where one has the length 1, the traced path is known to be right for any value.
    """

    value: ir.Value
    expected: Array
    place: str
    unless_one: list[tuple[str, int]]


def guarded(g: Graph, result: str, guards: list[Guard], inputs: dict[str, ir.Value]) -> str:
    """The same tensor, computed only if every guard holds.

    Each place in the code gets a Reshape that fails if its values change. The error shows the node's name.
    """
    with g.geometry():
        zero = g.constant(np.zeros(1, np.int64))
        for place in dict.fromkeys(guard.place for guard in guards):
            length = g.constant(np.ones(1, np.int64))
            for guard in guards:
                if guard.place == place:
                    same = g.op("Equal", g.adopt(guard.value), guard.expected)
                    for name, axis in guard.unless_one:
                        side = g.op("Gather", g.op("Shape", g.adopt(inputs[name])), np.array(axis, np.int64))
                        same = g.op("Or", same, g.op("Equal", side, np.array(1, np.int64)))
                    changed = g.op("Reshape", g.op("Cast", g.op("Not", same), to=ir.DataType.INT64), [-1])
                    length = g.op("Add", length, g.op("ReduceSum", changed))
            rule = f"a size becomes a Python value in {place}, and the trace holds only for the value that it had"
            zero = g.op("Reshape", zero, length)
            g.nodes[-1].name = rule
            zero = g.op("Gather", zero, [0])  # TensorRT must know at build time that there is one element.
        return g.op("Reshape", result, g.op("Add", g.op("Shape", result), zero), allowzero=1)
