"""From a bundle and what the user asked for to a task, and the model's inputs for it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.errors import InputError
from swin_deploy.images.tiles import check_overlap
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.options import flag
from swin_deploy.tasks import TASKS
from swin_deploy.tasks.base import Task
from swin_deploy.tasks.options import ResultOptions
from swin_deploy.tasks.prompts import MASK, TOKENS, Phrase, encode_prompt, phrases_of


def task_for(
    manifest: Manifest,
    inputs: Arrays,
    tokenizer: str | None = None,
    prompt: str | None = None,
    threshold: float | None = None,
) -> Task[Any]:
    """The task for one image. `inputs` are the model's extra inputs, and `prompt` is the text that they came from."""
    decoding = manifest.decoding
    assert decoding
    phrases: tuple[Phrase, ...] = ()
    if decoding.form == "phrase-queries":
        ids = np.asarray(inputs[TOKENS])
        phrases = phrases_of(ids.reshape(-1, ids.shape[-1])[0], tokenizer, prompt)
    threshold = decoding.threshold if threshold is None else threshold
    return TASKS[manifest.task](decoding, manifest.labels, manifest.preprocessing, threshold, phrases)


def runs_in_tiles(manifest: Manifest, options: ResultOptions) -> bool:
    return options.tile or manifest.task == "image" or manifest.signature.takes_volumes


def tile_settings(manifest: Manifest, settings: Preprocessing) -> Preprocessing:
    """Those with which a tile is filled up. In a mirror image, a detector would find each object again."""
    if TASKS[manifest.task].is_dense:
        return settings
    return replace(settings, padding=settings.padding or "mean", mean=settings.fill or settings.mean)


def check_options(manifest: Manifest, options: ResultOptions) -> None:
    """Refuse an option that would have no effect on this bundle."""
    given = sorted(options.model_dump(exclude_defaults=True))
    if not manifest.decoding:
        if given:
            raise no_task(flag(given[0]))
        return
    task = TASKS[manifest.task]
    if (options.tile or options.overlap is not None) and task.why_no_tiles:
        raise InputError(f"The task {task.name} cannot run in tiles: {task.why_no_tiles}. Export with a larger --size.")
    if options.threshold is not None and not task.has_threshold:
        raise InputError(f"--threshold is for detections, and this bundle's task is {manifest.task}. Remove it.")
    if options.overlap is not None and not runs_in_tiles(manifest, options):
        raise InputError("--overlap is for tiles. Add --tile, or remove it.")
    check_overlap(options.overlap, manifest.signature)


def no_task(what: str) -> InputError:
    return InputError(f"{what} is for a bundle that gives masks, boxes or pictures. Export the model with --task.")


def prompted(manifest: Manifest, tokenizer: str | None, prompt: str | None, given: Arrays) -> tuple[Arrays, str | None]:
    """The extra inputs that the user gave, with those for their prompt; and the text of the prompt that will run."""
    decoding = manifest.decoding
    assert decoding
    ports = manifest.signature.inputs
    if prompt is None:
        if decoding.needs_prompt and TOKENS not in given:
            raise InputError("This model finds what a text names. Give --prompt, such as 'a cat. a dog.'")
        return given, None if TOKENS in given else decoding.prompt
    if decoding.form != "phrase-queries":
        raise InputError("This bundle's model takes no prompt. Remove --prompt.")
    if not tokenizer:
        raise InputError("This bundle has no tokenizer for --prompt. Export it again with --tokenizer.")
    if TOKENS in given:
        raise InputError(f"Both a prompt and {TOKENS} were given. Give one of them.")
    shortest = longest = ports[TOKENS].shape[-1]
    for length in manifest.signature.lengths:
        if TOKENS in dict(length.axes):
            shortest = length.min
            longest = length.max
    rows = encode_prompt(tokenizer, prompt, longest, shortest=shortest)
    if MASK not in ports and not rows[MASK].all():
        raise InputError(f"This bundle has no input {MASK}, so a prompt cannot be padded. Export it with --prompt.")
    return given | {name: row for name, row in rows.items() if name in ports}, prompt
