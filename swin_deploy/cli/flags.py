"""Flags that several commands share, and flags made from the option groups of the Python API."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import click

from swin_deploy.values.options import MAX_THREADS, PROVIDERS, Options, flag

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
provider = click.option("--provider", type=click.Choice(PROVIDERS), help="Default: the bundle's backend.")
kernels = click.option("--kernels/--no-kernels", default=True, help="Use the fused kernels where they suit.")
threads = click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="Default: all cores.")
data = click.option("--data", type=PATH, help="Folder of images to compare with eager PyTorch on.")
moved_model = click.option(
    "--model", metavar="SOURCE", help="The checkpoint if it has moved, or file.py:function for your own code."
)
seconds = click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=3.0, show_default=True, help="Timed runs for each contender."
)


def flags_of(*groups: type[Options]) -> Decorator:
    """One flag for each keyword. Values stay text here; the group validates them, as it does for Python."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name, field in reversed([item for group in groups for item in group.model_fields.items()]):
            if field.annotation is bool:
                command = click.option(flag(name), is_flag=True, help=field.description)(command)
                continue
            default = "" if field.default is None else f" Default: {field.default}."
            metavar = "|".join(_choices(field.annotation)) or name.rpartition("_")[2].upper()
            command = click.option(flag(name), metavar=metavar, help=f"{field.description}{default}")(command)
        return command

    return decorate


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    parts = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    return [choice for part in parts for choice in _choices(part)]


def sweep(name: str, highest: int, help: str) -> Decorator:
    """A flag that takes whole numbers, repeated or with commas."""

    def parse(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[int]:
        parts = (part for value in values for part in value.split(","))
        return list(dict.fromkeys(click.IntRange(1, highest)(part, parameter, context) for part in parts))

    return click.option(name, multiple=True, metavar="N[,N...]", callback=parse, help=help)
