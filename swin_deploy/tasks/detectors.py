"""Reading each form of a detector's outputs, as its library's post-processing does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from swin_deploy.bundle.decoding import Form
from swin_deploy.images.placement import Placement
from swin_deploy.images.resample import Resampler, nearest_indices, resized
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.tasks.base import Task, as_planes, sigmoid, softmax
from swin_deploy.tasks.contest import LEAST_HOLD, contest_of
from swin_deploy.tasks.drawing import Box
from swin_deploy.tasks.run_lengths import RunLengths, decode_mask, encode_mask
from swin_deploy.tasks.winners import LOWEST_SCORE

MOST_SIGMOID_DETECTIONS = 100


@dataclass(frozen=True)
class Detection:
    """One object. `box` is (x0, y0, x1, y1) in the image's pixels, and `mask` is in COCO's run-length form."""

    index: int
    label: str
    score: float
    box: Box
    mask: RunLengths | None = None

    def mask_pixels(self) -> Array | None:
        """The mask as [rows, columns] of bool."""
        return decode_mask(self.mask) if self.mask else None


def read_detections(task: Task[Any], outputs: Arrays, placement: Placement, threshold: float) -> list[Detection]:
    """Those with at least this score, best first."""
    found = _READERS[task.decoding.form](task, outputs, placement, threshold)
    return sorted(found, key=lambda detection: -detection.score)


def _softmax_queries(task: Task[Any], outputs: Arrays, placement: Placement, threshold: float) -> Iterator[Detection]:
    """DETR's form. Each query has one class, and the last class is "no object"."""
    shares = softmax(task.output(outputs, "logits"))[:, :-1]
    for query in np.flatnonzero(shares.max(axis=1) >= threshold):
        index = int(shares[query].argmax())
        yield _of_query(task, outputs, placement, query, index, shares[query, index])


def _sigmoid_queries(task: Task[Any], outputs: Arrays, placement: Placement, threshold: float) -> Iterator[Detection]:
    """Deformable DETR's form. The best pairs of a query and a class are kept."""
    scores = sigmoid(task.output(outputs, "logits"))
    for query, index in _best_pairs(scores, MOST_SIGMOID_DETECTIONS, threshold):
        yield _of_query(task, outputs, placement, query, index, scores[query, index])


def _phrase_queries(task: Task[Any], outputs: Arrays, placement: Placement, threshold: float) -> Iterator[Detection]:
    """Grounding DINO's form. Each query scores each token, and belongs to the phrase with its best one."""
    logits = task.output(outputs, "logits")
    scores = sigmoid(logits.max(axis=1))
    for query in np.flatnonzero(scores >= threshold):
        index = int(np.argmax([logits[query, phrase.tokens].max() for phrase in task.phrases]))
        yield _of_query(task, outputs, placement, query, index, scores[query])


def _mask_queries(task: Task[Any], outputs: Arrays, placement: Placement, threshold: float) -> Iterator[Detection]:
    """MaskFormer's form. A pair's score is lowered by how unsure its mask is, and its box is that of the mask."""
    shares = softmax(task.output(outputs, "logits"))[:, :-1]
    for query, index in _best_pairs(shares, len(shares), threshold):
        logits = task.output(outputs, "masks")[query]
        if side := task.decoding.mask_side:
            logits = resized(logits, (side, side))
        inside = logits > 0
        score = float(shares[query, index] * sigmoid(logits[inside]).sum() / (inside.sum() + 1e-6))
        if score < threshold:
            continue
        mask = _enlarged(inside, placement)
        if box := _box_around(mask):
            encoded = encode_mask(mask) if task.name == "instances" else None
            yield Detection(index, task.label(index), score, box, encoded)


def _oneformer_queries(task: Task[Any], outputs: Arrays, placement: Placement, threshold: float) -> Iterator[Detection]:
    """OneFormer's form. A pair keeps its class's score, and the pairs share all the pixels out by their logits."""
    shares = softmax(task.output(outputs, "logits"))[:, :-1]
    queries, indices = np.array(_best_pairs(shares, len(shares), threshold), np.intp).reshape(-1, 2).T
    scores = shares[queries, indices]
    logits = np.maximum(task.output(outputs, "masks")[queries], LOWEST_SCORE, dtype=np.float32)
    contest = contest_of(logits * scores[:, None, None], placement, task.decoding.form)
    for pair in np.flatnonzero(contest.holds > LEAST_HOLD):
        mask = contest.winners == pair + 1
        if box := _box_around(mask):
            index = int(indices[pair])
            encoded = encode_mask(mask) if task.name == "instances" else None
            yield Detection(index, task.label(index), float(scores[pair]), box, encoded)


def _boxes(task: Task[Any], outputs: Arrays, placement: Placement, threshold: float) -> Iterator[Detection]:
    """torchvision's form: finished boxes in the input's pixels, and each mask's probabilities over the whole input."""
    scores = task.output(outputs, "scores")
    for row in np.flatnonzero(scores >= threshold):
        index = int(task.output(outputs, "labels")[row])
        box = _in_image(task.output(outputs, "boxes")[row], placement)
        mask = None
        if "masks" in task.decoding.outputs:
            (probabilities,) = as_planes(task.output(outputs, "masks")[row])
            mask = encode_mask(Resampler(probabilities.shape, placement).above(probabilities, 0.5, order="F"))
        yield Detection(index, task.label(index), float(scores[row]), box, mask)


_READERS: dict[Form, Callable[[Task[Any], Arrays, Placement, float], Iterator[Detection]]] = {
    "softmax-queries": _softmax_queries,
    "sigmoid-queries": _sigmoid_queries,
    "phrase-queries": _phrase_queries,
    "mask-queries": _mask_queries,
    "oneformer-queries": _oneformer_queries,
    "boxes": _boxes,
}


def _best_pairs(scores: Array, most: int, threshold: float) -> list[tuple[int, int]]:
    """The rows and columns of the highest scores."""
    flat = scores.ravel()
    passing = np.flatnonzero(flat >= threshold)
    best = passing[np.argsort(-flat[passing], kind="stable")[:most]]
    return [divmod(place, scores.shape[1]) for place in best.tolist()]


def _of_query(task: Task[Any], outputs: Arrays, placement: Placement, query: Any, index: int, score: Any) -> Detection:
    """A query's box is its centre and its size as shares of the input."""
    x, y, width, height = task.output(outputs, "boxes")[query].tolist()  # NumPy 1 and 2 round scalars differently.
    corners = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    box = _in_image(corners * np.tile(placement.canvas[::-1], 2), placement)
    return Detection(index, task.label(index), float(score), box)


def _in_image(corners: Array, placement: Placement) -> Box:
    """From the input's pixels to the image's. As in the libraries, a box may pass the edge, but not into padding."""
    sides = []
    for axis, ends in ((1, corners[::2]), (0, corners[1::2])):
        start, length = placement.span(axis)
        ends = ends.astype(np.float64) - start
        if length < placement.canvas[axis]:
            ends = ends.clip(0 if start else None, length)
        sides.append((ends * placement.image[axis] / length).tolist())
    (left, right), (top, bottom) = sides
    return left, top, right, bottom


def _enlarged(mask: Array, placement: Placement) -> Array:
    result = np.zeros(placement.image, bool, order="F")
    rows, columns = (nearest_indices(mask.shape[axis], placement, axis) for axis in (0, 1))
    top, left = (placement.seen(axis).start for axis in (0, 1))
    result.T[left : left + len(columns), top : top + len(rows)] = np.ascontiguousarray(mask[rows].T)[columns]
    return result


def _box_around(mask: Array) -> Box | None:
    rows = np.flatnonzero(mask.any(axis=1))
    columns = np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return None
    return float(columns[0]), float(rows[0]), float(columns[-1] + 1), float(rows[-1] + 1)
