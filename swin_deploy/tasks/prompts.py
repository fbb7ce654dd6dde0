"""From the text of a prompt to a model's inputs, and from those inputs to the phrases that name its boxes."""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from swin_deploy.errors import InputError, require
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.progress import log

TOKENS = "input_ids"
MASK = "attention_mask"
TYPES = "token_type_ids"
# BERT's numbers for padding, [CLS], [SEP], "." and "?". Grounding DINO's own code parts its phrases at these.
_SEPARATORS = frozenset({0, 101, 102, 1012, 1029})


@dataclass(frozen=True)
class Phrase:
    """One thing that a prompt names, and the positions of its tokens."""

    text: str
    tokens: slice


def encode_prompt(
    tokenizer_json: str, text: str, length: int | None, warn: bool = True, shortest: int | None = None
) -> Arrays:
    """A row of each of the model's text inputs, of at most this length. It is padded to that, or only to `shortest`."""
    if not _phrase_texts(text):
        raise InputError("The prompt names nothing. Give phrases with a full stop after each, such as 'a cat. a dog.'")
    tokenizer = _tokenizer(tokenizer_json)
    text = text.encode(errors="replace").decode().strip()
    encoded = tokenizer.encode(text if text.endswith((".", "?")) else f"{text}.")
    if warn and getattr(tokenizer.model, "unk_token", None) in encoded.tokens:
        log.warning("The tokenizer does not know a word of the prompt, so the model sees it as unknown.")
    padding = max((shortest or length or 0) - len(encoded.ids), 0)
    if length is not None and len(encoded.ids) > length:
        raise InputError(
            f"The prompt has {len(encoded.ids)} tokens, and the bundle takes {length}. "
            "Shorten it, or export with a larger --prompt-length or --input-lengths."
        )
    rows = {TOKENS: encoded.ids, MASK: encoded.attention_mask, TYPES: encoded.type_ids}
    return {name: np.pad(np.array(row, np.int64), (0, padding))[None] for name, row in rows.items()}


def phrases_of(ids: Array, tokenizer_json: str | None, text: str | None) -> tuple[Phrase, ...]:
    """Each is named as the user wrote it in `text`, or else by the tokenizer, or else by its position."""
    separators = set(_SEPARATORS)
    tokenizer = _tokenizer(tokenizer_json) if tokenizer_json else None
    if tokenizer:
        separators = {*tokenizer.encode(". ?").ids, 0}
    stretches = []
    start = 0
    for is_separator, group in itertools.groupby(ids.tolist(), key=separators.__contains__):
        stop = start + len(list(group))
        if not is_separator:
            stretches.append(slice(start, stop))
        start = stop
    if not stretches:
        raise InputError(f"{TOKENS} holds no phrase. Give a prompt that names something.")
    names = _phrase_texts(text or "")
    if len(names) != len(stretches):
        names = [tokenizer.decode(ids[own].tolist()) if tokenizer else str(i) for i, own in enumerate(stretches)]
    return tuple(map(Phrase, names, stretches))


def _phrase_texts(text: str) -> list[str]:
    return [" ".join(part.split()) for part in re.split(r"[.?]", text) if part.strip()]


@functools.lru_cache(4)
def _tokenizer(tokenizer_json: str) -> Any:
    tokenizer = require("tokenizers", "A prompt").Tokenizer.from_str(tokenizer_json)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
