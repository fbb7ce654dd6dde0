"""The base class of every route's runner."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.images.decode import Source
from swin_deploy.images.inputs import Images, joined, listed
from swin_deploy.images.trimaps import no_trimap, paired
from swin_deploy.serving.runners.batching import Batcher
from swin_deploy.serving.runners.finishing import Finisher
from swin_deploy.serving.runners.tensors import TensorRunner
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.progress import log
from swin_deploy.tasks import Classes, Result
from swin_deploy.tasks.options import Reading, ResultOptions
from swin_deploy.tasks.setting_up import check_options, no_task


class Runner(TensorRunner):
    """What `load` returns. Besides tensors it takes images, which it prepares as the bundle says."""

    _warned = False

    def preprocess(self, images: Images, trimap: Images | None = None) -> Array:
        """The input that `run` takes for one image or several: paths, encoded bytes, PIL images or arrays of pixels."""
        batcher = Batcher(self, self.manifest.preprocessing)
        rows = [batcher.prepare(source, name)[None] for source, name in self._named(images, trimap)]
        self._warn_once(batcher.warnings)
        return joined(rows, "inputs")

    def predict(self, /, images: Images, **inputs: Array) -> Arrays:
        """As `run` on `preprocess(images)`, for any number of images.

        A whole model's extra inputs have one row for all the images or one for each. Only those that were fixed
        at export may be left out.
        A model that needs a trimap takes one for each image as `trimap`, in any form that an image may have.
        Where each of several images has its own number of results, the output is a list with an array for each.
        """
        return self._predict(self._named(images, self._trimap_among(inputs)), inputs, self.manifest.preprocessing)

    def _predict(self, named: list[tuple[Source, object]], inputs: Arrays, preprocessing: Preprocessing) -> Arrays:
        self.manifest.check_inputs(inputs)
        self._check_rows(inputs, len(named))
        inputs = self.default_inputs | inputs
        batcher = Batcher(self, preprocessing)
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
        bands: Sequence[int] | None = None,
        **inputs: Array,
    ) -> list[Result]:
        """One result of the bundle's task for each image, in that image's own pixels.

        The keywords are the flags of `swin-deploy predict`. Extra inputs are given as for `predict`.
        """
        manifest = self.manifest
        options = ResultOptions.take({"tile": tile, "overlap": overlap, "threshold": threshold, "prompt": prompt})
        preprocessing = Reading.take({"bands": bands}).applied(manifest)
        check_options(manifest, options)
        named = self._named(images, self._trimap_among(inputs))
        if manifest.scores:
            scores = self._predict(named, inputs, preprocessing)[manifest.scores]
            return [Classes.of(logits, manifest.labels, manifest.task) for logits in scores]
        if not manifest.decoding:
            raise no_task("`results`")
        finisher = self.finisher(len(named), options, inputs, preprocessing)
        results = []
        for finished in finisher.run(named):
            if finished.error:
                raise finished.error
            results.append(finished.result)
        self._warn_once(finisher.batcher.warnings)
        return results

    def finisher(
        self, count: int, options: ResultOptions, inputs: Arrays, preprocessing: Preprocessing | None = None
    ) -> Finisher:
        """The loop of `results`, for `count` images."""
        self._check_rows(inputs, count)
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        return Finisher(self, preprocessing or self.manifest.preprocessing, options, arrays, every_output=False)

    def _check_rows(self, inputs: Arrays, count: int) -> None:
        for name, array in inputs.items():
            rows = len(np.atleast_1d(array))
            if self._is_batched_input(name) and rows not in (1, count):
                raise InputError(f"{name} has {rows} rows for {count} images. Give one, or one for each.")

    def _trimap_among(self, inputs: Arrays) -> Images | None:
        """Take it out of the keywords, unless the graph has an input of that name."""
        return None if "trimap" in self.manifest.signature.inputs else inputs.pop("trimap", None)

    def _named(self, images: Images, trimap: Images | None = None) -> list[tuple[Source, object]]:
        """Pair each image with what messages call it."""
        sources = listed(images, batch_rank=len(self.manifest.signature.input_shape) + 1)
        names = [source if isinstance(source, Path) else f"at index {index}" for index, source in enumerate(sources)]
        if trimap is not None:
            if not self.manifest.preprocessing.trimap:
                raise no_trimap()
            sources = paired(sources, listed(trimap))
        return list(zip(sources, names, strict=True))

    def _warn_once(self, warnings: list[str]) -> None:
        if warnings and not self._warned:
            self._warned = True
            log.warning("%s", " ".join(warnings))
