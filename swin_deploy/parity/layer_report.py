"""Block-by-block comparison: where an error starts, and which blocks cost most."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx
import torch

from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.eager.plain import PlainSwin
from swin_deploy.images.feed import Feed
from swin_deploy.parity.probes import with_outputs
from swin_deploy.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.measures import decibels, energies, relative_error
from swin_deploy.values.options import Batch
from swin_deploy.values.results import BlockResult
from swin_deploy.values.spec import Arrays

# Each image costs about one eager run for every two blocks.
MOST_IMAGES = 4


def compare_blocks(
    bundle: Bundle, checkpoint: Checkpoint, feed: Feed, limit: float, kernels: bool
) -> tuple[list[BlockResult], str]:
    """Compare the stem, each block, each merge and the outputs with the plain eager model, and say what ran.

    A block diverges if what it adds to the residual stream is below `limit`, given the same input. Its cost
    is how far the outputs move when the eager model takes over after it instead of before it.
    """
    plain = PlainSwin(checkpoint.spec, checkpoint.weights, feed.signature.kinds)
    steps = list(plain.steps())
    names = [name for name, _ in steps]
    model = onnx.load(bundle.path / MODEL)
    written = {name for node in model.graph.node for name in node.output}
    assert written >= set(names), f"the graph lost the names {set(names) - written}"
    drift, own = np.zeros((2, len(steps) + 1, 2))
    costs = np.zeros(len(steps) + 1)

    single = bundle.taking(replace(bundle.manifest.signature, batch=Batch()))
    runner = OnnxRuntimeRunner(single, model=with_outputs(model, names), kernels=kernels, spin=False)
    with runner, torch.inference_mode():
        for image in feed.spread(MOST_IMAGES).singles("Blocks"):
            seen = runner.run_some(image.graph_input)
            exact = given = torch.from_numpy(image.eager_input)
            reference = finished = _arrays(plain(exact))
            for index, (name, step) in enumerate(steps):
                exact, wanted = step(exact), step(given)
                actual = torch.from_numpy(seen[f"probe/{name}"]).reshape(wanted.shape)
                before = given if ".block" in name else 0
                drift[index] += energies(exact.numpy(), actual.numpy())[0]
                own[index] += energies((wanted - before).numpy(), (actual - before).numpy())[0]
                previous, finished = finished, finished | _arrays(plain.run_from(index + 1, actual))
                costs[index] += relative_error(reference, previous, finished)
                given = actual
            drift[-1] += sum(energies(reference[name], seen[name])[0] for name in reference)
            own[-1] += sum(energies(finished[name], seen[name])[0] for name in reference)
            costs[-1] += relative_error(reference, finished, seen)

    costs = np.nan_to_num(costs, nan=0, posinf=0)
    shares = 100 * costs / (costs.sum() or 1)
    return [
        BlockResult(name, decibels(*drift[i]), decibels(*own[i]), float(shares[i]), decibels(*own[i]) < limit)
        for i, name in enumerate([*names, "outputs"])
    ], runner.path


def _arrays(tensors: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
