"""A scene: a map in a TIFF file, which is read a tile at a time so that its size costs no memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from swin_deploy.images.decode import named_errors
from swin_deploy.images.header import Header, Window
from swin_deploy.images.limits import MAX_SCENE_PIXELS, check_pixels, check_size
from swin_deploy.images.opening import open_image
from swin_deploy.images.windows import Windows, open_windows


@dataclass(frozen=True)
class Scene:
    """An open scene. `name` is what messages call it."""

    header: Header
    name: object
    pixels: Windows
    mask: Windows | None = None

    def window(self, rows: slice, columns: slice) -> Window:
        with named_errors(self.name):
            pixels = self.pixels.part(rows, columns)
            has_data = self.mask.part(rows, columns).max(axis=2) > 0 if self.mask else None
        read_mask = None if has_data is None else lambda: has_data
        return Window(replace(self.header, size=pixels.shape[:2], read_mask=read_mask), pixels)


@contextmanager
def open_scene(path: Path, channels: int, rows_at_once: int, name: object) -> Iterator[Scene]:
    """The file's header must have `pages`."""
    with ExitStack() as stack:
        with named_errors(name):
            header, _ = stack.enter_context(open_image(path, channels, False, name))
            height, width = header.size
            check_pixels(width, height, MAX_SCENE_PIXELS)
            pixels, *mask = (stack.enter_context(open_windows(page)) for page in header.pages)
            rows, columns = pixels.block
            # A block of the file is decoded whole, however little of it is wanted.
            check_size(replace(header, size=(max(rows, min(rows_at_once, height)), columns)), channels)
        yield Scene(header, name, pixels, *mask)
