"""Running a bundle on image files, with the source's own preprocessing."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.images.feed import Feed
from swin_deploy.images.files import find_images
from swin_deploy.runners.base import Runner
from swin_deploy.values.spec import Array


def predict(runner: Runner, paths: Sequence[Path], top: int) -> list[dict[str, Any]]:
    """For each image, the likeliest classes, or a features bundle's output statistics. Folders are searched."""
    manifest = runner.manifest
    files = [file for path in paths for file in (find_images(path) if path.is_dir() else [path])]
    results: list[dict[str, Any]] = []
    for batch in Feed("images", files, manifest.signature, manifest.preprocessing).batches("Predicting", [8]):
        outputs = runner.run_some(batch.graph_input)
        for row, name in enumerate(batch.names):
            if "logits" in outputs:
                results.append({"image": name, "classes": _likeliest(outputs["logits"][row], manifest.labels, top)})
            else:
                results.append({"image": name, "outputs": {key: _describe(y[row]) for key, y in outputs.items()}})
    return results


def _likeliest(logits: Array, labels: Sequence[str], top: int) -> list[dict[str, Any]]:
    weights = np.exp(logits - logits.max())
    return [
        {
            "index": index,
            "label": labels[index] if labels else str(index),
            "probability": float(weights[index] / weights.sum()),
            "logit": float(logits[index]),
        }
        for index in np.argsort(-logits, kind="stable")[:top].tolist()
    ]


def _describe(output: Array) -> dict[str, Any]:
    return {"shape": list(output.shape), "mean": float(output.mean()), "std": float(output.std())}
