"""Keeping the images that an export tunes on apart from those that its gate judges."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from swin_deploy.images.feed import Feed
from swin_deploy.support.progress import log

# The gate's synthetic images start at 0, and the stored samples at 1000.
_FIRST_SEED = 2000


@dataclass(frozen=True)
class ImageSets:
    """The images of one export. No image that is tuned on is also `judged`.

    given: the user's images for tuning, if there are any.
    """

    judged: Feed
    synthetic: Feed
    given: Feed | None

    @property
    def tuning(self) -> Feed:
        return self.given or self.synthetic

    @classmethod
    def of(cls, judged: Feed, folder: Path | None) -> ImageSets:
        """An image that is in both sets goes to the gate, unless tuning would have none. Equal sets are halved."""
        synthetic = replace(Feed.of(None, judged.signature, judged.preprocessing), first_seed=_FIRST_SEED)
        if folder is None:
            return cls(judged, synthetic, None)
        given = Feed.of(folder, judged.signature, judged.preprocessing)
        judged_keys, given_keys = _content_keys(judged, given)
        tunable = set(given_keys)
        shared = [key for key in dict.fromkeys(judged_keys) if key in tunable]
        if not shared:
            return cls(judged, synthetic, given)
        for_tuning = set()
        if tunable <= set(shared):
            for_tuning = set(shared[1::2] if set(judged_keys) <= set(shared) else shared)
        log.warning(
            "%d images are in both --calibration-data and --check-data. %d of them are used only for tuning, and the "
            "others only for the gate.",
            len(shared),
            len(for_tuning),
        )
        given = _without(given, given_keys, set(shared) - for_tuning)
        return cls(_without(judged, judged_keys, for_tuning), synthetic, given if given.items else None)


def _content_keys(*feeds: Feed) -> list[list[object]]:
    """For each feed, keys that are equal for equal files. Only a file of a size that every feed has is read."""
    paths = [[item for item in feed.items if isinstance(item, Path)] for feed in feeds]
    common_sizes = set.intersection(*({path.stat().st_size for path in own} for own in paths))

    def key(path: Path) -> object:
        return hashlib.sha256(path.read_bytes()).digest() if path.stat().st_size in common_sizes else path

    return [list(map(key, own)) for own in paths]


def _without(feed: Feed, keys: list[object], unwanted: set[object]) -> Feed:
    items = [item for item, key in zip(feed.items, keys, strict=True) if key not in unwanted]
    if len(items) == len(keys):
        return feed
    return replace(feed, items=items, description=f"{len(items)} of the {feed.description}")
