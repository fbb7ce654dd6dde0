"""The node that holds the place of a part, or of a submodule's parts, in the surroundings' graph.

Its attribute `roles` names its inputs. A submodule's has no such attribute: it takes its input and that map's rows and
columns, as two int64s, and gives its result as tokens, and optionally the rows and columns of that.
"""

from __future__ import annotations

import onnx_ir as ir

DOMAIN = "ai.swin_deploy.placeholder"
OPERATOR = "Part"
# The attribute that holds the name of the part or the submodule.
NAME = "part"


def placeholders(graph: ir.Graph) -> dict[str, ir.Node]:
    """By their names, in the graph's order."""
    return {node.attributes[NAME].as_string(): node for node in graph if node.domain == DOMAIN}


def placeholder(name: str, inputs: dict[str, ir.Value]) -> ir.Node:
    return ir.node(OPERATOR, list(inputs.values()), {NAME: name, "roles": list(inputs)}, domain=DOMAIN)


def inputs_of(node: ir.Node) -> dict[str, ir.Value]:
    roles = node.attributes.get_strings("roles", ("x", "grid"))
    return {role: value for role, value in zip(roles, node.inputs, strict=True) if value}
