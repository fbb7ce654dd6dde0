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
from swin_deploy.static.geometry import plan_windows
from swin_deploy.static.model import StaticSwin
from swin_deploy.static.ranges import trial_sizes
from swin_deploy.values.options import Batch, InputType, Outputs
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import INPUT_NAME, merge_name, stage_name

# Protobuf cannot hold more than 2 GiB.
MAX_WEIGHT_BYTES = 2_000_000_000
# The oldest that knows each opset, so that old runtimes load the file.
_IR_VERSIONS = {17: 8, 19: 9}


def signature_of(model: StaticSwin, batch: Batch, outputs: Outputs, input_type: InputType) -> Signature:
    """The input and outputs that the graph will have."""
    spec, shapes = model.spec, dict[str, tuple[int, ...]]()
    if outputs == "features":
        for i, (windows, _) in enumerate(plan_windows(spec, model.size)):
            shapes[stage_name(i)] = (spec.stages[i].width, *windows.grid)
    elif spec.classes:
        shapes["logits"] = (spec.classes,)
    else:
        raise InputError("The checkpoint has no linear head, so it has no logits. Use --outputs features.")
    trials = trial_sizes(spec, model.sizes) if model.sizes else ()
    return Signature(input_type, spec.channels, model.size, batch, shapes, model.sizes, trials)


def emit(layers: FloatLayers, signature: Signature, opset: int = 17) -> ModelProto:
    """Write the model. The output of the stem, of each block and of each merge carries its name."""
    model, spec = layers.model, layers.spec
    g = Graph("stem")
    x = layers.windows.stem(g, _pixels(g, model, signature), model, lambda pixels: layers.embed(g, pixels))
    if "position" in model.weights:
        x = g.op("Add", x, layers.windows.position(g, model.weights["position"]))
    x = g.rename(x, "stem")
    for i, blocks in enumerate(model.stages):
        stream = [x]
        for block in blocks:
            g.scope = block.name
            stream.append(layers.attention(g, x, block))
            stream.append(x := g.rename(layers.mlp(g, stream[-1], block), block.name))
        # Told that these have one shape, ONNX Runtime fuses and reuses their buffers as it does for a fixed size.
        for value in map(g.value, stream if signature.sizes else ()):
            value.dtype = ir.DataType.FLOAT
            value.shape = ir.Shape([_batch(signature), f"{stage_name(i)}_tokens", blocks[0].stage.width])
        if (name := stage_name(i)) in signature.outputs:
            g.scope = name
            y = g.op("Transpose", layers.norm(g, x, f"{name}.norm", spec.outer_eps), perm=[0, 2, 1])
            g.rename(layers.windows.as_map(g, y, blocks[0]), name)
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
    """The normalised image. Padding comes after this, as it does in the source."""
    x = INPUT_NAME
    if signature.input_type == "uint8":
        # TensorRT accepts uint8 only as the input of a Cast.
        x = g.op("Transpose", g.op("Cast", x, to=ir.DataType.FLOAT), perm=[0, 3, 1, 2], tag=KEEP_FP32)
        settings = model.spec.preprocessing
        mean, std = (255 * np.array(part, np.float32)[:, None, None] for part in (settings.mean, settings.std))
        x = g.op("Div", g.op("Sub", x, mean, tag=KEEP_FP32), std, tag=KEEP_FP32)
    return x


def _batch(signature: Signature) -> int | str:
    return signature.batch.min if signature.batch.fixed else "batch"


def _shape(signature: Signature, name: str) -> ir.Shape:
    sides = (side if name == INPUT_NAME else f"{name}_{side}" for side in ("height", "width"))
    return ir.Shape([_batch(signature), *(length or next(sides) for length in signature.declared(name))])


def check_fits_one_file(size: int) -> None:
    if size > MAX_WEIGHT_BYTES:
        raise InputError(
            f"The FP32 graph would hold {size / 1e9:.1f} GB, and one ONNX file is limited to 2 GB. "
            "Use a smaller model or window."
        )


def _assemble(g: Graph, layers: FloatLayers, signature: Signature, opset: int) -> ModelProto:
    check_fits_one_file(sum(array.nbytes for array in g.parameters.values()))
    pixels = g.value(INPUT_NAME)
    pixels.dtype = ir.DataType.from_numpy(np.dtype(signature.input_type))
    pixels.shape = _shape(signature, INPUT_NAME)
    for name in signature.outputs:
        g.value(name).dtype, g.value(name).shape = ir.DataType.FLOAT, _shape(signature, name)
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
