"""What a set of stages has proven of the outputs that users take from a bundle."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import StageResult

# The name under which a trace shows the boxes that a threshold picks from.
_BOXES = re.compile(r"choice/.*/boxes_\d+")


def shown_before_threshold(manifest: Manifest, compared: Collection[str]) -> set[str]:
    """The outputs of a detector that are only a pick from the `compared` tensors, and so may be empty."""
    decoding = manifest.decoding
    if not decoding or decoding.form != "boxes" or not any(map(_BOXES.fullmatch, compared)):
        return set()
    return {decoding.outputs["boxes"], decoding.outputs["scores"], decoding.outputs["labels"]}


def unproven(manifest: Manifest, stages: Sequence[StageResult]) -> tuple[str, ...]:
    """The task's outputs or the class scores that no stage has checked. With no task, all outputs if none was."""
    passed = [stage for stage in stages if stage.status == "passed" and stage.check in ("samples", "outputs")]
    checked = {name for stage in passed for name in stage.outputs}
    checked |= shown_before_threshold(manifest, checked)
    needed: Collection[str] = ()
    if manifest.decoding:
        needed = manifest.decoding.outputs.values()
    elif manifest.scores:
        needed = [manifest.scores]
    elif checked.isdisjoint(manifest.signature.outputs):
        needed = manifest.signature.outputs
    missing = tuple(name for name in needed if name not in checked)
    of_task = {stage.status for stage in stages if stage.check == "task"}
    if not missing and of_task == {"not run"}:
        return (f"the results of the task {manifest.task}",)
    return missing


def failed_on_nothing(stages: Sequence[StageResult]) -> list[StageResult]:
    """A failed stage, if no other has compared a single value that the graph computed."""
    if any(stage.status != "not run" and stage.check in ("samples", "outputs", "unordered") for stage in stages):
        return []
    reason = "nothing could be compared. Give images on which the model finds something, with --data"
    return [StageResult("The outputs", "failed", reason, check="samples")]
