"""Loading a whole model: a live module, a named function, or a folder or hub name that transformers loads."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from swin_deploy.bundle.decoding import SPATIAL_TASKS, TaskName
from swin_deploy.bundle.guesses import Guess
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.errors import InputError, first_line, require
from swin_deploy.images.transforms import Processor
from swin_deploy.making.options import Overrides
from swin_deploy.making.sources import adapters, files
from swin_deploy.making.sources.adapters import takes_argument
from swin_deploy.making.sources.hints import Hints
from swin_deploy.making.sources.hub import Repository
from swin_deploy.making.sources.hub_configs import read_processor
from swin_deploy.making.sources.labels import read_labels
from swin_deploy.making.sources.origins import Place, find_place
from swin_deploy.making.sources.preprocessing import PIXEL_SETTINGS, overridden
from swin_deploy.making.sources.processor_objects import hints_of, is_processor, open_processor
from swin_deploy.making.sources.processors import check_reproduced
from swin_deploy.making.sources.timm_config import timm_preprocessing
from swin_deploy.making.whole.opening.hints import configs_of, whole_hints
from swin_deploy.making.whole.opening.loaded_module import LoadedModule, Normalisation
from swin_deploy.making.whole.opening.oneformer import TASK_TOKENS
from swin_deploy.making.whole.opening.tokenizers import BERT_FILES, CLIP_FILES
from swin_deploy.making.whole.opening.upscalers import load_upscaler
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.options import flag
from swin_deploy.support.progress import log
from swin_deploy.support.textfiles import read_text
from swin_deploy.tasks.prompts import TOKENS

_OWN_CODE = "Build the model in a function, and name that with --model file.py:function."
# The whole clip shrunk, and three crops of it.
_FUSED_CLAP_CHANNELS = 4
_DERIVED_BUFFERS = ("relative_position_index", "relative_coords_table", "attn_mask", "num_batches_tracked")


@dataclass(frozen=True)
class _Found:
    """A module, and what its files say about it."""

    module: nn.Module
    hints: Hints = field(default_factory=Hints)
    left_out: tuple[str, ...] = ()
    processor: Processor | None = None
    channels: int | None = None


def load_module(
    source: object,
    overrides: Overrides,
    run_code: bool = False,
    ranged: bool = False,
    transform: object = None,
    volumes: bool = False,
    exported: bool = False,
) -> LoadedModule:
    """Only with `run_code` may the source name a function. `ranged` says that the export is for a range of sizes.

    `transform` is one that the caller gave, which wins over one that their function returns. `volumes` says that
    the export's size has three axes or more. `exported` says that a bundle already holds the model's preprocessing.
    """
    used = {*PIXEL_SETTINGS, "revision", "labels", "task"}
    if is_upscaler := _is_upscalers_file(source, overrides):
        used.add("weights")
    if unused := sorted(overrides.model_fields_set - used):
        raise InputError(
            f"{flag(unused[0])} has no effect with --outputs model, which takes that setting from the model's code. "
            "Remove it."
        )
    place = find_place(source, overrides.revision, run_code)
    found = _opened(place, overrides, is_upscaler)
    module = unwrapped(found.module)
    transform = transform if callable(transform) else place.transform
    hints = whole_hints(module, Path(place.name).name, overrides) | found.hints
    if is_processor(transform):
        hints |= hints_of(transform)
    if volumes:
        hints = _for_volumes(hints, overrides, transform)
    elif not exported and not transform:
        check_reproduced(hints, overrides, ranged)
    task = overrides.task or hints.task or "single-label"
    guesses = list(hints.guesses or ())
    merged = adapters.merged_module(module)
    stated, normalisation = _stated_pixels(module, hints, task)
    channels = len(stated.mean) if stated.trimap else found.channels or _channels(merged, overrides)
    preprocessing = overridden(stated, channels, overrides, guesses)
    if task == "image" and (overrides.background or preprocessing.bgr):
        raise InputError(
            "The task image keeps a picture's transparency and its order of channels. Remove --background and "
            "--channel-order, and reverse the channels in your module if it needs that."
        )
    if task == "image" and not preprocessing.keeps_every_pixel:
        if overrides.task:
            raise InputError("--task image never resizes, but runs in tiles. Remove --resize and --crop-fraction.")
        log.warning("The task image never resizes, so with --resize or --crop-fraction the bundle gives only tensors.")
        task = "single-label"
    if not overrides.resize and not overrides.crop_fraction:
        guesses += _guesses_of_resize(hints, preprocessing, ranged)
    return LoadedModule(
        name=place.name,
        kind=place.kind,
        module=merged,
        original=module,
        size=hints.size or (224, 224),
        channels=channels,
        preprocessing=preprocessing,
        labels=_labels(overrides, hints),
        task=task,
        guesses=tuple(guesses),
        left_out=found.left_out,
        revision=place.revision,
        transform=transform,
        sizes=None if overrides.resize or overrides.crop_fraction else hints.sizes,
        normalisation=normalisation,
        processor=found.processor,
        folder=place.weights.parent if place.weights else None,
        reduce_labels=bool(hints.reduce_labels),
        minds_tiles=getattr(module, "minds_tiles", False),
    )


def starts_with_a_volume(module: object) -> bool:
    return isinstance(module, nn.Module) and isinstance(next(_convolutions(module), None), nn.Conv3d)


def _convolutions(module: nn.Module) -> Iterator[nn.Conv2d | nn.Conv3d]:
    return (layer for layer in module.modules() if isinstance(layer, (nn.Conv2d, nn.Conv3d)))


def _for_volumes(hints: Hints, overrides: Overrides, transform: object) -> Hints:
    """A volume is never resized. Scans are scaled in too many ways for any normalisation to be the usual one."""
    if unused := sorted(overrides.model_fields_set & PIXEL_SETTINGS - {"mean", "std", "full_scale"}):
        raise InputError(f"{flag(unused[0])} is for pictures, as a video or a volume is never resized. Remove it.")
    if transform is not None:
        raise InputError("A transform is for pictures, and this --size is that of a video or a volume. Remove it.")
    unchanged = Preprocessing("reflect", mean=(0.0,), std=(1.0,), padding="black")
    return replace(hints, preprocessing=unchanged, only_geometry=True)


def _stated_pixels(module: nn.Module, hints: Hints, task: TaskName) -> tuple[Preprocessing, Normalisation]:
    """A timm backbone states a classifier's crop, which would cut off part of a mask or a picture."""
    configs = (getattr(layer, key, None) for layer in module.modules() for key in ("pretrained_cfg", "default_cfg"))
    config: Any = next(filter(None, configs), {})
    of_backbone = timm_preprocessing(dict(config))
    stated = hints.preprocessing or of_backbone or Preprocessing("squash", interpolation="bilinear")
    if task in SPATIAL_TASKS and not hints.preprocessing:
        stated = replace(stated, resize="squash", interpolation="bilinear")
    if task == "image" and not stated.keeps_every_pixel:
        stated = replace(stated, resize="reflect", shortest_edge=None, longest_edge=None)
    if hints.preprocessing and not hints.only_geometry:
        return stated, "stated"
    return stated, "backbone" if of_backbone else "unknown"


def _guesses_of_resize(hints: Hints, settings: Preprocessing, ranged: bool) -> list[Guess]:
    if settings.keeps_every_pixel:
        return []
    if ranged and not settings.shortest_edge and not settings.longest_edge:
        return [Guess("each image keeps its own size, as far as the range allows (--shortest-edge)", "pixels")]
    if hints.inexact:
        return [Guess(f"our resize stands in for the processor, which {hints.inexact} (--resize)", "pixels")]
    if not hints.preprocessing and not ranged and settings.resize == "squash":
        return [Guess("images are squashed to the input size (--resize)", "pixels")]
    return []


def _labels(overrides: Overrides, hints: Hints) -> tuple[str, ...]:
    given = read_labels(overrides.labels) if isinstance(overrides.labels, Path) else overrides.labels
    if given and hints.labels and hints.task in SPATIAL_TASKS and len(given) != len(hints.labels):
        raise InputError(
            f"There are {len(given)} labels, and the model has {len(hints.labels)} classes. Give one each."
        )
    return given or hints.labels or ()


def _is_upscalers_file(source: object, overrides: Overrides) -> bool:
    """A file of weights, with no transformers config to say what it is."""
    if overrides.task != "image" or not isinstance(source, (str, os.PathLike)):
        return False
    path = Path(source).expanduser()
    return path.is_file() and not (path.name in files.STANDARD_NAMES and path.with_name("config.json").is_file())


def _opened(place: Place, overrides: Overrides, is_upscaler: bool) -> _Found:
    if place.module is not None:
        return _Found(place.module)
    assert place.weights
    if is_upscaler:
        module, hints, channels = load_upscaler(place.weights, overrides.weights)
        return _Found(module, hints, channels=channels)
    module, left_out = _pretrained(place.weights)
    of_processor, processor = read_processor(place.weights.parent, open_processor) or (Hints(), None)
    for argument, tokenizer_files in ((TOKENS, BERT_FILES), (TASK_TOKENS, CLIP_FILES)):
        if place.revision and takes_argument(module, argument):
            for file in tokenizer_files:
                Repository(place.name, place.revision).fetch_rare(file, place.guesses)
    return _Found(module, Hints(guesses=tuple(place.guesses)) | of_processor, left_out, processor)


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


def unwrapped(module: Any) -> nn.Module:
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
        raise InputError(
            f"{weights.name} holds tensors, and no forward pass that transformers knows. {_OWN_CODE} "
            "For an upscaler's file, add --task image."
        )
    config = read_text(folder / "config.json", lambda text: dict(json.loads(text)))
    default = "AutoModelForImageClassification" if "architecture" in config else "AutoModel"
    wanted = str((config.get("architectures") or [default])[0])
    kind = getattr(transformers, wanted, None)
    if config.get("auto_map") or not hasattr(kind, "from_pretrained"):
        raise InputError(f"{wanted} is not transformers' own code, and loading a checkpoint runs no other. {_OWN_CODE}")
    adapter_files = (files.ADAPTER_CONFIG, *files.ADAPTER_NAMES)
    if config.get("quantization_config") or any((folder / name).exists() for name in adapter_files):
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


def _channels(module: nn.Module, overrides: Overrides) -> int:
    """As many as --mean has, or as the first convolution takes if that is usual, or else as the thinnest takes."""
    if overrides.mean and len(overrides.mean) > 1:
        return len(overrides.mean)
    if any(getattr(config, "enable_fusion", False) for config in configs_of(module)):
        return _FUSED_CLAP_CHANNELS
    stated = (getattr(config, "num_channels", None) for config in configs_of(module))
    widths = [layer.in_channels for layer in _convolutions(module)] or [3]
    return next(filter(None, stated), None) or (widths[0] if widths[0] in (1, 3) else min(widths))
