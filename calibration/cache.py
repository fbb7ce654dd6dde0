"""A finished calibration, and the file that stores it."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from swin_deploy.bundle.builds import Calibrated, RangeMethod
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.errors import InputError
from swin_deploy.making.swin.weights import Linear
from swin_deploy.support.textfiles import read_text, write_file

FORMAT = "swin-deploy calibration"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Calibration:
    """The scales of every linear layer, and which layers stay in FP16.

    `subject` is everything that the scales depend on, other than the images.
    `traced_scales` has the input's scale for each INT8 layer around a whole model's Swin.
    """

    subject: dict[str, Any]
    method: RangeMethod
    min_sqnr: float
    images: int
    held_out_sqnr: float
    fp16_layers: tuple[str, ...]
    layers: dict[str, LayerScales]
    traced_scales: dict[str, float] = field(default_factory=dict)
    traced_fp16_layers: tuple[str, ...] = ()

    @property
    def int8_layers(self) -> dict[str, LayerScales]:
        of_nodes = {name: LayerScales((), scale) for name, scale in self.traced_scales.items()}
        return {name: scales for name, scales in self.layers.items() if name not in self.fp16_layers} | of_nodes

    @property
    def summary(self) -> Calibrated:
        in_fp16 = self.fp16_layers + self.traced_fp16_layers
        return Calibrated(self.method, self.images, self.held_out_sqnr, len(self.int8_layers), in_fp16)


def save(calibration: Calibration, path: Path) -> None:
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, **_ADAPTER.dump_python(calibration, mode="json")}
    write_file(path, json.dumps(document).encode())


def load_for(
    path: Path, subject: dict[str, Any], layers: Iterable[Linear], earlier_hashes: Collection[str] = ()
) -> Calibration:
    """Read a cache, and refuse it unless it was made for this very model and size."""
    calibration = read_text(path, _parse)
    for key, value in subject.items():
        stored = calibration.subject.get(key)
        if stored != value and not (key == "model" and stored in earlier_hashes):
            raise InputError(
                f"The calibration cache {path} was made for another {key} ({str(stored)[:40]}, not {str(value)[:40]}). "
                "Name a new --calibration-cache, and give --calibration-data."
            )
    shapes = {layer.name: layer.weight.shape for layer in layers}
    stored_shapes = {name: (len(layer.correction), len(layer.smoothing)) for name, layer in calibration.layers.items()}
    sound = all(layer.plausible for layer in calibration.layers.values())
    sound = sound and all(0 < scale < math.inf for scale in calibration.traced_scales.values())
    if not (sound and shapes.items() <= stored_shapes.items() and set(calibration.fp16_layers) <= stored_shapes.keys()):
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
