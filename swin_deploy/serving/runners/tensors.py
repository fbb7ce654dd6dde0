"""The half of a runner that takes tensors. The loops that bring images to a runner need only this."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from swin_deploy.bundle.decoding import Enlargement
from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.errors import InputError
from swin_deploy.images.inputs import joined
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.enlarged import Enlarged


class GraphFailure(InputError):
    """The graph failed while running an input that its signature allows."""


class TensorRunner(ABC):
    """Runs a bundle: it validates the input, then calls a backend. `run` may be called from several threads.

    `path` describes the provider and kernels in use. `examples` are the stored values of a whole model's extra inputs,
    which serve checks and benchmarks.
    `tokenizer` is the JSON of the one that reads prompts, if the bundle has it.
    `model` is the ONNX graph that runs, and `kernels` the instruction set of the fused kernels, where either applies.
    `enlargement` is the manifest's, if this runner can give the scores from before it.
    """

    model: Path | bytes | None = None
    kernels: str | None = None
    enlargement: Enlargement | None = None

    def __init__(self, manifest: Manifest, path: str, examples: Arrays | None = None) -> None:
        self.manifest = manifest
        self.path = path
        self.examples = examples or {}
        self.tokenizer: str | None = None

    def run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        """Run one batch, and return the outputs by name. Pass a whole model's extra inputs as keywords.

        If each image has its own number of results and the bundle takes batches, such an output is a list of arrays.
        """
        signature = self.manifest.signature
        if defaults := self.default_inputs:
            signature.check_related(inputs, defaults)
            inputs = signature.repeated(defaults, len(pixel_values)) | inputs
        if not signature.looped:
            return self.run_graph(pixel_values, **inputs)
        feeds = replace(signature, batch=signature.looped).feeds(pixel_values, inputs)
        results = []
        for row in range(len(feeds[INPUT_NAME])):
            own = {name: x[row : row + 1] if signature.port(name).batched else x for name, x in feeds.items()}
            results.append(self._run(**own))
        return self._joined(results)

    def run_graph(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        """As `run`, for a batch that the graph itself takes. Every output is an array."""
        return self._run(**self.manifest.signature.feeds(pixel_values, inputs))

    def run_some(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        """As `run`, for a batch that may be smaller than the bundle's smallest.

        Inputs default to the examples, which suits only checks and benchmarks.
        """
        return self._on_filled(self.run_graph, pixel_values, inputs)

    def run_for_task(self, pixel_values: Array, inputs: Arrays, names: Sequence[str]) -> dict[str, Any]:
        """As `run_some`, where only these outputs are needed. A segmenter's scores may come as `Enlarged`.

        With no names there is no task, and every output comes as it is.
        """
        signature = self.manifest.signature
        enlargement = self.enlargement
        if not names or (not enlargement and signature.outputs.keys() <= set(names)):
            return self.run_some(pixel_values, **inputs)

        def run(pixel_values: Array, /, **inputs: Array) -> dict[str, Any]:
            feeds = signature.feeds(pixel_values, inputs)
            if not enlargement:
                return self._fetch(names, feeds)
            assert self.manifest.decoding
            full = self.manifest.decoding.outputs["map"]
            outputs = self._fetch([enlargement.scores if name == full else name for name in names], feeds)
            small = outputs.pop(enlargement.scores).astype(np.float32, copy=False)
            size = pixel_values.shape[1:3] if signature.input_type == "uint8" else pixel_values.shape[2:]
            return {full: Enlarged(small, size, enlargement.sampling), **outputs}

        return self._on_filled(run, pixel_values, inputs)

    def _on_filled(self, run: Callable[..., Arrays], pixel_values: Array, inputs: Arrays) -> Arrays:
        signature = self.manifest.signature
        filled = signature.filled(pixel_values)
        outputs = run(filled, **signature.repeated(self.examples | inputs, len(filled)))
        unbatched = {name for name, port in signature.ports.items() if not port.batched}
        return {name: array if name in unbatched else array[: len(pixel_values)] for name, array in outputs.items()}

    @property
    def default_inputs(self) -> Arrays:
        """The inputs that were fixed at export, with one row if they have a row for each image."""
        fixed = {name: self.examples[name] for name in self.manifest.fixed_inputs}
        return {name: array[:1] if self._is_batched_input(name) else array for name, array in fixed.items()}

    def _joined(self, batches: list[Arrays]) -> dict[str, Any]:
        return {name: self._join_output(name, [batch[name] for batch in batches]) for name in batches[0]}

    def _join_output(self, name: str, batches: list[Array]) -> Array | list[Array]:
        signature = self.manifest.signature
        batched = signature.port(name).batched
        stacks = len({batch.shape[1:] for batch in batches}) == 1
        if signature.is_ragged(name) and (signature.looped or not (stacks if batched else len(batches) == 1)):
            return [row for batch in batches for row in batch] if batched else batches
        if batched:
            return joined(batches, name)
        if signature.looped:
            return batches
        if all(np.array_equal(batches[0], other) for other in batches[1:]):
            return batches[0]
        raise InputError(f"The output {name} has no row for each image, so batches cannot be joined. Use run.")

    def _is_batched_input(self, name: str) -> bool:
        port = self.manifest.signature.inputs.get(name)
        return port is not None and port.batched

    def timed(self, pixel_values: Array) -> dict[str, float]:
        """Time one run, in milliseconds: `wall` always, and on a GPU also `with_copies` and `compute`."""
        start = time.perf_counter()
        self.run_graph(pixel_values, **self.manifest.signature.repeated(self.examples, len(pixel_values)))
        return {"wall": 1e3 * (time.perf_counter() - start)}

    @abstractmethod
    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays: ...

    def _fetch(self, names: Sequence[str], feeds: Arrays) -> Arrays:
        """At least these outputs. A runner with an `enlargement` must take the name of its scores too."""
        return self._run(**feeds)

    @abstractmethod
    def close(self) -> None:
        """Release threads and device memory now."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<swin-deploy runner: {self.manifest.precision} on {self.path}>"
