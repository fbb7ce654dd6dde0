"""Reading a request's body and sending its answer, within the limits on bytes and time."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from swin_deploy.errors import InputError
from swin_deploy.serving.server.images import Upload
from swin_deploy.serving.server.limits import MIB, Refusal, ServerLimits, too_large
from swin_deploy.serving.server.replies import Reply

_CHUNK_BYTES = 2**16


@dataclass
class Transfer:
    """One request's traffic. `hold` is told of the bytes that it keeps in memory, and may refuse them."""

    request: web.Request
    limits: ServerLimits
    hold: Callable[[int], None]
    _received: int = field(default=0, init=False)

    async def body(self) -> bytes:
        async with self._reading():
            chunks = [self._counted(chunk) async for chunk in self.request.content.iter_chunked(_CHUNK_BYTES)]
        return b"".join(chunks)

    async def form(self, parameters: Collection[str]) -> tuple[list[Upload], list[tuple[str, str]]]:
        """The files of a form, and those of its fields that are among `parameters`."""
        uploads: list[Upload] = []
        trimaps: list[bytes] = []
        fields: list[tuple[str, str]] = []
        async with self._reading():
            async for part in await self.request.multipart():
                if not isinstance(part, BodyPartReader):
                    raise InputError("The form has another form inside it. Send each image as a field of its own.")
                if max(len(uploads), len(trimaps)) + len(fields) > self.limits.max_queue + len(parameters):
                    raise too_large(f"A request may have {self.limits.max_queue} images. Send fewer.")
                self._counted(repr(part.headers).encode())
                chunks = []
                while not part.at_eof():
                    chunks.append(self._counted(await part.read_chunk(_CHUNK_BYTES)))
                if part.name in parameters and part.filename is None:
                    fields.append((str(part.name), b"".join(chunks).decode()))
                elif part.name == "trimap":
                    trimaps.append(b"".join(chunks))
                elif part.filename is None and part.name not in ("image", "file"):
                    raise InputError(f"The form's field {part.name} is neither a file nor a parameter. Remove it.")
                else:
                    uploads.append(Upload(part.filename or part.name or "", b"".join(chunks)))
        if trimaps:
            if len(trimaps) != len(uploads):
                raise InputError(f"The form has {len(trimaps)} trimaps for {len(uploads)} images. Give one for each.")
            uploads = [replace(upload, trimap=trimap) for upload, trimap in zip(uploads, trimaps, strict=True)]
        return uploads, fields

    async def send(self, reply: Reply) -> web.StreamResponse:
        """Send a long answer now, so that its bytes count until the client has them. aiohttp sends a short one."""
        if len(reply.body) <= _CHUNK_BYTES:
            return response_of(reply)
        response = web.StreamResponse(status=reply.status, headers=_headers(reply))
        response.content_length = len(reply.body)
        try:
            async with asyncio.timeout(self.limits.client_seconds):
                await response.prepare(self.request)
                for start in range(0, len(reply.body), _CHUNK_BYTES):
                    await response.write(reply.body[start : start + _CHUNK_BYTES])
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            if self.request.transport:
                self.request.transport.abort()
        return response

    @asynccontextmanager
    async def _reading(self) -> AsyncIterator[None]:
        self._check_size(self.request.content_length or 0)
        seconds = self.limits.client_seconds
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            message = f"The body did not arrive within {seconds:g} seconds. Send it faster, or raise --client-seconds."
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, message) from None
        except (ValueError, RuntimeError, AssertionError, HttpProcessingError, web.RequestPayloadError) as error:
            cause = str(error).strip().rpartition("\n")[2].strip() or "it is damaged"  # aiohttp starts with a status.
            raise InputError(f"Cannot read the body ({cause}). Check its form and encoding.") from error

    def _counted(self, chunk: bytes) -> bytes:
        """A compressed body counts at its full size."""
        self._received += len(chunk)
        self._check_size(self._received)
        self.hold(len(chunk))
        return chunk

    def _check_size(self, size: int) -> None:
        most = self.limits.max_request_mib
        if size > most * MIB:
            raise too_large(f"The body is larger than {most} MiB. Send less, or raise --max-request-mib.")


def response_of(reply: Reply) -> web.Response:
    return web.Response(body=reply.body, status=reply.status, headers=_headers(reply))


def _headers(reply: Reply) -> dict[str, str]:
    return {"Content-Type": reply.content_type, **reply.headers}
