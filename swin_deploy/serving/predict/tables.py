"""Writing rows as JSON Lines, CSV or Parquet."""

from __future__ import annotations

import csv
import importlib.util
import itertools
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.errors import InputError, require
from swin_deploy.serving.predict import geojson
from swin_deploy.serving.predict.coco_panoptic import PANOPTIC_START
from swin_deploy.serving.predict.rows import Row, result_columns, summary_names, vector_names
from swin_deploy.tasks import TASKS

Writer = Callable[[Path, Iterable[Row], Manifest, int], None]

# Text that a spreadsheet would run as a formula, or that already starts with the escaping apostrophe.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n']")
# A spreadsheet would change these into numbers or dates. A short whole number looks the same either way.
_NUMERAL = re.compile(r"(?!(0|[1-9]\d{0,10})$)[\d.][\d\s.,/:%eE+\-]*$")
_ROW_GROUP = 1024
_FIRST_CHARACTERS = 2**16


def writer_for(path: Path) -> Writer:
    """The writer for a file's suffix. A missing package is reported now, before any image is scored."""
    if not (writer := _WRITERS.get(path.suffix.lower())):
        raise InputError(
            f"--output {path} must end in one of {', '.join(_WRITERS)}. Rename it. "
            "COCO's .json is for detections and segments, and .geojson for detections."
        )
    if writer is _parquet and not importlib.util.find_spec("pyarrow"):
        require("pyarrow", "Parquet")
    return writer


def holds_other_data(path: Path, manifest: Manifest) -> bool:
    """Whether a file is a table or a JSON object that `predict` does not write, as true labels and annotations are."""
    suffix = path.suffix.lower()
    if suffix == geojson.SUFFIX:
        return not geojson.is_ours(path)
    if suffix == ".parquet":
        with suppress(ValueError, OSError), path.open("rb") as file:
            return require("pyarrow.parquet", "Parquet", "pyarrow").read_schema(file).names[:2] != ["image", "error"]
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as text:
        start = text.read(_FIRST_CHARACTERS).strip()
    if suffix == ".csv":
        return bool(re.search(r"[,;\t\n]", start)) and not start.startswith('"image","error"')
    keys = re.match(r'\{"image": "(?:[^"\\]|\\.)*", "([^"]*)"', start)
    own = ("error", "classes", "outputs", "embedding", *vector_names(manifest))
    own += tuple(key for task in TASKS.values() for key in task.columns)
    return start.startswith("{") and not start.startswith(PANOPTIC_START) and not (keys and keys[1] in own)


def _json_lines(path: Path, rows: Iterable[Row], manifest: Manifest, top: int) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def _csv(path: Path, rows: Iterable[Row], manifest: Manifest, top: int) -> None:
    classes = manifest.signature.outputs[manifest.scores][0] if manifest.scores else 0
    if manifest.task == "regression":
        class_fields = ["label", "index", "value"]
    else:
        class_fields = ["label", "index", "probability", "logit"]
        classes = min(top, classes)
    vectors = vector_names(manifest)
    columns = ["image", "error"]
    columns += [f"{field}_{rank}" for rank in range(1, classes + 1) for field in class_fields]
    results = result_columns(manifest)
    for key, kind in results.items():
        columns += [f"{key}_{field}" for field in kind] if isinstance(kind, dict) else [key]
    columns += vectors
    columns += [f"{name}_{field}" for name in summary_names(manifest) for field in ("shape", "mean", "std")]
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        for row in rows:
            cells = [row["image"], row.get("error")]
            cells += [entry[field] for entry in row.get("classes", ()) for field in class_fields]
            for key, kind in results.items():
                cells += [row.get(key, {}).get(field) for field in kind] if isinstance(kind, dict) else [row.get(key)]
            cells += [row.get(name) for name in vectors]
            cells += [value for summary in row.get("outputs", {}).values() for value in summary.values()]
            cells += [None] * (len(columns) - len(cells))  # An error row has no results.
            writer.writerow(map(_cell, cells))


def _cell(value: Any) -> Any:
    """A list becomes JSON. Text that a spreadsheet would run or convert, even in quotes, gets an apostrophe."""
    if isinstance(value, list):
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    if isinstance(value, str) and (_FORMULA.match(value) or _NUMERAL.match(value)):
        return f"'{value}"
    return value


def _parquet(path: Path, rows: Iterable[Row], manifest: Manifest, top: int) -> None:
    pa = require("pyarrow", "Parquet")
    parquet = require("pyarrow.parquet", "Parquet", "pyarrow")
    columns = {"image": pa.string(), "error": pa.string()}
    if manifest.scores:
        entry = [("index", pa.int32()), ("label", pa.string()), ("probability", pa.float32()), ("logit", pa.float32())]
        if manifest.task == "regression":
            entry.append(("value", pa.float32()))
        columns["classes"] = pa.list_(pa.struct(entry))
    columns |= {key: _arrow_type(pa, kind) for key, kind in result_columns(manifest).items()}
    if names := summary_names(manifest):
        summary = pa.struct([("shape", pa.list_(pa.int64())), ("mean", pa.float64()), ("std", pa.float64())])
        columns["outputs"] = pa.struct([(name, summary) for name in names])
    schema = pa.schema(columns | dict.fromkeys(vector_names(manifest), pa.list_(pa.float32())))
    remaining = iter(rows)
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(remaining, _ROW_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def _arrow_type(pa: Any, kind: Any) -> Any:
    if isinstance(kind, list):
        return pa.list_(_arrow_type(pa, kind[0]))
    if isinstance(kind, dict):
        return pa.struct([(key, _arrow_type(pa, inner)) for key, inner in kind.items()])
    return {int: pa.int32(), float: pa.float64(), str: pa.string()}[kind]


_WRITERS: dict[str, Writer] = {".jsonl": _json_lines, ".ndjson": _json_lines, ".csv": _csv, ".parquet": _parquet}
