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

    compares_with_one: it only tells a size of one from the others.
    """

    value: ir.Value
    expected: Array
    place: str
    compares_with_one: bool


def guarded(g: Graph, result: str, guards: list[Guard], from_one: list[tuple[ir.Value, int]]) -> str:
    """The same tensor, computed only if every guard holds.

    Each place in the code gets a Reshape that fails if its values change. The error shows the node's name.

    `from_one` has each input and axis whose length may be 1. A decoder has a shortcut for one token, and the gate
    compares the graph with the model at that very length. So there, a comparison with one is not guarded.
    """
    with g.geometry():
        zero = g.constant(np.zeros(1, np.int64))
        are_one = [
            g.op("Equal", g.op("Gather", g.op("Shape", g.adopt(x)), np.array(axis)), np.array(1))
            for x, axis in from_one
        ]
        for place in dict.fromkeys(guard.place for guard in guards):
            length = g.constant(np.ones(1, np.int64))
            for guard in guards:
                if guard.place == place:
                    same = g.op("Equal", g.adopt(guard.value), guard.expected)
                    for is_one in are_one if guard.compares_with_one else ():
                        same = g.op("Or", same, is_one)
                    changed = g.op("Reshape", g.op("Cast", g.op("Not", same), to=ir.DataType.INT64), [-1])
                    length = g.op("Add", length, g.op("ReduceSum", changed))
            rule = f"a size becomes a Python value in {place}, and the trace holds only for the value that it had"
            zero = g.op("Reshape", zero, length)
            g.nodes[-1].name = rule
            zero = g.op("Gather", zero, [0])  # TensorRT must know at build time that there is one element.
        return g.op("Reshape", result, g.op("Add", g.op("Shape", result), zero), allowzero=1)
