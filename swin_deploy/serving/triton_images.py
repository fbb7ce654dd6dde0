"""The model for Triton's Python backend that takes encoded images. It imports only inside that backend."""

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
    """Another model of the same server."""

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
    def initialize(self, arguments: dict[str, str]) -> None:
        settings = {
            key: item["string_value"] for key, item in json.loads(arguments["model_config"])["parameters"].items()
        }
        manifest = Manifest.from_document(read_document(Path(arguments["model_repository"])))
        self._runner, self._top = _Served(manifest, settings["model"]), int(settings["top"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        manifest, images = self._runner.manifest, backend.get_input_tensor_by_name(request, "image").as_numpy()
        try:
            outputs = self._runner.predict([bytes(image) for image in images])
        except SwinDeployError as error:
            code = backend.TritonError.INVALID_ARG if isinstance(error, InputError) else backend.TritonError.INTERNAL
            return backend.InferenceResponse(error=backend.TritonError(str(error), code))
        results = {name: outputs[name] for name in vector_names(manifest)}
        rows = [row_of(manifest, outputs, index, self._top) for index in range(len(images))]
        for key, element in class_outputs(manifest).items():
            values = [[entry[key] for entry in row["classes"]] for row in rows]
            if element == "STRING":
                values = [[text.encode(errors="replace") for text in row] for row in values]
            results[key] = np.array(values, _ELEMENTS[element])
        return backend.InferenceResponse([backend.Tensor(name, array) for name, array in results.items()])
