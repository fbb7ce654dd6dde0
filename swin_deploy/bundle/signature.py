"""The input and outputs of a graph."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from swin_deploy.bundle.lengths import Length
from swin_deploy.bundle.sizes import SizeRange, size_text
from swin_deploy.errors import InputError, first_line
from swin_deploy.support.arrays import Array, Arrays, Size

Output = Literal["logits", "features", "embedding", "model"]
InputType = Literal["float32", "uint8"]


@dataclass(frozen=True)
class Batch:
    """The range of batch sizes that a graph accepts. `opt` is the one to tune for."""

    min: int = 1
    opt: int = 1
    max: int = 1

    @property
    def fixed(self) -> bool:
        return self.min == self.max

    def __contains__(self, rows: int) -> bool:
        return self.min <= rows <= self.max

    def __str__(self) -> str:
        return str(self.min) if self.fixed else f"{self.min}:{self.opt}:{self.max}"


INPUT_NAME = "pixel_values"

# A batch of `bulk` images has at most this many pixels, unless the bundle's OPT batch has more.
_BULK_PIXELS = 2**19
_BULK_IMAGES = 8


@dataclass(frozen=True)
class Port:
    """The type and shape of one input or output.

    shape: without the batch axis. None stands for a length that follows the image's size or content,
        or the length of another input.
    batched: whether it has a batch axis, with one row for each image.
    after_choice: it depends on a selection (a top-k, an argmax or a threshold), where rounding can tip a near tie.
    """

    dtype: str
    shape: tuple[int | None, ...]
    batched: bool = True
    after_choice: bool = False


@dataclass(frozen=True)
class Signature:
    """What a graph takes and gives. Shapes leave out the batch axis.

    sizes: the range of image sizes, if it takes more than one. `size` and the shapes are then those at OPT.
    trials: the sizes of the range at which the gate runs it.
    inputs: its inputs besides the image.
    ports: the outputs that come from traced nodes. Any other output is float32, with a row for each image.
    mixes_images: an image's result may depend on the others in its batch.
    lengths: the lengths of `inputs` that vary.
    looped: the batches that a runner takes, one image at a time, where each image has its own number of results.
        The graph's own `batch` is then 1.
    stacked: the input is a stack of pictures, as from six cameras. Its channels come before the last two sides.
    """

    input_type: InputType
    channels: int
    size: Size
    batch: Batch
    outputs: dict[str, tuple[int, ...]]
    sizes: SizeRange | None = None
    trials: tuple[Size, ...] = ()
    inputs: dict[str, Port] = field(default_factory=dict)
    ports: dict[str, Port] = field(default_factory=dict)
    mixes_images: bool = False
    lengths: tuple[Length, ...] = ()
    looped: Batch | None = None
    stacked: bool = False

    @classmethod
    def without_outputs(cls, input_type: InputType, channels: int, size: Size | SizeRange, batch: Batch) -> Signature:
        if isinstance(size, SizeRange):
            return cls(input_type, channels, size.opt, batch, {}, size)
        return cls(input_type, channels, size, batch, {})

    @property
    def whole(self) -> bool:
        """Whether the graph is a model's own forward pass."""
        return bool(self.ports)

    @property
    def takes_volumes(self) -> bool:
        """Whether the input has more than two axes besides its channels, as a video and a stack do too."""
        return len(self.size) > 2

    @property
    def channel_axis(self) -> int:
        """That of one normalised input, without the batch axis."""
        return len(self.size) - 2 if self.stacked else 0

    @property
    def one_size(self) -> bool:
        """Whether no length of any input varies, but for the batch."""
        return not self.sizes and not self.lengths

    @property
    def one_shape(self) -> bool:
        return self.one_size and self.batch.fixed

    @property
    def holds_batch(self) -> bool:
        """Whether nodes may depend on the batch size. Traced nodes can, and ours never do."""
        return bool(self.ports)

    @property
    def least_rows(self) -> int:
        """The smallest batch that the nodes can run, once the declared shapes allow it."""
        return self.batch.min if self.holds_batch else 1

    @property
    def smallest_size(self) -> Size:
        return self.sizes.min if self.sizes else self.size

    @property
    def largest_size(self) -> Size:
        return self.sizes.max if self.sizes else self.size

    @property
    def bulk(self) -> int:
        """A batch for many images: enough to share each fetch of a weight, and small enough in memory."""
        affordable = min(_BULK_IMAGES, _BULK_PIXELS // math.prod(self.size))
        return min(max(affordable, self.batch.min, self.batch.opt), self.batch.max)

    @property
    def kinds(self) -> tuple[Output, ...]:
        """What `--outputs` was."""
        if self.whole:
            return ("model",)
        names: dict[Output, str] = {"logits": "logits", "features": "stage1", "embedding": "embedding"}
        return tuple(kind for kind, name in names.items() if name in self.outputs)

    def free_axis_names(self, name: str) -> list[str]:
        """What the graph calls each length of an input or an output that is not fixed."""
        if name == INPUT_NAME:
            return ["height", "width"]
        if name in self.inputs:
            names = {axis: length.name for length in self.lengths for own, axis in length.axes if own == name}
            return [names[axis] for axis in sorted(names)]
        if name in self.ports:
            return [f"{name}_{axis}" for axis in range(len(self.ports[name].shape))]
        return [f"{name}_height", f"{name}_width"]

    def by_image(self, outputs: Arrays, count: int) -> Arrays:
        """Each output with a row for each of the first `count` images. One with no batch axis is a single row."""
        return {
            name: outputs[name][:count] if self.port(name).batched else outputs[name][None] for name in self.outputs
        }

    def of_image(self, outputs: Arrays, row: int) -> Arrays:
        """The outputs for one image of a batch, with no batch axis."""
        return {name: output[row] if self.port(name).batched else output for name, output in outputs.items()}

    def is_ragged(self, name: str) -> bool:
        """Whether an output's shape may differ between two images of one size, as a list of detections does."""
        port = self.port(name)
        return None in port.shape and (self.one_size or not port.batched)

    def check_related(self, given: Collection[str], fixed: Collection[str]) -> None:
        """Refuse only some of the `fixed` inputs that share their first length, as a prompt's tokens and mask do."""
        for name in fixed:
            length = self.inputs[name].shape[:1]
            if name not in given or length in ((), (1,)):
                continue
            if missing := [other for other in fixed if self.inputs[other].shape[:1] == length and other not in given]:
                raise InputError(
                    f"{name} was given without {', '.join(missing)}, so the model would get the value stored for "
                    "that. Give them together."
                )

    def port(self, name: str) -> Port:
        """Any input or output."""
        if found := self.inputs.get(name) or self.ports.get(name):
            return found
        return Port(self.input_type if name == INPUT_NAME else "float32", self.declared(name))

    def at(self, size: Size | None) -> Signature:
        """For making inputs of one size that the graph takes. None means its own."""
        if size and size != self.size and not (self.sizes and size in self.sizes):
            raise self._wrong_size(size)
        return replace(self, size=size or self.size, sizes=None, trials=())

    def declared(self, name: str) -> tuple[int | None, ...]:
        """The shape of the input or of an output, with None for what follows the image."""
        if found := self.inputs.get(name) or self.ports.get(name):
            return found.shape
        shape = self.input_shape if name == INPUT_NAME else self.outputs[name]
        if not self.sizes or len(shape) != 3:
            return shape
        return (None, None, shape[2]) if name == INPUT_NAME and self.input_type == "uint8" else (shape[0], None, None)

    @property
    def input_shape(self) -> tuple[int, ...]:
        axis = len(self.size) if self.input_type == "uint8" else self.channel_axis
        return (*self.size[:axis], self.channels, *self.size[axis:])

    def checked(self, pixel_values: object) -> Array:
        """The input as a contiguous array, or an error that says what the graph takes."""
        array = self._array(pixel_values)
        if len(array) not in self.batch:
            raise InputError(
                f"The batch is {len(array)}, but this bundle was exported with --batch {self.batch}. "
                "Export it with a range that includes yours, such as --batch 1:8:32."
            )
        if array.dtype != self.input_type and not (array.dtype.kind == "f" and self.input_type == "float32"):
            raise InputError(f"{INPUT_NAME} is {array.dtype}. This bundle takes {self._layout} as {self.input_type}.")
        return np.ascontiguousarray(array, self.input_type)

    def feeds(self, pixel_values: object, others: Mapping[str, object]) -> Arrays:
        """Every input, checked."""
        feeds = {INPUT_NAME: self.checked(pixel_values)}
        if others.keys() != self.inputs.keys():
            raise InputError(
                f"This bundle takes {', '.join([INPUT_NAME, *self.inputs])}, and was given "
                f"{', '.join([INPUT_NAME, *others])}. Pass each input but the first by its name."
            )
        shapes = self.input_shapes(feeds[INPUT_NAME].shape, [_given_length(length, others) for length in self.lengths])
        for name, port in self.inputs.items():
            array = np.asarray(others[name])
            shape = shapes[name]
            fits = array.dtype.kind in "biuf" and array.shape == shape
            feeds[name] = np.asarray(array, port.dtype, order="C") if fits else array
            if not fits or (feeds[name].dtype.kind != "f" and not np.array_equal(feeds[name], array)):
                raise InputError(
                    f"{name} is {array.dtype} of shape {array.shape}, but this bundle takes {port.dtype} of shape "
                    f"{shape}. Pad or convert it, or export with other example inputs or with --input-lengths."
                )
        return feeds

    def input_shapes(self, image: tuple[int, ...], lengths: Sequence[int] = ()) -> dict[str, tuple[int, ...]]:
        """The full shape of every input, given that of the image and each of `self.lengths`, or else their OPT."""
        shapes = {INPUT_NAME: image}
        for name, port in self.inputs.items():
            shape = tuple(length or 0 for length in port.shape)
            shapes[name] = (image[0], *shape) if port.batched else shape
        for length, own in zip(self.lengths, lengths or [each.opt for each in self.lengths], strict=True):
            for name, axis in length.axes:
                shapes[name] = (*shapes[name][:axis], own, *shapes[name][axis + 1 :])
        return shapes

    def repeated(self, others: Arrays, rows: int) -> Arrays:
        """The inputs besides the image, with the rows of those that are batched repeated to make this many."""
        result = dict(others)
        for name, array in others.items():
            if name in self.inputs and self.inputs[name].batched and np.ndim(array):
                result[name] = repeat_rows(np.asarray(array), rows)
        return result

    def with_least_rows(self, batch: Array) -> Array:
        """A batch of images, with its rows repeated if it has fewer than `least_rows`."""
        return repeat_rows(batch, max(len(batch), self.least_rows))

    def filled(self, pixel_values: Array) -> Array:
        """Repeat rows until there are enough for the smallest batch."""
        array = self._array(pixel_values)
        return repeat_rows(array, self.batch.min) if 0 < len(array) < self.batch.min else array

    @property
    def _layout(self) -> str:
        if self.stacked:
            return "stacks of HWC pixels" if self.input_type == "uint8" else "stacks of normalised CHW"
        sides = "DHW" if self.takes_volumes else "HW"
        return f"N{sides}C pixels" if self.input_type == "uint8" else f"normalised NC{sides}"

    def _array(self, pixel_values: object) -> Array:
        shape = self.declared(INPUT_NAME)
        sides = iter(("height", "width"))
        wanted = f"this bundle takes {self._layout} of shape (batch, {', '.join(str(n or next(sides)) for n in shape)})"
        try:
            array = np.asarray(pixel_values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{INPUT_NAME} is not one array ({first_line(error)}), and {wanted}.") from error
        if array.ndim != len(shape) + 1 or any(
            n not in (None, own) for n, own in zip(shape, array.shape[1:], strict=True)
        ):
            raise InputError(
                f"{INPUT_NAME} has shape {array.shape}, but {wanted}. Reshape it, or export with another --size."
            )
        size = array.shape[1:3] if self.input_type == "uint8" else array.shape[2:]
        if self.sizes and size not in self.sizes:
            raise self._wrong_size(size)
        return array

    def _wrong_size(self, size: tuple[int, ...]) -> InputError:
        taken = f"only {size_text(self.size)}"
        if self.sizes:
            taken = f"{size_text(self.sizes.min)} to {size_text(self.sizes.max)}{self.sizes.rule}"
        remedy = "Resize the image, or export with a --size range that includes it."
        if self.sizes and self.sizes.rule:
            remedy = "Pad or resize the image, as `preprocess` and `predict` do."
        return InputError(f"The size is {size_text(size)}, and this bundle takes {taken}. {remedy}")


def _given_length(length: Length, inputs: Mapping[str, Any]) -> int:
    name, axis = length.axes[0]
    shape = np.shape(inputs[name])
    if len(shape) <= axis:
        return length.opt  # The check of its whole shape will fail.
    if not length.min <= shape[axis] <= length.max:
        raise InputError(
            f"{name} has the length {shape[axis]}, and this bundle takes {length}. "
            "Pad or shorten it, or export with other --input-lengths."
        )
    return shape[axis]


def repeat_rows(array: Array, rows: int) -> Array:
    """The array's rows in turn, until there are this many."""
    return array if len(array) == rows else array[np.arange(rows) % len(array)]
