"""Hashes of all that a module's results follow from. Each is the same in another process that builds the same."""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
import types
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swin_deploy.making.sources.code_lines import LIBRARY_FOLDERS
from swin_deploy.making.sources.snapshot import is_library

_HELD = {"_parameters", "_buffers", "_modules"}
# PyTorch's own records, and transformers' notes of where a model came from and what it has set up.
_BOOKKEEPING = {
    *vars(nn.Module()).keys() - _HELD,
    *("name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "architectures"),
    *("_is_hf_initialized", "_output_capturing_hooks_installed"),
}
_MOST_DEPTH = 48


def weights_digest(module: nn.Module) -> str:
    return digest(module.state_dict())


def settings_digest(module: nn.Module) -> str:
    """Of its layers, their attributes and their code, and of the tensors that `state_dict` leaves out."""
    saved = module.state_dict(keep_vars=True).values()
    return _Hasher({id(tensor): (tensor, b"saved") for tensor in saved if torch.is_tensor(tensor)}).digest(module)


def own_attributes(owner: Any) -> dict[str, Any]:
    """Those of a layer or a config, without its weights, its submodules and the libraries' records."""
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING and name not in _HELD}


def digest(value: Any) -> str:
    return _Hasher({}).digest(value)


class _Hasher:
    """`known` has each object's hash by its id. It holds the object too, so that the id is not used again."""

    def __init__(self, known: dict[int, tuple[Any, bytes]]) -> None:
        self._known = known
        # The members of the user's classes that have not been followed yet, and the names that running code may use.
        self._members: list[tuple[str, Any]] = []
        self._names = {"__call__", "__getitem__"}

    def digest(self, value: Any) -> str:
        """Only a member that some code names is followed. The others lead to such things as loggers and registries."""
        hashes = [self._of(value)]
        while named := [member for name, member in self._members if name in self._names]:
            self._members = [(name, member) for name, member in self._members if name not in self._names]
            hashes += map(self._of, named)
        return hashlib.sha256(b"".join(hashes)).hexdigest()

    def _of(self, value: Any, depth: int = 0) -> bytes:
        if value is None or type(value) in (bool, int, float, str, bytes):
            return hashlib.sha256(repr(value).encode()).digest()
        if isinstance(value, (Tensor, np.ndarray)) and id(value) not in self._known:
            return _of_numbers(value)
        if id(value) not in self._known:
            self._known[id(value)] = (value, b"itself")
            self._note_names(value)
            depth = 0 if isinstance(value, nn.Module) else depth + 1
            hashes = [self._of(item, depth) for item in _contents(value)] if depth < _MOST_DEPTH else []
            if isinstance(value, (set, frozenset)):
                hashes.sort()
            self._known[id(value)] = (value, hashlib.sha256(b"".join(hashes)).digest())
        return self._known[id(value)][1]

    def _note_names(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._names.update(_names_in(value.__code__))
        elif isinstance(value, type) and is_library(value.__module__):
            self._names.update(dir(value))  # It may call whatever a subclass overrides.
        elif isinstance(value, type):
            self._members += _members(value)


def _of_numbers(values: Tensor | np.ndarray) -> bytes:
    if isinstance(values, Tensor):  # Export runs any floats as float32.
        values = (values.float() if values.is_floating_point() else values).to_dense().numpy(force=True)
    result = hashlib.sha256(f"{values.dtype} {values.shape}".encode())
    result.update(np.ascontiguousarray(values).data)
    return result.digest()


def _contents(value: Any) -> Iterator[Any]:
    """The values that tell this object from others."""
    if isinstance(value, type):
        yield from _of_class(value)
    elif isinstance(value, types.FunctionType):
        yield from _of_function(value)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
    elif isinstance(value, types.ModuleType):
        yield _with_version(value.__name__)
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, (staticmethod, classmethod)):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, Path):
        yield value.read_bytes() if value.suffix == ".npz" and value.is_file() else str(value)
    else:
        yield type(value)
        yield from _of_instance(value)


def _of_instance(value: Any) -> Iterator[Any]:
    package = type(value).__module__.partition(".")[0]
    is_plain = package not in sys.stdlib_module_names or isinstance(value, (types.SimpleNamespace, Namespace))
    state: Any = object.__getstate__(value) if is_plain and not isinstance(value, enum.Enum) else None
    for attributes in filter(None, state if isinstance(state, tuple) else [state]):  # A second dict has its slots.
        for name in sorted(attributes.keys() - _BOOKKEEPING):
            yield from (name, attributes[name])
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, (tuple, list, set, frozenset)):
        yield from value
    elif not state:
        yield repr(value).partition(" at 0x")[0]


def _of_class(kind: type) -> Iterator[Any]:
    yield kind.__qualname__
    if is_library(kind.__module__):
        yield _with_version(kind.__module__)
        if issubclass(kind, nn.Module):
            yield from _patches(kind)
        return
    yield kind.__bases__
    yield [(name, member.__code__) for name, member in _members(kind) if isinstance(member, types.FunctionType)]


def _patches(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    """The user's functions that were put into a library's layer, its bases or their files."""
    for base in kind.__mro__:
        for owner in (base, sys.modules.get(base.__module__, base)):
            for name, value in vars(owner).items():
                if type(value) is types.FunctionType and not is_library(value.__globals__.get("__name__") or ""):
                    yield name, value


def _members(kind: type) -> list[tuple[str, Any]]:
    """Without `__init__`, as all that it did is in the attributes of the instances."""
    members = [(name, member) for name, member in vars(kind).items() if name != "__init__"]
    return [(name, member) for name, member in members if callable(member) or not name.startswith("__")]


def _of_function(function: types.FunctionType) -> Iterator[Any]:
    """A library's function counts by its name and version. The user's counts by its code, and by what that names."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents
    code = function.__code__
    if code.co_filename.startswith(LIBRARY_FOLDERS):
        yield from (code.co_qualname, _with_version(function.__globals__.get("__name__", "")))
        return
    yield from (code, function.__defaults__, function.__kwdefaults__)
    names = list(_names_in(code))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if isinstance(value, types.ModuleType) and not is_library(value.__name__):
            yield [vars(value).get(name) for name in names]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _with_version(module_name: str) -> str:
    package = sys.modules.get(module_name.partition(".")[0])
    return f"{module_name} {getattr(package, '__version__', '')}"
