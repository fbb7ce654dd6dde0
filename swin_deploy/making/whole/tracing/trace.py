"""Tracing a module, with one placeholder node for each submodule that we replace.

This uses PyTorch's TorchScript exporter: it is the one that writes opset 17, and it takes seconds.
"""

from __future__ import annotations

import io
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.onnx.errors import UnsupportedOperatorError

from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError, first_line
from swin_deploy.exporters.graph import IR_VERSIONS
from swin_deploy.exporters.simplify import fold
from swin_deploy.making.parts import placeholders
from swin_deploy.making.parts.from_module.sites import Site, first_tensor, grid_of
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.parts.kinds import deformable_convolution
from swin_deploy.making.sources.code_lines import failing_line
from swin_deploy.making.whole.eager.forward import ForwardPass, Stop, SubmoduleCall, Unexportable, intercept
from swin_deploy.making.whole.eager.rewrites import Rewrites, scripted_floor_division
from swin_deploy.making.whole.eager.watcher import Escape, Watcher
from swin_deploy.making.whole.tracing.aliases import Aliases
from swin_deploy.making.whole.tracing.deformable import DeformableConvolutions, numbered_placeholders
from swin_deploy.making.whole.tracing.exact_sizes import ExactSizes, rounding_of_sizes
from swin_deploy.making.whole.tracing.long_clips import long_clips_chosen_in_the_graph
from swin_deploy.making.whole.tracing.pasting import masks_pasted_at_once
from swin_deploy.making.whole.trials.survey import Survey
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.quiet import silenced


@dataclass(frozen=True)
class Trace:
    """The graph as the exporter wrote it, with its constants folded. It takes normalised images.

    inputs: what the exporter calls the image and each other input. It drops one that nothing reads.
    Its outputs are the model's, then the scores of each of the `selections`, and then the values of the `escapes`.
    examples: the inputs that it was traced with, by the user's names. `results` has what each submodule gave for them,
        and `convolved` what each deformable convolution gave.
    """

    model: ir.Model
    inputs: list[str]
    selections: list[str]
    escapes: list[tuple[Escape, Array]]
    examples: Arrays
    results: Arrays
    convolved: list[Array]


def trace(forward: ForwardPass, survey: Survey, least_opset: int) -> Trace:
    """Trace at the first opset that has every operator."""
    signature = survey.signature
    # At a batch of one, the tracer could not tell the batch from an axis that broadcasts.
    rows = signature.batch.min if signature.batch.fixed else max(signature.batch.min, 2)
    pixel_values = forward.images(signature.size, range(rows))
    results = _results_of_submodules(forward, survey, pixel_values)
    opset = least_opset
    while True:
        with forward.borrowed.lent() as module:
            inputs = forward.graph_inputs(pixel_values)
            root = _Root(module, forward, survey, list(inputs), results)
            try:
                model = _export(root, inputs, signature, opset)
                break
            except InputError:
                raise
            except Exception as error:
                in_later_opset = isinstance(error, UnsupportedOperatorError) and "added in" in str(error)
                if not in_later_opset or opset == max(IR_VERSIONS):
                    cause = first_line(error)
                    if line := failing_line(error):
                        cause += f", at {line}"
                    raise untraceable(_scope(error) or root.watcher.path, cause) from error
        opset += 1
    root.deformable.complete(model.graph)
    _describe_placeholders(model.graph, results, root.deformable.results, signature, rows)
    try:
        model = fold(model)
    except Exception as error:
        raise untraceable("", f"the exporter wrote a faulty graph: {first_line(error)}") from error
    escapes = [(escape, escape.value.numpy().copy()) for escape in root.watcher.escapes]
    examples = {name: tensor.numpy() for name, tensor in forward.graph_inputs(pixel_values).items()}
    return Trace(
        model, _input_names(len(inputs)), list(root.watcher.scores), escapes, examples, results, root.deformable.results
    )


def untraceable(path: str, cause: str) -> InputError:
    where = f"The submodule {path}" if path else "The model's own forward pass"
    return Unexportable(
        f"{where} cannot be traced ({cause}). Nothing was published. Write that step in tensor operators that ONNX "
        "has, or export a module that stops before it.",
        path,
    )


def _results_of_submodules(forward: ForwardPass, survey: Survey, pixel_values: Array) -> Arrays:
    """What each submodule gives for this batch, as tokens. With them, the traced run takes a real one's path."""
    results: Arrays = {}
    if not survey.submodules:
        return results

    def record(call: SubmoduleCall) -> Any:
        result = call.run()
        if call.name in survey.submodules:
            site = survey.sites[call.name]
            y = result if site.rest is None else result[0]
            y = y.permute(0, 2, 3, 1) if site.gives == "planes" else y
            results[call.name] = y.flatten(1, -2).numpy().copy()
        if len(results) == len(survey.submodules):
            raise Stop
        return result

    with forward.observed(pixel_values) as module, suppress(Stop):
        intercept(module, {site.path for site in survey.sites.values()}, record)
        forward.call(module, forward.inputs(pixel_values))
    return results


def _input_names(count: int) -> list[str]:
    return [f"input_{index}" for index in range(count)]


def _export(root: _Root, inputs: dict[str, Tensor], signature: Signature, opset: int) -> ir.Model:
    names = _input_names(len(inputs))
    free_axes: dict[str, dict[int, str]] = {name: {} for name in names}
    for name, own_name in zip(names, inputs, strict=True):
        if signature.port(own_name).batched and not signature.batch.fixed:
            free_axes[name][0] = "batch"
    if signature.sizes:
        free_axes[names[0]] |= {2: "height", 3: "width"}
    for length in signature.lengths:
        for own_name, axis in length.axes:
            free_axes[names[list(inputs).index(own_name)]][axis] = length.name
    file: Any = io.BytesIO()
    # The exporter prints a graph that it fails on. Its warnings concern what the watcher judges more exactly.
    with warnings.catch_warnings(), torch.no_grad(), silenced(1), silenced(2), scripted_floor_division():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            root,
            tuple(inputs.values()),
            file,
            dynamo=False,
            opset_version=opset,
            input_names=names,
            dynamic_axes=free_axes,
            custom_opsets={placeholders.DOMAIN: 1, deformable_convolution.DOMAIN: 1},
            autograd_inlining=False,
        )
    return ir.from_proto(onnx.load_from_string(file.getvalue()))


class _Placeholder(torch.autograd.Function):
    """What runs in a submodule's place, and the node that the exporter writes for it."""

    @staticmethod
    def forward(context: Any, x: Tensor, grid: Tensor, name: str, result: Callable[[], Array]) -> Tensor:
        return torch.from_numpy(result())

    @staticmethod
    def symbolic(g: Any, x: Any, grid: Any, name: str, result: Callable[[], Array]) -> Any:
        node = g.op(f"{placeholders.DOMAIN}::{placeholders.OPERATOR}", x, grid, **{f"{placeholders.NAME}_s": name})
        return node.setType(x.type().with_sizes([None] * 3))


class _Root(nn.Module):
    """A lent module with only tensors in and out. `results` has what each placeholder gives."""

    def __init__(
        self, module: nn.Module, forward: ForwardPass, survey: Survey, input_names: list[str], results: Arrays
    ) -> None:
        super().__init__()
        self.model = module
        self.training = False
        self.watcher = Watcher(module)
        self.deformable = DeformableConvolutions(self.watcher)
        self._results = results
        self._forward = forward
        self._survey = survey
        self._input_names = input_names
        # The last submodule's result, with its grid as a pair and as a tensor, if the submodule kept its grid.
        self._last: tuple[Tensor, Any, Tensor] | None = None
        intercept(module, {site.path for site in survey.sites.values()}, self._stand_in)

    def train(self, mode: bool = True) -> Self:
        """The exporter calls this, and must not reach the user's own `train`."""
        return self

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = self._forward.with_mask(dict(zip(self._input_names, tensors, strict=True)))
        aliases = Aliases()
        rewrites = Rewrites(self.watcher.note_escape, self._survey.signature.one_size, self.watcher.marks)
        watching = self.watcher.watching(inputs)
        with (
            self.deformable,
            aliases,
            rewrites,
            watching,
            ExactSizes(),
            rounding_of_sizes(),
            masks_pasted_at_once(),
            long_clips_chosen_in_the_graph(),
        ):
            outputs = self._forward.call(self.model, inputs)
        outputs = {name: aliases.current(output) for name, output in outputs.items()}
        for escape in self.watcher.escapes:
            if escape.from_input:
                cause = f"{escape.line} takes a tensor's values into Python, and a trace would fix them for every image"
                raise untraceable(escape.path, cause)
        if outputs.keys() != self._survey.signature.outputs.keys():
            raise untraceable("", "it gives other outputs when it is traced")
        escaped = (escape.value for escape in self.watcher.escapes)
        return (*outputs.values(), *self.watcher.scores.values(), *escaped)

    def _stand_in(self, call: SubmoduleCall) -> Any:
        x = first_tensor(call.arguments)
        if call.name not in self._survey.submodules or x is None:
            return call.run()
        submodule = self._survey.submodules[call.name]
        site = self._survey.sites[call.name]
        for argument in call.arguments:  # A flag or a factor that the caller worked out from sizes.
            if torch.is_tensor(argument) and argument.ndim == 0 and argument.dtype != torch.int64:
                self.watcher.note_escape(argument)
        with self.watcher.paused():
            grid = (
                grid_of(x, site.takes, call.module, call.arguments) if self._survey.signature.sizes else submodule.grid
            )
            result = self._placeholder(submodule, site, x, grid)
            self.watcher.mark(result if site.rest is None else result[0], self.watcher.marks(x))
        return result

    def _placeholder(self, submodule: Submodule, site: Site, x: Tensor, grid: Any) -> Any:
        if self._last and self._last[0] is x:  # Parts that follow each other on one map share its geometry.
            _, grid, sides = self._last
        else:
            sides = torch.stack([side if torch.is_tensor(side) else torch.tensor(side) for side in grid])
        if site.takes == "planes" and submodule.graph_input == "tokens":
            x = x.flatten(2).transpose(1, 2)
        elif site.takes == "map":
            x = x.flatten(1, 2) if submodule.graph_input == "tokens" else x.permute(0, 3, 1, 2)
        after = submodule.grid_after(grid)
        tokens = _Placeholder.apply(x, sides, submodule.name, self._results[submodule.name].copy)
        result = site.result(tokens, after, submodule.widths[1])
        self._last = (result if site.rest is None else result[0], grid, sides) if after is grid else None
        return result


def _describe_placeholders(
    graph: ir.Graph, results: Arrays, convolved: list[Array], signature: Signature, rows: int
) -> None:
    """With the placeholders' shapes known, the size arithmetic around them folds."""
    # The exporter's own inference guesses at shapes behind a node that it does not know.
    for value in (value for node in graph for value in node.outputs):
        keeps_rank = value.is_graph_output() and value.shape is not None
        value.shape = ir.Shape([None] * len(value.shape or ())) if keeps_rank else None

    def describe(node: ir.Node, shape: tuple[int, ...], channel_axis: int) -> None:
        lengths: list[int | str | None] = [None if signature.sizes else length for length in shape]
        lengths[channel_axis] = shape[channel_axis]
        lengths[0] = shape[0]
        if not signature.batch.fixed:
            lengths[0] = "batch" if shape[0] == rows else None
        node.outputs[0].dtype = ir.DataType.FLOAT
        node.outputs[0].shape = ir.Shape(lengths)

    for name, node in placeholders.placeholders(graph).items():
        describe(node, results[name].shape, channel_axis=2)
    for number, node in numbered_placeholders(graph).items():
        describe(node, convolved[number].shape, channel_axis=1)


def _scope(error: BaseException) -> str | None:
    """The submodule of the node that the exporter was converting."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [value for frame in frames for value in frame.f_locals.values() if isinstance(value, torch.Node)]
    if not (scopes := list(filter(None, (node.scopeName() for node in nodes)))):
        return None
    return ".".join(scope.partition("::")[2] for scope in scopes[-1].split("/")[2:])
