"""Moving the steps of a GroupNorm, and the gates of channel attention, into the parts beside them."""

from __future__ import annotations

import math

import onnx_ir as ir

from swin_deploy.kernels.contract import PANEL
from swin_deploy.making.parts.base import NO_ACTIVATION, Part
from swin_deploy.making.parts.from_graph.editor import Editor, name_of, operand
from swin_deploy.making.parts.kinds.convolution import Convolution, as_convolution
from swin_deploy.making.parts.kinds.group_norm import GroupNorm
from swin_deploy.making.parts.kinds.joined_convolution import JoinedConvolution
from swin_deploy.making.parts.kinds.linear import LinearPart
from swin_deploy.making.parts.kinds.normed_convolution import NormedConvolution
from swin_deploy.making.parts.kinds.rescale import NormFactors, Rescale
from swin_deploy.making.parts.placeholders import inputs_of

# A pass over fewer values takes no time.
_FEWEST_VALUES = 2**15
_CONVOLUTIONS = (Convolution, JoinedConvolution, NormedConvolution)


def rescale_by_gates(editor: Editor) -> None:
    """A map times a gate for each channel of each image becomes a `Rescale`, which can take over a residual."""
    for node in editor.nodes("Mul"):
        gate, x = sorted((operand(node, 0), operand(node, 1)), key=lambda value: math.prod(editor.shape(value)))
        shape = editor.shape(x)
        if len(shape) not in (4, 5) or math.prod(shape) < _FEWEST_VALUES or gate not in editor.on_values:
            continue
        # With one example, or one side of 1, a gate that is broadcast would look the same as one that is not.
        is_certain = editor.one_shape or min(shape[:-1]) > 1
        if is_certain and editor.shape(gate) == (shape[0], *[1] * (len(shape) - 2), shape[-1]):
            # Its mean and its bias are zero.
            pads = [0, 1, *[0] * (len(shape) - 2)] * 2
            factors = editor.add("Pad", gate, pads, shape=_factors_shape(shape))
            before = editor.part_of(x.producer())
            part = Rescale(name=f"{before.name if before else name_of(node)}.gate")
            editor.replace(node.outputs[0], editor.add_part(part, {"x": x, "factors": factors}, shape))


def share_out_norms(editor: Editor) -> None:
    """Split each GroupNorm into its two steps, if a part beside it can take over one of them."""
    for node, part in editor.parts():
        if isinstance(part, GroupNorm) and math.prod(editor.shape(node.outputs[0])) >= _FEWEST_VALUES:
            _split(editor, node, part)
    for node, part in editor.parts():
        if isinstance(part, Rescale):
            _hand_to_reader(editor, node, part)


def _factors_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], 3, *[1] * (len(shape) - 3), shape[-1])


def _split(editor: Editor, node: ir.Node, norm: GroupNorm) -> None:
    x = inputs_of(node)["x"]
    shape = editor.shape(x)
    producer = x.producer()
    measuring = _measuring_form(editor.part_of(producer), len(shape))
    if producer and measuring:
        editor.replace(x, editor.add_part(measuring, inputs_of(producer), shape))
    elif not (_reader_that_rescales(editor, node, norm) or _adds_a_norm(editor, node)):
        return
    inputs = inputs_of(node)
    finding = NormFactors(name=f"{norm.name}.factors", norm=norm, rank=len(shape))
    factors = editor.add_part(finding, {"x": inputs["x"]}, _factors_shape(shape))
    applying = Rescale(name=norm.name, activation=norm.activation)
    editor.replace(node.outputs[0], editor.add_part(applying, inputs | {"factors": factors}, shape))


def _adds_a_norm(editor: Editor, node: ir.Node) -> bool:
    residual = inputs_of(node).get("residual")
    return residual is not None and isinstance(editor.part_of(residual.producer()), Rescale)


def _measuring_form(part: Part | None, rank: int) -> NormedConvolution | None:
    """A linear layer has a faster kernel of its own, unless it has so few inputs that it runs as a convolution."""
    if isinstance(part, LinearPart) and part.weight.shape[1] < PANEL:
        part = as_convolution(part, rank)
    return NormedConvolution.of(part) if isinstance(part, Convolution) and type(part) in _CONVOLUTIONS else None


def _reader_that_rescales(editor: Editor, node: ir.Node, part: Part) -> ir.Node | None:
    """The one node that reads this part's result, if it can apply the part's factors as it reads."""
    (result,) = node.outputs
    reader = editor.sole_reader(result)
    if not reader or "residual" in inputs_of(node):
        return None
    after = editor.part_of(reader)
    inputs = inputs_of(reader) if after else {}
    if isinstance(after, (GroupNorm, Rescale)):
        is_free = inputs.get("residual") is result and "residual_factors" not in inputs
        return reader if is_free and part.activation == NO_ACTIVATION else None
    if isinstance(after, Convolution) and type(after) in _CONVOLUTIONS:
        # A wider filter would rescale each value too many times, and a thin one does it without vectors.
        is_cheap = after.weight.shape[1] <= 3 and editor.shape(result)[-1] >= PANEL
        return reader if is_cheap and inputs["x"] is result and "factors" not in inputs else None
    return None


def _hand_to_reader(editor: Editor, node: ir.Node, part: Rescale) -> None:
    reader = _reader_that_rescales(editor, node, part)
    if not reader:
        return
    own = inputs_of(node)
    after = editor.part_of(reader)
    if isinstance(after, Convolution):
        after = NormedConvolution.of(after, input_slope=part.activation.slope)
        inputs = inputs_of(reader) | own
    elif isinstance(after, Rescale):
        inputs = inputs_of(reader) | {"residual": own["x"], "residual_factors": own["factors"]}
    else:
        return
    editor.replace(reader.outputs[0], editor.add_part(after, inputs, editor.shape(reader.outputs[0])))
