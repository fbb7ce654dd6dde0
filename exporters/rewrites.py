"""Operators that PyTorch's exporter lacks or gets wrong, written in others. They apply only while a model is traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rewrites(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.mT:
            return args[0].transpose(-1, -2)
        name = getattr(func, "__name__", "")
        if name.removeprefix("__r").strip("_") in _ARITHMETIC and len(args) == 2:
            args = _promoted(*args)
        elif name in _CLAMPS and args:  # The exporter would round the bounds to the type of the input.
            for bound in (*args[1:], *(kwargs or {}).values()):
                if isinstance(bound, (float, Tensor)):
                    args = (_promoted(args[0], bound)[0], *args[1:])
        return _REWRITES.get(name, func)(*args, **kwargs or {})


_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "floordiv", "pow", "mod", "remainder"}
_CLAMPS = {"clamp", "clamp_min", "clamp_max", "clip"}


def _promoted(*operands: Any) -> tuple[Any, ...]:
    """Integers that meet a Python float become float32, where the exporter would make them float64.

    A single number is left alone: it is usually a size, which Python itself works on in float64.
    """
    whole = [torch.is_tensor(x) and x.ndim > 0 and not x.is_floating_point() for x in operands]
    if not any(whole) or not (dtype := torch.result_type(*operands)).is_floating_point:
        return operands
    return tuple(x.to(dtype) if cast else x for x, cast in zip(operands, whole, strict=True))


def _adaptive_average(x: Tensor, output_size: Any) -> Tensor:
    """As two matrix products. The exporter knows only a fixed size that the output divides."""
    sides = output_size if isinstance(output_size, (tuple, list)) else (output_size, output_size)
    if all(side == 1 for side in sides):
        return F.adaptive_avg_pool2d(x, 1)

    def averages(length: Any, cells: int | None) -> Tensor:
        count = length if cells is None else cells
        cell, place = torch.arange(count)[:, None], torch.arange(length)[None]
        inside = ((cell * length < (place + 1) * count) & (place * count < (cell + 1) * length)).float()
        return inside / inside.sum(1, keepdim=True)

    across = x @ averages(x.shape[-1], sides[1]).T
    return (across.transpose(-1, -2) @ averages(x.shape[-2], sides[0]).T).transpose(-1, -2)


def _isin(elements: Tensor, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    hits = (elements.unsqueeze(-1) == torch.as_tensor(test_elements).flatten()).int().sum(-1)
    return hits == 0 if invert else hits > 0


def _running(extreme: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    """A cumulative maximum or minimum, from a table of every prefix. It is meant for short axes, such as a prompt."""

    def running(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        x = x.transpose(dim, -1)
        places = torch.arange(x.shape[-1])
        prefix = places[None] <= places[:, None]
        values = extreme(torch.where(prefix, x.unsqueeze(-2), x[..., :1, None]), -1)[0]
        indices = (((x.unsqueeze(-2) == values.unsqueeze(-1)) & prefix).long() * places).max(-1)[0]
        return values.transpose(dim, -1), indices.transpose(dim, -1)

    return running


def _eye(n: Any, m: Any = None, dtype: torch.dtype = torch.float32, device: Any = None) -> Tensor:
    """ONNX Runtime's own has no booleans."""
    return (torch.arange(n)[:, None] == torch.arange(n if m is None else m)[None]).to(dtype)


def _linspace(start: Any, end: Any, steps: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """The exporter's own gives float64 if an end comes from a size, and ONNX Runtime lacks many operators for that."""
    real = torch.float64 if dtype == torch.float64 else torch.float32
    start, end, last = (torch.as_tensor(number, dtype=real) for number in (start, end, steps - 1))
    places, step = torch.arange(steps).to(real), (end - start) / last.clamp(min=1)
    # As in PyTorch, each half counts from its own end, so that both ends are exact.
    return torch.where(2 * places <= last, start + step * places, end - step * (last - places)).to(dtype or real)


def _unflatten(x: Tensor, dim: int, sizes: Any) -> Tensor:
    """Behind the exporter's own, the traced sizes become constants."""
    sides, dim = list(x.shape), dim % x.ndim
    return x.reshape(*sides[:dim], *sizes, *sides[dim + 1 :])


def _keeping_sizes(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A tensor made from a list of sizes. The tracer would take them for constants, and say nothing."""

    def stacked(data: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(data, (tuple, list)):
            return torch.stack([stacked(item, dtype) for item in data])
        return data.reshape(()).to(dtype) if torch.is_tensor(data) else make(data, dtype=dtype)

    def made(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        plain = make(data, *args, **kwargs)
        return stacked(data, plain.dtype) if not torch.is_tensor(data) and _holds_tensor(data) else plain

    return made


def _holds_tensor(data: Any) -> bool:
    return any(map(_holds_tensor, data)) if isinstance(data, (tuple, list)) else torch.is_tensor(data)


_REWRITES: dict[str, Callable[..., Any]] = {
    "adaptive_avg_pool2d": _adaptive_average,
    "isin": _isin,
    "cummax": _running(torch.max),
    "cummin": _running(torch.min),
    "eye": _eye,
    "linspace": _linspace,
    "unflatten": _unflatten,
    "tensor": _keeping_sizes(torch.tensor),
    "as_tensor": _keeping_sizes(torch.as_tensor),
}
