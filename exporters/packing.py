"""INT8 weights for CPUs: quantised so that no instruction saturates, and packed for the kernels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from swin_deploy.kernels.contract import GROUP, PANEL, QUAD
from swin_deploy.making.swin.windows import round_up
from swin_deploy.support.arrays import Array

# Without VNNI, x86 adds two neighbouring uint8 x int8 products in a saturating int16.
# 255 * 128 fits, so neighbouring weights may sum to this much.
PAIR_LIMIT = 128
# There, our kernels also add a pair to the same pair of the next quad, with activations of at most 186.
# The positive weights of those four, and the negative ones, may each sum to this much.
FOUR_LIMIT = 176


@dataclass(frozen=True)
class PackedLinear:
    """A linear layer with its inputs padded to an even number of quads and its outputs to whole panels.

    weight: int8 [panels, quads, PANEL, QUAD], the order in which the kernels read it.
    scale, bias: one for each padded output.
    sums: [groups, padded outputs], the weights summed over each GROUP of inputs, to cancel zero points.
    """

    weight: Array
    scale: Array
    bias: Array
    sums: Array


def integer_weights(weight: Array) -> tuple[Array, Array]:
    """Quantise [outputs, inputs]: the padded int8 matrix, and one scale for each of its rows."""
    outputs, inputs = weight.shape
    weight = np.pad(weight, ((0, round_up(outputs, PANEL) - outputs), (0, round_up(inputs, 2 * QUAD) - inputs)))
    # [output, step, quad, pair, member], with the four weights of one sum each in a plane of their own.
    a, b, c, d = np.ascontiguousarray(weight.reshape(len(weight), -1, 2, 2, 2).transpose(2, 4, 0, 3, 1)).reshape(
        4, len(weight), -1
    )
    # Rounding moves a weight by at most a half, so each sum must start that much inside its limit.
    needs = (
        np.abs(weight).max(axis=1) / 127,
        np.maximum(np.abs(a + b), np.abs(c + d)).max(axis=1) / (PAIR_LIMIT - 0.01),
        (np.abs(a) + np.abs(b) + np.abs(c) + np.abs(d) + np.abs(a + b + c + d)).max(axis=1) / 2 / (FOUR_LIMIT - 1.01),
    )
    scale = np.maximum(np.max(needs, axis=0), np.finfo(np.float32).tiny)
    return np.rint(weight / scale[:, None]).astype(np.int8), scale


def pack_linear(weight: Array, bias: Array | None) -> PackedLinear:
    outputs, inputs = weight.shape
    integers, scale = integer_weights(weight)
    sums = np.add.reduceat(integers, np.arange(0, inputs, GROUP), axis=1, dtype=np.int32)
    return PackedLinear(
        weight=np.ascontiguousarray(integers.reshape(-1, PANEL, integers.shape[1] // QUAD, QUAD).swapaxes(1, 2)),
        scale=scale,
        bias=np.pad(np.zeros(outputs, np.float32) if bias is None else bias, (0, len(scale) - outputs)),
        sums=np.ascontiguousarray(sums.T, np.float32),
    )
