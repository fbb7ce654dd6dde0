"""The last steps of a detector, for each form of outputs that `tasks/detectors.py` reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.decoding import Form
from swin_deploy.exporters.builder import Graph
from swin_deploy.making.portable.answers import (
    SIDES,
    Answer,
    Outputs,
    at_mask_side,
    class_shares,
    sigmoid,
    with_unseen,
)
from swin_deploy.making.portable.maps import above
from swin_deploy.making.portable.numbers import Number, first_rows, length_of, taken, where
from swin_deploy.making.portable.resampling import nearest_cells
from swin_deploy.tasks.detection import ObjectDetection
from swin_deploy.tasks.detectors import MOST_SIGMOID_DETECTIONS

_COUNT = "detections"
# No threshold keeps this score.
_NEVER = -1.0


@dataclass(frozen=True)
class _Candidates:
    """One or more rows of each, in any order. `masks` writes those of some rows, at the picture's size."""

    boxes: str
    scores: str
    classes: str
    masks: Callable[[str], str] | None = None


def detections(outputs: Outputs, task: ObjectDetection) -> dict[str, Answer]:
    g = outputs.g
    found = _READERS[outputs.decoding.form](outputs, task)
    rows, count = _best(g, found.scores, task.threshold)
    answers = {
        "boxes": Answer(g.op("Gather", found.boxes, rows), ir.DataType.FLOAT, (_COUNT, 4)),
        "scores": Answer(g.op("Gather", found.scores, rows), ir.DataType.FLOAT, (_COUNT,)),
        "classes": Answer(g.op("Gather", found.classes, rows), ir.DataType.INT64, (_COUNT,)),
    }
    if task.name == "instances":
        assert found.masks
        answers["masks"] = Answer(found.masks(rows), ir.DataType.UINT8, (_COUNT, *SIDES))
    return {name: replace(answer, value=first_rows(g, answer.value, count)) for name, answer in answers.items()}


def _best(g: Graph, scores: str, threshold: float, most: Number | int | None = None) -> tuple[str, Number]:
    """The places of the scores that are kept, best first, and their number.

    There is one place even if none is kept, as runtimes differ in what they make of empty tensors.
    """
    count = Number.of(g, g.op("ReduceSum", _as_floats(g, g.op("GreaterOrEqual", scores, float(threshold))), keepdims=0))
    if most is not None:
        count = count.at_most(most)
    _, places = g.multiple("TopK", ["places"], scores, count.at_least(1).reshaped(1).cast(ir.DataType.INT64))
    return places, count


def _best_pairs(g: Graph, scores: str, threshold: float, most: Number | int) -> tuple[str, str, str]:
    """The query, the class and the score of each of the highest of [queries, classes]."""
    flat = g.op("Reshape", scores, [-1])
    places, _ = _best(g, flat, threshold, most)
    classes = length_of(g, scores, 1)
    queries = (Number.of(g, places) / classes).floor()
    own = Number.of(g, places) - queries * classes
    return queries.cast(ir.DataType.INT64), own.cast(ir.DataType.INT64), g.op("Gather", flat, places)


def _softmax_queries(outputs: Outputs, task: ObjectDetection) -> _Candidates:
    g = outputs.g
    shares = class_shares(outputs)
    return _Candidates(_of_queries(outputs), _highest(g, shares, 1), g.op("ArgMax", shares, axis=1, keepdims=0))


def _sigmoid_queries(outputs: Outputs, task: ObjectDetection) -> _Candidates:
    g = outputs.g
    scores = sigmoid(g, outputs.floats("logits", may_mask=True))
    queries, classes, scores = _best_pairs(g, scores, task.threshold, MOST_SIGMOID_DETECTIONS)
    return _Candidates(g.op("Gather", _of_queries(outputs), queries), scores, classes)


def _phrase_queries(outputs: Outputs, task: ObjectDetection) -> _Candidates:
    g = outputs.g
    logits = outputs.floats("logits", may_mask=True)
    tokens = (g.op("Slice", logits, [each.tokens.start], [each.tokens.stop], [1]) for each in task.phrases)
    phrases = g.op("Concat", *(g.reduce("ReduceMax", own, 1) for own in tokens), axis=1)
    classes = g.op("ArgMax", phrases, axis=1, keepdims=0)
    return _Candidates(_of_queries(outputs), sigmoid(g, _highest(g, logits, 1)), classes)


def _mask_queries(outputs: Outputs, task: ObjectDetection) -> _Candidates:
    g = outputs.g
    shares = class_shares(outputs)
    queries, classes, scores = _best_pairs(g, shares, task.threshold, length_of(g, shares, 0))
    logits = g.op("Gather", outputs.floats("masks", may_mask=True), queries)
    logits = at_mask_side(g, logits, outputs.decoding.mask_side)
    inside = _as_floats(g, g.op("Greater", logits, 0.0))
    sure = g.op("Mul", g.op("Sigmoid", logits), inside)
    total, area = (g.op("ReduceSum", x, [1, 2], keepdims=0) for x in (sure, inside))
    scores = g.op("Div", g.op("Mul", scores, total), g.op("Add", area, 1e-6))

    lengths, axes = outputs.placed(inside)
    rows, columns = map(nearest_cells, lengths, axes)
    inside = g.op("Cast", inside, to=ir.DataType.UINT8)
    in_rows = taken(g, _highest(g, taken(g, inside, columns, 2), 2), rows, 1)
    in_columns = taken(g, _highest(g, taken(g, inside, rows, 1), 1), columns, 1)
    top, bottom = _extent(g, in_rows, *axes[0].seen)
    left, right = _extent(g, in_columns, *axes[1].seen)
    scores = g.op("Where", (bottom > top).reshaped(-1).is_true(), scores, _NEVER)

    def masks(kept: str) -> str:
        cells = g.op("Transpose", g.op("Gather", inside, kept), perm=[1, 2, 0])
        seen = taken(g, taken(g, cells, columns, 1), rows, 0)
        return g.op("Transpose", with_unseen(g, seen, axes, np.uint8(0)), perm=[2, 0, 1])

    return _Candidates(_corners(g, left, top, right, bottom), scores, classes, masks)


def _boxes(outputs: Outputs, task: ObjectDetection) -> _Candidates:
    """The model may find nothing, so a row that is never kept follows its own."""
    g = outputs.g
    boxes = _in_picture(outputs, _columns(g, g.op("Pad", outputs.floats("boxes"), [0, 0, 1, 0])))
    scores = g.op("Concat", outputs.floats("scores"), np.array([_NEVER], np.float32), axis=0)
    labels = g.op("Cast", outputs.values[outputs.decoding.outputs["labels"]], to=ir.DataType.INT64)

    def masks(kept: str) -> str:
        planes = outputs.floats("masks", may_mask=True)
        sides = g.op("Shape", planes, start=-2)
        planes = g.op("Reshape", planes, g.op("Concat", g.op("Shape", planes, end=1), sides, axis=0), allowzero=1)
        return above(outputs, g.op("Gather", g.op("Pad", planes, [0, 0, 0, 1, 0, 0]), kept), 0.5)

    return _Candidates(boxes, scores, g.op("Concat", labels, [0], axis=0), masks)


_READERS: dict[Form, Callable[[Outputs, ObjectDetection], _Candidates]] = {
    "softmax-queries": _softmax_queries,
    "sigmoid-queries": _sigmoid_queries,
    "phrase-queries": _phrase_queries,
    "mask-queries": _mask_queries,
    "boxes": _boxes,
}


def _of_queries(outputs: Outputs) -> str:
    """A query's box is its centre and its size as shares of the input."""
    x, y, width, height = _columns(outputs.g, outputs.floats("boxes"))
    rows, columns = (axis.canvas for axis in outputs.axes)
    corners = [(x - width / 2) * columns, (y - height / 2) * rows, (x + width / 2) * columns, (y + height / 2) * rows]
    return _in_picture(outputs, corners)


def _in_picture(outputs: Outputs, corners: list[Number]) -> str:
    """From the input's pixels to the picture's. A box may pass the edge, but not into padding."""
    ends = []
    for corner, axis in zip(corners, outputs.axes[::-1] * 2, strict=True):
        end = corner - axis.offset
        clipped = where(axis.offset.equals(0), end, end.at_least(0)).at_most(axis.scaled)
        ends.append(where(axis.scaled < axis.canvas, clipped, end) * axis.image / axis.scaled)
    return _corners(outputs.g, *ends)


def _extent(g: Graph, covered: str, first: Number, count: Number) -> tuple[Number, Number]:
    """Where each row of [masks, pixels] of 0 and 1 starts and stops. An empty one stops before it starts."""
    places = count.range()
    flags = Number.of(g, covered)
    to_end, stop = (Number(g, g.reduce("ReduceMax", (flags * x).name, 1)) for x in (count - places, places + 1))
    return first + count - to_end, first + stop


def _columns(g: Graph, boxes: str) -> list[Number]:
    return [Number.of(g, g.op("Gather", boxes, [column], axis=1)) for column in range(4)]


def _corners(g: Graph, *columns: Number) -> str:
    return g.op("Concat", *(column.cast(ir.DataType.FLOAT) for column in columns), axis=1)


def _highest(g: Graph, x: str, axis: int) -> str:
    return g.reduce("ReduceMax", x, axis, keepdims=0)


def _as_floats(g: Graph, x: str) -> str:
    return g.op("Cast", x, to=ir.DataType.FLOAT)
