"""The images model: a Triton Python model that takes encoded images. It can be imported only inside Triton."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.bundle.store import Bundle, read_document, read_tokenizer
from swin_deploy.errors import InputError, SwinDeployError, UnavailableError
from swin_deploy.images.opening import Source
from swin_deploy.images.trimaps import paired
from swin_deploy.serving.predict.rows import row_of, vector_names
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.serving.triton_config import class_outputs, outputs_for_images, scalars, task_options
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.options import ResultOptions

_ELEMENTS = {"STRING": object, "INT32": np.int32, "FP32": np.float32}


class _Served(Runner):
    """A runner that calls another model of the same Triton server. Its `path` is that model's name."""

    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        return self._fetch(outputs_for_images(self.manifest), {INPUT_NAME: pixel_values, **inputs})

    def _fetch(self, names: Sequence[str], feeds: Arrays) -> Arrays:
        response = backend.InferenceRequest(
            model_name=self.path,
            requested_output_names=list(names),
            inputs=[backend.Tensor(name, np.atleast_1d(array)) for name, array in feeds.items()],
            preferred_memory=backend.PreferredMemory(backend.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise UnavailableError(f"The model {self.path} failed: {response.error().message()}")
        return self.arrays({name: backend.get_output_tensor_by_name(response, name) for name in names})

    def arrays(self, tensors: dict[str, Any]) -> Arrays:
        """Copies of the tensors that are there. A scalar loses the axis that it has in Triton."""
        arrays = {name: tensor.as_numpy().copy() for name, tensor in tensors.items() if tensor is not None}
        return arrays | {name: arrays[name].reshape(()) for name in scalars(self.manifest) if name in arrays}

    def close(self) -> None:
        """The server owns the model."""


class TritonPythonModel:
    """The class that Triton's Python backend loads. It decodes images, calls the bundle's model, and decodes that."""

    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        folder = Path(arguments["model_repository"])
        bundle = Bundle(folder, Manifest.from_document(read_document(folder)))
        self._runner = _Served(bundle.manifest, parameters["model"]["string_value"], read_examples(bundle))
        self._runner.tokenizer = read_tokenizer(bundle)
        if (engine := bundle.manifest.engine) and engine.small_scores:
            self._runner.enlargement = bundle.manifest.enlargement
        self._top = int(parameters["top"]["string_value"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        manifest = self._runner.manifest
        tensors = {name: backend.get_input_tensor_by_name(request, name) for name in manifest.signature.inputs}
        inputs = self._runner.arrays(tensors)
        try:
            images = self._images(request)
            results = self._finish(images, inputs, request) if manifest.decoding else self._score(images, inputs)
        except SwinDeployError as error:
            code = backend.TritonError.INVALID_ARG if isinstance(error, InputError) else backend.TritonError.INTERNAL
            return backend.InferenceResponse(error=backend.TritonError(str(error), code))
        return backend.InferenceResponse([backend.Tensor(name, array) for name, array in results.items()])

    def _images(self, request: Any) -> list[Source]:
        def files(name: str) -> list[Source]:
            return [bytes(file) for file in backend.get_input_tensor_by_name(request, name).as_numpy()]

        return paired(files("image"), files("trimap")) if self._runner.manifest.preprocessing.trimap else files("image")

    def _finish(self, images: list[Source], inputs: Arrays, request: Any) -> Arrays:
        """For each image, its row as JSON and, if the task makes a map, the file that `predict --save` would write."""
        manifest = self._runner.manifest
        keywords = {}
        for name in task_options(manifest):
            if (tensor := backend.get_input_tensor_by_name(request, name)) is not None:
                keywords[name] = tensor.as_numpy().item()
        finisher = self._runner.finisher(len(images), ResultOptions.take(keywords), inputs)
        task = finisher.task
        rows = []
        files = []
        for finished in finisher.run((image, f"at index {index}") for index, image in enumerate(images)):
            if finished.error:
                raise InputError(f"Cannot score the image at index {finished.position}. {finished.error}")
            rows.append(finished.result.to_json().encode())
            if task.is_dense:
                files.append(finished.result.to_bytes())
        results = {"result": np.array(rows, object)}
        if task.is_dense:
            results["file"] = np.array(files, object)
        return results

    def _score(self, images: list[Source], inputs: Arrays) -> Arrays:
        """A response has no place for an error row, so one image that cannot be scored fails its request."""
        manifest = self._runner.manifest
        outputs = self._runner.predict(images, **inputs)
        rows = [row_of(manifest, outputs, index, self._top) for index in range(len(images))]
        for index, row in enumerate(rows):
            if "error" in row:
                raise InputError(f"Cannot score the image at index {index}. {row['error']}")
        results = {name: outputs[name] for name in vector_names(manifest)}
        for key, element in class_outputs(manifest).items():
            values = [[entry[key] for entry in row["classes"]] for row in rows]
            if element == "STRING":
                values = [[text.encode(errors="replace") for text in row] for row in values]
            results[key] = np.array(values, _ELEMENTS[element])
        return results
