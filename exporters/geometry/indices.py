"""Token indices and mask kinds as a subgraph of the grid: what `static.geometry.Windows` computes as constants.

A node costs microseconds however little it does, so partitions with one window shape are computed together. Each has
a row in a table of its sizes. Every window of them all looks up its row, the arithmetic runs with the windows as the
last and longest axis, and one Split hands each partition its share.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters.builder import Graph, Operand
from swin_deploy.making.swin.rules import WindowRules
from swin_deploy.support.arrays import Array, Size


@dataclass(frozen=True)
class Request:
    """A partition that some block asked for. Its map is the common grid, halved this many times."""

    halvings: int
    rules: WindowRules


@dataclass(frozen=True)
class Indices:
    """The names of one partition's three index tensors.

    gather: the token in each slot of each window. The number of tokens stands for padding.
    scatter: the slot of each token.
    kinds: which of the four masks each window takes.
    """

    gather: str
    scatter: str
    kinds: str


def halved_grids(g: Graph, grid: str, halvings: Sequence[int]) -> str:
    """[grids, 2]: the rows and columns that are left after so many merges."""
    return _rounded_up(g, grid, 2 ** np.array(halvings)[:, None])


def merge_indices(g: Graph, grid: str, halvings: Sequence[int]) -> list[str]:
    """For a merge of each of these maps, the tokens that it joins."""
    layout = _Layout(g, grid, halvings, (2, 2))
    layout.spread()
    return layout.gathers(layout.tokens_shown(layout.slots, layout.slots, by_column=True))


def window_indices(g: Graph, grid: str, requests: Sequence[Request], blank: bool = False) -> list[Indices]:
    """The indices of partitions that share a window, an order of roll and pad, and any rule that stops the shift.

    With `blank`, each scatter has its length and holds only zeros.
    """
    first = requests[0].rules
    layout = _Layout(g, grid, [request.halvings for request in requests], first.window)
    shifts = np.array([request.rules.shift for request in requests])
    # A window's kind is 2 in the last row plus 1 in the last column, on the axes that shift.
    kind_weights = (shifts > 0) * np.array([2, 1])
    moves: list[Operand] = [shifts, kind_weights]
    if stops := next((request.rules.stops for request in requests if request.rules.stops), None):
        least = np.array([first.window if request.rules.stops else (0, 0) for request in requests])
        sides = layout.sides if stops == "axis" else g.op("Min", layout.heights, layout.widths)
        moving = g.op("Cast", g.op("Greater", sides, least), to=ir.DataType.INT64)
        moves = [g.op("Mul", moving, move) for move in moves]
    period = layout.sides if first.roll_first else g.op("Mul", layout.counts, list(first.window))
    columns: list[tuple[Operand, int]] = [(moves[0], 2), (moves[1], 2), (period, 2)]
    if not blank:
        columns.append((g.op("CumSum", layout.tokens, np.array(0), exclusive=1), 1))
    shift, kind_weight, period, *first_token = layout.spread(*columns)

    sources = g.op("Mod", g.op("Add", layout.slots, shift), period)
    shown = layout.tokens_shown(sources, layout.slots if first.roll_first else sources)
    is_last = g.op("Div", g.op("Add", layout.place, _int(1)), layout.own_counts)
    kinds = g.op("ReduceSum", g.op("Mul", is_last, kind_weight), [0, 1], keepdims=0)
    gathers = layout.gathers(shown)
    scatters = layout.blanks() if blank else layout.scatters(shown, *first_token)
    return list(map(Indices, gathers, scatters, layout.split(kinds, layout.lengths)))


class _Layout:
    """The windows of several partitions, end to end. `spread` adds what each window knows of itself."""

    def __init__(self, g: Graph, grid: str, halvings: Sequence[int], window: Size) -> None:
        self._g = g
        self._window = window
        self._count = len(halvings)
        # [partitions, 2] or [partitions, 1]
        self.sides = halved_grids(g, grid, halvings)
        self.counts = _rounded_up(g, self.sides, np.array(window))
        self.heights, self.widths = _split(g, self.sides, [1, 1], 2, axis=1)
        down, self._across = _split(g, self.counts, [1, 1], 2, axis=1)
        self.tokens = g.op("Mul", self.heights, self.widths)
        self._windows = g.op("Mul", down, self._across)
        self.lengths = g.op("Reshape", self._windows, [-1])

    def spread(self, *extras: tuple[Operand, int]) -> list[str]:
        """Give every window its partition's row, and return these further columns of it as [columns, 1, windows]."""
        g = self._g
        ones = np.ones((self._count, 1), np.int64)
        ends = g.op("CumSum", self._windows, np.array(0))
        self._total = g.op("ReduceSum", self.lengths, keepdims=0)
        self._numbers = g.op("Range", np.array(0), self._total, np.array(1))
        owners = g.op("ReduceSum", g.op("Cast", g.op("GreaterOrEqual", self._numbers, ends), to=ir.DataType.INT32), [0])
        columns = (g.op("Sub", ends, self._windows), self._across, ones, self.counts, self.sides, self.widths, ones)
        table = g.op("Concat", *columns, self.tokens, *(column for column, _ in extras), axis=1)
        rows = g.op("Transpose", g.op("Gather", g.op("Cast", table, to=ir.DataType.INT32), owners), perm=[2, 0, 1])
        widths = [1, 2, 2, 2, 2, 1, *(width for _, width in extras)]
        begin, divisors, self.own_counts, self._sides, self._strides, self._tokens, *rest = _split(
            g, rows, widths, len(widths)
        )
        self._numbers = g.op("Cast", self._numbers, to=ir.DataType.INT32)
        self._local = g.op("Sub", self._numbers, begin)
        # [2, 1, windows]: each window's row and column. [2, side, windows]: those of its slots.
        self.place = g.op("Mod", g.op("Div", self._local, divisors), self.own_counts)
        corner = g.op("Mul", self.place, _int(self._window)[:, None, None])
        self.slots = g.op("Add", corner, _int(range(max(self._window)))[:, None])
        return rest

    def tokens_shown(self, sources: str, tested: str, by_column: bool = False) -> str:
        """[height, width, windows]. A slot is padding, and shows the token count, unless `tested` is inside the map."""
        g = self._g
        side = max(self._window)
        parts = g.op("Where", g.op("Less", tested, self._sides), g.op("Mul", sources, self._strides), self._tokens)
        axes = zip(_split(g, parts, [1, 1], 2), self._window, strict=True)
        outer, inner = [part if n == side else g.op("Slice", part, [0], [n], [1]) for part, n in axes]
        if by_column:
            outer, inner = inner, outer
        return g.op("Min", g.op("Add", g.op("Reshape", outer, [self._window[0], 1, -1]), inner), self._tokens)

    def gathers(self, shown: str) -> list[str]:
        g = self._g
        slots = g.op("Reshape", g.op("Transpose", g.op("Flatten", shown, axis=2), perm=[1, 0]), [-1])
        return self.split(slots, g.op("Mul", self.lengths, [self._window[0] * self._window[1]]))

    def scatters(self, shown: str, start: str) -> list[str]:
        """Each slot writes its number at its token. Padding writes past the last token, each slot to its own place."""
        g = self._g
        area = self._window[0] * self._window[1]
        within = _int(range(area)).reshape(*self._window, 1)
        lengths = g.op("Reshape", self.tokens, [-1])
        # A negative index counts from the end.
        spare = g.op("Add", g.op("Mul", self._numbers, _int(-area)), -1 - within)
        places = g.op("Where", g.op("Less", shown, self._tokens), g.op("Add", shown, start), spare)
        numbers = g.op("Add", g.op("Mul", self._local, _int(area)), within)
        lengths = g.op("Concat", lengths, g.op("Mul", self._total, [area]), axis=0)
        blank = g.op("Expand", _int(0), g.op("ReduceSum", lengths))
        written = g.op("ScatterElements", blank, *(g.op("Reshape", part, [-1]) for part in (places, numbers)))
        return _split(g, written, lengths, self._count + 1)[:-1]

    def blanks(self) -> list[str]:
        lengths = self._g.op("Reshape", self.tokens, [-1])
        return self.split(self._g.op("Expand", _int(0), self._g.op("ReduceSum", lengths)), lengths)

    def split(self, joined: str, lengths: str) -> list[str]:
        return _split(self._g, joined, lengths, self._count)


def _split(g: Graph, x: str, lengths: Operand, count: int, axis: int = 0) -> list[str]:
    return g.multiple("Split", list(map(str, range(1, count))), x, lengths, axis=axis)


def _rounded_up(g: Graph, x: str, divisor: Array) -> str:
    return g.op("Div", g.op("Add", x, divisor - 1), divisor)


def _int(values: object) -> Array:
    return np.asarray(values, np.int32)
