"""A trimap is a second file for an image: black for background, white for foreground, and grey where unknown.

A matting model takes it as a fourth channel.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from swin_deploy.errors import InputError
from swin_deploy.images.decode import Decoded, Source, named_errors, read_image, white_level
from swin_deploy.images.files import SUFFIXES
from swin_deploy.images.opening import WithTrimap, open_image
from swin_deploy.support.arrays import Array, Size

# What a trimap's name has after that of its image.
ENDINGS = (".trimap", "_trimap")
# Some tools store a trimap's three classes as indices.
_HIGHEST_INDEX = 3
# No trimap of 16 bits has a darker grey.
_DEEP_GREY = 2**14


def is_trimap(path: str) -> bool:
    return os.path.splitext(path)[0].endswith(ENDINGS)


def without_trimaps(names: Sequence[str]) -> list[str]:
    if images := [name for name in names if not is_trimap(name)]:
        return images
    raise InputError("There are only trimaps, and no images. Give the images too.")


def trimaps_named(stem: str, endings: Sequence[str] = ENDINGS) -> list[str]:
    """The image files whose path is this, an ending and a suffix."""
    paths = (stem + ending + suffix for ending in endings for own in sorted(SUFFIXES) for suffix in (own, own.upper()))
    found = [path for path in paths if os.path.isfile(path)]
    return found[:1] if all(os.path.samefile(path, found[0]) for path in found) else found


def with_trimap(decoded: Decoded, source: Source, name: object, full_scale: float | None) -> Decoded:
    """`decoded` has the colours of `source`."""
    colours = np.asarray(decoded.image)
    trimap = _read(_trimap_of(source, name), colours.shape[:2], name)
    band = trimap * np.float32(white_level(colours, full_scale, name) / _white_of(trimap, name))
    band = band if colours.dtype.kind == "f" else np.rint(band)
    return replace(decoded, image=np.concatenate([colours, band.astype(colours.dtype)], axis=2))


def _white_of(trimap: Array, name: object) -> int:
    """The type does not tell, as 0, 128 and 255 are often held in 16 bits or in floats."""
    least, most = trimap.min(), trimap.max()
    if most == 0 == least or (trimap.dtype.kind == "f" and 0 <= least <= most <= 1):
        return 1
    if least < 0 or most <= _HIGHEST_INDEX or 255 < most < _DEEP_GREY or most > 65535:
        raise InputError(
            f"The trimap of {name} has values from {least:g} to {most:g}. Save it with black for background, white for "
            "foreground, and grey where unknown."
        )
    return 255 if most <= 255 else 65535


def _read(source: Source, size: Size, name: object) -> Array:
    """A trimap of another size is not even decoded, as only its image has been held to the limits."""
    own_name = f"{name}'s trimap"
    with named_errors(own_name), open_image(source, 1, True, own_name) as (header, _):
        found = header.size
    if sorted(found) == sorted(size):  # It may be stored on its side.
        trimap = np.atleast_3d(np.asarray(read_image(source, 1, name=own_name)))
        if (found := trimap.shape[:2]) == size:
            return trimap
    raise InputError(
        f"The image {name} is {size[1]} wide and {size[0]} high, and its trimap {found[1]} by {found[0]}. "
        "Give a trimap of the image's size, as a viewer shows it."
    )


def _trimap_of(source: Source, name: object) -> Source:
    if isinstance(source, WithTrimap):
        return source.trimap
    found = trimaps_named(os.path.splitext(source)[0]) if isinstance(source, Path) else []
    if len(found) > 1:
        raise InputError(f"Both {found[0]} and {found[1]} could be the trimap of {name}. Keep one.")
    if not found:
        raise InputError(
            f"The model needs a trimap for the image {name}. Save it beside the image as NAME.trimap.png, or give it "
            "as `trimap`: a flag of `predict`, a keyword in Python, or a second file of a request."
        )
    return Path(found[0])


def paired(images: Sequence[Source], trimaps: Sequence[Source]) -> list[Source]:
    if len(trimaps) != len(images):
        raise InputError(f"There are {len(trimaps)} trimaps for {len(images)} images. Give one for each.")
    return list(map(WithTrimap, images, trimaps))


def no_trimap() -> InputError:
    return InputError("This bundle's model takes no trimap. Leave it out.")
