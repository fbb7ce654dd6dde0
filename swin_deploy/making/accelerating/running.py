"""Running a bundle on PyTorch's tensors, between PyTorch's own operators."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.bundle.store import Bundle, open_bundle
from swin_deploy.errors import InputError
from swin_deploy.serving.runners import open_runner
from swin_deploy.support.arrays import Array, Arrays

_OMP_PAUSE_SOFT = 1


class TorchRunner:
    """Copies of a module share one. A pickle holds only the place of its bundle, which must be a stored one."""

    def __init__(self, bundle: Bundle, threads: int, takes_any_batch: bool, is_stored: bool) -> None:
        self._runner = open_runner(bundle, threads, spin=False)
        self._bundle = bundle
        self._threads = threads
        self._takes_any_batch = takes_any_batch
        self._is_stored = is_stored

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._is_stored:
            raise InputError("This accelerated module's bundle was temporary. To pickle it, give accelerate an output.")
        return _reopened, (str(self._bundle.path), self._bundle.manifest.files, self._threads, self._takes_any_batch)

    def run(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The outputs are new tensors, on the image's device and, if they are floats, of its type."""
        image = tensors[INPUT_NAME]
        arrays = {name: _as_array(tensor) for name, tensor in tensors.items()}
        _stop_idle_threads()
        if not image.ndim or len(image) in self._runner.manifest.signature.batch:
            outputs = {name: torch.from_numpy(y) for name, y in self._runner.run_graph(**arrays).items()}
        else:
            pieces = [self._runner.run_some(**piece) for piece in self._pieces(arrays)]
            outputs = {name: torch.cat([torch.from_numpy(piece[name]) for piece in pieces]) for name in pieces[0]}
        return {name: y.to(image.device, image.dtype if y.is_floating_point() else None) for name, y in outputs.items()}

    def _pieces(self, arrays: Arrays) -> list[Arrays]:
        signature = self._runner.manifest.signature
        rows = len(arrays[INPUT_NAME])
        if not rows:
            raise InputError("The batch is empty. Give the accelerated module at least one image.")
        if not self._takes_any_batch:
            raise InputError(
                f"The batch is {rows}, and the accelerated module was made for batch={str(signature.batch)!r}. Its "
                "results cannot be put together from those of other batches. Give accelerate a batch that fits."
            )
        batched = [name for name in arrays if signature.port(name).batched]
        for name in batched:
            if arrays[name].shape[:1] != (rows,):
                raise InputError(f"{name} has the shape {arrays[name].shape} for {rows} images. Give a row for each.")
        step = signature.batch.max
        return [arrays | {name: arrays[name][row : row + step] for name in batched} for row in range(0, rows, step)]


def _reopened(folder: str, files: dict[str, str], threads: int, takes_any_batch: bool) -> TorchRunner:
    bundle = open_bundle(folder)
    if bundle.manifest.files != files:
        raise InputError(f"{folder} was exported again after this module was pickled. Call accelerate again.")
    return TorchRunner(bundle, threads, takes_any_batch, is_stored=True)


def _as_array(tensor: Tensor) -> Array:
    """It shares the memory of a float32 tensor on the CPU."""
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def _stop_idle_threads() -> None:
    """After each operator, PyTorch's OpenMP threads spin for milliseconds. Its next operator starts them again."""
    if pause := _openmp_pause():
        pause(_OMP_PAUSE_SOFT)


@functools.cache
def _openmp_pause() -> Callable[[int], int] | None:
    """The function of the OpenMP library that PyTorch links to. Not every build of PyTorch has one."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
