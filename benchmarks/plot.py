"""The speed-against-accuracy plot."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from swin_deploy.timing.hardware import describe_cpu

# Anything above this is exact for every practical purpose, and would squeeze the rest of the plot.
_TOP_DB = 40


def plot_tradeoff(points: dict[str, tuple[float, float]], eager_ms: float, path: Path) -> None:
    """Each point is (milliseconds, SQNR in dB)."""
    figure = Figure(figsize=(8.5, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for marker, (name, (ms, db)) in zip("sDv^<>pPXo"[-len(points) :], points.items(), strict=True):
        colour = "#2563c9" if name.startswith("swin-deploy") else "#d97706" if "VINO" in name else "#6b7280"
        axes.scatter(eager_ms / ms, min(db, _TOP_DB), 70, colour, marker=marker, label=name, clip_on=False)
    axes.set(xlabel="Times as fast as eager PyTorch", ylabel=f"SQNR against FP32, dB (capped at {_TOP_DB})", xlim=0)
    axes.set_title(describe_cpu()["model"], fontsize=10)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize=9, frameon=False)
    figure.savefig(path)
