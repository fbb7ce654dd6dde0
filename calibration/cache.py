"""A finished calibration, and the file that stores it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from swin_deploy.calibration.scales import LayerScales
from swin_deploy.errors import InputError
from swin_deploy.support.textfiles import read_text, write_file
from swin_deploy.values.builds import Calibrated
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.options import RangeMethod
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import Arrays

FORMAT = "swin-deploy calibration"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Calibration:
    """`subject` is everything that the scales depend on, other than the images."""

    subject: dict[str, Any]
    method: RangeMethod
    min_sqnr: float
    images: int
    held_out_sqnr: float
    fp16_layers: tuple[str, ...]
    layers: dict[str, LayerScales]

    @property
    def int8_layers(self) -> dict[str, LayerScales]:
        return {name: scales for name, scales in self.layers.items() if name not in self.fp16_layers}

    @property
    def summary(self) -> Calibrated:
        return Calibrated(self.method, self.images, self.held_out_sqnr, len(self.int8_layers), self.fp16_layers)


def subject_of(checkpoint: Checkpoint, signature: Signature) -> dict[str, Any]:
    spec = checkpoint.spec
    return {
        "model": checkpoint.sha256,
        "size": list(signature.size),
        "outputs": list(signature.outputs),
        "dialect": spec.dialect.name,
        "windows": [[stage.window, stage.pretrained_window] for stage in spec.stages] + [list(spec.built_for or ())],
        "numerics": [spec.qk_scale, spec.eps, spec.outer_eps, spec.activation],
        "normalisation": [list(spec.preprocessing.mean), list(spec.preprocessing.std)],
    }


def save(calibration: Calibration, path: Path) -> None:
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, **_ADAPTER.dump_python(calibration, mode="json")}
    write_file(path, json.dumps(document).encode())


def load(path: Path, checkpoint: Checkpoint, signature: Signature) -> Calibration:
    """Read a cache, and refuse it unless it was made for this very model and size."""
    return load_for(path, subject_of(checkpoint, signature), checkpoint.weights)


def load_for(path: Path, subject: dict[str, Any], weights: Arrays) -> Calibration:
    calibration = read_text(path, _parse)
    for key, value in subject.items():
        if (stored := calibration.subject.get(key)) != value:
            raise InputError(
                f"The calibration cache {path} was made for another {key} ({str(stored)[:40]}, not {str(value)[:40]}). "
                "Name a new --calibration-cache, and give --calibration-data."
            )
    shapes = {
        name.removesuffix(".weight"): array.shape
        for name, array in weights.items()
        if name.endswith((".qkv.weight", ".proj.weight", ".fc1.weight", ".fc2.weight", ".reduction.weight"))
        and array.ndim == 2
    }
    stored_shapes = {name: (len(layer.correction), len(layer.smoothing)) for name, layer in calibration.layers.items()}
    sound = all(layer.plausible for layer in calibration.layers.values())
    if shapes != stored_shapes or not sound or not set(calibration.fp16_layers) <= shapes.keys():
        raise InputError(f"The calibration cache {path} is damaged. Delete it, and give --calibration-data.")
    return calibration


def _parse(text: str) -> Calibration:
    document = json.loads(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("it is not a swin-deploy calibration cache")
    if document["format_version"] > FORMAT_VERSION:
        raise ValueError(f"it has the newer format {document['format_version']}, which needs a later swin-deploy")
    return _ADAPTER.validate_python(document)


_ADAPTER = TypeAdapter(Calibration)
LAYERS_JSON = TypeAdapter(dict[str, LayerScales])
