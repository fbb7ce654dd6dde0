"""The command `serve`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from swin_deploy.cli import flags
from swin_deploy.serving.server.limits import ServerLimits
from swin_deploy.support.extras import require_extra


@click.command()
@click.argument("bundles", nargs=-1, required=True, type=flags.PATH, metavar="BUNDLE...")
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on. 0.0.0.0 admits other machines."
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="With 0, any free port.")
@flags.threads
@flags.provider
@flags.kernels
@flags.flags_of(ServerLimits)
def serve(bundles: tuple[Path, ...], host: str, **options: Any) -> None:
    """Answer HTTP requests with images or tensors.

    POST an image to /predict, or to /predict/NAME, where NAME is a bundle's folder. /openapi.json has the rest.
    """
    if not host.strip():  # An unset variable in a script must not open the server to the network.
        raise click.BadParameter("It is empty. Give an address, such as 0.0.0.0.", param_hint="--host")
    limits = ServerLimits.take(options)
    for module in ("aiohttp", "prometheus_client"):
        require_extra(module, "serve", "serve")
    from swin_deploy.serving.server.running import serve_until_signal

    serve_until_signal(bundles, host, limits=limits, **options)
