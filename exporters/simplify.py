"""Simplification, and the checks that every graph must pass."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxsim
from onnx_ir.passes.common import ShapeInferencePass

from swin_deploy.errors import InputError, first_line
from swin_deploy.exporters import metadata
from swin_deploy.exporters.graph_file import GraphFile
from swin_deploy.support.quiet import silenced

# The Gemm rewrite adds two reshapes to every layer, and the QKV one undoes a deliberate choice. The softmax one,
# for windows of one token, writes the batch size into a constant. The one for reductions keeps an axis that the
# first of them drops, and the one for pools miscounts their windows in `ceil_mode`.
_UNWANTED = [
    "fuse_pad_into_pool",
    "fuse_consecutive_reduce",
    "eliminate_nop_softmax",
    "fuse_matmul_add_bias_into_gemm",
    "fuse_matmul_add_bias_into_gemm_batched",
    "fuse_qkv",
]
_LEAST_WEIGHT_VALUES = 2**14
_SHAPE_LOGIC = {"Shape", "Range", "Where", "ScatterND"}


def simplify(model: ir.Model) -> ir.Model:
    """Drop no-op nodes and record every tensor's shape.

    Constant folding is off: the only constants left to fold are the masks, which would grow with the
    image, and the dequantised weights.
    """
    copy = model.clone()
    weights = _take_out_weights(copy.graph)
    result = _through_onnxsim(copy, skip_constant_folding=True)
    _put_back_weights(result.graph, weights)
    return result


def _take_out_weights(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """Turn the large weights into inputs of the graph, as onnxsim would copy them several times."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.size >= _LEAST_WEIGHT_VALUES:
            weights[name] = tensor
            del graph.initializers[name]
            value.const_value = None
            value.dtype = tensor.dtype
            value.shape = ir.Shape(tensor.shape.numpy())
            graph.inputs.append(value)
    return weights


def _put_back_weights(graph: ir.Graph, weights: dict[str, ir.TensorProtocol]) -> None:
    for value in list(graph.inputs):
        if value.name in weights:
            graph.inputs.remove(value)
            value.const_value = weights[value.name]
            graph.register_initializer(value)


def fold(model: ir.Model) -> ir.Model:
    """As `simplify`, for a trace: its constants fold, unless the result would be large."""
    with silenced(2):  # It warns of every node behind one that it chose not to fold.
        folded = _through_onnxsim(model, tensor_size_threshold="32MB")
    _own_their_memory(folded)
    return folded


def with_shapes(model: ir.Model) -> ir.Model:
    """Record every tensor's type and shape. No node changes, and no weight is copied."""
    return ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model).model


def _through_onnxsim(model: ir.Model, **options: Any) -> ir.Model:
    """It goes by way of files, as a model that is handed over in memory is held several times over."""
    file = GraphFile(model)
    output = str(file.path.with_name("simplified.onnx"))
    simplified, _ = onnxsim.simplify(str(file.path), output_path=output, skipped_optimizers=_UNWANTED, **options)
    result = ir.from_proto(simplified)
    metadata.carry_over(model, result)
    return result


def _own_their_memory(model: ir.Model) -> None:
    """A tensor that was read from protobuf keeps that whole message alive, with every weight that has been dropped."""

    def copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.Tensor(np.array(tensor.numpy()), tensor.dtype, name=tensor.name)

    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = copy(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, copy(attribute.as_tensor()))


def save(model: ir.Model, path: Path) -> None:
    """Write the file, after asserting that our own layers hold no shape logic. The model loses its metadata."""
    ours = [node for node in model.graph if not metadata.origin_of(node)]
    for function in model.functions.values():
        ours.extend(node for node in function if not metadata.origin_of(node))
    operators = {node.op_type for node in ir.traversal.RecursiveGraphIterator(ours)}  # type: ignore[arg-type]
    if operators & _SHAPE_LOGIC:
        raise AssertionError(f"our layers hold shape logic: {operators & _SHAPE_LOGIC}")
    has_traced_nodes = any(metadata.origin_of(node) == "traced" for node in model.graph)
    metadata.strip(model)
    ir.save(model, path)
    try:
        check_file(path, model.opset_imports[""])
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        if not has_traced_nodes:
            raise
        raise InputError(
            f"PyTorch's exporter wrote an invalid node for the model ({first_line(error)}). Nothing was published. "
            "Write that step in other operators, in float32."
        ) from error


def check_file(path: Path, opset: int) -> None:
    """Run the full ONNX checker on a file. Assert its opset, and that it defines each operator of ours that it uses."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    written = {entry.domain: entry.version for entry in model.opset_import}
    foreign = {node.domain for node in model.graph.node} - {"", *(function.domain for function in model.functions)}
    if written[""] != opset or foreign:
        raise AssertionError(f"{path} has the opsets {written} and the undefined domains {foreign}")
