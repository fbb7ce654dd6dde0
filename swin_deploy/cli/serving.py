"""Commands for the machine that serves: predict, triton, doctor."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from swin_deploy.bundle.store import open_bundle
from swin_deploy.cli import display, flags
from swin_deploy.errors import GateError, InputError
from swin_deploy.images.encode import SUFFIXES
from swin_deploy.serving.runners.routes import providers
from swin_deploy.tasks.options import Reading, ResultOptions


@click.command()
@click.argument("bundle", type=flags.PATH)
@click.argument("images", nargs=-1, required=True, type=flags.PATH)
@click.option(
    "--top", type=click.IntRange(1), default=5, show_default=True, help="How many classes to give for each image."
)
@click.option(
    "--output",
    type=flags.PATH,
    help="Write the rows to a .jsonl, .csv or .parquet file, COCO results to a .json file, or detections on maps "
    "to a .geojson file. If the run is interrupted, the same command resumes it.",
)
@click.option(
    "--save", type=flags.PATH, metavar="FOLDER", help="Write each image's mask, depth map, matte or picture here."
)
@click.option("--overlay", is_flag=True, help="With --save: also draw the result on the photograph.")
@click.option(
    "--format",
    type=click.Choice(list(SUFFIXES)),
    help="With --save: the file format of pictures, mattes and drawings. Masks and depth maps are always exact.",
)
@click.option(
    "--overwrite",
    is_flag=True,
    help="Let results replace files that swin-deploy did not write. Inputs are never replaced.",
)
@click.option(
    "--inputs",
    type=flags.PATH,
    metavar="FILE",
    help="A .npz or .jsonl file with the model's other inputs: one value for all images, or one for each by its name.",
)
@click.option(
    "--trimap",
    type=flags.PATH,
    help="For a model that needs trimaps: one image's, or a folder of them named as the images are. "
    "Default: NAME.trimap.png beside each image.",
)
@click.option(
    "--annotations",
    type=flags.PATH,
    metavar="FILE.json",
    help="A COCO file, from which COCO results take the numbers of the images and the categories.",
)
@flags.flags_of(ResultOptions)
@click.option(
    "--ray",
    metavar="ADDRESS",
    help="Score on a Ray cluster. Give its address, 'auto' to find a running one, or 'local' to start one here.",
)
@flags.flags_of(Reading)
@flags.threads
@flags.provider
@flags.kernels
@flags.as_json
def predict(bundle: Path, images: tuple[Path, ...], output: Path | None, as_json: bool, **options: Any) -> None:
    """Get classes, masks, boxes or pictures from images.

    IMAGES are image files, folders, or .txt files that list them.
    """
    from swin_deploy.serving.predict.batch import show_rows, write_rows
    from swin_deploy.serving.predict.job import Job

    reading = Reading.take(options)
    result_options = ResultOptions.take(options)
    job = Job(open_bundle(bundle), reading=reading, options=result_options, **options)
    if output is None:
        outcome = show_rows(job, images, display.rows_as_document if as_json else partial(display.rows, task=job.task))
    else:
        outcome = write_rows(job, images, output)
        if as_json:
            display.document({"output": str(output), "images": outcome.images, "failed": outcome.failed})
        else:
            display.line(f"Wrote {outcome.images} rows to {output}.")
    if outcome.failed:
        raise InputError(
            f"{outcome.failed} of {outcome.images} images could not be scored; see `error` in their rows. "
            f"The first is {outcome.first_error}"
        )


@click.command()
@click.argument("bundle", type=flags.PATH)
@click.option(
    "--output", type=flags.PATH, required=True, help="The model repository to write into. Other models in it are kept."
)
@click.option("--name", default="swin", show_default=True, help="The model's name.")
@click.option("--mount", default="/models", show_default=True, help="The repository's path inside the server.")
@click.option(
    "--queue-delay-us",
    type=click.IntRange(0, 10**7),
    default=100,
    show_default=True,
    help="How many microseconds Triton may hold a request to fill a batch.",
)
@click.option(
    "--provider",
    type=click.Choice(providers()),
    help="Where Triton runs the model. With cpu, FP32 and FP16 get the fused kernels. Default: a GPU if there is one.",
)
@click.option(
    "--images", is_flag=True, help="Also write the model NAME_images, which takes encoded images and returns results."
)
@click.option(
    "--top", type=click.IntRange(1), default=5, show_default=True, help="How many classes NAME_images returns."
)
@click.option(
    "--cuda-graphs",
    is_flag=True,
    help="Replay a TensorRT engine's launches. Some releases of Triton then answer with the previous request's result.",
)
@flags.threads
@flags.kernels
def triton(bundle: Path, output: Path, **options: Any) -> None:
    """Write a Triton Inference Server model repository."""
    from swin_deploy.serving.triton import write_repository
    from swin_deploy.serving.triton_config import shared_memory_mib

    opened = open_bundle(bundle)
    folder = write_repository(opened, output, **options)
    written = f"{folder} and {folder}_images" if options["images"] else str(folder)
    display.line(f"Wrote {written}. This command does not test the repository in a server.")
    display.line(f"Mount {output} at {options['mount']}, and start: tritonserver --model-repository={options['mount']}")
    docker = "--env ORT_DISABLE_TELEMETRY=1"
    if options["images"]:
        size = shared_memory_mib(opened.manifest)
        display.line(f"{folder.name}_images needs {size} MiB of shared memory, in /dev/shm.")
        docker += f" --shm-size={size}m"
    display.line(f"With `docker run`, add: {docker}")


@click.command()
@click.option("--check", is_flag=True, help="Also export a small model, and verify and time every way to run it here.")
@flags.as_json
def doctor(check: bool, as_json: bool) -> None:
    """Show what this machine can run, and the command that installs what is missing."""
    from swin_deploy.serving.doctor import examine

    findings = examine()
    if not as_json:
        display.table(("", "Found", "To add it"), ((f.name, f.found, f.remedy) for f in findings))
    if check:
        _check_machine([asdict(finding) for finding in findings], as_json)
    elif as_json:
        display.document([asdict(finding) for finding in findings])


def _check_machine(findings: list[dict[str, Any]], as_json: bool) -> None:
    from swin_deploy.measuring.checkup import TITLES, try_every_route

    trials = try_every_route()
    if as_json:
        display.document({"findings": findings, "checks": [asdict(trial) for trial in trials]})
    else:
        display.line("")
        display.table(TITLES, (trial.cells for trial in trials))
    if failed := [f"{trial.path} ({trial.precision})" for trial in trials if trial.status == "failed"]:
        raise GateError(f"These failed on this machine: {'; '.join(failed)}. Avoid them, and report this output.")


COMMANDS = [predict, triton, doctor]
