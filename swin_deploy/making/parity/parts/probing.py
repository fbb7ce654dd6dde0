"""Running a bundle's graph so that it shows many inner tensors, which together may not fit in memory.

A session holds all its outputs at once. So the graph is run a piece at a time, and what a piece gives goes to disk.
The later pieces, and then the checks, read it from there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import TensorProto
from onnx.helper import make_node, make_tensor_value_info

from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.bundle.store import Bundle
from swin_deploy.exporters.probes import add_probes, piece_of, probe_name
from swin_deploy.serving.runners.routes import Route
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.spool import SpooledArrays

_BYTES_AT_ONCE = 2**27
# A tensor whose shape the graph leaves open is taken to have this many values for each value of the image.
_USUAL_GROWTH = 16


def in_groups(names: Iterable[str], size: Callable[[str], int]) -> Iterator[list[str]]:
    """The tensors in their order, as many at a time as may be in memory together. `size` gives one's bytes."""
    group: list[str] = []
    total = 0
    for name in names:
        if group and total + size(name) > _BYTES_AT_ONCE:
            yield group
            group = []
            total = 0
        group.append(name)
        total += size(name)
    yield group


def run_probed(
    bundle: Bundle, model: onnx.ModelProto, route: Route, names: Iterable[str], feeds: Sequence[Arrays]
) -> tuple[list[SpooledArrays], str | None]:
    """For each feed, the graph's outputs, and these tensors by `probe_name`. Also returns the kernels that ran."""
    graph = model.graph
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    places = {name: index for index, node in enumerate(graph.node) for name in node.output}
    weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    images = max((feed[INPUT_NAME] for feed in feeds), key=lambda array: array.size)

    def size(name: str) -> int:
        """Its node's weights count too, as a session may unpack them."""
        read = graph.node[places[name]].input if name in places else ()
        return 4 * (_values(types.get(name), images) + sum(weights.get(each, 0) for each in read))

    groups = list(in_groups(sorted(set(names), key=lambda name: (places.get(name, -1), name)), size))
    recorded = [SpooledArrays() for _ in feeds]
    # The tensors that later pieces need not compute again, with their types. A probe holds any float exactly.
    known: dict[str, int] = {}
    kernels = None
    for group in groups:
        outputs = graph.output if group is groups[-1] else []
        piece, given = piece_of(model, [*group, *(output.name for output in outputs)], known)
        piece.graph.output.extend(outputs)
        add_probes(piece.graph, group, any_batch=not bundle.manifest.signature.holds_batch)
        _take_probes(piece.graph, {name: known[name] for name in given}, recorded)
        with route.open_for_check(bundle, piece.SerializeToString()) as runner:
            kernels = kernels or runner.kernels
            for feed, tensors in zip(feeds, recorded, strict=True):
                tensors.add(runner._run(**feed, **{name: tensors[name] for name in map(probe_name, given)}))
        for name in types.keys() & group:
            if types[name].elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16):
                known[name] = types[name].elem_type
    return recorded, kernels


def _values(declared: onnx.TypeProto.Tensor | None, images: Array) -> int:
    """About how many values a tensor has for this batch."""
    if declared is None or not declared.shape.dim:
        return _USUAL_GROWTH * images.size
    batch, *sides = (axis.dim_value for axis in declared.shape.dim)  # An open length is 0.
    return (batch or len(images)) * math.prod(sides) or _USUAL_GROWTH * images.size


def _take_probes(graph: onnx.GraphProto, types: Mapping[str, int], recorded: Sequence[SpooledArrays]) -> None:
    """Have a piece compute each of these tensors from its probe, which becomes an input."""
    for name, element in types.items():
        probe = probe_name(name)
        lengths = zip(*(tensors.shapes[probe] for tensors in recorded), strict=True)
        shape = [seen[0] if len(set(seen)) == 1 else None for seen in lengths]
        graph.input.append(make_tensor_value_info(probe, TensorProto.FLOAT, shape))
        graph.node.insert(0, make_node("Cast", [probe], [name], to=element))
