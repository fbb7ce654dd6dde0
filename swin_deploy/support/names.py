"""Finding a class or a file by its name: exactly if that is possible, and only then loosely."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Generic, TypeVar


def printable(name: str) -> str:
    """A file name need not be valid UTF-8, but a report must be."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def some_of(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if names[most:] else shown


T = TypeVar("T")


class Names(Generic[T]):
    """Values by their names. A name matches as it is, then in either Unicode form, then by each looser rule in turn.

    Each rule is applied to what the one before it gave.
    """

    def __init__(self, pairs: Iterable[tuple[str, T]], *looser: Callable[[str], str]) -> None:
        self._rules = (str, composed, *looser)
        self._tables: list[dict[str, list[T]]] = [defaultdict(list) for _ in self._rules]
        for name, value in pairs:
            for rule, table in zip(self._rules, self._tables, strict=True):
                name = rule(name)
                table[name].append(value)

    def find(self, name: str) -> list[T]:
        """The values that match by the strictest rule by which any does. More than one means an ambiguous name."""
        for rule, table in zip(self._rules, self._tables, strict=True):
            name = rule(name)
            if name in table:
                return table[name]
        return []


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and most other programs store the two as one character."""
    return unicodedata.normalize("NFC", name)


def path_endings(path: str) -> list[str]:
    """What a user's file may call the file at this path: the absolute path, and each shorter end of it."""
    parts = PurePath(os.path.abspath(path)).parts
    return [os.path.join(*parts[start:]) for start in range(len(parts))]


def spaced(name: str) -> str:
    return " ".join(name.replace("_", " ").split())


# The looser rules for the name of a class.
CLASS_RULES = (spaced, str.casefold)
