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
from swin_deploy.static.size_range import trial_sizes
from swin_deploy.values.options import Batch, InputType, Outputs, parse_outputs
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import INPUT_NAME, Preprocessing, merge_name, stage_name

# Protobuf cannot hold more than 2 GiB.
MAX_WEIGHT_BYTES = 2_000_000_000
# The oldest that knows each opset, so that old runtimes load the file.
IR_VERSIONS = {17: 8, 18: 8, 19: 9, 20: 9}


def signature_of(model: StaticSwin, batch: Batch, outputs: Outputs, input_type: InputType) -> Signature:
    """The input and outputs that the graph will have."""
    spec, shapes, kinds = model.spec, dict[str, tuple[int, ...]](), parse_outputs(outputs)
    if "logits" in kinds:
        if not spec.classes:
            raise InputError("The checkpoint has no linear head, so it has no logits. Use --outputs features.")
        shapes["logits"] = (spec.classes,)
    if "embedding" in kinds:
        shapes["embedding"] = (spec.stages[-1].width,)
    if "features" in kinds:
        for i, (windows, _) in enumerate(plan_windows(spec, model.size)):
            shapes[stage_name(i)] = (spec.stages[i].width, *windows.grid)
    trials = trial_sizes(spec, model.sizes) if model.sizes else ()
    return Signature(input_type, spec.channels, model.size, batch, shapes, model.sizes, trials)


def emit(layers: FloatLayers, signature: Signature, opset: int = 17) -> ModelProto:
    """Write the model. The output of the stem, of each block and of each merge carries its name."""
    model, spec = layers.model, layers.spec
    g = Graph("stem", opset)
    x = layers.windows.stem(
        g, normalised(g, signature, spec.preprocessing), model, lambda pixels: layers.embed(g, pixels)
    )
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
    g.scope = "head"

    def pooled(norm: str, eps: float) -> str:
        y, pool = layers.norm(g, x, norm, eps), {"average": "ReduceMean", "max": "ReduceMax"}[spec.pooling]
        return g.reduce(pool, y, 1, keepdims=0)

    if "embedding" in signature.outputs:
        g.rename(pooled(*spec.embedding_norm(model.weights)), "embedding")
    if "logits" in signature.outputs:
        x = pooled("norm", spec.eps)
        if spec.neck == "batch":
            x = g.op("Mul", g.op("Sub", x, layers.weight(g, "neck.mean")), layers.weight(g, "neck.weight"))
            x = g.op("Add", x, layers.weight(g, "neck.bias"))
        else:
            x = layers.norm(g, x, "neck", spec.neck_eps)
        g.rename(layers.dense(g, x, "head", model.weights["head.weight"], model.weights.get("head.bias")), "logits")
    return _assemble(g, layers, signature, opset)


def normalised(g: Graph, signature: Signature, settings: Preprocessing) -> str:
    """The normalised image. Padding comes after this, as it does in the source."""
    x = INPUT_NAME
    if signature.input_type == "uint8":
        # TensorRT accepts uint8 only as the input of a Cast.
        x = g.op("Transpose", g.op("Cast", x, to=ir.DataType.FLOAT), perm=[0, 3, 1, 2], tag=KEEP_FP32)
        mean, std = (255 * np.array(part, np.float32)[:, None, None] for part in (settings.mean, settings.std))
        x = g.op("Div", g.op("Sub", x, mean, tag=KEEP_FP32), std, tag=KEEP_FP32)
    return x


def _batch(signature: Signature) -> int | str:
    return signature.batch.min if signature.batch.fixed else "batch"


def declare(value: ir.Value, signature: Signature, name: str) -> None:
    """Give an input or an output its type and shape."""
    port = signature.port(name)
    axes = ("height", "width") if name == INPUT_NAME or not signature.whole else range(len(port.shape))
    free = (str(axis) if name == INPUT_NAME else f"{name}_{axis}" for axis in axes)
    value.dtype = ir.DataType.from_numpy(np.dtype(port.dtype))
    value.shape = ir.Shape([_batch(signature)] * port.batched + [next(free) if n is None else n for n in port.shape])


def check_fits_one_file(size: int) -> None:
    if size > MAX_WEIGHT_BYTES:
        raise InputError(
            f"The FP32 graph would hold {size / 1e9:.1f} GB, and one ONNX file is limited to 2 GB. "
            "Use a smaller model or window."
        )


def _assemble(g: Graph, layers: FloatLayers, signature: Signature, opset: int) -> ModelProto:
    check_fits_one_file(sum(array.nbytes for array in g.parameters.values()))
    for name in (INPUT_NAME, *signature.outputs):
        declare(g.value(name), signature, name)
    for name, array in g.parameters.items():
        g.value(name).const_value = ir.tensor(array, name=name)
    functions = list(layers.functions.values())
    graph = ir.Graph(
        [g.value(INPUT_NAME)],
        list(map(g.value, signature.outputs)),
        nodes=g.nodes,
        initializers=list(map(g.value, g.parameters)),
        opset_imports={"": opset} | {function.domain: 1 for function in functions},
        name="swin",
    )
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSIONS[opset], producer_name="swin-deploy", functions=functions))
