"""An image's DPI and copyright. Besides its colours and its position on a map, a result keeps no other metadata."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from PIL import ExifTags, Image, IptcImagePlugin

from swin_deploy.images.orientation import swaps_axes
from swin_deploy.images.position import Tag

_TAGS = ExifTags.Base
# The tags that `Notices.read` takes. EXIF and TIFF share them.
NOTICE_TAGS = (_TAGS.XResolution, _TAGS.YResolution, _TAGS.ResolutionUnit, _TAGS.Copyright, _TAGS.XMLPacket)
_INCH = 2
# How many of each ResolutionUnit make an inch.
_UNITS_IN_INCH = {_INCH: 1.0, 3: 2.54}
_METRES_IN_INCH = 0.0254
_HIGHEST_DPI = 65535  # A JPEG holds no more.
_IPTC_COPYRIGHT = (2, 116)
_XMP_RIGHTS = ".//{http://purl.org/dc/elements/1.1/}rights//{http://www.w3.org/1999/02/22-rdf-syntax-ns#}li"


@dataclass(frozen=True)
class Notices:
    """`dpi` is across and down, for the upright image."""

    dpi: tuple[float, float] | None = None
    copyright: str | None = None

    @classmethod
    def read(cls, tags: Mapping[int, Any], info: Mapping[Any, Any], orientation: int) -> Notices:
        """From EXIF or TIFF tags, and what Pillow has put in an image's `info`. A damaged entry states nothing."""
        dpi = _dpi(tags, info)
        stated = (tags.get(_TAGS.Copyright), info.get("Copyright"), info.get("copyright"))
        copyright = next(filter(None, map(_text, stated)), None)
        xmp = info.get("xmp") or info.get("XML:com.adobe.xmp") or tags.get(_TAGS.XMLPacket)
        return cls(dpi[::-1] if dpi and swaps_axes(orientation) else dpi, copyright or _rights(xmp))

    @classmethod
    def of_image(cls, image: Any, tags: Mapping[int, Any], info: Mapping[Any, Any]) -> Notices:
        """As `read`, for a file that Pillow has opened."""
        info = dict(info)
        if image.format in ("JPEG", "MPO"):
            if not info.get("jfif_unit"):  # Pillow then takes it from EXIF's first axis, or makes up 72.
                info.pop("dpi", None)
            with suppress(Exception):  # Pillow raises errors of many kinds for damaged records.
                info["Copyright"] = (IptcImagePlugin.getiptcinfo(image) or {}).get(_IPTC_COPYRIGHT)
        return cls.read(tags, info, tags.get(_TAGS.Orientation, 1))

    def png_chunks(self) -> dict[bytes, bytes]:
        chunks = {}
        if self.dpi:
            chunks[b"pHYs"] = struct.pack(">IIB", *(round(dots / _METRES_IN_INCH) for dots in self.dpi), 1)
        if self.copyright and self.copyright.isascii():  # More programs read this kind of chunk.
            chunks[b"tEXt"] = b"Copyright\0" + self.copyright.encode()
        elif self.copyright:
            chunks[b"iTXt"] = b"Copyright\0\0\0\0\0" + self.copyright.encode()
        return chunks

    def exif(self) -> bytes:
        exif = Image.Exif()
        if self.dpi:
            exif[_TAGS.XResolution], exif[_TAGS.YResolution] = self.dpi
            exif[_TAGS.ResolutionUnit] = _INCH
        if self.copyright:
            exif[_TAGS.Copyright] = self.copyright.encode()
        return exif.tobytes() if exif else b""

    def tiff_tags(self) -> list[Tag]:
        """The copyright. tifffile takes the DPI as an argument of its own."""
        return [(_TAGS.Copyright, "s", 0, self.copyright.encode())] if self.copyright else []


def _dpi(tags: Mapping[int, Any], info: Mapping[Any, Any]) -> tuple[float, float] | None:
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        if "dpi" in info:
            across, down = map(float, info["dpi"])
        else:
            factor = _UNITS_IN_INCH[tags.get(_TAGS.ResolutionUnit, _INCH)]
            across, down = (factor * _ratio(tags[tag]) for tag in (_TAGS.XResolution, _TAGS.YResolution))
        if all(1 < dots <= _HIGHEST_DPI for dots in (across, down)):  # Programs write 0 or 1 for unknown.
            return across, down
    return None


def _ratio(value: Any) -> float:
    """tifffile gives a numerator and a denominator."""
    return value[0] / value[1] if isinstance(value, tuple) and len(value) == 2 else float(value)


def _text(value: object) -> str | None:
    """Most programs write UTF-8 where the standards ask for ASCII, and Pillow reads that as Latin-1."""
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if not isinstance(value, str):
        return None
    with suppress(UnicodeError):
        value = value.encode("latin-1").decode()
    # In EXIF, a zero byte parts the photographer's notice from the editor's.
    return "; ".join(part.strip() for part in value.split("\0") if part.strip()) or None


def _rights(xmp: object) -> str | None:
    packet = xmp.encode(errors="replace") if isinstance(xmp, str) else xmp
    if isinstance(packet, bytes) and b"rights" in packet:
        with suppress(ElementTree.ParseError, ValueError, LookupError):
            return ElementTree.fromstring(packet.rstrip(b"\0 \n")).findtext(_XMP_RIGHTS, "").strip() or None
    return None
