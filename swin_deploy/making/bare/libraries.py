"""The source library's own model, built for one size from the checkpoint's untranslated tensors.

Each builder returns None when its library cannot express the spec, for example after `--dialect`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swin_deploy.making.swin.checkpoint import Checkpoint
from swin_deploy.making.swin.spec import Spec
from swin_deploy.support.arrays import Size

# Maps a batch to logits, or to a list of stage maps in NCHW.
Forward = Callable[[Tensor], Any]

_BUFFERS = ("relative_position_index", "relative_coords_table", "attn_mask")
_HEAD = re.compile(r"^head\.(?=weight|bias)")


def library_model(checkpoint: Checkpoint, size: Size, logits: bool) -> tuple[str, nn.Module] | None:
    """The library's name and its model, or None if it is not installed or does not apply."""
    spec = checkpoint.spec
    layout = checkpoint.native.layout
    choices = {
        "microsoft": ("timm", "timm", _timm),
        "torchvision": ("torchvision", "torchvision", _torchvision),
        "huggingface": ("huggingface", "transformers", _transformers),
    }
    if layout not in choices or spec.qk_scale:
        return None
    dialect, library, build = choices[layout]
    if not spec.dialect.name.startswith(dialect) or len({s.hidden / s.width for s in spec.stages}) > 1:
        return None
    tensors = {
        key: tensor.float()
        for key, tensor in checkpoint.native.tensors.items()
        if not key.endswith(_BUFFERS) and not key.startswith("neck.") and (logits or not _HEAD.match(key))
    }
    try:
        model = build(checkpoint, tensors, size, logits)
    except ImportError:
        return None
    return None if model is None else (library, model.eval())


def library_forward(library: str, model: Any, spec: Spec, logits: bool) -> Forward:
    """How to get the wanted outputs from a library's model, whether built here or live."""
    if library == "transformers":
        return partial(_transformers_forward, model, spec, logits)
    if logits:
        return model

    def stage_maps(x: Tensor) -> list[Tensor]:
        maps = []
        if library == "torchvision":
            for index, layer in enumerate(model.features):
                x = layer(x)
                if index % 2:  # The stages alternate with the embedding and the merges.
                    maps.append(x)
        else:
            x = model.patch_embed(x)
            maps = [x := stage(x) for stage in model.modules() if hasattr(stage, "blocks")]
        return [stage.permute(0, 3, 1, 2) for stage in maps]

    return stage_maps


def _load(model: nn.Module, tensors: dict[str, Tensor], head: str, logits: bool) -> nn.Module:
    """Load every parameter that the wanted outputs depend on."""
    tensors = {_HEAD.sub(f"{head}.", key): tensor for key, tensor in tensors.items()}
    if logits:
        tensors.setdefault(f"{head}.bias", torch.zeros(len(tensors[f"{head}.weight"])))
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    idle = () if logits else ("norm.", "head.")
    if problems := [key for key in missing + unexpected if not key.endswith(_BUFFERS) and not key.startswith(idle)]:
        raise AssertionError(f"{type(model).__name__} does not match the checkpoint at {problems[:3]}")
    return model


def _common(spec: Spec, checkpoint: Checkpoint) -> tuple[dict[str, Any], bool]:
    first = spec.stages[0]
    arguments = {
        "embed_dim": first.width,
        "depths": [stage.depth for stage in spec.stages],
        "num_heads": [stage.heads for stage in spec.stages],
        # The libraries truncate width * ratio.
        "mlp_ratio": first.hidden / first.width + 1e-9,
    }
    return arguments, "stage1.block1.qkv.bias" in checkpoint.weights


def _stock(checkpoint: Checkpoint) -> bool:
    """Whether the model uses only what timm's and torchvision's constructors offer."""
    spec = checkpoint.spec
    weights = checkpoint.weights
    extras = any(re.fullmatch(r"position|stage\d+\.norm\.weight", name) for name in weights)
    return spec.activation == "gelu" and spec.eps == spec.outer_eps and "stem.norm.weight" in weights and not extras


def _timm(checkpoint: Checkpoint, tensors: dict[str, Tensor], size: Size, logits: bool) -> nn.Module | None:
    from timm.models import swin_transformer, swin_transformer_v2

    spec = checkpoint.spec
    if not _stock(checkpoint) or any("rpe_mlp" in key for key in tensors):
        return None
    arguments, qkv_bias = _common(spec, checkpoint)
    module: Any = swin_transformer if spec.version == 1 else swin_transformer_v2
    if spec.version == 2:
        arguments["pretrained_window_sizes"] = [stage.pretrained_window for stage in spec.stages]
    model = getattr(module, "SwinTransformer" if spec.version == 1 else "SwinTransformerV2")(
        img_size=spec.built_for or size,
        strict_img_size=not spec.built_for,
        patch_size=spec.patch,
        in_chans=spec.channels,
        num_classes=spec.classes if logits else 0,
        window_size=[(stage.window, stage.window) for stage in spec.stages],
        always_partition=spec.dialect.small_map == "keep",
        qkv_bias=qkv_bias,
        norm_layer=partial(nn.LayerNorm, eps=spec.eps),
        **arguments,
    )
    tensors = module.checkpoint_filter_fn({key.replace("layers_", "layers."): t for key, t in tensors.items()}, model)
    return _load(model, tensors, "head.fc", logits)


def _torchvision(checkpoint: Checkpoint, tensors: dict[str, Tensor], size: Size, logits: bool) -> nn.Module | None:
    from torchvision.models import swin_transformer as module

    spec = checkpoint.spec
    arguments, qkv_bias = _common(spec, checkpoint)
    window = spec.stages[0].window
    resized = any(len(t) != (2 * window - 1) ** 2 for key, t in tensors.items() if key.endswith("bias_table"))
    uniform = all(stage.window == window and not stage.pretrained_window for stage in spec.stages)
    if not (_stock(checkpoint) and qkv_bias and uniform) or resized:
        return None
    if spec.version == 2:
        arguments |= {"block": module.SwinTransformerBlockV2, "downsample_layer": module.PatchMergingV2}
    model = module.SwinTransformer(
        patch_size=[spec.patch] * 2,
        window_size=[window] * 2,
        num_classes=spec.classes or 1,
        norm_layer=partial(nn.LayerNorm, eps=spec.eps),
        **arguments,
    )
    model.features[0][0] = nn.Conv2d(spec.channels, spec.stages[0].width, spec.patch, spec.patch)
    return _load(model, tensors, "head", logits)


def _transformers(checkpoint: Checkpoint, tensors: dict[str, Tensor], size: Size, logits: bool) -> nn.Module | None:
    import transformers

    spec = checkpoint.spec
    weights = checkpoint.weights
    window = spec.stages[0].window
    rows = {len(array) for name, array in weights.items() if name.endswith(".table")}
    if spec.outer_eps != 1e-5 or {stage.window for stage in spec.stages} != {window}:
        return None
    if rows - {(2 * window - 1) ** 2} or (logits and (spec.dialect.small_map == "keep" or "head.bias" not in weights)):
        return None
    if "position" in weights and (spec.version == 2 or int(transformers.__version__.split(".")[0]) < 5):
        return None
    arguments, qkv_bias = _common(spec, checkpoint)
    family = "Swin" if spec.version == 1 else "Swinv2"
    if spec.version == 2:
        arguments["pretrained_window_sizes"] = [stage.pretrained_window for stage in spec.stages]
    own = [side * spec.patch for side in weights["position"].shape[1:]] if "position" in weights else None
    config = getattr(transformers, f"{family}Config")(
        image_size=own or list(spec.built_for or size),
        patch_size=spec.patch,
        num_channels=spec.channels,
        window_size=window,
        qkv_bias=qkv_bias,
        hidden_act={"gelu-tanh": "gelu_pytorch_tanh"}.get(spec.activation, spec.activation),
        layer_norm_eps=spec.eps,
        use_absolute_embeddings=bool(own),
        num_labels=spec.classes or 1,
        **arguments,
    )
    norms = {key: tensors.pop(key) for key in list(tensors) if key.startswith("hidden_states_norms.")}
    if logits:
        tensors = {
            _HEAD.sub("classifier.", key) if _HEAD.match(key) else f"{family.lower()}.{key}": tensor
            for key, tensor in tensors.items()
        }
    else:
        for leaf in ("weight", "bias"):  # The last norm does not reach the stage maps.
            tensors.setdefault(f"layernorm.{leaf}", torch.ones(spec.stages[-1].width))
    transformers.utils.logging.disable_progress_bar()
    kind = getattr(transformers, family + ("ForImageClassification" if logits else "Model"))
    model, report = kind.from_pretrained(None, config=config, state_dict=tensors, output_loading_info=True)
    # Version 4 counts the index buffers among the weights, and builds them all the same.
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith(_BUFFERS)):
        raise AssertionError(f"transformers found no tensor for {missing[:3]}")
    model.hidden_states_norms = nn.ModuleDict(
        {key.split(".")[1]: nn.LayerNorm(len(tensor)) for key, tensor in norms.items()}
    )
    model.load_state_dict(norms, strict=False)
    return model


def _transformers_forward(model: Any, spec: Spec, logits: bool, x: Tensor) -> Any:
    trunk = next(layer for layer in model.modules() if hasattr(layer, "embeddings") and hasattr(layer, "encoder"))
    if spec.version == 1:
        # A V1 layer overwrites its window and shift on a small map, and keeps them for later calls.
        for stage, settings in zip(trunk.encoder.layers, spec.stages, strict=True):
            for index, block in enumerate(stage.blocks):
                block.window_size = settings.window
                block.shift_size = settings.window // 2 if index % 2 else 0
    resize = {"interpolate_pos_encoding": True} if trunk.embeddings.position_embeddings is not None else {}
    if logits:
        return model(x, **resize)
    tokens, grid = trunk.embeddings(x, **resize)
    keep = {"always_partition": True} if spec.dialect.small_map == "keep" else {}
    maps = trunk.encoder(
        tokens, grid, output_hidden_states=True, output_hidden_states_before_downsampling=True, **keep
    ).reshaped_hidden_states[1:]
    norms = getattr(model, "hidden_states_norms", {})
    return [
        norms[name](stage.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if (name := f"stage{i}") in norms else stage
        for i, stage in enumerate(maps, 1)
    ]
