"""The fused operators' contract, for the graph that calls them and for the kernels that run them.

It is part of the bundle format: to change an operator's inputs or the weight layout, give it a new name.
setup.py runs this file by itself to write the C++ header, so it imports nothing of the package.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

DOMAIN = "ai.swin_deploy"

PANEL = 16  # outputs stored side by side
QUAD = 4  # inputs that one dot-product instruction consumes
GROUP = 384  # inputs that share one activation scale
# An EnlargedConvolution stores all nine taps of this many outputs together, or of a PANEL if that leaves some over.
TAPPED = 32
# Prefixes of operator names. An operator with neither has int8 weights.
FLOAT = "Float"  # float32 weights
HALF = "Half"  # float16 weights
WIDENED = "Widened"  # the variant whose standard operators compute in float32 from float16 weights

# The tensors that make up each kind of input, as {name suffix: element type}.
# The types are f for float32, h for float16, b for int8 and i for int32.
_TENSORS = {
    "FloatInput": {"": "f"},
    "IndexInput": {"": "i"},
    "AffineInput": {"weight": "f", "bias": "f"},
    "PackedInput": {"weight": "b", "scale": "f", "bias": "f", "sums": "f"},
    "FloatPanelsInput": {"weight": "f", "bias": "f"},
    "HalfPanelsInput": {"weight": "h", "bias": "f"},
}


class Operator(NamedTuple):
    """The signature of one fused operator.

    `inputs` maps the name of each input to its kind, a key of `_TENSORS`.
    `variants` are prefixes of the operator's name. Each has its own body of standard operators; all share one kernel.
    `in_place` lets the output overwrite the input, which halves the cache that the activations need.
    `settings` are its whole-number attributes, other than `version` and `size`. With any, it also has a float `slope`.
    `results` names its outputs, which are all float32.
    """

    inputs: dict[str, str]
    variants: tuple[str, ...] = ("",)
    in_place: bool = False
    settings: tuple[str, ...] = ()
    results: tuple[str, ...] = ("y",)

    @property
    def tensors(self) -> dict[str, str]:
        """The element type of each input tensor, in order."""
        return {
            f"{name}.{suffix}".rstrip("."): element
            for name, kind in self.inputs.items()
            for suffix, element in _TENSORS[kind].items()
        }


_WINDOWS = {
    "gather": "IndexInput",
    "scatter": "IndexInput",
    "position_bias": "FloatInput",
    "masks": "FloatInput",
    "kinds": "IndexInput",
}


def _layers(prefix: str, linear: str, bodies: tuple[str, ...] = ("",)) -> dict[str, Operator]:
    """The attention, MLP and merge operators for one type of weight. `linear` is the input kind of a linear layer."""
    shapes = tuple(body + shape for body in bodies for shape in ("", "Shifted", "Padded", "ShiftedPadded"))
    x = {"x": "FloatInput"}
    attention = x | {"norm1": "AffineInput", "qkv": linear, "proj": linear} | _WINDOWS | {"logit_scale": "FloatInput"}
    return {
        f"{prefix}Attention": Operator(attention, shapes, in_place=True),
        f"{prefix}Mlp": Operator(x | {"norm2": "AffineInput", "fc1": linear, "fc2": linear}, bodies, in_place=True),
        f"{prefix}Merge": Operator(
            x | {"norm": "AffineInput", "reduction": linear, "gather": "IndexInput"},
            tuple(body + shape for body in bodies for shape in ("", "Padded")),
        ),
    }


def _numbered(count: int, bodies: tuple[str, ...] = ("",)) -> tuple[str, ...]:
    """Variants that have no fixed meaning. A graph gives each of an operator's different bodies the next one."""
    return tuple(body + (f"V{number}" if number else "") for body in bodies for number in range(count))


def _traced_layers(prefix: str, linear: str, bodies: tuple[str, ...] = ("",)) -> dict[str, Operator]:
    """The operators with weights for the rest of a whole model. An input that the settings turn off is not read."""
    x = {"x": "FloatInput"}
    residual = {"residual": "FloatInput"}
    around = residual | {"norm": "AffineInput"}
    of_linear = ("outputs", "activation", "adds", "norm")
    of_convolution = ("outputs", "adds", "side", "stride", "pad", "shuffle", "depth_side", "depth_stride", "depth_pad")
    samples = dict.fromkeys(("offsets", "shares", "taps"), "FloatInput")
    rescaling = x | {"layer": linear} | dict.fromkeys(("joined", "residual", "factors", "input_slope"), "FloatInput")
    of_rescaling = (*of_convolution, "joins", "rescales")
    return {
        f"{prefix}Linear": Operator(x | {"layer": linear} | around, _numbered(24, bodies), settings=of_linear),
        f"{prefix}FeedForward": Operator(
            x | {"fc1": linear, "fc2": linear} | around, _numbered(12, bodies), settings=of_linear
        ),
        f"{prefix}Convolution": Operator(
            x | {"layer": linear} | residual, _numbered(24, bodies), settings=of_convolution
        ),
        f"{prefix}JoinedConvolution": Operator(
            x | {"layer": linear, "joined": "FloatInput"} | residual, _numbered(12, bodies), settings=of_convolution
        ),
        f"{prefix}RescalingConvolution": Operator(rescaling, _numbered(12, bodies), settings=of_rescaling),
        f"{prefix}MeasuringConvolution": Operator(
            rescaling | {"norm": "AffineInput"},
            _numbered(12, bodies),
            settings=(*of_rescaling, "groups"),
            results=("y", "y_factors"),
        ),
        f"{prefix}ConvolutionToPlanes": Operator(
            x | {"layer": linear}, _numbered(3, bodies), settings=("outputs", "side")
        ),
        f"{prefix}DeformableConvolution": Operator(
            x | {"layer": linear} | samples | residual,
            _numbered(6, bodies),
            settings=("outputs", "adds", "weighs", "stride_down", "stride_across"),
        ),
        f"{prefix}WindowAttention": Operator(
            x | {"qkv": linear, "proj": linear} | around | _WINDOWS, _numbered(8, bodies), settings=("adds", "norm")
        ),
        f"{prefix}EnlargedConvolution": Operator(
            x | {"layer": linear, "sides": "IndexInput"} | residual,
            _numbered(6, bodies),
            settings=("outputs", "adds", "sampling"),
        ),
    }


_PRODUCT = {"x": "FloatInput", "right": "FloatInput"}
_GATHERED = (
    {"x": "FloatInput"}
    | dict.fromkeys(("gather", "scatter", "keys"), "IndexInput")
    | dict.fromkeys(("position_bias", "scale"), "FloatInput")
)
_RESIZE = {"x": "FloatInput", "sides": "IndexInput"}
_SAMPLES = dict.fromkeys(("x", "offsets", "scale", "base", "shares"), "FloatInput") | {"sides": "IndexInput"}

OPERATORS = {
    "Embed": Operator({"x": "FloatInput", "norm": "AffineInput", "proj": "AffineInput"}),
    **_layers("", "PackedInput"),
    **_layers(FLOAT, "FloatPanelsInput"),
    **_layers(HALF, "HalfPanelsInput", ("", WIDENED)),
    **_traced_layers("", "PackedInput"),
    **_traced_layers(FLOAT, "FloatPanelsInput"),
    **_traced_layers(HALF, "HalfPanelsInput", ("", WIDENED)),
    f"{FLOAT}Product": Operator(_PRODUCT),
    f"{HALF}Product": Operator(_PRODUCT, ("", WIDENED)),
    f"{FLOAT}GatheredAttention": Operator(_GATHERED),
    f"{HALF}GatheredAttention": Operator(_GATHERED, ("", WIDENED)),
    "LayerNorm": Operator({"x": "FloatInput", "norm": "AffineInput"}, in_place=True),
    "ChannelMeans": Operator({"x": "FloatInput"}, _numbered(2)),
    "ResizeMap": Operator(_RESIZE | {"residual": "FloatInput"}, _numbered(6), settings=("adds", "sampling")),
    "ResizePlanes": Operator(_RESIZE, settings=("sampling",)),
    "GroupNorm": Operator(
        {"x": "FloatInput", "norm": "AffineInput", "residual": "FloatInput"}, _numbered(8), True, ("adds", "groups")
    ),
    "NormFactors": Operator({"x": "FloatInput", "norm": "AffineInput"}, settings=("groups",)),
    "Rescale": Operator(
        dict.fromkeys(("x", "factors", "residual", "residual_factors"), "FloatInput"),
        _numbered(9),
        in_place=True,
        settings=("adds", "rescales_residual"),
    ),
    "LoneGelu": Operator({"x": "FloatInput"}, in_place=True),
    "Transposition": Operator({"x": "FloatInput"}, settings=("order",)),
    "ShortSoftmax": Operator({"x": "FloatInput"}),
    "DeformableAttention": Operator(_SAMPLES, _numbered(2)),
    "MaskedAttention": Operator(
        dict.fromkeys(("x", "keys", "values", "mask"), "FloatInput"), _numbered(2), settings=("adds",)
    ),
}


def write_header(folder: Path) -> None:
    """Write contract.h: the constants, the position of every input, and the list of operators to register."""
    lines = ["#pragma once", "#include <cstddef>", "namespace swin {", f'constexpr char kDomain[] = "{DOMAIN}";']
    lines.append(f"constexpr size_t kPanel = {PANEL}, kQuad = {QUAD}, kGroup = {GROUP}, kTapped = {TAPPED};")
    for kind, tensors in _TENSORS.items():
        lines.append(f"struct {kind} {{ size_t {', '.join(suffix or 'slot' for suffix in tensors)}; }};")
    entries = []
    for name, operator in OPERATORS.items():
        slots = iter(range(len(operator.tensors)))
        lines.append(f"struct {name}Inputs {{")
        for field, kind in operator.inputs.items():
            lines.append(f"  {kind} {field}{{{', '.join(str(next(slots)) for _ in _TENSORS[kind])}}};")
        lines.append(f"  static constexpr bool kHalf = {str(name.startswith(HALF)).lower()};")
        lines.append("};")
        words = re.findall("[A-Z][a-z]*", name.removeprefix(FLOAT).removeprefix(HALF))
        run = f"run_{'_'.join(words).lower()}<{name}Inputs>"
        types = "".join(operator.tensors.values())
        in_place = str(operator.in_place).lower()
        rest = f'"{types}", {run}, {len(operator.results)}, {in_place}, "{" ".join(operator.settings)}"'
        entries += [f'{{"{variant}{name}", {rest}}}' for variant in operator.variants]
    lines += [f"constexpr size_t kOperatorCount = {len(entries)};", "}", f"#define SWIN_OPERATORS {', '.join(entries)}"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "contract.h").write_text("\n".join(lines) + "\n")
