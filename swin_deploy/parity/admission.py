"""The gate at the end of an export: its stages in order, and what to do about a failure."""

from __future__ import annotations

from dataclasses import replace

from swin_deploy.bundle.samples import write_samples
from swin_deploy.bundle.store import Bundle
from swin_deploy.calibration.cache import LAYERS_JSON
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.eager.reference import Reference, reference_of
from swin_deploy.images.feed import Feed
from swin_deploy.parity import gate
from swin_deploy.parity.images import compare_on_images
from swin_deploy.parity.windows import check_windows
from swin_deploy.support.progress import step
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.guesses import basis_of, topic_of
from swin_deploy.values.options import Limits
from swin_deploy.values.recipes import FP32
from swin_deploy.values.results import ParityError, ParityReport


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
    manifest = bundle.manifest
    reference = reference_of(checkpoint, feed.signature)
    with (
        step(f"Comparing with {reference.name} on {feed.description}"),
        gate.bundle_paths(bundle, manifest.min_sqnr, limits.min_agreement) as paths,
    ):
        candidates = list(paths)
        if fp32:
            runner = gate.cpu_runner(bundle, kernels=False, model=fp32)
            candidates.insert(0, gate.Candidate("FP32 graph, ONNX Runtime CPU", runner, FP32.outputs, check="model"))
        stages, notes = compare_on_images(bundle, checkpoint, reference, candidates, feed, limits.min_accuracy)
        notes += gate.batch_notes(paths, manifest.signature)
        if fp32:
            runner.close()
        write_samples(bundle, reference, None if scales is None else LAYERS_JSON.dump_json(scales))
        scores = [stage.sqnr for stage in gate.compare_with_samples(bundle, paths) if stage.sqnr is not None]
    with step("Comparing each block, window by window"):
        stages[1:1] = check_windows(bundle, checkpoint, scales)
    if manifest.half:
        stages.append(gate.check_fp16_range(bundle, feed))
    notes += checkpoint.left_out_summary
    if checkpoint.head_problem:
        notes.append(f"The outputs are features, not logits. {checkpoint.head_problem}")
    basis = basis_of(checkpoint.guesses, reference.own, bool(checkpoint.transform))
    report = ParityReport(reference.name, feed.description, tuple(stages), notes=tuple(notes), basis=basis)
    if not report.passed:
        raise ParityError(report, f"Nothing was published. {_remedy(report, checkpoint, reference)}")
    sample_limit = min(manifest.min_sqnr, round(min(scores) - gate.SAMPLE_ALLOWANCE_DB, 1))
    return Bundle(bundle.path, replace(manifest, parity=report, sample_min_sqnr=sample_limit))


def _remedy(report: ParityReport, checkpoint: Checkpoint, reference: Reference) -> str:
    failed_model = (s for s in report.failures if s.check == "sizes" and s.min_sqnr == FP32.outputs)
    first = next(failed_model, report.stages[0])
    bug = "This is a fault in swin-deploy; please report it with the output of `inspect`."
    if report.first_divergence:
        return f"The graph does not compute {report.first_divergence}. {bug}"
    failure = report.failures[0]
    worst = min((image.sqnr + gate.IMAGE_ALLOWANCE_DB for image in first.worst_images), default=FP32.outputs)
    if first.status == "failed" and min(first.sqnr or 0, worst) < FP32.outputs:
        # Any other reference is built from the same guesses as the graph, so they cannot be why the two differ.
        if not reference.own:
            return f"Either the weights amplify FP32 rounding, as a V2 logit scale near 100 can, or: {bug}"
        if checkpoint.doubt:
            return f"The graph is not your module. {checkpoint.doubt.cause}. Use --outputs features."
        if guesses := [guess for guess in checkpoint.guesses if topic_of(guess) == "model"]:
            return f"The graph is not your module. Check these guesses: {'; '.join(guesses)}."
        return "Your module computes more than a Swin and its head: look for hooks, wrappers and changed layers."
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
