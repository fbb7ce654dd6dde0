"""Class names from a user's file."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swin_deploy.support.textfiles import read_text

_INDEX = r"""["']?(?P<index>\d{1,9})(?:\.0+)?["']?"""
_COLUMN = r"\s*(?:[,;=|\t]|(?<!\d):|:(?!\d))\s*"
_FIRST, _LAST = "{index}(?:{gap})(?P<name>.+)", "(?P<name>.+?)(?:{gap}){index}"
# An index before or after the name, and whether more than a space parts the two.
_FORMS = [
    (re.compile(pattern.format(index=_INDEX, gap=gap)), gap != r"\s+")
    for pattern, gap in ((_FIRST, rf"{_COLUMN}|[.)]\s+|\s+-\s+"), (_LAST, _COLUMN), (_FIRST, r"\s+"), (_LAST, r"\s+"))
]
_HEADER = re.compile(r"^[,;]|\b(id|idx|index|number|label|class|name|category)s?\b", re.IGNORECASE)
_LONGEST = 1000
_AS_JSON = "or, if the numbers are part of the names, give a JSON list"


def read_labels(path: Path) -> tuple[str, ...]:
    """Read one name a line, with or without its index, or a list or map in JSON."""
    suffix = path.suffix.lower()
    return read_text(path, lambda text: _from_json(text) if suffix == ".json" else _from_text(text, suffix == ".csv"))


def _from_text(text: str, table: bool) -> tuple[str, ...]:
    if "\0" in text:
        raise ValueError("it holds NUL characters, so it is not UTF-8 text")
    if re.match(r"""\s*(\{\s*["'\d]|\[\s*["'])""", text):  # A printed dict or list.
        return _from_object(ast.literal_eval(text.strip()))
    # A spreadsheet pads its rows with empty cells.
    stripped = (line.rstrip(",; \t").strip() if table else line.strip() for line in text.split("\n"))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    if long := next((number for number, line in lines if len(line) > _LONGEST), None):
        raise ValueError(f"line {long} has more than {_LONGEST} characters, so it is not one name")
    failure = None
    for columns in (True, False):
        readings: set[tuple[str, ...] | None] = set()
        for form in (form for form, own in _FORMS if own == columns):
            try:
                readings |= {_indexed(lines, form, columns)} - {None}
            except ValueError as error:
                failure = failure or error
        if len(readings) > 1:
            raise ValueError("either column could hold the indices; give a JSON list of the names")
        if names := next(iter(readings), None):
            return names
        if failure:
            raise failure
    if 2 * sum(bool(re.search(rf"(^|[,;\t]){_INDEX}[,;\t]|[,;\t][\d.eE+]+$", line)) for _, line in lines) > len(lines):
        raise ValueError("it has numbers in a column; keep only a column of names and one of whole indices")
    return tuple(_unquoted(line) if table else line for _, line in lines)


def _indexed(lines: list[tuple[int, str]], form: re.Pattern[str], columns: bool) -> tuple[str, ...] | None:
    """The names by index if the lines have this form, or None if they have another."""
    if lines and (not form.fullmatch(first := lines[0][1]) or first[0] in ",;") and re.search(r"[\s,;]", first):
        lines = lines[bool(_HEADER.search(re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", first))) :]
    matches = {number: form.fullmatch(line) for number, line in lines}
    pairs = [(int(match["index"]), _unquoted(match["name"])) for match in matches.values() if match]
    if not columns:
        # "grade 1" and "grade 2", or "Mazda 3" and "Mazda 6", are names with a number in them.
        alike, numbers = len({name.rstrip("s") for _, name in pairs}) == 1, sorted({index for index, _ in pairs})
        counts = numbers == list(range(1, len(lines) + 1)) or (numbers[:1] == [0] and len(numbers) == len(lines))
        if alike or not counts:
            return None
    if not pairs or 2 * len(pairs) < len(lines):
        return None
    if bare := next((number for number, match in matches.items() if not match), None):
        raise ValueError(f"line {bare} has no class index and others have; add it {_AS_JSON}")
    return _in_order(pairs)


def _in_order(pairs: Sequence[tuple[int, str]]) -> tuple[str, ...]:
    names = dict(pairs)
    if (absent := next((index for index in range(len(pairs)) if index not in names), None)) is not None:
        raise ValueError(f"its class indices do not count from 0 without gaps or repeats: {absent} is missing")
    return tuple(names[index] for index in range(len(pairs)))


def _unquoted(name: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name := name.strip())
    return quoted[2].replace(quoted[1] * 2, quoted[1]) if quoted else name


def _from_json(text: str) -> tuple[str, ...]:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(entries := dict(pairs)) < len(pairs):
            raise ValueError("one of its keys comes twice, so a class would be lost")
        return entries

    return _from_object(json.loads(text, object_pairs_hook=once_each))


def _from_object(names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = next((names[key] for key in ("id2label", "label2id") if isinstance(names.get(key), dict)), names)
        # imagenet_class_index.json has a synset before each name.
        entries = [(key, value[-1] if isinstance(value, list) and value else value) for key, value in names.items()]
        for pairs in (entries, [(value, key) for key, value in entries]):
            if all(re.fullmatch(r"\d{1,9}", str(index)) and isinstance(name, str) for index, name in pairs):
                return _in_order([(int(index), name) for index, name in pairs])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it is neither a list of names nor a map between indices and names")
    return tuple(names)
