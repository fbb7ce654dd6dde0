"""A user's module with Swin inside, as it was loaded and before anything has run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from swin_deploy.values.checkpoint import SourceKind
from swin_deploy.values.spec import Arrays, Preprocessing, Size, Task


@dataclass(frozen=True)
class LoadedModule:
    """An `nn.Module`, and what its files and the flags say about it.

    original: the user's very object, which is the reference.
    module: the one to trace. It is the same object, or a copy with its adapters merged.
    left_out: the checkpoint's tensors that the module has no place for.
    examples: its inputs besides the image. `constants` are its arguments that are not tensors.
    """

    name: str
    kind: SourceKind
    module: Any = field(repr=False)
    original: Any = field(repr=False)
    size: Size
    channels: int
    preprocessing: Preprocessing
    labels: tuple[str, ...] = ()
    task: Task = "single-label"
    guesses: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    revision: str | None = None
    transform: Callable[[Any], Any] | None = field(default=None, repr=False)
    examples: Arrays = field(default_factory=dict, repr=False)
    constants: dict[str, Any] = field(default_factory=dict)
