"""Stands in for NVIDIA's ONNX Runtime backend, which comes only in its container images."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments):
        self.config, options = json.loads(arguments["model_config"]), onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        for library in self.config.get("model_operations", {}).get("op_library_filename", ()):
            options.register_custom_ops_library(library)
        self.session = onnxruntime.InferenceSession(Path(arguments["model_repository"], "1/model.onnx"), options)

    def execute(self, requests):
        inputs, outputs = ([port["name"] for port in self.config[kind]] for kind in ("input", "output"))
        responses = []
        for request in requests:
            feeds = {name: backend.get_input_tensor_by_name(request, name).as_numpy() for name in inputs}
            feeds |= {port.name: feeds[port.name].reshape(()) for port in self.session.get_inputs() if not port.shape}
            results = map(np.ascontiguousarray, self.session.run(outputs, feeds))
            responses.append(backend.InferenceResponse(list(map(backend.Tensor, outputs, results))))
        return responses
