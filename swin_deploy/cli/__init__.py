"""The `swin-deploy` command. Each subcommand imports what it needs only when it runs."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import traceback
from typing import Any

import click

from swin_deploy.cli import checking, making, serving
from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.support.progress import log
from swin_deploy.version import VERSION

_BUG, _BROKEN_PIPE = 70, 141


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Show progress, and turn a user's error into its message and exit status."""
        # ONNX Runtime reads this as it starts. Its telemetry can hang a process that is exiting.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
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
        # Left to click and Python, each of the next three would exit with 1, which means that a gate failed.
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the last flush would fail too.
            ctx.exit(_BROKEN_PIPE)
        except OSError as error:
            click.echo(f"Error: {first_line(error)}. Check the path, its permissions and the free space.", err=True)
            ctx.exit(InputError.exit_status)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception:
            traceback.print_exc()
            ctx.exit(_BUG)
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


@click.group(
    cls=_Commands,
    commands=[*making.COMMANDS, *checking.COMMANDS, *serving.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Exit status: 0 done, 1 a parity or speed gate failed, 2 bad input, 3 a backend or device is missing, "
    "70 a bug, 130 interrupted.",
)
@click.version_option(VERSION)
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
def main(quiet: bool) -> None:
    """Take a Swin Transformer to a fast bundle, and prove that it still computes the model."""
