"""The containers that a module returns its tensors in, so that a bundle's outputs can be put in the same ones."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from swin_deploy.errors import InputError


@dataclasses.dataclass(frozen=True)
class Container:
    """A tuple, list, mapping or dataclass, with the structure of each item by its key, index or field."""

    kind: type
    items: dict[Any, Structure]


# A string is the name of one of the bundle's outputs.
Structure = Container | str | None


def structure_of(result: Any, name_of: Callable[[Any], str | None]) -> Structure:
    """`name_of` gives the output that a value is."""
    if result is None:
        return None
    if isinstance(result, Mapping):
        items = dict(result.items())
        if not all(type(key) in (str, int) for key in items):
            raise InputError("The module returns a dict with other keys than strings and integers. Use those.")
    elif dataclasses.is_dataclass(result):
        items = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, (tuple, list)):
        items = dict(enumerate(result))
    else:
        return name_of(result)
    return Container(type(result), {key: structure_of(item, name_of) for key, item in items.items()})


def filled(structure: Structure, outputs: Mapping[str, Tensor]) -> Any:
    if not isinstance(structure, Container):
        return structure and outputs[structure]
    kind: Any = structure.kind
    items = {key: filled(item, outputs) for key, item in structure.items.items()}
    if issubclass(kind, Mapping):
        return kind(**items) if dataclasses.is_dataclass(structure.kind) else kind(items)
    if issubclass(kind, (tuple, list)):
        return getattr(kind, "_make", kind)(items.values())
    result = object.__new__(kind)  # The values have been through its `__post_init__` already.
    for name, item in items.items():
        object.__setattr__(result, name, item)
    return result


def to_json(structure: Structure) -> Any:
    if not isinstance(structure, Container):
        return structure
    items = [[key, to_json(item)] for key, item in structure.items.items()]
    return {"module": structure.kind.__module__, "class": structure.kind.__qualname__, "items": items}


def from_json(document: Any) -> Structure:
    """Nothing is imported, so this raises LookupError for a class that the program has not made at its top level."""
    if document is None or isinstance(document, str):
        return document
    kind: Any = sys.modules[document["module"]]
    for name in document["class"].split("."):
        kind = vars(kind)[name]
    if not (isinstance(kind, type) and (issubclass(kind, (Mapping, tuple, list)) or dataclasses.is_dataclass(kind))):
        raise LookupError(document["class"])
    return Container(kind, {key: from_json(item) for key, item in document["items"]})
