"""Tracing a whole model, with one placeholder node for each part that we replace.

This uses PyTorch's TorchScript exporter: it is the one that writes opset 17, and it takes seconds.
"""

from __future__ import annotations

import io
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn

from swin_deploy.cuts.cut import Cut, first_tensor, grid_of
from swin_deploy.cuts.survey import Survey, sample
from swin_deploy.eager.network import call, inputs_for, intercepted
from swin_deploy.eager.watcher import DATA, Watcher
from swin_deploy.errors import InputError, first_line
from swin_deploy.exporters.graph import IR_VERSIONS, check_fits_one_file, declare
from swin_deploy.exporters.rewrites import Rewrites
from swin_deploy.exporters.simplify import fold
from swin_deploy.support.quiet import silenced
from swin_deploy.values.network import TRACED, Network
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import INPUT_NAME

PLACEHOLDER = "ai.swin_deploy.placeholder"
_DATA_DEPENDENT = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}


@dataclass(frozen=True)
class Trace:
    """The graph takes normalised images, and also outputs the scores of its `choices`.

    A part is `placed` unless no output needs it. `frozen` lists the places where a size became a Python value, and
    so will not follow the input.
    """

    model: onnx.ModelProto
    opset: int
    signature: Signature
    choices: tuple[str, ...]
    placed: tuple[str, ...]
    frozen: tuple[str, ...]


def trace(network: Network, survey: Survey, least_opset: int) -> Trace:
    """At the first opset that has every operator."""
    check_fits_one_file(sum(4 * parameter.numel() for parameter in network.module.parameters()))
    signature, batch = survey.signature, survey.signature.batch
    inputs = inputs_for(
        network, signature, sample(network, signature, signature.size, batch.min if batch.fixed else max(batch.min, 2))
    )
    names = [f"{TRACED}input_{index}" for index in range(len(inputs))]
    axes = {
        name: {0: "batch"} if signature.port(own).batched and not batch.fixed else {}
        for name, own in zip(names, inputs, strict=True)
    }
    if signature.sizes:
        axes[names[0]] |= {2: "height", 3: "width"}
    opset = least_opset
    while True:
        root, file = _Root(network, survey, list(inputs)), io.BytesIO()
        try:
            # The exporter prints a graph that it fails on. Its warnings concern what the watcher judges more exactly.
            with warnings.catch_warnings(), torch.no_grad(), silenced(1):
                warnings.simplefilter("ignore")
                options: dict[str, Any] = {
                    "input_names": names,
                    "dynamic_axes": axes,
                    "custom_opsets": {PLACEHOLDER: 1},
                    "autograd_inlining": False,
                }
                torch.onnx.export(root, tuple(inputs.values()), file, dynamo=False, opset_version=opset, **options)  # type: ignore[arg-type]
            break
        except InputError:
            raise
        except Exception as error:
            if "version" not in str(error) or "added in" not in str(error) or opset == max(IR_VERSIONS):
                raise _untraceable(_scope(error) or root.watcher.stack[-1], first_line(error)) from error
            opset += 1
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    del file
    _describe_placeholders(model.graph, root.placed, signature)
    try:
        model = ir.from_proto(fold(ir.to_proto(model)))
    except Exception as error:
        raise _untraceable("", f"the exporter wrote a faulty graph: {first_line(error)}") from error
    signature, choices = _name_values(model, signature, names, list(root.watcher.scores))
    placed = tuple(node.attributes["cut"].as_string() for node in model.graph if node.domain == PLACEHOLDER)
    frozen = dict.fromkeys(f"{path or 'the model'} ({place})" for path, place in root.watcher.size_escapes)
    return Trace(ir.to_proto(model), opset, signature, choices, placed, tuple(frozen))


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, grid: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
        # Only the shape matters to a trace, but an assertion further on may want values that differ.
        return torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))

    @staticmethod
    def symbolic(g: Any, x: Any, grid: Any, name: str, shape: tuple[int, ...]) -> Any:
        return g.op(f"{PLACEHOLDER}::Cut", x, grid, cut_s=name).setType(x.type().with_sizes([None] * 3))


class _Root(nn.Module):
    """The model with tensors in and out: its outputs, and then the scores of its choices."""

    def __init__(self, network: Network, survey: Survey, names: list[str]) -> None:
        super().__init__()
        self._survey, self._names, self._constants = survey, names, network.constants
        self.model = intercepted(network.module, {cut.path for cut in survey.cuts.values()}, self._stand_in)
        self.watcher = Watcher(self.model)
        self.placed: dict[str, tuple[int, ...]] = {}
        self._last: tuple[Tensor, Any, Tensor] | None = None
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for tensor in inputs:
            self.watcher.mark(tensor, DATA)
        with Rewrites(), self.watcher:
            outputs = call(self.model, dict(zip(self._names, inputs, strict=True)), self._constants)
        for path, place in self.watcher.escapes:
            raise _untraceable(path, f"{place} turns a tensor's values into Python's, which a graph would freeze")
        if outputs.keys() != self._survey.signature.outputs.keys():
            raise _untraceable("", "it gives other outputs when it is traced")
        first, *others = outputs.values()
        if self.watcher.escaped_sizes and (self._survey.signature.sizes or not self._survey.signature.batch.fixed):
            first = _guarded(first, self.watcher.escaped_sizes)
        return (first, *others, *self.watcher.scores.values())

    def _stand_in(self, name: str, module: nn.Module, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        cut, x = self._survey.cuts.get(name), first_tensor(args, kwargs)
        if cut is None or x is None:
            return own(*args, **kwargs)
        with self.watcher.paused():
            result = self._placed(name, cut, x, grid_of(x, cut.takes, module, [*args, *kwargs.values()]))
            self.watcher.mark(result if cut.rest is None else result[0], self.watcher.marks(x))
        return result

    def _placed(self, name: str, cut: Cut, x: Tensor, grid: Any) -> Any:
        grid = grid if self._survey.signature.sizes else cut.grid
        # Parts that follow each other on one map share its geometry.
        if self._last and self._last[0] is x:
            _, grid, sides = self._last
        else:
            sides = torch.stack([side if torch.is_tensor(side) else torch.tensor(side) for side in grid])
        if cut.kind != "stem":
            x = x.flatten(1, 2) if cut.takes == "map" else x.flatten(2).mT if cut.takes == "planes" else x
        elif self._survey.signature.sizes and cut.spec.dialect.stem == "pad":
            down, across = ((cut.spec.patch - side % cut.spec.patch) % cut.spec.patch for side in grid)
            x = F.pad(x, (0, across, 0, down))
        after = cut.grid_after(grid)
        shape = self.placed[name] = (int(x.shape[0]), int(after[0]) * int(after[1]), cut.width)
        result = cut.result(_Placeholder.apply(x, sides, name, shape), after)
        self._last = (result if cut.rest is None else result[0], grid, sides) if cut.kind == "block" else None
        return result


def _guarded(y: Tensor, sizes: list[Tensor]) -> Tensor:
    """`y`, in a graph that fails if one of these changes, as the model would then take another path."""
    changes = [(size.float() != torch.from_numpy(size.float().numpy().copy())).long().sum() for size in sizes]
    copies: Any = 1 + torch.stack(changes).sum()
    return y.unsqueeze(0).reshape(copies, *y.shape).squeeze(0)


def _describe_placeholders(graph: ir.Graph, placed: dict[str, tuple[int, ...]], signature: Signature) -> None:
    """With the placeholders' shapes known, the size arithmetic around them folds."""
    rows = signature.batch.min if signature.batch.fixed else max(signature.batch.min, 2)
    for node in graph:
        if node.domain == PLACEHOLDER:
            name = node.attributes["cut"].as_string()
            own_rows, tokens, width = placed[name]
            batch = own_rows if signature.batch.fixed else "batch" if own_rows == rows else None
            node.outputs[0].dtype = ir.DataType.FLOAT
            node.outputs[0].shape = ir.Shape([batch, None if signature.sizes else tokens, width])
        else:  # The exporter's own inference guesses at shapes behind a node that it does not know.
            for value in node.outputs:
                value.shape = (
                    None if not value.is_graph_output() or value.shape is None else ir.Shape([None] * len(value.shape))
                )


def _name_values(
    model: ir.Model, signature: Signature, traced_inputs: list[str], scores: list[str]
) -> tuple[Signature, tuple[str, ...]]:
    """Give the inputs and outputs the user's names, and move every other name out of their way."""
    graph = model.graph
    for node in graph.all_nodes():
        node.name = f"{TRACED}{(node.name or node.op_type).lstrip('/')}"
    values = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    for value in dict.fromkeys(values):
        value.name = f"{TRACED}{value.name}" if value.name else ""
    # The exporter drops an input that nothing reads, and the caller would still pass it.
    by_name = {value.name: value for value in graph.inputs}
    inputs = {
        name: by_name.get(own) or ir.val(own)
        for name, own in zip([INPUT_NAME, *signature.inputs], traced_inputs, strict=True)
    }
    graph.inputs.clear()
    graph.inputs.extend(inputs.values())
    for name, value in inputs.items():
        value.name = name
        declare(value, replace(signature, input_type="float32"), name)

    results, count = list(graph.outputs), len(signature.outputs)
    graph.outputs.clear()
    varies = any(node.op_type in _DATA_DEPENDENT for node in graph.all_nodes())
    for name, result in zip(list(signature.outputs), results, strict=False):
        if varies:
            signature = _with_inferred_shape(signature, name, result.shape)
        if name in inputs and _source(result) is not inputs[name]:
            raise InputError(f"The model has both an input and another output named {name}. Rename the output.")
        graph.outputs.append(inputs.get(name) or _named(graph, result, name))
        declare(graph.outputs[-1], signature, name)
    # A choice that no output depends on, such as one in an assertion, leaves no trace.
    needed = {value for node in _ancestors(graph.outputs) for value in node.inputs}
    choices = {
        name: _source(result) for name, result in zip(scores, results[count:], strict=True) if _source(result) in needed
    }
    for name, result in choices.items():
        graph.outputs.append(_named(graph, result, name))
    RemoveUnusedNodesPass()(model)
    return signature, tuple(choices)


def _named(graph: ir.Graph, source: ir.Value, name: str) -> ir.Value:
    value = ir.val(name, source.dtype, source.shape)
    graph.append(ir.node("Identity", [source], outputs=[value], name=f"{TRACED}{name}/Identity"))
    return value


def _source(value: Any) -> ir.Value:
    while (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return value


def _ancestors(values: Any) -> set[ir.Node]:
    nodes, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) and (node := value.producer()) and node not in nodes:
            nodes.add(node)
            pending += [each for inner in ir.traversal.RecursiveGraphIterator([node]) for each in inner.inputs]  # type: ignore[arg-type]
    return nodes


def _with_inferred_shape(signature: Signature, name: str, inferred: ir.Shape | None) -> Signature:
    """Where a graph selects by value, a length that inference cannot prove may differ for the next image."""
    port = signature.ports[name]
    full = (signature.batch.min,) * port.batched + port.shape
    known = (
        [isinstance(side, int) for side in inferred]
        if inferred is not None and len(inferred) == len(full)
        else [False] * len(full)
    )
    shape = tuple(side if proven else None for side, proven in zip(full, known, strict=True))
    batched = port.batched and (known[0] or signature.batch.max > 1)
    outputs = signature.outputs | {name: (1,) * (port.batched and not batched) + signature.outputs[name]}
    return replace(
        signature,
        outputs=outputs,
        ports=signature.ports | {name: replace(port, shape=shape[batched:], batched=batched)},
    )


def _scope(error: BaseException) -> str | None:
    """The submodule of the node that the exporter was converting."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [value for frame in frames for value in frame.f_locals.values() if isinstance(value, torch.Node)]
    if not (scopes := list(filter(None, (node.scopeName() for node in nodes)))):
        return None
    return ".".join(part.partition("::")[2] for part in scopes[-1].split("/")[2:])


def _untraceable(path: str, cause: str) -> InputError:
    where = f"The submodule {path}" if path else "The model's own forward pass"
    return InputError(
        f"{where} cannot be traced ({cause}). Nothing was published. Write that step in tensor operators that ONNX "
        "has, or export a module that stops before it."
    )
