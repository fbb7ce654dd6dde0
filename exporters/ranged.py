"""The geometry of a range of sizes: token indices and mask kinds, computed once a stage from the input's shape.

The blocks themselves hold no shape arithmetic: in their reshapes 0 keeps the batch and -1 takes the windows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from swin_deploy.exporters.builder import KEEP_FP32, Graph
from swin_deploy.exporters.geometry import Geometry
from swin_deploy.exporters.indices import Indices, Partition, merge_indices, stage_grids, window_indices
from swin_deploy.static.geometry import Windows, plan_windows
from swin_deploy.static.model import Block, StaticSwin
from swin_deploy.values.sizes import SizeRange, size_text
from swin_deploy.values.spec import Array, Size, merge_name

SCOPE = "geometry"


class Ranged(Geometry):
    """The fused kernels are quick enough to feel the geometry, so `for_kernels` spares them two things.

    An image of whole patches is not copied. The scatter, which only the standard operators read, is left blank for
    those to fill in.
    """

    fixed = False

    def __init__(self, for_kernels: bool = False) -> None:
        self._for_kernels = for_kernels
        self._grids: dict[str, str] = {}
        self._indices: dict[str, Indices] = {}
        self._merges: dict[str, str] = {}
        self._located: dict[Partition, Indices] = {}

    def stem(self, g: Graph, x: str, model: StaticSwin, embed: Callable[[str], str]) -> str:
        assert model.sizes
        spec, scope, g.scope = model.spec, g.scope, SCOPE
        size = guarded(g, g.op("Shape", x, start=2), model.sizes)
        if not self._for_kernels:  # TensorRT must know at build time that there are two sides.
            size = g.op("Gather", size, [0, 1])
        missing = g.op("Mod", g.op("Neg", size), [spec.patch])
        if spec.dialect.stem == "overpad":
            either = g.op("Min", g.op("ReduceSum", missing), [1])
            missing = g.op("Mul", g.op("Sub", [spec.patch], g.op("Mod", size, [spec.patch])), either)
        pads = spec.dialect.stem != "drop"
        grid = g.op("Div", g.op("Add", size, missing) if pads else size, [spec.patch])
        padding = g.op("Concat", [0] * 6, missing, axis=0)
        ragged = g.op("Cast", g.op("ReduceSum", missing), to=ir.DataType.BOOL)
        self._compute(g, grid, model, model.sizes)
        g.scope = scope
        if not (pads and self._for_kernels):
            return embed(g.op("Pad", x, padding) if pads else x)
        padded, whole = _branch(g, lambda: embed(g.op("Pad", x, padding))), _branch(g, lambda: embed(x))
        return g.op("If", ragged, then_branch=padded, else_branch=whole)

    def _compute(self, g: Graph, grid: str, model: StaticSwin, sizes: SizeRange) -> None:
        smallest, largest = (plan_windows(model.spec, size) for size in (sizes.min, sizes.max))
        rule = "axis" if model.spec.dialect.small_map.endswith("axis") else "both"
        partitions: dict[str, Partition] = {}
        for i, blocks in enumerate(model.stages):
            own = g.op("Reshape", stage_grids(g, grid, [i]), [2])
            for j, block in enumerate(blocks):
                stops = j % 2 and smallest[i][1].shift != largest[i][1].shift
                partitions[block.name], self._grids[block.name] = (
                    Partition(i, block.windows, rule if stops else None),
                    own,
                )
        indices: dict[Partition, Indices] = {}
        for window in dict.fromkeys(partition.windows.window for partition in partitions.values()):
            alike = list(dict.fromkeys(p for p in partitions.values() if p.windows.window == window))
            indices |= zip(alike, window_indices(g, grid, alike, blank=self._for_kernels), strict=True)
        self._indices = {name: indices[partition] for name, partition in partitions.items()}
        if merged := range(len(model.stages) - 1):
            self._merges = dict(zip(map(merge_name, merged), merge_indices(g, grid, merged), strict=True))

    def locate(self, g: Graph, grid: str, name: str, partition: Partition | None) -> None:
        """In a traced model, where each map has a grid of its own: the indices of one block, or else of a merge."""
        if partition is None:
            (self._merges[name],) = merge_indices(g, grid, [0])
            return
        if partition not in self._located:
            (self._located[partition],) = window_indices(g, grid, [partition], blank=self._for_kernels)
        self._indices[name] = self._located[partition]

    def partition(self, g: Graph, x: str, windows: Windows, width: int, owner: str) -> str:
        return _gathered(g, x, g.computed(f"{owner}.gather", self._indices[owner].gather))

    def restore(self, g: Graph, x: str, windows: Windows, width: int, owner: str) -> str:
        scatter = g.computed(f"{owner}.scatter", self._indices[owner].scatter)
        if self._for_kernels:
            # Each slot writes its number at its token. All padding writes to one spare place, which only a sum may do.
            gather = g.computed(f"{owner}.gather", self._indices[owner].gather)
            one = np.array(1, np.int32)
            slots = g.op("CumSum", g.op("Min", g.op("Add", gather, one), one), np.array(0), exclusive=1)
            written = g.op("ScatterElements", g.op("Pad", scatter, [0, 1]), gather, slots, reduction="add")
            scatter = g.op("Slice", written, [0], [-1])
        return g.op("Gather", x, scatter, axis=1)

    def neighbours(self, g: Graph, x: str, grid: Size, width: int, owner: str) -> str:
        return g.op("Reshape", _gathered(g, x, g.computed(f"{owner}.gather", self._merges[owner])), [0, -1, 4 * width])

    def flattened(self, g: Graph, x: str, block: Block) -> str:
        return g.op("Reshape", x, [0, block.stage.width, -1])

    def as_map(self, g: Graph, x: str, block: Block) -> str:
        return g.op("Reshape", x, g.op("Concat", [0, block.stage.width], self._grids[block.name], axis=0))

    def position(self, g: Graph, embedding: Array) -> str:
        """ONNX's cubic, with its defaults, is PyTorch's bicubic."""
        sizes = g.op("Concat", [1, len(embedding)], next(iter(self._grids.values())), axis=0)
        planes = g.op(
            "Resize", g.parameter("position", embedding[None]), None, None, sizes, mode="cubic", tag=KEEP_FP32
        )
        return g.op("Transpose", g.op("Reshape", planes, [len(embedding), -1]), perm=[1, 0])

    def pads(self, windows: Windows) -> bool:
        return True

    def pads_merge(self, grid: Size) -> bool:
        return True

    def masks(self, g: Graph, block: Block) -> tuple[str, str]:
        """A window's kind says only whether it is in the last row and in the last column, so 2x2 windows have all."""
        masks, kinds = replace(block.windows, grid=(2 * block.windows.window[0], 2 * block.windows.window[1])).masks
        stored = g.parameter(f"{block.name}.masks", masks[kinds] if block.windows.shifted else masks)
        return stored, g.computed(f"{block.name}.kinds", self._indices[block.name].kinds)

    def masked(self, g: Graph, bias: str, block: Block) -> str:
        """[windows, heads, area, area]. The sum of the four masks and the bias folds at load."""
        masks, kinds = self.masks(g, block)
        return g.op("Gather", g.op("Add", g.op("Unsqueeze", masks, [1]), bias), kinds)

    def by_window(self, g: Graph, x: str, block: Block) -> str:
        return g.op(
            "Reshape", x, [0, -1, block.windows.area, block.stage.heads, block.stage.width // block.stage.heads]
        )

    def by_head(self, g: Graph, parts: list[str], block: Block) -> list[str]:
        return [g.op("Transpose", part, perm=[0, 1, 3, 2, 4]) for part in parts]

    def transposed(self, g: Graph, key: str) -> str:
        return g.op("Transpose", key, perm=[0, 1, 2, 4, 3])

    def joined(self, g: Graph, x: str, block: Block) -> str:
        return g.op("Reshape", g.op("Transpose", x, perm=[0, 1, 3, 2, 4]), [0, -1, block.stage.width])


def _branch(g: Graph, write: Callable[[], str]) -> ir.Graph:
    start, tokens = len(g.nodes), g.value(write())
    nodes, g.nodes[start:] = g.nodes[start:], []
    tokens.dtype, tokens.shape = ir.DataType.FLOAT, ir.Shape([None] * 3)
    return ir.Graph([], [tokens], nodes=nodes, name=tokens.name)


def _gathered(g: Graph, x: str, index: str) -> str:
    """Padding is a zero token after the last one."""
    return g.op("Gather", g.op("Pad", x, [0, 0, 0, 0, 1, 0]), index, axis=1)


def guarded(g: Graph, size: str, sizes: SizeRange) -> str:
    """The size, through a Reshape that cannot succeed outside the range. Every provider checks that, and names it."""
    inside = g.op("Min", g.op("Max", size, list(sizes.min)), list(sizes.max))
    length = g.op("Add", g.op("ReduceSum", g.op("Abs", g.op("Sub", size, inside))), [2])
    return g.op("Reshape", size, length, tag=f"the size must be from {size_text(sizes.min)} to {size_text(sizes.max)}")
