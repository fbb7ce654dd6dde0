"""What every backend's runner offers."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.errors import InputError
from swin_deploy.images.depth import Levels
from swin_deploy.support.progress import log
from swin_deploy.values.signature import Port
from swin_deploy.values.spec import Array, Arrays

if TYPE_CHECKING:
    from swin_deploy.images.decode import Source
    from swin_deploy.images.inputs import Images

_SHARED = Port("", (), batched=False)


class GraphFailure(InputError):
    """A traced graph does not take an input that its signature allows."""


class Runner(ABC):
    """Validates the input once, then calls the backend. `run` may be called from several threads."""

    def __init__(self, manifest: Manifest, path: str, examples: Arrays | None = None) -> None:
        self.manifest = manifest
        self.path = path
        self.examples = examples or {}
        self._warned = False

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

    @property
    def default_inputs(self) -> Arrays:
        """The first row of each example, so that an image's result does not depend on its place in a batch."""
        ports = self.manifest.signature.inputs
        return {name: x[:1] if ports.get(name, _SHARED).batched else x for name, x in self.examples.items()}

    def preprocess(self, images: Images) -> Array:
        """What `run` takes for these images: paths, encoded bytes, PIL images or arrays of pixels, or just one."""
        from swin_deploy.images.inputs import joined, listed

        return joined([row[None] for row in self._rows(listed(images))], "inputs")

    def predict(self, /, images: Images, **inputs: Array) -> Arrays:
        """As `run` on `preprocess(images)`, for any number of images.

        A whole model's other inputs have one row for all the images or one for each, or else are the defaults.
        """
        from swin_deploy.images.inputs import joined, listed

        signature, sources, inputs = self.manifest.signature, listed(images), self.default_inputs | inputs
        batched = {name: np.atleast_1d(x) for name, x in inputs.items() if signature.inputs.get(name, _SHARED).batched}
        for name, x in batched.items():
            if len(x) not in (1, len(sources)):
                raise InputError(f"{name} has {len(x)} rows for {len(sources)} images. Give one, or one for each.")
        results, done = [], 0
        for _, alike in itertools.groupby(self._rows(sources), np.shape):
            while rows := list(itertools.islice(alike, signature.bulk)):
                places = np.arange(done, done := done + len(rows))
                own = inputs | {name: x[places % len(x)] for name, x in batched.items()}
                results.append(self.run_some(np.stack(rows), **own))
        outputs = {}
        for name, first in results[0].items():
            parts = [result[name] for result in results]
            if signature.port(name).batched:
                outputs[name] = joined(parts, name)
            elif all(np.array_equal(first, part) for part in parts[1:]):
                outputs[name] = first
            else:
                raise InputError(f"{name} has no row for each image, so batches cannot be joined. Use run.")
        return outputs

    def _rows(self, sources: list[Source]) -> Iterator[Array]:
        from swin_deploy.images.inputs import input_row

        manifest, levels = self.manifest, Levels()
        for number, source in enumerate(sources):
            name = source if isinstance(source, Path) else f"at index {number}"
            yield input_row(source, name, manifest.signature, manifest.preprocessing, levels)
        if not self._warned and (warnings := levels.warnings(manifest.signature.input_type == "uint8")):
            self._warned = True
            log.warning("%s", " ".join(warnings))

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
