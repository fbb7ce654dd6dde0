"""Finding the line of the model's code that is running, and reading what it does with a value."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from types import FrameType
from typing import Any

LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
# A function that names one of these has its own path for tracing.
_TRACING_TESTS = {"_is_tracing", "is_tracing"}


@dataclass(frozen=True)
class CodeLine:
    """A line of a model's code. `in_library` means that it is in an installed package, which users cannot edit."""

    file: str
    number: int
    namespace: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def in_library(self) -> bool:
        return self.file.startswith(LIBRARY_FOLDERS)

    def __str__(self) -> str:
        return f"line {self.number} of {PureWindowsPath(self.file).name}"


def deciding_line() -> CodeLine | None:
    """The line of the model that is taking a value into Python, or None if a graph can do without that value.

    A graph can do without an assertion, unless something catches its failure.
    """
    frames = list(_frames())
    first = next((index for index, frame in enumerate(frames) if _is_model_code(frame)), None)
    if first is None:
        return None
    frame = frames[first]
    if _package(frame) == "torchvision" and not _TRACING_TESTS.isdisjoint(frame.f_code.co_names):
        return None  # torchvision's detectors test a size to pick the faster of two equal ways, but not when traced.
    in_torch_check = any(inner.f_code.co_name.startswith(("_check", "_assert")) for inner in frames[:first])
    asserts = in_torch_check or frame.f_lineno in _lines_of(frame.f_code.co_filename)[0]
    if asserts and not any(_catches(outer) for outer in frames[first:] if _is_model_code(outer)):
        return None
    return _line(frame, frame.f_lineno)


def errors_are_caught() -> bool:
    """Whether the user's own code would catch an error of the running call, and go on."""
    return any(_catches(frame) for frame in _frames() if _is_model_code(frame) and not _line(frame, 0).in_library)


def running_line() -> CodeLine | None:
    """The innermost line of the model's code that is running."""
    return next((_line(frame, frame.f_lineno) for frame in _frames() if _is_model_code(frame)), None)


def failing_line(error: BaseException) -> CodeLine | None:
    """The innermost line of the model's code in a traceback."""
    lines = [(frame, number) for frame, number in traceback.walk_tb(error.__traceback__) if _is_model_code(frame)]
    return _line(*lines[-1]) if lines else None


def _frames() -> Iterator[FrameType]:
    """From the innermost outwards, as far as our call of the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == "call" and _package(frame) == "swin_deploy"):
        yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_model_code(frame: FrameType) -> bool:
    return _package(frame) not in ("torch", "numpy", "swin_deploy", "contextlib", "copy")


def _line(frame: FrameType, number: int) -> CodeLine:
    return CodeLine(frame.f_code.co_filename, number, frame.f_globals)


def _catches(frame: FrameType) -> bool:
    return frame.f_lineno in _lines_of(frame.f_code.co_filename)[1]


def _lines_of(file: str) -> tuple[set[int], set[int]]:
    """The lines that only decide whether to raise an error, and the lines whose errors are caught."""
    linecache.checkcache(file)
    return _classified("".join(linecache.getlines(file)))


@functools.lru_cache(32)
def _classified(source: str) -> tuple[set[int], set[int]]:
    asserting: set[int] = set()
    catching: set[int] = set()
    try:
        tree = ast.parse(source)
    except SyntaxError:  # A notebook's cell may hold more than Python.
        return asserting, catching
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)):
            if not any(isinstance(inner, (ast.NamedExpr, ast.Return)) for inner in _own_nodes(node)):
                asserting.update(_span(node.test))
        elif isinstance(node, ast.Expr) and ast.unparse(node).startswith("torch._assert("):
            asserting.update(_span(node))
        elif isinstance(node, ast.Try):
            if any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers):
                catching.update(line for statement in node.body for line in _span(statement))
        elif isinstance(node, ast.With) and "suppress(" in " ".join(map(ast.unparse, node.items)):
            catching.update(_span(node))
    return asserting, catching


def _own_nodes(node: ast.Assert | ast.If) -> Iterator[ast.AST]:
    """Those of a test and of what runs when it holds."""
    for part in (node.test, *getattr(node, "body", ())):
        yield from ast.walk(part)


def _span(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
