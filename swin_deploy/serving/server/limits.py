"""What a server takes on, and how it refuses the rest."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from pydantic import PositiveInt

from swin_deploy.errors import InputError
from swin_deploy.support.options import Options, Positive, option

MIB = 2**20
# The status of a request whose client left. The number is nginx's.
CLIENT_GONE = 499
# What Pillow takes for a colour pixel. A pixel of more bytes counts as several.
PIXEL_BYTES = 4
# How many of the largest requests and answers may be in transit or in the queue, and how many may be worked on.
_LARGEST_HELD = 2
_LARGEST_AT_WORK = 2


class Refusal(InputError):
    """An error with an HTTP status of its own. Any other InputError is answered with 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def too_large(message: str) -> Refusal:
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def unavailable(message: str) -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)


class ServerLimits(Options):
    """The limits of one server, for all its bundles together."""

    max_request_mib: PositiveInt = option("MIB", "The largest body of a request.", 64)
    max_pixels: PositiveInt = option("N", "The most pixels in an image.", 2**26)
    max_result_mib: PositiveInt = option("MIB", "The most memory that one result may take.", 256)
    max_queue: PositiveInt = option("N", "The most images and inference requests that wait or run.", 256)
    client_seconds: Positive = option("SECONDS", "How long a client may take to send a body, or to read one.", 60)

    @property
    def held_bytes(self) -> int:
        """The room for bodies and answers."""
        return _LARGEST_HELD * (self.max_request_mib + self.max_result_mib) * MIB

    @property
    def working_bytes(self) -> int:
        """The room for decoded images and their results."""
        return _LARGEST_AT_WORK * (self.max_pixels * PIXEL_BYTES + self.max_result_mib * MIB)


class WorkingMemory:
    """Makes threads wait while the memory that they need is in use."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free = size
        self._changed = threading.Condition()

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        """A thread that holds some must not ask for more. One that needs more than there is runs alone."""
        size = min(size, self._size)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()
