"""A classifier's accuracy on images in class folders."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from swin_deploy.bundle.decoding import TaskName
from swin_deploy.scoring.class_folders import classes_of, in_text_order, labelled_among, named_by_labels
from swin_deploy.scoring.truth import Difference, Interval, Measures, Truth, distinct_names
from swin_deploy.serving.runners.checks.tally import paired_accuracy
from swin_deploy.support.arrays import Array
from swin_deploy.tasks.classes import Classes

CAUSES = "the order of the classes (--labels), the preprocessing, the pooling, or untrained or EMA weights"
_LEAST_IMAGES = 10
# A normal variable is this many standard deviations below its mean once in a hundred times.
_RARELY = 2.33
# An image's position, and its five likeliest classes or the labels that are on.
_Chosen = tuple[int, Array]


class TrueClasses(Truth):
    """`classes` is None if the folders do not tell them, and the note then says why.

    other: a second reading of numbered folders, where they have one.
    is_certain: the folders have the labels' names, or there is one for every class. A few numbers may mean anything.
    """

    def __init__(self, task: TaskName, outputs: int, labels: Sequence[str], images: Sequence[Path], root: Path) -> None:
        self._is_multi_label = task == "multi-label"
        self._is_yes_or_no = outputs == 1
        # One output stands for two classes, no and yes, and its label names only the second.
        self.count, labels = (2, ()) if outputs == 1 else (outputs, labels)
        self._names = distinct_names(labels, self.count)
        positions = {image: position for position, image in enumerate(images)}
        images = labelled_among(images, root, self.count, labels)
        # For each labelled image's position among all, its place in `classes`.
        self._places = {positions[image]: place for place, image in enumerate(images)}
        self.classes, note = classes_of(images, root, self.count, labels)
        self.notes = [note]
        if strays := len(positions) - len(images):
            self.notes.append(f"{strays} images are in no class folder, so accuracy is that of the others.")
        self.other = in_text_order(images, root, self.count, labels)
        self.is_certain = len(set(self.classes or ())) == self.count or named_by_labels(images, root, labels)

    def by_position(self, classes: list[int] | None) -> dict[int, int]:
        """One reading of the folders, by the position of each labelled image among all."""
        return dict(zip(self._places, classes, strict=True)) if classes else {}

    def compare(self, position: int, result: Classes) -> _Chosen:
        if self._is_yes_or_no:
            return position, (result.logits > 0).astype(int)
        if self._is_multi_label:
            return position, np.flatnonzero(result.logits > 0)
        likeliest = np.argsort(-result.logits, kind="stable")[:5]
        return position, likeliest[np.isfinite(result.logits[likeliest])]

    def weighing(self, compared: Sequence[_Chosen]) -> Callable[[Array], Measures]:
        hits = self._hits(compared)
        return lambda weights: {
            name: float(100 * np.average(right, weights=weights[images])) for name, (images, right) in hits.items()
        }

    def near_chance(self, compared: Sequence[_Chosen]) -> float | None:
        """Only if the images can show it: a model half way from chance to perfect would rarely do this badly."""
        compared = self._labelled(compared)
        self._settle(compared)
        wanted = self._wanted(compared)
        count = len(wanted)
        present = len(set(wanted.tolist()))
        if count < _LEAST_IMAGES or present < 2:
            return None
        has_labels_on = self._is_multi_label and not self._is_yes_or_no
        answers = np.concatenate([chosen if has_labels_on else chosen[:1] for _, chosen in compared])
        # The accuracy of the same answers, given to the images in any order.
        chance = float(np.bincount(answers, minlength=self.count)[wanted].mean() / count)
        if not has_labels_on:  # Where most images have one class, a good model gives that one too.
            chance = max(min(chance, 1 / present), 1 / self.count)
        accuracy = self._accuracy(compared) / 100
        fair = (1 + chance) / 2
        is_shown = accuracy <= fair - _RARELY * math.sqrt(fair * (1 - fair) / count)
        return 100 * chance if is_shown and is_near_chance(accuracy, chance, count) else None

    def differences(self, new: Sequence[_Chosen], old: Sequence[_Chosen]) -> list[Difference]:
        """Clients read the classes as OLD gives them, so it decides how to read the folders, if it can tell."""
        self._settle(old)
        if is_near_chance(self._accuracy(old) / 100, 1 / self.count, len(self._labelled(old))):
            self._settle(new)
        return super().differences(new, old)

    def _settle(self, compared: Sequence[_Chosen]) -> None:
        """Numbered folders may have two readings. Keep the one by which these answers are right more often."""
        if not self.other:
            return
        before = self._accuracy(compared)
        self.classes, self.other = self.other, self.classes
        if self._accuracy(compared) <= before:
            self.classes, self.other = self.other, self.classes
        else:
            self.notes[0] = "The numbered folders were read in the order of text or of numbers, whichever fits better."

    def _intervals(self, new: Sequence[_Chosen], old: Sequence[_Chosen]) -> Mapping[str, Interval]:
        theirs = self._hits(old)
        return {name: paired_accuracy(1, theirs[name][1], ours).interval for name, (_, ours) in self._hits(new).items()}

    def _accuracy(self, compared: Sequence[_Chosen]) -> float:
        return next(iter(self.measures(compared).values()))

    def _labelled(self, compared: Sequence[_Chosen]) -> list[_Chosen]:
        return [each for each in compared if each[0] in self._places]

    def _wanted(self, compared: Sequence[_Chosen]) -> Array:
        assert self.classes
        return np.array([self.classes[self._places[position]] for position, _ in compared])

    def _hits(self, compared: Sequence[_Chosen]) -> dict[str, tuple[Array, Array]]:
        """For each measure, the images that it counts and which of those are right."""
        compared = self._labelled(compared)
        wanted = self._wanted(compared)
        everywhere = np.arange(len(wanted))
        among = np.array([own in chosen for own, (_, chosen) in zip(wanted, compared, strict=True)])
        if self._is_multi_label:
            right = among
            hits = {"yes_or_no" if self._is_yes_or_no else "own_label_on": (everywhere, right)}
        else:
            right = wanted == [chosen[0] for _, chosen in compared]
            hits = {"top_1": (everywhere, right)}
            if self.count > 5:
                hits["top_5"] = (everywhere, among)
        for index in np.unique(wanted):
            own = np.flatnonzero(wanted == index)
            hits[f"accuracy_of_{self._names[index]}"] = (own, right[own])
        return hits


def is_near_chance(accuracy: float, chance: float, images: int) -> bool:
    """Both are shares of 1."""
    luck = max(3 * math.sqrt(chance * (1 - chance) / images), 1.5 * chance)
    return accuracy <= chance + min(luck, (1 - chance) / 4)
