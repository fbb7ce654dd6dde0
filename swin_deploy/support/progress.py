"""Progress on standard error: bars on a terminal, plain lines in a log."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("swin_deploy")
_SECONDS_BETWEEN_LINES = 10
_running_step: ContextVar[str] = ContextVar("running_step", default="")
_step_seconds: ContextVar[dict[str, float] | None] = ContextVar("step_seconds", default=None)


@contextmanager
def step(title: str) -> Iterator[None]:
    """Announce a step, and say how long it took if that was noticeable."""
    log.info("%s", title)
    start = time.monotonic()
    outer = _running_step.get()
    token = _running_step.set(title)
    try:
        yield
    finally:
        _running_step.reset(token)
        seconds = time.monotonic() - start
        if not outer and (totals := _step_seconds.get()) is not None:
            totals[title] = round(totals.get(title, 0) + seconds, 1)
    if seconds >= 2:
        log.info("  took %.0f s", seconds)


@contextmanager
def timed_steps() -> Iterator[dict[str, float]]:
    """Collect the seconds of each step by its title. One within another counts towards the outer."""
    seconds: dict[str, float] = {}
    token = _step_seconds.set(seconds)
    try:
        yield seconds
    finally:
        _step_seconds.reset(token)


def track(items: Sequence[T], title: str) -> Iterator[T]:
    """Yield the items, showing how many are done when the logger is at INFO."""
    return counted(items, len(items), title)


def counted(items: Iterable[T], total: int, title: str, unit: str = "", bar: bool = True) -> Iterator[T]:
    """As `track`, for an iterable of known length. With a `unit`, the rate is shown too.

    Pass `bar=False` when other output goes to the same terminal; progress is then logged as plain lines.
    """
    start = time.monotonic()
    last_logged = start

    def state(done: int) -> str:
        rate = f", {done / max(time.monotonic() - start, 1e-6):.1f} {unit} a second" if unit else ""
        return f"{title}: {done} of {total}{rate}"

    if bar and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich.console import Console  # Imported here, so that loading a bundle does not wait for it.
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            stage = f"{_running_step.get()}. " if _running_step.get() else ""
            line = progress.add_task("", total=total)
            for done, item in enumerate(items):
                progress.update(line, completed=done, description=escape(f"{stage}{state(done)}"))
                yield item
    else:
        for done, item in enumerate(items):
            if done and time.monotonic() - last_logged >= _SECONDS_BETWEEN_LINES:
                log.info("  %s", state(done))
                last_logged = time.monotonic()
            yield item
    if unit and total:
        log.info("  %s", state(total))
