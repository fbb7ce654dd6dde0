"""Models whose every size is awkward for a vector unit, and the kernels' arithmetic written plainly."""

import functools
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from swin_deploy.exporters.fp16_fused import convert_fused_nodes
from swin_deploy.exporters.packing import pack_linear
from swin_deploy.exporters.probes import probed
from swin_deploy.kernels import DOMAIN, instruction_set
from swin_deploy.kernels.contract import GROUP, write_header
from swin_deploy.making.parts.base import EXACT, Rounding
from swin_deploy.making.parts.writing import Style
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.support.sqnr import sqnr
from tests.models import FUSED_INT8, as_proto, assembled, load, model_of, noise, small_swin

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "swin_deploy/kernels/src"
needs_kernels = pytest.mark.skipif(not instruction_set(), reason="the fused kernels are not built, or need AVX2")

WITH_VNNI = ["portable", "avx-vnni", "avx512-vnni", "amx"]  # Or with as many steps.
# The least SQNR of a fused node against the plain model. INT8's reference quantises too, so only rare flips remain.
LIMITS = {"int8": 47, "fp16": 62, "fp32": 115}
RAGGED = {
    "tiny": {"embed_dim": 5, "num_heads": [1, 2], "window": 2, "size": (9, 14), "patch_size": 2, "in_chans": 1},
    "odd heads": {"embed_dim": 21, "num_heads": [3, 2], "window": 5, "size": (45, 70), "mlp_ratio": 3},
    "several groups": {"embed_dim": 202, "num_heads": [2, 4], "window": 3, "size": (28, 20)},
    "large window": {"embed_dim": 32, "window": 12, "size": (100, 60), "qkv_bias": False},
    "lone query, two sums": {"embed_dim": 64, "num_heads": [1, 4], "window": 9, "size": (72, 40)},
    "many chunks": {"embed_dim": 48, "num_heads": [3, 3], "window": 7, "size": (112, 168)},
    "one token": {"embed_dim": 16, "window": 4, "size": (6, 7), "patch_size": 3},
}


def fused_graph(checkpoint, size, precision="int8"):
    model = model_of(checkpoint, size, "features")
    graph = assembled(model, FUSED_INT8 if precision == "int8" else Style(fused=True))
    if precision == "fp16":
        plan = {layer.name: "fp16" for part in model.parts for layer in part.layers}
        convert_fused_nodes(graph, plan, compute_in_fp32=False)
    return as_proto(graph)


@functools.cache
def _ragged_checkpoint(name, version):
    return load(small_swin(version, **RAGGED[name]))


def ragged_case(name, version, batch=3, precision="int8"):
    """The checkpoint, its features graph and an input."""
    options, checkpoint = RAGGED[name], _ragged_checkpoint(name, version)
    graph = fused_graph(checkpoint, options["size"], precision)
    return checkpoint, graph, noise(options["size"], batch, options.get("in_chans", 3))


def _rounded(x, axes, steps):
    low, high = x.amin(axes, True).clamp(max=0), x.amax(axes, True).clamp(min=0)
    scale = ((high - low) / steps).clamp(min=1e-20)
    zero = (-low / scale).round()
    return ((x / scale + zero).round().clamp(0, 255) - zero) * scale


def as_kernels(vnni):
    """One scale for each token and group."""
    return lambda x, name: torch.cat([_rounded(group, -1, 255 if vnni else 185) for group in x.split(GROUP, -1)], -1)


def as_standard_operators(x, name):
    """One scale for the whole of a single image, after two kinds of layer have levelled their tokens."""
    floor = {"fc2": 1.0, "reduction": 1e-30}.get(name.rpartition(".")[2])
    size = x.abs().amax(-1, True).clamp(min=floor) if floor else 1
    return _rounded(x / size, tuple(range(x.ndim)), 255) * size


class Quantised(Rounding):
    """Each linear layer with its weights quantised, and its input passed through `rounded`."""

    def __init__(self, rounded):
        self.rounded = rounded

    def linear(self, x, layer):
        outputs, inputs = layer.weight.shape
        packed = pack_linear(layer.weight, None)
        matrix = packed.weight.swapaxes(1, 2).reshape(len(packed.scale), -1) * packed.scale[:, None]
        dequantised = replace(layer, weight=np.ascontiguousarray(matrix[:outputs, :inputs]))
        return super().linear(self.rounded(x, layer.name), dequantised)


def compile_library(folder, sources, flags, compiler="g++", isa_flags=()):
    """Build sources into a library with the package's own flags, which `flags` and `isa_flags` may override."""
    own = runpy.run_path(str(ROOT / "setup.py"))
    common, isa_flags = (
        [compiler, *own["FLAGS"], "-fPIC", "-Werror", f"-I{folder}", *flags],
        own["ISA_FLAGS"] | dict(isa_flags),
    )
    write_header(folder)
    objects = [folder / f"{source.stem}.o" for source in sources]
    for source, target in zip(sources, objects, strict=True):
        subprocess.run([*common, *isa_flags.get(source.name, []), "-c", source, "-o", target], check=True)
    subprocess.run([*common, "-shared", *objects, "-o", folder / "kernels.so"], check=True)
    return folder / "kernels.so"


def assert_steps_match(checkpoint, x, graph, rounded, fused, limit=LIMITS["int8"]):
    """Each fused node's output against the plain model on the same input, with INT8's rounding if there is one."""
    rounding = Quantised(rounded) if rounded else EXACT
    parts = model_of(checkpoint, x.shape[2:], "features").parts
    names = [node.output[0] for node in graph.graph.node if node.domain == DOMAIN]
    session = open_session(probed(graph, names, any_batch=True), threads=2, fused=fused)
    seen = session.run([f"probe/{name}" for name in names], {"pixel_values": x})
    given = torch.from_numpy(x).permute(0, 2, 3, 1)
    for name, part, output in zip(names, parts, seen, strict=True):
        wanted = part.compute({"x": given}, rounding)
        given = torch.from_numpy(output).reshape(wanted.shape)
        assert (found := sqnr(wanted.numpy(), given.numpy())) >= (100 if name == "stem" else limit), (name, found)
