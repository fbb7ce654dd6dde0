"""manifest.json. docs/bundles.md describes the format."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from swin_deploy.options import Backend, Flavour, Precision
from swin_deploy.results import ParityReport
from swin_deploy.signature import Signature
from swin_deploy.spec import Preprocessing

FORMAT = "swin-deploy bundle"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Source:
    """Where the model came from. Loading `name` with `overrides` gives weights with this hash."""

    name: str
    sha256: str
    version: int
    overrides: dict[str, Any]
    guesses: tuple[str, ...]
    left_out: tuple[str, ...]


@dataclass(frozen=True)
class Engine:
    """The TensorRT plan. The counts are None where the builder does not list its layers."""

    flavour: Flavour
    version: str
    compute_capability: str
    layers: int | None = None
    fused_attentions: int | None = None
    int8_multiplies: int | None = None


@dataclass(frozen=True)
class Calibrated:
    """How a TensorRT INT8 graph was calibrated."""

    method: str
    images: int
    held_out_sqnr: float
    int8_layers: int
    fp16_layers: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    """`min_sqnr` is the limit that export applied, and `sample_min_sqnr` the one for the stored samples."""

    source: Source
    signature: Signature
    precision: Precision
    backend: Backend
    opset: int
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    tools: dict[str, str]
    min_sqnr: float
    sample_min_sqnr: float
    kept_in_fp32: tuple[str, ...] = ()
    calibration: Calibrated | None = None
    engine: Engine | None = None
    parity: ParityReport | None = None
    files: dict[str, str] = field(default_factory=dict)

    @property
    def fused(self) -> bool:
        """Whether the graph has nodes for the kernel library."""
        return self.precision == "int8" and self.backend == "onnxruntime"

    @property
    def half(self) -> bool:
        """Whether the graph holds FP16 tensors."""
        return self.precision != "fp32" and not self.fused

    def to_document(self) -> dict[str, Any]:
        document = {"format": FORMAT, "format_version": FORMAT_VERSION, **_ADAPTER.dump_python(self, mode="json")}
        return document | {"checksum": _checksum(document)}

    @staticmethod
    def from_document(document: dict[str, Any]) -> Manifest:
        """Raises ValueError if the document was damaged or edited."""
        if document.get("checksum") != _checksum(document):
            raise ValueError("manifest.json was changed after export")
        try:
            return _ADAPTER.validate_python(document)
        except ValidationError as error:
            raise ValueError(f"manifest.json has a bad {'.'.join(map(str, error.errors()[0]['loc']))}") from error


def _checksum(document: dict[str, Any]) -> str:
    """A hash of the content, whatever the key order, spacing or line ends."""

    def number(text: str) -> float | int:  # Tools such as jq rewrite 15.0 as 15.
        return int(value) if (value := float(text)).is_integer() else value

    content = json.loads(json.dumps({k: v for k, v in document.items() if k != "checksum"}), parse_float=number)
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


_ADAPTER = TypeAdapter(Manifest)
