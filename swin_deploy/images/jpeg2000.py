"""Finds out whether a JPEG 2000 file states a position, which Pillow passes over."""

from __future__ import annotations

import struct
from typing import IO

from swin_deploy.images.position import Position

_GEO_JP2 = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_GML_LABEL = b"lbl gml.data"
# A box's length and type, and enough of its content for either mark.
_START = struct.Struct(">I4s24s")


def position_in(file: IO[bytes]) -> Position | None:
    """One with a `fault`, if the file has a box of GeoJP2 or of GML."""
    offset = file.seek(0)
    while len(start := file.read(_START.size)) == _START.size:
        length, kind, content = _START.unpack(start)
        if length == 1:  # The real length follows.
            length = int.from_bytes(content[:8])
        if (kind == b"uuid" and _GEO_JP2 in content) or (kind == b"asoc" and _GML_LABEL in content):
            return Position(fault="A JPEG 2000 file's position is not read. Make it a GeoTIFF with gdal_translate.")
        if length < 8:  # The last box may give 0.
            break
        offset = file.seek(offset + length)
    return None
