"""The queue between the event loop, which only moves bytes, and the threads that decode and encode."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.server.limits import ServerLimits, too_large, unavailable
from swin_deploy.serving.server.models import Model
from swin_deploy.serving.server.replies import Reply
from swin_deploy.serving.server.scheduler import Scheduler

Work = Callable[[Runner], Reply]


class Admission:
    """Counts what the server has taken on, and refuses more. Only the event loop may use it.

    A request gets a place in the queue only when its body has arrived, so a slow client holds just the bytes it sent.
    """

    def __init__(self, limits: ServerLimits, scheduler: Scheduler, threads: int) -> None:
        self.queued = 0
        self.held_bytes = 0
        self._limits = limits
        self._scheduler = scheduler
        self._pool = ThreadPoolExecutor(threads)
        # Work waits here and not in the pool, which would keep the body of a cancelled request until its turn.
        self._free_threads = asyncio.Semaphore(threads)

    def check_places(self, count: int) -> None:
        most = self._limits.max_queue
        if count > most:
            raise too_large(f"A request may have {most} images. Send fewer, or raise --max-queue.")
        if self.queued + count > most:
            raise unavailable(f"The queue is full, at its limit of {most}. Try again shortly.")

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        self.check_places(count)
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts a request's bytes as they come into memory. They count until the block ends."""
        own = 0

        def hold(size: int) -> None:
            nonlocal own
            if self.held_bytes + size > self._limits.held_bytes:
                raise unavailable("The memory for requests and their answers is full. Try again shortly.")
            own += size
            self.held_bytes += size

        try:
            yield hold
        finally:
            self.held_bytes -= own

    async def run(self, model: Model, work: Work) -> Reply:
        """An error is a reply too. If this is cancelled, work that has begun stops before its next run of the graph."""
        abandoned = threading.Event()

        def on_thread() -> Reply:
            try:
                with self._scheduler.runner(model, abandoned) as runner:
                    return work(runner)
            except Exception as error:
                return Reply.of_error(error)

        async with self._free_threads:
            future = asyncio.wrap_future(self._pool.submit(on_thread))
            try:
                return await asyncio.shield(future)
            except asyncio.CancelledError:
                abandoned.set()
                await future  # Until then, it still takes its memory.
                raise

    def close(self) -> None:
        self._pool.shutdown()
        self._scheduler.close()
