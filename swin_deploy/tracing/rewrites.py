"""Operators that PyTorch's exporter lacks or gets wrong, written in others. They apply only while a model is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swin_deploy.tracing import nearest

_LEAST_OPSET = 17
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "floordiv", "floor_divide", "pow", "mod", "remainder"}
_CLAMPS = {"clamp", "clamp_min", "clamp_max", "clip"}


class Rewrites(TorchFunctionMode):
    """Puts a stand-in in the place of each call that the exporter would refuse or write wrongly.

    `rely_on` is given each fact about a shape that a stand-in holds only for. With `one_size`, only the batch varies.
    """

    def __init__(self, rely_on: Callable[[Tensor], None] = lambda fact: None, one_size: bool = True) -> None:
        super().__init__()
        self._rely_on = rely_on
        self._one_size = one_size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is Tensor.mT:
            return args[0].transpose(-1, -2)
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__get__":
            return args[0].detach()  # The tracer would take it for a constant.
        name = getattr(func, "__name__", "")
        if name.removeprefix("__r").strip("_") in _ARITHMETIC and len(args) == 2 and not _is_in_place(name):
            args = _promoted(*_without_booleans(*args))
        elif name in _CLAMPS and args:  # The exporter would round the bounds to the type of the input.
            for bound in (*args[1:], *kwargs.values()):
                if isinstance(bound, (float, Tensor)):
                    args = (_promoted(args[0], bound)[0], *args[1:])
        elif name == "interpolate" and kwargs.get("mode") == "area" and args[0].ndim == 4:
            return _area_resize(args[0], kwargs.get("size"), kwargs.get("scale_factor"))
        elif name == "interpolate" and kwargs.get("mode") == "nearest" and kwargs.get("size") is not None:
            if not (self._one_size and nearest.picks_agree(args[0], kwargs["size"])):
                return nearest.gathered(args[0], kwargs["size"])
        elif name == "__setitem__" and _is_only_slices(args[1]) and (is_empty := args[0][args[1]].numel() == 0):
            # The exporter fails on a write to nothing, which a mask has for an axis with no shift.
            return self._rely_on(torch.as_tensor(is_empty))
        elif func is F.instance_norm:
            return _instance_norm(*args, **kwargs)
        return _REWRITES.get(name, func)(*args, **kwargs)


def _is_only_slices(index: Any) -> bool:
    return all(item is Ellipsis or isinstance(item, slice) for item in (index if type(index) is tuple else [index]))


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _without_booleans(*operands: Any) -> tuple[Any, ...]:
    """A single truth value that meets a number becomes a number. The exporter fails on `x + True`."""

    def is_truth_value(x: Any) -> bool:
        return isinstance(x, bool) or (torch.is_tensor(x) and x.ndim == 0 and x.dtype == torch.bool)

    if not any(map(is_truth_value, operands)) or (dtype := torch.result_type(*operands)) == torch.bool:
        return operands
    return tuple(_as_tensor(x).to(dtype) if is_truth_value(x) else x for x in operands)


def _promoted(*operands: Any) -> tuple[Any, ...]:
    """Integers that meet a Python float become float32, where the exporter would make them float64.

    A single number is left alone: it is usually a size, which Python itself works on in float64.
    """
    whole = [torch.is_tensor(x) and x.ndim > 0 and not x.is_floating_point() for x in operands]
    if not any(whole) or not (dtype := torch.result_type(*operands)).is_floating_point:
        return operands
    return tuple(x.to(dtype) if cast else x for x, cast in zip(operands, whole, strict=True))


def _floor_divide(input: Any, other: Any) -> Tensor:
    """The exporter's own rounds towards zero."""
    if not torch.is_tensor(input):
        input = torch.tensor(input, dtype=torch.result_type(input, other))
    return torch.div(input, other, rounding_mode="floor")


@contextmanager
def scripted_floor_division() -> Iterator[None]:
    """Correct the exporter's own rule too, for TorchScript functions, whose calls `Rewrites` does not see."""

    def symbolic(g: Any, left: Any, right: Any) -> Any:
        quotient = g.op("Div", *(g.op("Cast", value, to_i=onnx.TensorProto.DOUBLE) for value in (left, right)))
        return g.op("CastLike", g.op("Floor", quotient), left)

    names = ("aten::floor_divide", "aten::floordiv")
    for name in names:
        torch.onnx.register_custom_op_symbolic(name, symbolic, _LEAST_OPSET)
    try:
        yield
    finally:
        for name in names:
            torch.onnx.unregister_custom_op_symbolic(name, _LEAST_OPSET)


def _floor_divide_in_place(input: Tensor, other: Any) -> Tensor:
    if input.ndim == 0 and not input.is_floating_point():  # This is a size, which other variables may hold too.
        return _floor_divide(input, other)
    return input.copy_(_floor_divide(input, other))


def _adaptive_average(input: Tensor, output_size: Any) -> Tensor:
    """As two matrix products. The exporter knows only a fixed size that the output divides."""
    sides = output_size if isinstance(output_size, (tuple, list)) else (output_size, output_size)
    if all(not torch.is_tensor(side) and side == 1 for side in sides):
        return F.adaptive_avg_pool2d(input, 1)

    def averages(length: Any, cells: int | None) -> Tensor:
        count = length if cells is None else cells
        cell = torch.arange(count)[:, None]
        place = torch.arange(length)[None]
        inside = ((cell * length < (place + 1) * count) & (place * count < (cell + 1) * length)).to(input.dtype)
        return inside / inside.sum(1, keepdim=True)

    across = input @ averages(input.shape[-1], sides[1]).T
    return (across.transpose(-1, -2) @ averages(input.shape[-2], sides[0]).T).transpose(-1, -2)


def _area_resize(input: Tensor, size: Any, scale_factor: Any) -> Tensor:
    if size is None:
        factors = scale_factor if isinstance(scale_factor, (tuple, list)) else (scale_factor, scale_factor)
        size = [(side.double() * factor).long() for side, factor in zip(input.shape[2:], factors, strict=True)]  # type: ignore[attr-defined]
    return _adaptive_average(input, size)


def _isin(elements: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    hits = (_as_tensor(elements).unsqueeze(-1) == _as_tensor(test_elements).flatten()).int().sum(-1)
    return hits == 0 if invert else hits > 0


def _as_tensor(value: Any) -> Tensor:
    return value if torch.is_tensor(value) else torch.tensor(value)


def _running(extreme: Callable[..., Any], result_type: Any) -> Callable[..., Any]:
    """A cumulative maximum or minimum, from a table of every prefix. It is meant for short axes, such as a prompt."""

    def running(input: Tensor, dim: int) -> Any:
        x = input.transpose(dim, -1)
        places = torch.arange(x.shape[-1])
        prefix = places[None] <= places[:, None]
        values = extreme(torch.where(prefix, x.unsqueeze(-2), x[..., :1, None]), -1)[0]
        indices = (((x.unsqueeze(-2) == values.unsqueeze(-1)) & prefix).long() * places).max(-1)[0]
        return result_type((values.transpose(dim, -1), indices.transpose(dim, -1)))

    return running


def _eye(n: Any, m: Any = None, *, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    """ONNX Runtime's own has no booleans."""
    return (torch.arange(n)[:, None] == torch.arange(n if m is None else m)[None]).to(dtype or torch.float32)


def _linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    """The exporter's own gives float64 if an end comes from a size, and ONNX Runtime lacks many operators for that."""
    real = torch.float64 if dtype == torch.float64 else torch.float32
    start, end, last = (torch.as_tensor(number, dtype=real) for number in (start, end, steps - 1))
    places = torch.arange(steps).to(real)
    step = (end - start) / last.clamp(min=1)
    # As in PyTorch, each half counts from its own end, so that both ends are exact.
    return torch.where(2 * places <= last, start + step * places, end - step * (last - places)).to(dtype or real)


def _unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    """Behind the exporter's own, the traced sizes become constants."""
    sides = list(input.shape)
    dim %= input.ndim
    return input.reshape(*sides[:dim], *sizes, *sides[dim + 1 :])


def _instance_norm(input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, **settings: Any) -> Tensor:
    """With no weight or bias, the exporter needs the number of channels, which it often cannot infer."""
    channels = int(input.shape[1])
    weight = torch.ones(channels) if weight is None else weight
    return F.instance_norm(input, weight=weight, bias=torch.zeros(channels) if bias is None else bias, **settings)


def _keeping_sizes(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A tensor made from a list of sizes or of other tensors. The tracer would silently take them for constants."""

    def stacked(data: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(data, (tuple, list)):
            return torch.stack([stacked(item, dtype) for item in data])
        return data.reshape(()).to(dtype) if torch.is_tensor(data) else make(data, dtype=dtype)

    def made(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        plain = make(data, *args, **kwargs)
        if torch.is_tensor(data):
            return data if plain is data else data.to(plain.dtype).clone()
        return stacked(data, plain.dtype) if _holds_tensor(data) else plain

    return made


def _holds_tensor(data: Any) -> bool:
    return any(map(_holds_tensor, data)) if isinstance(data, (tuple, list)) else torch.is_tensor(data)


_REWRITES: dict[str, Callable[..., Any]] = {
    "adaptive_avg_pool2d": _adaptive_average,
    "floor_divide": _floor_divide,
    "__floordiv__": _floor_divide,
    "__rfloordiv__": lambda right, left: _floor_divide(left, right),
    "floor_divide_": _floor_divide_in_place,
    "__ifloordiv__": _floor_divide_in_place,
    "isin": _isin,
    "numel": lambda input: input.numel(),  # `torch.numel` gives the tracer a constant.
    "cummax": _running(torch.max, torch.return_types.cummax),
    "cummin": _running(torch.min, torch.return_types.cummin),
    "eye": _eye,
    "linspace": _linspace,
    "unflatten": _unflatten,
    "tensor": _keeping_sizes(torch.tensor),
    "as_tensor": _keeping_sizes(torch.as_tensor),
    "asarray": _keeping_sizes(torch.asarray),
    "new_tensor": lambda like, data, dtype=None, **_: _keeping_sizes(torch.tensor)(data, dtype=dtype or like.dtype),
}
