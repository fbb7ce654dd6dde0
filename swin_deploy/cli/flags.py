"""Flags that several commands share, and flags made from the option groups of the Python API."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from swin_deploy.serving.runners import MAX_THREADS
from swin_deploy.serving.runners.routes import providers
from swin_deploy.support.options import Options, flag

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path)
as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document and nothing else, even on failure."
)
provider = click.option(
    "--provider",
    type=click.Choice(providers()),
    metavar="|".join(providers()),
    help="Where the bundle runs. Default: on the backend that it was built for.",
)
kernels = click.option(
    "--kernels/--no-kernels",
    default=True,
    help="Use swin-deploy's fused CPU kernels where they apply (the default), or only standard ONNX operators.",
)
threads = click.option(
    "--threads", type=click.IntRange(1, MAX_THREADS), metavar="N", help="Number of CPU threads. Default: all cores."
)
data = click.option("--data", type=PATH, metavar="FOLDER", help="Images on which to compare with PyTorch.")
moved_model = click.option(
    "--model",
    metavar="SOURCE",
    help="The model to compare with: the checkpoint if it has moved, or file.py:function for your own code.",
)
junit = click.option("--junit", type=PATH, metavar="FILE.xml", help="Also write the result as JUnit XML.")
seconds = click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    metavar="SECONDS",
    default=3.0,
    show_default=True,
    help="How long to time each model, at each batch size and thread count.",
)


class GroupedCommand(click.Command):
    """A command whose help lists its flags under headings.

    `headings` maps each heading to its flags, separated by spaces. Any other flag comes last, under "Other options".
    """

    def __init__(self, *args: Any, headings: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.headings = headings

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option))
        entries = {option.opts[0]: entry for option in options if (entry := option.get_help_record(ctx))}
        for heading, names in self.headings.items():
            with formatter.section(heading):
                formatter.write_dl([entries.pop(name) for name in names.split()])
        with formatter.section("Other options"):
            formatter.write_dl(list(entries.values()))


def flags_of(*groups: type[Options]) -> Decorator:
    """Add a flag for each keyword of the groups. Values stay text here: the group validates them, as for Python."""
    options = [_option_of(name, field) for group in groups for name, field in group.model_fields.items()]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _option_of(keyword: str, field: FieldInfo) -> Decorator:
    if field.annotation is bool:
        return click.option(flag(keyword), is_flag=True, help=field.description)
    extra = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
    metavar = extra.get("metavar") or "|".join(_choices(field.annotation))
    default = "" if field.default is None else f" Default: {field.default}."
    return click.option(flag(keyword), metavar=metavar, help=f"{field.description}{default}")


def _choices(annotation: Any) -> list[str]:
    """The values of every `Literal` inside a type annotation."""
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    parts = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    return [choice for part in parts for choice in _choices(part)]


def sweep(name: str, highest: int, help: str) -> Decorator:
    """A flag that takes several whole numbers, either with commas or by being repeated."""

    def parse(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[int]:
        parts = (part for value in values for part in value.split(","))
        return list(dict.fromkeys(click.IntRange(1, highest)(part, parameter, context) for part in parts))

    return click.option(name, multiple=True, metavar="N[,N...]", callback=parse, help=help)
