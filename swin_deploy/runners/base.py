"""What every backend's runner offers."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Self

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.errors import InputError
from swin_deploy.values.spec import Array, Arrays


class GraphFailure(InputError):
    """A traced graph does not take an input that its signature allows."""


class Runner(ABC):
    """Validates the input once, then calls the backend. `run` may be called from several threads."""

    def __init__(self, manifest: Manifest, path: str, examples: Arrays | None = None) -> None:
        self.manifest = manifest
        self.path = path
        self.examples = examples or {}

    def run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        """Run one batch, and return the outputs by name. A whole model's other inputs go by their names."""
        return self._run(**self.manifest.signature.feeds(pixel_values, inputs))

    def run_some(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        """As `run`, for a batch that may be smaller than the bundle's smallest. Inputs default to the examples."""
        signature = self.manifest.signature
        filled = signature.filled(pixel_values)
        outputs = self.run(filled, **signature.repeated(self.examples | inputs, len(filled)))
        whole = {name for name, port in signature.ports.items() if not port.batched}
        return {name: y if name in whole else y[: len(pixel_values)] for name, y in outputs.items()}

    def timed(self, pixel_values: Array) -> dict[str, float]:
        """Milliseconds for one run: `wall` always, and on a GPU `with_copies` and `compute` from events."""
        start = time.perf_counter()
        self.run(pixel_values, **self.manifest.signature.repeated(self.examples, len(pixel_values)))
        return {"wall": 1e3 * (time.perf_counter() - start)}

    @abstractmethod
    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays: ...

    @abstractmethod
    def close(self) -> None:
        """Release threads and device memory now."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<swin-deploy runner: {self.manifest.precision} on {self.path}>"
