"""The reference's result beside the bundle's, with their difference, for the worst images."""

from __future__ import annotations

import base64
from dataclasses import dataclass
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
from swin_deploy.serving.runners import open_runner
from swin_deploy.serving.runners.checks.candidates import run_batch
from swin_deploy.serving.runners.routes import route_of
from swin_deploy.tasks.drawing import in_false_colour, photograph_of
from swin_deploy.tasks.figures import figures_text

if TYPE_CHECKING:
    from swin_deploy.making.model.model import Reference

_SIDE = 320


@dataclass(frozen=True)
class Comparison:
    """One image's row of the page. `pictures` maps each caption to a data URL."""

    name: str
    figures: str
    pictures: dict[str, str]


def comparisons(bundle: Bundle, reference: Reference, feed: Feed, stage: StageResult) -> list[Comparison]:
    """The worst images of a check of the task, on the route that it checked."""
    signature = bundle.manifest.signature
    task = task_of(bundle, read_tokenizer(bundle))
    places = {feed.name(index): index for index in range(len(feed.items))}
    worst = feed.subset([feed.items[places[image.name]] for image in stage.worst_images])
    rows = []
    route = route_of(stage)
    with open_runner(bundle, provider=route.provider) if route.on_gpu else cpu_runner(bundle, route.fused) as runner:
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
            rows.append(Comparison(image.name, figures_text(image.measures), urls))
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
