"""`swin-deploy portable`: write the file, and publish it if it agrees with the bundle."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from swin_deploy.bundle.sizes import size_text
from swin_deploy.bundle.store import Bundle, check_not_in_bundle, read_tokenizer
from swin_deploy.errors import GateError, InputError
from swin_deploy.making.portable.agreement import limits_for, measures_of, pictures_for
from swin_deploy.making.portable.assembly import IMAGE, check_expressible, portable_model
from swin_deploy.serving.runners import open_runner
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.onnxruntime import explain_failure, open_session
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.progress import log, step, track
from swin_deploy.support.textfiles import replaced
from swin_deploy.tasks import Task
from swin_deploy.tasks.base import Limit
from swin_deploy.tasks.detection import ObjectDetection
from swin_deploy.tasks.figures import amount, figure_text
from swin_deploy.tasks.options import ResultOptions
from swin_deploy.tasks.setting_up import check_options, prompted, task_for

# If a detector keeps nothing, about this many of its weaker detections are compared.
_WEAK_DETECTIONS = 20


@dataclass(frozen=True)
class Published:
    """The number of pictures that a file was checked on, and the worst figure of each measure that has a limit."""

    pictures: int
    worst: dict[str, float]


def write_portable(bundle: Bundle, output: Path, options: ResultOptions, check_data: Path | None = None) -> Published:
    """Of the `options`, a threshold and a prompt are fixed in the file."""
    manifest = bundle.manifest
    check_expressible(manifest)
    check_options(manifest, options)
    _check_output(output, bundle)
    if background := manifest.preprocessing.background:
        colour = ", ".join(str(round(255 * share)) for share in background)
        log.warning("The file's input has no alpha. Lay a transparent picture on the colour %s first.", colour)
    pictures = list(pictures_for(manifest, check_data))
    # The file holds the standard operators, and export has compared the kernels with the model already.
    with open_runner(bundle, provider="cpu", kernels=False, spin=False) as runner, replaced(output) as partial:
        task, inputs = _task_and_inputs(bundle, runner, options)
        with step("Writing the portable file"):
            ir.save(portable_model(bundle, task, inputs), partial, format="protobuf")
            onnx.checker.check_model(partial)
        with step("Comparing it with the bundle"):
            figures = _compared(partial, runner, task, options.prompt, pictures)
            if not figures and task and not task.is_dense:
                task = replace(task, threshold=_threshold_that_keeps_some(runner, options.prompt, pictures))
                lenient = ir.to_proto(portable_model(bundle, task, inputs)).SerializeToString()
                figures = _compared(lenient, runner, task, options.prompt, pictures)
        if not figures:
            raise InputError(
                "The bundle finds nothing in the pictures, so the file cannot be checked. "
                "Give --check-data with pictures of what it knows."
            )
    worst = {}
    for limit in limits_for(manifest, task):
        worst[limit.measure] = (max if limit.at_most else min)(each[limit.measure] for each in figures)
    return Published(len(figures), worst)


def _check_output(output: Path, bundle: Bundle) -> None:
    check_not_in_bundle(output, "--output", bundle.path)
    if output.suffix.lower() != ".onnx" or (output.exists() and not output.is_file()):
        raise InputError(f"--output {output} is not an ONNX file. Give a file's name that ends in .onnx.")


def _task_and_inputs(bundle: Bundle, runner: Runner, options: ResultOptions) -> tuple[Task[Any] | None, Arrays]:
    manifest = bundle.manifest
    tokenizer = read_tokenizer(bundle)
    given, prompt = prompted(manifest, tokenizer, options.prompt, {}) if manifest.decoding else ({}, None)
    inputs = runner.default_inputs | given
    if missing := [name for name in manifest.signature.inputs if name not in inputs]:
        raise InputError(
            f"A portable file takes only a picture, and the model needs {', '.join(missing)} too. "
            "If one value holds for every picture, export with --fixed-inputs."
        )
    return task_for(manifest, inputs, tokenizer, prompt, options.threshold) if manifest.decoding else None, inputs


def _compared(
    model: Path | bytes, runner: Runner, task: Task[Any] | None, prompt: str | None, pictures: list[tuple[str, Array]]
) -> list[dict[str, float]]:
    """The figures of each picture on which there was something to compare. Each must be within the limits."""
    session = open_session(model)
    names = [output.name for output in session.get_outputs()]
    threshold = task.lowest_match if isinstance(task, ObjectDetection) else None
    figures = []
    for name, pixels in track(pictures, "Pictures"):
        place = f"{name} of {size_text(pixels.shape[:2])}"
        wanted = _result(runner, pixels, threshold, prompt)
        try:
            outputs = dict(zip(names, session.run(None, {IMAGE: pixels}), strict=True))
        except Exception as error:
            failure = explain_failure(error, pixels.shape)
            if wanted is not None:
                raise GateError(f"{failure} The bundle answers for {place}, so nothing was written.") from error
            log.warning("Neither the bundle nor the file takes %s. %s", place, failure)
            continue
        if wanted is None:
            raise GateError(f"The portable file answers for {place}, which the bundle refuses. Nothing was written.")
        if measures := measures_of(task, wanted, outputs):
            _check_limits(measures, limits_for(runner.manifest, task), place)
            figures.append(measures)
    return figures


def _result(runner: Runner, pixels: Array, threshold: float | None, prompt: str | None) -> Any:
    """None if the bundle refuses the picture, as a traced model may at some sizes."""
    try:
        return runner.results(pixels, threshold=threshold, prompt=prompt)[0]
    except InputError:
        return None


def _check_limits(measures: dict[str, float], limits: list[Limit], place: str) -> None:
    for limit in limits:
        figure = measures[limit.measure]
        if not limit.is_met_by(figure):
            raise GateError(
                f"The portable file differs from the bundle on {place}: {figure_text(limit.measure, figure)}, where "
                f"the limit is {amount(limit.measure, limit.value)}. Nothing was written. "
                "Try a bundle of a higher --precision, or --check-data with pictures of what the model knows."
            )


def _threshold_that_keeps_some(runner: Runner, prompt: str | None, pictures: list[tuple[str, Array]]) -> float:
    results = filter(None, (_result(runner, pixels, 0, prompt) for _, pixels in pictures))
    scores = sorted(detection.score for result in results for detection in result.detections)
    return 0.9 * min(scores[-_WEAK_DETECTIONS:], default=0)
