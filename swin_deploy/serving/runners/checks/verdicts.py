"""From a tally to a verdict."""

from __future__ import annotations

from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.checks.proof import shown_before_threshold
from swin_deploy.serving.runners.checks.shortfalls import judged_variations, shortfalls
from swin_deploy.serving.runners.checks.tally import Tally

WORST_IMAGES = 8


def judge(candidate: Candidate, tally: Tally, truth: dict[int, int] | None = None) -> list[StageResult]:
    """The candidate's stage. Outputs of which nothing was seen get a second one, which is "not run"."""
    if isinstance(candidate.runner, str):
        return [candidate.stage("not run", candidate.runner)]
    outputs = {name: sqnr for name, sqnr in tally.outputs.items() if name not in tally.unseen}
    stages = [_stage(candidate, tally, outputs, truth)] if outputs else []
    manifest = candidate.runner.manifest
    unseen = tally.unseen
    if picked := shown_before_threshold(manifest, outputs):
        unseen = [name for name in unseen if name not in picked and name not in manifest.selections]
    if unseen:
        names = ", ".join(unseen)
        reason = (
            f"{names}: empty or zero on every image, so not checked. "
            "Give images on which it is not, with --check-data for export or --data for verify"
        )
        stages.append(candidate.named(names).stage("not run", reason))
    return stages


def _judged_variations(candidate: Candidate, tally: Tally) -> dict[str, float]:
    if candidate.check == "unordered" or isinstance(candidate.runner, str):
        return {}
    manifest = candidate.runner.manifest
    return judged_variations(tally, manifest.signature, manifest.scores)


def _stage(candidate: Candidate, tally: Tally, outputs: dict[str, float], truth: dict[int, int] | None) -> StageResult:
    limit = candidate.min_sqnr
    worst = tally.worst_first()[:WORST_IMAGES]
    variations = _judged_variations(candidate, tally)
    problems = shortfalls(tally, limit, variations)
    agreement = tally.agreement
    if agreement is not None and agreement < (candidate.min_agreement or 0):
        problems.append(f"agreement is {agreement:.2f}%, below {candidate.min_agreement:g}%")
    accuracy = tally.accuracy(truth) if truth else ()
    if accuracy and accuracy[0].bundle < (candidate.min_accuracy or 0):
        problems.append(
            f"accuracy ({accuracy[0].title}) is {accuracy[0].bundle:.2f}%, below {candidate.min_accuracy:g}%"
        )
    return candidate.stage(
        "failed" if problems else "passed",
        "; ".join(problems) or f"{tally.sqnr:.1f} dB, limit {limit:g}",
        sqnr=tally.sqnr,
        min_sqnr=limit,
        agreement=agreement,
        outputs=outputs,
        worst_images=tuple(worst),
        accuracy=accuracy,
        variation_sqnr=min(variations.values(), default=None),
    )
