"""`--stuff`: the classes that have no instances, such as sky, and so are one segment in an image."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from swin_deploy.bundle.guesses import Guess
from swin_deploy.errors import InputError
from swin_deploy.making.whole.opening.loaded_module import LoadedModule
from swin_deploy.support.names import CLASS_RULES, Names


def with_stuff(loaded: LoadedModule, given: Sequence[str] | None) -> LoadedModule:
    """For a module whose outputs have been read. `given` wins over what its files state."""
    decoding = loaded.decoding
    if loaded.task != "panoptic" or not decoding:
        if given is not None:
            raise InputError("--stuff is for --task panoptic. Add that, or remove it.")
        return loaded
    if given is None and loaded.stuff is None:
        guess = Guess("every class has instances, so no segments are fused (--stuff)", "display")
        return replace(loaded, guesses=(*loaded.guesses, guess))
    stuff = loaded.stuff or ()
    if given is not None:
        stuff = tuple(sorted({index for entry in given for index in _classes(entry, loaded.labels, decoding.classes)}))
    return replace(loaded, decoding=replace(decoding, stuff=stuff))


def _classes(entry: str, labels: Sequence[str], count: int) -> Iterable[int]:
    if named := Names(((label, index) for index, label in enumerate(labels)), *CLASS_RULES).find(entry):
        return named
    if entry == "none":
        return ()
    ends = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", entry)
    if not ends or not int(ends[1]) <= int(ends[2] or ends[1]) < count:
        raise InputError(
            f"--stuff names {entry!r}, which is no class of this model. Give labels, indices from 0 to {count - 1}, "
            f"or ranges such as 0-{count - 1}."
        )
    return range(int(ends[1]), int(ends[2] or ends[1]) + 1)
