"""What a TensorRT build and a calibration report about themselves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

RangeMethod = Literal["max", "percentile", "entropy", "search"]
Flavour = Literal["tensorrt", "tensorrt-rtx"]


@dataclass(frozen=True)
class Engine:
    """What built a bundle's TensorRT engine. The counts are None where the builder does not list its layers.

    fused_in_blocks: how many of the fused attentions are those of the Swin blocks that we wrote.
    small_scores: the shape of its further output for the manifest's `enlargement`, with -1 where a length varies.
    """

    flavour: Flavour
    version: str
    compute_capability: str
    layers: int | None = None
    fused_attentions: int | None = None
    int8_multiplies: int | None = None
    fused_in_blocks: int | None = None
    small_scores: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.flavour} {self.version} for compute capability {self.compute_capability}"


@dataclass(frozen=True)
class Calibrated:
    """How a TensorRT INT8 graph was calibrated."""

    method: str
    images: int
    held_out_sqnr: float
    int8_layers: int
    fp16_layers: tuple[str, ...]
