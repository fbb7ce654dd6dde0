"""Working out, from a whole model's outputs, how its task must read them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.images.resample import resized
from swin_deploy.parts.base import Part
from swin_deploy.sources.whole_hints import configs_of
from swin_deploy.tasks.base import as_planes
from swin_deploy.tasks.prompts import TOKENS
from swin_deploy.tracing.survey import Trial
from swin_deploy.values.decoding import Decoding, OutputScale, Role
from swin_deploy.values.guesses import Guess
from swin_deploy.values.loaded_module import LoadedModule
from swin_deploy.values.signature import Signature
from swin_deploy.values.sizes import size_text
from swin_deploy.values.spec import Array

# What transformers and torchvision call a model's main map.
_USUAL_NAMES = ("logits", "predicted_depth", "reconstruction", "alphas", "out")
_PROMPT_THRESHOLD = 0.25
_MASK2FORMER_SIDE = 384
# A map's two scales may differ by this factor, as each side is rounded at every stride.
_MOST_STRETCH = 1.5
# A model that gives alpha with no sigmoid and no clamp leaves the range of 0 to 1 by up to this.
_OVERSHOOT = 0.25


class Unfit(InputError):
    """The model's outputs are not those of the task."""


def with_decoding(
    loaded: LoadedModule, signature: Signature, trial: Trial, parts: Iterable[Part], scale: OutputScale | None
) -> LoadedModule:
    """`scale` is what the user said of the output's numbers."""
    if signature.takes_volumes:
        loaded = _with_volume(loaded, signature)
    elif loaded.task in ("detection", "instances"):
        loaded = _with_detections(loaded, signature)
    elif loaded.task == "segmentation" and (queries := _mask_queries(loaded, signature)):
        loaded = replace(loaded, decoding=queries)
    else:
        loaded = _with_map(loaded, signature, trial)
    decoding = loaded.decoding
    assert decoding
    if _has_a_scale(loaded, trial):
        guessed, guesses = _scale_of(loaded, trial)
        decoding = replace(decoding, scale=scale or guessed)
        loaded = loaded if scale else replace(loaded, guesses=(*loaded.guesses, *guesses))
        if decoding.scale == "input" and (loaded.task != "image" or decoding.classes != loaded.channels):
            raise InputError("--output-scale input is for a picture with the input's channels. Give unit or logits.")
    elif scale:
        raise InputError("--output-scale is for a matte, a one-class mask or a picture. Remove it.")
    if loaded.preprocessing.turn:
        raise Unfit("The processor turns some images, and no task turns its result back. Give --resize fit.")

    step = _tile_step(parts, signature, 2 if loaded.task == "image" else 4)
    if loaded.preprocessing.keeps_every_pixel and not signature.takes_volumes:
        divisor = loaded.preprocessing.size_divisor or step
        loaded = replace(loaded, preprocessing=replace(loaded.preprocessing, size_divisor=divisor))
        step = max(step, divisor)
    return replace(loaded, decoding=replace(decoding, tile_step=step, reduce_labels=loaded.reduce_labels))


def with_task_of_volumes(loaded: LoadedModule, signature: Signature) -> LoadedModule:
    """A restored volume has the channels of its input, and scores for classes seldom do."""
    names = _volumes_among(signature)
    if len(names) != 1 or signature.outputs[names[0]][0] in (1, signature.channels):
        return loaded
    guess = Guess(f"the task is segmentation, as {names[0]} has several scores for each voxel (--task)", "display")
    return replace(loaded, task="segmentation", guesses=(*loaded.guesses, guess))


def _volumes_among(signature: Signature) -> list[str]:
    floats = (name for name, port in signature.ports.items() if port.batched and port.dtype.startswith("float"))
    return [name for name in floats if signature.outputs[name][1:] == signature.size]


def _with_volume(loaded: LoadedModule, signature: Signature) -> LoadedModule:
    if loaded.task != "segmentation":
        raise Unfit(f"--task {loaded.task} is for pictures. For a volume, give --task segmentation or none.")
    names = _volumes_among(signature)
    if len(names) != 1:
        raise _unfit(loaded, signature, f"one output of classes x {size_text(signature.size)}")
    loaded, classes = _with_classes(loaded, signature.outputs[names[0]][0])
    return replace(loaded, decoding=Decoding("volume", {"map": names[0]}, classes))


def _with_classes(loaded: LoadedModule, scores: int) -> tuple[LoadedModule, int]:
    """A lone score for each pixel is that of a foreground."""
    if scores > 1:
        _check_labels(loaded, scores)
        return loaded, scores
    _check_labels(loaded, 2, 1)
    return replace(loaded, labels=("background", *(loaded.labels or ("foreground",)))[-2:]), 2


def _unfit(loaded: LoadedModule, signature: Signature, needed: str) -> Unfit:
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}".strip() for name, shape in signature.outputs.items())
    return Unfit(f"--task {loaded.task} needs {needed}. The model gives {shapes}. Choose another --task, or --keep.")


def _check_labels(loaded: LoadedModule, *counts: int) -> None:
    if loaded.labels and len(loaded.labels) not in counts:
        raise InputError(f"There are {len(loaded.labels)} labels, and the model has {counts[0]} classes.")


def _mask_queries(loaded: LoadedModule, signature: Signature) -> Decoding | None:
    outputs: dict[Role, str] = {"logits": "class_queries_logits", "masks": "masks_queries_logits"}
    if not signature.outputs.keys() >= set(outputs.values()):
        return None
    classes = signature.outputs[outputs["logits"]][-1] - 1
    _check_labels(loaded, classes)
    resizes = any(getattr(config, "model_type", None) == "mask2former" for config in configs_of(loaded.original))
    return Decoding("mask-queries", outputs, classes, mask_side=_MASK2FORMER_SIDE if resizes else None)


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
            return Decoding("boxes", outputs)
    return None


def _with_map(loaded: LoadedModule, signature: Signature, trial: Trial) -> LoadedModule:
    names = [name for name, output in trial.outputs.items() if _is_map(loaded, signature, name, output)]
    if len(names) > 1:
        names = [name for name in names if name in _USUAL_NAMES] or names
    if len(names) > 1:
        raise Unfit(f"Each of {', '.join(names)} could be the model's {loaded.task}. Choose one with --keep.")
    if not names:
        needed = {
            "segmentation": "an output of classes x rows x columns",
            "image": f"an output of channels x rows x columns, at a whole multiple of {size_text(signature.size)}",
        }
        raise _unfit(loaded, signature, needed.get(loaded.task, "an output of rows x columns, with one channel"))
    planes = as_planes(trial.outputs[names[0]])
    classes = len(planes)
    if loaded.task != "segmentation":
        if loaded.labels:
            raise InputError(f"--task {loaded.task} has no classes. Remove --labels.")
    elif planes.dtype.kind != "f":
        classes = len(loaded.labels) or 255
    else:
        loaded, classes = _with_classes(loaded, classes)
    return replace(loaded, decoding=Decoding("map", {"map": names[0]}, classes))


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
        return is_float and scales[0] == scales[1] and scales[0].is_integer()
    if loaded.task == "segmentation":
        return is_float or channels == 1
    return is_float and channels == 1


def _has_a_scale(loaded: LoadedModule, trial: Trial) -> bool:
    assert loaded.decoding
    if loaded.decoding.form == "volume":
        return len(trial.outputs[loaded.decoding.outputs["map"]]) == 1
    if loaded.task == "segmentation" and loaded.decoding.form == "map":
        planes = as_planes(trial.outputs[loaded.decoding.outputs["map"]])
        return len(planes) == 1 and planes.dtype.kind == "f"
    return loaded.task in ("matte", "image")


def _scale_of(loaded: LoadedModule, trial: Trial) -> tuple[OutputScale, list[Guess]]:
    assert loaded.decoding
    name = loaded.decoding.outputs["map"]
    planes = as_planes(trial.outputs[name])
    if loaded.task != "image":
        if planes.min() >= -_OVERSHOOT and planes.max() <= 1 + _OVERSHOOT:
            scale: OutputScale = "unit"
            reading = "is from 0 to 1"
        else:
            scale = "logits"
            reading = "holds logits"
        evidence = f"a trial image gave {planes.min():.3g} to {planes.max():.3g}"
        return scale, [Guess(f"{name} {reading}, as {evidence} (--output-scale)", "display")]
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (loaded.preprocessing.mean, loaded.preprocessing.std))
    if len(planes) != loaded.channels or (not mean.any() and (std == 1).all()):
        return "unit", []
    # A restored picture is near the one that it came from.
    shrunk = resized(planes, (trial.pixel_values.shape[1], trial.pixel_values.shape[2]))
    if np.abs(shrunk - trial.pixel_values).mean() < np.abs(shrunk - (trial.pixel_values * std + mean)).mean():
        return "input", [Guess(f"{name} is normalised as the input is (--output-scale)", "display")]
    return "unit", [Guess(f"{name} is from 0 to 1 (--output-scale)", "display")]


def _tile_step(parts: Iterable[Part], signature: Signature, fewest_steps: int) -> int:
    """The largest window, in the input's pixels, that fits this many times into a tile."""
    steps = [1]
    for part in parts:
        if part.has_attention:
            stride = max(round(signature.size[0] / part.grid[0]), 1)
            steps += [stride, stride * math.lcm(*part.checked_windows(part.grid).window)]
    return max(step for step in steps if step == 1 or step * fewest_steps <= min(signature.size))
