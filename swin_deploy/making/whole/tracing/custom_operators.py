"""Refusing a trace with an operator of the model's own, which a `symbolic` method such as those of mmcv writes."""

from __future__ import annotations

import onnx_ir as ir

from swin_deploy.making.parts import placeholders
from swin_deploy.making.parts.from_graph.editor import name_of
from swin_deploy.making.parts.kinds import deformable_convolution
from swin_deploy.making.whole.tracing.trace import untraceable

_KNOWN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft", placeholders.DOMAIN, deformable_convolution.DOMAIN)


def check_no_custom_operator(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if node.domain not in _KNOWN_DOMAINS:
            path = name_of(node).partition(".")[2]  # The first step is the model itself.
            raise untraceable(path, f"it uses the custom operator {node.domain}::{node.op_type}")
