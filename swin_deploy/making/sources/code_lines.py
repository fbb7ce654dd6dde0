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
from typing import Any, NamedTuple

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
    asserts = in_torch_check or frame.f_lineno in _lines_of(frame.f_code.co_filename).asserting
    if asserts and not any(_catches(outer) for outer in frames[first:] if _is_model_code(outer)):
        return None
    return _line(frame, frame.f_lineno)


def asserting_line() -> CodeLine | None:
    """The running line of the user's own code, if it raises an error unless each of its tests comes out as it does."""
    line = running_line()
    return line if line and not line.in_library and line.number in _lines_of(line.file).strict else None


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
    return frame.f_lineno in _lines_of(frame.f_code.co_filename).catching


class _Lines(NamedTuple):
    """Those of a file that only decide whether to raise an error, and those whose errors are caught.

    `strict` has the asserting lines that can pass in only one way.
    """

    asserting: set[int]
    strict: set[int]
    catching: set[int]


def _lines_of(file: str) -> _Lines:
    linecache.checkcache(file)
    return _classified("".join(linecache.getlines(file)))


@functools.lru_cache(32)
def _classified(source: str) -> _Lines:
    lines = _Lines(set(), set(), set())
    asserting, strict, catching = lines
    try:
        tree = ast.parse(source)
    except SyntaxError:  # A notebook's cell may hold more than Python.
        return lines
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)):
            if not any(isinstance(inner, (ast.NamedExpr, ast.Return)) for inner in _own_nodes(node)):
                asserting.update(_span(node.test))
                if _passes_one_way(node.test, isinstance(node, ast.Assert)):
                    strict.update(_span(node.test))
        elif isinstance(node, ast.Expr) and ast.unparse(node).startswith("torch._assert("):
            asserting.update(_span(node))
        elif isinstance(node, ast.Try):
            if any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers):
                catching.update(line for statement in node.body for line in _span(statement))
        elif isinstance(node, ast.With) and "suppress(" in " ".join(map(ast.unparse, node.items)):
            catching.update(_span(node))
    return lines


def _passes_one_way(test: ast.expr, wanted: bool) -> bool:
    """Whether a test is `wanted` only if each comparison in it has one outcome. `a or b` is true in two ways."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _passes_one_way(test.operand, not wanted)
    if isinstance(test, ast.BoolOp):
        return isinstance(test.op, ast.And) == wanted and all(_passes_one_way(each, wanted) for each in test.values)
    if not isinstance(test, ast.Compare):
        return isinstance(test, (ast.BinOp, ast.Name))
    branches = (ast.In, ast.NotIn, ast.IfExp, ast.BoolOp)
    if any(
        isinstance(inner, branches) or isinstance(getattr(inner, "func", None), ast.Name) for inner in ast.walk(test)
    ):
        return False
    # Two shapes can differ in several ways, but a plain number is no shape.
    needs_difference = any(isinstance(op, ast.NotEq if wanted else ast.Eq) for op in test.ops)
    has_number = any(isinstance(side, ast.Constant) for side in (test.left, *test.comparators))
    return (wanted or len(test.ops) == 1) and (has_number or not needs_difference)


def _own_nodes(node: ast.Assert | ast.If) -> Iterator[ast.AST]:
    """Those of a test and of what runs when it holds."""
    for part in (node.test, *getattr(node, "body", ())):
        yield from ast.walk(part)


def _span(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
