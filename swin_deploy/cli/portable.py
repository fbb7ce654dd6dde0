"""The command `portable`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from swin_deploy.bundle.sizes import size_text
from swin_deploy.bundle.store import open_bundle
from swin_deploy.cli import display, flags
from swin_deploy.support.extras import require_extra
from swin_deploy.tasks.figures import figure_text
from swin_deploy.tasks.options import ResultOptions


@click.command()
@click.argument("bundle", type=flags.PATH)
@click.option("--output", type=flags.PATH, required=True, metavar="FILE.onnx", help="The file to write.")
@click.option(
    "--check-data", type=flags.PATH, metavar="FOLDER", help="Pictures on which to compare. Default: synthetic ones."
)
@click.option("--threshold", metavar="SCORE", help=ResultOptions.model_fields["threshold"].description)
@click.option("--prompt", metavar="TEXT", help=ResultOptions.model_fields["prompt"].description)
def portable(bundle: Path, output: Path, check_data: Path | None, **keywords: Any) -> None:
    """Write one ONNX file that takes a picture and gives the answer.

    It holds the resizing and the decoding, and needs nothing of swin-deploy. It is written only if it agrees with
    the bundle.
    """
    options = ResultOptions.take(keywords)
    for module in ("onnx", "onnx_ir"):
        require_extra(module, "portable", "portable")
    from swin_deploy.making.portable.pixels import largest_picture
    from swin_deploy.making.portable.publishing import write_portable

    opened = open_bundle(bundle)
    published = write_portable(opened, output, options, check_data)
    figures = ", ".join(figure_text(measure, figure) for measure, figure in published.worst.items())
    display.line(f"Wrote {output}. The worst of {published.pictures} pictures against the bundle: {figures}.")
    if largest := largest_picture(opened.manifest):
        display.line(f"It takes pictures of up to {size_text(largest)}. For more, export with a larger --size.")
