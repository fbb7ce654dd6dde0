"""Commands that make or describe a bundle: export, build, inspect."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import swin_deploy
from swin_deploy.cli import display, flags
from swin_deploy.errors import require
from swin_deploy.values.options import (
    DEFAULT_MODEL,
    SIZE_HELP,
    CalibrationOptions,
    EngineOptions,
    ExportLimits,
    GraphOptions,
    Overrides,
)
from swin_deploy.values.results import ParityError
from swin_deploy.values.sizes import SizeRange

if TYPE_CHECKING:
    from swin_deploy.bundle.store import Bundle


@click.command()
@click.option(
    "--model",
    metavar="SOURCE",
    default=DEFAULT_MODEL,
    show_default=True,
    help="File, folder, hub name, or file.py:function.",
)
@click.option("--output", type=flags.PATH, default="bundle", show_default=True, help="Folder of the bundle.")
@flags.flags_of(GraphOptions, ExportLimits, CalibrationOptions, EngineOptions, Overrides)
@flags.as_json
def export(model: str, output: Path, as_json: bool, **options: Any) -> None:
    """Export a checkpoint, and publish the bundle if it matches eager PyTorch."""
    _show_result(lambda: swin_deploy.export(model, output, **options), as_json)


@click.command()
@click.argument("bundle", type=flags.PATH)
@flags.flags_of(EngineOptions)
@flags.as_json
def build(bundle: Path, as_json: bool, **options: Any) -> None:
    """Build a TensorRT bundle's plan on this machine, without torch or the checkpoint."""
    _show_result(lambda: swin_deploy.build(bundle, **options), as_json)


@click.command()
@click.argument("source")
@click.option("--size", metavar="SIZE", help=SIZE_HELP)
@flags.flags_of(Overrides)
@flags.as_json
def inspect(source: str, as_json: bool, **options: Any) -> None:
    """Describe a checkpoint, with every guess made about it, or a bundle."""
    from swin_deploy.bundle.store import MANIFEST, SAMPLES, open_bundle

    if any(Path(source, name).is_file() for name in (MANIFEST, SAMPLES)):
        _show_result(lambda: open_bundle(source), as_json)
        return
    size, overrides = GraphOptions.take(options).size, Overrides.take(options)
    require("torch", "Reading a checkpoint")
    from swin_deploy.sources import load_source
    from swin_deploy.static.summary import summarise

    checkpoint = load_source(source, overrides, run_code=True, ranged=isinstance(size, SizeRange))
    summary = summarise(checkpoint, size or checkpoint.spec.size)
    if as_json:
        display.document(summary)
        return
    display.source(summary)
    for text in (*checkpoint.left_out_summary, *filter(None, [summary["no_logits"]])):
        display.line(text)


def _show_result(action: Callable[[], Bundle], as_json: bool) -> None:
    try:
        bundle = action()
    except ParityError as error:
        if as_json:
            display.document(error.report.to_document())
        else:
            display.parity(error.report)
        raise
    if as_json:
        display.document(bundle.manifest.to_document())
    else:
        display.bundle(bundle)


COMMANDS = [export, build, inspect]
