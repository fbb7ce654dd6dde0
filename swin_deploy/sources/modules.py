"""Loading a whole model: a live module, a named function, or a folder or hub name that transformers loads."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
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
from swin_deploy.values.loaded_module import LoadedModule
from swin_deploy.values.options import Overrides, flag, parse_size
from swin_deploy.values.spec import INPUT_NAME, Arrays, Preprocessing

_OWN_CODE = "Build the model in a function, and name that with --model file.py:function."
_DERIVED_BUFFERS = ("relative_position_index", "relative_coords_table", "attn_mask", "num_batches_tracked")


@dataclass(frozen=True)
class _Found:
    """A module, and what the place that it came from says about it."""

    name: str
    kind: SourceKind
    module: nn.Module
    hints: Hints = field(default_factory=Hints)
    transform: Callable[[Any], Any] | None = None
    revision: str | None = None
    left_out: tuple[str, ...] = ()


def load_module(source: object, overrides: Overrides, run_code: bool = False, ranged: bool = False) -> LoadedModule:
    """Only with `run_code` may the source name a function. `ranged` says that the export is for a range of sizes."""
    if unused := sorted(overrides.model_fields_set - PIXEL_SETTINGS - {"revision", "labels", "task"}):
        raise InputError(
            f"{flag(unused[0])} has no effect with --outputs model, which takes that setting from the model's code. "
            "Remove it."
        )
    found = _find(source, overrides, run_code)
    if overrides.revision and found.kind != "hub":
        raise InputError("--revision applies only to a hub name, and this model is not one. Remove it.")
    module = _unwrapped(found.module)
    hints = _module_hints(module) | found.hints
    guesses = list(hints.guesses or ())
    if not hints.preprocessing:
        guesses.append(Guess("images are squashed, with ImageNet's mean and std (--resize, --mean, --std)", "pixels"))
    elif hints.inexact and not (overrides.resize or (ranged and hints.exact_in_range)):
        guesses.append(Guess(f"our resize stands in for the processor, which {hints.inexact} (--resize)", "pixels"))
    merged = adapters.merged_module(module)
    channels = _channels(merged, overrides)
    stated = hints.preprocessing or Preprocessing("squash", interpolation="bilinear")
    preprocessing = overridden(stated, channels, overrides, guesses)
    labels = read_labels(overrides.labels) if isinstance(overrides.labels, Path) else overrides.labels
    return LoadedModule(
        name=found.name,
        kind=found.kind,
        module=merged,
        original=module,
        size=hints.size or (224, 224),
        channels=channels,
        preprocessing=preprocessing,
        labels=labels or hints.labels or (),
        task=overrides.task or hints.task or "single-label",
        guesses=tuple(guesses),
        left_out=found.left_out,
        revision=found.revision,
        transform=found.transform,
    )


def _find(source: object, overrides: Overrides, run_code: bool) -> _Found:
    if isinstance(source, nn.Module):
        return _Found(f"<live {type(source).__name__}>", "live", source)
    if not isinstance(source, (str, os.PathLike)):
        raise InputError(f"A {type(source).__name__} is not a model. Give a path, hub name or nn.Module.")
    name = os.fspath(source)
    if run_code and names_function(name):
        module, transform = call_function(name)
        return _Found(Path(name).name, "function", module, transform=transform)
    guesses: list[str] = []
    weights = files.locate(name, overrides.revision, guesses)
    module, left_out = _pretrained(weights)
    hints = Hints(guesses=tuple(guesses)) | folder_processor(weights.parent)
    if os.path.exists(path := os.path.expanduser(name)):
        return _Found(os.path.abspath(path), "path", module, hints, left_out=left_out)
    return _Found(name, "hub", module, hints, revision=weights.parent.name, left_out=left_out)


def weight_hashes(module: nn.Module) -> tuple[str, str]:
    """A hash of the parameters and the saved buffers, and one of the parameters alone, which format 3 stored.

    Names are left out, as libraries rename tensors from version to version. So are Swin's indices and masks, which
    follow from its settings, and a BatchNorm's count of batches.
    """

    def digest(tensor: torch.Tensor) -> bytes:
        tensor = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
        return hashlib.sha256(tensor.contiguous().numpy().tobytes()).digest()

    parameters = [digest(parameter) for parameter in module.parameters()]
    saved = {name for name in module.state_dict() if not name.endswith(_DERIVED_BUFFERS)}
    buffers = [digest(buffer) for name, buffer in module.named_buffers() if name in saved]
    everything, parameters_alone = (
        hashlib.sha256(b"".join(sorted(digests))).hexdigest() for digests in (parameters + buffers, parameters)
    )
    return everything, parameters_alone


def with_examples(loaded: LoadedModule, given: Path | dict[str, Any] | None) -> LoadedModule:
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
    return replace(loaded, examples=examples, constants=constants)


def _unwrapped(module: Any) -> nn.Module:
    """The module inside any wrappers for parallel or compiled runs."""
    while isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) or module.module
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"The module's {name} has no values yet. Load its weights, or run it once, first.")
    return module


def _pretrained(weights: Path) -> tuple[nn.Module, tuple[str, ...]]:
    """The model as a plain `from_pretrained` gives it, and the names of the tensors that it has no place for."""
    transformers = require("transformers", "Loading a whole model")
    folder = weights.parent
    if weights.name not in files.STANDARD_NAMES or not (folder / "config.json").is_file():
        raise InputError(f"{weights.name} holds tensors, and no forward pass that transformers knows. {_OWN_CODE}")
    config = read_text(folder / "config.json", lambda text: dict(json.loads(text)))
    default = "AutoModelForImageClassification" if "architecture" in config else "AutoModel"
    wanted = str((config.get("architectures") or [default])[0])
    kind = getattr(transformers, wanted, None)
    if config.get("auto_map") or not hasattr(kind, "from_pretrained"):
        raise InputError(f"{wanted} is not transformers' own code, and loading a checkpoint runs no other. {_OWN_CODE}")
    if config.get("quantization_config") or (folder / files.ADAPTER_CONFIG).exists():
        raise InputError(f"The model in {folder} is quantised or has an adapter. {_OWN_CODE}")
    if kernels := sorted(set(_attention_settings(config)) - {"eager", "sdpa"}):
        # transformers would download such a kernel and run it.
        raise InputError(f"The config in {folder} asks for the attention kernel {kernels[0]}. {_OWN_CODE}")
    transformers.utils.logging.disable_progress_bar()
    try:
        options = {"dtype": torch.float32, "trust_remote_code": False}
        module, report = kind.from_pretrained(folder, output_loading_info=True, **options)  # type: ignore[union-attr]
    except Exception as error:
        raise InputError(f"transformers cannot load {folder} ({first_line(error)}). {_OWN_CODE}") from error
    if missing := sorted(set(report["missing_keys"]) & dict(module.named_parameters()).keys()):
        raise InputError(f"{folder} has no tensor for {missing[0]}, which would be random. Save the whole model again.")
    return module, tuple(sorted(report["unexpected_keys"]))


def _attention_settings(value: Any, selected: bool = False) -> Iterator[str]:
    """Every attention implementation that a config or one of its sub-configs names."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _attention_settings(inner, selected or "attn_implementation" in key)
    elif selected and value is not None:
        yield str(value)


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
