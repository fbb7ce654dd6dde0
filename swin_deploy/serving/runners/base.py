"""The base class of every backend's runner."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.errors import InputError
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.progress import log
from swin_deploy.tasks.options import ResultOptions

if TYPE_CHECKING:
    from swin_deploy.images.decode import Source
    from swin_deploy.images.inputs import Images
    from swin_deploy.serving.runners.batching import Batcher
    from swin_deploy.tasks import Result


class GraphFailure(InputError):
    """The graph failed while running an input that its signature allows."""


class Runner(ABC):
    """Runs a bundle: it validates the input, then calls a backend. `run` may be called from several threads.

    `path` describes the provider and kernels in use. `examples` are the stored values of a whole model's extra inputs,
    which serve checks and benchmarks.
    `tokenizer` is the JSON of the one that reads prompts, if the bundle has it.
    """

    def __init__(self, manifest: Manifest, path: str, examples: Arrays | None = None) -> None:
        self.manifest = manifest
        self.path = path
        self.examples = examples or {}
        self.tokenizer: str | None = None
        self._warned = False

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
        signature = self.manifest.signature
        filled = signature.filled(pixel_values)
        outputs = self.run_graph(filled, **signature.repeated(self.examples | inputs, len(filled)))
        unbatched = {name for name, port in signature.ports.items() if not port.batched}
        return {name: array if name in unbatched else array[: len(pixel_values)] for name, array in outputs.items()}

    @property
    def default_inputs(self) -> Arrays:
        """The inputs that were fixed at export, with one row if they have a row for each image."""
        fixed = {name: self.examples[name] for name in self.manifest.fixed_inputs}
        return {name: array[:1] if self._is_batched_input(name) else array for name, array in fixed.items()}

    def preprocess(self, images: Images) -> Array:
        """The input that `run` takes for one image or several: paths, encoded bytes, PIL images or arrays of pixels."""
        from swin_deploy.images.inputs import joined

        batcher = self._batcher()
        rows = [batcher.prepare(source, name)[None] for source, name in self._named(images)]
        self._warn_once(batcher.warnings)
        return joined(rows, "inputs")

    def predict(self, /, images: Images, **inputs: Array) -> Arrays:
        """As `run` on `preprocess(images)`, for any number of images.

        A whole model's extra inputs have one row for all the images or one for each. Only those that were fixed
        at export may be left out.
        Where each of several images has its own number of results, the output is a list with an array for each.
        """
        named = self._named(images)
        self.manifest.check_inputs(inputs)
        self._check_rows(inputs, len(named))
        inputs = self.default_inputs | inputs
        batcher = self._batcher()
        batches = []
        for result in batcher.run(named, inputs):
            if result.error:
                raise result.error
            batches.append(result.outputs)
        self._warn_once(batcher.warnings)
        return self._joined(batches)

    def results(
        self,
        /,
        images: Images,
        *,
        tile: bool = False,
        overlap: int | None = None,
        threshold: float | None = None,
        prompt: str | None = None,
        **inputs: Array,
    ) -> list[Result]:
        """One result of the bundle's task for each image, in that image's own pixels.

        The keywords are the flags of `swin-deploy predict`. Extra inputs are given as for `predict`.
        """
        from swin_deploy.serving.runners.finishing import Finisher
        from swin_deploy.tasks.classes import Classes
        from swin_deploy.tasks.setting_up import check_options, no_task

        manifest = self.manifest
        options = ResultOptions.take({"tile": tile, "overlap": overlap, "threshold": threshold, "prompt": prompt})
        check_options(manifest, options)
        if manifest.scores:
            scores = self.predict(images, **inputs)[manifest.scores]
            return [Classes.of(logits, manifest.labels, manifest.task) for logits in scores]
        if not manifest.decoding:
            raise no_task("`results`")
        named = self._named(images)
        self._check_rows(inputs, len(named))
        finisher = Finisher(self, manifest.preprocessing, options, {k: np.asarray(v) for k, v in inputs.items()})
        results = []
        for finished in finisher.run(named):
            if finished.error:
                raise finished.error
            results.append(finished.result)
        self._warn_once(finisher.batcher.warnings)
        return results

    def _check_rows(self, inputs: Arrays, count: int) -> None:
        for name, array in inputs.items():
            rows = len(np.atleast_1d(array))
            if self._is_batched_input(name) and rows not in (1, count):
                raise InputError(f"{name} has {rows} rows for {count} images. Give one, or one for each.")

    def _named(self, images: Images) -> list[tuple[Source, object]]:
        """Pair each image with what messages call it."""
        from swin_deploy.images.inputs import listed

        sources = listed(images, batch_rank=len(self.manifest.signature.input_shape) + 1)
        return [
            (source, source if isinstance(source, Path) else f"at index {index}")
            for index, source in enumerate(sources)
        ]

    def _joined(self, batches: list[Arrays]) -> dict[str, Any]:
        return {name: self._join_output(name, [batch[name] for batch in batches]) for name in batches[0]}

    def _join_output(self, name: str, batches: list[Array]) -> Array | list[Array]:
        signature = self.manifest.signature
        batched = signature.port(name).batched
        stacks = len({batch.shape[1:] for batch in batches}) == 1
        if signature.is_ragged(name) and (signature.looped or not (stacks if batched else len(batches) == 1)):
            return [row for batch in batches for row in batch] if batched else batches
        if batched:
            from swin_deploy.images.inputs import joined

            return joined(batches, name)
        if signature.looped:
            return batches
        if all(np.array_equal(batches[0], other) for other in batches[1:]):
            return batches[0]
        raise InputError(f"The output {name} has no row for each image, so batches cannot be joined. Use run.")

    def _is_batched_input(self, name: str) -> bool:
        port = self.manifest.signature.inputs.get(name)
        return port is not None and port.batched

    def _batcher(self) -> Batcher:
        from swin_deploy.serving.runners.batching import Batcher  # It imports Pillow, which `run` does not need.

        return Batcher(self, self.manifest.preprocessing)

    def _warn_once(self, warnings: list[str]) -> None:
        if warnings and not self._warned:
            self._warned = True
            log.warning("%s", " ".join(warnings))

    def timed(self, pixel_values: Array) -> dict[str, float]:
        """Time one run, in milliseconds: `wall` always, and on a GPU also `with_copies` and `compute`."""
        start = time.perf_counter()
        self.run_graph(pixel_values, **self.manifest.signature.repeated(self.examples, len(pixel_values)))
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
