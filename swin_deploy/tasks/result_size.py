"""The largest result that is made. A small file can hold a huge image, and an upscaler multiplies it."""

from __future__ import annotations

import math
from typing import Any

from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError
from swin_deploy.images.header import Header
from swin_deploy.images.limits import MAX_SIDE
from swin_deploy.tasks.base import Task

MAX_RESULT_PIXELS = 2**29
MAX_RESULT_BYTES = 2**31
_FLOAT = 4


def check_result_size(
    task: Task[Any],
    signature: Signature,
    header: Header,
    name: object,
    in_tiles: bool,
    most_bytes: int = MAX_RESULT_BYTES,
) -> None:
    """Refuse an image whose result would pass a limit."""
    if task.name == "detection":
        return
    height, width = (_scale(task, signature) * side for side in header.size)
    needed = result_bytes(task, signature, header, in_tiles)
    if height * width > MAX_RESULT_PIXELS or max(height, width) > MAX_SIDE or needed > most_bytes:
        raise InputError(
            f"The image {name} is too large: its result would be {width}x{height}, and would need "
            f"{math.ceil(needed / 2**20):,} MiB. The limits are {MAX_RESULT_PIXELS:,} pixels, {MAX_SIDE:,} on a side "
            f"and {most_bytes // 2**20:,} MiB. Cut it into parts."
        )


def result_bytes(task: Task[Any], signature: Signature, header: Header, in_tiles: bool) -> int:
    """The memory for an image's result, with the row of tiles that is being blended."""
    if task.name == "detection":
        return 0
    scale = _scale(task, signature)
    planes = task.decoding.classes if task.name in ("image", "regions") else 1
    pixel_bytes = _FLOAT if task.name in ("depth", "matte") else max(planes, 2)
    if task.name == "panoptic":  # Each pixel's query, its segment, and the colours of its file.
        pixel_bytes = 2 + 2 + 3
    if task.name == "image":
        pixel_bytes = (planes + 1 if header.has_alpha else planes) * header.dtype.itemsize
    # A PNG may state after its pixels that it is turned, so either side may be the width.
    short, long = sorted(scale * side for side in header.size)
    needed = short * long * pixel_bytes
    if in_tiles or task.name == "instances":  # An object's mask has up to a run for each of the graph's rows.
        needed += min(short, scale * signature.size[0]) * long * planes * _FLOAT
    return needed


def _scale(task: Task[Any], signature: Signature) -> int:
    if task.name != "image":
        return 1
    columns = signature.outputs[task.decoding.outputs["map"]][-1]
    return round(1 / task.decoding.cover.stride) if task.decoding.cover else columns // signature.size[-1]
