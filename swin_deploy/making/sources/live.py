"""Hints from the attributes of a live `nn.Module`."""

from __future__ import annotations

from typing import Any

from torch import nn

from swin_deploy.making.options import parse_size
from swin_deploy.making.sources.held_statistics import held_statistics
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.hub_configs import transformers_hints
from swin_deploy.making.sources.layouts import Translation
from swin_deploy.making.sources.timm_config import POOLINGS, timm_preprocessing
from swin_deploy.making.swin.spec import Activation, Pooling


def module_hints(module: nn.Module, found: Translation) -> Hints:
    """Read the settings that a module has as attributes, and that its state_dict lacks."""
    neck = module.get_submodule(found.neck_key) if found.neck_key else None
    hints = _trunk_hints(module, found) | Hints(neck_eps=getattr(neck, "eps", None), pooling=_pooling(module, found))
    trunk = module.get_submodule(found.prefix.rstrip("."))
    channels = next((layer.in_channels for layer in trunk.modules() if isinstance(layer, nn.Conv2d)), 3)
    held = held_statistics(module, channels)
    return hints | held.hints if held else hints


def _pooling(module: nn.Module, found: Translation) -> Pooling | None:
    """The kind of the pooling layer beside the head. None if there is no such layer, as when `forward` pools."""
    if not found.head_key:
        return None
    kinds: set[Pooling | None] = set()
    for layer in module.get_submodule(found.head_key.rpartition(".")[0]).children():
        if isinstance(kind := getattr(layer, "pool_type", None), str):
            kinds.add(POOLINGS.get(kind))
        elif type(layer).__name__.startswith(("AdaptiveAvgPool", "AdaptiveMaxPool")):
            kinds.add("max" if "Max" in type(layer).__name__ else "average")
    return kinds.pop() if len(kinds) == 1 else None


def _trunk_hints(module: nn.Module, found: Translation) -> Hints:
    trunk: Any = module.get_submodule(found.prefix.rstrip("."))
    if found.layout == "huggingface":
        owner = module.get_submodule(found.prefix.rstrip(".").rpartition(".")[0])
        model_class = type(owner if hasattr(owner, "config") else trunk).__name__
        return transformers_hints(trunk.config.to_dict() | {"architectures": [model_class]})

    attentions = [layer for layer in trunk.modules() if hasattr(layer, "qkv") and hasattr(layer, "window_size")]
    eps = next((layer.eps for layer in trunk.modules() if isinstance(layer, nn.LayerNorm)), None)
    hints = Hints(eps=eps, outer_eps=eps, activation=_activation(trunk))
    if attentions and isinstance(scale := getattr(attentions[0], "scale", None), float):
        head_width = attentions[0].qkv.in_features // attentions[0].num_heads
        hints |= Hints(qk_scale=None if scale == head_width**-0.5 else scale, usual_scale=True)
    if size := getattr(getattr(trunk, "patch_embed", None), "img_size", None):
        hints |= Hints(size=parse_size(size))
    if any(getattr(layer, "pad_small_map", False) for layer in trunk.modules()):
        hints |= Hints(dialect="mmpretrain-pad-small-map")
    if attentions and type(attentions[0]).__module__.startswith("timm.") and found.late_merges:
        hints |= _timm_hints(trunk, hints)
    return hints


def _timm_hints(trunk: Any, known: Hints) -> Hints:
    blocks = [stage.blocks[0] for stage in trunk.modules() if hasattr(stage, "blocks")]
    first_side = max(blocks[0].window_size)
    windows = []
    for block in blocks:
        side = max(block.window_size)
        # A window that spans the whole map may have shrunk to fit. The first stage's is then the configured one.
        may_have_shrunk = max(block.input_resolution) <= side
        windows.append(max(side, first_side) if may_have_shrunk else side)
    flexible = not getattr(trunk.patch_embed, "strict_img_size", True)
    return Hints(
        dialect="timm-always-partition" if getattr(blocks[0], "always_partition", False) else "timm",
        built_for=known.size if flexible else None,
        window=tuple(windows),
        pretrained_window=tuple(getattr(block.attn, "pretrained_window_size", (0,))[0] for block in blocks),
        preprocessing=timm_preprocessing(getattr(trunk, "pretrained_cfg", None) or {}),
    )


def _activation(trunk: nn.Module) -> Activation | None:
    """The MLPs' activation. V2's position bias has a ReLU of its own, in `cpb_mlp`, which does not count."""
    kinds = {type(layer).__name__: layer for name, layer in trunk.named_modules() if "cpb_mlp" not in name}
    if "GELUTanh" in kinds or getattr(kinds.get("GELU"), "approximate", "") == "tanh":
        return "gelu-tanh"
    if "GELU" in kinds:
        return "gelu"
    if "SiLU" in kinds:
        return "silu"
    return "relu" if "ReLU" in kinds else None
