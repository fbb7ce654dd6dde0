"""Reads class names from a table with a header, such as an image tagger's list of tags."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence

_SEPARATORS = ",;\t|"
# A title, or Excel's "sep=", may come before the header.
_MOST_ROWS_ABOVE = 5
_NAME = re.compile(r"(name|label)s?")
_LONGER_NAME = re.compile(r".* (name|label)s?")
# pandas leaves the title of its index empty, and calls that column "Unnamed: 0" when it reads it again.
_ID = re.compile(r"|#|no\.?|n|unnamed: 0|(.* )?(\w*id|idx|index|number|num|class|label|key|order|target|position)")
_COUNT = re.compile(r"(.* )?(count|frequency|freq|total|support|weight|images|samples|instances)s?")
# The ids of a class that training ignores.
_IGNORED = ("-1", "255")

# A row's cells, with its line in the file.
_Row = tuple[int, list[str]]


def names_in_table(text: str) -> tuple[str, ...] | None:
    """The column of names in row order. None if there is no such table, or if it only pairs indices with names."""
    for separator in _SEPARATORS:
        rows = list(_rows(text, separator))
        for place, (_, header) in enumerate(rows[: _MOST_ROWS_ABOVE + 1]):
            titles = list(map(_plain, header))
            body = rows[place + 1 :]
            has_names = any(_NAME.fullmatch(title) or _LONGER_NAME.fullmatch(title) for title in titles)
            if has_names and any(titles[1:]) and _is_table(rows[:place], body, len(titles)):
                return _names(header, body)
    return None


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """Without the empty cells at the end, with which a spreadsheet pads its rows. One stays after a lone cell."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while len(cells) > 2 and not cells[-1]:
            cells.pop()
        if any(cells):
            yield reader.line_num, cells


def _plain(title: str) -> str:
    return re.sub(r"[_\s-]+|(?<=[a-z])(?=[A-Z])", " ", title).lower()


def _is_table(above: Sequence[_Row], body: Sequence[_Row], width: int) -> bool:
    """A plain list may have commas too, as in "label, recording label"."""
    fitting = sum(1 < len(cells) <= width for _, cells in body)
    return fitting > len(body) / 2 and all(sum(map(bool, cells)) < width for _, cells in above)


def _names(header: Sequence[str], body: Sequence[_Row]) -> tuple[str, ...] | None:
    columns = [[cells[place] if place < len(cells) else "" for _, cells in body] for place in range(len(header))]
    indices = [_as_indices(column, _plain(title)) for title, column in zip(header, columns, strict=True)]
    if len(header) == 2 and any(indices):
        return None
    for line, cells in body:
        if len(cells) > len(header):
            raise ValueError(f"line {line} has more cells than the header; put quotes around a name with a separator")
    chosen = _column_of_names(header, columns)
    for place, numbers in enumerate(indices):
        if place != chosen and numbers != sorted(numbers):
            raise ValueError(
                f"its column {header[place] or place + 1!r} gives the classes another order than the rows do; sort the "
                "rows by it if the model's outputs have that order, and otherwise delete that column"
            )
    for (line, _), name in zip(body, columns[chosen], strict=True):
        if not name:
            raise ValueError(f"line {line} has an empty {header[chosen]}, and each row must be a class")
        if "\n" in name:
            raise ValueError(f"the name that ends on line {line} has a line break, or a quote that is not closed")
    return tuple(columns[chosen])


def _column_of_names(header: Sequence[str], columns: Sequence[list[str]]) -> int:
    """Beside a column of names, one that is called "label" often holds numbers."""
    titles = list(map(_plain, header))
    exact, longer = ([i for i, title in enumerate(titles) if form.fullmatch(title)] for form in (_NAME, _LONGER_NAME))
    with_text = [place for place in exact + longer if not all(map(_is_whole_number, columns[place]))]
    first, *others = [place for place in exact if place in with_text] or with_text or exact + longer
    if others := [place for place in others if columns[place] != columns[first]]:
        raise ValueError(f"both {header[first]!r} and {header[others[0]]!r} could hold the names; keep one of them")
    return first


def _as_indices(column: Sequence[str], title: str) -> list[int]:
    """Empty unless the numbers are distinct, and small enough to count the classes. A database's ids are not.

    Under a title that is not an id's, none may be above the number of rows.
    """
    cells = [cell for cell in column if cell not in _IGNORED]
    if not cells or _COUNT.fullmatch(title) or not all(map(_is_whole_number, cells)):
        return []
    numbers = [int(float(cell)) for cell in cells]
    highest = 2 * len(numbers) if _ID.fullmatch(title) else len(column)
    return numbers if len(set(numbers)) == len(numbers) and max(numbers) <= highest else []


def _is_whole_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\d{1,18}(\.0+)?", cell))
