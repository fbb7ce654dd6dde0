"""A few inputs with the eager model's outputs, so that a bundle can be checked without torch.

The inputs are synthetic: a user's images never enter a bundle. To keep the file small at any size, each
input is one tile repeated, and a large output is kept only at evenly spaced places.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.store import SAMPLES, Bundle
from swin_deploy.errors import InputError, first_line
from swin_deploy.images.feed import Feed, ImageBatch
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.support.arrays import Array, Arrays

# The key of the reference's own selections, among those that followed a route's.
OWN_SELECTIONS = "reference"

_COUNT = 4
_FIRST_SEED = 1000
_TILE = 227  # a prime, so that the repeats never line up with the windows
_VOLUME_TILE = 37
_MOST_VALUES = 32768
_MOST_TRACED_VALUES = 8192
_MOST_SCORES = 1024
_SCALES = "calibration.json"


@dataclass(frozen=True)
class Selected:
    """The reference's outputs that follow a selection, unsorted, when it made the selections that one route made.

    `rounding` identifies that route's arithmetic on the exporting machine. The same arithmetic selects the same items.
    `scores` are what the selections were made from. They are stored if an output is empty on every sample.
    """

    outputs: Arrays
    rounding: str = ""
    scores: Arrays = field(default_factory=dict)


def thin(output: Array, ranged: bool = False) -> Array:
    """[images, values]: the part of a bare Swin's output that is stored. For a range, every map gives equally many."""
    rows = output.reshape(len(output), -1)
    if rows.shape[1] <= _MOST_VALUES and not (ranged and output.ndim > 2):
        return rows
    return rows[:, np.arange(_MOST_VALUES) * rows.shape[1] // _MOST_VALUES]


def stored_values(signature: Signature, name: str, output: Array, in_place: bool = False) -> Array:
    """As `thin`, for any output with a row for each image. What follows a selection is sorted, unless `in_place`."""
    if name not in signature.ports:
        return thin(output, bool(signature.sizes))
    port = signature.ports[name]
    rows = output.reshape(len(output), -1 if output.size else 0)
    if port.after_choice and not in_place:
        rows = np.sort(rows, axis=1).astype(np.float32)
    count = _MOST_TRACED_VALUES if None in port.shape else min(rows.shape[1], _MOST_TRACED_VALUES)
    return _spaced(rows, count)


def stored_scores(scores: Array) -> Array:
    """[1, values]: the part that is stored of what one batch's selection is made from."""
    return _spaced(scores.reshape(1, scores.size).astype(np.float32), _MOST_SCORES)


def _spaced(rows: Array, count: int) -> Array:
    if not rows.size:
        return np.zeros((len(rows), count), rows.dtype)
    return rows[:, np.arange(count) * (rows.shape[1] - 1) // max(count - 1, 1)]


def sample_batches(feed: Feed) -> Iterator[ImageBatch]:
    """The samples as a graph is given them. Each is alone if its result would depend on the others."""
    return feed.singles("Samples") if feed.signature.mixes_images else feed.batches("Samples")


def write_examples(bundle: Bundle, examples: Arrays) -> None:
    """Store the inputs besides the image. A runner needs them before there are samples."""
    np.savez(Path(bundle, SAMPLES), allow_pickle=False, **{f"input/{name}": array for name, array in examples.items()})


def read_examples(bundle: Bundle) -> Arrays:
    if not (names := bundle.manifest.signature.inputs):
        return {}
    with _opened(bundle) as file:
        return {name: file[f"input/{name}"] for name in names}


def write_samples(
    bundle: Bundle,
    run: Callable[[ImageBatch], Arrays],
    scales: bytes | None = None,
    batches: Callable[[Feed], Iterator[ImageBatch]] = sample_batches,
) -> None:
    """`run` gives outputs with a row for each image. `scales` describes the calibrated layers, for the block check."""
    signature = bundle.manifest.signature
    size = tuple(min(side, _VOLUME_TILE if signature.takes_volumes else _TILE) for side in signature.size)
    tiles = np.stack([dead_leaves(_FIRST_SEED + index, size, signature.channels) for index in range(_COUNT)])
    feed = _feed(bundle, tiles)
    rows = defaultdict(list)
    for batch in batches(feed) if signature.holds_batch else feed.singles("Samples"):
        for name, output in run(batch).items():
            rows[_key(signature, name)].append(stored_values(signature, name, output))
    arrays = {key: np.concatenate(values) for key, values in rows.items()}
    arrays |= {f"input/{name}": array for name, array in read_examples(bundle).items()}
    if scales is not None:
        arrays[_SCALES] = np.frombuffer(scales, np.uint8)
    np.savez_compressed(Path(bundle, SAMPLES), allow_pickle=False, tiles=tiles, **arrays)


def read_samples(bundle: Bundle) -> tuple[Feed, Arrays]:
    """The inputs, and the stored values of each output for all of them."""
    signature = bundle.manifest.signature
    with _opened(bundle) as file:
        outputs = {name: file[_key(signature, name)] for name in signature.outputs}
        return _feed(bundle, file["tiles"]), outputs


def write_selected(bundle: Bundle, by_route: dict[str, Selected]) -> None:
    with _opened(bundle) as file:
        arrays = dict(file)
    for route, selected in by_route.items():
        arrays[f"rounding/{route}"] = np.array(selected.rounding)
        arrays |= {f"selected/{route}/{name}": values for name, values in selected.outputs.items()}
        arrays |= {f"scores/{route}/{name}": values for name, values in selected.scores.items()}
    np.savez_compressed(Path(bundle, SAMPLES), allow_pickle=False, **arrays)


def read_selected(bundle: Bundle, route: str | None) -> Selected | None:
    """Those of a route, or the reference's own if that route did not run at export. Format 3 has neither."""
    with _opened(bundle) as file:
        for key in (route, OWN_SELECTIONS):
            if f"rounding/{key}" in file:
                rounding = str(file[f"rounding/{key}"])
                return Selected(_under(file, f"selected/{key}/"), rounding, _under(file, f"scores/{key}/"))
    return None


def _under(file: Mapping[str, Array], prefix: str) -> Arrays:
    return {name.removeprefix(prefix): file[name] for name in file if name.startswith(prefix)}


def read_scales(bundle: Bundle) -> bytes | None:
    with _opened(bundle) as file:
        return file[_SCALES].tobytes() if _SCALES in file else None


@contextmanager
def _opened(bundle: Bundle) -> Iterator[Mapping[str, Array]]:
    try:
        with np.load(Path(bundle, SAMPLES)) as file:
            yield file
    except (KeyError, OSError, EOFError, ValueError, BadZipFile) as error:
        raise InputError(
            f"The bundle {bundle.path} is damaged: its {SAMPLES} is incomplete ({first_line(error)}). "
            "Copy or export it again."
        ) from error


def _key(signature: Signature, output: str) -> str:
    """A traced output has the user's name, which must not collide with ours."""
    return f"output/{output}" if output in signature.ports else output


def _feed(bundle: Bundle, tiles: Array) -> Feed:
    manifest = bundle.manifest
    # For a range: the three smallest of the gate's sizes, and OPT.
    sizes = [*manifest.signature.trials[: len(tiles) - 1], *[manifest.signature.size] * len(tiles)]
    images = [
        tile[np.ix_(*(np.arange(side) % length for side, length in zip(size, tile.shape[:-1], strict=True)))]
        for tile, size in zip(tiles, sizes, strict=False)
    ]
    return Feed(f"{len(tiles)} samples stored in the bundle", images, manifest.signature, manifest.preprocessing)
