"""An answer, before it is sent."""

from __future__ import annotations

import json
import traceback
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from swin_deploy.errors import InputError, SwinDeployError, first_line
from swin_deploy.serving.server.limits import Refusal
from swin_deploy.support.progress import log

JSON = "application/json"
BINARY = "application/octet-stream"


@dataclass(frozen=True)
class Reply:
    """The parts of an HTTP response."""

    body: bytes = b""
    content_type: str = JSON
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_json(cls, document: object, status: int = 200) -> Reply:
        return cls(json.dumps(document, allow_nan=False).encode() + b"\n", JSON, status)

    @classmethod
    def of_error(cls, error: Exception) -> Reply:
        """An error that is not the client's is logged too."""
        message = str(error)
        if isinstance(error, InputError):
            status = error.status if isinstance(error, Refusal) else HTTPStatus.BAD_REQUEST
        else:
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            if not isinstance(error, SwinDeployError):
                message = f"Unexpected {type(error).__name__}. The traceback is in the server's log."
            log.error("A request failed: %s", first_line(error), exc_info=error)
        _release_frames(error)
        reply = cls.of_json({"error": message}, status)
        return replace(reply, headers={"Retry-After": "1"}) if status == HTTPStatus.SERVICE_UNAVAILABLE else reply


def _release_frames(error: BaseException | None) -> None:
    """An error and its frames refer to each other, which would keep the image in memory until the next collection."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__context__
