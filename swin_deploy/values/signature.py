"""The input and outputs of a graph."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from swin_deploy.errors import InputError, first_line
from swin_deploy.values.options import Batch, InputType
from swin_deploy.values.sizes import SizeRange, size_text
from swin_deploy.values.spec import INPUT_NAME, Array, Size


@dataclass(frozen=True)
class Signature:
    """Shapes leave out the batch axis. Outputs are float32.

    With a range of `sizes`, `size` and the shapes are those at its OPT, and `trials` are the sizes that the gate runs.
    """

    input_type: InputType
    channels: int
    size: Size
    batch: Batch
    outputs: dict[str, tuple[int, ...]]
    sizes: SizeRange | None = None
    trials: tuple[Size, ...] = ()

    def at(self, size: Size | None) -> Signature:
        """For making inputs of one size that the graph takes. None means its own."""
        if size and size != self.size and not (self.sizes and size in self.sizes):
            raise self._wrong_size(size)
        return replace(self, size=size or self.size, sizes=None, trials=())

    def declared(self, name: str) -> tuple[int | None, ...]:
        """The shape of the input or of an output, with None for what follows the image."""
        shape = self.input_shape if name == INPUT_NAME else self.outputs[name]
        if not self.sizes or len(shape) != 3:
            return shape
        return (None, None, shape[2]) if name == INPUT_NAME and self.input_type == "uint8" else (shape[0], None, None)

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
        shape = self.declared(INPUT_NAME)
        sides = iter(("height", "width"))
        wanted = f"this bundle takes {self._layout} of shape (batch, {', '.join(str(n or next(sides)) for n in shape)})"
        try:
            array = np.asarray(pixel_values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{INPUT_NAME} is not one array ({first_line(error)}), and {wanted}.") from error
        if array.ndim != 4 or any(n not in (None, own) for n, own in zip(shape, array.shape[1:], strict=True)):
            raise InputError(
                f"{INPUT_NAME} has shape {array.shape}, but {wanted}. Reshape it, or export with another --size."
            )
        if (
            self.sizes
            and (size := array.shape[1:3] if self.input_type == "uint8" else array.shape[2:]) not in self.sizes
        ):
            raise self._wrong_size(size)
        return array

    def _wrong_size(self, size: tuple[int, ...]) -> InputError:
        taken = (
            f"{size_text(self.sizes.min)} to {size_text(self.sizes.max)}"
            if self.sizes
            else f"only {size_text(self.size)}"
        )
        return InputError(
            f"The size is {size[0]}x{size[1]}, and this bundle takes {taken}. "
            "Resize the image, or export with a --size range that includes it."
        )
