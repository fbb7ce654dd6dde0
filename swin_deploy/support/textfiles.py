"""Reading the text files that users hand us, and writing the files that they ask for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from swin_deploy.errors import InputError, first_line
from swin_deploy.support.replacing import check_writable, inherit_access

T = TypeVar("T")

MAX_TEXT_BYTES = 32 * 2**20


def read_text(path: Path, parse: Callable[[str], T]) -> T:
    """Parse a UTF-8 file. Whatever goes wrong becomes an error that names the file."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB. Check the path.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        return parse(text)
    except Exception as error:
        mark = getattr(error, "problem_mark", None)  # YAML tells the place only in later lines of its message.
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else first_line(error)
        raise InputError(f"Cannot parse {path}: {cause}. Mend or replace it.") from error


def write_file(path: Path, content: bytes) -> None:
    """Write a file whole or not at all."""
    with replaced(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replaced(path: Path) -> Iterator[Path]:
    """Where to write what then replaces `path` in one step."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            yield path
            return
        target = path.resolve()
        check_writable(target)
        partial = target.with_name(f".{target.name}.partial")
        partial.touch()
        if target.exists():
            inherit_access(target, partial)
        try:
            yield partial
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
