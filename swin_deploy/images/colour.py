"""Converts the colours that a file describes to sRGB, with Pillow's ImageCms."""

from __future__ import annotations

import functools
import io
import struct
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageCms

from swin_deploy.support.arrays import Array

# For each of Pillow's modes, the name that a profile's header gives its colour space.
_SPACES = {"L": b"GRAY", "RGB": b"RGB ", "CMYK": b"CMYK"}
# The profiles that call themselves sRGB differ from each other by up to this many levels.
_SAME_LEVELS = 1
_ROWS_AT_ONCE = 256

# The x and y of white, red, green and blue, for each code of a cICP chunk: sRGB, BT.2020 and Display P3.
_PRIMARIES = {
    1: (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
# The exponent of each of its curves. Viewers show 2.2, and the curves of video, as sRGB's.
_EXPONENTS = {1: 2.2, 4: 2.2, 5: 2.8, 6: 2.2, 8: 1.0, 13: 2.2, 14: 2.2, 15: 2.2}
_SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


def describes(profile: bytes | None, mode: str) -> bool:
    """Viewers pass over a profile that is damaged or is for other bands, and so do we."""
    return bool(profile and _transform(profile, mode))


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Grey stays grey, and alpha is kept. An image that needs no change is returned as it is."""
    mode = image.mode.removesuffix("A")
    if not (profile and _changes(profile, mode)):
        return image
    converted = _converted(image.convert(mode) if image.mode != mode else image, profile)
    if image.mode != mode:
        converted.putalpha(image.getchannel("A"))
    return converted


def deep_in_srgb(pixels: Array, white: float, profile: bytes | None) -> Array:
    """As `in_srgb`, for an array of any depth. ImageCms takes 8 bits, so each value is interpolated between two."""
    mode = "L" if pixels.shape[2] < 3 else "RGB"
    if not (profile and _changes(profile, mode)):
        return pixels
    result = pixels.copy()
    for top in range(0, len(result), _ROWS_AT_ONCE):
        colours = result[top : top + _ROWS_AT_ONCE, :, : len(mode)]
        levels = (colours * np.float32(255 / white)).clip(0, 255)
        below = levels.clip(0, 254).astype(np.uint8)
        images = (Image.frombytes(mode, below.shape[1::-1], end.tobytes()) for end in (below, below + 1))
        low, high = (np.atleast_3d(np.asarray(_converted(image, profile), np.float32)) for image in images)
        values = (low + (levels - below) * (high - low)) * (white / 255)
        colours[:] = values if result.dtype.kind == "f" else np.rint(values)
    return result


def profile_of(chunks: Mapping[bytes, bytes], embedded: bytes | None, is_grey: bool) -> bytes | None:
    """The profile that a PNG's colour chunks amount to. Each kind overrides those after it."""
    if code_points := chunks.get(b"cICP"):
        primaries, curve, _, is_full_range = code_points
        if primaries in _PRIMARIES and curve in _EXPONENTS and is_full_range:
            return _matrix_profile(_PRIMARIES[primaries], _EXPONENTS[curve], is_grey)
        if not embedded:
            raise ValueError("its cICP chunk states HDR or video colours that have no conversion here; save it in sRGB")
    if embedded or b"sRGB" in chunks or not chunks:
        return embedded
    gamma = int.from_bytes(chunks.get(b"gAMA", b"")) / 1e5
    points = np.frombuffer(chunks.get(b"cHRM", bytes(32)), ">u4") / 1e5
    return _matrix_profile(tuple(points) if points[1] else _PRIMARIES[1], 1 / gamma if gamma else 2.2, is_grey)


@functools.lru_cache(maxsize=16)
def _matrix_profile(points: tuple[float, ...], exponent: float, is_grey: bool) -> bytes | None:
    """An ICC profile of three primaries and one curve, which ImageCms has no call to make."""

    def fixed(numbers: Array | tuple[float, ...]) -> bytes:
        return np.rint(np.multiply(numbers, 65536)).astype(">i4").tobytes()

    x, y = np.reshape(points, (4, 2)).T
    white, primaries = np.split(np.stack([x, y, 1 - x - y]), [1], axis=1)
    white = white[:, 0] / y[0]
    if not np.linalg.det(primaries):
        return None
    adaptation = np.linalg.inv(_BRADFORD) @ np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white)) @ _BRADFORD
    columns = adaptation @ (primaries * np.linalg.solve(primaries, white))
    kind, parameters = (3, _SRGB_CURVE) if abs(exponent - 2.2) < 0.05 else (0, (exponent,))
    tags = dict.fromkeys(
        [b"kTRC", b"rTRC", b"gTRC", b"bTRC"], struct.pack(">4s4xH2x", b"para", kind) + fixed(parameters)
    )
    for name, colour in zip([b"wtpt", b"rXYZ", b"gXYZ", b"bXYZ"], [_D50, *columns.T], strict=True):
        tags[name] = b"XYZ " + bytes(4) + fixed(colour)
    start = 132 + 12 * len(tags)
    table = body = b""
    for name, data in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(data))
        body += data
    space = _SPACES["L" if is_grey else "RGB"]
    fields = (start + len(body), 4, b"mntr", space, b"XYZ ", b"acsp", fixed(_D50), len(tags))
    return struct.pack(">I4xB3x4s4s4s12x4s28x12s48xI", *fields) + table + body


def _converted(image: Image.Image, profile: bytes) -> Image.Image:
    transform = _transform(profile, image.mode)
    assert transform
    if image.mode == "L":  # A grey image has few enough values for a table.
        return image.point(transform.apply(Image.frombytes("L", (256, 1), bytes(range(256)))).convert("L").tobytes())
    return transform.apply(image)


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    if profile[16:20] != _SPACES.get(mode):
        return None
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


@functools.lru_cache(maxsize=16)
def _changes(profile: bytes, mode: str) -> bool:
    """A profile is tried on a grid of colours, so that the many forms of sRGB cost nothing and alter nothing."""
    if not describes(profile, mode):
        return False
    if mode == "CMYK":
        return True
    grid = (15 * np.indices((18,) * len(mode)).T).astype(np.uint8).ravel()
    converted = _converted(Image.frombytes(mode, (len(grid) // len(mode), 1), grid.tobytes()), profile)
    return bool(np.abs(np.asarray(converted, int).ravel() - grid).max() > _SAME_LEVELS)
