"""Working out, from a whole model's outputs, how its task must read them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from swin_deploy.bundle.decoding import Cover, Decoding, OutputScale, Role
from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.sizes import size_text
from swin_deploy.errors import InputError
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.whole.eager.forward import ForwardPass
from swin_deploy.making.whole.opening.hints import (
    IF_EVERY_PIXEL_IS_CLAIMED,
    classes_of_detector,
    has_model_type,
    is_of_transformers,
)
from swin_deploy.making.whole.opening.loaded_module import LoadedModule
from swin_deploy.making.whole.trials.cover_reading import cover_of
from swin_deploy.making.whole.trials.scale_reading import scale_of
from swin_deploy.making.whole.trials.survey import Survey
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.sqnr import decibels
from swin_deploy.tasks.base import as_planes, sigmoid, softmax
from swin_deploy.tasks.prompts import TOKENS

# What transformers and torchvision call a model's main map.
_USUAL_NAMES = ("logits", "predicted_depth", "reconstruction", "alphas", "out")
_WITH_CLASSES = ("segmentation", "regions")
_PROMPT_THRESHOLD = 0.25
_MASK2FORMER_SIDE = 384
# A map's two scales may differ by this factor, as each side is rounded at every stride.
_MOST_STRETCH = 1.5
_LEAST_CLAIM = 0.1
_LEAST_TILED_PSNR = 40


class Unfit(InputError):
    """The model's outputs are not those of the task."""


def with_decoding(loaded: LoadedModule, forward: ForwardPass, found: Survey, scale: OutputScale | None) -> LoadedModule:
    """`scale` is what the user said of the output's numbers."""
    signature = found.signature
    if signature.stacked:
        raise Unfit("A task is for one picture or volume, and this model takes a stack of pictures. Remove --task.")
    if signature.takes_volumes:
        loaded = _with_volume(loaded, signature)
    elif loaded.task in ("detection", "instances"):
        loaded = _with_detections(loaded, signature)
    elif loaded.task == "panoptic":
        if not (queries := _mask_queries(loaded, signature)):
            raise _unfit(loaded, signature, "class_queries_logits and masks_queries_logits, as MaskFormer gives them")
        loaded = replace(loaded, decoding=queries)
    elif loaded.task == "segmentation" and (queries := _mask_queries(loaded, signature)):
        if IF_EVERY_PIXEL_IS_CLAIMED in loaded.guesses:
            _check_claims_every_pixel(queries, found.outputs)
        loaded = replace(loaded, decoding=queries)
    else:
        loaded = _with_map(loaded, forward, found)
    decoding = loaded.decoding
    assert decoding
    if _has_a_scale(loaded, found.outputs):
        if not scale:
            scale, guess = scale_of(loaded, decoding, forward)
            loaded = replace(loaded, guesses=(*loaded.guesses, guess))
        if scale == "input" and (loaded.task != "image" or decoding.classes != loaded.channels):
            raise InputError("--output-scale input is for a picture with the input's channels. Give another scale.")
        decoding = replace(decoding, scale=scale)
    elif scale:
        raise InputError("--output-scale is for a matte, a one-class mask, regions or a picture. Remove it.")
    if loaded.preprocessing.turn:
        raise Unfit("The processor turns some images, and no task turns its result back. Give --resize fit.")
    if loaded.preprocessing.crops and loaded.task in ("matte", "regions") and not signature.sizes:
        raise Unfit(
            f"Images are cropped, and --task {loaded.task} cannot mark a pixel as unseen. Give --resize squash."
        )

    step = _tile_step(found.submodules.values(), signature, 2 if loaded.task == "image" else 4)
    if loaded.preprocessing.keeps_every_pixel and not signature.takes_volumes:
        divisor = loaded.preprocessing.size_divisor or step
        loaded = replace(loaded, preprocessing=replace(loaded.preprocessing, size_divisor=divisor))
        step = max(step, divisor)
    if loaded.minds_tiles:
        _check_seams(forward, step)
    return replace(loaded, decoding=replace(decoding, tile_step=step, reduce_labels=loaded.reduce_labels))


def _volumes_among(signature: Signature) -> list[str]:
    floats = (name for name, port in signature.ports.items() if port.batched and port.dtype.startswith("float"))
    return [name for name in floats if signature.outputs[name][1:] == signature.size]


def _with_volume(loaded: LoadedModule, signature: Signature) -> LoadedModule:
    if loaded.task not in _WITH_CLASSES:
        raise Unfit(f"--task {loaded.task} is for pictures. For a volume, give --task segmentation, regions or none.")
    names = _volumes_among(signature)
    if len(names) != 1:
        raise _unfit(loaded, signature, f"one output of classes x {size_text(signature.size)}")
    loaded, classes = _with_classes(loaded, signature.outputs[names[0]][0])
    return replace(loaded, decoding=Decoding("volume", {"map": names[0]}, classes))


def _with_classes(loaded: LoadedModule, scores: int) -> tuple[LoadedModule, int]:
    """A segmenter's lone score for each pixel is that of a foreground."""
    if scores > 1 or loaded.task == "regions":
        _check_labels(loaded, scores)
        return loaded, scores
    _check_labels(loaded, 2, 1)
    return replace(loaded, labels=("background", *(loaded.labels or ("foreground",)))[-2:]), 2


def _unfit(loaded: LoadedModule, signature: Signature, needed: str) -> Unfit:
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}".strip() for name, shape in signature.outputs.items())
    remedy = "Reshape the output in your module, check that --keep has it, or choose another --task."
    return Unfit(f"--task {loaded.task} needs {needed}. The model gives {shapes}. {remedy}")


def _check_labels(loaded: LoadedModule, *counts: int) -> None:
    if loaded.labels and len(loaded.labels) not in counts:
        raise InputError(
            f"There are {len(loaded.labels)} labels, and the model has {counts[0]} classes. Give one for each."
        )


def _mask_queries(loaded: LoadedModule, signature: Signature) -> Decoding | None:
    outputs: dict[Role, str] = {"logits": "class_queries_logits", "masks": "masks_queries_logits"}
    if not signature.outputs.keys() >= set(outputs.values()):
        return None
    classes = signature.outputs[outputs["logits"]][-1] - 1
    _check_labels(loaded, classes)
    if loaded.task != "segmentation" and has_model_type(loaded.original, "oneformer"):
        return Decoding("oneformer-queries", outputs, classes)
    resizes = has_model_type(loaded.original, "mask2former")
    return Decoding("mask-queries", outputs, classes, mask_side=_MASK2FORMER_SIDE if resizes else None)


def _check_claims_every_pixel(queries: Decoding, outputs: Arrays) -> None:
    """A model that was trained for instances leaves the background to no query."""
    is_object = 1 - softmax(outputs[queries.outputs["logits"]])[:, -1]
    claims = np.tensordot(is_object, sigmoid(outputs[queries.outputs["masks"]]), axes=1)
    if (claims < _LEAST_CLAIM).any():  # Trial images are full of objects, so they have little background.
        raise Unfit("Its masks leave pixels with no class. Give --task instances, or else --task segmentation.")


def _with_detections(loaded: LoadedModule, signature: Signature) -> LoadedModule:
    if decoding := _mask_queries(loaded, signature) or _boxes(loaded, signature):
        return replace(loaded, decoding=decoding)
    outputs: dict[Role, str] = {"logits": "logits", "boxes": "pred_boxes"}
    if loaded.task == "instances":
        raise _unfit(loaded, signature, "boxes, scores, labels and masks, or MaskFormer's two outputs of queries")
    if not signature.outputs.keys() >= set(outputs.values()):
        raise _unfit(loaded, signature, "boxes, scores and labels, or logits and pred_boxes")
    if TOKENS in signature.inputs:
        decoding = Decoding("phrase-queries", outputs, threshold=_PROMPT_THRESHOLD)
        decoding = replace(decoding, prompt=loaded.prompt, needs_prompt=loaded.needs_prompt)
        return replace(loaded, decoding=decoding, labels=())
    scores = signature.outputs["logits"][-1]
    _check_labels(loaded, scores - 1, scores)
    if len(loaded.labels) == scores:
        return replace(loaded, decoding=Decoding("sigmoid-queries", outputs, scores))
    guesses = () if loaded.labels else (Guess(f"the last of {scores} classes means no object, as in DETR (--labels)"),)
    return replace(loaded, decoding=Decoding("softmax-queries", outputs, scores - 1), guesses=loaded.guesses + guesses)


def _boxes(loaded: LoadedModule, signature: Signature) -> Decoding | None:
    """torchvision returns a list with a dict for each image, whose outputs have names such as `output_0_boxes`."""
    roles: list[Role] = ["boxes", "scores", "labels"]
    if loaded.task == "instances":
        roles.append("masks")
    for prefix in ("", "output_0_"):
        outputs = {role: prefix + role for role in roles}
        if signature.outputs.keys() >= set(outputs.values()):
            _check_names_every_class(loaded)
            return Decoding("boxes", outputs)
    return None


def _check_names_every_class(loaded: LoadedModule) -> None:
    """A dataset's list starts at its class 1, so each box would get the next class's name."""
    count = classes_of_detector(loaded.original)
    if count and 0 < len(loaded.labels) < count:
        raise InputError(
            f"There are {len(loaded.labels)} labels, and the detector has {count} classes. Give one for each index "
            "from 0, which is usually the background."
        )


def _with_map(loaded: LoadedModule, forward: ForwardPass, found: Survey) -> LoadedModule:
    signature = forward.signature
    names = [name for name, output in found.outputs.items() if _is_map(loaded, signature, name, output)]
    if len(names) > 1:
        names = [name for name in names if name in _USUAL_NAMES] or names
    if len(names) > 1 and loaded.task == "image":
        names = [name for name in names if found.outputs[name].shape[-1] % signature.size[1] == 0] or names
    if len(names) > 1:
        raise Unfit(f"Each of {', '.join(names)} could be the model's {loaded.task}. Choose one with --keep.")
    if not names:
        needed = {
            "segmentation": "an output of classes x rows x columns",
            "regions": "an output of regions x rows x columns",
            "image": "an output of channels x rows x columns",
        }
        raise _unfit(loaded, signature, needed.get(loaded.task, "an output of rows x columns, with one channel"))
    planes = as_planes(found.outputs[names[0]])
    classes = len(planes)
    if loaded.task not in _WITH_CLASSES:
        if loaded.labels:
            raise InputError(f"--task {loaded.task} has no classes. Remove --labels.")
    elif planes.dtype.kind != "f":
        classes = len(loaded.labels) or 255
    else:
        loaded, classes = _with_classes(loaded, classes)
    cover = _checked_cover(loaded, forward, found, names[0])
    return replace(loaded, decoding=Decoding("map", {"map": names[0]}, classes, cover=cover))


def _checked_cover(loaded: LoadedModule, forward: ForwardPass, found: Survey, name: str) -> Cover | None:
    """transformers' own post-processing says that each of its models' maps spans the input."""
    size = forward.signature.size
    cells = forward.signature.outputs[name][-2:]
    cover = None
    if not is_of_transformers(loaded.original):
        # With adapters, the survey's paths are those of the merged copy.
        blocks = _blocks_that_keep_their_shape(found) if loaded.module is loaded.original else set()
        cover = cover_of(forward, name, {size: shapes[name][-2:] for size, shapes in found.shapes.items()}, blocks)
    if loaded.task == "image":
        scales = {1 / cover.stride} if cover else {cells[0] / size[0], cells[1] / size[1]}
        if len(scales) > 1 or not scales.pop().is_integer():
            raise _unfit(loaded, forward.signature, f"a picture at a whole multiple of {size_text(size)}")
    if cover and 4 * cover.border > min(size):
        raise Unfit(
            f"The model's {name} lacks {cover.border} pixels at an edge of {size_text(size)}. Give a larger --size."
        )
    if cover and max(cover.origin) > 0 and loaded.task in ("matte", "regions"):
        raise Unfit(
            f"The model's {name} lacks a border of {cover.border} pixels, and --task {loaded.task} cannot mark a "
            "pixel as unseen. Pad the input by that much in your module."
        )
    return cover


def _blocks_that_keep_their_shape(found: Survey) -> set[str]:
    sites = (found.sites[name] for name, submodule in found.submodules.items() if submodule.has_attention)
    return {site.path for site in sites if site.takes == site.gives and site.rest is None} - found.unreplaced


def _is_map(loaded: LoadedModule, signature: Signature, name: str, output: Array) -> bool:
    if not signature.port(name).batched or output.ndim not in (2, 3) or not output.size:
        return False
    channels, rows, columns = as_planes(output).shape
    scales = (rows / signature.size[0], columns / signature.size[1])
    # With its channels last, a map of 128 x 128 x 150 would pass for one of 128 classes.
    first_scales = (signature.size[0] / channels, signature.size[1] / rows)
    has_channels_last = scales[0] != scales[1] and first_scales[0] == first_scales[1] and first_scales[0].is_integer()
    if has_channels_last or max(scales) > _MOST_STRETCH * min(scales):
        return False
    is_float = output.dtype.kind == "f"
    if loaded.task == "image":
        return is_float and min(scales) >= 0.5
    if loaded.task == "regions":
        return is_float
    if loaded.task == "segmentation":
        return is_float or channels == 1
    return is_float and channels == 1


def _has_a_scale(loaded: LoadedModule, outputs: Arrays) -> bool:
    assert loaded.decoding
    if loaded.task == "regions":
        return True
    if loaded.decoding.form == "volume":
        return len(outputs[loaded.decoding.outputs["map"]]) == 1
    if loaded.task == "segmentation" and loaded.decoding.form == "map":
        planes = as_planes(outputs[loaded.decoding.outputs["map"]])
        return len(planes) == 1 and planes.dtype.kind == "f"
    return loaded.task in ("matte", "image")


def _check_seams(forward: ForwardPass, step: int) -> None:
    """Compare a tile, but for an eighth of it at the cuts, with the same part of a larger picture."""
    signature = forward.signature
    rows, columns = signature.size
    larger = (rows + math.ceil(rows / 2 / step) * step, columns + math.ceil(columns / 2 / step) * step)
    picture = forward.images(larger)
    tile, whole = (forward.run(x)["output"].clamp(0, 1) for x in (picture[..., :rows, :columns], picture))
    kept = (..., slice(tile.shape[2] * 7 // 8), slice(tile.shape[3] * 7 // 8))
    psnr = decibels(1, float((tile[kept] - whole[kept]).square().mean()))
    if psnr < _LEAST_TILED_PSNR:
        raise InputError(
            f"This network looks far across a picture, so tiles of {size_text(signature.size)} are only {psnr:.0f} dB "
            "from its result for the whole. Give a larger --size, or a range that holds your pictures."
        )


def _tile_step(submodules: Iterable[Submodule], signature: Signature, fewest_steps: int) -> int:
    """The largest window, in the input's pixels, that fits this many times into a tile."""
    steps = [1]
    for submodule in submodules:
        if submodule.has_attention:
            stride = max(round(signature.size[0] / submodule.grid[0]), 1)
            steps += [stride, stride * math.lcm(*submodule.parts[0].checked_windows(submodule.grid).window)]
    return max(step for step in steps if step == 1 or step * fewest_steps <= min(signature.size))
