"""What a whole model's own objects say about it: its size, its preprocessing, its task and its labels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from swin_deploy.sources.hints import Hints
from swin_deploy.sources.hub_configs import task_of
from swin_deploy.values.guesses import Guess
from swin_deploy.values.options import Overrides, parse_size, parse_size_or_volume
from swin_deploy.values.spec import Preprocessing, Task

# The endings of transformers' class names.
_TASKS: dict[str, Task] = {
    "ForSemanticSegmentation": "segmentation",
    "ForUniversalSegmentation": "segmentation",
    "ForInstanceSegmentation": "segmentation",
    "ForObjectDetection": "detection",
    "ForDepthEstimation": "depth",
    "ForImageMatting": "matte",
    "ForImageSuperResolution": "image",
}
_TAKES_0_TO_1: dict[str, Any] = {"mean": (0.0,), "std": (1.0,)}


def configs_of(module: nn.Module) -> Iterator[Any]:
    return (part.config for part in module.modules() if hasattr(getattr(part, "config", None), "to_dict"))


def is_of_transformers(module: nn.Module) -> bool:
    """Whether the forward pass is the library's own, and not that of a subclass."""
    return type(module).forward.__module__.startswith("transformers.")


def whole_hints(module: Any, name: str, overrides: Overrides) -> Hints:
    """`name` is that of its source. The size is that of the first submodule that states one."""
    sizes = [getattr(config, "image_size", None) for config in configs_of(module)]
    sizes += [getattr(part, "img_size", None) for part in module.modules()]
    hints = Hints(size=next(map(parse_size_or_volume, filter(None, sizes)), None))
    if hasattr(module, "get_base_model"):  # peft's wrapper.
        module = module.get_base_model()
    if _is_detector(module):
        return hints | _detector_hints(module) | _coco_labels(module, overrides)
    if hasattr(getattr(module, "config", None), "to_dict"):
        return hints | _transformers_hints(module, name, overrides)
    detectors = [part for part in module.modules() if _is_detector(part)]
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
    hints |= Hints(task=task, labels=labels if task in ("segmentation", "detection") else None)
    if ending in ("ForUniversalSegmentation", "ForInstanceSegmentation") and not overrides.task:
        # One class serves both tasks, and published names say which.
        task, verb = ("instances", "has") if "instance" in name.lower() else ("segmentation", "lacks")
        guess = Guess(f'the task is {task}, as the model\'s name {verb} "instance" (--task)', "display")
        return hints | Hints(task=task, guesses=(guess,))
    return hints


def _is_detector(module: nn.Module) -> bool:
    return type(getattr(module, "transform", None)).__name__ == "GeneralizedRCNNTransform"


def _detector_hints(module: Any) -> Hints:
    """torchvision's detectors resize, normalise and pad by themselves. We do the first and the last as they would."""
    transform = module.transform
    short = int(transform.min_size[-1])
    heads = getattr(module, "roi_heads", None)
    settings = {"interpolation": "bilinear", "antialias": False, "fill": tuple(transform.image_mean), **_TAKES_0_TO_1}
    preprocessing = Preprocessing("edges", shortest_edge=short, longest_edge=int(transform.max_size), **settings)
    size = (short, max(min(int(transform.max_size), 2 * short), short))
    if transform.fixed_size:
        preprocessing = Preprocessing("squash", **settings)
        size = transform.fixed_size[::-1]
    task: Task = "instances" if heads and heads.has_mask() else "detection"
    return Hints(size=parse_size(size), preprocessing=preprocessing, task=task)


def _wrapped_detector_hints(detector: Any) -> Hints:
    """The user's module may rescale the pixels or renumber the classes, so only the sizes are the detector's."""
    hints = _detector_hints(detector)
    assert hints.preprocessing
    usual = Preprocessing()
    fill = hints.preprocessing.fill if any(detector.transform.image_mean) else None
    preprocessing = replace(hints.preprocessing, mean=usual.mean, std=usual.std, fill=fill)
    return Hints(size=hints.size, preprocessing=preprocessing, only_geometry=True)


def _coco_labels(module: nn.Module, overrides: Overrides) -> Hints:
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    names = tuple(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"])
    counts = [getattr(part, "num_classes", None) for part in module.modules()]
    counts += [getattr(getattr(part, "cls_score", None), "out_features", None) for part in module.modules()]
    if len(names) not in counts:
        return Hints()
    guesses = () if overrides.labels else (Guess(f"the {len(names)} classes are COCO's (--labels)", "display"),)
    return Hints(labels=names, guesses=guesses)
