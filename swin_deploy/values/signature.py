"""The input and outputs of a graph."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from swin_deploy.errors import InputError, first_line
from swin_deploy.values.options import Batch, InputType
from swin_deploy.values.spec import INPUT_NAME, Array, Size


@dataclass(frozen=True)
class Signature:
    """Shapes leave out the batch axis. Outputs are float32."""

    input_type: InputType
    channels: int
    size: Size
    batch: Batch
    outputs: dict[str, tuple[int, ...]]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (*self.size, self.channels) if self.input_type == "uint8" else (self.channels, *self.size)

    def checked(self, pixel_values: object) -> Array:
        """The input as a contiguous array, or an error that says what the graph takes."""
        array, layout = self._array(pixel_values), self._layout
        if len(array) not in self.batch:
            raise InputError(
                f"The batch is {len(array)}, but this bundle was exported with --batch {self.batch}. "
                "Export it with a range that includes yours, such as --batch 1:8:32."
            )
        if array.dtype != self.input_type and not (array.dtype.kind == "f" and self.input_type == "float32"):
            raise InputError(f"{INPUT_NAME} is {array.dtype}. This bundle takes {layout} as {self.input_type}.")
        return np.ascontiguousarray(array, self.input_type)

    def filled(self, pixel_values: Array) -> Array:
        """Repeat rows until there are enough for the smallest batch."""
        array = self._array(pixel_values)
        return array[np.arange(self.batch.min) % len(array)] if 0 < len(array) < self.batch.min else array

    @property
    def _layout(self) -> str:
        return "NHWC pixels" if self.input_type == "uint8" else "normalised NCHW"

    def _array(self, pixel_values: object) -> Array:
        wanted = f"this bundle takes {self._layout} of shape (batch, {', '.join(map(str, self.input_shape))})"
        try:
            array = np.asarray(pixel_values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{INPUT_NAME} is not one array ({first_line(error)}), and {wanted}.") from error
        if array.shape[1:] != self.input_shape:
            raise InputError(
                f"{INPUT_NAME} has shape {array.shape}, but {wanted}. Reshape it, or export with another --size."
            )
        return array
