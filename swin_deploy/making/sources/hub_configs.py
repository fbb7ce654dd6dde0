"""Hints from the JSON files that transformers and timm keep beside their weights."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.bundle.guesses import Guess
from swin_deploy.errors import InputError
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.processor_objects import swin_processor_hints
from swin_deploy.making.sources.settings import setting
from swin_deploy.making.sources.timm_config import timm_hints
from swin_deploy.making.swin.spec import Activation
from swin_deploy.support.arrays import Size
from swin_deploy.support.textfiles import read_text

T = TypeVar("T")

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_TASKS: dict[str, TaskName] = {
    "single_label_classification": "single-label",
    "multi_label_classification": "multi-label",
    "regression": "regression",
}
CONFIG_NAMES = ("config.json", "preprocessor_config.json")
PROCESSOR = "processor_config.json"
ENCODER_DECODER = (
    "The model is an encoder-decoder, which writes its text in a loop that no graph holds. To export one step of that "
    "loop, give --outputs model, an example of decoder_input_ids, and --keep logits."
)
_ONLY_ITS_ENCODER = (
    "To speed up only its Swin, and keep the rest in PyTorch: model.encoder = swin_deploy.accelerate(model.encoder)"
)


def folder_hints(folder: Path, layout: str) -> Hints:
    """Read the config files of the library that the tensors' layout belongs to, where they exist."""
    hints = Hints()
    config = folder / CONFIG_NAMES[0]
    if config.is_file():
        if read_text(config, lambda text: json.loads(text).get("model_type")) == "vision-encoder-decoder":
            raise InputError(f"{ENCODER_DECODER}\n{_ONLY_ITS_ENCODER}")
        hints = read_text(config, lambda text: _config_hints(json.loads(text), layout))
    if layout == "huggingface":
        hints |= read_processor(folder, swin_processor_hints) or Hints()
    elif (processor := _processor_file(folder)).is_file() and not hints.preprocessing:
        guess = f"{processor.name} does not apply, because these are not transformers' weights (--resize)"
        hints |= Hints(guesses=(Guess(guess, "pixels"),))
    return hints


def read_processor(folder: Path, parse: Callable[[dict[str, Any]], T]) -> T | None:
    """Parse the config of the folder's image processor, if it has one."""
    file = _processor_file(folder)
    if not file.is_file():
        return None
    if file.name == PROCESSOR:
        return read_text(file, lambda text: parse(json.loads(text)["image_processor"]))
    return read_text(file, lambda text: parse(json.loads(text)))


def _processor_file(folder: Path) -> Path:
    """As in transformers, an image processor inside processor_config.json wins over preprocessor_config.json."""
    combined = folder / PROCESSOR
    if combined.is_file() and read_text(combined, lambda text: "image_processor" in json.loads(text)):
        return combined
    return folder / CONFIG_NAMES[1]


def _config_hints(config: dict[str, Any], layout: str) -> Hints:
    if layout == "huggingface":
        return transformers_hints(config)
    if layout == "microsoft" and "architecture" in config:
        hints = timm_hints(config)
        return hints | Hints(task=task_of(config))
    return Hints(guesses=("config.json does not apply, because it is from another library than the weights",))


def task_of(config: dict[str, Any]) -> TaskName | None:
    """The task that a config's `problem_type` names."""
    return _TASKS.get(setting(config, "problem_type", Literal[tuple(_TASKS)]))


def transformers_hints(config: dict[str, Any]) -> Hints:
    """Read a Swin config, or the backbone config inside a detector's or segmenter's."""
    nested = config.get("backbone_config")
    swin = nested or config
    if swin.get("model_type") not in ("swin", "swinv2", "maskformer-swin"):
        raise ValueError(f"its model_type is {swin.get('model_type')!r}, not 'swin' or 'swinv2'")
    activation = swin.get("hidden_act", "gelu")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"hidden_act {activation!r} is not one of {', '.join(_ACTIVATIONS)}")
    v2 = swin["model_type"] == "swinv2"
    model_class = "".join(config.get("architectures") or ())
    classifier = model_class.endswith("ForImageClassification")
    names = {index: str(name) for index, name in setting(config, "id2label", dict[int, Any], {}).items()}
    if classifier and sorted(names) != list(range(len(names))):
        raise ValueError("the indices of id2label do not count from 0 without gaps")
    size = setting(swin, "image_size", Size, (224, 224))
    return Hints(
        dialect="huggingface-backbone" if not v2 and (nested or model_class.endswith("Backbone")) else None,
        size=size,
        built_for=size if v2 else None,
        window=(setting(swin, "window_size", int, 7),),
        pretrained_window=(setting(swin, "pretrained_window_sizes", tuple[int, ...]) or (0,)) if v2 else None,
        eps=setting(swin, "layer_norm_eps", float, 1e-5),
        activation=_ACTIVATIONS[activation],
        labels=tuple(names[index] for index in range(len(names))) if names and classifier else None,
        depths=setting(swin, "depths", tuple[int, ...]),
        heads=setting(swin, "num_heads", tuple[int, ...]),
        classes=len(names) if classifier and names else None,
        pooling="average" if classifier else None,
        task=task_of(config),
    )
