"""Loading a whole model: a live module, a named function, or a folder or hub name that transformers loads."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from swin_deploy.errors import InputError, first_line, require
from swin_deploy.sources import adapters, files
from swin_deploy.sources.functions import call_function, names_function
from swin_deploy.sources.hints import Hints
from swin_deploy.sources.hub_configs import folder_processor, task_of
from swin_deploy.sources.labels import read_labels
from swin_deploy.sources.preprocessing import PIXEL_SETTINGS, overridden
from swin_deploy.sources.timm_config import timm_preprocessing
from swin_deploy.support.textfiles import read_text
from swin_deploy.values.checkpoint import SourceKind
from swin_deploy.values.guesses import Guess
from swin_deploy.values.network import Network
from swin_deploy.values.options import Overrides, flag, parse_size
from swin_deploy.values.spec import INPUT_NAME, Arrays, Preprocessing

_OWN_CODE = "Build the model in a function, and name that with --model file.py:function."


def load_network(source: object, overrides: Overrides, run_code: bool = False, ranged: bool = False) -> Network:
    """Only with `run_code` may the source name a function. The user's module is copied, never changed."""
    if unused := sorted(overrides.model_fields_set - PIXEL_SETTINGS - {"revision", "labels", "task"}):
        raise InputError(f"With --outputs model the model's own code decides what {flag(unused[0])} would. Drop it.")
    kind: SourceKind
    transform, revision, hints, left_out = None, None, Hints(), list[str]()
    if isinstance(source, nn.Module):
        name, kind, module = f"<live {type(source).__name__}>", "live", _copied(source)
    elif not isinstance(source, (str, os.PathLike)):
        raise InputError(f"A {type(source).__name__} is not a model. Give a path, hub name or nn.Module.")
    elif run_code and names_function(name := os.fspath(source)):
        module, transform = call_function(name)
        name, kind, module = Path(name).name, "function", _copied(module)
    else:
        name, local = os.fspath(source), os.path.exists(os.path.expanduser(source))
        weights = files.locate(name, overrides.revision, guesses := list[str]())
        module, left_out = _pretrained(weights)
        hints = Hints(guesses=tuple(guesses)) | folder_processor(weights.parent)
        name, kind = (os.path.abspath(os.path.expanduser(name)), "path") if local else (name, "hub")
        revision = None if local else weights.parent.name
    if overrides.revision and kind != "hub":
        raise InputError("--revision is for a hub name, and this model is not one. Drop it.")
    hints = _module_hints(module) | hints
    guesses = list(hints.guesses or ())
    if not hints.preprocessing:
        guesses.append(Guess("images are squashed, with ImageNet's mean and std (--resize, --mean, --std)", "pixels"))
    elif hints.inexact and not (overrides.resize or (ranged and hints.exact_in_range)):
        guesses.append(Guess(f"our resize stands in for the processor, which {hints.inexact} (--resize)", "pixels"))
    channels = _channels(module, overrides)
    labels = read_labels(overrides.labels) if isinstance(overrides.labels, Path) else overrides.labels
    return Network(
        name,
        kind,
        adapters.merged_module(module),
        module,
        hints.size or (224, 224),
        channels,
        overridden(
            hints.preprocessing or Preprocessing("squash", interpolation="bilinear"), channels, overrides, guesses
        ),
        labels or hints.labels or (),
        overrides.task or hints.task or "single-label",
        tuple(guesses),
        tuple(left_out),
        revision,
        transform,
    )


def with_examples(network: Network, given: Path | dict[str, Any] | None) -> Network:
    """Arrays and tensors become inputs of the graph. Numbers, text and None are fixed in it."""
    examples: Arrays = {}
    constants = {}
    try:
        for name, value in (np.load(given) if isinstance(given, Path) else given or {}).items():
            if value is None or isinstance(value, (bool, int, float, str)):
                constants[name] = value
                continue
            array = np.array(value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value)
            if array.dtype.kind not in "biuf" or not array.size:
                raise ValueError(f"{name} is not an array of numbers")
            examples[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
    except (OSError, ValueError, TypeError, AttributeError, EOFError) as error:
        raise InputError(
            f"The example inputs cannot be read ({first_line(error)}). Give named arrays, as numpy.savez writes them."
        ) from error
    if INPUT_NAME in examples:
        raise InputError(f"The example inputs are those besides the image. Leave out {INPUT_NAME}, and give --size.")
    return replace(network, examples=examples, constants=constants)


def _copied(module: Any) -> nn.Module:
    while isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) or module.module
    try:
        return copy.deepcopy(module).to("cpu", torch.float32).eval().requires_grad_(False)
    except Exception as error:
        raise InputError(
            f"The module cannot be copied ({first_line(error)}). Give one fresh from its weights."
        ) from error


def _pretrained(weights: Path) -> tuple[nn.Module, list[str]]:
    """The class that the config names, from transformers itself. Returns the tensors that it has no place for too."""
    transformers, folder = require("transformers", "Loading a whole model"), weights.parent
    if weights.name not in files.STANDARD_NAMES or not (folder / "config.json").is_file():
        raise InputError(f"{weights.name} holds tensors, and no forward pass that transformers knows. {_OWN_CODE}")
    config = read_text(folder / "config.json", lambda text: dict(json.loads(text)))
    default = "AutoModelForImageClassification" if "architecture" in config else "AutoModel"
    kind = getattr(transformers, wanted := str((config.get("architectures") or [default])[0]), None)
    if config.get("auto_map") or not hasattr(kind, "from_pretrained"):
        raise InputError(f"{wanted} is not transformers' own code, and loading a checkpoint runs no other. {_OWN_CODE}")
    if config.get("quantization_config") or (folder / files.ADAPTER_CONFIG).exists():
        raise InputError(f"The model in {folder} is quantised or has an adapter. {_OWN_CODE}")
    transformers.utils.logging.disable_progress_bar()
    try:
        # A config may name an attention kernel to download.
        options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        module, report = kind.from_pretrained(folder, output_loading_info=True, **options)  # type: ignore[union-attr]
    except Exception as error:
        raise InputError(f"transformers cannot load {folder} ({first_line(error)}). {_OWN_CODE}") from error
    if missing := sorted(set(report["missing_keys"]) & dict(module.named_parameters()).keys()):
        raise InputError(f"{folder} has no tensor for {missing[0]}, which would be random. Save the whole model again.")
    return module.eval().requires_grad_(False), sorted(report["unexpected_keys"])


def _configs(module: nn.Module) -> Iterator[Any]:
    return (part.config for part in module.modules() if hasattr(getattr(part, "config", None), "to_dict"))


def _module_hints(module: nn.Module) -> Hints:
    """The size and preprocessing of the first part that states them, and the labels of a transformers classifier."""
    sizes = [getattr(config, "image_size", None) for config in _configs(module)]
    sizes += [getattr(part, "img_size", None) for part in module.modules()]
    stated: Any = next(filter(None, (getattr(part, "pretrained_cfg", None) for part in module.modules())), {})
    hints = Hints(size=next(map(parse_size, filter(None, sizes)), None), preprocessing=timm_preprocessing(dict(stated)))
    config: Any = getattr(module, "config", None)
    if getattr(config, "model_type", None) == "swin2sr":  # It subtracts a mean by itself.
        hints |= Hints(preprocessing=Preprocessing("squash", mean=(0.0,), std=(1.0,)))
    if type(module).__name__.endswith("ForImageClassification") and getattr(config, "id2label", None):
        hints |= Hints(
            labels=tuple(name for _, name in sorted(config.id2label.items())), task=task_of(config.to_dict())
        )
    return hints


def _channels(module: nn.Module, overrides: Overrides) -> int:
    """As many as --mean has, or as the thinnest convolution takes."""
    if overrides.mean and len(overrides.mean) > 1:
        return len(overrides.mean)
    stated = (getattr(config, "num_channels", None) for config in _configs(module))
    first = (part.in_channels for part in module.modules() if isinstance(part, nn.Conv2d))
    return next(filter(None, stated), None) or min(first, default=3)
