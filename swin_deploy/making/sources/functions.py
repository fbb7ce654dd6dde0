"""Calls the function that a user names as `package.module:function` or `file.py:function`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from swin_deploy.errors import InputError, first_line

_NAME = re.compile(r"(?!hf[-_]hub:)(.+\.py|[^\W\d][\w.]*):([^\W\d]\w*)")


def names_function(source: object) -> bool:
    """Whether a source has the form `module:function`, and is not the name of an existing file."""
    return isinstance(source, str) and bool(_NAME.fullmatch(source)) and not os.path.exists(source)


def call_function(source: str) -> tuple[nn.Module, Callable[[Any], Any] | None]:
    """Call the function. Returns the user's module, and their transform if the function returned one."""
    place, _, name = source.rpartition(":")
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for the results.
            result = getattr(_imported(place), name)()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{source} failed{_failing_line(error, place)} ({type(error).__name__}: {first_line(error)}). "
            "Check that the function runs when it is called with no arguments."
        ) from error
    module, transform = result if isinstance(result, (tuple, list)) and len(result) == 2 else (result, None)
    if not isinstance(module, nn.Module) or not (transform is None or callable(transform)):
        raise InputError(f"{source} returned a {type(result).__name__}. Return an nn.Module, or (module, transform).")
    return module, transform


def _failing_line(error: BaseException, place: str) -> str:
    """Such as " at line 7 of model.py": the last line of the user's own file in the traceback, if there is one."""
    names = re.split(r"[./\\]", place)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).stem in names:
            return f" at line {frame.lineno} of {Path(frame.filename).name}"
    return ""


def _imported(place: str) -> ModuleType:
    """Import a file or a module. As in Python itself, its own imports are found beside it or in the current folder."""
    file = Path(place).expanduser().resolve() if place.endswith(".py") else None
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    if not file:
        return importlib.import_module(place)
    spec = importlib.util.spec_from_file_location(f"swin_deploy_user_{file.stem}", file)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
