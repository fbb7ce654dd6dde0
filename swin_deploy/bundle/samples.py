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
from swin_deploy.values.signature import Signature
from swin_deploy.values.spec import Array, Arrays

_COUNT = 4
_FIRST_SEED = 1000
_TILE = 227  # a prime, so that the repeats never line up with the windows
_MOST_VALUES = 32768
_MOST_WHOLE_VALUES = 8192
_SCALES = "calibration.json"


def thin(output: Array, ranged: bool = False) -> Array:
    """[images, values]: the part of an output that is stored. For a range, every map gives equally many."""
    rows = output.reshape(len(output), -1)
    whole = rows.shape[1] <= _MOST_VALUES and not (ranged and output.ndim > 2)
    return rows if whole else rows[:, np.arange(_MOST_VALUES) * rows.shape[1] // _MOST_VALUES]


def kept(signature: Signature, name: str, output: Array) -> Array:
    """As `thin`, for any output. One that follows a choice is sorted, as another machine may choose otherwise."""
    port = signature.port(name)
    if not signature.whole:
        return thin(output, bool(signature.sizes))
    rows = output.reshape(len(output) if port.batched else 1, -1 if output.size else 0)
    rows = np.sort(rows, axis=1).astype(np.float32) if port.after_choice else rows
    count = _MOST_WHOLE_VALUES if None in port.shape else min(rows.shape[1], _MOST_WHOLE_VALUES)
    places = np.arange(count) * (rows.shape[1] - 1) // max(count - 1, 1)
    return rows[:, places] if rows.size else np.zeros((len(rows), count), rows.dtype)


def write_examples(bundle: Bundle, examples: Arrays) -> None:
    """A whole model's other inputs, which the gate needs before there are samples."""
    np.savez(Path(bundle, SAMPLES), allow_pickle=False, **{f"input/{name}": array for name, array in examples.items()})


def read_examples(bundle: Bundle) -> Arrays:
    if not (names := bundle.manifest.signature.inputs):
        return {}
    with np.load(Path(bundle, SAMPLES)) as file:
        return {name: file[f"input/{name}"] for name in names}


def write_samples(bundle: Bundle, reference: Callable[[Array], Arrays], scales: bytes | None = None) -> None:
    """`scales` describes the calibrated layers, for the gate's stage of blocks."""
    signature = bundle.manifest.signature
    size = (min(signature.size[0], _TILE), min(signature.size[1], _TILE))
    tiles = np.stack([dead_leaves(_FIRST_SEED + index, size, signature.channels) for index in range(_COUNT)])
    results = [
        {name: kept(signature, name, y) for name, y in reference(batch.eager_input).items()}
        for batch in _feed(bundle, tiles).singles("Samples")
    ]
    arrays = {_key(bundle, name): np.concatenate([result[name] for result in results]) for name in signature.outputs}
    arrays |= {f"input/{name}": array for name, array in read_examples(bundle).items()}
    if scales is not None:
        arrays[_SCALES] = np.frombuffer(scales, np.uint8)
    np.savez_compressed(Path(bundle, SAMPLES), allow_pickle=False, tiles=tiles, **arrays)


def read_samples(bundle: Bundle) -> tuple[Feed, Arrays]:
    """The inputs, and the thinned outputs of all of them."""
    with np.load(Path(bundle, SAMPLES)) as file:
        outputs = {name: file[_key(bundle, name)] for name in bundle.manifest.signature.outputs}
        return _feed(bundle, file["tiles"]), outputs


def _key(bundle: Bundle, output: str) -> str:
    return f"output/{output}" if bundle.manifest.whole else output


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
