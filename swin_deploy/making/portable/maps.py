"""The last steps of the tasks that give a value for every pixel. Each follows its `decode` in `tasks`."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.decoding import HALF_WAY
from swin_deploy.images.resample import Filter
from swin_deploy.making.portable.answers import (
    SIDES,
    Answer,
    Outputs,
    as_planes,
    at_mask_side,
    class_shares,
    sigmoid,
    with_unseen,
)
from swin_deploy.making.portable.numbers import Number, checked, taken
from swin_deploy.making.portable.resampling import across, by_strips, nearest_cells, to_picture
from swin_deploy.tasks.segmentation import Segmentation


def mask(outputs: Outputs, task: Segmentation) -> dict[str, Answer]:
    g = outputs.g
    decoding = outputs.decoding
    signature = outputs.manifest.signature
    if decoding.form == "map" and np.dtype(signature.port(decoding.outputs["map"]).dtype).kind != "f":
        indices = _checked_indices(outputs)
        lengths, axes = outputs.placed(indices)
        rows, columns = map(nearest_cells, lengths, axes)
        classes = g.op("Transpose", taken(g, taken(g, indices, rows, 1), columns, 2), perm=[1, 2, 0])
    else:
        scores = _shared_out(outputs) if decoding.form == "mask-queries" else _scores(outputs)
        lengths, axes = outputs.placed(scores)

        def winners(strip: str) -> str:
            return g.op("Cast", g.op("ArgMax", strip, axis=2), to=ir.DataType.INT32)

        classes = by_strips(g, scores, tuple(map(to_picture, lengths, axes)), winners, ir.DataType.INT32)
    classes = g.op("Squeeze", with_unseen(g, classes, axes, np.int32(np.iinfo(task.dtype).max)), [2])
    dtype = ir.DataType.from_numpy(np.dtype(task.dtype))
    return {"mask": Answer(g.op("Cast", classes, to=dtype), dtype, SIDES)}


def regions(outputs: Outputs, _: object) -> dict[str, Answer]:
    scores = as_planes(outputs.g, outputs.floats("map", may_mask=True))
    inside = above(outputs, scores, HALF_WAY[outputs.decoding.scale])
    return {"regions": Answer(inside, ir.DataType.UINT8, (outputs.decoding.classes, *SIDES))}


def depth(outputs: Outputs, _: object) -> dict[str, Answer]:
    plane = _resampled(outputs, as_planes(outputs.g, outputs.floats("map")), "bicubic", unseen=np.nan)
    return {"depth": Answer(plane, ir.DataType.FLOAT, SIDES)}


def alpha(outputs: Outputs, _: object) -> dict[str, Answer]:
    plane = _resampled(outputs, _from_0_to_1(outputs), "bilinear", unseen=0)
    return {"alpha": Answer(outputs.g.op("Clip", plane, 0.0, 1.0), ir.DataType.FLOAT, SIDES)}


def picture(outputs: Outputs, _: object) -> dict[str, Answer]:
    g = outputs.g
    planes = _from_0_to_1(outputs)
    lengths, axes = outputs.placed(planes)
    scale = (lengths[0] / axes[0].canvas).floor()
    for index, axis in enumerate(axes):
        start, stop = axis.on_canvas
        planes = taken(g, planes, ((stop - start) * scale).range() + start * scale, 1 + index)
    levels = g.op("Round", g.op("Clip", g.op("Mul", planes, 255.0), 0.0, 255.0))
    pixels = g.op("Transpose", g.op("Cast", levels, to=ir.DataType.UINT8), perm=[1, 2, 0])
    shape = ("picture_height", "picture_width", outputs.decoding.classes)
    return {"picture": Answer(pixels, ir.DataType.UINT8, shape)}


def above(outputs: Outputs, planes: str, level: float) -> str:
    """[planes, rows, columns] of the picture, with 1 where the resampled planes are above a level."""
    g = outputs.g
    lengths, axes = outputs.placed(planes)

    def passing(strip: str) -> str:
        return g.op("Cast", g.op("Greater", strip, float(level)), to=ir.DataType.UINT8)

    seen = by_strips(g, planes, tuple(map(to_picture, lengths, axes)), passing, ir.DataType.UINT8)
    return g.op("Transpose", with_unseen(g, seen, axes, np.uint8(0)), perm=[2, 0, 1])


def _resampled(outputs: Outputs, plane: str, method: Filter, unseen: float) -> str:
    g = outputs.g
    lengths, axes = outputs.placed(plane)
    rows, columns = (to_picture(length, axis, method) for length, axis in zip(lengths, axes, strict=True))
    seen = rows.down(across(g, columns.down, g.op("Transpose", plane, perm=[1, 2, 0])))
    return g.op("Squeeze", with_unseen(g, seen, axes, np.float32(unseen)), [2])


def _from_0_to_1(outputs: Outputs) -> str:
    g = outputs.g
    planes = as_planes(g, outputs.floats("map"))
    scale = outputs.decoding.scale
    if scale == "logits":
        return sigmoid(g, planes)
    if scale == "input":
        settings = outputs.manifest.preprocessing
        mean, std = (np.array(part, np.float32).reshape(-1, 1, 1) for part in (settings.mean, settings.std))
        return g.op("Add", g.op("Mul", planes, std), mean)
    if scale == "signed":
        return g.op("Div", g.op("Add", planes, 1.0), 2.0)
    return g.op("Div", planes, 255.0) if scale == "bytes" else planes


def _scores(outputs: Outputs) -> str:
    """[classes, rows, columns]. A lone score is that of the foreground."""
    g = outputs.g
    decoding = outputs.decoding
    scores = as_planes(g, outputs.floats("map", may_mask=True))
    *channels, _, _ = outputs.manifest.signature.outputs[decoding.outputs["map"]]
    if channels in ([], [1]):
        return g.op("Pad", scores, [1, 0, 0, 0, 0, 0], float(HALF_WAY[decoding.scale]))
    return scores


def _shared_out(outputs: Outputs) -> str:
    """Each class's share of every query's mask, summed."""
    g = outputs.g
    masks = g.op("Sigmoid", at_mask_side(g, outputs.floats("masks", may_mask=True), outputs.decoding.mask_side))
    scores = g.op("MatMul", g.op("Transpose", class_shares(outputs)), g.op("Reshape", masks, [0, -1]))
    return g.op("Reshape", scores, g.op("Concat", [-1], g.op("Shape", masks, start=1), axis=0))


def _checked_indices(outputs: Outputs) -> str:
    g = outputs.g
    count = outputs.decoding.classes
    indices = as_planes(g, g.op("Cast", outputs.values[outputs.decoding.outputs["map"]], to=ir.DataType.INT32))
    least, most = (Number.of(g, g.op(kind, indices, keepdims=0)) for kind in ("ReduceMin", "ReduceMax"))
    return checked(g, indices, (least >= 0) * (most < count), f"the model's classes must be from 0 to {count - 1}")
