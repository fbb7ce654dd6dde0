"""How the figures in a task's own units are shown."""

from __future__ import annotations

from collections.abc import Mapping

from swin_deploy.tasks.base import WITHOUT_TIES

_TITLES = {"miou": "mIoU", "psnr": "PSNR", "mask_iou": "mask IoU", "box_iou": "box IoU"}
_TITLES |= {"box_ap": "box AP", "mask_ap": "mask AP", "alpha_error": "mean error of alpha", "lowest_iou": "lowest IoU"}


def figure_text(measure: str, value: float) -> str:
    """Such as "mIoU 97.3%"."""
    name = measure.removesuffix(WITHOUT_TIES)
    title = "IoU of " + name.removeprefix("iou_of_") if name.startswith("iou_of_") else name.replace("_", " ")
    text = f"{_TITLES.get(name, title)} {amount(measure, value)}"
    return text if name == measure else f"{text} without near ties"


def amount(measure: str, value: float) -> str:
    return f"{value:.1f} dB" if measure == "psnr" else f"{round(value, 2):g}%"


def figures_text(measures: Mapping[str, float]) -> str:
    """The figures that count every difference."""
    return ", ".join(figure_text(name, value) for name, value in measures.items() if not name.endswith(WITHOUT_TIES))
