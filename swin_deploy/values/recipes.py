"""Every build variant, as one row of a table. Steps ask the recipe; none tests a precision's or a backend's name."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from swin_deploy.errors import InputError

Precision = Literal["fp32", "fp16", "int8"]
Backend = Literal["onnxruntime", "tensorrt"]
Lowering = Literal["slices", "gather"]
# A server reads this table too, so it names the export side's code. pipeline/graphs.py looks the names up.
Layers = Literal["float", "bias-column", "fused-float", "fused", "qdq"]
Pass = Literal["fp16", "widen"]
# The ways to run a bundle: its standard operators on a CPU, our kernels, the CUDA provider, the TensorRT plan.
Route = Literal["graph", "kernels", "cuda", "engine"]
CPU_ROUTES: tuple[Route, ...] = ("graph", "kernels")
PROVIDER_ROUTES: dict[str, Route] = {"cpu": "graph", "cuda": "cuda", "tensorrt": "engine"}


@dataclass(frozen=True)
class Tolerance:
    """Least SQNRs in dB.

    outputs: the default limit on the model's outputs. Rounding alone gives about 120, 55 and 25 dB.
    update: the limit on what a block adds, over the whole map. A sound INT8 block has 12 dB or more.
    window: the limit on what a block adds to any one window, unless its rounding alone would give less.
    """

    outputs: float
    update: float
    window: float


FP32, FP16, INT8 = Tolerance(80.0, 70.0, 70.0), Tolerance(35.0, 30.0, 40.0), Tolerance(15.0, 10.0, 40.0)


@dataclass(frozen=True)
class Recipe:
    """How one variant is written, judged and run.

    The FP32 graph is written with `float_layers`. `layers`, if given, write the shipped graph instead, and `passes`
    then rewrite it. The first of `lowerings` is the default.
    """

    backend: Backend
    precision: Precision
    tolerance: Tolerance
    paths: tuple[Route, ...]
    float_layers: Layers = "float"
    layers: Layers | None = None
    passes: tuple[Pass, ...] = ()
    # A gather gives TensorRT no more layers than slices do.
    lowerings: tuple[Lowering, ...] = ("gather", "slices")
    opsets: tuple[int, ...] = (17, 19)

    @property
    def exact(self) -> bool:
        """Whether the FP32 graph is the one that ships."""
        return not (self.layers or self.passes)

    @property
    def fused(self) -> bool:
        """Whether the graph has nodes for the kernel library."""
        return "kernels" in self.paths

    @property
    def unfused(self) -> Recipe:
        """A float recipe without its fused nodes. They are defined by gathers, so the slices lowering gives this."""
        if self.float_layers != "fused-float":
            return self
        return replace(self, float_layers="float", paths=tuple(path for path in self.paths if path != "kernels"))

    @property
    def half(self) -> bool:
        """Whether the graph holds FP16 tensors."""
        return "fp16" in self.passes

    @property
    def calibrated(self) -> bool:
        return self.layers == "qdq"

    @property
    def has_engine(self) -> bool:
        return "engine" in self.paths


_ONNXRUNTIME = Recipe("onnxruntime", "fp32", FP32, ("cuda", "graph", "kernels"), "fused-float")
_TENSORRT = Recipe("tensorrt", "fp32", FP32, ("cuda", "graph", "engine"))

RECIPES = (
    _ONNXRUNTIME,
    replace(_ONNXRUNTIME, precision="fp16", tolerance=FP16, passes=("fp16",)),
    # The kernels read indices, and their functions are part of the bundle format.
    Recipe(
        "onnxruntime",
        "int8",
        INT8,
        ("graph", "kernels"),
        layers="fused",
        passes=("widen",),
        lowerings=("gather",),
        opsets=(17,),
    ),
    _TENSORRT,
    replace(_TENSORRT, precision="fp16", tolerance=FP16, float_layers="bias-column", passes=("fp16",)),
    replace(_TENSORRT, precision="int8", tolerance=INT8, layers="qdq", passes=("fp16",)),
)


def recipe_for(backend: str, precision: str) -> Recipe:
    for recipe in RECIPES:
        if (recipe.backend, recipe.precision) == (backend, precision):
            return recipe
    raise InputError(f"There is no {precision} build for {backend}. Choose another --precision or --backend.")
