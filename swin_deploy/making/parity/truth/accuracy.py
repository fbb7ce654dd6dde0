"""Accuracy on class folders: a floor on it, and a warning when it is no better than chance."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.scoring.classes import CAUSES, TrueClasses, is_near_chance
from swin_deploy.serving.runners.checks.tally import Tally


@dataclass(frozen=True)
class Truth:
    """The true class of each image that the folders tell of, by its position. They may have an `other` reading."""

    classes: dict[int, int] = field(default_factory=dict)
    count: int = 0
    note: str | None = None
    other: dict[int, int] = field(default_factory=dict)
    on_strays: tuple[str, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest, feed: Feed, required: bool = False) -> Truth:
        truth = cls._read(manifest, feed)
        if required and not truth.classes:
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
        note, *on_strays = folders.notes
        classes, other = map(folders.by_position, (folders.classes, folders.other))
        return cls(classes, folders.count, note, other, tuple(on_strays))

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
        return replace(self, classes=self.other if as_text > as_numbers else self.classes, note=note)

    def notes(self, tally: Tally) -> list[str]:
        """How the folders were read, and what is suspect about the result."""
        notes = [self.note, *self.on_strays] if self.note else []
        if not (self.classes and (scores := tally.accuracy(self.classes))):
            return notes
        chance = tally.share_on if scores[0].measure == "own label on" else 1 / self.count
        if is_near_chance(scores[0].bundle / 100, chance, len(self.classes)):
            notes.append(f"Warning: {scores[0].bundle:.1f}% is near chance ({chance:.1%}). Likely causes: {CAUSES}.")
        return notes
