"""A scoring run's images and finished rows, kept in SQLite so that memory stays flat and a killed run can go on."""

from __future__ import annotations

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from swin_deploy.errors import InputError
from swin_deploy.serving.inputs import Item
from swin_deploy.serving.rows import Row

_SECONDS_BETWEEN_COMMITS = 0.5
# The lock is then held from the first write until the end, which keeps a second run out.
_SETUP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -256;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS done (key TEXT PRIMARY KEY, failed INTEGER, row TEXT);
COMMIT;
CREATE TEMP TABLE wanted (place INTEGER PRIMARY KEY, name TEXT, path BLOB, key TEXT, pending INTEGER);
PRAGMA temp.cache_size = -256;
"""


class Journal:
    """A row is reused only for the same `settings`, and for a file of the same path, size and time."""

    def __init__(self, connection: sqlite3.Connection, items: Iterable[Item], settings: str) -> None:
        self._sql = connection
        connection.executescript(_SETUP)
        connection.execute("DELETE FROM done WHERE failed")  # The cause may have passed.
        connection.executemany(
            "INSERT INTO wanted VALUES (NULL, ?, ?, ?, 1)",
            ((item.name, os.fsencode(item.path), _key(item, settings)) for item in items),
        )
        connection.execute(
            "UPDATE wanted SET pending = 0 WHERE EXISTS (SELECT 1 FROM done WHERE done.key = wanted.key)"
        )
        connection.commit()
        self.total, self.remaining = connection.execute("SELECT count(*), sum(pending) FROM wanted").fetchone()

    @property
    def holds_results(self) -> bool:
        """Of this run or of an earlier one."""
        return _holds_results(self._sql)

    def pending(self) -> Iterator[Item]:
        return (Item(name, os.fsdecode(path)) for name, path, _ in self._pending())

    def record(self, rows: Iterable[Row]) -> None:
        """`rows` are those of `pending`, in its order."""
        committed = 0.0
        try:
            for (_, _, key), row in zip(self._pending(), rows, strict=True):
                self._sql.execute(
                    "INSERT OR REPLACE INTO done VALUES (?, ?, ?)", (key, "error" in row, json.dumps(row))
                )
                if time.monotonic() - committed > _SECONDS_BETWEEN_COMMITS:
                    self._sql.commit()
                    committed = time.monotonic()
        finally:
            self._sql.commit()

    def rows(self) -> Iterator[Row]:
        found = self._sql.execute("SELECT row FROM wanted CROSS JOIN done USING (key) ORDER BY place")
        return (json.loads(row) for (row,) in found)

    def _pending(self) -> sqlite3.Cursor:
        return self._sql.execute("SELECT name, path, key FROM wanted WHERE pending ORDER BY place")


@contextmanager
def open_journal(path: Path | None, items: Iterable[Item], settings: str) -> Iterator[Journal]:
    """The file is removed once the block ends well, or if it holds nothing. With no path, nothing is kept."""
    try:
        with closing(sqlite3.connect(path or "", timeout=0)) as connection:
            finished = False
            try:
                yield Journal(connection, items, settings)
                finished = True
            finally:
                if path and (finished or not _holds_results(connection)):
                    path.unlink()
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise InputError(f"Another run is using {path}. Wait for it, or choose another --output.") from error
        raise InputError(
            f"Cannot keep the progress in {path or 'a temporary file'} ({error}). Check the folder and its free space, "
            "or remove that file to start again."
        ) from error


def _holds_results(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM done WHERE NOT failed").fetchone())


def _key(item: Item, settings: str) -> str:
    try:
        status = os.stat(item.path)
        stamp = (status.st_size, status.st_mtime_ns)
    except OSError:
        stamp = (0, 0)
    return hashlib.sha256(json.dumps([settings, item.name, os.path.abspath(item.path), stamp]).encode()).hexdigest()[
        :32
    ]
