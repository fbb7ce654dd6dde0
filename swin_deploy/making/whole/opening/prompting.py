"""Giving a model that finds what a text names its tokenizer, and an example of its text inputs."""

from __future__ import annotations

import inspect
from dataclasses import replace

from swin_deploy.errors import InputError
from swin_deploy.making.options import GraphOptions
from swin_deploy.making.sources.adapters import takes_argument
from swin_deploy.making.whole.opening.hints import configs_of
from swin_deploy.making.whole.opening.loaded_module import LoadedModule
from swin_deploy.making.whole.opening.tokenizers import has_tokenizer, read_tokenizer_at
from swin_deploy.support.options import flag
from swin_deploy.tasks.prompts import TOKENS, encode_prompt

_USUAL_LENGTH = 32
# The gate needs some prompt where the user gave none.
_EXAMPLE = "a cat. a dog."


def with_prompt(loaded: LoadedModule, options: GraphOptions) -> LoadedModule:
    given = sorted(options.model_fields_set & {"prompt", "prompt_length", "tokenizer"})
    if loaded.own_inputs and "tokenizer" in given:  # It has made those.
        given.remove("tokenizer")
    if loaded.task != "detection" or not takes_argument(loaded.original, TOKENS):
        if given:
            raise InputError(f"{flag(given[0])} is for a detector that takes {TOKENS}, and this is not one. Remove it.")
        return loaded
    place = options.tokenizer or (loaded.folder if loaded.folder and has_tokenizer(loaded.folder) else None)
    loaded = replace(loaded, tokenizer=read_tokenizer_at(place) if place else None)
    if TOKENS in loaded.examples:
        if unused := [keyword for keyword in given if keyword != "tokenizer"]:
            raise InputError(f"The example inputs have {TOKENS}, so {flag(unused[0])} has no effect. Give one of them.")
        return loaded
    if not loaded.tokenizer:
        raise InputError(
            f"The model takes a prompt, and has no tokenizer beside it. Give --tokenizer, or {TOKENS} with "
            "--example-inputs."
        )
    text = _EXAMPLE if options.prompt is None else options.prompt
    rows = encode_prompt(loaded.tokenizer, text, None, warn=False)
    length = options.prompt_length or max(min(_USUAL_LENGTH, _longest(loaded)), rows[TOKENS].shape[1])
    shortest = None
    for asked in options.input_lengths or ():
        if asked.name in rows:
            if options.prompt_length:
                raise InputError("Both --prompt-length and --input-lengths give the prompt's length. Give one of them.")
            shortest = asked.min
            length = asked.max
    if length > _longest(loaded):
        raise InputError(f"The model reads {_longest(loaded)} tokens at most, not {length}. Shorten the prompt.")
    rows = encode_prompt(loaded.tokenizer, text, length, warn=options.prompt is not None, shortest=shortest)
    parameters = inspect.signature(loaded.original.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    examples = {name: row for name, row in rows.items() if takes_any or name in parameters}
    return replace(loaded, examples=examples | loaded.examples, prompt=text, needs_prompt=options.prompt is None)


def _longest(loaded: LoadedModule) -> int:
    stated = (getattr(config, "max_text_len", None) for config in configs_of(loaded.original))
    return next(filter(None, stated), 2**31)
