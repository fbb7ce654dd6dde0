"""Judging what follows a selection where the reference cannot be given the graph's scores.

An engine shows no scores, and the stored samples have no model to rerun. A near tie may then tip, and change any number
of values. So these outputs pass if they match in place, but for a small share of values. If they do not, and the
arithmetic is not the very one that they were recorded with, nobody can tell a fault from a tipped tie: they are
reported as not checked, beside a smoke check of their sorted values.
"""

from __future__ import annotations

import numpy as np

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.recipes import FP32
from swin_deploy.bundle.signature import Port
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.checks.shortfalls import sorted_values_tell, without_worst
from swin_deploy.serving.runners.checks.tally import Tally
from swin_deploy.serving.runners.checks.verdicts import judge
from swin_deploy.support.arrays import Arrays


class NearTies:
    """The running comparison of one candidate's outputs that follow a selection, as their stored values."""

    def __init__(self, manifest: Manifest, same_rounding: bool) -> None:
        self._signature = manifest.signature
        self._same_rounding = same_rounding
        self._tipped = FP32.tipped if same_rounding else manifest.recipe.tolerance.tipped
        self._in_place = Tally()
        self._sorted = Tally()
        self._with_nan: set[str] = set()
        self._may_give_nan = manifest.samples_from_graph

    def add_in_place(self, names: list[str], reference: Arrays, outputs: Arrays) -> None:
        forgiven = {name: without_worst(wanted, outputs[name], self._tipped) for name, wanted in reference.items()}
        self._in_place.add_comparable(names, reference, forgiven)

    def add_sorted(self, names: list[str], reference: Arrays, outputs: Arrays) -> None:
        for name, wanted in reference.items():
            if np.isnan(outputs[name]).any() and not (np.isnan(wanted).any() or self._may_give_nan):
                self._with_nan.add(name)
        telling = {name: wanted for name, wanted in reference.items() if sorted_values_tell(self._port(name), wanted)}
        self._sorted.add_comparable(names, telling, outputs)

    def _port(self, name: str) -> Port:
        """A selection's scores are no output, and are always floats."""
        return self._signature.port(name) if name in self._signature.outputs else Port("float32", ())

    def stages(self, candidate: Candidate, sorted_limit: float, what: str = "after selections") -> list[StageResult]:
        candidate = candidate.named(what, min_agreement=None, min_accuracy=None)
        if self._with_nan:  # That is no near tie.
            return [candidate.stage("failed", f"{min(self._with_nan)} has NaN")]
        in_place = judge(candidate, self._in_place)
        if in_place and self._same_rounding:
            return in_place
        smoke = candidate.named("smoke check of sorted values", check="unordered", min_sqnr=sorted_limit)
        in_order = judge(smoke, self._sorted)
        if in_place and in_place[0].status != "failed":
            return in_place + [stage for stage in in_order if stage.status == "failed"]
        reason = "this bundle stores only their sorted values"
        if in_place:
            reason = f"other rounding than at export may have tipped near ties ({in_place[0].detail})"
        reason += ". `verify --data` checks the graph's outputs in full"
        figures = in_place[0].outputs if in_place else {}
        return [candidate.stage("not run", reason, outputs=figures, min_sqnr=candidate.min_sqnr), *in_order]
