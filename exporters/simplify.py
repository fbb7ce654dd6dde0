"""Simplification, and the checks that every graph must pass."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxsim

from swin_deploy.exporters.ranged import SCOPE
from swin_deploy.support.quiet import silenced
from swin_deploy.values.network import TRACED

# The Gemm rewrite adds two reshapes to every layer, and the QKV one undoes a deliberate choice. The softmax one,
# for windows of one token, writes the batch size into a constant.
_UNWANTED = [
    "eliminate_nop_softmax",
    "fuse_matmul_add_bias_into_gemm",
    "fuse_matmul_add_bias_into_gemm_batched",
    "fuse_qkv",
]
_SHAPE_LOGIC = {"Shape", "Range", "Where", "ScatterND"}


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """Drop no-op nodes and record every tensor's shape.

    Constant folding is off: the only constants left to fold are the masks, which would grow with the
    image, and the dequantised weights.
    """
    simplified, _ = onnxsim.simplify(model, skip_constant_folding=True, skipped_optimizers=_UNWANTED)
    return simplified


def fold(model: onnx.ModelProto) -> onnx.ModelProto:
    """As `simplify`, for a trace: its constants fold, unless the result would be large."""
    with silenced(2):  # It warns of every node behind one that it chose not to fold.
        simplified, _ = onnxsim.simplify(model, skipped_optimizers=_UNWANTED, tensor_size_threshold="32MB")
    return simplified


def check_file(path: Path, opset: int) -> None:
    """Run the full ONNX checker on the written file, and assert its opset and that its blocks are static."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    written = {entry.domain: entry.version for entry in model.opset_import}
    outside = [node for node in model.graph.node if not node.name.startswith((f"{SCOPE}/", TRACED))]
    kinds = _kinds(outside).union(*(_kinds(function.node) for function in model.functions))
    foreign = {node.domain for node in model.graph.node} - {"", *(f.domain for f in model.functions)}
    if written[""] != opset or kinds & _SHAPE_LOGIC or foreign:
        raise AssertionError(f"{path} has opsets {written}, {kinds & _SHAPE_LOGIC} and domains {foreign}")


def _kinds(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The operators in use, inside subgraphs too."""
    inner = (_kinds(item.g.node) for node in nodes for item in node.attribute)
    return {node.op_type for node in nodes}.union(*inner)
