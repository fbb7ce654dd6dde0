"""Keeping in 16 bits what INT8 would ruin in a V2 model.

V2 multiplies each cosine by a learned scale of up to 100. Attention then nearly picks one key, and magnifies the
rounding of its own layers and of every step before it. How much depends on the weights, so it is measured.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from swin_deploy.exporters.fp16_fused import halve_fused
from swin_deploy.images.feed import Feed
from swin_deploy.kernels import DOMAIN
from swin_deploy.parity.probes import single_inputs, with_outputs
from swin_deploy.runners.onnxruntime import open_session
from swin_deploy.values.measures import comparable, sqnr
from swin_deploy.values.spec import Arrays

Step = tuple[str, str]

# V2 starts its training at 10.
_SHARP_SCALE = 20
# Room for other images than those that were measured, and for the other path.
_MARGIN_DB = 5
_IMAGES = 8


def widen(
    narrow: onnx.ModelProto,
    fp32: bytes,
    write: Callable[[set[Step]], onnx.ModelProto],
    feed: Feed,
    examples: Arrays | None,
    min_sqnr: float,
) -> tuple[onnx.ModelProto, list[Step]]:
    """The narrowest graph that clears the limit, or else the widest, and its steps in 16 bits.

    write(steps) gives the INT8 graph with those steps as FP32 nodes. The sharp attentions go first. Then come the
    steps before them, a third at a time from the start, since early errors are magnified most often.
    """
    steps, sharp = _steps(narrow)
    if not sharp:
        return narrow, []
    signature, inputs = feed.signature, list(single_inputs(feed.spread(_IMAGES), examples, "Measuring sensitivity"))
    names = [name for name in signature.outputs if not signature.port(name).after_choice]

    def run(model: onnx.ModelProto) -> list[np.ndarray]:
        session = open_session(with_outputs(model, [], free=not signature.whole), ranged=True)
        results = [session.run(names, each) for each in inputs] if names else []
        return [np.concatenate([y.ravel() for y in ys])[None] for ys in zip(*results, strict=True)]

    wanted, model, wide = run(onnx.load_from_string(fp32)), narrow, set[Step]()
    for thirds in range(4):
        if all(sqnr(*comparable(*pair)) >= min_sqnr + _MARGIN_DB for pair in zip(wanted, run(model), strict=True)):
            break
        wide = {*sharp, *steps[: steps.index(sharp[-1]) * thirds // 3]}
        mixed = ir.from_proto(write(wide))
        halve_fused(mixed, widened=True)
        model = ir.to_proto(mixed)
    return model, [step for step in steps if step in wide]


def _steps(model: onnx.ModelProto) -> tuple[list[Step], list[Step]]:
    """The graph's steps in order, and the attentions among them that have a sharp head."""
    tensors, steps, sharp = {tensor.name: tensor for tensor in model.graph.initializer}, [], []
    for node in model.graph.node:
        kind = next((kind for kind in ("attention", "merge") if node.op_type.lower().endswith(kind)), None)
        if node.domain == DOMAIN and kind:
            steps.append((node.name.rpartition("/")[0], kind))
            if kind == "attention" and onnx.numpy_helper.to_array(tensors[node.input[-1]]).max() > _SHARP_SCALE:
                sharp.append(steps[-1])
            steps += [(steps[-1][0], "mlp")] * (kind == "attention")  # It may not be a fused node.
    return steps, sharp
