"""Videos and volumes, as NumPy arrays or .npy files. Their own libraries read every other format."""

from __future__ import annotations

import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.sizes import size_text
from swin_deploy.errors import InputError, first_line
from swin_deploy.images.decode import Source
from swin_deploy.images.preprocess import on_scale_of_255, size_of
from swin_deploy.support.arrays import Array, Size


def read_volume(source: Source, name: object, signature: Signature, settings: Preprocessing) -> Array:
    """[slices, rows, columns, channels] in the type that it has. A file stays on the disk until a part is cut out."""
    try:
        volume = _with_channels_last(_array(source), signature)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read the volume {name} ({first_line(error)}). Replace or remove it.") from error
    if volume.dtype.kind not in "uif":
        raise InputError(f"{name} holds {volume.dtype}. Save it as float32.")
    if signature.input_type == "uint8" and volume.dtype != np.uint8:
        raise InputError(
            f"{name} holds {volume.dtype}, and this bundle takes bytes. Export without --input-type uint8."
        )
    if volume.dtype.kind != "f" and volume.dtype not in (np.uint8, np.uint16) and not settings.full_scale:
        raise InputError(
            f"{name} holds {volume.dtype}, which does not say what value means 1. Save it as float32, scaled as in "
            "training, or give --full-scale."
        )
    return volume


def whole_volume(volume: Array, name: object, size: Size, settings: Preprocessing) -> Array:
    """The voxels of a volume that has the input's size, on a scale of 0 to 255."""
    if size_of(volume) != size:
        raise InputError(
            f"{name} is {size_text(size_of(volume))}, and this bundle takes {size_text(size)}. Resample it first. "
            "Only a segmenter's results can be made in tiles."
        )
    return on_scale_of_255(volume, settings)


def _array(source: Source) -> Array:
    if isinstance(source, np.ndarray):
        return source
    if isinstance(source, Path) and source.suffix.lower() == ".npy":
        return np.lib.format.open_memmap(source, mode="r")
    if isinstance(source, bytes) and source.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(source))
    raise ValueError("this bundle takes volumes or videos, as .npy files")


def _with_channels_last(array: Array, signature: Signature) -> Array:
    channels = signature.channels
    if signature.stacked:
        if array.shape == (*signature.size, channels):
            return array
        planes = replace(signature, input_type="float32").input_shape
        if array.shape != planes:
            raise ValueError(f"its shape {array.shape} is neither {planes} nor {(*signature.size, channels)}")
        return np.moveaxis(array, -3, -1)
    if not array.size or array.ndim not in (3, 4):
        raise ValueError(f"its shape {array.shape} is not that of one volume")
    if array.ndim == 3 and channels == 1:
        return array[..., None]
    if array.ndim == 3 or channels not in (len(array), array.shape[-1]):
        raise ValueError(f"its shape {array.shape} has no first or last axis for the model's {channels} channels")
    if len(array) == array.shape[-1]:
        raise ValueError(f"either end of its shape {array.shape} could be the channels; pass it to `run`")
    return array if array.shape[-1] == channels else np.moveaxis(array, 0, -1)
