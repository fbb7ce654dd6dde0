"""Turns a model's outputs into the row that `predict` writes for one image.

A row is always strict JSON, so it holds no NaN and no infinity. Models use minus infinity to mask a class or a
position, and that is written as null. An output that has no right JSON form makes the row an error.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks import TASKS
from swin_deploy.tasks.classes import Classes, json_number
from swin_deploy.tasks.enlarged import Enlarged

Row = dict[str, Any]
# A row's own keys. A whole model's output with one of these names is summarised under "outputs".
_RESERVED = ("image", "error", "classes", "outputs")
_VALUES_AT_ONCE = 2**16
# Float32 holds the sum of many squares of smaller values.
_LARGEST_SQUARED = 1e15


class _NotFinite(ValueError):
    """An output that cannot be written. The message completes the sentence "The output ..."."""


def result_columns(manifest: Manifest) -> dict[str, Any]:
    """The keys that the bundle's task and `--save` add to a row, with their types as `Task.columns` has them."""
    return TASKS[manifest.task].columns | {"saved": [str]} if manifest.decoding else {}


def vector_names(manifest: Manifest) -> list[str]:
    """The outputs that a row holds in full: float32 vectors, such as an embedding, other than the class scores."""
    reserved = (*_RESERVED, *result_columns(manifest))
    names = []
    for name in manifest.signature.outputs:
        port = manifest.signature.port(name)
        is_vector = port.batched and len(port.shape) == 1 and port.dtype == "float32"
        if is_vector and name not in (manifest.scores, *reserved):
            names.append(name)
    return names


def summary_names(manifest: Manifest) -> list[str]:
    """The outputs for which a row holds only the shape, the mean and the standard deviation."""
    written_otherwise = (manifest.scores, *vector_names(manifest))
    return [name for name in manifest.signature.outputs if name not in written_otherwise]


def row_of(manifest: Manifest, outputs: Arrays, index: int, top: int) -> Row:
    """The results for the image at `index` in a batch, or a row with only an `error`."""
    return row_of_image(manifest, manifest.signature.of_image(outputs, index), top)


def row_of_image(manifest: Manifest, outputs: Arrays, top: int) -> Row:
    """As `row_of`, for the outputs of one image."""
    vectors = vector_names(manifest)
    results: dict[str, Any] = {}
    for name, values in outputs.items():
        if isinstance(values, Enlarged) and np.abs(values.small).max() < _LARGEST_SQUARED:
            mean, std = values.mean_and_std()
            results[name] = {"shape": list(values.shape), "mean": mean, "std": std}
            continue
        output = np.asarray(values)
        try:
            if output.size and np.isnan(output.max()):
                raise _NotFinite("contains NaN")
            if name == manifest.scores:
                results[name] = _classes(output, manifest, top)
            elif name in vectors:
                _check_only_masked(output)
                results[name] = [json_number(value) for value in output.tolist()]
            else:
                results[name] = _summary(output)
        except _NotFinite as problem:
            return {"error": f"The output {name} {problem}. Check what the original model gives for this image."}

    row: Row = {}
    if manifest.scores:
        row["classes"] = results[manifest.scores]
    if summaries := summary_names(manifest):
        row["outputs"] = {name: results[name] for name in summaries}
    return row | {name: results[name] for name in vectors}


def _classes(logits: Array, manifest: Manifest, top: int) -> list[dict[str, Any]]:
    if manifest.task != "regression":
        _check_only_masked(logits, may_mask_all=manifest.task == "multi-label")
    elif np.isinf(logits).any():
        raise _NotFinite("contains infinity")
    return Classes.of(logits, manifest.labels, manifest.task).to_dict(top)["classes"]


def _summary(output: Array) -> dict[str, Any]:
    """The shape, and statistics of the finite values. Infinite ones are taken for masked positions."""
    if not output.size:
        return {"shape": list(output.shape), "mean": 0.0, "std": 0.0}
    with np.errstate(over="ignore", invalid="ignore"):
        flat = output.ravel()
        parts = [_moments(flat[start : start + _VALUES_AT_ONCE]) for start in range(0, len(flat), _VALUES_AT_ONCE)]
        counts, means, squares = np.array(parts).T
        if not counts.sum():
            raise _NotFinite("has only infinite values")
        shares = counts / counts.sum()
        mean = float(shares @ means)
        std = math.sqrt(squares.sum() / counts.sum() + shares @ np.square(means - mean))
    if not (math.isfinite(mean) and math.isfinite(std)):
        raise _NotFinite("has values too large to average")
    return {"shape": list(output.shape), "mean": mean, "std": std}


def _moments(values: Array) -> tuple[int, float, float]:
    """The count and the mean of the finite values, and their squared distances from it. They should fit the cache."""
    values = values.astype(np.float64)
    total = values.sum()
    if not np.isfinite(total):
        values = values[np.isfinite(values)]
        total = values.sum()
    mean = total / max(len(values), 1)
    values -= mean
    return len(values), mean, np.einsum("i,i", values, values)


def _check_only_masked(output: Array, may_mask_all: bool = False) -> None:
    """Allow minus infinity beside finite values, and no other infinity."""
    if np.isposinf(output).any():
        raise _NotFinite("contains infinity")
    if output.size and not may_mask_all and not np.isfinite(output).any():
        raise _NotFinite("has only infinite values")
