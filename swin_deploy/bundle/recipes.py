"""Every build variant, as one row of a table. Other code asks the recipe, and never tests a precision's name."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from swin_deploy.errors import InputError

Precision = Literal["fp32", "fp16", "int8"]
Backend = Literal["onnxruntime", "tensorrt"]
Lowering = Literal["slices", "gather"]


@dataclass(frozen=True)
class Tolerance:
    """How far one precision may be from the reference. The first three are least SQNRs in dB.

    outputs: the default limit on the model's outputs. Rounding alone gives about 120, 55 and 25 dB.
    update: the limit on what a block adds, over the whole map. A sound INT8 block has 12 dB or more.
    window: the limit on what a block adds to any one window, unless its rounding alone would give less.
    tipped: the share of an output's values that near ties may change, where the reference cannot follow them.
    """

    outputs: float
    update: float
    window: float
    tipped: float


FP32 = Tolerance(outputs=80.0, update=70.0, window=70.0, tipped=0.005)
FP16 = Tolerance(outputs=35.0, update=30.0, window=40.0, tipped=0.02)
INT8 = Tolerance(outputs=15.0, update=10.0, window=40.0, tipped=0.1)


@dataclass(frozen=True)
class Recipe:
    """How one combination of backend and precision is written, checked and run.

    fused: whether the graph has nodes for the kernel library.
    has_engine: whether TensorRT builds the graph into an engine.
    half: whether its float tensors are FP16, where their range allows.
    int8: whether INT8 layers find their input's scale as they run, or have `calibrated` ones in Q/DQ nodes.
    bias_column: whether the QKV bias is folded into the matrix, which saves TensorRT layers.
    rewrites: the newest bundle format whose rewrites of a trace are used.
    lowerings: the ways in which shift and partition may be written, with the default first.
    """

    backend: Backend
    precision: Precision
    tolerance: Tolerance
    fused: bool = False
    has_engine: bool = False
    half: bool = False
    int8: Literal["dynamic", "calibrated"] | None = None
    bias_column: bool = False
    rewrites: int = 8
    # A gather gives TensorRT no more layers than slices do.
    lowerings: tuple[Lowering, ...] = ("gather", "slices")
    opsets: tuple[int, ...] = (17, 19)

    @property
    def exact(self) -> bool:
        """Whether the FP32 graph is the one that ships."""
        return not (self.half or self.int8)

    @property
    def unfused(self) -> Recipe:
        """A float recipe without its fused nodes. They are defined by gathers, so the slices lowering gives this."""
        return self if self.int8 else replace(self, fused=False)

    @property
    def calibrated(self) -> bool:
        return self.int8 == "calibrated"

    @property
    def takes_ranges(self) -> bool:
        """Whether it can take a range of sizes. TensorRT fuses no FP32 attention."""
        return self.half or not self.has_engine


RECIPES = (
    Recipe("onnxruntime", "fp32", FP32, fused=True),
    Recipe("onnxruntime", "fp16", FP16, fused=True, half=True),
    # The kernels read indices, and their functions are part of the bundle format.
    Recipe("onnxruntime", "int8", INT8, fused=True, int8="dynamic", lowerings=("gather",), opsets=(17,)),
    Recipe("tensorrt", "fp32", FP32, has_engine=True),
    Recipe("tensorrt", "fp16", FP16, has_engine=True, half=True, bias_column=True),
    Recipe("tensorrt", "int8", INT8, has_engine=True, half=True, int8="calibrated"),
)


def recipe_for(backend: str, precision: str) -> Recipe:
    for recipe in RECIPES:
        if (recipe.backend, recipe.precision) == (backend, precision):
            return recipe
    raise InputError(f"There is no {precision} build for {backend}. Choose another --precision or --backend.")
