"""The fused operators' contract, for the graph that calls them and for the kernels that run them.

It is part of the bundle format: to change an operator's inputs or the weight layout, give it a new name.
setup.py runs this file by itself to write the C++ header, so it imports nothing of the package.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

DOMAIN = "ai.swin_deploy"

PANEL = 16  # outputs stored side by side
QUAD = 4  # inputs that one dot-product instruction consumes
GROUP = 384  # inputs that share one activation scale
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
    """

    inputs: dict[str, str]
    variants: tuple[str, ...] = ("",)
    in_place: bool = False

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
    "logit_scale": "FloatInput",
}


def _layers(prefix: str, linear: str, bodies: tuple[str, ...] = ("",)) -> dict[str, Operator]:
    """The attention, MLP and merge operators for one type of weight. `linear` is the input kind of a linear layer."""
    shapes = tuple(body + shape for body in bodies for shape in ("", "Shifted", "Padded", "ShiftedPadded"))
    x = {"x": "FloatInput"}
    return {
        f"{prefix}Attention": Operator(
            x | {"norm1": "AffineInput", "qkv": linear, "proj": linear} | _WINDOWS, shapes, in_place=True
        ),
        f"{prefix}Mlp": Operator(x | {"norm2": "AffineInput", "fc1": linear, "fc2": linear}, bodies, in_place=True),
        f"{prefix}Merge": Operator(
            x | {"norm": "AffineInput", "reduction": linear, "gather": "IndexInput"},
            tuple(body + shape for body in bodies for shape in ("", "Padded")),
        ),
    }


OPERATORS = {
    "Embed": Operator({"x": "FloatInput", "norm": "AffineInput", "proj": "AffineInput"}),
    **_layers("", "PackedInput"),
    **_layers(FLOAT, "FloatPanelsInput"),
    **_layers(HALF, "HalfPanelsInput", ("", WIDENED)),
}


def write_header(folder: Path) -> None:
    """Write contract.h: the constants, the position of every input, and the list of operators to register."""
    lines = ["#pragma once", "#include <cstddef>", "namespace swin {", f'constexpr char kDomain[] = "{DOMAIN}";']
    lines.append(f"constexpr size_t kPanel = {PANEL}, kQuad = {QUAD}, kGroup = {GROUP};")
    for kind, tensors in _TENSORS.items():
        lines.append(f"struct {kind} {{ size_t {', '.join(suffix or 'slot' for suffix in tensors)}; }};")
    entries = []
    for name, operator in OPERATORS.items():
        slots = iter(range(len(operator.tensors)))
        lines.append(f"struct {name}Inputs {{")
        for field, kind in operator.inputs.items():
            lines.append(f"  {kind} {field}{{{', '.join(str(next(slots)) for _ in _TENSORS[kind])}}};")
        lines.append("};")
        run = f"run_{name.removeprefix(FLOAT).removeprefix(HALF).lower()}<{name}Inputs>"
        rest = f'"{"".join(operator.tensors.values())}", {run}, {str(operator.in_place).lower()}'
        entries += [f'{{"{variant}{name}", {rest}}}' for variant in operator.variants]
    lines += [f"constexpr size_t kOperatorCount = {len(entries)};", "}", f"#define SWIN_OPERATORS {', '.join(entries)}"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "contract.h").write_text("\n".join(lines) + "\n")
