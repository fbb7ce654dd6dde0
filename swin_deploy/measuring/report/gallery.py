"""Two results side by side, with their difference, for the images on which they differ most."""

from __future__ import annotations

import base64
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.store import Bundle, read_tokenizer
from swin_deploy.images.encode import jpeg_bytes
from swin_deploy.images.feed import Feed
from swin_deploy.images.placement import Placement
from swin_deploy.making.parity.compare import expected_outputs
from swin_deploy.making.parity.routes import cpu_runner
from swin_deploy.making.parity.task_check import task_of
from swin_deploy.measuring.comparing.comparison import Comparison
from swin_deploy.measuring.comparing.pair import Pair
from swin_deploy.serving.runners import open_runner
from swin_deploy.serving.runners.batching import Batcher
from swin_deploy.serving.runners.checks.candidates import run_batch
from swin_deploy.serving.runners.routes import route_of
from swin_deploy.tasks import Detections
from swin_deploy.tasks.drawing import in_false_colour, photograph_of
from swin_deploy.tasks.figures import figures_text, overall

if TYPE_CHECKING:
    from swin_deploy.making.model.model import Reference

_SIDE = 320


@dataclass(frozen=True)
class Row:
    """One image's row of the page. `pictures` maps each caption to a data URL."""

    name: str
    figures: str
    pictures: dict[str, str]


def against_reference(bundle: Bundle, reference: Reference, feed: Feed, stage: StageResult) -> list[Row]:
    """The worst images of a check of the task, on the route that it checked."""
    signature = bundle.manifest.signature
    task = task_of(bundle, read_tokenizer(bundle))
    places = {feed.name(index): index for index in range(len(feed.items))}
    worst = feed.subset([feed.items[places[image.name]] for image in stage.worst_images])
    rows = []
    route = route_of(stage)
    with open_runner(bundle, provider=route.provider) if route.on_gpu else cpu_runner(bundle, route) as runner:
        for index, (image, batch) in enumerate(zip(stage.worst_images, worst.singles("Drawing"), strict=True)):
            seen = batch.placements[0].within_canvas
            top, left = seen.offset
            pixels = worst.pixels(index)[top : top + seen.image[0], left : left + seen.image[1]]
            photograph = photograph_of(np.rint(pixels).clip(0, 255).astype(np.uint8), feed.preprocessing)
            if task.name != "image":  # Results are drawn at the size at which they are shown, so that text is sharp.
                photograph = _shown(photograph, batch.placements[0])
                seen = Placement((photograph.height, photograph.width), seen.scaled, seen.canvas, seen.offset)
            sides = (expected_outputs(reference, batch, signature), signature.by_image(run_batch(runner, batch), 1))
            wanted, found = (task.decode({name: output[0] for name, output in side.items()}, seen) for side in sides)
            pictures = {
                "Image": photograph,
                "Eager PyTorch": task.draw(wanted, photograph.copy()),
                "Bundle": task.draw(found, photograph.copy()),
                "Difference": in_false_colour(task.difference(wanted, found).astype(np.float32)),
            }
            urls = {caption: data_url(picture, _SIDE) for caption, picture in pictures.items()}
            rows.append(Row(image.name, figures_text(image.measures), urls))
    return rows


def changed_answers(pair: Pair, comparison: Comparison) -> list[Row]:
    """Each image that changed most. A task's two results are drawn, and classes are named in the figures."""
    changed = comparison.answers.most_changed if comparison.answers else []
    manifest = pair.old.manifest
    if not changed or manifest.signature.takes_volumes:
        return [Row(image.name, image.answers or figures_text(image.measures), {}) for image in changed]
    images = replace(pair.images, paths=[pair.images.paths[image.position] for image in changed])
    rows = []
    for image, path, (new, old) in zip(changed, images.paths, pair.results(images), strict=True):
        decoded = Batcher(pair.old, manifest.preprocessing).read(path, path)
        photograph = photograph_of(decoded.image, manifest.preprocessing)
        pictures = {"Image": photograph}
        if task := pair.task:
            if isinstance(new, Detections):
                new, old = new.above(task.threshold), old.above(task.threshold)
            pictures[f"Old: {comparison.old}"] = task.draw(old, photograph.copy())
            pictures[f"New: {comparison.new}"] = task.draw(new, photograph.copy())
            pictures["Difference"] = in_false_colour(task.difference(old, new).astype(np.float32))
        urls = {caption: data_url(picture, _SIDE) for caption, picture in pictures.items()}
        rows.append(Row(image.name, image.answers or figures_text(overall(image.measures)), urls))
    return rows


def data_url(image: Image.Image, side: int) -> str:
    image = image.copy()
    image.thumbnail((side, side))
    return "data:image/jpeg;base64," + base64.b64encode(jpeg_bytes(image, quality=85)).decode()


def _shown(photograph: Image.Image, placement: Placement) -> Image.Image:
    """The seen part of an image in its own proportions, with the longer side that the page shows."""
    height, width = (len(placement.seen(axis)) for axis in (0, 1))
    factor = _SIDE / max(height, width)
    return photograph.resize((max(round(width * factor), 1), max(round(height * factor), 1)))
