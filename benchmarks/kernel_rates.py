"""How fast each kind of kernel multiplies, against the bare INT8 instructions of this CPU."""

from __future__ import annotations

import math
import subprocess
from collections import Counter
from pathlib import Path

import onnx_ir as ir

from swin_deploy.bundle.store import MODEL, open_bundle
from swin_deploy.kernels import DOMAIN, instruction_set
from swin_deploy.measuring.timing.profile import kind_of, node_times
from swin_deploy.support.arrays import Array

# A kind that takes less of the time is not listed.
_LEAST_SHARE = 0.05


def peak_program(work: Path) -> Path:
    """Given a number of threads, it prints their GMAC/s with everything in registers: AMX's, if the kernels use it."""
    program = (work / "peak").absolute()
    source = Path(__file__).with_name("peak.cpp")
    tiles = ["-DSWIN_AMX"] if instruction_set() == "amx" else []
    subprocess.run(["g++", "-O2", "-march=native", "-pthread", *tiles, source, "-o", program], check=True)
    return program


def kernel_rates(folder: Path, x: Array, threads: int, work: Path) -> tuple[float, dict[str, float]]:
    """The share of a run that is spent in our kernels, and each kind's share of the peak.

    A kind's multiplies are those of its weights, as a direct algorithm would do them, and attention's two products.
    So Winograd can pass 100%.
    """
    nodes = {node.name: node for node in ir.load(folder / MODEL).graph if node.domain == DOMAIN}
    times = node_times(open_bundle(folder), x, threads)
    milliseconds = Counter[str]()
    multiplies = Counter[str]()
    for name, (operator, time) in times.items():
        if name in nodes:
            milliseconds[kind_of(operator)] += time
            multiplies[kind_of(operator)] += _multiplies(nodes[name]) + _attention_multiplies(nodes[name])
    total = sum(time for _, time in times.values())
    peak = 1e6 * float(subprocess.check_output([peak_program(work), str(threads)]))
    listed = [kind for kind, time in milliseconds.most_common() if multiplies[kind] and time >= _LEAST_SHARE * total]
    return milliseconds.total() / total, {kind: multiplies[kind] / milliseconds[kind] / peak for kind in listed}


def _multiplies(node: ir.Node) -> int:
    """Each weight meets each position of the result, or of the input where that has fewer."""
    matrices = (value.const_value for value in node.inputs if ".weight" in value.name and value.const_value)
    weights = sum(math.prod(matrix.shape) for matrix in matrices if len(matrix.shape) > 2)
    shapes = (value.shape for value in (node.inputs[0], node.outputs[0]))
    return weights * min((math.prod(shape[:-1]) for shape in shapes if shape and shape.is_static()), default=0)


def _attention_multiplies(node: ir.Node) -> int:
    """Each value of the result meets every key of its window twice. Padding adds nothing, and a mask saves nothing."""
    biases = [value.const_value for value in node.inputs if value.name.endswith(".position_bias") and value.const_value]
    shape = node.outputs[0].shape
    return 2 * math.prod(shape) * biases[0].shape[1] if biases and shape and shape.is_static() else 0
