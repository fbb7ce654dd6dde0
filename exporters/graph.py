"""The whole model as an ONNX graph.

The graph is written straight from the static Swin. Nothing is traced, so the opset is exact, no shape
arithmetic appears, and the cost does not depend on the image size.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

from swin_deploy.errors import InputError
from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.layers import KEEP_FP32, FloatLayers
from swin_deploy.static.model import StaticSwin
from swin_deploy.values.options import Batch, InputType, Outputs
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import INPUT_NAME, merge_name, stage_name

# Protobuf cannot hold more than 2 GiB.
MAX_WEIGHT_BYTES = 2_000_000_000
# The oldest that knows each opset, so that old runtimes load the file.
_IR_VERSIONS = {17: 8, 19: 9}


def signature_of(model: StaticSwin, batch: Batch, outputs: Outputs, input_type: InputType) -> Signature:
    """The input and outputs that the graph will have."""
    if outputs == "features":
        firsts = [blocks[0] for blocks in model.stages]
        shapes = {stage_name(i): (block.stage.width, *block.windows.grid) for i, block in enumerate(firsts)}
        return Signature(input_type, model.spec.channels, model.size, batch, dict(shapes))
    if not model.spec.classes:
        raise InputError("The checkpoint has no linear head, so it has no logits. Use --outputs features.")
    return Signature(input_type, model.spec.channels, model.size, batch, {"logits": (model.spec.classes,)})


def emit(layers: FloatLayers, signature: Signature, opset: int = 17) -> ModelProto:
    """Write the model. The output of the stem, of each block and of each merge carries its name."""
    model, spec = layers.model, layers.spec
    g = Graph("stem")
    x = layers.embed(g, _pixels(g, model, signature))
    if "position" in model.weights:
        x = g.op("Add", x, layers.weight(g, "position"))
    x = g.rename(x, "stem")
    for i, blocks in enumerate(model.stages):
        for block in blocks:
            g.scope = block.name
            x = g.rename(layers.mlp(g, layers.attention(g, x, block), block), block.name)
        if (name := stage_name(i)) in signature.outputs:
            g.scope = name
            y = g.op("Transpose", layers.norm(g, x, f"{name}.norm", spec.outer_eps), perm=[0, 2, 1])
            g.rename(g.op("Reshape", y, [-1, *signature.outputs[name]]), name)
        if i + 1 < len(model.stages):
            g.scope = merge_name(i)
            x = g.rename(layers.merge(g, x, g.scope, blocks[0].windows.grid, blocks[0].stage.width), g.scope)
    if "logits" in signature.outputs:
        g.scope = "head"
        x = layers.norm(g, x, "norm", spec.eps)
        pool = {"average": "ReduceMean", "max": "ReduceMax"}[spec.pooling]
        # The axes became an input at opset 18.
        x = g.op(pool, x, axes=[1], keepdims=0) if opset < 18 else g.op(pool, x, [1], keepdims=0)
        if spec.neck == "batch":
            x = g.op("Mul", g.op("Sub", x, layers.weight(g, "neck.mean")), layers.weight(g, "neck.weight"))
            x = g.op("Add", x, layers.weight(g, "neck.bias"))
        else:
            x = layers.norm(g, x, "neck", spec.neck_eps)
        g.rename(layers.dense(g, x, "head", model.weights["head.weight"], model.weights.get("head.bias")), "logits")
    return _assemble(g, layers, signature, opset)


def _pixels(g: Graph, model: StaticSwin, signature: Signature) -> str:
    """The normalised image in whole patches. Padding follows normalisation, as it does in the source."""
    x = INPUT_NAME
    if signature.input_type == "uint8":
        # TensorRT accepts uint8 only as the input of a Cast.
        x = g.op("Transpose", g.op("Cast", x, to=ir.DataType.FLOAT), perm=[0, 3, 1, 2], tag=KEEP_FP32)
        settings = model.spec.preprocessing
        mean, std = (255 * np.array(part, np.float32)[:, None, None] for part in (settings.mean, settings.std))
        x = g.op("Div", g.op("Sub", x, mean, tag=KEEP_FP32), std, tag=KEEP_FP32)
    grid = model.stages[0][0].windows.grid
    missing = [max(count * model.spec.patch - side, 0) for count, side in zip(grid, model.size, strict=True)]
    return g.op("Pad", x, [0, 0, 0, 0, 0, 0, *missing]) if any(missing) else x


def check_fits_one_file(size: int) -> None:
    if size > MAX_WEIGHT_BYTES:
        raise InputError(
            f"The FP32 graph would hold {size / 1e9:.1f} GB, and one ONNX file is limited to 2 GB. "
            "Use a smaller model or window."
        )


def _assemble(g: Graph, layers: FloatLayers, signature: Signature, opset: int) -> ModelProto:
    check_fits_one_file(sum(array.nbytes for array in g.parameters.values()))
    batch = signature.batch.min if signature.batch.fixed else "batch"
    pixels = g.value(INPUT_NAME)
    pixels.dtype = ir.DataType.from_numpy(np.dtype(signature.input_type))
    pixels.shape = ir.Shape([batch, *signature.input_shape])
    for name, shape in signature.outputs.items():
        g.value(name).dtype, g.value(name).shape = ir.DataType.FLOAT, ir.Shape([batch, *shape])
    for name, array in g.parameters.items():
        g.value(name).const_value = ir.tensor(array, name=name)
    functions = list(layers.functions.values())
    graph = ir.Graph(
        [pixels],
        list(map(g.value, signature.outputs)),
        nodes=g.nodes,
        initializers=list(map(g.value, g.parameters)),
        opset_imports={"": opset} | {function.domain: 1 for function in functions},
        name="swin",
    )
    return ir.to_proto(
        ir.Model(graph, ir_version=_IR_VERSIONS[opset], producer_name="swin-deploy", functions=functions)
    )
