"""Running a bundle on image files, with the source's own preprocessing."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.images.feed import Feed
from swin_deploy.images.files import list_images
from swin_deploy.runners.base import Runner
from swin_deploy.support.progress import log
from swin_deploy.values.options import Depth
from swin_deploy.values.spec import Array, Task


def predict(runner: Runner, paths: Sequence[Path], top: int, depth: Depth | None = None) -> list[dict[str, Any]]:
    """For each image, the likeliest classes, or a features bundle's output statistics. Folders are searched."""
    manifest = runner.manifest
    listings = {path: list_images(path) for path in paths if path.is_dir()}
    files = [file for path in paths for file in (listings[path].images if path in listings else [path])]
    settings = depth.applied(manifest.preprocessing) if depth else manifest.preprocessing
    skipped = tuple(note for listing in listings.values() for note in listing.notes)
    feed = Feed("images", files, manifest.signature, settings, skipped=skipped)
    results: list[dict[str, Any]] = []
    for batch in feed.batches("Predicting", [8]):
        outputs = runner.run_some(batch.graph_input)
        for row, name in enumerate(batch.names):
            if manifest.scores:
                classes = _classes(outputs[manifest.scores][row], manifest.labels, manifest.task, top)
                results.append({"image": name, "classes": classes})
            else:
                own = {key: y[row] if manifest.signature.port(key).batched else y for key, y in outputs.items()}
                results.append({"image": name, "outputs": {key: _describe(y) for key, y in own.items()}})
    for note in feed.notes:
        log.warning("%s", note)
    return results


def _classes(logits: Array, labels: Sequence[str], task: Task, top: int) -> list[dict[str, Any]]:
    """The likeliest classes. A regression has all its values instead, in their order and with no probability."""
    entries: list[dict[str, Any]] = [
        {
            "index": index,
            "label": labels[index] if labels else str(index),
            "probability": None,
            "logit": float(logits[index]),
        }
        for index in (range(len(logits)) if task == "regression" else np.argsort(-logits, kind="stable")[:top].tolist())
    ]
    if task == "regression":
        return [entry | {"value": entry["logit"]} for entry in entries]
    weights = np.exp(logits - logits.max())
    shares = np.exp(-np.logaddexp(0, -logits)) if task == "multi-label" else weights / weights.sum()
    return [entry | {"probability": float(shares[entry["index"]])} for entry in entries]


def _describe(output: Array) -> dict[str, Any]:
    values = output[np.isfinite(output)] if np.isfinite(output).any() else np.zeros(1)
    return {"shape": list(output.shape), "mean": float(values.mean()), "std": float(values.std())}
