"""Commands for the machine that serves: predict, triton, doctor."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import swin_deploy
from swin_deploy.cli import display, flags
from swin_deploy.support.progress import log
from swin_deploy.values.options import Depth


@click.command()
@click.argument("bundle", type=flags.PATH)
@click.argument("images", nargs=-1, required=True, type=flags.PATH)
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="How many classes to show.")
@flags.flags_of(Depth)
@flags.threads
@flags.provider
@flags.kernels
@flags.as_json
def predict(bundle: Path, images: tuple[Path, ...], top: int, as_json: bool, **options: Any) -> None:
    """Run a bundle on image files or folders."""
    from swin_deploy.serving.predict import predict as run

    depth = Depth.take(options)
    with swin_deploy.load(bundle, **options) as runner:
        log.info("Running on %s", runner.path)
        results = run(runner, images, top, depth)
    if as_json:
        display.document(results)
        return
    for result in results:
        display.line(result["image"])
        for entry in result.get("classes", ()):
            score = f"{entry['value']:.6g}" if "value" in entry else f"{entry['probability']:6.1%}"
            display.line(f"  {score}  {entry['label']}")
        for name, output in result.get("outputs", {}).items():
            display.line(
                f"  {name}  {display.shape(output['shape'])}  mean {output['mean']:.4g}  std {output['std']:.4g}"
            )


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
@flags.threads
@flags.kernels
def triton(bundle: Path, output: Path, **options: Any) -> None:
    """Write a Triton Inference Server model repository."""
    from swin_deploy.bundle.store import open_bundle
    from swin_deploy.serving.triton import write_repository

    folder = write_repository(open_bundle(bundle), output, **options)
    display.line(f"Wrote {folder}. No server has run it yet.")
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
