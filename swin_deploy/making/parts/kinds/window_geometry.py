"""The indices and masks of a window attention that was found in a trace. `WindowAttention` describes them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from swin_deploy.making.parts.from_graph.editor import Editor, Shape
from swin_deploy.making.parts.from_graph.regions import Region
from swin_deploy.support.arrays import Array, Arrays


@dataclass(frozen=True)
class Addend:
    """A tensor that is added to scores of this shape, which ends in [heads, queries, keys]."""

    value: ir.Value
    scores: Shape

    def is_a_mask(self, editor: Editor) -> bool:
        """Whether it has one table for each of an image's windows, which all the heads share."""
        shape = editor.shape(self.value)
        if len(shape) < 4 or shape[-3:] != (1, *self.scores[-2:]):
            return False
        return math.prod(shape[:-4]) == 1 and shape[-4] == self.scores[-4]


@dataclass(frozen=True)
class Offsets:
    """All that is added to the scores: a bias for each head, and for each window of the batch one of a few masks."""

    bias: Array
    masks: Array
    kinds: Array

    @property
    def is_masked(self) -> bool:
        return len(self.masks) > 1


def offsets_of(addends: Sequence[Addend], shape: Shape, known: Mapping[ir.Value, Array]) -> Offsets:
    """`shape` starts with [windows, heads, area]. An addend may hold both a bias and masks."""
    windows, heads, area, _ = shape
    bias = np.zeros((heads, area, area), np.float32)
    by_window = []
    for addend in addends:
        array = known[addend.value]
        array = array.reshape((1,) * (len(addend.scores) - array.ndim) + array.shape)
        tables = array.reshape(-1, *array.shape[-3:])
        if len(tables) == 1 or tables.shape[1] > 1:
            bias += tables[0]
            with np.errstate(invalid="ignore"):
                tables = tables[:, :1] - tables[0, 0]
        if len(tables) > 1:
            numbers = np.arange(len(tables)).reshape(array.shape[:-3])
            by_window.append([tables[number, 0] for number in np.broadcast_to(numbers, addend.scores[:-3]).flat])
    blank = np.zeros((area, area), np.float32)
    numbers_by_mask = {blank.tobytes(): 0}
    kinds = np.zeros(windows, np.int32)
    for window, own in enumerate(zip(*by_window, strict=True)):
        kinds[window] = numbers_by_mask.setdefault(sum(own, blank).tobytes(), len(numbers_by_mask))
    masks = np.stack([np.frombuffer(mask, np.float32).reshape(area, area) for mask in numbers_by_mask])
    return Offsets(bias.swapaxes(1, 2).copy(), masks.swapaxes(1, 2).copy(), kinds)


def constant_geometry(offsets: Offsets, images: int, gather: Array | None = None) -> Arrays | None:
    """That of one image, or None unless all these images have the same.

    `gather` has the batch's token in each slot, or -1 for padding. By default the tokens are in windows already.
    """
    slots = len(offsets.kinds) * offsets.masks.shape[1]
    gather = np.arange(slots) if gather is None else gather
    tokens, rest = divmod(int((gather >= 0).sum()), images)
    if rest or len(offsets.kinds) % images:
        return None
    kinds = offsets.kinds.reshape(images, -1)
    by_image = gather.reshape(images, -1)
    own = by_image[0]
    repeated = np.where(own < 0, -1, own + tokens * np.arange(images)[:, None])
    if (kinds != kinds[0]).any() or (by_image != repeated).any():
        return None
    own = np.where(own < 0, tokens, own)
    scatter = np.argsort(own, kind="stable")[:tokens]
    if (own[scatter] != np.arange(tokens)).any():  # Some token is in two windows, or in none.
        return None
    indices = {"gather": own, "scatter": scatter, "kinds": kinds[0]}
    return {"masks": offsets.masks} | {role: index.astype(np.int32) for role, index in indices.items()}


def with_partition(
    editor: Editor,
    offsets: Offsets,
    before: Sequence[Region],
    after: Sequence[tuple[Region, ir.Value]],
    known: Mapping[ir.Value, Array],
) -> tuple[Arrays, ir.Value, ir.Value] | None:
    """The geometry that takes over most of the nodes around an attention, with the tensors at its two ends."""
    for entry in before:
        shape = editor.shape(entry.source)
        gather = entry.rows_moved(known, shape[-1])
        geometry = None if gather is None else constant_geometry(offsets, editor.images, gather)
        if gather is None or not geometry or editor.images * len(geometry["scatter"]) != math.prod(shape[:-1]):
            continue
        # Where several tensors have these tokens, one of the input's shape can take a residual too.
        for leaving, result in sorted(after, key=lambda pair: editor.shape(pair[1]) != shape):
            if math.prod(editor.shape(result)) != math.prod(shape):
                continue
            slots = leaving.rows_moved(known, shape[-1])
            if slots is not None and slots.min() >= 0 and (gather[slots] == np.arange(len(slots))).all():
                return geometry, entry.source, result
    return None


def computed_geometry(editor: Editor, mask: ir.Value) -> dict[str, ir.Value]:
    """For a range of sizes: the tokens are in windows already, and each window has the mask that the trace computes."""
    area = editor.shape(mask)[-1]
    masks = editor.add("Transpose", editor.add("Reshape", mask, [-1, area, area]), perm=[0, 2, 1])
    zero, one = (np.array(number, np.int64) for number in (0, 1))
    windows = editor.add("Gather", editor.add("Shape", masks), zero)
    slots = editor.add("Range", zero, editor.add("Mul", windows, np.array(area, np.int64)), one)
    slots = editor.add("Cast", slots, to=ir.DataType.INT32)
    kinds = editor.add("Cast", editor.add("Range", one, editor.add("Add", windows, one), one), to=ir.DataType.INT32)
    with_blank = editor.add("Pad", masks, [1, 0, 0, 0, 0, 0])
    return {"gather": slots, "scatter": slots, "masks": with_blank, "kinds": kinds}
