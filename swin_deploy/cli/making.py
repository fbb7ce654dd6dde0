"""Commands that make or describe a bundle: export, build, inspect."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import swin_deploy
from swin_deploy.bundle.decoding import SPATIAL_TASKS
from swin_deploy.bundle.parity_report import ParityError
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.bundle.store import MANIFEST, SAMPLES, Bundle, open_bundle
from swin_deploy.bundle.whole_model import Whole
from swin_deploy.cli import display, flags
from swin_deploy.errors import require
from swin_deploy.making.options import (
    DEFAULT_MODEL,
    SIZE_HELP,
    CalibrationOptions,
    EngineOptions,
    ExportLimits,
    GraphOptions,
    Overrides,
)
from swin_deploy.scoring.options import TruthOptions

_CHECKPOINT_HEADINGS = {
    "Preprocessing (by default, what the model's config or library uses)": (
        "--resize --crop-fraction --interpolation --mean --std --crop-offset --shortest-edge --longest-edge "
        "--full-scale --bands --pad-colour --background --channel-order"
    ),
    "Choosing the weights": "--revision --weights --base --head --unused",
    "Architecture (only if a guess that `inspect` lists is wrong)": (
        "--config --dialect --window --pretrained-window --built-for --qk-scale --norm-eps --activation --pooling"
    ),
}


@click.command(
    cls=flags.GroupedCommand,
    headings={
        "Common options": (
            "--model --output --size --batch --precision --backend --outputs --task --labels --size-multiple --json"
        ),
        "Parity gate": "--check-data --min-sqnr --min-agreement --min-psnr --max-error",
        "Accuracy on labelled --check-data": "--truth --tile --reduce-labels --min-accuracy --max-drop",
        "Whole models": (
            "--keep --output-scale --prompt --prompt-length --tokenizer --example-inputs --per-image-inputs "
            "--fixed-inputs --input-lengths --mixes-images --stuff"
        ),
        **_CHECKPOINT_HEADINGS,
        "ONNX graph": "--input-type --opset --lowering",
        "TensorRT engine": "--engine --compute-capability --workspace-mib --timing-cache",
        "TensorRT INT8 calibration": "--calibration-data --calibration-cache --calibration-method --calibration-sqnr",
    },
)
@click.option(
    "--model",
    metavar="SOURCE",
    default=DEFAULT_MODEL,
    help="A checkpoint file, a folder, a Hugging Face hub name, or file.py:function that returns your module. "
    f"Default: {DEFAULT_MODEL}.",
)
@click.option(
    "--output", type=flags.PATH, metavar="FOLDER", default="bundle", help="Where to write the bundle. Default: bundle."
)
@flags.flags_of(GraphOptions, ExportLimits, TruthOptions, CalibrationOptions, EngineOptions, Overrides)
@flags.as_json
def export(model: str, output: Path, as_json: bool, **options: Any) -> None:
    """Export a model as a bundle for ONNX Runtime or TensorRT.

    The bundle is written only if it passes the parity gate, which compares it with the model in PyTorch. For example:

    \b
        swin-deploy export --model tuned.pth --size 224 --precision int8
    """
    _show_result(lambda: swin_deploy.export(model, output, **options), as_json)


@click.command()
@click.argument("bundle", type=flags.PATH)
@flags.flags_of(EngineOptions)
@flags.as_json
def build(bundle: Path, as_json: bool, **options: Any) -> None:
    """Build a TensorRT bundle's engine on this machine.

    This needs neither PyTorch nor the checkpoint.
    """
    _show_result(lambda: swin_deploy.build(bundle, **options), as_json)


@click.command(
    cls=flags.GroupedCommand,
    headings={
        "Common options": "--size --task --labels --json",
        "Whole models": "--outputs --example-inputs",
        **_CHECKPOINT_HEADINGS,
    },
)
@click.argument("source")
@click.option("--size", metavar="SIZE", help=SIZE_HELP)
@click.option(
    "--outputs",
    type=click.Choice(["model"]),
    metavar="model",
    help="Run the model's own forward pass, and show which of its blocks an export would replace.",
)
@click.option(
    "--example-inputs", metavar="FILE.npz", help="With --outputs model: an example of each input besides the image."
)
@flags.flags_of(Overrides)
@flags.as_json
def inspect(source: str, as_json: bool, **options: Any) -> None:
    """Describe a model or a bundle, and list the guesses about it.

    SOURCE is a bundle's folder, or anything that `export --model` takes.
    """
    if any(Path(source, name).is_file() for name in (MANIFEST, SAMPLES)):
        _show_result(lambda: open_bundle(source), as_json)
        return
    graph = GraphOptions.take(options)
    overrides = Overrides.take(options)
    require("torch", "Reading a checkpoint")
    is_volume = isinstance(graph.size, tuple) and len(graph.size) > 2
    if graph.outputs or graph.example_inputs or is_volume or overrides.task in SPATIAL_TASKS:
        _inspect_module(source, graph, overrides, as_json)
    else:
        _inspect_checkpoint(source, graph, overrides, as_json)


def _inspect_module(source: str, graph: GraphOptions, overrides: Overrides, as_json: bool) -> None:
    from swin_deploy.making.whole.loader import survey_module

    surveyed = survey_module(source, graph, overrides)
    loaded = surveyed.loaded
    found = surveyed.survey
    if as_json:
        facts = {"signature": asdict(found.signature), "parts": list(map(asdict, found.found))}
        display.document({"source": loaded.name, **facts, "task": loaded.task, "guesses": loaded.guesses})
    else:
        display.network(loaded, found.signature, Whole(found.found))
        if not found.sites or found.unreplaced:
            click.echo("Export may still fuse window attention that it finds in the trace.")


def _inspect_checkpoint(source: str, graph: GraphOptions, overrides: Overrides, as_json: bool) -> None:
    from swin_deploy.making.bare.summary import summarise
    from swin_deploy.making.sources import load_source

    checkpoint = load_source(source, overrides, run_code=True, ranged=isinstance(graph.size, SizeRange))
    summary = summarise(checkpoint, graph.size or checkpoint.spec.size)
    if as_json:
        display.document(summary)
        return
    display.source(summary)
    for text in checkpoint.left_out_summary:
        display.line(text)
    if summary["no_logits"]:
        display.line(summary["no_logits"])


def _show_result(action: Callable[[], Bundle], as_json: bool) -> None:
    """Print the bundle that `action` returns, or the parity report if its gate fails."""
    try:
        bundle = action()
    except ParityError as error:
        if as_json:
            display.document(error.report.to_document())
        else:
            display.parity(error.report)
        raise
    if as_json:
        display.document(bundle.to_document())
    else:
        display.bundle(bundle)


COMMANDS = [export, build, inspect]
