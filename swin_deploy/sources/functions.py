"""Calling the function that a user names as `package.module:function` or `file.py:function`."""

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
    return isinstance(source, str) and bool(_NAME.fullmatch(source)) and not os.path.exists(source)


def call_function(source: str) -> tuple[nn.Module, Callable[[Any], Any] | None]:
    """The user's module, and their transform if they return one."""
    place, _, name = source.rpartition(":")
    try:
        with redirect_stdout(sys.stderr):  # Standard output may be owed to a JSON document.
            result = getattr(_imported(place), name)()
    except (Exception, SystemExit) as error:
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).stem in re.split(r"[./\\]", place)
        ]
        where = f" at line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else ""
        raise InputError(
            f"{source} failed{where} ({type(error).__name__}: {first_line(error)}). "
            "It must be a function that takes no arguments."
        ) from error
    module, transform = result if isinstance(result, (tuple, list)) and len(result) == 2 else (result, None)
    if not isinstance(module, nn.Module) or not (transform is None or callable(transform)):
        raise InputError(f"{source} returned a {type(result).__name__}. Return an nn.Module, or (module, transform).")
    return module, transform


def _imported(place: str) -> ModuleType:
    """As Python itself would, this looks for further imports beside a file, or else in the current folder."""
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
