"""The graphs that we write, against what ONNX Runtime's CUDA provider can run.

cuda-kernels.json has the types of each of that provider's operators, at opsets 17 and 19. It comes from
`get_all_opkernel_def()` of onnxruntime-gpu 1.32.0, which is also the source of ONNX Runtime's docs/OperatorKernels.md.
"""

import json
import math
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
import pytest

from swin_deploy.calibration.tuning_images import ImageSets
from swin_deploy.images.feed import Feed
from swin_deploy.making.loading import load_model
from swin_deploy.making.pipeline.graphs import write_graphs
from swin_deploy.making.pipeline.request import parse_request
from tests.models import small_swin

KERNELS = json.loads(Path(__file__).with_name("cuda-kernels.json").read_text())
# The inputs that each CUDA kernel reads in host memory.
READ_ON_HOST = {
    "CumSum": [1],
    "Expand": [1],
    "If": [0],
    "Pad": [1, 2, 3],
    "Range": [0, 1, 2],
    "ReduceMax": [1],
    "ReduceMean": [1],
    "ReduceSum": [1],
    "Reshape": [1],
    "Resize": [1, 2, 3],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "Unsqueeze": [1],
}
# ONNX Runtime leaves a node on the host only if its constants have no more values than this.
SMALL = 100
RANGE = "33:40x50:70"
TENSORRT = {"backend": "tensorrt", "engine": "none"}
BUILDS = {
    "fp32 range": (2, {"size": RANGE, "outputs": "logits,features", "input_type": "uint8"}),
    "fp16 range": (1, {"size": RANGE, "precision": "fp16", "opset": 19}),
    "fp16 slices": (2, {"size": (30, 37), "precision": "fp16", "lowering": "slices", "pooling": "max"}),
    "TensorRT fp16": (1, TENSORRT | {"size": (30, 37), "precision": "fp16"}),
    "TensorRT int8 range": (2, TENSORRT | {"size": RANGE, "precision": "int8", "opset": 19}),
}


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def graphs_of(graph):
    branches = (attribute.g for node in nodes_of(graph) for attribute in node.attribute if attribute.HasField("g"))
    return [graph, *branches]


def as_loaded(model):
    """The graph as a session sees it: with its functions inlined, and every tensor's type."""
    return onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model), strict_mode=True)


def unsupported(model):
    """The operators and types that the CUDA provider has no kernel for, or computes wrongly."""
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    types = {}
    for graph in graphs_of(model.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            types[value.name] = value.type.tensor_type.elem_type
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    found = set()
    for node in nodes_of(model.graph):
        if node.op_type == "Constant":
            continue
        kernel = KERNELS.get(node.op_type, {}).get(str(opset))
        if kernel is None:
            found.add(node.op_type)
            continue
        schema = onnx.defs.get_schema(node.op_type, opset)
        for formal, name in (*zip(schema.inputs, node.input, strict=False), (schema.outputs[0], node.output[0])):
            if name and formal.type_str in kernel:
                element = onnx.TensorProto.DataType.Name(types[name]).lower()
                if element not in kernel[formal.type_str].split():
                    found.add(f"{node.op_type} of {element}")
        # The scatter kernels choose their type by its size, so they would add int32 as float.
        if any(attribute.name == "reduction" and attribute.s != b"none" for attribute in node.attribute):
            found.add(f"{node.op_type} with a reduction")
    return found


def waits_for_the_gpu(model):
    """The nodes that read on the host what the GPU computed, by the rule of ONNX Runtime's GetCpuPreferredNodes."""
    constants = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer} | {"": 0}
    on_host = set()
    waiting = []
    for node in nodes_of(model.graph):
        if node.op_type == "Constant":
            constants[node.output[0]] = math.prod(node.attribute[0].t.dims)
            continue
        slots = READ_ON_HOST.get(node.op_type, [])
        sizes = [name for slot, name in enumerate(node.input) if slot in slots and name not in constants]
        if not on_host.issuperset(sizes):
            waiting.append(node.name)
        small = (name in on_host or constants.get(name, math.inf) <= SMALL for name in node.input)
        if node.op_type == "Shape" or (all(small) and not sizes):
            on_host.update(node.output)
    return waiting


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDS)
def test_the_cuda_provider_runs_every_node_and_never_waits_for_a_size(name, photos):
    version, options = BUILDS[name]
    folder = photos / "0" if options.get("precision") == "int8" else None
    request = parse_request(options | {"calibration_data": folder})
    module = small_swin(version, embed_dim=8, depths=[2, 1], always_partition=True)
    model = load_model(module, request.graph, request.overrides, request.recipe, None)
    images = ImageSets.of(Feed.of(None, model.signature, model.preprocessing), folder)
    graph = as_loaded(ir.to_proto(write_graphs(model, request, images).final))
    assert unsupported(graph) == set()
    assert waits_for_the_gpu(graph) == []


def test_both_checks_find_the_faults_of_a_range_from_an_earlier_release():
    graph = as_loaded(onnx.load(Path(__file__).parents[1] / "bundle/released/int8-range/model.onnx"))
    assert unsupported(graph) >= {"ScatterElements with a reduction", "Pad of int32", "DynamicQuantizeLinear"}
    assert len(waits_for_the_gpu(graph)) > 5
