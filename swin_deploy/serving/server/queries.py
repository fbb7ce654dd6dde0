"""What a request to /predict asks for, from its parameters and its Accept header."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from pydantic import PositiveInt

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError, first_line
from swin_deploy.images.encode import Format
from swin_deploy.serving.predict.given import checked_values
from swin_deploy.serving.server.limits import Refusal
from swin_deploy.serving.server.replies import BINARY, JSON
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.options import Options, option
from swin_deploy.tasks import TASKS
from swin_deploy.tasks.options import Reading, ResultOptions
from swin_deploy.tasks.setting_up import check_options, no_task

# The media type of each kind of file.
MEDIA_TYPES = {".png": "image/png", ".jpg": "image/jpeg", ".webp": "image/webp", ".tif": "image/tiff", ".npy": BINARY}
_LOSSY: dict[str, Format] = {"image/jpeg": "jpeg", "image/webp": "webp"}
_QUALITY = re.compile(r";\s*q=(\d?\.?\d+)")


class AnswerOptions(Options):
    """What the answer holds."""

    top: PositiveInt = option("N", "How many classes to give.", 5)
    overlay: bool = option(None, "Answer with the photograph, with the result drawn on it.", False)
    format: Format | None = option(None, "Answer with a file in this format.")


GROUPS = (AnswerOptions, ResultOptions, Reading)


@dataclass(frozen=True)
class Query:
    """`inputs` are the model's inputs besides the image. Unless `wants_file`, the answer is the image's row."""

    options: ResultOptions
    preprocessing: Preprocessing
    inputs: Arrays
    top: int
    wants_file: bool
    overlay: bool
    format: Format | None


def parameter_names(manifest: Manifest) -> list[str]:
    return [*(name for group in GROUPS for name in group.model_fields), *manifest.signature.inputs]


def read_query(manifest: Manifest, parameters: Iterable[tuple[str, str]], accept: str) -> Query:
    known = parameter_names(manifest)
    given: dict[str, Any] = {}
    for name, text in parameters:
        if name not in known:
            raise InputError(f"There is no parameter {name!r}. Choose from {', '.join(known)}.")
        if name in given:
            raise InputError(f"The parameter {name} is given twice. Give it once.")
        given[name] = text
    inputs = _inputs({name: given.pop(name) for name in manifest.signature.inputs if name in given}, manifest)
    answer = AnswerOptions.take(given)
    options = ResultOptions.take(given)
    check_options(manifest, options)
    preprocessing = Reading.take(given).applied(manifest)

    task = TASKS[manifest.task] if manifest.decoding else None
    if not task and (answer.overlay or answer.format):
        raise no_task("An answer as a file")
    if answer.overlay and (manifest.task == "image" or manifest.signature.takes_volumes):
        raise InputError("overlay draws masks and boxes on a photograph, which does not suit this bundle. Remove it.")
    overlay = answer.overlay or bool(task and not task.is_dense)  # A detector has no other file.
    offered = [JSON] if not task else [JSON, *MEDIA_TYPES.values()]
    if task and not (overlay or task.may_be_lossy):
        offered = [media_type for media_type in offered if media_type not in _LOSSY]
        if answer.format in _LOSSY.values():
            raise InputError(f"{answer.format} would change the values of this result. Ask for it with overlay=true.")
    chosen = JSON if answer.format else _preferred(accept, offered)
    wants_file = chosen != JSON or answer.overlay or bool(answer.format)
    format = answer.format or _LOSSY.get(chosen)
    return Query(options, preprocessing, inputs, answer.top, wants_file, overlay and wants_file, format)


def _inputs(texts: dict[str, str], manifest: Manifest) -> Arrays:
    if not texts:
        return {}
    try:
        return checked_values({name: json.loads(text) for name, text in texts.items()}, manifest.signature)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"Cannot read {', '.join(texts)} ({first_line(error)}). Give each as JSON, such as [61, 0.4]."
        ) from error


def _preferred(accept: str, offered: list[str]) -> str:
    """The offered type that an Accept header ranks highest. Among equals, a named type comes before a wildcard."""
    ranked = []
    for place, entry in enumerate(accept.lower().split(",") if accept.strip() else ["*/*"]):
        quality = float(stated[1]) if (stated := _QUALITY.search(entry)) else 1
        wanted = entry.partition(";")[0].strip()
        matching = [each for each in offered if wanted in (each, "*/*", each.partition("/")[0] + "/*")]
        if matching and quality:
            ranked.append((-quality, wanted.count("*"), place, matching[0]))
    if not ranked:
        raise Refusal(HTTPStatus.NOT_ACCEPTABLE, f"This bundle answers with {', '.join(offered)}. Accept one of them.")
    return min(ranked)[-1]
