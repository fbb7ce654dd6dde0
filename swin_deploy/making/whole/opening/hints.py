"""What a whole model's own objects say about it: its size, its preprocessing, its task and its labels."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.making.options import Overrides, parse_size, parse_size_or_volume
from swin_deploy.making.sources.adapters import without_peft
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.hub_configs import task_of
from swin_deploy.making.sources.processor_objects import trimap_hints

# The endings of transformers' class names.
_TASKS: dict[str, TaskName] = {
    "ForSemanticSegmentation": "segmentation",
    "ForUniversalSegmentation": "segmentation",
    "ForInstanceSegmentation": "segmentation",
    "ForObjectDetection": "detection",
    "ForDepthEstimation": "depth",
    "ForImageMatting": "matte",
    "ForImageSuperResolution": "image",
}
_NAMED_TASKS: dict[str, TaskName] = {"instance": "instances", "semantic": "segmentation", "panoptic": "segmentation"}
# ADE20K, COCO's panoptic classes, Cityscapes and Mapillary each have one of these.
_STUFF = re.compile(r"(sky|wall|road)(-.*)?$")
# The guess for a model of mask queries with no such evidence. It is tested once the model has run.
IF_EVERY_PIXEL_IS_CLAIMED = Guess("the task is segmentation, as the model's masks cover the image (--task)", "display")
ONEFORMER_GIVES_CLASSES = Guess("the task is segmentation, of the three that OneFormer knows (--task)", "display")
_SHORTEST_SIDE = 32
_MOST_ELONGATED = 3
_TAKES_0_TO_1: dict[str, Any] = {"mean": (0.0,), "std": (1.0,)}


def configs_of(module: nn.Module) -> Iterator[Any]:
    return (layer.config for layer in module.modules() if hasattr(getattr(layer, "config", None), "to_dict"))


def has_model_type(module: nn.Module, model_type: str) -> bool:
    return any(getattr(config, "model_type", None) == model_type for config in configs_of(module))


def is_of_transformers(module: nn.Module) -> bool:
    """Whether the forward pass is the library's own, and not that of a subclass."""
    return type(module).forward.__module__.startswith("transformers.")


def whole_hints(module: Any, name: str, overrides: Overrides) -> Hints:
    """`name` is that of its source. The size is that of the first submodule that states one."""
    sizes = [getattr(config, "image_size", None) for config in configs_of(module)]
    sizes += [getattr(layer, "img_size", None) for layer in module.modules()]
    hints = Hints(size=next(map(parse_size_or_volume, filter(None, sizes)), None))
    if has_model_type(module, "vitmatte"):
        hints |= trimap_hints({})
    module = without_peft(module)
    if _is_detector(module):
        return hints | _detector_hints(module) | _coco_labels(module, overrides)
    if hasattr(getattr(module, "config", None), "to_dict"):
        return hints | _transformers_hints(module, name, overrides)
    detectors = [layer for layer in module.modules() if _is_detector(layer)]
    if len(detectors) == 1 and overrides.task in ("detection", "instances"):
        return hints | _wrapped_detector_hints(detectors[0])
    return hints


def _transformers_hints(module: Any, name: str, overrides: Overrides) -> Hints:
    config = module.config
    labels = tuple(str(label) for _, label in sorted((getattr(config, "id2label", None) or {}).items())) or None
    hints = Hints()
    if getattr(config, "model_type", None) == "swin2sr":  # It subtracts a mean by itself.
        hints = Hints(preprocessing=Preprocessing("reflect", **_TAKES_0_TO_1))
    if type(module).__name__.endswith("ForImageClassification") and labels:
        return hints | Hints(labels=labels, task=task_of(config.to_dict()))
    classes = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")]
    ending = next((ending for ending in _TASKS if classes and classes[0].endswith(ending)), None)
    if not ending:
        return hints
    task = _TASKS[ending]
    if ending in ("ForUniversalSegmentation", "ForInstanceSegmentation") and not overrides.task:
        return hints | _mask_queries_hints(config, name, labels)
    return hints | Hints(task=task, labels=labels if task in ("segmentation", "detection") else None)


def _mask_queries_hints(config: Any, name: str, labels: tuple[str, ...] | None) -> Hints:
    """One class is trained for classes, for instances or for both, so a task needs evidence.

    A panoptic model gives every pixel a class too. OneFormer's task is one of its inputs.
    """
    if config.model_type == "oneformer":
        return Hints(task="segmentation", labels=labels, guesses=(ONEFORMER_GIVES_CLASSES,))
    names = f"{name} {Path(config.name_or_path).name}".lower()
    words = [word for word in _NAMED_TASKS if word in names]
    stuff = [label for label in labels or () if _STUFF.match(label.lower())]
    if len({_NAMED_TASKS[word] for word in words}) == 1:
        task = _NAMED_TASKS[words[0]]
        evidence = f'name has "{words[0]}"'
    elif stuff and not words:
        task = "segmentation"
        evidence = f'class "{stuff[0]}" has no instances'
    elif not words:
        return Hints(task="segmentation", labels=labels, guesses=(IF_EVERY_PIXEL_IS_CLAIMED,))
    else:
        advice = "the bundle gives only tensors, as such a model may be trained for segmentation or for instances"
        return Hints(guesses=(Guess(f"{advice} (--task)", "display"),))
    guess = Guess(f"the task is {task}, as the model's {evidence} (--task)", "display")
    return Hints(task=task, labels=labels, guesses=(guess,))


def _is_detector(module: nn.Module) -> bool:
    return type(getattr(module, "transform", None)).__name__ == "GeneralizedRCNNTransform"


def _detector_hints(module: Any) -> Hints:
    """torchvision's detectors resize, normalise and pad by themselves. We do the first and the last as they would."""
    transform = module.transform
    short = int(transform.min_size[-1])
    heads = getattr(module, "roi_heads", None)
    settings = {"interpolation": "bilinear", "antialias": False, "fill": tuple(transform.image_mean), **_TAKES_0_TO_1}
    task: TaskName = "instances" if heads and heads.has_mask() else "detection"
    if transform.fixed_size:
        size = parse_size(transform.fixed_size[::-1])
        return Hints(size=size, preprocessing=Preprocessing("squash", **settings), task=task)
    edges = Preprocessing(
        "edges", shortest_edge=short, longest_edge=int(transform.max_size), round_down=True, **settings
    )
    long = min(int(transform.max_size), _MOST_ELONGATED * short)
    short = min(short, long)
    size = (short, min(long, 2 * short))
    # No one canvas holds both an upright and a wide photograph, as the model would shrink a square one.
    sizes = SizeRange((min(short, _SHORTEST_SIDE),) * 2, size, (long, long))
    return Hints(size=size, sizes=sizes, preprocessing=edges, task=task)


def _wrapped_detector_hints(detector: Any) -> Hints:
    """The user's module may rescale the pixels or renumber the classes, so only the sizes are the detector's."""
    hints = _detector_hints(detector)
    assert hints.preprocessing
    usual = Preprocessing()
    fill = hints.preprocessing.fill if any(detector.transform.image_mean) else None
    preprocessing = replace(hints.preprocessing, mean=usual.mean, std=usual.std, fill=fill)
    return Hints(size=hints.size, sizes=hints.sizes, preprocessing=preprocessing, only_geometry=True)


def classes_of_detector(module: nn.Module) -> int | None:
    """How many the head of a torchvision detector in the module has. They include its background."""
    layers = (layer for layer in module.modules() if type(layer).__module__.startswith("torchvision.models.detection"))
    return min(_class_counts(layers), default=None)


def _class_counts(layers: Iterable[nn.Module]) -> set[int]:
    counts = []
    for layer in layers:
        counts.append(getattr(layer, "num_classes", None))
        counts.append(getattr(getattr(layer, "cls_score", None), "out_features", None))
    return {count for count in counts if isinstance(count, int)}


def _coco_labels(module: nn.Module, overrides: Overrides) -> Hints:
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    names = tuple(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"])
    if len(names) not in _class_counts(module.modules()):
        return Hints()
    guesses = () if overrides.labels else (Guess(f"the {len(names)} classes are COCO's (--labels)", "display"),)
    return Hints(labels=names, guesses=guesses)
