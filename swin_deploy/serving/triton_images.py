"""The images model: a Triton Python model that takes encoded images. It can be imported only inside Triton."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.store import read_document
from swin_deploy.errors import InputError, SwinDeployError, UnavailableError
from swin_deploy.runners.base import Runner
from swin_deploy.serving.rows import row_of, vector_names
from swin_deploy.serving.triton_config import class_outputs
from swin_deploy.values.spec import INPUT_NAME, Array, Arrays

_ELEMENTS = {"STRING": object, "INT32": np.int32, "FP32": np.float32}


class _Served(Runner):
    """A runner that calls another model of the same Triton server. Its `path` is that model's name."""

    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        names = list(self.manifest.signature.outputs)
        response = backend.InferenceRequest(
            model_name=self.path,
            requested_output_names=names,
            inputs=[backend.Tensor(INPUT_NAME, pixel_values)],
            preferred_memory=backend.PreferredMemory(backend.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise UnavailableError(f"The model {self.path} failed: {response.error().message()}")
        return {name: backend.get_output_tensor_by_name(response, name).as_numpy().copy() for name in names}

    def close(self) -> None:
        """The server owns the model."""


class TritonPythonModel:
    """The class that Triton's Python backend loads. It decodes images, calls the bundle's model, and ranks classes."""

    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        manifest = Manifest.from_document(read_document(Path(arguments["model_repository"])))
        self._runner = _Served(manifest, parameters["model"]["string_value"])
        self._top = int(parameters["top"]["string_value"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        images = backend.get_input_tensor_by_name(request, "image").as_numpy()
        try:
            results = self._score([bytes(image) for image in images])
        except SwinDeployError as error:
            code = backend.TritonError.INVALID_ARG if isinstance(error, InputError) else backend.TritonError.INTERNAL
            return backend.InferenceResponse(error=backend.TritonError(str(error), code))
        return backend.InferenceResponse([backend.Tensor(name, array) for name, array in results.items()])

    def _score(self, images: list[bytes]) -> Arrays:
        """A response has no place for an error row, so one image that cannot be scored fails its request."""
        manifest = self._runner.manifest
        outputs = self._runner.predict(images)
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
