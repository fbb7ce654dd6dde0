"""What OneFormer's processor would add: the tokens that name its task, and which of its classes are stuff."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.bundle.guesses import Guess
from swin_deploy.errors import InputError, require
from swin_deploy.making.options import GraphOptions, Overrides
from swin_deploy.making.sources.adapters import takes_argument
from swin_deploy.making.sources.hub_configs import read_processor
from swin_deploy.making.whole.opening.hints import ONEFORMER_GIVES_CLASSES, configs_of
from swin_deploy.making.whole.opening.loaded_module import LoadedModule
from swin_deploy.making.whole.opening.tokenizers import has_tokenizer, read_tokenizer_at
from swin_deploy.scoring.class_folders import are_named
from swin_deploy.support.textfiles import read_text

TASK_TOKENS = "task_inputs"
_WORDS = {"segmentation": "semantic", "panoptic": "panoptic", "instances": "instance", "detection": "instance"}


def config_of_oneformer(module: Any) -> Any:
    """None unless the module holds a OneFormer, and takes its task's tokens."""
    configs = (config for config in configs_of(module) if getattr(config, "model_type", None) == "oneformer")
    return next(configs, None) if takes_argument(module, TASK_TOKENS) else None


def as_oneformer(loaded: LoadedModule, options: GraphOptions, overrides: Overrides) -> LoadedModule:
    config = config_of_oneformer(loaded.original)
    loaded = _with_classes(loaded, config.num_labels)
    if TASK_TOKENS not in loaded.examples:
        tokens = _tokens(loaded, options.tokenizer, config.task_seq_len)
        return replace(loaded, examples=loaded.examples | {TASK_TOKENS: tokens}, own_inputs=(TASK_TOKENS,))
    if options.tokenizer:
        raise InputError(f"The example inputs have {TASK_TOKENS}, so --tokenizer has no effect. Give one of them.")
    if overrides.task:
        return loaded
    guess = Guess(f"the bundle gives only tensors, as your {TASK_TOKENS} may name any task (--task)", "display")
    guesses = tuple(guess if each == ONEFORMER_GIVES_CLASSES else each for each in loaded.guesses)
    return replace(loaded, task="single-label", labels=loaded.labels if overrides.labels else (), guesses=guesses)


def _tokens(loaded: LoadedModule, given: Path | None, length: int) -> Any:
    """The processor pads with zeros, whatever the tokenizer's own padding is."""
    if loaded.task not in _WORDS:
        raise InputError(f"OneFormer has no task {loaded.task}. Give --task with one of {', '.join(_WORDS)}.")
    place = given or (loaded.folder if loaded.folder and has_tokenizer(loaded.folder) else None)
    if not place:
        raise InputError(
            "OneFormer is told its task in tokens, and has no tokenizer beside it. Give --tokenizer, or "
            f"{TASK_TOKENS} with --example-inputs."
        )
    tokenizer = require("tokenizers", "OneFormer").Tokenizer.from_str(read_tokenizer_at(place))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=0)
    return np.array([tokenizer.encode(f"the task is {_WORDS[loaded.task]}").ids], np.int64)


def _with_classes(loaded: LoadedModule, count: int) -> LoadedModule:
    """A model that was fine-tuned on other classes often keeps its old processor, whose list then does not apply."""
    folder = loaded.folder
    classes = read_processor(folder, lambda config: _classes(config, folder)) if folder else None
    if not classes or sorted(classes) != list(range(count)):
        return loaded
    labels = loaded.labels if are_named(loaded.labels) else tuple(classes[index][0] for index in range(count))
    return replace(loaded, labels=labels, stuff=tuple(index for index in range(count) if not classes[index][1]))


def _classes(config: dict[str, Any], folder: Path) -> dict[int, tuple[str, bool]]:
    """Each class's name, and whether it is a thing. transformers would download a file that is not on this disk."""
    if stored := config.get("metadata"):
        return {
            int(key): (str(name), int(key) in stored["thing_ids"]) for key, name in stored.items() if key.isdecimal()
        }
    if not (name := config.get("class_info_file")):
        return {}
    for file in (folder / name, Path(config.get("repo_path") or "", name)):
        if file.is_file():
            return read_text(file, _class_info)
    return {}


def _class_info(text: str) -> dict[int, tuple[str, bool]]:
    return {int(key): (str(each["name"]), bool(each["isthing"])) for key, each in json.loads(text).items()}
