"""The speed-against-accuracy plot."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from swin_deploy.support.hardware import describe_cpu

# A contender's name starts with its tool and ends with its precision.
_COLOURS = {"swin-deploy": "#2563c9", "OpenVINO": "#d97706", "Stock": "#6b7280"}
_MARKERS = {"FP32": "s", "FP16": "D", "BF16": "D", "INT8": "o"}


def plot_tradeoff(points: dict[str, tuple[float, float]], eager_ms: float, path: Path) -> None:
    """Each point is (milliseconds, SQNR in dB)."""
    figure = Figure(figsize=(8.5, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, (ms, db) in points.items():
        colour = _COLOURS[name.split()[0]]
        axes.scatter(eager_ms / ms, db, 70, colour, marker=_MARKERS[name[-4:]], label=name)
    axes.set(xlabel="Times as fast as eager PyTorch", ylabel="SQNR against eager FP32, dB", xlim=0, ylim=0)
    axes.set_title(describe_cpu()["model"], fontsize=10)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize=9, frameon=False)
    figure.savefig(path)
