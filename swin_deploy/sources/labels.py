"""Class names from a user's file."""

from __future__ import annotations

import json
from pathlib import Path

from swin_deploy.support.textfiles import read_text


def read_labels(path: Path) -> tuple[str, ...]:
    """Read one name a line, or a `.json` list, index-to-name map or name-to-index map."""
    return read_text(path, _from_json if path.suffix.lower() == ".json" else _from_lines)


def _from_lines(text: str) -> tuple[str, ...]:
    if "\0" in text:
        raise ValueError("it holds NUL characters, so it is not UTF-8 text")
    return tuple(name for line in text.split("\n") if (name := line.strip()))


def _from_json(text: str) -> tuple[str, ...]:
    names = json.loads(text)
    if isinstance(names, dict):
        names = names.get("id2label", names)
        if all(isinstance(index, int) for index in names.values()):
            names = {str(index): name for name, index in names.items()}
        if names.keys() != {str(index) for index in range(len(names))}:
            raise ValueError("its class indices do not count from 0 without gaps")
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it is neither a list of names nor a map between indices and names")
    return tuple(names)
