"""Running a whole model's graph on single images while it is being tuned."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.exporters.probes import probe_name, probed
from swin_deploy.images.feed import ImageBatch
from swin_deploy.making.model.model import Model
from swin_deploy.serving.runners.onnxruntime import explain_failure, open_session
from swin_deploy.support.arrays import Arrays


class TracedSession:
    """A graph of the model in ONNX Runtime. It gives the model's outputs, and the `shown` tensors by `probe_name`."""

    def __init__(self, model: Model, graph: ir.Model, shown: Iterable[str]) -> None:
        shown = list(dict.fromkeys(shown))
        self._model = model
        self._names = [*model.signature.outputs, *map(probe_name, shown)]
        self._session = open_session(probed(graph, shown, any_batch=not model.signature.holds_batch), ranged=True)

    def run(self, image: ImageBatch, more_inputs: Arrays | None = None) -> Arrays:
        signature = self._model.signature
        pixel_values = signature.with_least_rows(image.graph_input)
        inputs = {INPUT_NAME: pixel_values, **signature.repeated(self._model.examples, len(pixel_values))}
        try:
            return dict(zip(self._names, self._session.run(self._names, inputs | (more_inputs or {})), strict=True))
        except Exception as error:
            raise explain_failure(error, pixel_values.shape) from error
