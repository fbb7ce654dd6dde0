"""What `predict` says of one image, from the model's outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.values.spec import Array, Arrays, Task

Row = dict[str, Any]
# A whole model's output may be called anything.
_RESERVED = ("image", "error", "classes", "outputs")


def vector_names(manifest: Manifest) -> list[str]:
    """The outputs that a row holds in full: an embedding, or any other of one axis that is not the class scores."""
    ports = {name: manifest.signature.port(name) for name in manifest.signature.outputs}
    vectors = (
        name for name, port in ports.items() if port.batched and len(port.shape) == 1 and port.dtype == "float32"
    )
    return [name for name in vectors if name not in (manifest.scores, *_RESERVED)]


def summary_names(manifest: Manifest) -> list[str]:
    """The outputs of which a row holds only the shape, the mean and the deviation."""
    return [name for name in manifest.signature.outputs if name not in (manifest.scores, *vector_names(manifest))]


def row_of(manifest: Manifest, outputs: Arrays, index: int, top: int) -> Row:
    """The results of one image of a batch."""
    own = {name: y[index] if manifest.signature.port(name).batched else y for name, y in outputs.items()}
    row: Row = {}
    if manifest.scores:
        row["classes"] = classes_of(own[manifest.scores], manifest.labels, manifest.task, top)
    if names := summary_names(manifest):
        row["outputs"] = {name: _describe(np.asarray(own[name])) for name in names}
    return row | {name: own[name].tolist() for name in vector_names(manifest)}


def classes_of(logits: Array, labels: Sequence[str], task: Task, top: int) -> list[dict[str, Any]]:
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
