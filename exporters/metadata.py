"""The facts that one step of an export leaves on a node for a later step. The saved file has none of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

import onnx_ir as ir

# PyTorch's exporter wrote the node, or it is ours and computes with shapes. Our other nodes have no origin.
Origin = Literal["traced", "geometry"]

_ORIGIN = "swin_deploy.origin"
_KEEP_FP32 = "swin_deploy.keep_fp32"
_ALLOW_FP16 = "swin_deploy.allow_fp16"
_LAYERS = "swin_deploy.layers"


def set_origin(node: ir.Node, origin: Origin) -> None:
    node.metadata_props[_ORIGIN] = origin


def origin_of(node: ir.Node) -> str | None:
    return node.metadata_props.get(_ORIGIN)


def keep_in_fp32(node: ir.Node) -> None:
    """Make the node stay in float32 in an FP16 graph."""
    node.metadata_props[_KEEP_FP32] = "true"


def is_kept_in_fp32(node: ir.Node) -> bool:
    return _KEEP_FP32 in node.metadata_props


def allow_fp16(node: ir.Node) -> None:
    """Let a traced node become FP16 as ours do, even if it reads a tensor that stays in float32."""
    node.metadata_props[_ALLOW_FP16] = "true"


def allows_fp16(node: ir.Node) -> bool:
    return _ALLOW_FP16 in node.metadata_props


def set_layers(node: ir.Node, names: Iterable[str]) -> None:
    """Say which linear layers of the precision plan the node computes."""
    node.metadata_props[_LAYERS] = "\n".join(names)


def layers_of(node: ir.Node) -> list[str]:
    return node.metadata_props.get(_LAYERS, "").splitlines()


def carry_over(source: ir.Model, result: ir.Model) -> None:
    """Give the nodes of `result` their metadata back, after a tool that keeps nodes' names and drops the rest."""
    stored = {(owner, node.name): node.metadata_props for owner, node in _every_node(source) if node.name}
    for owner, node in _every_node(result):
        node.metadata_props.update(stored.get((owner, node.name or ""), {}))


def strip(model: ir.Model) -> None:
    """Remove all metadata, for which the IR versions that we write have no place."""
    for _, node in _every_node(model):
        node.metadata_props.clear()


def _every_node(model: ir.Model) -> Iterator[tuple[str, ir.Node]]:
    """Each node with the name of its function, which is empty for the main graph."""
    for node in model.graph.all_nodes():
        yield "", node
    for function in model.functions.values():
        for node in function.all_nodes():
            yield function.name, node
