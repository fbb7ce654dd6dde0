"""A server's life: it listens, loads and checks its bundles, answers, and on a signal finishes what it accepted."""

from __future__ import annotations

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aiohttp import web
from PIL import Image

from swin_deploy.errors import InputError, first_line
from swin_deploy.serving.server.limits import ServerLimits
from swin_deploy.serving.server.models import Model, models_of
from swin_deploy.serving.server.service import Service
from swin_deploy.support.allocation import return_large_blocks_at_once
from swin_deploy.support.cores import usable_cores
from swin_deploy.support.progress import log

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# Connections that the system keeps until we take them. Past this, a burst would wait a second instead of getting 503.
_BACKLOG = 1024
# How long a stopping server waits for connections that have no accepted request.
_CLOSING_SECONDS = 1


def serve_until_signal(
    bundles: Sequence[Path],
    host: str,
    port: int,
    threads: int | None,
    provider: str | None,
    kernels: bool,
    limits: ServerLimits,
) -> None:
    """The arguments are the flags of `swin-deploy serve`."""
    models = models_of(bundles, provider, kernels)
    # Pillow hands EPS to Ghostscript, and such a file is a program that can name other files.
    Image.init()
    Image.ID[:] = [format for format in Image.ID if format != "EPS"]
    # aiohttp would print a traceback for each request that is not valid HTTP. We log our own failures.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    return_large_blocks_at_once()
    asyncio.run(_serve(models, host, port, threads or usable_cores(), limits))


async def _serve(models: dict[str, Model], host: str, port: int, cores: int, limits: ServerLimits) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in _SIGNALS:
        loop.add_signal_handler(number, stop.set)
    async with listening(models, host, port, cores, limits):
        for model in models.values():
            if not stop.is_set():
                await asyncio.to_thread(model.load, cores, is_alone=len(models) == 1)
        await stop.wait()
        for number in _SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        log.info("Finishing the requests that were accepted. A second signal ends them.")


@asynccontextmanager
async def listening(
    models: dict[str, Model], host: str, port: int, cores: int, limits: ServerLimits
) -> AsyncIterator[int]:
    """Answer requests until the block ends. Gives the port, which the system chooses if it is 0."""
    async with AsyncExitStack() as stack:
        for model in models.values():
            stack.callback(model.close)
        service = Service(models, cores, limits)
        stack.callback(service.close)
        runner = web.AppRunner(
            service.application(), access_log=None, handler_cancellation=True, shutdown_timeout=_CLOSING_SECONDS
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        # aiohttp's own cleanup would stop reading the bodies that are still arriving.
        stack.push_async_callback(service.finish)
        site = web.TCPSite(runner, host, port, backlog=_BACKLOG)
        try:
            await site.start()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot listen on {host}:{port} ({first_line(error)}). Change --host or --port."
            ) from None
        stack.push_async_callback(site.stop)
        for address, own_port, *_ in runner.addresses:
            log.info("Listening on http://%s:%d", f"[{address}]" if ":" in address else address, own_port)
        yield runner.addresses[0][1]
