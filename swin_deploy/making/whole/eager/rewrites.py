"""Operators that PyTorch's exporter lacks or gets wrong, written in others. They apply only while a model is traced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swin_deploy.exporters.moments import LONGEST_SUM
from swin_deploy.making.whole.eager import resizing
from swin_deploy.making.whole.eager.calls import tensors_in

_LEAST_OPSET = 17
_USUAL_THRESHOLD = 20.0
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "floordiv", "floor_divide", "pow", "mod", "remainder"}
_CLAMPS = {"clamp", "clamp_min", "clamp_max", "clip"}


class Rewrites(TorchFunctionMode):
    """Puts a stand-in in the place of each call that the exporter would refuse or write wrongly.

    `rely_on` is given each fact about a shape that a stand-in holds only for. With `one_size`, only the batch varies.
    `follows_inputs` says whether a tensor depends on the inputs' values.
    """

    def __init__(
        self,
        rely_on: Callable[[Tensor], None] = lambda fact: None,
        one_size: bool = True,
        follows_inputs: Callable[[Tensor], object] = lambda tensor: True,
    ) -> None:
        super().__init__()
        self._rely_on = rely_on
        self._follows_inputs = follows_inputs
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
        elif func is F.interpolate:
            return resizing.interpolate(args[0], self._one_size, **kwargs)
        elif func is F.multi_head_attention_forward:
            # It is written in Python, whose calls need their stand-ins too. No watcher sees what they depend on.
            inner = Rewrites(self._rely_on, self._one_size)
            with inner, mock.patch.object(F, "has_torch_function", return_value=False):
                return func(*args, **kwargs)
        elif func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        elif name == "roll":
            return self._roll(*args, **kwargs)
        elif func is F.layer_norm:
            return self._layer_norm(*args, **kwargs)
        elif name == "__setitem__" and _is_only_slices(args[1]) and (is_empty := args[0][args[1]].numel() == 0):
            # The exporter fails on a write to nothing, which a mask has for an axis with no shift.
            return self._rely_on(torch.as_tensor(is_empty))
        elif func is F.instance_norm:
            return _instance_norm(*args, **kwargs)
        return _REWRITES.get(name, func)(*args, **kwargs)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """A query with no key gets zeros, where a softmax would give NaN. Any other NaN stays."""

        def attend(mask: Tensor | None) -> Tensor:
            return F.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)

        if attn_mask is None:
            return attend(None)
        is_fixed = self._one_size and not self._follows_inputs(attn_mask)
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
        has_key = (attn_mask != -math.inf).float().sum(-1, keepdim=True) > 0
        if is_fixed and has_key.all():
            return attend(attn_mask)
        return attend(torch.where(has_key, attn_mask, 0.0)) * has_key.to(query.dtype)

    def _roll(self, input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
        """The exporter's own does nothing where a shift is longer than its axis."""
        if dims is None:
            return self._roll(input.flatten(), shifts, 0).reshape(input.shape)
        pairs = zip(*(each if isinstance(each, (tuple, list)) else [each] for each in (shifts, dims)), strict=True)
        for shift, axis in pairs:
            length = input.shape[axis]
            if self._one_size and not torch.is_tensor(shift) and abs(shift) < length:
                input = input.roll(shift, axis)
            else:
                leading = (slice(None),) * (axis % input.ndim)
                cut = -shift % length
                input = torch.cat([input[(*leading, slice(cut, None))], input[(*leading, slice(cut))]], axis)
        return input

    def _layer_norm(self, input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Tensor:
        """The exporter's own needs a fixed shape, and ONNX Runtime's loses digits over very many values."""
        shape = [int(side) for side in normalized_shape]
        is_fixed = self._one_size or weight is not None or not tensors_in(normalized_shape)
        if is_fixed and math.prod(shape) <= LONGEST_SUM:
            return F.layer_norm(input, shape, weight, bias, eps)

        def mean(values: Tensor) -> Tensor:
            total = values.double().sum(list(range(-len(shape), 0)), keepdim=True)
            return (total / math.prod(normalized_shape)).to(input.dtype)

        gaps = input - mean(input)
        y = gaps / (mean(gaps * gaps) + eps).sqrt()
        y = y if weight is None else y * weight
        return y if bias is None else y + bias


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


def _with_stated_padding(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The exporter writes `padding="same"` as `auto_pad`, which ONNX Runtime does not take with a dilation."""

    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> Tensor:
        if isinstance(padding, str):
            sides = np.array([int(side) for side in weight.shape[2:]])
            totals = (sides - 1) * np.array(dilation) * (padding == "same")
            padding = (totals // 2).tolist()
            if (totals % 2).any():  # The odd one goes at the end.
                input = F.pad(input, [amount for total in totals[::-1].tolist() for amount in (0, total % 2)])
        return convolve(input, weight, bias, stride, padding, dilation, groups)

    return convolution


def _average_pool(axes: int, *args: Any, **kwargs: Any) -> Tensor:
    """The exporter passes over `divisor_override`."""
    names = ("input", "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")
    given = dict(zip(names, args, strict=False)) | kwargs
    pool = F.avg_pool2d if axes == 2 else F.avg_pool3d
    if not (divisor := given.pop("divisor_override", None)):
        return pool(*args, **kwargs)
    if given.get("ceil_mode"):
        raise ValueError("ONNX has no average pooling with both ceil_mode and divisor_override")
    given["count_include_pad"] = True
    return pool(**given) * float(np.resize(given["kernel_size"], axes).prod() / divisor)


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """The exporter's own gives nothing where a negative start reaches the end."""
    if torch.is_tensor(start) or start < 0:
        start = start + torch.as_tensor(start < 0).long() * input.shape[dim]
    return input.narrow(dim, start, length)


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    """The exporter's own is wrong on the axes, and NaN at the origin."""
    is_left, is_below = ((side < 0) | (1 / side < 0) for side in (other, input))  # Zero has a sign too.
    angle = torch.where(input == 0, 0.0, (input.abs() / other.abs()).atan())
    angle = torch.where(is_left, math.pi - angle, angle)
    return torch.where(is_below, -angle, angle)


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = _USUAL_THRESHOLD) -> Tensor:
    """The exporter passes over the threshold, which changes nothing at its usual value."""
    smooth = F.softplus(input, beta)
    return smooth if threshold >= _USUAL_THRESHOLD else torch.where(input * beta > threshold, input, smooth)


def _isin(elements: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    hits = (_as_tensor(elements).unsqueeze(-1) == _as_tensor(test_elements).flatten()).int().sum(-1)
    return hits == 0 if invert else hits > 0


def _diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = torch.cat([each for each in (prepend, input, append) if each is not None], dim).transpose(dim, -1)
    for _ in range(n):
        x = x[..., 1:] != x[..., :-1] if x.dtype == torch.bool else x[..., 1:] - x[..., :-1]
    return x.transpose(dim, -1)


def _cumsum(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """ONNX's own has no booleans."""
    return torch.cumsum(input.long() if input.dtype == torch.bool else input, *args, **kwargs)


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
        return stacked(data, plain.dtype) if tensors_in(data) else plain

    return made


_REWRITES: dict[str, Callable[..., Any]] = {
    **{f"adaptive_avg_pool{axes}d": functools.partial(resizing.adaptive_average, axes=axes) for axes in (1, 2, 3)},
    **{name: _with_stated_padding(getattr(torch, name)) for name in ("conv1d", "conv2d", "conv3d")},
    "floor_divide": _floor_divide,
    "__floordiv__": _floor_divide,
    "__rfloordiv__": lambda right, left: _floor_divide(left, right),
    "floor_divide_": _floor_divide_in_place,
    "__ifloordiv__": _floor_divide_in_place,
    **{f"avg_pool{axes}d": functools.partial(_average_pool, axes) for axes in (2, 3)},
    "narrow": _narrow,
    "atan2": _atan2,
    "arctan2": _atan2,
    "softplus": _softplus,
    "log_sigmoid": lambda input: -F.softplus(-input),  # The exporter's own is infinite far below zero.
    "isin": _isin,
    "diff": _diff,
    "cumsum": _cumsum,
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
