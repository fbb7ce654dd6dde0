"""What every backend's runner offers."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Self

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.values.spec import Array, Arrays


class Runner(ABC):
    """Validates the input once, then calls the backend. `run` may be called from several threads."""

    def __init__(self, manifest: Manifest, path: str) -> None:
        self.manifest = manifest
        self.path = path

    def run(self, pixel_values: Array) -> Arrays:
        """Run one batch, and return the outputs by name."""
        return self._run(self.manifest.signature.checked(pixel_values))

    def run_some(self, pixel_values: Array) -> Arrays:
        """As `run`, for a batch that may be smaller than the bundle's smallest."""
        outputs = self.run(self.manifest.signature.filled(pixel_values))
        return {name: output[: len(pixel_values)] for name, output in outputs.items()}

    def timed(self, pixel_values: Array) -> dict[str, float]:
        """Milliseconds for one run: `wall` always, and on a GPU `with_copies` and `compute` from events."""
        start = time.perf_counter()
        self.run(pixel_values)
        return {"wall": 1e3 * (time.perf_counter() - start)}

    @abstractmethod
    def _run(self, pixel_values: Array) -> Arrays: ...

    @abstractmethod
    def close(self) -> None:
        """Release threads and device memory now."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<swin-deploy runner: {self.manifest.precision} on {self.path}>"
