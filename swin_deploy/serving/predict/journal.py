"""The progress of a `predict` run, kept in SQLite so that memory stays flat and a killed run can resume."""

from __future__ import annotations

import hashlib
import json
import math
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from swin_deploy.errors import InputError
from swin_deploy.serving.predict.inputs import Item, check_folder_remains
from swin_deploy.serving.predict.rows import Row
from swin_deploy.serving.predict.saving import FINGERPRINTS, is_intact
from swin_deploy.serving.predict.scorer import Scored

_SECONDS_BETWEEN_COMMITS = 0.5
# `scored` holds the finished rows, and outlives a killed run. `wanted` lists this run's items in order, as JSON.
# In exclusive mode the lock is held from the first write until the end, which keeps a second run out.
_SETUP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -256;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS scored (key TEXT PRIMARY KEY, runtime TEXT, failed INTEGER, row TEXT);
COMMIT;
CREATE TEMP TABLE wanted (position INTEGER PRIMARY KEY, item TEXT, key TEXT, existed INTEGER, pending DEFAULT 1);
PRAGMA temp.cache_size = -256;
"""


class Journal:
    """The images that a run must score, and the rows that it or an earlier run has finished.

    A row is reused only for the same `settings` and runtime, and for a file with the same path, size, modification
    time and other inputs. A `resumable` journal stops the run if a folder of images disappears, so that its rows
    can be scored later.
    """

    def __init__(self, connection: sqlite3.Connection, items: Iterable[Item], settings: str, resumable: bool) -> None:
        self._sql = connection
        self._resumable = resumable
        connection.execute("DELETE FROM scored WHERE failed")  # Try them again, as the cause may be gone.
        entries = (_wanted_entry(item, settings) for item in items)
        connection.executemany("INSERT INTO wanted (item, key, existed) VALUES (?, ?, ?)", entries)
        connection.commit()
        (self.total,) = connection.execute("SELECT count(*) FROM wanted").fetchone()
        self.remaining = self.total

    @property
    def holds_results(self) -> bool:
        """Whether any image was scored without an error, by this run or an earlier one."""
        return _holds_results(self._sql)

    def sample(self, count: int) -> list[Item]:
        """At most `count` of the images, evenly spread."""
        return list(self._items(f"(position - 1) % {math.ceil(self.total / count)} = 0"))

    def other_runtimes(self, runtime: str) -> list[str]:
        """The runtimes, apart from this one, that scored any of the wanted images."""
        query = "SELECT DISTINCT runtime FROM wanted CROSS JOIN scored USING (key) WHERE runtime != ?"
        return [other for (other,) in self._sql.execute(query, (runtime,))]

    def items(self) -> Iterator[Item]:
        return self._items("TRUE")

    def names(self) -> list[str]:
        return [item.name for item in self.items()]

    def reuse_rows(self, runtime: str) -> None:
        """Mark as done the images that an earlier run scored on this runtime, if the files that it saved are intact."""
        self._sql.create_function("is_intact", 1, lambda row: is_intact(json.loads(row)))
        reused = self._sql.execute(
            "UPDATE wanted SET pending = 0 WHERE EXISTS "
            "(SELECT 1 FROM scored WHERE scored.key = wanted.key AND runtime = ? AND is_intact(row))",
            (runtime,),
        )
        self.remaining = self.total - reused.rowcount
        self._sql.commit()

    def pending(self) -> Iterator[Item]:
        """The images that are still to be scored, in order."""
        return self._items("pending")

    def record(self, results: Iterable[Scored]) -> None:
        """Store the results for the images of `pending`, which must come in the same order."""
        pending = self._sql.execute("SELECT item, key, existed FROM wanted WHERE pending ORDER BY position")
        last_commit = 0.0
        try:
            for (item, key, existed), (row, runtime) in zip(pending, results, strict=True):
                failed = "error" in row
                if failed and existed and self._resumable:
                    check_folder_remains(Item(*json.loads(item)).path)
                self._sql.execute(
                    "INSERT OR REPLACE INTO scored VALUES (?, ?, ?, ?)",
                    (key, runtime, failed, json.dumps(row, allow_nan=False)),
                )
                if time.monotonic() - last_commit > _SECONDS_BETWEEN_COMMITS:
                    self._sql.commit()
                    last_commit = time.monotonic()
        finally:
            pending.close()
            self._sql.commit()
        if self._resumable:
            # A folder that was being deleted still held some images when its first ones failed.
            for item in self._items("existed AND key IN (SELECT key FROM scored WHERE failed)"):
                check_folder_remains(item.path)

    def rows(self) -> Iterator[Row]:
        """The rows of the wanted images, in order."""
        found = self._sql.execute("SELECT row FROM wanted CROSS JOIN scored USING (key) ORDER BY position")
        for (text,) in found:
            row = json.loads(text)
            row.pop(FINGERPRINTS, None)
            yield row

    def _items(self, condition: str) -> Iterator[Item]:
        for (item,) in self._sql.execute(f"SELECT item FROM wanted WHERE {condition} ORDER BY position"):
            yield Item(*json.loads(item))


@contextmanager
def open_journal(path: Path | None, items: Iterable[Item], settings: str) -> Iterator[Journal]:
    """The file is deleted when the block succeeds, or if it holds no results. With no path, it is temporary."""
    try:
        with closing(sqlite3.connect(path or "", timeout=0)) as connection:
            is_journal = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'scored'").fetchone()
            if path and not is_journal and path.stat().st_size:
                raise InputError(f"The progress would take the place of {path}, which is another file. Move that.")
            connection.executescript(_SETUP)
            finished = False
            try:
                yield Journal(connection, items, settings, resumable=path is not None)
                finished = True
            finally:
                if path and (finished or not _holds_results(connection)):
                    path.unlink(missing_ok=True)
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise InputError(
                f"Another run is using {path}. Wait for it, or choose another --output or --save."
            ) from error
        raise InputError(
            f"Cannot save the progress in {path or 'a temporary file'} ({error}). If the disk is full, free some "
            "space and run the same command again. Otherwise check the folder, or remove that file to start again."
        ) from error


def _holds_results(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM scored WHERE NOT failed").fetchone())


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _wanted_entry(item: Item, settings: str) -> tuple[str, str, bool]:
    """The item, the key of the stored row, and whether the file exists now."""
    stamp = _stamp(item.path)
    identity = [settings, item.name, os.path.abspath(item.path), stamp, item.target, item.inputs]
    if item.trimap:
        identity += [os.path.abspath(item.trimap), _stamp(item.trimap)]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    return json.dumps(item), key, stamp is not None
