"""Writing rows as JSON Lines, CSV or Parquet."""

from __future__ import annotations

import csv
import importlib.util
import itertools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.errors import InputError, require
from swin_deploy.serving.rows import Row, summary_names, vector_names

Writer = Callable[[Path, Iterable[Row], Manifest, int], None]

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n']")
# A spreadsheet would change these into numbers or dates. A short whole number looks the same either way.
_NUMERAL = re.compile(r"(?!(0|[1-9]\d{0,10})$)[\d.][\d\s.,/:%eE+\-]*$")
_ROW_GROUP = 1024


def writer_for(path: Path) -> Writer:
    """By the suffix. It fails now for whatever would fail at the end."""
    if not (writer := _WRITERS.get(path.suffix.lower())):
        raise InputError(f"--output {path} must end in one of {', '.join(_WRITERS)}. Rename it.")
    if writer is _parquet and not importlib.util.find_spec("pyarrow"):
        require("pyarrow", "Parquet")
    return writer


def _json_lines(path: Path, rows: Iterable[Row], manifest: Manifest, top: int) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _csv(path: Path, rows: Iterable[Row], manifest: Manifest, top: int) -> None:
    fields = (
        ("label", "index", "value") if manifest.task == "regression" else ("label", "index", "probability", "logit")
    )
    count = manifest.signature.outputs[manifest.scores][0] if manifest.scores else 0
    ranks = range(1, 1 + (count if manifest.task == "regression" else min(top, count)))
    vectors = vector_names(manifest)
    columns = ["image", "error", *(f"{field}_{rank}" for rank in ranks for field in fields), *vectors]
    columns += [f"{name}_{field}" for name in summary_names(manifest) for field in ("shape", "mean", "std")]
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        for row in rows:
            cells = [
                row["image"],
                row.get("error"),
                *(entry[key] for entry in row.get("classes", ()) for key in fields),
            ]
            cells += [row.get(name) for name in vectors]
            cells += [value for summary in row.get("outputs", {}).values() for value in summary.values()]
            writer.writerow(map(_cell, cells + [None] * (len(columns) - len(cells))))


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, even in quotes, so that gets an apostrophe."""
    if isinstance(value, list):
        return json.dumps(value, separators=(",", ":"))
    return f"'{value}" if isinstance(value, str) and (_FORMULA.match(value) or _NUMERAL.match(value)) else value


def _parquet(path: Path, rows: Iterable[Row], manifest: Manifest, top: int) -> None:
    pa, parquet = require("pyarrow", "Parquet"), require("pyarrow.parquet", "Parquet", "pyarrow")
    columns = {"image": pa.string(), "error": pa.string()}
    if manifest.scores:
        numbers = ("probability", "logit", *["value"] * (manifest.task == "regression"))
        entry = [("index", pa.int32()), ("label", pa.string()), *((name, pa.float32()) for name in numbers)]
        columns["classes"] = pa.list_(pa.struct(entry))
    if names := summary_names(manifest):
        summary = pa.struct([("shape", pa.list_(pa.int64())), ("mean", pa.float64()), ("std", pa.float64())])
        columns["outputs"] = pa.struct([(name, summary) for name in names])
    schema = pa.schema(columns | dict.fromkeys(vector_names(manifest), pa.list_(pa.float32())))
    remaining = iter(rows)
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(remaining, _ROW_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


_WRITERS: dict[str, Writer] = {".jsonl": _json_lines, ".ndjson": _json_lines, ".csv": _csv, ".parquet": _parquet}
