"""How the figures in a task's own units are shown."""

from __future__ import annotations

from collections.abc import Mapping

from swin_deploy.tasks.base import WITHOUT_TIES

_TITLES = {"miou": "mIoU", "alpha_error": "mean error of alpha", "top_1": "top-1 accuracy", "top_5": "top-5 accuracy"}
_ABBREVIATIONS = {"iou": "IoU"} | {word: word.upper() for word in ("psnr", "sqnr", "ap", "ap50", "ap75", "pq")}
# What joins a measure to the name of one class, as in iou_of_road.
_OF = "_of_"


def is_of_one_class(measure: str) -> bool:
    return _OF in measure


def title_of(measure: str) -> str:
    name, _, label = measure.partition(_OF)
    title = _TITLES.get(name) or " ".join(_ABBREVIATIONS.get(word, word) for word in name.split("_"))
    return f"{title} of {label}" if label else title


def figure_text(measure: str, value: float) -> str:
    """Such as "mIoU 97.3%"."""
    name = measure.removesuffix(WITHOUT_TIES)
    text = f"{title_of(name)} {amount(measure, value)}"
    return text if name == measure else f"{text} without near ties"


def amount(measure: str, value: float) -> str:
    if measure == "mean_difference":  # A regression has units of its own.
        return f"{value:.4g}"
    return f"{value:.1f} dB" if measure in ("psnr", "sqnr") else f"{round(value, 2):g}%"


def figures_text(measures: Mapping[str, float]) -> str:
    """The figures that count every difference."""
    return ", ".join(figure_text(name, value) for name, value in measures.items() if not name.endswith(WITHOUT_TIES))


def overall(measures: Mapping[str, float]) -> dict[str, float]:
    """Without the figures of single classes."""
    return {name: figure for name, figure in measures.items() if not is_of_one_class(name)}
