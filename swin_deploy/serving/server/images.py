"""From one uploaded image to its row or its file."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any

from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError
from swin_deploy.images.encode import SUFFIXES
from swin_deploy.images.header import Header
from swin_deploy.images.limits import OverLimit, check_size
from swin_deploy.images.opening import WithTrimap, open_image
from swin_deploy.images.trimaps import no_trimap
from swin_deploy.images.volumes import read_volume
from swin_deploy.serving.predict.rows import Row, row_of, row_of_image
from swin_deploy.serving.predict.saving import write_overlay
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.batching import Batcher, as_row_error
from swin_deploy.serving.runners.finishing import Finished, Finisher
from swin_deploy.serving.server.limits import MIB, PIXEL_BYTES, Refusal, ServerLimits, WorkingMemory, too_large
from swin_deploy.serving.server.queries import MEDIA_TYPES, Query
from swin_deploy.serving.server.replies import Reply
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.result_size import MAX_RESULT_BYTES, check_result_size, result_bytes
from swin_deploy.tasks.setting_up import runs_in_tiles

WARNING_HEADER = "Swin-Deploy-Warning"


@dataclass(frozen=True)
class Upload:
    """An image file. `name` is only shown, and never opened."""

    name: str
    content: bytes
    trimap: bytes | None = None


def answer_image(runner: Runner, upload: Upload, query: Query, limits: ServerLimits, memory: WorkingMemory) -> Reply:
    manifest = runner.manifest
    finisher = Finisher(runner, query.preprocessing, query.options, query.inputs) if manifest.decoding else None
    batcher = finisher.batcher if finisher else Batcher(runner, query.preprocessing)
    header = _header(upload, manifest.signature, query.preprocessing)
    needed = _image_bytes(header, upload, manifest.signature, limits) if header else 0
    if header and finisher:
        in_tiles = runs_in_tiles(manifest, query.options)
        needed += _result_bytes(header, upload, finisher.task, manifest.signature, in_tiles, limits)

    if upload.trimap is not None and not manifest.preprocessing.trimap:
        raise no_trimap()
    images = [(upload.content if upload.trimap is None else WithTrimap(upload.content, upload.trimap), upload.name)]
    with memory.taken(needed), as_row_error(upload.name):
        if not finisher:
            manifest.check_inputs(query.inputs)
            (batch,) = batcher.run(images, runner.default_inputs | query.inputs)
            if batch.error:
                raise batch.error
            reply = Reply.of_json({"image": upload.name} | _checked(row_of(manifest, batch.outputs, 0, query.top)))
        else:
            (finished,) = finisher.run(images, keep_images=query.overlay)
            if finished.error:
                raise finished.error
            of_outputs = _checked(row_of_image(manifest, finished.outputs, query.top))
            if query.wants_file:
                reply = _file(finisher.task, finished, query)
            else:
                reply = Reply.of_json({"image": upload.name} | finished.result.to_dict() | of_outputs)
            finished.release()
    return _with_warnings(reply, batcher.warnings)


def _header(upload: Upload, signature: Signature, settings: Preprocessing) -> Header | None:
    """None for a file that cannot be opened, as decoding it will give the cause."""
    try:
        if signature.takes_volumes:  # It counts as an image with all its slices in one column.
            volume = read_volume(upload.content, upload.name, signature, settings)
            return Header((math.prod(volume.shape[:2]), volume.shape[2]), volume.shape[3], volume.dtype)
        with open_image(upload.content, signature.channels, False, upload.name) as (header, _):
            check_size(header, signature.channels)
            return header
    except OverLimit as error:
        raise too_large(f"The image {upload.name} is too large: {error}. Cut it into parts.") from error
    except Exception:
        return None


def _image_bytes(header: Header, upload: Upload, signature: Signature, limits: ServerLimits) -> int:
    pixel_bytes = max(max(header.bands, signature.channels) * header.dtype.itemsize, PIXEL_BYTES)
    most = limits.max_pixels * PIXEL_BYTES // pixel_bytes
    if math.prod(header.size) > most:
        height, width = header.size
        raise too_large(
            f"The image {upload.name} is {width}x{height}, and this server takes {most:,} pixels of its kind. "
            "Cut it into parts, or raise --max-pixels."
        )
    return math.prod(header.size) * pixel_bytes


def _result_bytes(
    header: Header, upload: Upload, task: Task[Any], signature: Signature, in_tiles: bool, limits: ServerLimits
) -> int:
    most_bytes = min(limits.max_result_mib * MIB, MAX_RESULT_BYTES)
    try:
        check_result_size(task, signature, header, upload.name, in_tiles, most_bytes)
    except InputError as error:
        raise too_large(str(error)) from error
    return result_bytes(task, signature, header, in_tiles)


def _checked(row: Row) -> Row:
    if "error" in row:
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, row["error"])
    return row


def _file(task: Task[Any], finished: Finished, query: Query) -> Reply:
    if query.overlay:
        file = io.BytesIO()
        write_overlay(task, finished, query.format, file)
        return Reply(file.getvalue(), MEDIA_TYPES[SUFFIXES[query.format or "png"]])
    suffix, *side_files = finished.result.files(query.format)
    reply = Reply(finished.result.to_bytes(query.format), MEDIA_TYPES[suffix])
    return _with_warnings(reply, ["This file lacks the image's position on the map."] if side_files else [])


def _with_warnings(reply: Reply, warnings: list[str]) -> Reply:
    if not warnings:
        return reply
    text = " ".join([reply.headers.get(WARNING_HEADER, ""), *warnings]).strip()
    return replace(reply, headers={WARNING_HEADER: text})
