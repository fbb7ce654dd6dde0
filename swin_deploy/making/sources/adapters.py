"""Merges PEFT adapters, such as LoRA, into the weights that they adapt. peft itself does the arithmetic."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from swin_deploy.errors import InputError, SwinDeployError, first_line, require
from swin_deploy.making.sources.heads import Tensors
from swin_deploy.making.sources.layouts import stem_prefixes
from swin_deploy.support.textfiles import read_text

# peft puts this before the name of every layer.
_ROOT = "base_model.model."
# An adapter has the layer names of the transformers version that trained it, while a saved base model has those of
# version 4. These patterns turn the newer names into the older ones.
_RESPELLED = {
    r"attention\.q_proj\b": "attention.self.query",
    r"attention\.k_proj\b": "attention.self.key",
    r"attention\.v_proj\b": "attention.self.value",
    r"attention\.o_proj\b": "attention.output.dense",
    r"attention\.relative_position_bias\.": "attention.self.",
    r"(?<=\d\.)mlp\.fc1\b": "intermediate.dense",
    r"(?<=\d\.)mlp\.fc2\b": "output.dense",
    r"^swin(v2)?\.": "",
}
# Megatron's settings name a module to import, X-LoRA's name more files to load, and replication adds layers.
_REFUSED_SETTINGS = ("megatron_config", "layer_replication", "adapters")
# peft sees only the adapted layers, so it must not look for a task's head or for the base model.
_CLEARED_SETTINGS = {"task_type": None, "modules_to_save": None, "auto_mapping": None, "base_model_name_or_path": None}


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing, and an adapter cannot be merged without it. Copy the whole folder.")
    return read_text(path, lambda text: dict(json.loads(text)))


def merged_tensors(base: Tensors, adapter: Tensors, settings: dict[str, Any]) -> tuple[Tensors, bool]:
    """Return the base model's tensors with the adapter merged, and whether the adapter has a head of its own."""
    peft = require("peft", "Merging an adapter")
    try:
        return _merge(peft, base, adapter, settings)
    except SwinDeployError:
        raise
    except Exception as error:
        raise InputError(
            f"peft {peft.__version__} cannot merge this {settings.get('peft_type')} adapter ({first_line(error)}). "
            "Check that --base is the model it was trained on, or save the model after merge_and_unload()."
        ) from error


def _merge(peft: Any, base: Tensors, adapter: Tensors, settings: dict[str, Any]) -> tuple[Tensors, bool]:
    if str(settings.get("init_lora_weights")).startswith("pissa_niter"):
        raise InputError(
            f"The adapter began with {settings['init_lora_weights']}, which changed its base model by a random method "
            "that cannot be repeated. Save the trained model after merge_and_unload(), or save the adapter with "
            "path_initial_model_for_weight_conversion."
        )
    config = _config(peft, settings)
    # Matches the part of a name that marks one of the adapter's own tensors, such as ".lora_".
    marker = re.compile(r"\." + re.escape(peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]))
    updates = {key: tensor for key, tensor in adapter.items() if marker.search(key) or not key.startswith(_ROOT)}
    result, new_head = _with_replacements(base, {key: adapter[key] for key in adapter if key not in updates})

    base_keys = {_spelled(key): key for key in result}
    adapted_layers = (marker.split(key)[0].removeprefix(_ROOT) for key in updates if key.startswith(_ROOT))
    skeleton = _skeleton(dict.fromkeys(adapted_layers), {_spelled(key): tensor for key, tensor in result.items()})
    with torch.random.fork_rng(devices=[]):
        model = peft.get_peft_model(skeleton, config)
    if unexpected := peft.set_peft_model_state_dict(model, updates).unexpected_keys:
        raise ValueError(f"it has no place for {unexpected[0]}")
    if missing := {key for key in peft.get_peft_model_state_dict(model) if marker.search(key)} - updates.keys():
        raise ValueError(f"it lacks {min(missing)}")
    for key, tensor in model.eval().merge_and_unload().state_dict().items():
        if _spelled(key) not in base_keys and not key.endswith(".bias"):
            raise ValueError(f"{key} is left over")
        result[base_keys.get(_spelled(key), key)] = tensor
    return result, new_head


def _with_replacements(base: Tensors, saved: Tensors) -> tuple[Tensors, bool]:
    """Apply the tensors that an adapter saves in full: trained biases, and its `modules_to_save`.

    Also returns whether they include a head, which then replaces every tensor of the base model's head.
    """
    replacements = {}
    for key, tensor in saved.items():
        name = key.removeprefix(_ROOT).replace(".base_layer.", ".")
        # With bias="all", peft saves a module's bias twice more, under the names of its wrapper.
        if not re.search(r"\.(modules_to_save|original_module)\.", name):
            replacements[name] = tensor
    heads = {key.partition(".")[0] for key in replacements if re.match(r"(classifier|head|fc)\.(.*\.)?weight$", key)}
    trunks = tuple(f"{prefix}{part}" for prefix in stem_prefixes(base) for part in ("encoder.", "layers.", "features."))
    result = {key: base[key] for key in base if key.startswith(trunks) or key.partition(".")[0] not in heads}
    base_keys = {_spelled(key): key for key in base}
    for key, tensor in replacements.items():
        result[base_keys.get(_spelled(key), key)] = tensor
    return result, bool(heads)


def _skeleton(layer_names: Iterable[str], base: Tensors) -> nn.Module:
    """A module with only the adapted layers, under the adapter's names. So the base may come from any library."""
    skeleton = nn.Module()
    for name in layer_names:
        weight = base.get(_spelled(f"{name}.weight"))
        if weight is None:
            raise InputError(f"The adapter changes {name}, which the base model lacks. Give its own base with --base.")
        _attach(skeleton, name, _layer(weight, base.get(_spelled(f"{name}.bias"))))
    return skeleton


def _config(peft: Any, settings: dict[str, Any]) -> Any:
    """Build peft's config object. A setting that the installed peft does not know is an error."""
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(settings["peft_type"])]
    known = {field.name for field in dataclasses.fields(config_class) if field.init}
    settings = {key: value for key, value in settings.items() if key != "peft_version"}
    for key, value in settings.items():
        if value and (key not in known or key in _REFUSED_SETTINGS):
            raise ValueError(f"its config sets {key}")
    arguments = {key: value for key, value in settings.items() if key in known}
    return config_class.from_peft_type(**arguments | _CLEARED_SETTINGS)


def _spelled(key: str) -> str:
    """A tensor's name as transformers 4 spells it, without the model's own prefix."""
    for new, old in _RESPELLED.items():
        key = re.sub(new, old, key)
    return key


def _layer(weight: Any, bias: torch.Tensor | None) -> nn.Module:
    """The kind of layer that a weight of this rank belongs to, holding copies of the tensors."""
    layer: Any
    if weight.ndim == 1:
        layer = nn.LayerNorm(len(weight), device="meta")
    elif weight.ndim == 2:
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    else:
        layer = nn.Conv2d(weight.shape[1], len(weight), weight.shape[2:], weight.shape[2:], device="meta")
    layer.weight = nn.Parameter(weight.float().clone())
    layer.bias = None if bias is None else nn.Parameter(bias.float().clone())
    return layer


def _attach(root: nn.Module, name: str, layer: nn.Module) -> None:
    *path, last = name.split(".")
    for step in path:
        if not hasattr(root, step):
            root.add_module(step, nn.Module())
        root = root.get_submodule(step)
    root.add_module(last, layer)


def without_peft(module: Any) -> Any:
    """The model inside peft's wrapper, which hands its arguments on."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def takes_argument(module: nn.Module, name: str) -> bool:
    return name in inspect.signature(without_peft(module).forward).parameters


def evaluation_copy(module: nn.Module, *placement: Any) -> nn.Module:
    """A copy in evaluation mode, moved as `to` would. The module's own `to`, `eval` and `train` may do anything."""
    copied = copy.deepcopy(module)
    nn.Module.to(copied, *placement)
    for layer in copied.modules():
        layer.training = False
    return copied


def merged_module(module: nn.Module) -> nn.Module:
    """A copy with its active adapters merged and their wrappers gone, or the module itself if it has none."""
    if not any(type(layer).__module__.startswith("peft.") for layer in module.modules()):
        return module
    try:
        return _unwrapped(evaluation_copy(module, "cpu", torch.float32))
    except Exception as error:
        raise InputError(f"The module's adapters cannot be merged ({first_line(error)}). Merge them first.") from error


def _unwrapped(module: Any) -> nn.Module:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    if isinstance(module, PeftModel):
        return _unwrapped(module.get_base_model())
    if isinstance(module, ModulesToSaveWrapper):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        if active and not module.disable_adapters:
            return _unwrapped(module.modules_to_save[active[0]])
        return _unwrapped(module.original_module)
    if isinstance(module, BaseTunerLayer):
        if module.disable_adapters and module.merged:
            module.unmerge()
        elif not (module.disable_adapters or module.merged):
            module.merge()
        return module.get_base_layer()
    for name, child in list(module.named_children()):
        setattr(module, name, _unwrapped(child))
    return module
