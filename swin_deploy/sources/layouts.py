"""How each library names its tensors, and the translation to our names."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import torch

from swin_deploy.errors import InputError
from swin_deploy.sources.heads import NECK_PARTS, read_head
from swin_deploy.values.checkpoint import HeadProblem
from swin_deploy.values.spec import Arrays, block_name, merge_name, stage_name


@dataclass(frozen=True)
class Layout:
    """Key patterns of one family. `outer` maps whole layers; `block` and `merge` capture indices."""

    name: str
    stem: str
    trunk: str
    block: str
    merge: str
    output_norm: str
    outer: dict[str, str]


_LAYOUTS = (
    Layout(
        "microsoft",
        stem="patch_embed.proj",
        trunk=r"layers[._]\d|patch_embed\.",
        block=r"layers[._](\d+)\.blocks\.(\d+)\.(.+)",
        merge=r"layers[._](\d+)\.downsample\.(.+)",
        output_norm=r"norm(\d)\.(.+)",
        outer={"patch_embed.norm": "stem.norm", "norm": "norm", "absolute_pos_embed": "position"},
    ),
    Layout(
        "openmmlab",
        stem="patch_embed.projection",
        trunk=r"stages\.\d|patch_embed\.",
        block=r"stages\.(\d+)\.blocks\.(\d+)\.(.+)",
        merge=r"stages\.(\d+)\.downsample\.(.+)",
        output_norm=r"norm(\d)\.(.+)",
        outer={"patch_embed.norm": "stem.norm", "norm": "norm", "absolute_pos_embed": "position"},
    ),
    Layout(
        "huggingface",
        stem="embeddings.patch_embeddings.projection",
        trunk=r"encoder\.layers\.",
        block=r"encoder\.layers\.(\d+)\.blocks\.(\d+)\.(.+)",
        merge=r"encoder\.layers\.(\d+)\.downsample\.(.+)",
        output_norm=r"hidden_states_norms\.stage(\d)\.(.+)",
        outer={
            "embeddings.norm": "stem.norm",
            "layernorm": "norm",
            "embeddings.position_embeddings": "position",
        },
    ),
    Layout(
        "torchvision",
        stem="features.0.0",
        trunk=r"features\.\d",
        block=r"features\.(\d*[13579])\.(\d+)\.(.+)",
        merge=r"features\.(\d*[2468])\.(.+)",
        output_norm=r"(?!)",
        outer={"features.0.2": "stem.norm", "norm": "norm"},
    ),
)

# Inside a block no spelling means two things, so one table serves every library.
_ATTENTION = re.compile(r"^(attn\.w_msa|attn|attention\.self|attention)\.")
_BLOCK_PARTS = {
    "norm1": ("norm1", "layernorm_before"),
    "norm2": ("norm2", "layernorm_after"),
    "qkv": ("@qkv",),
    "q": ("@query", "@q_proj"),
    "k": ("@key", "@k_proj"),
    "v": ("@value", "@v_proj"),
    "q.bias": ("@q_bias",),
    "v.bias": ("@v_bias",),
    "proj": ("@proj", "@output.dense", "@o_proj"),
    "fc1": ("mlp.fc1", "mlp.0", "intermediate.dense", "ffn.layers.0.0"),
    "fc2": ("mlp.fc2", "mlp.3", "output.dense", "ffn.layers.1"),
    "table": ("@relative_position_bias_table", "@relative_position_bias.relative_position_bias_table"),
    "logit_scale": ("@logit_scale",),
    "cpb1": ("@cpb_mlp.0", "@rpe_mlp.0", "@continuous_position_bias_mlp.0"),
    "cpb2": ("@cpb_mlp.2", "@rpe_mlp.2", "@continuous_position_bias_mlp.2"),
    "coords": ("@relative_coords_table",),
    "mask": ("attn_mask",),
}
_BLOCK_NAMES = {theirs: ours for ours, spellings in _BLOCK_PARTS.items() for theirs in spellings}
_IGNORED = re.compile(r"(relative_position_index|\.k_bias|\.attn\.attn_mask|^n_averaged)$")
_OTHER_ARCHITECTURES = {
    "Swin-MoE": r"_moe_layer|\.experts\.",
    "Swin-MLP": r"spatial_mlp",
    "timm's SwinV2-CR": r"meta_mlp",
    "SwinV2 with extra block norms (huge, giant)": r"blocks\.\d+\.norm3\.",
}


@dataclass(frozen=True)
class Translation:
    """The Swin found in a state dict.

    `arrays` has our names, and still holds the `coords` and `mask` buffers. `native` has the library's
    names less the prefix. `late_merges` means that each merge was filed under the stage after it.
    """

    layout: str
    prefix: str
    arrays: Arrays
    native: dict[str, torch.Tensor]
    left_out: tuple[str, ...]
    late_merges: bool
    head_key: str | None
    neck_key: str | None = None
    head_problem: HeadProblem | None = None


def translate(tensors: dict[str, torch.Tensor], head: str | None = None, judged: bool = False) -> Translation:
    """Find the Swin under whatever prefixes it has, and rename its tensors. `head` names the head's layer.

    A head in doubt is left out, unless the user's own module is there for it to be `judged` by.
    """
    layout, prefix = _find_stem(tensors)
    # Heads and output norms may sit beside the trunk, one level up.
    parent = re.sub(r"[^.]+\.$", "", prefix)
    keys = {key.removeprefix(prefix): key for key in tensors if key.startswith(prefix)}
    for key in tensors:
        # MaskFormer numbers these norms from 0, where other models name the stage.
        if match := re.fullmatch(rf"{re.escape(parent)}hidden_states_norms\.(stage)?(\d)\.(\w+)", key):
            keys[f"hidden_states_norms.stage{int(match[2]) + (not match[1])}.{match[3]}"] = key
    merges = {int(match[1]) for key in keys if (match := re.fullmatch(layout.merge, key))}
    late_merges = layout.name in ("microsoft", "openmmlab") and min(merges, default=0) == 1

    names = {}
    for key, full in keys.items():
        if name := _rename(key, layout, late_merges):
            # Early mmpretrain files call the last stage's norm just `norm`.
            last = layout.name == "openmmlab" and name.startswith("norm.")
            names[key] = f"{stage_name(len(merges))}.{name}" if last else name
        elif not _IGNORED.search(key) and re.match(layout.trunk, key):
            raise InputError(f"{full} is not part of Swin V1 or V2. To trace modified blocks, use --outputs model.")
    used = {keys[key] for key in names} | set(filter(_IGNORED.search, tensors))
    rest = {key: tensor for key, tensor in tensors.items() if key not in used}
    width = len(tensors[keys[f"{layout.stem}.weight"]]) << len(merges)
    found = read_head(rest, prefix, parent, width, "norm.weight" in names.values(), head)
    head, neck = (found.layer, found.neck) if judged or not found.problem else (None, None)
    parts = {f"{head}.{leaf}": f"head.{leaf}" for leaf in ("weight", "bias")}
    parts |= {f"{neck}.{theirs}": f"neck.{ours}" for theirs, ours in NECK_PARTS.items()}
    for key in parts.keys() & rest.keys():
        keys[parts[key]], names[parts[key]] = key, parts[key]
        del rest[key]
    rest.pop(f"{neck}.num_batches_tracked", None)

    native = {key: tensors[keys[key]] for key in names}
    for key, tensor in native.items():
        if not tensor.is_floating_point():
            raise InputError(f"{keys[key]} holds {tensor.dtype}. Give the unquantised checkpoint.")
    arrays = {names[key]: tensor.detach().to("cpu", torch.float32).numpy() for key, tensor in native.items()}
    return Translation(layout.name, prefix, arrays, native, tuple(rest), late_merges, head, neck, found.problem)


def stem_prefixes(tensors: dict[str, torch.Tensor]) -> list[str]:
    """The prefix of every patch embedding that has one of the known names."""
    stems = [f"{layout.stem}.weight" for layout in _LAYOUTS]
    return [key.removesuffix(stem) for key in tensors for stem in stems if key.endswith(stem)]


def _find_stem(tensors: dict[str, torch.Tensor]) -> tuple[Layout, str]:
    for variant, pattern in _OTHER_ARCHITECTURES.items():
        if any(re.search(pattern, key) for key in tensors):
            raise InputError(f"This is {variant}, which is not supported. Give a Swin V1 or V2.")
    found = []
    for layout in _LAYOUTS:
        for key, tensor in tensors.items():
            prefix = key.removesuffix(f"{layout.stem}.weight")
            if prefix == key or not _has_window_attention(tensors, layout, prefix):
                continue
            if tensor.ndim == 5:
                raise InputError("This is a Video Swin, which is not supported. Give an image model.")
            found.append((layout, prefix))
    if not found:
        raise InputError(
            "This is not a Swin Transformer: no patch embedding followed by window attention was found "
            f"(the first tensor is {next(iter(tensors), 'missing')}). Give a Swin V1 or V2 checkpoint, or use "
            "--outputs model."
        )
    if len(found) > 1:
        raise InputError(
            f"The checkpoint holds several Swins ({', '.join(repr(prefix) for _, prefix in found)}). "
            "Save the one that you want by itself, or use --outputs model."
        )
    return found[0]


def _has_window_attention(tensors: dict[str, torch.Tensor], layout: Layout, prefix: str) -> bool:
    block = re.compile(re.escape(prefix) + layout.block)
    return any(key.endswith(("bias_table", "logit_scale")) and block.fullmatch(key) for key in tensors)


def _lookup(key: str, table: dict[str, str]) -> str | None:
    layer, _, leaf = key.rpartition(".")
    if layer in table and leaf in ("weight", "bias"):
        return f"{table[layer]}.{leaf}"
    return table.get(key)


def _rename(key: str, layout: Layout, late_merges: bool) -> str | None:
    sequential = layout.name == "torchvision"
    if match := re.fullmatch(layout.block, key):
        part = _lookup(_ATTENTION.sub("@", match[3]), _BLOCK_NAMES)
        stage = int(match[1]) // 2 if sequential else int(match[1])
        return part and f"{block_name(stage, int(match[2]))}.{part}"
    if match := re.fullmatch(layout.merge, key):
        part = _lookup(match[2], {"norm": "norm", "reduction": "reduction"})
        stage = int(match[1]) // 2 - 1 if sequential else int(match[1]) - late_merges
        return part and f"{merge_name(stage)}.{part}"
    if match := re.fullmatch(layout.output_norm, key):
        return f"{stage_name(int(match[1]) - (layout.name == 'huggingface'))}.norm.{match[2]}"
    return _lookup(key, layout.outer | {layout.stem: "stem.proj"})


def unfold_to_concat(array: np.ndarray) -> np.ndarray:
    """Reorder the last axis from OpenMMLab's (channel, dy, dx) to everyone else's (dx, dy, channel)."""
    grouped = array.reshape(*array.shape[:-1], -1, 2, 2)
    return np.ascontiguousarray(grouped.swapaxes(-1, -3)).reshape(array.shape)
