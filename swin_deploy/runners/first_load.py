"""Checking a runner against its bundle's stored samples, before it gives its first answer on this machine."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnxruntime

from swin_deploy.bundle.samples import read_samples, sample_batches, stored_values
from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import GateError, InputError
from swin_deploy.gpu.device import identify_gpu
from swin_deploy.runners.base import Runner
from swin_deploy.support.progress import step
from swin_deploy.support.textfiles import write_file
from swin_deploy.support.user_cache import cache_file
from swin_deploy.values.measures import Tally
from swin_deploy.values.shortfalls import judged_variations, shortfalls, sorted_values_tell
from swin_deploy.version import VERSION


@dataclass(frozen=True)
class SampleCheck:
    """The SQNR of a runner's worst output on the stored samples, and what misses its limit."""

    sqnr: float
    problems: list[str]


def check_once(bundle: Bundle, runner: Runner) -> None:
    """Raise GateError if a runner on a GPU misses the samples. A pass is recorded, and holds until anything changes."""
    gpu = identify_gpu()
    facts = f"{runner.path}; {gpu}; onnxruntime {onnxruntime.__version__}; swin-deploy {VERSION}"
    record = cache_file("checked", f"{bundle.manifest.to_document()['checksum']} {facts}")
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
    if gpu:  # Without its name, the record could vouch for another GPU.
        with suppress(InputError):  # Where the cache is read-only, every load checks.
            write_file(record, f"{bundle.path} has {result.sqnr:.1f} dB on {facts}\n".encode(errors="replace"))


def check_samples(bundle: Bundle, runner: Runner) -> SampleCheck:
    """Run the samples twice. The second time, each follows another image of its shape, as a CUDA graph needs."""
    manifest = bundle.manifest
    signature = manifest.signature
    feed, stored = read_samples(bundle)
    # Rounding may reorder what follows a selection, so only its sorted values are compared.
    plain = [name for name in stored if not signature.port(name).after_choice]
    selected = [name for name in stored if name not in plain and sorted_values_tell(signature.port(name), stored[name])]
    sqnrs = []
    problems = []
    for shape_repeats in (False, True):
        tally = Tally()
        sorted_tally = Tally()
        for batch in sample_batches(feed):
            if shape_repeats:
                runner.run_some(np.flip(batch.graph_input, axis=2))
            rows = slice(len(tally.images), len(tally.images) + len(batch.names))
            outputs = signature.by_image(runner.run_some(batch.graph_input), len(batch.names))
            values = {name: stored_values(signature, name, output) for name, output in outputs.items()}
            tally.add_comparable(batch.names, {name: stored[name][rows] for name in plain}, values)
            sorted_tally.add_comparable(batch.names, {name: stored[name][rows] for name in selected}, values)
        limit = manifest.sample_min_sqnr
        problems += shortfalls(tally, limit, judged_variations(tally, signature, manifest.scores))
        problems += shortfalls(sorted_tally, manifest.sorted_limit(limit), {})
        sqnrs += [tally.sqnr, sorted_tally.sqnr]
    return SampleCheck(min(sqnrs), problems)
