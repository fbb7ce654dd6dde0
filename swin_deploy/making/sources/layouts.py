"""How each library names its tensors, and the translation to our names."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import torch

from swin_deploy.errors import InputError
from swin_deploy.making.sources.heads import NECK_PARTS, Head, read_head
from swin_deploy.making.swin.checkpoint import HeadProblem
from swin_deploy.making.swin.spec import block_name, merge_name, stage_name
from swin_deploy.support.arrays import Arrays

_AS_A_WHOLE = "--outputs model exports any module, from a transformers folder or from --model file.py:function."


@dataclass(frozen=True)
class Layout:
    """How one family of libraries names a Swin's tensors.

    `stem` is the name of the patch embedding's convolution. `trunk` matches any name that must belong to the Swin.
    `block`, `merge` and `output_norm` match the names inside those layers, and capture their indices and the rest of
    the name. `outer` maps the remaining layers to our names.
    """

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
        output_norm=r"(?!)",  # It has none, and this matches nothing.
        outer={"features.0.2": "stem.norm", "norm": "norm"},
    ),
)

# Inside a block no name means two things, so one table serves every library. "@" stands for the attention module.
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
    """The Swin that was found in a state_dict, with its tensors renamed.

    `arrays` has our names, and still holds the `coords` and `mask` buffers. `native` has the library's names, without
    the `prefix` of any wrapper. `late_merges` says that the library stores each patch merging in the stage after it.
    `head_key` and `neck_key` are the checkpoint's names for the head and for the norm before it.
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

    If other tensors might run before the head, the head is left out. It is kept if `judged` says that the gate has
    the user's own module as its reference, since wrong logits would then fail.
    """
    layout, prefix = _find_stem(tensors)
    # Heads and output norms may sit beside the trunk, one level up.
    parent = re.sub(r"[^.]+\.$", "", prefix)
    full_keys = _keys_inside(tensors, prefix, parent)
    merges = {int(match[1]) for key in full_keys if (match := re.fullmatch(layout.merge, key))}
    late_merges = layout.name in ("microsoft", "openmmlab") and min(merges, default=0) == 1

    our_names = {}
    for key, full_key in full_keys.items():
        if name := _rename(key, layout, late_merges):
            if layout.name == "openmmlab" and name.startswith("norm."):
                name = f"{stage_name(len(merges))}.{name}"  # Early mmpretrain files call the last stage's norm `norm`.
            our_names[key] = name
        elif not _IGNORED.search(key) and re.match(layout.trunk, key):
            raise InputError(f"{full_key} is not part of Swin V1 or V2. {_AS_A_WHOLE}")
    used = {full_keys[key] for key in our_names} | set(filter(_IGNORED.search, tensors))
    rest = {key: tensor for key, tensor in tensors.items() if key not in used}

    last_width = len(tensors[full_keys[f"{layout.stem}.weight"]]) * 2 ** len(merges)
    found = read_head(rest, prefix, parent, last_width, "norm.weight" in our_names.values(), head)
    if found.problem and not judged:
        found = Head(problem=found.problem)
    head_names = {f"{found.layer}.{leaf}": f"head.{leaf}" for leaf in ("weight", "bias")}
    head_names |= {f"{found.neck}.{theirs}": f"neck.{ours}" for theirs, ours in NECK_PARTS.items()}
    for full_key, name in head_names.items():
        if full_key in rest:
            full_keys[name] = full_key
            our_names[name] = name
            del rest[full_key]
    rest.pop(f"{found.neck}.num_batches_tracked", None)

    native = {key: tensors[full_keys[key]] for key in our_names}
    for key, tensor in native.items():
        if not tensor.is_floating_point():
            raise InputError(f"{full_keys[key]} holds {tensor.dtype}. Give the unquantised checkpoint.")
    arrays = {our_names[key]: tensor.detach().to("cpu", torch.float32).numpy() for key, tensor in native.items()}
    return Translation(
        layout.name, prefix, arrays, native, tuple(rest), late_merges, found.layer, found.neck, found.problem
    )


def _keys_inside(tensors: dict[str, torch.Tensor], prefix: str, parent: str) -> dict[str, str]:
    """Map each key of the trunk, without its prefix, to the full key. Output norms beside the trunk are included."""
    full_keys = {key.removeprefix(prefix): key for key in tensors if key.startswith(prefix)}
    for key in tensors:
        if match := re.fullmatch(rf"{re.escape(parent)}hidden_states_norms\.(stage)?(\d)\.(\w+)", key):
            # MaskFormer numbers these norms from 0, while other models call them stage1 to stage4.
            stage = int(match[2]) if match[1] else int(match[2]) + 1
            full_keys[f"hidden_states_norms.stage{stage}.{match[3]}"] = key
    return full_keys


def stem_prefixes(tensors: dict[str, torch.Tensor]) -> list[str]:
    """The prefix of every patch embedding that has one of the known names."""
    stems = [f"{layout.stem}.weight" for layout in _LAYOUTS]
    return [key.removesuffix(stem) for key in tensors for stem in stems if key.endswith(stem)]


def _find_stem(tensors: dict[str, torch.Tensor]) -> tuple[Layout, str]:
    """The layout and the prefix of the one Swin among the tensors."""
    for variant, pattern in _OTHER_ARCHITECTURES.items():
        if any(re.search(pattern, key) for key in tensors):
            raise InputError(f"This is {variant}, which is not supported as a bare checkpoint. {_AS_A_WHOLE}")
    found = []
    for layout in _LAYOUTS:
        for key in tensors:
            prefix = key.removesuffix(f"{layout.stem}.weight")
            if prefix == key or not _has_window_attention(tensors, layout, prefix):
                continue
            found.append((layout, prefix))
    if not found:
        raise InputError(
            "This is not a Swin Transformer: no patch embedding followed by window attention was found "
            f"(the first tensor is {next(iter(tensors), 'missing')}). For an upscaler, add --task image. "
            f"{_AS_A_WHOLE}"
        )
    if len(found) > 1:
        raise InputError(
            f"The checkpoint holds several Swins ({', '.join(repr(prefix) for _, prefix in found)}). "
            f"Save the one that you want by itself. {_AS_A_WHOLE}"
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
    """Our name for a tensor of the trunk, or None if it has none."""
    # torchvision numbers the stem, the stages and the merges between them in one sequence.
    sequential = layout.name == "torchvision"
    if match := re.fullmatch(layout.block, key):
        part = _lookup(_ATTENTION.sub("@", match[3]), _BLOCK_NAMES)
        stage = int(match[1]) // 2 if sequential else int(match[1])
        return f"{block_name(stage, int(match[2]))}.{part}" if part else None
    if match := re.fullmatch(layout.merge, key):
        part = _lookup(match[2], {"norm": "norm", "reduction": "reduction"})
        stage = int(match[1])
        if sequential:
            stage = stage // 2 - 1
        elif late_merges:
            stage -= 1
        return f"{merge_name(stage)}.{part}" if part else None
    if match := re.fullmatch(layout.output_norm, key):
        first_index = 1 if layout.name == "huggingface" else 0
        return f"{stage_name(int(match[1]) - first_index)}.norm.{match[2]}"
    return _lookup(key, layout.outer | {layout.stem: "stem.proj"})


def unfold_to_concat(array: np.ndarray) -> np.ndarray:
    """Reorder the last axis from OpenMMLab's (channel, dy, dx) to everyone else's (dx, dy, channel)."""
    grouped = array.reshape(*array.shape[:-1], -1, 2, 2)
    return np.ascontiguousarray(grouped.swapaxes(-1, -3)).reshape(array.shape)
