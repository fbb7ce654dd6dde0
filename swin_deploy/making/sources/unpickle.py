"""Opens a PyTorch pickle without importing or running any code that the file names."""

from __future__ import annotations

import pickle
import types
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

_TENSOR_BUILDERS = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_parameter"}


class _Inert(dict[Any, Any]):
    """A stand-in for any class or function, which does nothing. It keeps dict items, so a yacs config is readable."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __call__(self, *args: Any, **kwargs: Any) -> _Inert:
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        """Keep the attributes apart from the items, so that the search for weights does not see them."""
        self.state = state

    def extend(self, items: Any) -> None:
        """Drop the items of a list subclass."""


class _Unpickler(pickle.Unpickler):
    """An unpickler that builds only tensors and plain containers."""

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever it is given, so it gets throwaway wrappers.
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: OrderedDict(*items)
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return lambda *args: getattr(torch._utils, name)(*args)
        return type("Inert", (_Inert,), {})


class _Pickle(types.ModuleType):
    """The part of the pickle module that `torch.load` calls."""

    Unpickler = _Unpickler

    @staticmethod
    def load(file: Any, **options: Any) -> Any:
        return _Unpickler(file, **options).load()


def attributes_of(item: Any) -> dict[str, Any] | None:
    """The attributes of a pickled object such as an argparse namespace. A dict is returned as it is."""
    attributes = getattr(item, "state", item)
    return attributes if isinstance(attributes, dict) else None


def load_pickle(path: Path) -> Any:
    """Return the file's containers, numbers, strings and tensors. Other objects come back empty."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # torch.load would hand such an archive to the TorchScript interpreter.
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program, not a state_dict")
    with path.open("rb") as file:
        if not file.read(2).startswith((b"PK", pickle.PROTO)):  # A zip archive, or the older plain pickle.
            raise ValueError("it is neither a PyTorch nor a safetensors file")
        file.seek(0)
        return torch.load(file, map_location="cpu", pickle_module=_Pickle("inert"), weights_only=False)
