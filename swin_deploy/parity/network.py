"""Comparing a whole model's outputs with eager's.

Where a model chooses (a top-k, an argmax, a threshold), rounding tips near ties, and all that follows differs by any
amount. So the scores of each choice are compared as outputs are, and eager then chooses from the graph's scores. Every
output keeps the limit of its precision that way, and integers must be equal.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import onnx

from swin_deploy.bundle.samples import kept
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.eager.network import NetworkReference
from swin_deploy.images.feed import Feed
from swin_deploy.parity import gate
from swin_deploy.parity.accuracy import Truth
from swin_deploy.parity.probes import with_outputs
from swin_deploy.runners.base import Runner
from swin_deploy.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.values.measures import Tally, comparable
from swin_deploy.values.results import StageResult
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import Arrays


def compare_with_network(
    bundle: Bundle, candidates: Sequence[gate.Candidate], reference: NetworkReference, feed: Feed
) -> tuple[list[StageResult], list[str]]:
    """The stages and their notes. An engine shows no scores, so eager cannot follow it."""
    manifest, signature = bundle.manifest, bundle.manifest.signature
    assert manifest.whole
    choices = manifest.whole.choices
    truth = Truth.of(manifest, feed, required=any(c.min_accuracy is not None for c in candidates))
    with ExitStack() as stack:
        judged = [
            part
            for candidate in candidates
            for part in (
                [replace(candidate, runner=stack.enter_context(_probed(bundle, candidate.runner, choices)))]
                if choices and isinstance(candidate.runner, OnnxRuntimeRunner)
                else gate.by_order(candidate, manifest)
            )
        ]
        tallies = [Tally(feed.root is not None, manifest.task, manifest.scores) for _ in judged]
        alone = [Tally(feed.root is not None, manifest.task, manifest.scores) for _ in judged]
        for batch in feed.batches("Comparing"):
            x, eager_input = (
                y[np.arange(max(len(y), signature.batch.min)) % len(y)] for y in (batch.graph_input, batch.eager_input)
            )
            own = _rows(signature, reference(eager_input), len(batch.names))
            for candidate, tally, unfollowed in zip(judged, tallies, alone, strict=True):
                if not isinstance(runner := candidate.runner, Runner):
                    continue
                outputs = runner.run(x, **signature.repeated(runner.examples, len(x)))
                scores = {name: outputs[f"probe/{name}"] for name in choices if f"probe/{name}" in outputs}
                wanted, outputs = own, _rows(signature, outputs, len(batch.names))
                if candidate.check == "unordered":
                    wanted, outputs = ({n: kept(signature, n, y) for n, y in side.items()} for side in (own, outputs))
                gate.add_batch(unfollowed, batch.names, wanted, outputs, candidate.outputs)
                if scores:
                    followed, eager_scores = reference.following(eager_input, scores)
                    wanted = _rows(signature, followed, len(batch.names))
                    for name in scores.keys() & eager_scores.keys():
                        tally.add_aside(name, *comparable(eager_scores[name], scores[name]))
                gate.add_batch(tally, batch.names, wanted, outputs, candidate.outputs)
    for tally, unfollowed in zip(tallies, alone, strict=True):
        tally.classify_as(unfollowed)
    stages = [gate.judge(candidate, tally, truth.classes) for candidate, tally in zip(judged, tallies, strict=True)]
    ran = [tally for c, tally in zip(judged, alone, strict=True) if tally.images and c.check != "unordered"]
    return stages, [*feed.notes, *(truth.notes(ran[-1]) + _choice_notes(signature, ran[-1]) if ran else ())]


def _probed(bundle: Bundle, runner: OnnxRuntimeRunner, choices: Sequence[str]) -> OnnxRuntimeRunner:
    model = onnx.load_from_string(runner.model or (bundle.path / MODEL).read_bytes())
    probed = with_outputs(model, choices, free=False)
    return OnnxRuntimeRunner(bundle, model=probed, provider=runner.provider, kernels=bool(runner.kernels), spin=False)


def _rows(signature: Signature, outputs: Arrays, count: int) -> Arrays:
    """Without the rows that filled the batch. An output with no batch axis belongs to a batch of one."""
    return {
        name: outputs[name][:count] if port.batched else outputs[name][None] for name, port in signature.ports.items()
    }


def _choice_notes(signature: Signature, unfollowed: Tally) -> list[str]:
    scores = {name: sqnr for name, sqnr in unfollowed.outputs.items() if signature.ports[name].after_choice}
    if not scores:
        return []
    shown = ", ".join(f"{name} {f'{sqnr:.1f} dB' if sqnr > -200 else 'differs'}" for name, sqnr in scores.items())
    return [f"The model chooses among scores, and eager followed the graph's. Choosing by itself: {shown}."]
