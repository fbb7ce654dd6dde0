"""Checking a runner against its bundle's stored samples, before it gives its first answer on this machine."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import onnxruntime

from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import GateError, InputError
from swin_deploy.serving.gpu.device import cuda_library, identify_gpu
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.sample_check import check_samples
from swin_deploy.support.progress import log, step
from swin_deploy.support.textfiles import write_file
from swin_deploy.support.user_cache import cache_file
from swin_deploy.version import VERSION


def check_once(bundle: Bundle, runner: Runner) -> None:
    """Raise GateError if a runner on a GPU misses the samples. A pass is recorded, and holds until anything changes."""
    gpu = identify_gpu()
    facts = _facts(runner, gpu)
    record = _record(bundle, facts)
    if os.path.exists(record):
        return
    with step(f"Checking {runner.path} on the bundle's stored samples"):
        result = check_samples(bundle, runner)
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
    checked_any = len(result.unchecked) < len(bundle.manifest.signature.outputs)
    if gpu and checked_any:  # Without the GPU's name, the record could vouch for another.
        with suppress(InputError):  # Where the cache is read-only, every load checks.
            write_file(record, f"{bundle.path} has {result.sqnr:.1f} dB on {facts}\n".encode(errors="replace"))


def forget_pass(bundle: Bundle, runner: Runner) -> None:
    """Make the next load check again, as this runner has failed since it passed."""
    with suppress(OSError):
        _record(bundle, _facts(runner, identify_gpu())).unlink()


def _facts(runner: Runner, gpu: str | None) -> str:
    """The CUDA library counts, because a pass through pycuda has not tried a CUDA graph."""
    return f"{runner.path}; {gpu}; {cuda_library()}; onnxruntime {onnxruntime.__version__}; swin-deploy {VERSION}"


def _record(bundle: Bundle, facts: str) -> Path:
    return cache_file("checked", f"{bundle.manifest.to_document()['checksum']} {facts}")
