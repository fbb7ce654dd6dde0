"""The first steps for a whole model: loading it, finding its parts, and tracing the rest for one backend."""

from __future__ import annotations

from dataclasses import replace

from swin_deploy.cuts.survey import Survey, signature_for, survey
from swin_deploy.errors import InputError
from swin_deploy.exporters.splice import without_outputs
from swin_deploy.exporters.trace import Trace, trace
from swin_deploy.pipeline.request import Request
from swin_deploy.sources.network import load_network, with_examples
from swin_deploy.support.progress import log, step
from swin_deploy.values.network import Network
from swin_deploy.values.options import GraphOptions, Overrides
from swin_deploy.values.sizes import SizeRange


def survey_source(model: object, options: GraphOptions, overrides: Overrides) -> tuple[Network, Survey]:
    with step("Loading the model"):
        network = load_network(model, overrides, run_code=True, ranged=isinstance(options.size, SizeRange))
        network = with_examples(network, options.example_inputs)
    with step("Running it, to find the blocks that ours reproduce"):
        found = survey(network, signature_for(network, options.size or network.size, options.batch, options.input_type))
    outputs = found.signature.outputs
    scores = outputs.get("logits") or outputs.get("output") or ()
    if overrides.labels and scores[:1] != (len(network.labels),):
        raise InputError(f"There are {len(network.labels)} labels, and no logits or lone output with as many classes.")
    return network, found


def trace_for(network: Network, found: Survey, request: Request) -> Trace:
    traced = trace(network, found, request.graph.opset)
    signature = traced.signature
    if traced.opset != request.graph.opset:
        log.warning("The model has an operator that needs opset %d.", traced.opset)
    if not request.recipe.has_engine:
        return traced
    if varying := [name for name, port in signature.ports.items() if None in port.shape and port.after_choice]:
        raise InputError(f"The shape of {varying[0]} may depend on the image's content. Use --backend onnxruntime.")
    if echoes := tuple(signature.outputs.keys() & signature.inputs.keys()):
        log.warning("TensorRT cannot give an input back under its own name, so %s is left out.", ", ".join(echoes))
    outputs = {name: shape for name, shape in signature.outputs.items() if name not in echoes}
    signature = replace(signature, outputs=outputs, ports={name: signature.ports[name] for name in outputs})
    return replace(traced, model=without_outputs(traced.model, echoes), signature=signature)


def untrue(traced: Trace) -> str:
    """Why a trace may not be the model, and what to do."""
    if traced.frozen and (traced.signature.sizes or not traced.signature.batch.fixed):
        return (
            f"The trace holds only for one shape, as a size becomes a Python value in {'; '.join(traced.frozen[:4])}. "
            "Export one --size and one --batch, or write that without a branch."
        )
    return "The trace is not the model: look for randomness, for state kept between calls, and for other shapes."
