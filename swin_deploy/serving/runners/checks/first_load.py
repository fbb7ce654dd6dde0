"""Checking a runner against its bundle's stored samples, before it gives its first answer on this machine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import GateError, InputError
from swin_deploy.serving.gpu.device import cuda_library, identify_gpu
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.checks.proof import shown_before_threshold, unproven
from swin_deploy.serving.runners.checks.stored_samples import compare_with_samples
from swin_deploy.serving.runners.routes import Route
from swin_deploy.support.progress import log, step
from swin_deploy.support.sqnr import EXTREME_DB
from swin_deploy.support.textfiles import write_file
from swin_deploy.support.user_cache import cache_file
from swin_deploy.version import VERSION


@dataclass(frozen=True)
class SampleCheck:
    """The SQNR of a runner's worst output on the stored samples, and what misses its limit.

    `unchecked` are the outputs that the samples neither confirm nor refute.
    """

    sqnr: float
    problems: list[str]
    unchecked: list[str]


def check_samples(bundle: Bundle, route: Route, runner: Runner) -> SampleCheck:
    """Run the stage that `verify` runs, and then again as a CUDA graph would replay it."""
    manifest = bundle.manifest
    candidates = [Candidate(runner.path, runner, manifest.sample_min_sqnr, route=route)]
    passes = [compare_with_samples(bundle, candidates, repeat_shapes=repeat) for repeat in (False, True)]
    stages = [stage for own in passes for stage in own]
    problems = [stage.detail for stage in stages if stage.status == "failed"]
    first, second = (_confirmed(manifest, own) for own in passes)
    unchecked = [name for name in manifest.signature.outputs if name not in first & second]
    if len(unchecked) == len(manifest.signature.outputs):  # Nothing shows that the GPU works, so assume no tipped tie.
        cause = "It follows a top-k, an argmax or a threshold, so near ties may be the cause"
        if manifest.samples_from_graph:
            cause = "Synthetic images do not suit this model, so rounding may be the cause"
        compared = [name for stage in stages for name in stage.outputs if name in unchecked]
        problems += [f"{name} differs. {cause}: a `verify --data` that passes here lets it load" for name in compared]
    sqnr = min((stage.sqnr for stage in stages if stage.sqnr is not None), default=EXTREME_DB)
    return SampleCheck(sqnr, problems, unchecked)


def _confirmed(manifest: Manifest, stages: Sequence[StageResult]) -> set[str]:
    names = {name for stage in stages for name, sqnr in stage.outputs.items() if sqnr >= (stage.min_sqnr or 0)}
    # A smoke check is too weak to stand for outputs that it never saw.
    passed = [stage for stage in stages if stage.check == "samples" and stage.status == "passed"]
    return names | shown_before_threshold(manifest, [name for stage in passed for name in stage.outputs])


def check_once(bundle: Bundle, route: Route, runner: Runner) -> None:
    """Raise GateError if a runner on a GPU misses the samples. A pass is recorded, and holds until anything changes."""
    if os.path.exists(_record(bundle, runner)):
        return
    with step(f"Checking {runner.path} on the bundle's stored samples"):
        result = check_samples(bundle, route, runner)
    if result.problems:
        raise GateError(
            f"{runner.path} fails on the bundle's stored samples ({result.problems[0]}), so it was not loaded. "
            "Export or build the bundle again on this machine, or use --provider cpu. "
            "`swin-deploy doctor --check` shows whether the machine is at fault."
        )
    if result.unchecked:
        log.warning(
            "The stored samples cannot show that %s gives the right %s. Run `verify --data` on your own images.",
            runner.path,
            ", ".join(result.unchecked),
        )
    if len(result.unchecked) < len(bundle.manifest.signature.outputs):
        _record_pass(bundle, runner, result.sqnr)


def note_gpu_results(bundle: Bundle, candidates: Sequence[Candidate], stages: Sequence[StageResult]) -> None:
    """Let `verify` speak for later loads. A failure takes a pass back, and a pass on images stands for the samples."""
    for candidate in candidates:
        if not candidate.route.on_gpu or isinstance(candidate.runner, str):
            continue
        own = [stage for stage in stages if stage.path == candidate.route.name]
        on_images = [stage for stage in own if stage.check == "outputs" and stage.status == "passed"]
        on_samples = [stage for stage in own if stage.check == "samples" and stage.status == "passed"]
        if any(stage.status == "failed" for stage in own):
            with suppress(OSError):
                _record(bundle, candidate.runner).unlink()
        elif on_images and not on_samples and not unproven(bundle.manifest, own):
            _record_pass(bundle, candidate.runner, on_images[0].sqnr or 0)


def _record_pass(bundle: Bundle, runner: Runner, sqnr: float) -> None:
    if identify_gpu():  # Without the GPU's name, the record could vouch for another.
        line = f"{bundle.path} has {sqnr:.1f} dB on {_facts(runner)}\n"
        with suppress(InputError):  # Where the cache is read-only, every load checks.
            write_file(_record(bundle, runner), line.encode(errors="replace"))


def _facts(runner: Runner) -> str:
    """The CUDA library counts, because a pass through pycuda has not tried a CUDA graph."""
    gpu = identify_gpu()
    return f"{runner.path}; {gpu}; {cuda_library()}; onnxruntime {onnxruntime.__version__}; swin-deploy {VERSION}"


def _record(bundle: Bundle, runner: Runner) -> Path:
    return cache_file("checked", f"{bundle.manifest.to_document()['checksum']} {_facts(runner)}")
