"""A few inputs with the eager model's outputs, so that a bundle can be checked without torch.

The inputs are synthetic: a user's images never enter a bundle. To keep the file small at any size, each
input is one tile repeated, and a large output is kept only at evenly spaced places.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from swin_deploy.bundle.store import SAMPLES, Bundle
from swin_deploy.images.feed import Feed
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.values.spec import Array, Arrays

_COUNT = 4
_FIRST_SEED = 1000
_TILE = 227  # a prime, so that the repeats never line up with the windows
_MOST_VALUES = 32768
_SCALES = "calibration.json"


def thin(output: Array, ranged: bool = False) -> Array:
    """[images, values]: the part of an output that is stored. For a range, every map gives equally many."""
    rows = output.reshape(len(output), -1)
    whole = rows.shape[1] <= _MOST_VALUES and not (ranged and output.ndim > 2)
    return rows if whole else rows[:, np.arange(_MOST_VALUES) * rows.shape[1] // _MOST_VALUES]


def write_samples(bundle: Bundle, reference: Callable[[Array], Arrays], scales: bytes | None = None) -> None:
    """`scales` describes the calibrated layers, for the gate's stage of blocks."""
    signature = bundle.manifest.signature
    size = (min(signature.size[0], _TILE), min(signature.size[1], _TILE))
    tiles = np.stack([dead_leaves(_FIRST_SEED + index, size, signature.channels) for index in range(_COUNT)])
    results = [reference(batch.eager_input) for batch in _feed(bundle, tiles).singles("Samples")]
    ranged = bool(signature.sizes)
    outputs = {name: np.concatenate([thin(result[name], ranged) for result in results]) for name in signature.outputs}
    if scales is not None:
        outputs[_SCALES] = np.frombuffer(scales, np.uint8)
    np.savez_compressed(Path(bundle, SAMPLES), allow_pickle=False, tiles=tiles, **outputs)


def read_samples(bundle: Bundle) -> tuple[Feed, Arrays]:
    """The inputs, and the thinned outputs of all of them."""
    with np.load(Path(bundle, SAMPLES)) as file:
        return _feed(bundle, file["tiles"]), {name: file[name] for name in bundle.manifest.signature.outputs}


def read_scales(bundle: Bundle) -> bytes | None:
    with np.load(Path(bundle, SAMPLES)) as file:
        return file[_SCALES].tobytes() if _SCALES in file else None


def _feed(bundle: Bundle, tiles: Array) -> Feed:
    manifest = bundle.manifest
    # For a range: the three smallest of the gate's sizes, and OPT.
    sizes = [*manifest.signature.trials[: len(tiles) - 1], *[manifest.signature.size] * len(tiles)]
    images = [
        tile[np.arange(height) % len(tile)][:, np.arange(width) % tile.shape[1]]
        for tile, (height, width) in zip(tiles, sizes, strict=False)
    ]
    return Feed(f"{len(tiles)} samples stored in the bundle", images, manifest.signature, manifest.preprocessing)
