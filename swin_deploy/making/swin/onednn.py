"""Having PyTorch compute linear layers in oneDNN, on the CPUs where its usual library is slow.

PyTorch ships both MKL and oneDNN. MKL uses no AVX-512 on AMD's CPUs, so on a Zen 5 it has less than half of oneDNN's
speed. Both compute in float32, and differ only in the order of their sums.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.jit._builtins import _register_builtin
from torch.overrides import handle_torch_function, has_torch_function

from swin_deploy.support.hardware import describe_cpu

_PYTORCHS_LINEAR = torch._C._nn.linear
# oneDNN prepares code for each new shape, which a layer with fewer weights does not repay.
_LEAST_WEIGHTS = 2**13


@contextmanager
def faster_linear_layers() -> Iterator[None]:
    """A program that has replaced `F.linear` keeps its own, and a trace sees PyTorch's."""
    before = during = F.linear
    if _mkl_is_slow() and before in (_PYTORCHS_LINEAR, linear):
        F.linear = during = _PYTORCHS_LINEAR if torch.jit.is_tracing() else linear
    try:
        yield
    finally:
        if F.linear is during:  # The model may have replaced it since.
            F.linear = before


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **others: Any) -> Tensor:
    """As `F.linear`, and a watcher sees one call of that name."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    # A module that was imported within a forward pass may hold on to this function, and call it in a trace.
    if others or torch.jit.is_tracing() or any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
        return _PYTORCHS_LINEAR(input, weight, bias, **others)
    if has_torch_function(tensors):
        return handle_torch_function(linear, tensors, input, weight, bias)
    if all(map(_is_plain, tensors)) and _is_large_layer(input, weight, bias) and _is_plain_inference():
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return _PYTORCHS_LINEAR(input, weight, bias)


_register_builtin(linear, "aten::linear")  # For a model that compiles TorchScript as it runs.


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _is_large_layer(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if weight.ndim != 2 or weight.numel() < _LEAST_WEIGHTS or input.ndim < 2 or not input.numel():
        return False
    outputs, inputs = weight.shape
    if bias is not None and (bias.shape != (outputs,) or not bias.is_contiguous()):
        return False
    return input.shape[-1] == inputs and weight.is_contiguous()


def _is_plain_inference() -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active():
        return False
    return bool(torch.backends.mkldnn.enabled)


@functools.cache
def _mkl_is_slow() -> bool:
    cpu = describe_cpu()
    return "AMD" in cpu["model"] and "avx512f" in cpu["features"] and torch.backends.mkldnn.is_available()
