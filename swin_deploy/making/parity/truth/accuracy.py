"""Accuracy on class folders: a floor on it, and a warning when it is no better than chance."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.scoring.classes import CAUSES, TrueClasses, is_near_chance
from swin_deploy.serving.runners.checks.tally import Tally


@dataclass(frozen=True)
class Truth:
    """Each image's true class, if the folders tell. `other` is a second reading of them, where they have one."""

    classes: list[int] | None = None
    count: int = 0
    note: str | None = None
    other: list[int] | None = None

    @classmethod
    def of(cls, manifest: Manifest, feed: Feed, required: bool = False) -> Truth:
        truth = cls._read(manifest, feed)
        if required and truth.classes is None:
            if manifest.decoding:
                raise InputError("--min-accuracy needs the right answers. Give them with --truth.")
            reason = truth.note or "No accuracy: this bundle gives no score for each class."
            raise InputError(f"{reason} Correct that, or remove --min-accuracy.")
        return truth

    @classmethod
    def _read(cls, manifest: Manifest, feed: Feed) -> Truth:
        if not feed.root or not manifest.scores:
            return cls()
        if manifest.task == "regression":
            return cls(note="No accuracy: a regression has no classes.")
        (outputs,) = feed.signature.outputs[manifest.scores]
        paths = [item for item in feed.items if isinstance(item, Path)]
        folders = TrueClasses(manifest.task, outputs, manifest.labels, paths, feed.root)
        if folders.classes and len(folders.classes) < len(paths):
            return cls(note="No accuracy beside the reference's: not every image is in a class folder.")
        return cls(folders.classes, folders.count, folders.notes[0], folders.other)

    def settled(self, tally: Tally) -> Truth:
        """Of two readings, the one by which the reference is right more often."""
        if not (self.classes and self.other and (scores := tally.accuracy(self.classes))):
            return self
        as_numbers = scores[0].reference
        as_text = tally.accuracy(self.other)[0].reference
        note = (
            f"These folder names are ambiguous. The reference has {as_numbers:.2f}% if they are class indices, and "
            f"{as_text:.2f}% if they are sorted as text, as ImageFolder does (0, 1, 10, 11, 2). The better was used."
        )
        return Truth(self.other if as_text > as_numbers else self.classes, self.count, note)

    def notes(self, tally: Tally) -> list[str]:
        """How the folders were read, and what is suspect about the result."""
        notes = [self.note] if self.note else []
        if not (self.classes and (scores := tally.accuracy(self.classes))):
            return notes
        chance = tally.share_on if scores[0].measure == "own label on" else 1 / self.count
        if is_near_chance(scores[0].bundle / 100, chance, len(self.classes)):
            notes.append(f"Warning: {scores[0].bundle:.1f}% is near chance ({chance:.1%}). Likely causes: {CAUSES}.")
        return notes
