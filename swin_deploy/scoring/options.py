"""The keywords that say what the right answers are, and those of `compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import Field

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.errors import InputError
from swin_deploy.support.options import Options, flag, option

# In points: of percent, or for PSNR of dB.
DEFAULT_MAX_DROP = 1.0
_REDUCE_LABELS = "--reduce-labels is for a segmenter's true masks. Give those with --truth, or remove it."


class TruthOptions(Options):
    """The right answers for masks, boxes and pictures. A classifier's are the names of its images' folders."""

    truth: Path | None = option(
        "PATH",
        "The right answers for the images: a folder of masks, maps or pictures named as they are, or a COCO file.",
    )
    tile: bool = option(None, "Run each image in tiles, as `predict --tile` does.", default=False)
    reduce_labels: bool = option(
        None, "In the true masks, 0 means unlabelled and classes count from 1, as in ADE20K.", default=False
    )

    def check_images(self, given: bool, images_flag: str) -> None:
        """Refuse these options if no images were `given` with `images_flag`."""
        if self.reduce_labels and not self.truth:
            raise InputError(_REDUCE_LABELS)
        if not given and (self.truth or self.tile):
            keyword = "truth" if self.truth else "tile"
            raise InputError(f"{flag(keyword)} is for your images. Give those with {images_flag}.")
        if self.truth and not self.truth.exists():
            raise InputError(f"--truth {self.truth} does not exist. Give a folder of answers, or a COCO file.")

    def check_task(self, manifest: Manifest) -> None:
        if self.reduce_labels and manifest.task != "segmentation":
            raise InputError(_REDUCE_LABELS)
        if self.truth and not manifest.decoding:
            raise InputError(
                "--truth is for a bundle that gives masks, boxes or pictures. Export the model with --task or, for a "
                "classifier, put the images in one folder for each class."
            )


class CompareOptions(Options):
    """The images on which two bundles are compared, and the limit."""

    data: Path | None = option("FOLDER", "Images on which to compare the answers. Class folders give the accuracy too.")
    max_drop: Annotated[float, Field(ge=0)] = option(
        "POINTS", "Fail if accuracy falls by more than this many points, or PSNR by this many dB.", DEFAULT_MAX_DROP
    )
    prompt: str | None = option("TEXT", "What both bundles are to find, in place of their own prompts.")
    inputs: Path | None = option("FILE", "The model's other inputs, as for `predict`.")
