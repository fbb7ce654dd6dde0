"""The `swin-deploy` command. Each subcommand imports what it needs only when it runs."""

from __future__ import annotations

import logging
import signal
import sys
import threading
from typing import Any

import click

from swin_deploy.cli import checking, making, serving
from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.support.progress import log
from swin_deploy.version import VERSION


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Show progress, and turn a user's error into its message and exit status."""
        handler, level = logging.StreamHandler(sys.stderr), log.level
        log.addHandler(handler)
        log.setLevel(logging.WARNING if ctx.params["quiet"] else logging.INFO)
        if threading.current_thread() is threading.main_thread():
            # Unwind on a polite kill, so that no half-written folder stays behind.
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
        except SwinDeployError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_status)
        except BrokenPipeError:
            raise
        except OSError as error:
            click.echo(f"Error: {first_line(error)}. Check the path, its permissions and the free space.", err=True)
            ctx.exit(InputError.exit_status)
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


@click.group(
    cls=_Commands,
    commands=[*making.COMMANDS, *checking.COMMANDS, *serving.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Exit status: 0 done, 1 a parity or speed gate failed, 2 bad input, 3 a backend or device is missing.",
)
@click.version_option(VERSION)
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
def main(quiet: bool) -> None:
    """Take a Swin Transformer to a fast bundle, and prove that it still computes the model."""
