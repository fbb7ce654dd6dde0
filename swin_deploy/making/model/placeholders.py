"""The node that holds a part's place in the surroundings' graph.

Its inputs are the part's input and that map's rows and columns, as two int64s. Its outputs are the part's result, as
tokens, and optionally the rows and columns of that. For one input size the grids are constants that the parts know, and
a placeholder may leave them out.
"""

from __future__ import annotations

import onnx_ir as ir

DOMAIN = "ai.swin_deploy.placeholder"
OPERATOR = "Part"
# The attribute that holds the part's name.
NAME = "part"


def placeholders(graph: ir.Graph) -> dict[str, ir.Node]:
    """By the name of the part, in the graph's order."""
    return {node.attributes[NAME].as_string(): node for node in graph if node.domain == DOMAIN}
