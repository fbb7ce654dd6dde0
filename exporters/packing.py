"""INT8 weights for CPUs: quantised so that no instruction saturates, and packed for the kernels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from swin_deploy.kernels.contract import GROUP, PANEL, QUAD
from swin_deploy.static.geometry import round_up
from swin_deploy.values.spec import Array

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


def pack_linear(weight: Array, bias: Array | None) -> PackedLinear:
    """Quantise [outputs, inputs] with one scale for each output."""
    outputs, inputs = weight.shape
    extra = round_up(outputs, PANEL) - outputs
    weight = np.pad(weight, ((0, extra), (0, round_up(inputs, 2 * QUAD) - inputs)))
    fours = weight.reshape(len(weight), -1, 2, 2, 2)  # [output, step, quad, pair, member]
    a, b, c, d = (fours[:, :, quad, :, member] for quad in (0, 1) for member in (0, 1))
    # Rounding moves a weight by at most a half, so each sum must start that much inside its limit.
    needs = (
        np.abs(fours) / 127,
        np.maximum(np.abs(a + b), np.abs(c + d)) / (PAIR_LIMIT - 0.01),
        (np.abs(a) + np.abs(b) + np.abs(c) + np.abs(d) + np.abs(a + b + c + d)) / 2 / (FOUR_LIMIT - 1.01),
    )
    scale = np.max([need.reshape(len(weight), -1).max(axis=1) for need in needs], axis=0)
    scale = np.maximum(scale, np.finfo(np.float32).tiny)
    integers = np.rint(weight / scale[:, None]).astype(np.int8)
    sums = np.add.reduceat(integers, np.arange(0, inputs, GROUP), axis=1, dtype=np.int32)
    return PackedLinear(
        weight=np.ascontiguousarray(integers.reshape(-1, PANEL, weight.shape[1] // QUAD, QUAD).swapaxes(1, 2)),
        scale=scale,
        bias=np.pad(np.zeros(outputs, np.float32) if bias is None else bias, (0, extra)),
        sums=np.ascontiguousarray(sums.T, np.float32),
    )
