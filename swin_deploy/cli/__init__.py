"""The `swin-deploy` command. Each subcommand imports what it needs only when it runs."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import click

from swin_deploy.cli import checking, making, portable, server, serving
from swin_deploy.cli.documents import JsonOutput
from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.support.progress import log
from swin_deploy.version import VERSION

_BUG = 70
_INTERRUPTED = 128 + signal.SIGINT
_BROKEN_PIPE = 141
_HELP_FLAGS = ["-h", "--help"]


class _Commands(click.Group):
    """The group of all commands. It shows their progress, and reports every failure in one way."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A usage error stops the parser before it reaches --json, so look for the flag in the arguments themselves.
        flags = args[: args.index("--")] if "--" in args else args
        if "--json" in flags and set(flags).isdisjoint(_HELP_FLAGS):
            ctx.obj = JsonOutput(sys.stdout)
        with _failures_reported(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            # Unwind the stack on SIGTERM, so that no half-written folder stays behind.
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        with _failures_reported(ctx), _progress_shown(ctx.params["quiet"]), ExitStack() as stack:
            if ctx.find_object(JsonOutput):
                # Keep whatever a user's model or a library prints out of the document.
                stack.enter_context(redirect_stdout(sys.stderr))
            return super().invoke(ctx)


@contextmanager
def _progress_shown(quiet: bool) -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    earlier_level = log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(earlier_level)


@contextmanager
def _failures_reported(ctx: click.Context) -> Iterator[None]:
    """Turn any failure into a message on standard error, an exit status and, with --json, a document.

    Left to click and Python, most of these would exit with status 1, which means that a gate failed.
    """
    try:
        yield
    except click.exceptions.Exit:  # After --help or --version.
        raise
    except click.ClickException as error:  # click prints its own message, with the usage line.
        _print_failure_document(ctx, error.format_message(), error.exit_code)
        raise
    except SystemExit as error:  # SIGTERM, or sys.exit() in a user's code.
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        _print_failure_document(ctx, f"Stopped before the end, by SIGTERM or sys.exit({error.code!r}).", status)
        raise
    except BrokenPipeError:
        _discard_standard_output()
        ctx.exit(_BROKEN_PIPE)
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        _print_failure_document(ctx, "Interrupted.", _INTERRUPTED)
        ctx.exit(_INTERRUPTED)
    except SwinDeployError as error:
        click.echo(f"Error: {error}", err=True)
        _print_failure_document(ctx, str(error), error.exit_status)
        ctx.exit(error.exit_status)
    except OSError as error:
        message = f"{first_line(error)}. Check the path, its permissions and the free space."
        click.echo(f"Error: {message}", err=True)
        _print_failure_document(ctx, message, InputError.exit_status)
        ctx.exit(InputError.exit_status)
    except Exception as error:
        traceback.print_exc()
        message = f"Unexpected {type(error).__name__}: {first_line(error)}. The traceback is on standard error."
        _print_failure_document(ctx, message, _BUG)
        ctx.exit(_BUG)


def _print_failure_document(ctx: click.Context, message: str, status: int) -> None:
    """With --json, describe the failure, unless the command has already printed a document of its own."""
    output = ctx.find_object(JsonOutput)
    if output is None or output.printed:
        return
    try:
        output.print({"error": message, "exit_status": status})
    except OSError:  # A closed pipe or a full disk must not change the failure's exit status.
        _discard_standard_output()


def _discard_standard_output() -> None:
    """Otherwise Python's last flush would fail too, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(
    cls=_Commands,
    commands=[*making.COMMANDS, *checking.COMMANDS, *serving.COMMANDS, server.serve, portable.portable],
    context_settings={"help_option_names": _HELP_FLAGS, "max_content_width": 120},
    epilog="Exit status: 0 done, 1 a gate failed, 2 bad input, 3 a backend or device is missing, "
    "70 a bug, 130 interrupted.",
)
@click.version_option(VERSION)
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
def main(quiet: bool) -> None:
    """Export a Swin Transformer for ONNX Runtime or TensorRT, and check that it still matches PyTorch.

    The result is a bundle: a folder with the ONNX graph, its preprocessing and the results of the checks.
    Start with `swin-deploy export --help`.
    """
