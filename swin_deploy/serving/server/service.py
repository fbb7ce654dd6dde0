"""The endpoints."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from swin_deploy.errors import InputError
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.server import protocol
from swin_deploy.serving.server.admission import Admission, Work
from swin_deploy.serving.server.images import Upload, answer_image
from swin_deploy.serving.server.limits import CLIENT_GONE, Refusal, ServerLimits, WorkingMemory, unavailable
from swin_deploy.serving.server.metrics import Metrics
from swin_deploy.serving.server.models import Model
from swin_deploy.serving.server.openapi import describe_api
from swin_deploy.serving.server.queries import parameter_names, read_query
from swin_deploy.serving.server.replies import Reply
from swin_deploy.serving.server.scheduler import Scheduler
from swin_deploy.serving.server.transfer import Transfer, response_of

# With fewer threads, a few large images would keep the small ones waiting.
_LEAST_THREADS = 8


class Service:
    """Answers requests for some models, which may still be loading."""

    def __init__(self, models: dict[str, Model], cores: int, limits: ServerLimits) -> None:
        self._models = models
        self._limits = limits
        self._memory = WorkingMemory(limits.working_bytes)
        self._metrics = Metrics()
        # A thread waits while its image runs. These are enough to decode every core's next batch meanwhile.
        threads = 2 * cores * max(model.bundle.manifest.signature.bulk for model in models.values())
        scheduler = Scheduler(cores, self._metrics.count_batch)
        self._admission = Admission(limits, scheduler, max(threads, _LEAST_THREADS))
        self._metrics.queue.set_function(lambda: self._admission.queued)
        self._metrics.held_bytes.set_function(lambda: self._admission.held_bytes)
        self._accepted: set[asyncio.Future[None]] = set()
        self._is_stopping = False

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_errors_as_json])
        routes = application.router
        pages: dict[str, Callable[[web.Request], Reply]] = {
            "/v2": lambda request: Reply.of_json(protocol.SERVER),
            "/v2/health/live": lambda request: Reply.of_json({"live": True}),
            "/v2/health/ready": self._ready,
            "/metrics": lambda request: self._metrics.reply(request.headers.get("Accept", "")),
            "/openapi.json": lambda request: Reply.of_json(describe_api(self._models, self._limits)),
        }
        for path in ("/predict", "/predict/{name:[^/]+}"):
            routes.add_post(path, partial(self._accept, "predict", self._predict))
        for path in ("/v2/models/{name:[^/]+}", "/v2/models/{name:[^/]+}/versions/{version}"):
            routes.add_post(f"{path}/infer", partial(self._accept, "infer", self._infer))
            pages |= {path: self._metadata, f"{path}/ready": self._model_ready}
        for path, page in pages.items():
            routes.add_get(path, partial(_show, page))
        return application

    async def finish(self) -> None:
        """Accept no more requests, and wait for those that were accepted."""
        self._is_stopping = True
        await asyncio.gather(*self._accepted)

    def close(self) -> None:
        self._admission.close()

    def _model(self, request: web.Request) -> Model:
        names = ", ".join(self._models)
        name = request.match_info.get("name")
        if name is None and len(self._models) > 1:
            raise InputError(f"This server has several bundles. Post to /predict/NAME, with one of {names}.")
        if name is not None and name not in self._models:
            raise Refusal(HTTPStatus.NOT_FOUND, f"There is no model {name}. This server has {names}.")
        if request.match_info.get("version", protocol.MODEL_VERSION) != protocol.MODEL_VERSION:
            raise Refusal(HTTPStatus.NOT_FOUND, f"The only version of {name} is {protocol.MODEL_VERSION}.")
        return self._models[name or next(iter(self._models))]

    def _check_ready(self, model: Model) -> None:
        if self._is_stopping:
            raise unavailable("The server is stopping. Try another.")
        if not model.is_ready:
            raise unavailable(f"{model.name} is still being loaded and checked. Try again shortly.")

    def _ready(self, request: web.Request) -> Reply:
        for model in self._models.values():
            self._check_ready(model)
        return Reply.of_json({"ready": True})

    def _model_ready(self, request: web.Request) -> Reply:
        model = self._model(request)
        self._check_ready(model)
        return Reply.of_json({"name": model.name, "ready": True})

    def _metadata(self, request: web.Request) -> Reply:
        model = self._model(request)
        return Reply.of_json(protocol.model_metadata(model.name, model.bundle.manifest))

    async def _accept(
        self, endpoint: str, answer: Callable[[Model, Transfer], Awaitable[Reply]], request: web.Request
    ) -> web.StreamResponse:
        """Take a request that runs a model from its first byte to its last."""
        model = self._model(request)
        start = time.perf_counter()
        status = CLIENT_GONE
        ended = asyncio.get_running_loop().create_future()
        self._accepted.add(ended)
        try:
            with self._admission.holding() as hold:
                transfer = Transfer(request, self._limits, hold)
                try:
                    self._check_ready(model)
                    self._admission.check_places(1)  # A full queue refuses a request before its body is read.
                    reply = await answer(model, transfer)
                except Exception as error:
                    reply = Reply.of_error(error)
                status = reply.status
                return await transfer.send(reply)
        finally:
            self._metrics.count_request(model.name, endpoint, int(status), time.perf_counter() - start)
            self._accepted.remove(ended)
            ended.set_result(None)

    async def _predict(self, model: Model, transfer: Transfer) -> Reply:
        request = transfer.request
        manifest = model.bundle.manifest
        if request.content_type.startswith("multipart/"):
            uploads, fields = await transfer.form(parameter_names(manifest))
        else:
            body = await transfer.body()
            uploads = [Upload("upload", body)] if body else []
            fields = []
        query = read_query(manifest, [*request.query.items(), *fields], request.headers.get("Accept", ""))
        if not uploads:
            raise InputError("The request has no image. Send the file as the body, or in a form.")
        if query.wants_file and len(uploads) > 1:
            raise InputError("An answer can hold only one file. Send each image in a request of its own.")
        work = partial(answer_image, query=query, limits=self._limits, memory=self._memory)
        with self._admission.places(len(uploads)):
            runs = [self._run(model, partial(work, upload=upload), transfer) for upload in uploads]
            if len(runs) == 1:
                return await runs[0]
            async with asyncio.TaskGroup() as group:
                tasks = list(map(group.create_task, runs))
        return _rows(uploads, [task.result() for task in tasks])

    async def _infer(self, model: Model, transfer: Transfer) -> Reply:
        body = await transfer.body()
        length = transfer.request.headers.get(protocol.HEADER_LENGTH)

        def work(runner: Runner) -> Reply:
            return protocol.infer(runner, model.name, body, length, self._limits, self._memory)

        with self._admission.places(1):
            return await self._run(model, work, transfer)

    async def _run(self, model: Model, work: Work, transfer: Transfer) -> Reply:
        reply = await self._admission.run(model, work)
        try:
            transfer.hold(len(reply.body))
        except Refusal as error:
            return Reply.of_error(error)
        return reply


def _rows(uploads: list[Upload], replies: list[Reply]) -> Reply:
    """The list of several images' rows. One that failed has a row with its error, as in `predict`."""
    rows = []
    headers: dict[str, str] = {}
    for upload, reply in zip(uploads, replies, strict=True):
        if reply.status != HTTPStatus.OK:
            reply = Reply.of_json({"image": upload.name} | json.loads(reply.body))
        rows.append(reply.body.rstrip())
        headers |= reply.headers
    return Reply(b"[" + b", ".join(rows) + b"]\n", headers=headers)


async def _show(page: Callable[[web.Request], Reply], request: web.Request) -> web.Response:
    return response_of(page(request))


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        message = f"There is no {request.method} {request.path}. /openapi.json lists the endpoints."
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
        return response_of(replace(Reply.of_json({"error": message}, error.status), headers=allowed))
    except Exception as error:
        return response_of(Reply.of_error(error))
