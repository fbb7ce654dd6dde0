"""Commands that make or describe a bundle: export, build, inspect."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import swin_deploy
from swin_deploy.cli import display, flags
from swin_deploy.errors import require
from swin_deploy.values.network import Whole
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
@click.option("--outputs", type=click.Choice(["model"]), help="Show which blocks of the whole model ours replace.")
@click.option("--example-inputs", metavar="INPUTS", help="With --outputs model: an .npz file of the other inputs.")
@flags.flags_of(Overrides)
@flags.as_json
def inspect(source: str, as_json: bool, **options: Any) -> None:
    """Describe a checkpoint, with every guess made about it, or a bundle."""
    from swin_deploy.bundle.store import MANIFEST, SAMPLES, open_bundle

    if any(Path(source, name).is_file() for name in (MANIFEST, SAMPLES)):
        _show_result(lambda: open_bundle(source), as_json)
        return
    graph, overrides = GraphOptions.take(options), Overrides.take(options)
    size = graph.size
    require("torch", "Reading a checkpoint")
    if graph.outputs or graph.example_inputs:
        from swin_deploy.pipeline.network import survey_source

        network, found = survey_source(source, graph, overrides)
        if as_json:
            facts = {"signature": asdict(found.signature), "parts": list(map(asdict, found.parts))}
            display.document({"source": network.name, **facts, "guesses": network.guesses})
        else:
            display.network(network, found.signature, Whole(found.parts))
        return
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
