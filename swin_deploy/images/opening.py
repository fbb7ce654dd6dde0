"""Opens an image in any form that users give, and reads its header."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from swin_deploy.images import jpeg2000, png
from swin_deploy.images.array_image import decoded_upright
from swin_deploy.images.header import Header, Opened, Window
from swin_deploy.images.limits import fits_in_memory, open_with_pillow
from swin_deploy.images.notices import Notices
from swin_deploy.images.orientation import upright
from swin_deploy.images.side_files import mask_beside, with_side_files
from swin_deploy.images.tiff import open_tiff
from swin_deploy.support.arrays import Array


@dataclass(frozen=True, eq=False)
class WithTrimap:
    """An image, and the second one that a matting model takes with it."""

    image: Source
    trimap: Source


Source = Path | bytes | Image.Image | Array | Window | WithTrimap

_MPO_ENTRIES = 0xB002
_SEVERAL_FRAMES = "it is an animation of several frames, and the model takes one image; save each as a file"


@contextmanager
def open_image(source: Source, channels: int, stretch: bool, name: object) -> Iterator[Opened]:
    """The arguments are those of `read_image`. It raises the decoders' own errors."""
    while isinstance(source, WithTrimap):
        source = source.image
    if isinstance(source, Window):
        yield source.header, lambda: source.pixels
        return
    is_tiff = False
    with ExitStack() as stack:
        if isinstance(source, Image.Image):
            header, decode = _of_pillow_image(source, channels, name)
        elif isinstance(source, np.ndarray):
            # np.array makes signed numbers from a list, whatever the image's bit depth.
            if stretch and source.dtype.kind == "i":
                raise ValueError(f"{source.dtype} does not say what is white; convert it to uint8 or uint16")
            header, decode = _of_array(source, channels)
        elif isinstance(source, bytes) and source.startswith(np.lib.format.MAGIC_PREFIX):
            header, decode = _of_array(np.load(io.BytesIO(source)), channels)
        elif isinstance(source, Path) and source.suffix.lower() == ".npy":
            header, decode = _of_array(np.load(source, mmap_mode="r"), channels)
        else:
            file: IO[bytes] = (
                io.BytesIO(source) if isinstance(source, bytes) else stack.enter_context(source.open("rb"))
            )
            if not file.seekable():  # It may be a pipe.
                file = io.BytesIO(file.read())
            if is_tiff := file.read(4) in TiffImagePlugin.PREFIXES:
                mask = mask_beside(source) if isinstance(source, Path) else None
                mask_file = stack.enter_context(mask.open("rb")) if mask else None
                header, decode = stack.enter_context(open_tiff(file, channels, name, mask_file))
            else:
                header, decode = _of_file(stack.enter_context(open_with_pillow(file)), file, stretch)
        header = _placed(with_side_files(header, source) if isinstance(source, Path) else header)
        is_scene = is_tiff and bool(header.position or header.read_mask or not fits_in_memory(header, channels))
        yield replace(header, is_scene=is_scene), decode


def _placed(header: Header) -> Header:
    """With the position of the upright image. A coordinate system alone is no position."""
    position = header.position
    if not position:
        return header
    is_stated = position.is_placed or position.fault
    return replace(header, position=position.upright(header.size, header.orientation) if is_stated else None)


def header_of(path: Path, channels: int) -> Header | None:
    """None for a file that cannot be read, which is reported when it is decoded, and for a pipe, which would empty."""
    with suppress(Exception):
        if path.is_file():
            with open_image(path, channels, False, path) as (header, _):
                return header
    return None


def _of_pillow_image(image: Any, channels: int, name: object) -> Opened:
    """One that has been moved to a later frame stands for that frame."""
    if not image.tell() and _is_animated(image):
        if image.format != "TIFF" or not (image.filename or image.fp):
            raise ValueError(f"it has {image.n_frames} frames, and the model takes one image; give a copy() of each")
        with ExitStack() as stack:  # Its other pages may be thumbnails.
            file = image.fp or stack.enter_context(Path(image.filename).open("rb"))
            if stack.enter_context(open_tiff(file, channels, name))[0].bands != len(image.getbands()):
                raise ValueError("Pillow holds only one of its pages; give its path")
    notices = Notices.of_image(image, Image.Image.getexif(image), image.info)  # A PNG's own method would decode it.
    header = replace(_header(image), chunks=png.chunks_in(image.info), notices=notices)
    return header, lambda: ImageOps.exif_transpose(image) or image


def _of_file(image: Any, file: IO[bytes], stretch: bool) -> Opened:
    header = _header(image)
    if _is_animated(image):
        raise ValueError(_SEVERAL_FRAMES)
    if image.format != "PNG" or "exif" in image.info:  # Pillow would decode a PNG to look for the tag.
        header = replace(header, orientation=image.getexif().get(ExifTags.Base.Orientation, 1))
    header = replace(header, notices=_notices(image, file))

    def decode() -> Image.Image:
        if in_array := decoded_upright(image):
            return in_array
        image.load()
        ImageOps.exif_transpose(image, in_place=True)  # A copy would double the memory that a large image needs.
        return image

    if image.format == "PNG":
        chunks = png.leading_chunks(file)
        heading = chunks.pop(b"IHDR")
        bits = chunks.pop(b"sBIT", b"\x10")[0]
        header = replace(header, chunks=chunks)
        if heading[8] == 16:
            header = replace(
                header, dtype=np.dtype(np.uint16), bits=bits if 8 < bits < 16 else None, may_be_scaled=True
            )
            return header, lambda: _deep_png(image, file, heading)
    elif image.format == "JPEG2000":
        header = replace(header, position=jpeg2000.position_in(file))
    elif image.format == "PPM" and image.mode in ("L", "I", "RGB"):
        _, _, start, arguments = image.tile[0]  # The arguments of Pillow's decoder end in any unusual maximum value.
        maximum = arguments[-1] if isinstance(arguments, tuple) else 65535 if image.mode == "I" else 255
        if image.mode == "RGB" and maximum > 255:
            raise ValueError("a colour PPM of more than 8 bits is not supported; save it as PNG or TIFF")
        file.seek(start + image.width * image.height * (2 if image.mode == "I" else header.bands))
        if file.read(2) in (b"P5", b"P6"):  # Another image follows.
            raise ValueError(_SEVERAL_FRAMES)
        if image.mode == "I":
            factor = 1 if stretch else maximum / 65535  # Pillow scales to 65535.
            return header, lambda: np.rint(np.atleast_3d(np.asarray(decode())) * factor).astype(np.uint16)
    return header, decode


def _notices(image: Any, file: IO[bytes]) -> Notices:
    if image.format != "PNG":
        return Notices.of_image(image, image.getexif(), image.info)
    blank = Image.Image()  # It reads the EXIF from `info` alone, where the PNG would first decode its pixels.
    blank.info = image.info | png.metadata(file)
    return Notices.of_image(image, blank.getexif(), blank.info)


def _deep_png(image: Any, file: IO[bytes], heading: bytes) -> Array:
    pixels = png.read_16_bits(file, heading)
    if "transparency" in image.info:  # One colour stands for transparent.
        is_opaque = (pixels != image.info["transparency"]).any(axis=2)
        pixels = np.dstack([pixels, is_opaque * np.uint16(65535)])
    return upright(pixels, image.getexif().get(ExifTags.Base.Orientation, 1)) if png.may_be_turned(file) else pixels


def _is_animated(image: Any) -> bool:
    """Pillow counts a photograph's previews, depth maps and gain maps as frames, and a drawing's layers too."""
    if image.format == "MPO":  # The views of a stereo pair or a panorama are marked.
        return any(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in image.mpinfo[_MPO_ENTRIES][1:])
    return image.format != "PSD" and getattr(image, "is_animated", False)


def _header(image: Image.Image) -> Header:
    profile = image.info.get("icc_profile")
    return Header(
        (image.height, image.width),
        len(image.getbands()),
        np.dtype({"I": np.int32, "F": np.float32}.get(image.mode, np.uint16 if "16" in image.mode else np.uint8)),
        image.has_transparency_data,
        profile=profile if isinstance(profile, bytes) else None,
    )


def _of_array(pixels: Array, channels: int) -> Opened:
    """The channels may be the first axis or the last."""
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise ValueError(f"its shape {pixels.shape} is not that of one image")
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    else:
        first, _, last = pixels.shape
        if first == last == channels:
            raise ValueError(f"either end of its shape {pixels.shape} could be the channels; save it as TIFF")
        if last != channels and (first == channels or first < last):
            pixels = pixels.transpose(1, 2, 0)
    return Header(pixels.shape[:2], pixels.shape[2], pixels.dtype), lambda: np.array(pixels)
