"""What Pillow's own reading and writing of PNG leave out: 16-bit colour, and the chunks that describe colours."""

from __future__ import annotations

import io
import os
import re
import struct
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import Image, PngImagePlugin

from swin_deploy.support.arrays import Array

COLOUR_CHUNKS = (b"cICP", b"sRGB", b"gAMA", b"cHRM", b"mDCV", b"cLLI")
_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The colour type for each number of bands.
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_UP_FILTER = 2
_BYTES_AT_ONCE = 2**22


def leading_chunks(file: IO[bytes]) -> dict[bytes, bytes]:
    """IHDR, sBIT and the colour chunks, all of which come before the pixels."""
    return dict(_chunks(file, (b"IHDR", b"sBIT", *COLOUR_CHUNKS), last=b"IDAT"))


def may_be_turned(file: IO[bytes]) -> bool:
    """Whether there is EXIF or XMP, in a chunk of its own or as text. Pillow would decode the pixels to find out."""
    found = _chunks(file, _METADATA_CHUNKS, last=b"IEND")
    return any(name == b"eXIf" or re.match(rb"[^\0]*(exif|xmp)", data) for name, data in found)


def metadata(file: IO[bytes]) -> dict[Any, Any]:
    """What Pillow's `info` has of the text and the EXIF only after decoding, as they may follow the pixels."""
    stream = PngImagePlugin.PngStream(io.BytesIO())
    for name, data in _chunks(file, _METADATA_CHUNKS, last=b"IEND"):
        stream.fp = io.BytesIO(data)
        with suppress(ValueError, SyntaxError, OSError):
            stream.call(name, 0, len(data))
    return stream.im_info


def chunks_in(info: Mapping[Any, Any]) -> dict[bytes, bytes]:
    """The colour chunks that Pillow has read into an image's `info`."""
    chunks = {b"sRGB": bytes([info["srgb"]])} if "srgb" in info else {}
    for name, key in ((b"gAMA", "gamma"), (b"cHRM", "chromaticity")):
        if isinstance(info.get(key), (float, tuple)):
            chunks[name] = np.rint(1e5 * np.ravel(info[key])).astype(">u4").tobytes()
    return chunks


def read_16_bits(file: IO[bytes], heading: bytes) -> Array:
    """[rows, columns, bands]. Pillow's decoder keeps one byte of each sample, so it is run for each of the two."""
    width, height, _, colour_type, _, _, interlaced = struct.unpack(">IIBBBBB", heading)
    data = b"".join(data for _, data in _chunks(file, (b"IDAT",), last=b"IEND"))

    def decoded(mode: str, raw_mode: str) -> Array:
        return np.asarray(Image.frombytes(mode, (width, height), data, "zip", raw_mode, interlaced))

    if colour_type == _COLOUR_TYPES[1]:
        return decoded("I;16", "I;16B")[..., None]
    if colour_type == _COLOUR_TYPES[2]:  # The four bytes of grey and alpha can be read as one RGBA pixel.
        return decoded("RGBA", "RGBA").view(">u2").astype(np.uint16)
    mode = "RGB" if colour_type == _COLOUR_TYPES[3] else "RGBA"
    pixels = decoded(mode, f"{mode};16B").astype(np.uint16)
    pixels <<= 8
    pixels |= decoded(mode, f"{mode};16L")
    return pixels


def is_scaled(pixels: Array, bits: int) -> bool:
    """Whether samples of fewer bits were scaled up to 16. The standard asks for that, and some programs do not do it.

    They then repeat their highest bits in the spare ones, to within a rounding, or have zeros there.
    """
    spare = pixels & (2 ** (16 - bits) - 1)
    return not spare.any() or bool(np.abs(spare.astype(np.int16) - (pixels >> bits).astype(np.int16)).max() <= 1)


def write_array(file: IO[bytes], pixels: Array, chunks: Mapping[bytes, bytes], compression: int) -> None:
    """Write [rows, columns, bands] of 8 or 16 bits a few rows at a time, so that it is never copied whole."""
    height, width, bands = pixels.shape
    heading = struct.pack(">IIBBxxx", width, height, 8 * pixels.itemsize, _COLOUR_TYPES[bands])
    file.write(_SIGNATURE)
    for name, data in {b"IHDR": heading, **chunks}.items():
        PngImagePlugin.putchunk(file, name, data)
    compressor = zlib.compressobj(compression)
    above = np.zeros((1, pixels[0].nbytes), np.uint8)
    step = max(_BYTES_AT_ONCE // above.size, 1)
    for top in range(0, height, step):
        rows = np.ascontiguousarray(pixels[top : top + step], f">u{pixels.itemsize}")
        rows = rows.view(np.uint8).reshape(len(rows), -1)
        lines = np.insert(np.diff(rows, axis=0, prepend=above), 0, _UP_FILTER, axis=1)
        PngImagePlugin.putchunk(file, b"IDAT", compressor.compress(lines.tobytes()))
        above = rows[-1:]
    PngImagePlugin.putchunk(file, b"IDAT", compressor.flush())
    PngImagePlugin.putchunk(file, b"IEND")


def _chunks(file: IO[bytes], wanted: Container[bytes], last: bytes) -> Iterator[tuple[bytes, bytes]]:
    file.seek(len(_SIGNATURE))
    while len(start := file.read(8)) == 8 and start[4:] != last:
        length, name = struct.unpack(">I4s", start)
        if name in wanted:
            yield name, file.read(length)
        else:
            file.seek(length, os.SEEK_CUR)
        file.seek(4, os.SEEK_CUR)  # The checksum.
