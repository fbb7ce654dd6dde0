"""The gate at the end of an export: its stages in order, and what to do about a failure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from swin_deploy.bundle.samples import write_examples, write_samples
from swin_deploy.bundle.store import Bundle
from swin_deploy.calibration.cache import LAYERS_JSON
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.cuts.cut import Cut
from swin_deploy.eager.network import NetworkReference
from swin_deploy.eager.reference import Reference, reference_of
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.parity import gate
from swin_deploy.parity.images import compare_on_images
from swin_deploy.parity.parts import check_parts
from swin_deploy.parity.windows import check_windows
from swin_deploy.runners.base import GraphFailure
from swin_deploy.support.progress import step
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.guesses import basis_of, topic_of
from swin_deploy.values.network import Network
from swin_deploy.values.options import Limits
from swin_deploy.values.recipes import FP32, INT8
from swin_deploy.values.results import Check, ParityError, ParityReport, StageResult

_BUG = "This is a fault in swin-deploy; please report it with the output of `inspect`."


def gated(
    bundle: Bundle,
    checkpoint: Checkpoint,
    fp32: bytes | None,
    scales: dict[str, LayerScales] | None,
    feed: Feed,
    limits: Limits,
) -> Bundle:
    """The bundle with its stored samples and its parity report, if it passes.

    `fp32` is the graph that a lossy one came from, and `scales` are those of its calibrated layers.
    """
    reference, notes = reference_of(checkpoint, feed.signature), checkpoint.left_out_summary
    if checkpoint.head_problem:
        notes.append(f"The outputs are features, not logits. {checkpoint.head_problem}")
    blocks = partial(check_windows, bundle, checkpoint, scales)
    bundle, report = _examined(bundle, checkpoint, reference, fp32, scales, feed, limits, blocks, notes)
    if not report.passed:
        raise ParityError(
            report, f"Nothing was published. {_remedy(report, partial(_not_the_model, checkpoint, reference))}"
        )
    return bundle


def gated_network(
    bundle: Bundle,
    network: Network,
    cuts: dict[str, Cut],
    fp32: bytes | None,
    scales: dict[str, LayerScales] | None,
    feed: Feed,
    limits: Limits,
    untrue: str,
) -> Bundle:
    """As `gated`, for a whole model. `untrue` is the remedy for a trace that is not the model."""
    write_examples(bundle, network.examples)
    reference, blocks = NetworkReference(network, feed.signature), partial(check_parts, bundle, network, cuts, scales)
    notes = [f"transformers has no place for {len(network.left_out)} of the tensors."] * bool(network.left_out)
    try:
        bundle, report = _examined(bundle, network, reference, fp32, scales, feed, limits, blocks, notes)
    except GraphFailure as error:
        raise InputError(f"{error} Nothing was published. {untrue}") from error
    if not report.passed:
        raise ParityError(report, f"Nothing was published. {_remedy(report, lambda: untrue)}")
    return bundle


def _examined(
    bundle: Bundle,
    source: Checkpoint | Network,
    reference: Reference | NetworkReference,
    fp32: bytes | None,
    scales: dict[str, LayerScales] | None,
    feed: Feed,
    limits: Limits,
    check_blocks: Callable[[], list[StageResult]],
    remarks: list[str],
) -> tuple[Bundle, ParityReport]:
    manifest = bundle.manifest
    with (
        step(f"Comparing with {reference.name} on {feed.description}"),
        gate.bundle_paths(bundle, manifest.min_sqnr, limits.min_agreement) as paths,
    ):
        write_samples(bundle, reference, None if scales is None else LAYERS_JSON.dump_json(scales))
        bundle = _with_sample_limits(bundle, gate.compare_with_samples(bundle, paths))
        candidates = list(paths)
        if fp32:
            runner = gate.cpu_runner(bundle, kernels=False, model=fp32)
            candidates.insert(0, gate.Candidate("FP32 graph, ONNX Runtime CPU", runner, FP32.outputs, check="model"))
        stages, notes = compare_on_images(bundle, source, reference, candidates, feed, limits.min_accuracy)
        notes += gate.batch_notes(paths, manifest.signature)
        if fp32:
            runner.close()
    with step("Comparing each block, window by window"):
        stages[1:1] = check_blocks()
    if manifest.half:
        stages.append(gate.check_fp16_range(bundle, feed))
    basis = basis_of(source.guesses, reference.own, bool(source.transform))
    report = ParityReport(reference.name, feed.description, tuple(stages), notes=(*notes, *remarks), basis=basis)
    return Bundle(bundle.path, replace(bundle.manifest, parity=report)), report


def _with_sample_limits(bundle: Bundle, stages: list[StageResult]) -> Bundle:
    """Later checks hold the stored samples to a little less than they score now."""
    manifest = bundle.manifest

    def limit(check: Check, most: float, allowance: float) -> float:
        scored = [
            s for s in stages if s.check == check and s.sqnr is not None and (check, s.path) != ("unordered", "engine")
        ]
        worst = (min(s.sqnr or 0, s.worst_images[0].sqnr + gate.IMAGE_ALLOWANCE_DB) for s in scored)
        return min([most, *(round(sqnr - allowance, 1) for sqnr in worst)])

    unordered = limit("unordered", min(manifest.min_sqnr, INT8.outputs), 2 * gate.SAMPLE_ALLOWANCE_DB)
    whole = manifest.whole and replace(manifest.whole, unordered_min_sqnr=unordered)
    sample_limit = limit("samples", manifest.min_sqnr, gate.SAMPLE_ALLOWANCE_DB)
    return Bundle(bundle.path, replace(manifest, sample_min_sqnr=sample_limit, whole=whole))


def _not_the_model(checkpoint: Checkpoint, reference: Reference) -> str:
    # Any other reference is built from the same guesses as the graph, so they cannot be why the two differ.
    if not reference.own:
        return f"Either the weights amplify FP32 rounding, as a V2 logit scale near 100 can, or: {_BUG}"
    if checkpoint.doubt:
        return f"The graph is not your module. {checkpoint.doubt.cause}. Use --outputs model."
    if guesses := [guess for guess in checkpoint.guesses if topic_of(guess) == "model"]:
        return f"The graph is not your module. Use --outputs model, or check these guesses: {'; '.join(guesses)}."
    return (
        "Your module computes more than a Swin and its head, in hooks, wrappers or changed layers. Use --outputs model."
    )


def _remedy(report: ParityReport, not_the_model: Callable[[], str]) -> str:
    failed_model = (s for s in report.failures if s.check == "sizes" and s.min_sqnr == FP32.outputs)
    first = next(failed_model, report.stages[0])
    if report.first_divergence:
        return f"The graph does not compute {report.first_divergence}. {_BUG}"
    failure = report.failures[0]
    worst = min((image.sqnr + gate.IMAGE_ALLOWANCE_DB for image in first.worst_images), default=FP32.outputs)
    if first.status == "failed" and min(first.sqnr or 0, worst) < FP32.outputs:
        return not_the_model()
    if failure.check in ("pixels", "whole"):
        return "The graph is right, and would be fed other pixels than your model is."
    if failure.accuracy and (failure.sqnr or 0) >= (failure.min_sqnr or 0):
        return "The graph computes the reference, and misses your limit on these images."
    if failure.check == "range":
        return "FP16 would overflow on a GPU."
    if first.status == "failed":
        return "The graph is the model to rounding, and your limit asks for more. Lower it."
    return (
        "Every block is sound, and their rounding adds up. Judge on real images with --check-data, or use a higher "
        "--precision. To see which blocks cost most, export with --min-sqnr 0 and run `verify --layers`."
    )
