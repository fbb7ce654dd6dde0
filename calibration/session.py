"""Running a graph on single images while it is being tuned or measured."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from swin_deploy.bundle.signature import INPUT_NAME, Signature
from swin_deploy.exporters.probes import probed
from swin_deploy.images.feed import ImageBatch
from swin_deploy.serving.runners.onnxruntime import explain_failure, open_session
from swin_deploy.support.arrays import Arrays


class TrialSession:
    """A graph in ONNX Runtime. It gives its outputs, and by `probe_name` the `shown` tensors or only their `peaks`."""

    def __init__(
        self,
        graph: ir.Model | onnx.ModelProto,
        signature: Signature,
        examples: Arrays,
        shown: Iterable[str],
        peaks: bool = False,
    ) -> None:
        self._signature = signature
        self._examples = examples
        with_probes = probed(graph, dict.fromkeys(shown), any_batch=not signature.holds_batch, peaks=peaks)
        self._session = open_session(with_probes, optimise=not peaks)

    def run(self, image: ImageBatch, more_inputs: Arrays | None = None) -> Arrays:
        pixel_values = self._signature.with_least_rows(image.graph_input)
        inputs = {INPUT_NAME: pixel_values, **self._signature.repeated(self._examples, len(pixel_values))}
        try:
            outputs = self._session.run(None, inputs | (more_inputs or {}))
        except Exception as error:
            raise explain_failure(error, pixel_values.shape) from error
        return {port.name: output for port, output in zip(self._session.get_outputs(), outputs, strict=True)}
