"""Calibrating and comparing a `Checkpoint`, where today's functions take a `Model`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from swin_deploy.bundle.store import Bundle
from swin_deploy.calibration.cache import Calibration, load_for
from swin_deploy.calibration.calibrate import calibrate_model
from swin_deploy.calibration.simulate import Simulation
from swin_deploy.eager.plain import output_kinds
from swin_deploy.images.feed import Feed
from swin_deploy.loaders.checkpoint import checkpoint_model
from swin_deploy.loaders.checkpoint_surroundings import checkpoint_signature
from swin_deploy.model.model import ComputePart, Model
from swin_deploy.parity.layer_report import compare_parts
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.options import Batch, CalibrationOptions, Output
from swin_deploy.values.results import BlockResult
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import Size


class Simulator(Simulation):
    """A `Simulation` of a checkpoint, at whatever size each image has."""

    def __init__(self, checkpoint: Checkpoint, logits: bool | Collection[Output]) -> None:
        self.weights = checkpoint.weights
        self._checkpoint = checkpoint
        self._kinds = output_kinds(logits)
        model = self._model_at(checkpoint.spec.size)
        super().__init__(model.parts, model.surroundings)

    def _model_at(self, size: Size) -> Model:
        signature = checkpoint_signature(self._checkpoint.spec, size, Batch(), self._kinds, "float32")
        return checkpoint_model(self._checkpoint, signature)

    def _results(self, image: Tensor, compute: ComputePart) -> dict[str, Tensor]:
        size = (image.shape[2], image.shape[3])
        if size != self.parts[0].grid:
            model = self._model_at(size)
            super().__init__(model.parts, model.surroundings)
        return super()._results(image, compute)


def calibrate(checkpoint: Checkpoint, signature: Signature, options: CalibrationOptions) -> Calibration:
    feed = Feed.of(options.calibration_data, signature, checkpoint.spec.preprocessing)
    return calibrate_model(checkpoint_model(checkpoint, signature), options, feed)


def load(path: Path, checkpoint: Checkpoint, signature: Signature) -> Calibration:
    model = checkpoint_model(checkpoint, signature)
    return load_for(path, model.calibration_subject, (layer for part in model.parts for layer in part.layers))


def compare_blocks(
    bundle: Bundle, checkpoint: Checkpoint, feed: Feed, limit: float, kernels: bool
) -> tuple[list[BlockResult], str]:
    return compare_parts(bundle, checkpoint_model(checkpoint, bundle.manifest.signature), feed, limit, kernels)
