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
from swin_deploy.serving.predict.job import Scored
from swin_deploy.serving.predict.rows import Row
from swin_deploy.serving.predict.saving import FINGERPRINTS, is_intact

_SECONDS_BETWEEN_COMMITS = 0.5
# `scored` holds the finished rows, and outlives a killed run. `wanted` lists this run's images in order.
# In exclusive mode the lock is held from the first write until the end, which keeps a second run out.
_SETUP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -256;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS scored (key TEXT PRIMARY KEY, runtime TEXT, failed INTEGER, row TEXT);
COMMIT;
CREATE TEMP TABLE wanted (
    position INTEGER PRIMARY KEY, name TEXT, path BLOB, target BLOB, inputs TEXT, key TEXT, existed INTEGER,
    pending INTEGER DEFAULT 1
);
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
        connection.executemany(
            "INSERT INTO wanted (name, path, target, inputs, key, existed) VALUES (?, ?, ?, ?, ?, ?)",
            (_wanted_entry(item, settings) for item in items),
        )
        connection.commit()
        (self.total,) = connection.execute("SELECT count(*) FROM wanted").fetchone()
        self.remaining = self.total

    @property
    def holds_results(self) -> bool:
        """Whether any image was scored without an error, by this run or an earlier one."""
        return _holds_results(self._sql)

    def sample(self, count: int) -> list[Item]:
        """At most `count` of the images, evenly spread."""
        stride = math.ceil(self.total / count)
        found = self._sql.execute("SELECT name, path FROM wanted WHERE (position - 1) % ? = 0", (stride,))
        return [Item(name, os.fsdecode(path)) for name, path in found]

    def other_runtimes(self, runtime: str) -> list[str]:
        """The runtimes, apart from this one, that scored any of the wanted images."""
        query = "SELECT DISTINCT runtime FROM wanted CROSS JOIN scored USING (key) WHERE runtime != ?"
        return [other for (other,) in self._sql.execute(query, (runtime,))]

    def names(self) -> list[str]:
        return [name for (name,) in self._sql.execute("SELECT name FROM wanted ORDER BY position")]

    def reuse_rows(self, runtime: str) -> None:
        """Mark as done the images that an earlier run scored on this runtime, if the files that it saved are intact."""

        def is_saved(target: bytes, row: str) -> bool:
            return not target or is_intact(os.fsdecode(target), json.loads(row))

        self._sql.create_function("is_saved", 2, is_saved)
        reused = self._sql.execute(
            "UPDATE wanted SET pending = 0 WHERE EXISTS "
            "(SELECT 1 FROM scored WHERE scored.key = wanted.key AND runtime = ? AND is_saved(target, row))",
            (runtime,),
        )
        self.remaining = self.total - reused.rowcount
        self._sql.commit()

    def pending(self) -> Iterator[Item]:
        """The images that are still to be scored, in order."""
        query = "SELECT name, path, target, inputs FROM wanted WHERE pending ORDER BY position"
        for name, path, target, inputs in self._sql.execute(query):
            yield Item(name, os.fsdecode(path), os.fsdecode(target) or None, inputs=inputs)

    def record(self, results: Iterable[Scored]) -> None:
        """Store the results for the images of `pending`, which must come in the same order."""
        pending = self._sql.execute("SELECT path, key, existed FROM wanted WHERE pending ORDER BY position")
        last_commit = 0.0
        try:
            for (path, key, existed), (row, runtime) in zip(pending, results, strict=True):
                failed = "error" in row
                if failed and existed and self._resumable:
                    check_folder_remains(os.fsdecode(path))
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
            query = "SELECT path FROM wanted CROSS JOIN scored USING (key) WHERE failed AND existed"
            for (path,) in self._sql.execute(query):
                check_folder_remains(os.fsdecode(path))

    def rows(self) -> Iterator[Row]:
        """The rows of the wanted images, in order."""
        found = self._sql.execute("SELECT row FROM wanted CROSS JOIN scored USING (key) ORDER BY position")
        for (text,) in found:
            row = json.loads(text)
            row.pop(FINGERPRINTS, None)
            yield row


@contextmanager
def open_journal(path: Path | None, items: Iterable[Item], settings: str) -> Iterator[Journal]:
    """The file is deleted when the block succeeds, or if it holds no results. With no path, it is temporary."""
    try:
        with closing(sqlite3.connect(path or "", timeout=0)) as connection:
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


def _wanted_entry(item: Item, settings: str) -> tuple[str, bytes, bytes, str | None, str, bool]:
    """The name, the path, the target, the inputs, the key of the stored row, and whether the file exists now."""
    try:
        status = os.stat(item.path)
        stamp = (status.st_size, status.st_mtime_ns)
    except OSError:
        stamp = None
    identity = [settings, item.name, os.path.abspath(item.path), stamp, item.target, item.inputs]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    return item.name, os.fsencode(item.path), os.fsencode(item.target or ""), item.inputs, key, stamp is not None
