"""What a user can ask for when a bundle runs on images."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.images.channels import check_bands
from swin_deploy.support.options import Options, Positive, option

FULL_SCALE_HELP = "The pixel value that means white in images with more than 8 bits, such as 4095 for 12 bits."
BANDS_HELP = "The image's bands to give the model, in this order. They count from 1."


def _numbers(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


Bands = Annotated[tuple[Annotated[int, Field(ge=1)], ...], BeforeValidator(_numbers), Field(min_length=1)]


class Reading(Options):
    """How to read images whose bit depth or bands differ from those that a bundle was exported for."""

    full_scale: Positive | None = option("VALUE", f"{FULL_SCALE_HELP} Default: the bundle's.")
    bands: Bands | None = option("1,2,3", f"{BANDS_HELP} Default: the bundle's.")

    def applied(self, manifest: Manifest) -> Preprocessing:
        if self.bands and manifest.signature.takes_volumes:
            raise InputError("--bands is for pictures, and this bundle takes volumes. Remove it.")
        settings = replace(manifest.preprocessing, **self.model_dump(exclude_none=True))
        check_bands(settings, manifest.signature.channels)
        return settings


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
