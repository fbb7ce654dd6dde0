"""The text of a Triton model's config.pbtxt."""

from __future__ import annotations

import json
import math

import numpy as np

from swin_deploy.bundle.decoding import PROMPT_INPUTS
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.serving.predict.rows import vector_names
from swin_deploy.serving.runners.batching import LARGE_RUNS_AT_ONCE
from swin_deploy.serving.runners.routes import Route
from swin_deploy.tasks import TASKS

LABELS = "labels.txt"
# Instances of the images model. Each decodes one request at a time, so it takes several to fill a shared batch.
_DECODERS = 2
# The shared memory of one instance for a request's encoded images and the files of its response.
_FILES_MIB = 192
# How many detections a model that gives a varying number is taken to have. It is torchvision's limit.
_MOST_DETECTIONS = 100


def batches(manifest: Manifest) -> bool:
    """Whether Triton may batch requests. Its batcher forms any batch from 1 up, and needs a batch axis everywhere."""
    signature = manifest.signature
    ports = (*signature.inputs.values(), *signature.ports.values())
    return signature.batch.min == 1 < signature.batch.max and all(port.batched for port in ports)


def scalars(manifest: Manifest) -> list[str]:
    """The tensors with no axis at all. Triton's ONNX Runtime backend passes each as a vector of length 1."""
    ports = manifest.signature.inputs | manifest.signature.ports
    return [name for name, port in ports.items() if not port.batched and not port.shape]


def classifies(manifest: Manifest) -> bool:
    """Whether Triton's own classification gives right labels. Without batching, it ranks all rows' scores together."""
    return bool(manifest.labels and manifest.scores) and (batches(manifest) or manifest.signature.batch.max == 1)


def model_config(
    manifest: Manifest,
    name: str,
    route: Route | None,
    library: str | None,
    queue_delay_us: int,
    threads: int | None,
    cuda_graphs: bool = False,
) -> str:
    """The config of the bundle's own model. With no `route`, Triton uses a GPU if it has one."""
    signature = manifest.signature
    batch = signature.batch
    batching = batches(manifest)
    is_engine = route and route.is_engine

    def tensor(kind: str, tensor_name: str) -> str:
        port = signature.port(tensor_name)
        dims = [-1 if length is None else length for length in port.shape]
        if port.batched and not batching:  # When Triton batches, it adds this axis itself.
            dims.insert(0, batch.min if batch.fixed else -1)
        extra = ""
        if not dims and port.batched:  # One number for each image travels as a vector of length 1.
            extra += " reshape { shape: [] }"
        if classifies(manifest) and tensor_name == manifest.scores:
            extra += f' label_filename: "{LABELS}"'
        # TensorRT has no float64, and its parser makes such a tensor float32.
        dtype = "float32" if is_engine and port.dtype == "float64" else port.dtype
        return _tensor(kind, tensor_name, element_type(dtype), dims or [1], extra)

    lines = [
        f'name: "{name}"',
        f'backend: "{manifest.backend}"',
        f"max_batch_size: {batch.max if batching else 0}",
        *(tensor("input", each) for each in (INPUT_NAME, *signature.inputs)),
        *(tensor("output", each) for each in signature.outputs),
    ]
    if manifest.enlargement and manifest.engine and (shape := manifest.engine.small_scores):  # Triton needs them all.
        dims = list(shape[1:] if batching else shape)
        lines.append(_tensor("output", manifest.enlargement.scores, element_type(manifest.enlargement.dtype), dims))
    if batching:
        preferred = ""
        if is_engine:  # The engine is tuned for OPT. Any CUDA graphs are captured for these, and for 1.
            preferred = f" preferred_batch_size: {sorted({batch.opt, batch.max} - {1})}"
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {queue_delay_us}{preferred} }}")
    if route:
        lines.append(f"instance_group {{ count: 1 kind: {'KIND_GPU' if route.on_gpu else 'KIND_CPU'} }}")
    if cuda_graphs:
        lines.append("optimization { cuda { graphs: true } }")
    if not route or (route.on_gpu and not is_engine):  # TF32 would silently cost FP32 products half of their digits.
        cuda = 'name: "cuda" parameters { key: "use_tf32" value: "0" }'
        lines.append(f"optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ {cuda} }} }} }}")
    if threads and not is_engine:
        lines.append(_parameter("intra_op_thread_count", threads))
    if not (signature.one_size or is_engine):  # ONNX Runtime would keep a memory pattern for every size that it sees.
        lines.append(_parameter("enable_mem_pattern", 0))
    if library:
        # Triton passes this path to ONNX Runtime as it is, not relative to the model.
        lines.append(f"model_operations {{ op_library_filename: {json.dumps(library, ensure_ascii=False)} }}")
    return "\n".join(lines) + "\n"


def class_outputs(manifest: Manifest) -> dict[str, str]:
    """The keys of a class that the images model returns, with their types."""
    score = "value" if manifest.task == "regression" else "probability"
    return {"label": "STRING", "index": "INT32", score: "FP32"} if manifest.scores else {}


def task_options(manifest: Manifest) -> dict[str, str]:
    """The optional inputs of a task's images model, with their types. Each is a keyword of `Runner.results`."""
    assert manifest.decoding
    task = TASKS[manifest.task]
    options = {} if task.why_no_tiles else {"tile": "BOOL", "overlap": "INT32"}
    if task.has_threshold:
        options["threshold"] = "FP32"
    if manifest.decoding.form == "phrase-queries":
        options["prompt"] = "STRING"
    return options


def _other_inputs(manifest: Manifest) -> list[str]:
    """The model's inputs besides the image. A request may leave out one that is fixed, or that a prompt gives."""
    optional = manifest.fixed_inputs
    if manifest.decoding and "prompt" in task_options(manifest):
        optional += PROMPT_INPUTS
    lines = []
    for name, port in manifest.signature.inputs.items():
        dims = [-1 if length is None else length for length in port.shape]
        if port.batched:
            dims.insert(0, -1)
        extra = " optional: true" if name in optional else ""
        lines.append(_tensor("input", name, element_type(port.dtype), dims or [1], extra))
    return lines


def _result_tensors(manifest: Manifest) -> list[str]:
    if not manifest.decoding:
        elements = class_outputs(manifest) | dict.fromkeys(vector_names(manifest), "FP32")
        return [_tensor("output", key, element, [-1, -1]) for key, element in elements.items()]
    outputs = ["result", "file"] if TASKS[manifest.task].is_dense else ["result"]
    return [
        *(_tensor("input", key, element, [1], " optional: true") for key, element in task_options(manifest).items()),
        *(_tensor("output", key, "STRING", [-1]) for key in outputs),
    ]


def images_config(manifest: Manifest, name: str, inner: str, top: int) -> str:
    """The config of the images model, which decodes images and calls the model named `inner`."""
    lines = [
        f'name: "{name}"',
        'backend: "python"',
        "max_batch_size: 0",
        _tensor("input", "image", "STRING", [-1]),
        *([_tensor("input", "trimap", "STRING", [-1])] if manifest.preprocessing.trimap else []),
        *_other_inputs(manifest),
        *_result_tensors(manifest),
        f"instance_group {{ count: {_DECODERS} kind: KIND_CPU }}",
        _parameter("model", inner),
        _parameter("top", top),
    ]
    return "\n".join(lines) + "\n"


def outputs_for_images(manifest: Manifest) -> list[str]:
    """The outputs of the bundle's model that the images model reads."""
    return list(manifest.decoding.outputs.values() if manifest.decoding else manifest.signature.outputs)


def shared_memory_mib(manifest: Manifest) -> int:
    """What the images model needs in /dev/shm, through which Triton passes it every tensor."""
    signature = manifest.signature
    bytes_per_image = 0
    for name in (INPUT_NAME, *signature.inputs, *outputs_for_images(manifest)):
        port = signature.port(name)
        shape = signature.outputs.get(name) or signature.input_shapes((1, *signature.input_shape)).get(name, ())
        if name in signature.outputs and signature.is_ragged(name) and port.shape[0] is None:
            shape = (max(shape[0], _MOST_DETECTIONS), *shape[1:])
        bytes_per_image += math.prod(shape) * np.dtype(port.dtype).itemsize
    # A batch has no more pixels than one of `bulk` images at OPT, unless the smallest batch has more.
    images = max(signature.bulk, signature.batch.min * math.prod(signature.largest_size) / math.prod(signature.size))
    tensors_mib = LARGE_RUNS_AT_ONCE * images * bytes_per_image / 2**20
    return _DECODERS * (_FILES_MIB + 64 * math.ceil(tensors_mib / 64))


def element_type(dtype: str) -> str:
    """What Triton and its protocol call one of NumPy's types."""
    return dtype.upper().replace("FLOAT", "FP")


def _tensor(kind: str, name: str, element: str, dims: list[int], extra: str = "") -> str:
    return f"{kind} {{ name: {json.dumps(name, ensure_ascii=False)} data_type: TYPE_{element} dims: {dims}{extra} }}"


def _parameter(key: str, value: object) -> str:
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
