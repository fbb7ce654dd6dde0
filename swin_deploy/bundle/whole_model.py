"""What the manifest records of a whole-model export, which is one made with `--outputs model`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from swin_deploy.support.names import some_of


@dataclass(frozen=True)
class FoundPart:
    """One call of a submodule that looks like a part, such as a Swin block.

    share: its share of eager PyTorch's time, in percent.
    reason: why it stayed traced, or None if our nodes replaced it.
    values: the names in the graph of its input and of each step's result.
    """

    name: str
    kind: str
    share: float
    reason: str | None = None
    values: tuple[str, ...] = ()


@dataclass(frozen=True)
class Whole:
    """The manifest's `whole` section.

    choices: the names in the graph of the scores that feed each selection (a top-k, an argmax or a threshold).
    constants: the model's arguments that are not tensors, which are fixed in the graph.
    unordered_min_sqnr: the limit of the smoke check that compares the sorted values of what follows a selection.
    kept: the outputs that `--keep` named, if it was given.
    attentions: how many window attentions were fused by themselves, outside any replaced block.
    fixed_inputs: the inputs whose stored value the user gave for every image.
    made_up_inputs: the inputs whose stored value is random, in place of the user's example.
    refined: whether any of the rewrites that came with format 7 changed the graph. A check must find the same parts
        again, so it leaves them out for other bundles.
    folded: the same, for the rewrites that came with format 8.
    """

    parts: tuple[FoundPart, ...]
    choices: tuple[str, ...] = ()
    constants: dict[str, Any] = field(default_factory=dict)
    unordered_min_sqnr: float = 10.0
    kept: tuple[str, ...] = ()
    attentions: int = 0
    fixed_inputs: tuple[str, ...] = ()
    made_up_inputs: tuple[str, ...] = ()
    refined: bool = False
    folded: bool = False

    @property
    def rewrites(self) -> int:
        """The newest format whose rewrites the graph has. Those of format 6 always apply."""
        if self.folded:
            return 8
        return 7 if self.refined else 6

    def with_rewrites(self, formats: Collection[int]) -> Whole:
        """For a graph that the rewrites of these formats have changed."""
        return replace(self, refined=7 in formats, folded=8 in formats)

    @property
    def summary(self) -> list[str]:
        """How many blocks were replaced and, for each reason, which parts were not."""
        blocks = [part for part in self.parts if part.kind == "block"]
        replaced = [part for part in blocks if not part.reason]
        others = [part for part in self.parts if part.kind != "block" and not part.reason]
        kinds = "embeddings and merges" if {part.kind for part in others} <= {"stem", "merge"} else "other parts"
        lines = [
            f"Replaced {len(replaced)} of {len(blocks)} Swin blocks, which took {_share(replaced)} of eager's time, "
            f"and {len(others)} {kinds}."
        ]
        if not blocks:
            lines = ["No Swin block was found, so the whole model is traced."]
        if self.attentions:
            lines.append(f"Window attentions that were found in the trace and fused: {self.attentions}.")
        fate = "Not replaced whole" if self.attentions else "Left traced"
        for reason in dict.fromkeys(part.reason for part in self.parts if part.reason):
            left = [part for part in self.parts if part.reason == reason]
            names = some_of([part.name for part in left])
            lines.append(f"{fate}, with {_share(left)} of the time: {names}; {reason}.")
        return lines


def _share(parts: list[FoundPart]) -> str:
    return f"{sum(part.share for part in parts):.0f}%"
