"""The rules on which Swin blocks differ. Each is independent of the others; V1 and V2 are two combinations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from swin_deploy.making.swin.spec import Activation, Spec, Stage
from swin_deploy.support.arrays import Size

# What happens to an image that is not a whole number of patches. `Dialect.stem` explains the three.
PatchRule = Literal["drop", "pad", "overpad"]
ShiftStop = Literal["axis", "both"]


@dataclass(frozen=True)
class WindowRules:
    """How a block cuts a map of any size into windows.

    roll_first: the map is shifted before it is padded to whole windows, and not after.
    mask_value: what is added to the score of two tokens that only the shift brought together.
    stops: where the map is no longer than the window, the shift stops on that `axis`, on `both`, or (None) not at all.
    """

    window: Size
    shift: Size = (0, 0)
    roll_first: bool = False
    mask_value: float = -100.0
    stops: ShiftStop | None = None

    def shift_on(self, grid: Size) -> Size:
        """The shift on a map with this many rows and columns."""
        short = grid[0] <= self.window[0]
        narrow = grid[1] <= self.window[1]
        if self.stops == "both" and (short or narrow):
            return 0, 0
        if self.stops == "axis":
            return 0 if short else self.shift[0], 0 if narrow else self.shift[1]
        return self.shift


@dataclass(frozen=True)
class BiasRules:
    """Where a block's relative position bias comes from.

    source: a learned `table` with a row for each offset (V1), or a small `continuous` MLP of the offset (V2).
    table_resize: how a table is fitted to another window than it was trained with.
    pretrained_window: the window that the MLP's offsets are normalised by; 0 means the block's own.
    """

    source: Literal["table", "continuous"] = "table"
    table_resize: Literal["bicubic", "geometric"] = "bicubic"
    pretrained_window: int = 0

    @classmethod
    def of(cls, spec: Spec, stage: Stage) -> BiasRules:
        return cls("table" if spec.version == 1 else "continuous", spec.dialect.table_resize, stage.pretrained_window)


@dataclass(frozen=True)
class BlockRules:
    """Everything about a Swin block but its weights.

    norm_after: each LayerNorm is applied to its branch's output (V2), and not to its input (V1).
    cosine: scores are cosines times a learned scale for each head (V2), and not scaled dot products (V1).
    qk_scale: the factor on dot products; None means one over the square root of a head's width.
    """

    heads: int
    windows: WindowRules
    bias: BiasRules = BiasRules()
    norm_after: bool = False
    cosine: bool = False
    qk_scale: float | None = None
    activation: Activation = "gelu"
    attention_eps: float = 1e-5
    mlp_eps: float = 1e-5

    @classmethod
    def of(cls, spec: Spec, stage: Stage, windows: WindowRules) -> BlockRules:
        """The rules of a checkpoint's block."""
        return cls(
            heads=stage.heads,
            windows=windows,
            bias=BiasRules.of(spec, stage),
            norm_after=spec.version == 2,
            cosine=spec.version == 2,
            qk_scale=spec.qk_scale,
            activation=spec.activation,
            attention_eps=spec.eps,
            mlp_eps=spec.eps,
        )
