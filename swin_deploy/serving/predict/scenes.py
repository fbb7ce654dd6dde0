"""`predict --tile` on a scene, which is read and written by windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from swin_deploy.errors import InputError
from swin_deploy.images.limits import fits_in_memory
from swin_deploy.images.opening import header_of
from swin_deploy.images.scenes import open_scene
from swin_deploy.images.windows import has_rasterio
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.predict.rows import Row, row_of_image
from swin_deploy.serving.runners.scenes import SceneFinisher
from swin_deploy.tasks.results import MapResult, write_strips
from swin_deploy.tasks.setting_up import runs_in_tiles


def goes_by_windows(job: Job, item: Item) -> bool:
    """A drawing, or a file that is no TIFF, needs the whole image. A scene that cannot be held asks for rasterio."""
    manifest = job.bundle.manifest
    if not runs_in_tiles(manifest, job.options) or manifest.signature.takes_volumes or job.overlay or job.format:
        return False
    if manifest.preprocessing.trimap:  # That is read whole.
        return False
    channels = manifest.signature.channels
    header = header_of(Path(item.path), channels)
    return bool(
        header and header.is_scene and header.pages and (has_rasterio() or not fits_in_memory(header, channels))
    )


def scene_row(job: Job, finisher: SceneFinisher, item: Item) -> Row:
    """Run the scene, and save its result if that was asked for."""
    manifest = job.bundle.manifest
    signature = manifest.signature
    with open_scene(Path(item.path), signature.channels, signature.size[0], item.name) as scene:
        strips = finisher.strips(scene)
        first = next(strips)
        of_outputs = row_of_image(manifest, first.outputs, job.top)
        if "error" in of_outputs:
            raise InputError(of_outputs["error"])
        if not finisher.task.is_dense:
            return first.result.to_dict() | of_outputs
        parts: list[tuple[Row, int]] = []

        def results() -> Iterator[MapResult]:
            for strip in itertools.chain([first], strips):
                parts.append((strip.result.to_dict(), math.prod(strip.result.size)))
                yield strip.result
                strip.release()

        saved: Row = {}
        if job.saving and item.target:
            saved = job.saving.write_files({".tif": partial(write_strips, results(), scene.header)}, item.target)
        else:
            for _ in results():
                pass
    return finisher.task.joined(parts) | saved | of_outputs
