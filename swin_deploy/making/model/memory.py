"""How much memory an export needs, known before the slow steps start."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from swin_deploy.errors import InputError
from swin_deploy.exporters.graph import check_fits_one_file
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.support.arrays import Size
from swin_deploy.support.hardware import memory_limit
from swin_deploy.support.progress import log

# These were fitted to measured exports and then rounded down, so that what could succeed is not refused.
_LIBRARY_BYTES = 0.6e9
_GRAPH_COPIES = 3
_INNER_COPIES = 3
_RESULT_COPIES = 30
_EAGER_COPIES = 2
_NOTABLE_BYTES = 2e9
_NOTABLE_GRAPH_BYTES = 5e7


@dataclass(frozen=True)
class Footprint:
    """A model's size in bytes: that of its FP32 graph, and the working memory that each image of a batch takes."""

    graph: float
    per_image: float

    @classmethod
    def of(cls, submodules: Iterable[tuple[Submodule, Size]], other_weights: float, eager_peak: float = 0) -> Footprint:
        """Each submodule has its largest grid. `eager_peak` is the most that one image took in PyTorch."""
        graph = other_weights
        inner = 0
        result = 0
        for submodule, grid in submodules:
            graph += submodule.graph_bytes
            inner = max(inner, submodule.largest_tensor_bytes(grid))
            result = max(result, 4 * math.prod(submodule.grid_after(grid)) * submodule.widths[1])
        return cls(graph, max(_INNER_COPIES * inner + _RESULT_COPIES * result, _EAGER_COPIES * eager_peak))

    def needed(self, rows: int) -> float:
        """The memory that an export takes if it runs batches of this many images."""
        return _LIBRARY_BYTES + _GRAPH_COPIES * self.graph + rows * self.per_image

    def largest_eager_peak(self, rows: int) -> float:
        """The most that one image's tensors may take in PyTorch, if batches of this many are to fit."""
        return (memory_limit() - self.needed(0)) / rows / _EAGER_COPIES

    def check(self, rows: int, limit: float | None = None) -> None:
        """Refuse an export that cannot fit in one ONNX file or in this machine's memory."""
        check_fits_one_file(self.graph)
        limit = limit or memory_limit()
        if self.needed(rows) > limit:
            flags = "--batch or --size" if rows > 1 else "--size"
            if self.graph > _NOTABLE_GRAPH_BYTES:
                flags += ", a smaller model or, for a checkpoint, a smaller --window"
            raise InputError(f"{self._estimate(rows)}, and there are {limit / 1e9:.1f} GB. Use a smaller {flags}.")

    def announce(self, rows: int) -> None:
        if self.needed(rows) > _NOTABLE_BYTES:
            log.warning("%s.", self._estimate(rows))

    def _estimate(self, rows: int) -> str:
        estimate = f"This export needs at least {self.needed(rows) / 1e9:.1f} GB of memory"
        if self.graph > _NOTABLE_GRAPH_BYTES:
            estimate += f", for a graph of {self.graph / 1e9:.2f} GB"
        return estimate
