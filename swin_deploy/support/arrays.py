"""The names of array and size types."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
# Rows and columns, or for a video or a volume slices, rows and columns.
Size = tuple[int, ...]
