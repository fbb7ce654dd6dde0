"""The stages that run on images, which `export` and `verify --data` share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from swin_deploy.bundle.store import Bundle
from swin_deploy.eager.network import NetworkReference
from swin_deploy.eager.reference import Reference
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.images.transforms import WrongSize
from swin_deploy.parity import gate
from swin_deploy.parity.network import compare_with_network
from swin_deploy.parity.transform_check import check_pixels
from swin_deploy.runners.base import Runner
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.network import Network
from swin_deploy.values.results import StageResult

# The two sides' pixels may differ by rounding to 8 bits, so the limit of an FP32 or FP16 graph cannot hold here.
_WHOLE_WAY_DB = 20.0
_Source = TypeVar("_Source", Checkpoint, Network)


def with_transform(checkpoint: _Source, transform: object) -> _Source:
    """A transform that the caller gives wins over one that their function returned."""
    if transform is None:
        return checkpoint
    if not callable(transform):
        raise InputError(f"transform is a {type(transform).__name__}. Give a function from a PIL image to a tensor.")
    return replace(checkpoint, transform=transform)


def compare_on_images(
    bundle: Bundle,
    checkpoint: Checkpoint | Network,
    reference: Reference | NetworkReference,
    candidates: Sequence[gate.Candidate],
    feed: Feed,
    min_accuracy: float | None,
) -> tuple[list[StageResult], list[str]]:
    """Every path on our own pixels and then, with the user's transform, the whole way from the file."""
    compare: Any = compare_with_network if bundle.manifest.whole else gate.compare_with_eager
    if (
        isinstance(checkpoint, Checkpoint)
        and checkpoint.doubt
        and "logits" in feed.signature.outputs
        and not reference.own
    ):
        raise InputError(f"Your module does not run at this size, so it cannot be the judge. {checkpoint.doubt}")
    candidates = [c if c.check == "model" else replace(c, min_accuracy=min_accuracy) for c in candidates]
    stages, notes = compare(bundle, candidates, reference, feed)
    if feed.root and feed.signature.sizes:  # The user's images need not reach the ends of the range.
        trials = Feed.of(None, feed.signature, feed.preprocessing)
        across = [
            replace(c, name=f"{c.name}, across the range", min_agreement=None, min_accuracy=None) for c in candidates
        ]
        stages += [replace(stage, check="sizes") for stage in compare(bundle, across, reference, trials)[0]]
        notes.append(f"The range was tried on {trials.description}.")
    if checkpoint.transform:
        theirs = replace(feed, transform=checkpoint.transform)
        theirs = theirs.spread(2) if feed.signature.sizes and not feed.root else theirs  # Each is near OPT.
        stages.append(check_pixels(theirs))
        path = [candidate for candidate in candidates if isinstance(candidate.runner, Runner)][-1]
        whole = replace(path, name="Image file to output", check="whole", min_sqnr=min(path.min_sqnr, _WHOLE_WAY_DB))
        try:
            stages += compare(bundle, [whole], reference, theirs)[0]
        except WrongSize as error:
            stages.append(StageResult(whole.name, "failed", str(error), check="whole", path=whole.route))
    return stages, notes
