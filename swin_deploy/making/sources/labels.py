"""Reads class names from a user's file: JSON, a printed Python list or dict, a table, or lines of text.

A line may hold a class index beside the name. Numbers that are part of the names, as in "grade 1", are kept.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swin_deploy.making.sources.label_tables import names_in_table
from swin_deploy.support.textfiles import read_text

_INDEX = r"""["']?(?P<index>\d{1,9})(?:\.0+)?["']?"""
_COLUMN = r"\s*(?:[,;=|\t]|(?<!\d):|:(?!\d))\s*"
_LIST_MARK = r"[.)]\s+|\s+-\s+"
# An index and a name with a separator between them, as in "0,cat", "0. cat" or "cat: 0".
_SEPARATED_FORMS = (
    re.compile(rf"{_INDEX}(?:{_COLUMN}|{_LIST_MARK})(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?)(?:{_COLUMN}){_INDEX}"),
)
# With only a space between them, as in "0 cat" or "cat 0", the number could also be part of the name.
_SPACED_FORMS = (re.compile(rf"{_INDEX}\s+(?P<name>.+)"), re.compile(rf"(?P<name>.+?)\s+{_INDEX}"))
_NUMBER_COLUMN = re.compile(rf"(^|[,;\t]){_INDEX}[,;\t]|[,;\t][\d.eE+]+$")
_HEADER = re.compile(r"^[,;]|\b(id|idx|index|number|label|class|name|category)s?\b", re.IGNORECASE)
_LONGEST = 1000

# The lines that are not empty, each with its number in the file.
_Lines = list[tuple[int, str]]


def read_labels(path: Path) -> tuple[str, ...]:
    """Read one name from each line, with or without its index, or a list or map in JSON."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_text(path, _from_json)
    return read_text(path, lambda text: _from_text(text, is_csv=suffix == ".csv"))


def _from_text(text: str, is_csv: bool) -> tuple[str, ...]:
    if "\0" in text:
        raise ValueError("it holds NUL characters, so it is not UTF-8 text")
    if re.match(r"""\s*(\{\s*["'\d]|\[\s*["'])""", text):  # A printed dict or list.
        return _from_object(ast.literal_eval(text.strip()))
    lines = _numbered_lines(text, is_csv)
    if names := names_in_table(text) or _by_index(lines, _SEPARATED_FORMS) or _by_index(lines, _SPACED_FORMS):
        return names
    with_numbers = [line for _, line in lines if _NUMBER_COLUMN.search(line)]
    if len(with_numbers) > len(lines) / 2:
        raise ValueError("it has numbers in a column; add a header that calls the column of names 'name'")
    return tuple(_unquoted(line) if is_csv else line for _, line in lines)


def _numbered_lines(text: str, is_csv: bool) -> _Lines:
    lines = []
    for number, raw_line in enumerate(text.split("\n"), 1):
        # A spreadsheet pads its rows with empty cells.
        line = raw_line.rstrip(",; \t").strip() if is_csv else raw_line.strip()
        if len(line) > _LONGEST:
            raise ValueError(f"line {number} has more than {_LONGEST} characters, so it is not one name")
        if number == 1 and is_csv and re.fullmatch(r"sep=.?", line):
            continue  # It only tells Excel the separator.
        if line:
            lines.append((number, line))
    return lines


def _by_index(lines: _Lines, forms: Sequence[re.Pattern[str]]) -> tuple[str, ...] | None:
    """The names in the order of their indices, or None if the lines have none of these forms."""
    readings = set()
    failures = []
    for form in forms:
        try:
            if names := _read_form(lines, form):
                readings.add(names)
        except ValueError as error:
            failures.append(error)
    if len(readings) > 1:
        raise ValueError("either column could hold the indices; give a JSON list of the names")
    if readings:
        return readings.pop()
    if failures:
        raise failures[0]
    return None


def _read_form(lines: _Lines, form: re.Pattern[str]) -> tuple[str, ...] | None:
    """The names in the order of their indices, or None if most lines do not have this form."""
    header = ""
    if lines and _is_header(lines[0][1], form):
        header = lines[0][1]
        lines = lines[1:]
    matches = {number: form.fullmatch(line) for number, line in lines}
    pairs = [(int(match["index"]), _unquoted(match["name"])) for match in matches.values() if match]
    if not pairs or len(pairs) < len(lines) / 2:
        return None
    if form in _SPACED_FORMS and not _numbers_are_indices(pairs, len(lines)):
        return None
    for number, match in matches.items():
        if not match:
            raise ValueError(
                f"line {number} has no class index, but other lines do; add one or remove the line, or give a JSON "
                "list if the numbers are part of the names"
            )
    if len(titles := re.split(r"[,;\t]", header)) > 2:  # A third column would become part of every name.
        raise ValueError(f"its header has {len(titles)} columns; call that of the names 'name'")
    return _in_order(pairs)


def _is_header(line: str, form: re.Pattern[str]) -> bool:
    """Whether a first line holds column titles, such as "ClassId,SignName"."""
    is_entry = form.fullmatch(line) and line[0] not in ",;"
    if is_entry or not re.search(r"[\s,;]", line):
        return False
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", line)
    return bool(_HEADER.search(words))


def _numbers_are_indices(pairs: Sequence[tuple[int, str]], line_count: int) -> bool:
    """False for names that have a number in them, such as "grade 1" and "grade 2", or "Mazda 3" and "Model 3"."""
    if len({name.rstrip("s") for _, name in pairs}) == 1:
        return False
    numbers = sorted({index for index, _ in pairs})
    counts_from_one = numbers == list(range(1, line_count + 1))
    return counts_from_one or (numbers[0] == 0 and len(numbers) == line_count)


def _in_order(pairs: Sequence[tuple[int, str]]) -> tuple[str, ...]:
    names = dict(pairs)
    for index in range(len(pairs)):
        if index not in names:
            raise ValueError(f"its class indices do not count from 0 without gaps or repeats: {index} is missing")
    return tuple(names[index] for index in range(len(pairs)))


def _unquoted(name: str) -> str:
    """Remove the quotes around a CSV cell, inside which a quote is written twice."""
    name = name.strip()
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name)
    return quoted[2].replace(quoted[1] * 2, quoted[1]) if quoted else name


def _from_json(text: str) -> tuple[str, ...]:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(entries := dict(pairs)) < len(pairs):
            raise ValueError("one of its keys comes twice, so a class would be lost")
        return entries

    return _from_object(json.loads(text, object_pairs_hook=once_each))


def _from_object(names: Any) -> tuple[str, ...]:
    """Read a list of names, a map from index to name or the reverse, or a transformers config that holds one."""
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
