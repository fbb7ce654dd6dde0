"""A real server on loopback, in a thread of the test's own process."""

import asyncio
import http.client
import json
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from swin_deploy.serving.server.limits import ServerLimits
from swin_deploy.serving.server.models import models_of
from swin_deploy.serving.server.running import listening

HOST = "127.0.0.1"
SECONDS = 120


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @classmethod
    def read(cls, connection):
        response = http.client.HTTPResponse(connection)
        response.begin()
        return cls(response.status, response.headers, response.read())

    @property
    def json(self):
        return json.loads(self.body)

    def refuses(self, status, cause):
        return (self.status, list(self.json)) == (status, ["error"]) and cause in self.json["error"]


class Client:
    def __init__(self, port, models=None):
        self.port = port
        self.address = f"{HOST}:{port}"
        self.models = models

    def begin(self, path, body=b"", headers=(), length=None, method="POST"):
        """Send a request, of whose body only a part may be given, and return the socket."""
        connection = socket.create_connection((HOST, self.port), SECONDS)
        headers = {"Host": HOST, "Content-Length": length or len(body)} | dict(headers)
        lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        connection.sendall("\r\n".join(lines).encode() + body)
        return connection

    def post(self, path, body=b"", headers=(), **options):
        with self.begin(path, body, headers, **options) as connection:
            return Answer.read(connection)

    def get(self, path):
        return self.post(path, method="GET")

    def form(self, path, *files, headers=(), **fields):
        """Each file is a pair of a name and its bytes."""
        parts = [(f'name="image"; filename="{name}"', content) for name, content in files]
        parts += [
            (f'name="{name}"', value.encode() if isinstance(value, str) else value) for name, value in fields.items()
        ]
        body = b""
        for names, content in parts:
            body += f"--edge\r\nContent-Disposition: form-data; {names}\r\n\r\n".encode() + content + b"\r\n"
        headers = {"Content-Type": "multipart/form-data; boundary=edge"} | dict(headers)
        return self.post(path, body + b"--edge--\r\n", headers)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples if sample.name == f"swin_deploy_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def served(*folders, cores=2, load=True, **limits):
    models = models_of(folders, None, True)
    for model in models.values() if load else ():
        model.load(cores)
    port = Future()
    stop = threading.Event()

    async def serve():
        async with listening(models, HOST, 0, cores, ServerLimits(**limits)) as own:
            port.set_result(own)
            await asyncio.to_thread(stop.wait)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(asyncio.run, serve())
        try:
            wait_until(lambda: port.done() or running.done())
            yield Client(port.result(0), models)
        finally:
            stop.set()
            running.result()


@contextmanager
def paused(client):
    """The graphs wait until the block ends, so that requests pile up. Gives the size of each batch that began."""
    resume = threading.Event()
    batches = []

    def waiting(run):
        def run_later(pixel_values, **inputs):
            batches.append(len(pixel_values))
            resume.wait(SECONDS)
            return run(pixel_values, **inputs)

        return run_later

    for model in client.models.values():
        for runner in filter(None, (model.on_all_cores, model.on_one_core)):
            runner._run = waiting(type(runner)._run.__get__(runner))
    try:
        yield batches
    finally:
        resume.set()
