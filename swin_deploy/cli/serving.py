"""Commands for the machine that serves: predict, triton, doctor."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from swin_deploy.cli import display, flags
from swin_deploy.errors import InputError
from swin_deploy.values.options import PROVIDERS, Depth


@click.command()
@click.argument("bundle", type=flags.PATH)
@click.argument("images", nargs=-1, required=True, type=flags.PATH)
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="How many classes to show.")
@click.option("--output", type=flags.PATH, help="Write a .jsonl, .csv or .parquet file. A killed run resumes.")
@click.option("--ray", metavar="ADDRESS", help="Score on a Ray cluster: its address, auto, or local to start one.")
@flags.flags_of(Depth)
@flags.threads
@flags.provider
@flags.kernels
@flags.as_json
def predict(bundle: Path, images: tuple[Path, ...], output: Path | None, as_json: bool, **options: Any) -> None:
    """Run a bundle on image files, folders, or .txt files that list them."""
    from swin_deploy.bundle.store import open_bundle
    from swin_deploy.serving.batch import Job, show_rows, write_rows

    depth = Depth.take(options)
    job = Job(open_bundle(bundle), depth=depth, **options)
    if output is None:
        outcome = show_rows(job, images, display.rows_as_document if as_json else display.rows)
    else:
        outcome = write_rows(job, images, output)
        if as_json:
            display.document({"output": str(output), "images": outcome.images, "failed": outcome.failed})
        else:
            display.line(f"Wrote {outcome.images} rows to {output}.")
    if outcome.failed:
        raise InputError(f"{outcome.failed} of {outcome.images} images have an error for a row. {outcome.first_error}")


@click.command()
@click.argument("bundle", type=flags.PATH)
@click.option("--output", type=flags.PATH, required=True, help="The model repository; other models in it are kept.")
@click.option("--name", default="swin", show_default=True, help="The model's name.")
@click.option("--mount", default="/models", show_default=True, help="The repository's path inside the server.")
@click.option(
    "--queue-delay-us",
    type=click.IntRange(0, 10**7),
    default=100,
    show_default=True,
    help="How long to wait for a fuller batch.",
)
@click.option(
    "--provider",
    type=click.Choice(PROVIDERS),
    help="cpu gives FP32 and FP16 the fused kernels. Default: a GPU if Triton has one.",
)
@click.option("--images", is_flag=True, help="Add NAME_images, which takes encoded images and returns labels.")
@click.option(
    "--top", type=click.IntRange(1), default=5, show_default=True, help="How many classes that model returns."
)
@flags.threads
@flags.kernels
def triton(bundle: Path, output: Path, **options: Any) -> None:
    """Write a Triton Inference Server model repository."""
    from swin_deploy.bundle.store import open_bundle
    from swin_deploy.serving.triton import write_repository

    folder = write_repository(open_bundle(bundle), output, **options)
    display.line(f"Wrote {folder}{f' and {folder}_images' * options['images']}. No server has run it yet.")
    display.line(f"Mount {output} at {options['mount']}, and start: tritonserver --model-repository={options['mount']}")


@click.command()
@flags.as_json
def doctor(as_json: bool) -> None:
    """Show what this machine can run, and the command that installs what is missing."""
    from swin_deploy.serving.doctor import examine

    findings = examine()
    if as_json:
        display.document([asdict(finding) for finding in findings])
    else:
        display.table(("", "Found", "To add it"), ((f.name, f.found, f.remedy) for f in findings))


COMMANDS = [predict, triton, doctor]
