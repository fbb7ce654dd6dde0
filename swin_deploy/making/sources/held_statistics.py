"""A mean and a standard deviation that a module holds, as Detectron2's and OpenMMLab's models do."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from swin_deploy.bundle.guesses import Guess
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.preprocessing import LARGEST_STATISTIC

_MEAN = re.compile(r"_?((pixel|image|img|input|rgb|norm|normalize|data|dataset|imagenet)_)?means?", re.IGNORECASE)
# Attributes that are no modules, and may hold the two.
_HOLDERS = re.compile(r"\w*(preprocess|norm_cfg|normali[sz])\w*|cfg|config|hparams")


@dataclass(frozen=True)
class HeldStatistics:
    """`mean` and `std` are on a scale of 0 to 1, and were held on one of 0 to `white`.

    They are the attributes or the keys `names` of what has the path `holder`.
    """

    holder: str
    names: tuple[str, str]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    white: int
    is_bgr: bool

    def __str__(self) -> str:
        return self.paths[0]

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(f"{self.holder}.{name}".lstrip(".") for name in self.names)

    @property
    def hints(self) -> Hints:
        """For a bundle that holds only the Swin, and so must apply them itself."""
        text = f"the mean and the std are those that the model holds in {self}{self.order} (--mean, --std)"
        return Hints(pixels=self.settings, guesses=(Guess(text, "pixels"),))

    @property
    def order(self) -> str:
        return ", for channels in BGR order" if self.is_bgr else ""

    @property
    def settings(self) -> dict[str, Any]:
        """As fields of `Preprocessing`."""
        if self.is_bgr:
            return {"mean": self.mean[::-1], "std": self.std[::-1], "bgr": True}
        return {"mean": self.mean, "std": self.std}


def held_statistics(module: nn.Module, channels: int) -> HeldStatistics | None:
    """The outermost pair that could be for pixels."""
    return _first_pair(_holders(module), channels)


def stored_statistics(tensors: Mapping[str, torch.Tensor]) -> HeldStatistics | None:
    """As `held_statistics`, for the buffers of three colours in a state_dict."""
    holders: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if tensor.numel() == 3:
            path, _, name = key.rpartition(".")
            holders[path][name] = tensor
    return _first_pair(holders.items(), 3)


def _first_pair(holders: Iterable[tuple[str, Any]], channels: int) -> HeldStatistics | None:
    for path, holder in holders:
        entries = _entries(holder)
        for name in filter(_MEAN.fullmatch, map(str, entries)):
            other = name.replace("mean", "std").replace("MEAN", "STD")
            mean, std = (_numbers(entries.get(key)) for key in (name, other))
            if not {len(mean), len(std)} <= {1, channels} or not (mean.min() >= 0 and std.min() > 0):
                continue
            largest = max(mean.max(), std.max())
            if largest > 255 or (largest > 1 and len(mean) < channels and name == "mean"):  # Those of a target.
                continue
            white = 255 if largest > LARGEST_STATISTIC else 1
            values = (tuple(np.resize(each / white, channels).round(7).tolist()) for each in (mean, std))
            # mmengine reads images as BGR, and records whether it converts them.
            is_bgr = channels == 3 and any(entries.get(key) is False for key in ("_channel_conversion", "to_rgb"))
            return HeldStatistics(path, (name, other), next(values), next(values), white, is_bgr)
    return None


def _entries(holder: Any) -> Mapping[str, Any]:
    if isinstance(holder, nn.Module):
        return {**vars(type(holder)), **vars(holder), **holder._buffers, **holder._parameters}
    return holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})


def _holders(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, layer in sorted(module.named_modules(), key=lambda pair: pair[0].count(".")):
        yield path, layer
        for name in filter(_HOLDERS.fullmatch, vars(layer)):
            yield f"{path}.{name}".lstrip("."), vars(layer)[name]


def _numbers(value: Any) -> Any:
    """Empty for anything that is not numbers."""
    try:
        return torch.as_tensor(value, dtype=torch.float64).detach().cpu().numpy().ravel()
    except (TypeError, ValueError, RuntimeError):
        return np.zeros(0)
