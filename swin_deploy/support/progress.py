"""Progress on standard error: bars on a terminal, plain lines in a log."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich import progress
from rich.console import Console
from rich.markup import escape

T = TypeVar("T")

log = logging.getLogger("swin_deploy")
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def step(title: str) -> Iterator[None]:
    """Announce a step, and say how long it took if that was noticeable."""
    log.info("%s", title)
    start = time.monotonic()
    yield
    if (seconds := time.monotonic() - start) >= 2:
        log.info("  took %.0f s", seconds)


def track(items: Sequence[T], title: str) -> Iterator[T]:
    """Yield the items, showing how many are done when the logger is at INFO."""
    console = Console(stderr=True)
    if console.is_terminal and log.isEnabledFor(logging.INFO):
        yield from progress.track(items, escape(title), console=console, transient=True)
        return
    shown = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            log.info("  %s: %d of %d", title, done, len(items))
            shown = time.monotonic()
        yield item
