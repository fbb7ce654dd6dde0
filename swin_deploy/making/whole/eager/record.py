"""What a module gave for the inputs that it has been run on, so that no later step runs it on them again."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from swin_deploy.support.arrays import Arrays
from swin_deploy.support.spool import Kept, Spool

# The trials come first, and the gate repeats their images. The user's own are many, and seldom come twice.
_MOST_BYTES = 2**30
_MOST_RUNS = 64


class Record:
    """Outputs on disk, by their inputs and by whatever else they depend on."""

    def __init__(self) -> None:
        self._outputs: dict[Hashable, dict[str, Kept]] = {}
        self._bytes = 0

    @staticmethod
    def key(inputs: Arrays, *others: Hashable) -> Hashable:
        digest = hashlib.sha256()
        for name, array in inputs.items():
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.digest(), others

    def find(self, key: Hashable) -> dict[str, Tensor] | None:
        if key not in self._outputs:
            return None
        return {name: torch.from_numpy(read()) for name, read in self._outputs[key].items()}

    def add(self, key: Hashable, outputs: dict[str, Tensor]) -> None:
        self._bytes += sum(output.nbytes for output in outputs.values())
        if self._bytes <= _MOST_BYTES and len(self._outputs) < _MOST_RUNS:
            with suppress(TypeError):  # NumPy lacks the type, and the model will be refused for that.
                self._outputs[key] = {name: self._spool.keep(y.numpy(force=True)) for name, y in outputs.items()}

    @cached_property
    def _spool(self) -> Spool:
        return Spool()
