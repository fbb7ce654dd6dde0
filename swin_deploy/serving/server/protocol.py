"""The Open Inference Protocol on a graph's own tensors, with Triton's extension for binary ones.

Names, types and shapes are those of the model that `swin-deploy triton` writes, so one client suits both.
"""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.errors import InputError, first_line
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.server.limits import MIB, ServerLimits, WorkingMemory, too_large
from swin_deploy.serving.server.replies import BINARY, Reply
from swin_deploy.serving.triton_config import batches, element_type
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.version import VERSION

HEADER_LENGTH = "Inference-Header-Content-Length"
MODEL_VERSION = "1"
SERVER = {"name": "swin-deploy", "version": VERSION, "extensions": ["binary_tensor_data"]}
_PLATFORMS = {"onnxruntime": "onnxruntime_onnx", "tensorrt": "tensorrt_plan"}
# As Python's objects, a byte of JSON takes up to this many, and a number on its way to JSON takes this many.
_PARSED_BYTES = 24
_NUMBER_BYTES = 56


class _Parameters(BaseModel):
    """Any other parameter of a tensor, such as shared memory, would change its meaning, and is refused."""

    model_config = ConfigDict(extra="forbid")
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    content_type: str | None = None


class _Input(BaseModel):
    name: str
    shape: list[NonNegativeInt] = Field(max_length=32, fail_fast=True)
    datatype: str
    data: Any = None
    parameters: _Parameters | None = None


class _Output(BaseModel):
    name: str
    parameters: _Parameters | None = None


class _Request(BaseModel):
    id: str | None = None
    inputs: list[_Input] = Field(fail_fast=True)
    outputs: list[_Output] | None = Field(None, fail_fast=True)
    parameters: dict[str, Any] | None = None


def model_metadata(name: str, manifest: Manifest) -> dict[str, Any]:
    signature = manifest.signature

    def tensor(tensor_name: str) -> dict[str, Any]:
        port = signature.port(tensor_name)
        shape = [-1 if length is None else length for length in port.shape]
        if port.batched:
            shape.insert(0, signature.batch.min if signature.batch.fixed else -1)
        if _gains_an_axis(manifest, tensor_name):
            shape.append(1)
        return {"name": tensor_name, "datatype": element_type(port.dtype), "shape": shape}

    return {
        "name": name,
        "versions": [MODEL_VERSION],
        "platform": _PLATFORMS[manifest.backend],
        "inputs": [tensor(each) for each in (INPUT_NAME, *signature.inputs)],
        "outputs": [tensor(each) for each in signature.outputs],
    }


def infer(
    runner: Runner, name: str, body: bytes, header_length: str | None, limits: ServerLimits, memory: WorkingMemory
) -> Reply:
    """`header_length` says where the JSON ends, if binary tensors follow it."""
    manifest = runner.manifest
    length = _json_length(header_length, len(body))
    with memory.taken(_PARSED_BYTES * length):
        request = _parsed(body[:length])
        feeds = _feeds(request, memoryview(body)[length:], manifest)
        request.inputs.clear()
    is_binary = _wanted_outputs(request, manifest)
    pixel_values = feeds.pop(INPUT_NAME)
    manifest.check_inputs(feeds)
    defaults = manifest.signature.repeated(runner.default_inputs, len(manifest.signature.checked(pixel_values)))
    outputs = runner.run_graph(pixel_values, **defaults | feeds)

    needed = sum(outputs[each].nbytes if is_binary[each] else _NUMBER_BYTES * outputs[each].size for each in is_binary)
    if needed > limits.max_result_mib * MIB:
        raise too_large(
            f"These outputs would need {math.ceil(needed / MIB):,} MiB, and the limit is {limits.max_result_mib:,}. "
            "Ask for fewer, or for binary ones, or raise --max-result-mib."
        )
    document = {"model_name": name, "model_version": MODEL_VERSION} | ({"id": request.id} if request.id else {})
    with memory.taken(needed):
        return _reply(document, outputs, is_binary, manifest)


def _gains_an_axis(manifest: Manifest, name: str) -> bool:
    """In Triton, a scalar travels as a vector of length 1. So does each image's single number, where it batches."""
    port = manifest.signature.port(name)
    return not port.shape and (not port.batched or batches(manifest))


def _json_length(stated: str | None, total: int) -> int:
    if stated is None:
        return total
    if not (stated.isascii() and stated.isdigit() and len(stated) < 20 and 0 < int(stated) <= total):
        raise InputError(f"{HEADER_LENGTH} is {stated!r}. Give the length of the JSON that starts the body.")
    return int(stated)


def _parsed(text: bytes) -> _Request:
    try:
        return _Request.model_validate(json.loads(text))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        place = ".".join(map(str, problem["loc"])) or "the body"
        reason = "this server does not have that feature" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise InputError(f"The inference request is wrong at {place}: {reason}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not JSON ({first_line(error)}). Send an image to /predict instead.") from None


def _feeds(request: _Request, binary: memoryview, manifest: Manifest) -> Arrays:
    names = (INPUT_NAME, *manifest.signature.inputs)
    feeds = {}
    for tensor in request.inputs:
        if tensor.name not in names or tensor.name in feeds:
            raise InputError(f"The input {tensor.name} is unknown or repeated. The model takes {', '.join(names)}.")
        port = manifest.signature.port(tensor.name)
        if tensor.datatype != element_type(port.dtype):
            raise InputError(f"{tensor.name} is {tensor.datatype}, and the model takes {element_type(port.dtype)}.")
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if size is None:
            values = _of_json(tensor, np.dtype(port.dtype))
        else:
            values = _of_bytes(tensor, np.dtype(port.dtype), binary[:size], size)
            binary = binary[size:]
        if not values.size or values.size != math.prod(tensor.shape):
            raise InputError(f"{tensor.name} has the shape {tensor.shape} and {values.size} values. Make them agree.")
        has_spare_axis = not port.shape and len(tensor.shape) == port.batched + 1 and tensor.shape[-1] == 1
        feeds[tensor.name] = values.reshape(tensor.shape[:-1] if has_spare_axis else tensor.shape)
    if binary:
        raise InputError(f"{len(binary)} bytes follow the last tensor. Check each binary_data_size.")
    if INPUT_NAME not in feeds:
        raise InputError(f"The input {INPUT_NAME} is missing. The model takes {', '.join(names)}.")
    return feeds


def _of_bytes(tensor: _Input, dtype: np.dtype[Any], content: memoryview, size: int) -> Array:
    if tensor.data is not None:
        raise InputError(f"{tensor.name} has both data and a binary_data_size. Give one of them.")
    if len(content) != size or size % dtype.itemsize:
        raise InputError(f"{tensor.name} states {size} bytes of {tensor.datatype}, and {len(content)} were sent.")
    if dtype.kind == "b":
        return np.frombuffer(content, np.uint8) != 0
    return np.require(np.frombuffer(content, dtype), requirements="A")  # The JSON before it has any length.


def _of_json(tensor: _Input, dtype: np.dtype[Any]) -> Array:
    """The values may be flat or nested. They are first kept as objects, as one long text would widen every element."""
    wrong = InputError(f"The data of {tensor.name} must be a list of {tensor.datatype} values.")
    kinds: dict[str, set[type]] = {"f": {int, float}, "b": {bool}}
    try:
        values = np.array(tensor.data, object).ravel()
        if not set(map(type, values)) <= kinds.get(dtype.kind, {int}):
            raise wrong
        with np.errstate(over="raise"):
            converted = values.astype(dtype)
    except (ValueError, ArithmeticError):
        raise wrong from None
    if dtype.kind != "f" and not np.array_equal(converted, values):
        raise wrong
    return converted


def _wanted_outputs(request: _Request, manifest: Manifest) -> dict[str, bool]:
    """For each output that is asked for, whether it is to be binary."""
    names = manifest.signature.outputs
    by_default = bool((request.parameters or {}).get("binary_data_output"))
    is_binary = {}
    for output in request.outputs or ():
        if output.name not in names:
            raise InputError(f"There is no output {output.name}. The model gives {', '.join(names)}.")
        own = output.parameters.binary_data if output.parameters else None
        is_binary[output.name] = by_default if own is None else own
    return is_binary or dict.fromkeys(names, by_default)


def _reply(document: dict[str, Any], outputs: Arrays, is_binary: dict[str, bool], manifest: Manifest) -> Reply:
    tensors = []
    contents = []
    for name, binary in is_binary.items():
        array = np.asarray(outputs[name], manifest.signature.port(name).dtype)
        shape = [*array.shape, 1] if _gains_an_axis(manifest, name) else list(array.shape)
        tensor: dict[str, Any] = {"name": name, "datatype": element_type(array.dtype.name), "shape": shape}
        if binary:
            tensor["parameters"] = {"binary_data_size": array.nbytes}
            contents.append(array.ravel().data)
        else:
            tensor["data"] = array.ravel().tolist()
        tensors.append(tensor)
    # Strict JSON has no infinity, but a model's masks do, and the protocol's clients read it.
    text = json.dumps(document | {"outputs": tensors}).encode()
    if not contents:
        return Reply(text)
    return Reply(b"".join([text, *contents]), BINARY, headers={HEADER_LENGTH: str(len(text))})
