"""Judging what follows a selection where the reference cannot be given the graph's scores.

An engine shows no scores, and the stored samples have no model to rerun. A near tie may then tip, and change any number
of values. So these outputs pass if they match in place, but for a small share of values. If they do not, and the
arithmetic is not the very one that they were recorded with, nobody can tell a fault from a tipped tie: they are
reported as not checked, beside a smoke check of their sorted values.
"""

from __future__ import annotations

import platform
from dataclasses import replace

import onnxruntime

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.parity_report import StageResult
from swin_deploy.bundle.recipes import CPU_ROUTES, FP32
from swin_deploy.bundle.signature import Port
from swin_deploy.kernels import instruction_set
from swin_deploy.making.parity.routes import Candidate
from swin_deploy.making.parity.verdicts import judge, not_run
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.shortfalls import sorted_values_tell, without_worst
from swin_deploy.serving.runners.tally import Tally
from swin_deploy.support.arrays import Arrays


def rounding_of(candidate: Candidate, manifest: Manifest) -> str:
    """Identifies a candidate's arithmetic on this machine. It is empty where that cannot be told."""
    if candidate.route not in CPU_ROUTES or not isinstance(candidate.runner, Runner):
        return ""
    if manifest.recipe.exact:  # Float32 differs too little between CPUs to tip more than a few ties.
        return "float32"
    if not instruction_set():
        return ""
    return f"{candidate.runner.path}; {platform.machine()} {instruction_set()}; {onnxruntime.__version__}"


class NearTies:
    """The running comparison of one candidate's outputs that follow a selection, as their stored values."""

    def __init__(self, manifest: Manifest, same_rounding: bool) -> None:
        self._signature = manifest.signature
        self._same_rounding = same_rounding
        self._tipped = FP32.tipped if same_rounding else manifest.recipe.tolerance.tipped
        self._in_place = Tally()
        self._sorted = Tally()

    def add_in_place(self, names: list[str], reference: Arrays, outputs: Arrays) -> None:
        forgiven = {name: without_worst(wanted, outputs[name], self._tipped) for name, wanted in reference.items()}
        self._in_place.add_comparable(names, reference, forgiven)

    def add_sorted(self, names: list[str], reference: Arrays, outputs: Arrays) -> None:
        telling = {name: wanted for name, wanted in reference.items() if sorted_values_tell(self._port(name), wanted)}
        self._sorted.add_comparable(names, telling, outputs)

    def _port(self, name: str) -> Port:
        """A selection's scores are no output, and are always floats."""
        return self._signature.port(name) if name in self._signature.outputs else Port("float32", ())

    def stages(self, candidate: Candidate, sorted_limit: float, what: str = "after selections") -> list[StageResult]:
        name = f"{candidate.name}, {what}"
        candidate = replace(candidate, min_agreement=None, min_accuracy=None)
        reason = "this bundle stores only their sorted values"
        if self._in_place.images:
            stages = judge(replace(candidate, name=name), self._in_place)
            if self._same_rounding or all(stage.status != "failed" for stage in stages):
                return stages
            reason = f"other rounding than at export may have tipped near ties ({stages[0].detail})"
        smoke = replace(
            candidate, name=f"{name}, smoke check of sorted values", check="unordered", min_sqnr=sorted_limit
        )
        unchecked = not_run(candidate, f"{reason}. `verify --data` checks the graph's outputs in full", name)
        return [unchecked, *judge(smoke, self._sorted)]
