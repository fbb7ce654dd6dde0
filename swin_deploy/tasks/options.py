"""What a user can ask for when a bundle runs on images."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.support.options import Options, Positive, option

FULL_SCALE_HELP = "The pixel value that means white in images with more than 8 bits, such as 4095 for 12 bits."


class Depth(Options):
    """The white level of images whose bit depth differs from the one that a bundle was exported for."""

    full_scale: Positive | None = option("VALUE", f"{FULL_SCALE_HELP} Default: the bundle's.")

    def applied(self, settings: Preprocessing) -> Preprocessing:
        return replace(settings, full_scale=self.full_scale or settings.full_scale)


def _numbers(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


Bands = Annotated[tuple[Annotated[int, Field(ge=1)], ...], BeforeValidator(_numbers), Field(min_length=1)]


class ResultOptions(Options):
    """How images become masks, boxes and pictures."""

    tile: bool = option(
        None, "Run a large image in overlapping tiles at its own resolution. An upscaler always does.", default=False
    )
    overlap: Annotated[int, Field(ge=0)] | None = option(
        "PIXELS", "How far tiles overlap. Default: 32, but from an eighth to a quarter of the tile."
    )
    threshold: Annotated[float, Field(ge=0, le=1)] | None = option(
        "SCORE", "The least score of a detection or a segment that is kept. Default: 0.5, or 0.25 with a prompt."
    )
    prompt: str | None = option("TEXT", "What to find, with a full stop after each phrase, such as 'a cat. a dog.'")
    bands: Bands | None = option("1,2,3", "The image's bands to give the model, in this order. They count from 1.")
