"""The one JSON document that a command prints with --json."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable
from typing import Any, TextIO

import click

_ROWS_IN_MEMORY_BYTES = 32 * 2**20


class JsonOutput:
    """The stream that the document goes to, and whether one has been printed there."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.printed = False

    @classmethod
    def current(cls) -> JsonOutput:
        """The output of the running command, or plain standard output if no command is running."""
        context = click.get_current_context(silent=True)
        found = context.find_object(cls) if context else None
        return found or cls(sys.stdout)

    def print(self, content: Any) -> None:
        text = _strict_json(content)
        self.printed = True
        click.echo(text, file=self._stream)

    def print_list(self, rows: Iterable[Any]) -> None:
        """Print a list that may not fit in memory.

        The rows wait in a temporary file until the last has come, so that a failure leaves no unfinished document.
        """
        with tempfile.SpooledTemporaryFile(_ROWS_IN_MEMORY_BYTES, "w+", encoding="ascii") as waiting:
            waiting.write("[")
            separator = ""
            for row in rows:
                indented_row = _strict_json([row]).removeprefix("[").removesuffix("\n]")
                waiting.write(separator + indented_row)
                separator = ","
            waiting.write("\n]\n" if separator else "]\n")
            waiting.seek(0)
            self.printed = True
            shutil.copyfileobj(waiting, self._stream)
            self._stream.flush()


def _strict_json(content: Any) -> str:
    """JSON has no NaN or Infinity, so each becomes null."""
    finite = json.loads(json.dumps(content), parse_constant=lambda constant: None)
    return json.dumps(finite, indent=1)
