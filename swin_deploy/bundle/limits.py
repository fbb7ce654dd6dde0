"""The least parity that the user asks of a bundle. The manifest keeps the limits on its task."""

from __future__ import annotations

from swin_deploy.errors import InputError
from swin_deploy.support.options import Options, Percent, flag, option


class Limits(Options):
    """The least parity that a bundle must reach."""

    min_sqnr: float | None = option(
        "DB",
        "Fail if the outputs' signal-to-noise ratio (SQNR) against PyTorch is below this. "
        "Default: the precision's own limit.",
    )
    min_agreement: Percent | None = option(
        "PERCENT", "Fail if fewer of the top-1 classes, pixels or boxes are the same as in PyTorch."
    )
    min_accuracy: Percent | None = option(
        "PERCENT",
        "Fail if the accuracy is below this, on images in one folder for each class. With --truth, it is the "
        "mIoU, the AP or the panoptic quality. Without it, export and --truth ask for more than chance.",
    )
    min_psnr: float | None = option("DB", "Fail if pictures have a lower PSNR against PyTorch's. Default: 40.")
    max_error: Percent | None = option(
        "PERCENT", "Fail if depth or alpha differs more from PyTorch's. Default: 3 for depth and 1 for a matte."
    )

    @property
    def of_task(self) -> dict[str, float]:
        """The limits in a task's own units that were given, by their keywords."""
        return self.model_dump(include={"min_agreement", "min_psnr", "max_error"}, exclude_none=True)

    def check_images(self, given: bool, images_flag: str) -> None:
        """Refuse a limit that needs the user's images, if none were `given` with `images_flag`."""
        for keyword, measure in (("min_agreement", "Agreement"), ("min_accuracy", "Accuracy")):
            if getattr(self, keyword) is not None and not given:
                raise InputError(
                    f"{measure} means something only on real images. Add {images_flag}, or drop {flag(keyword)}."
                )
