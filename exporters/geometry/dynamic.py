"""The geometry of a range of sizes: token indices and mask kinds are computed at run time, from a grid in the graph.

The parts themselves hold no shape arithmetic: in their reshapes, 0 keeps the batch and -1 takes the windows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, replace

import numpy as np
import onnx_ir as ir

from swin_deploy.bundle.sizes import SizeRange, size_text
from swin_deploy.exporters.builder import KEEP_FP32, Graph
from swin_deploy.exporters.geometry.base import Geometry, GridValue, Partition, WindowAxisPartition
from swin_deploy.exporters.geometry.indices import Indices, Request, halved_grids, merge_indices, window_indices
from swin_deploy.making.swin.rules import PatchRule, WindowRules
from swin_deploy.making.swin.windows import Windows
from swin_deploy.support.arrays import Array


def guarded_size(g: Graph, image: str, sizes: SizeRange) -> str:
    """An NCHW image's height and width, through a Gather whose indices are out of bounds outside the range.

    The error shows the node's name, which states the range. ONNX Runtime's CUDA provider leaves this Gather, and so
    all the arithmetic on sizes, on the host. It would give a Reshape to the GPU, and then wait for each size.
    """
    with g.geometry():
        size = g.op("Shape", image, start=2)
        inside = g.op("Min", g.op("Max", size, list(sizes.min)), list(sizes.max))
        excess = g.op("Abs", g.op("Sub", size, inside))
        if sizes.multiple > 1:
            excess = g.op(
                "Add", excess, g.op("Sub", size, g.op("Mul", g.op("Div", size, [sizes.multiple]), [sizes.multiple]))
            )
        if sizes.square:
            excess = g.op("Add", excess, g.op("Abs", g.op("Sub", size, g.op("Gather", size, [1, 0]))))
        rule = f"the size must be from {size_text(sizes.min)} to {size_text(sizes.max)}{sizes.rule}"
        return g.op("Gather", size, g.op("Add", g.op("Mul", excess, [2]), [0, 1]), tag=rule)


class DynamicGeometry(Geometry[GridValue]):
    """A geometry whose grids are values of the graph.

    A part that asks for indices gets stand-in values. `finish` then computes all the indices of one grid together,
    because a node costs microseconds however little it does, and puts them in the stand-ins' places.

    With `for_kernels` it skips two things that would cost a noticeable share of the fused kernels' time: the copy that
    pads an image which needs no padding, and the scatter index, which only the standard operators read.
    """

    def __init__(self, for_kernels: bool) -> None:
        self._for_kernels = for_kernels
        self._windows: dict[tuple[str, Request], Indices] = {}
        self._merges: dict[GridValue, str] = {}

    def partition(self, grid: GridValue, rules: WindowRules, width: int, heads: int, owner: str) -> Partition:
        stand_ins = Indices(*(f"{owner}/pending {index}" for index in ("gather", "scatter", "kinds")))
        indices = self._windows.setdefault((grid.name, Request(grid.halvings, rules)), stand_ins)
        return _DynamicPartition(indices, rules, width, heads, owner, fills_scatter=self._for_kernels)

    def neighbours(self, g: Graph, x: str, grid: GridValue, width: int, owner: str) -> str:
        index = self._merges.setdefault(grid, f"{owner}/pending gather")
        return g.op("Reshape", _gathered(g, x, g.computed(f"{owner}.gather", index)), [0, -1, 4 * width])

    def may_be_odd(self, grid: GridValue) -> bool:
        return True

    def halved(self, grid: GridValue) -> GridValue:
        return replace(grid, halvings=grid.halvings + 1)

    def patches(
        self, g: Graph, image: str, size: GridValue, patch: int, rule: PatchRule, embed: Callable[[str, GridValue], str]
    ) -> tuple[str, GridValue]:
        with g.geometry():
            sides = size.name
            if not self._for_kernels:  # TensorRT must know at build time that there are two sides.
                sides = g.op("Gather", sides, [0, 1])
            if rule == "drop":
                grid = GridValue(g.op("Div", sides, [patch]))
            else:
                missing = _missing_pixels(g, sides, patch, rule)
                grid = GridValue(g.op("Div", g.op("Add", sides, missing), [patch]))
                padding = g.op("Concat", [0] * 6, missing, axis=0)
        if rule == "drop":
            return embed(image, grid), grid
        if not self._for_kernels:
            return embed(g.op("Pad", image, padding), grid), grid
        with g.geometry():
            needs_padding = g.op("Cast", g.op("ReduceSum", missing), to=ir.DataType.BOOL)
        padded = _branch(g, lambda: embed(g.op("Pad", image, padding), grid))
        unpadded = _branch(g, lambda: embed(image, grid))
        return g.op("If", needs_padding, then_branch=padded, else_branch=unpadded), grid

    def flatten(self, g: Graph, x: str, grid: GridValue, width: int) -> str:
        return g.op("Reshape", x, [0, width, -1])

    def position_embedding(self, g: Graph, planes: Array, grid: GridValue) -> str:
        """ONNX's cubic resize, with its defaults, is PyTorch's bicubic."""
        sizes = g.op("Concat", [1, len(planes)], self.as_value(g, grid), axis=0)
        resized = g.op("Resize", g.parameter("position", planes[None]), None, None, sizes, mode="cubic", tag=KEEP_FP32)
        return g.op("Transpose", g.op("Reshape", resized, [len(planes), -1]), perm=[1, 0])

    def as_value(self, g: Graph, grid: GridValue) -> str:
        with g.geometry():
            return g.op("Reshape", halved_grids(g, grid.name, [grid.halvings]), [2])

    def finish(self, g: Graph) -> None:
        with g.geometry():
            for grid, requests in self._window_groups():
                computed = window_indices(g, grid, requests, blank=self._for_kernels)
                for request, indices in zip(requests, computed, strict=True):
                    _fill_in(g, astuple(self._windows[grid, request]), astuple(indices))
            for grid in dict.fromkeys(merged.name for merged in self._merges):
                merges = [merged for merged in self._merges if merged.name == grid]
                gathers = merge_indices(g, grid, [merged.halvings for merged in merges])
                _fill_in(g, tuple(self._merges[merged] for merged in merges), tuple(gathers))

    def _window_groups(self) -> list[tuple[str, list[Request]]]:
        """The requests that one subgraph can answer together, each group with its grid."""
        stop_rules = {request.rules.stops for _, request in self._windows} - {None}
        groups = defaultdict(list)
        for grid, request in self._windows:
            rules = request.rules
            stops = rules.stops if len(stop_rules) > 1 else None
            groups[grid, rules.window, rules.roll_first, stops].append(request)
        return [(key[0], requests) for key, requests in groups.items()]


class _DynamicPartition(WindowAxisPartition):
    """One block's windows, whose indices are computed from the input's shape."""

    padded = True

    def __init__(
        self, indices: Indices, rules: WindowRules, width: int, heads: int, owner: str, fills_scatter: bool
    ) -> None:
        super().__init__(rules.window[0] * rules.window[1], width, heads)
        self.shifted = any(rules.shift)
        self._indices = indices
        self._rules = rules
        self._owner = owner
        self._fills_scatter = fills_scatter

    def to_windows(self, g: Graph, x: str) -> str:
        return _gathered(g, x, g.computed(f"{self._owner}.gather", self._indices.gather))

    def from_windows(self, g: Graph, x: str) -> str:
        scatter = g.computed(f"{self._owner}.scatter", self._indices.scatter)
        if self._fills_scatter:
            scatter = _inverted(g, g.computed(f"{self._owner}.gather", self._indices.gather), blank=scatter)
        return g.op("Gather", x, scatter, axis=1)

    def masks(self, g: Graph) -> tuple[str, str]:
        """A window's kind says only whether it is in the last row and in the last column, so 2x2 windows have all."""
        height, width = self._rules.window
        masks, kinds = Windows.of((2 * height, 2 * width), self._rules).masks
        stored = g.parameter(f"{self._owner}.masks", masks[kinds] if self.shifted else masks)
        return stored, g.computed(f"{self._owner}.kinds", self._indices.kinds)

    def add_masks(self, g: Graph, bias: str) -> str:
        """[windows, heads, area, area]. The sum of the four masks and the bias folds at load."""
        masks, kinds = self.masks(g)
        return g.op("Gather", g.op("Add", g.op("Unsqueeze", masks, [1]), bias), kinds)


def _inverted(g: Graph, gather: str, blank: str) -> str:
    """The slot of each token, from the token in each slot. `blank` has a zero for each token.

    Each slot writes its number at its token, and padding writes past the last token, each slot to its own place.
    That needs no reduction, which the CUDA provider computes wrongly for integers.
    """
    one = np.array(1, np.int32)
    axis = np.array(0)
    ones = g.op("Add", blank, one)
    slots = g.op("CumSum", g.op("Min", g.op("Add", gather, one), one), axis, exclusive=1)
    is_padding = g.op("Div", gather, g.op("ReduceSum", ones))
    places = g.op("Add", gather, g.op("Mul", is_padding, slots))
    written = g.op("ScatterElements", g.op("Concat", blank, gather, axis=0), places, slots)
    # A Slice would read its end on the host, and so wait for the GPU.
    return g.op("Gather", written, g.op("CumSum", ones, axis, exclusive=1))


def _missing_pixels(g: Graph, sides: str, patch: int, rule: PatchRule) -> str:
    """How many rows and columns the image is padded by."""
    missing = g.op("Mod", g.op("Neg", sides), [patch])
    if rule == "pad":
        return missing
    either = g.op("Min", g.op("ReduceSum", missing), [1])
    return g.op("Mul", g.op("Sub", [patch], g.op("Mod", sides, [patch])), either)


def _fill_in(g: Graph, stand_ins: tuple[str, ...], computed: tuple[str, ...]) -> None:
    for stand_in, name in zip(stand_ins, computed, strict=True):
        ir.convenience.replace_all_uses_with(g.value(stand_in), g.value(name))


def _branch(g: Graph, write: Callable[[], str]) -> ir.Graph:
    """One branch of an If, whose result is tokens."""
    start = len(g.nodes)
    tokens = g.value(write())
    tokens.dtype = ir.DataType.FLOAT
    tokens.shape = ir.Shape([None] * 3)
    return ir.Graph([], [tokens], nodes=g.take_nodes_from(start), name=tokens.name)


def _gathered(g: Graph, x: str, index: str) -> str:
    """Padding is a zero token after the last one."""
    return g.op("Gather", g.op("Pad", x, [0, 0, 0, 0, 1, 0]), index, axis=1)
