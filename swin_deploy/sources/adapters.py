"""Merging PEFT adapters into the weights that they adapt. The arithmetic of each kind is peft's own."""

from __future__ import annotations

import copy
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from swin_deploy.errors import InputError, SwinDeployError, first_line, require
from swin_deploy.sources.heads import Tensors
from swin_deploy.sources.layouts import stem_prefixes
from swin_deploy.support.textfiles import read_text

_ROOT = "base_model.model."
# An adapter has the layer names of the transformers that trained it, and a saved base has those of version 4.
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


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing, and an adapter cannot be merged without it. Copy the whole folder.")
    return read_text(path, lambda text: dict(json.loads(text)))


def merged_tensors(base: Tensors, adapter: Tensors, settings: dict[str, Any]) -> tuple[Tensors, bool]:
    """The base with the adapter merged, and whether the adapter brought a head of its own."""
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
    config = _config(peft, settings)
    marker = re.compile(r"\." + re.escape(peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]))
    places = {_spelled(key): key for key in base}
    own = {key: t for key, t in adapter.items() if marker.search(key) or not key.startswith(_ROOT)}
    # The rest are whole tensors: trained biases, and the modules_to_save.
    whole = {key.removeprefix(_ROOT).replace(".base_layer.", "."): t for key, t in adapter.items() if key not in own}
    # With bias="all", peft saves a saved module's bias twice more, under its wrapper's names.
    whole = {key: t for key, t in whole.items() if not re.search(r"\.(modules_to_save|original_module)\.", key)}
    trunks = tuple(f"{prefix}{part}" for prefix in stem_prefixes(base) for part in ("encoder.", "layers.", "features."))
    heads = {key.partition(".")[0] for key in whole if re.match(r"(classifier|head|fc)\.(.*\.)?weight$", key)}
    result = {key: t for key, t in base.items() if key.startswith(trunks) or key.partition(".")[0] not in heads}
    result |= {places.get(_spelled(key), key): tensor for key, tensor in whole.items()}
    places = {_spelled(key): key for key in result}

    # peft needs only the adapted layers, under the adapter's own names, so the base may come from any library.
    layers = list(dict.fromkeys(marker.split(key)[0].removeprefix(_ROOT) for key in own if key.startswith(_ROOT)))
    skeleton = nn.Module()
    for name in layers:
        if _spelled(f"{name}.weight") not in places:
            raise InputError(f"The adapter changes {name}, which the base model lacks. Give its own base with --base.")
        weight, bias = (result.get(places.get(_spelled(f"{name}.{leaf}"), "")) for leaf in ("weight", "bias"))
        _attach(skeleton, name, _layer(weight, bias))
    with torch.random.fork_rng(devices=[]):
        model = peft.get_peft_model(skeleton, config)
    if unexpected := peft.set_peft_model_state_dict(model, own).unexpected_keys:
        raise ValueError(f"it has no place for {unexpected[0]}")
    if missing := {key for key in peft.get_peft_model_state_dict(model) if marker.search(key)} - own.keys():
        raise ValueError(f"it lacks {min(missing)}")
    for key, tensor in model.eval().merge_and_unload().state_dict().items():
        if _spelled(key) not in places and not key.endswith(".bias"):
            raise ValueError(f"{key} is left over")
        result[places.get(_spelled(key), key)] = tensor
    return result, bool(heads)


def _config(peft: Any, settings: dict[str, Any]) -> Any:
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(settings["peft_type"])]
    known = {field.name for field in dataclasses.fields(kind) if field.init} | {"peft_version"}
    # Megatron's settings name a module to import, and X-LoRA's name further files to load.
    for key, value in settings.items():
        if value and (key not in known or key in ("megatron_config", "layer_replication", "adapters")):
            raise ValueError(f"its config sets {key}")
    return kind.from_peft_type(**{k: v for k, v in settings.items() if k in known - {"peft_version"}} | _OURS)


# Whole tensors are dealt with before peft sees the rest.
_OURS = {"task_type": None, "modules_to_save": None, "auto_mapping": None, "base_model_name_or_path": None}


def _spelled(key: str) -> str:
    for new, old in _RESPELLED.items():
        key = re.sub(new, old, key)
    return key


def _layer(weight: Any, bias: torch.Tensor | None) -> nn.Module:
    layer: Any
    if weight.ndim == 1:
        layer = nn.LayerNorm(len(weight), device="meta")
    elif weight.ndim == 2:
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    else:
        layer = nn.Conv2d(weight.shape[1], len(weight), weight.shape[2:], weight.shape[2:], device="meta")
    layer.weight, layer.bias = (None if t is None else nn.Parameter(t.float().clone()) for t in (weight, bias))
    return layer


def _attach(root: nn.Module, name: str, layer: nn.Module) -> None:
    *path, last = name.split(".")
    for part in path:
        if not hasattr(root, part):
            root.add_module(part, nn.Module())
        root = root.get_submodule(part)
    root.add_module(last, layer)


def merged_module(module: nn.Module) -> nn.Module:
    """A copy with its active adapters merged and their wrappers gone, or the module itself if it has none."""
    if not any(type(part).__module__.startswith("peft.") for part in module.modules()):
        return module
    try:
        return _unwrapped(copy.deepcopy(module).to("cpu", torch.float32).eval())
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
        return _unwrapped(
            module.modules_to_save[active[0]] if active and not module.disable_adapters else module.original_module
        )
    if isinstance(module, BaseTunerLayer):
        if module.disable_adapters and module.merged:
            module.unmerge()
        elif not (module.disable_adapters or module.merged):
            module.merge()
        return module.get_base_layer()
    for name, child in list(module.named_children()):
        setattr(module, name, _unwrapped(child))
    return module
