"""Running part of a graph on one image at a time.

It applies where an operator looks at its whole input, as DynamicQuantizeLinear does, and would otherwise tie a
row's result to its batch mates. It also keeps a large batch's activations in cache.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from swin_deploy.exporters.builder import Graph


def per_image(g: Graph, x: str, write: Callable[[str], str]) -> str:
    """Put the nodes that derive tokens from `x` in a Scan. The rest stay outside, where they fold at load."""
    start = len(g.nodes)
    image = f"{x}/image"
    result = write(image)
    derived = {g.value(image)}
    inside = []
    for node in g.take_nodes_from(start):
        if derived.isdisjoint(node.inputs):
            g.nodes.append(node)
        else:
            derived.update(node.outputs)
            inside.append(node)
    g.value(image).dtype = g.value(result).dtype = ir.DataType.FLOAT
    # ONNX Runtime needs the result's rank, and cannot infer it behind a fused node.
    g.value(result).shape = ir.Shape([None] * 3)
    body = ir.Graph([g.value(image)], [g.value(result)], nodes=inside, name="image")
    return g.op("Squeeze", g.op("Scan", g.op("Unsqueeze", x, [1]), body=body, num_scan_inputs=1), [1])
