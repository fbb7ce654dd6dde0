"""`serve` under load from wrk: its rate beside that of `predict`, a lone request beside `results`, and its memory."""

from __future__ import annotations

import http.client
import itertools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

import swin_deploy
from benchmarks import common, figures
from benchmarks.figures import Figure
from benchmarks.repeat import Spread
from benchmarks.serving import THREADS, photographs
from swin_deploy.bundle.store import open_bundle
from swin_deploy.images.files import find_images
from swin_deploy.making.options import DEFAULT_MODEL
from swin_deploy.measuring.timing.interleave import interleave, wall_clock
from swin_deploy.serving.predict.inputs import Item, expand
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.predict.local import share_cores
from swin_deploy.serving.predict.scorer import Scorer
from swin_deploy.serving.runners import open_runner

CLIENTS = 16
SERVE = "swin-deploy serve"
_WRONG = "answers unlike the serial one"
_FILES = 100
_LONE_SECONDS = 1
_FORM = "multipart/form-data; boundary=swin-deploy-benchmark"
_SCRIPT = Path(__file__).with_suffix(".lua")


@dataclass(frozen=True)
class Load:
    """One run of wrk. `wrong` counts the requests that failed, or whose answer is not the serial one, byte for byte."""

    requests: int
    seconds: float
    wrong: int


class Server:
    """A running `serve`. It first answers each file alone, and keeps those answers in `folder` for wrk."""

    def __init__(self, address: str, files: list[Path], folder: Path) -> None:
        self._address = address
        self._folder = folder
        self.connection = http.client.HTTPConnection(address)
        boundary = _FORM.partition("=")[2]
        answers = []
        for index, file in enumerate(files):
            start = f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="{index}"\r\n\r\n'
            form = start.encode() + file.read_bytes() + f"\r\n--{boundary}--\r\n".encode()
            (folder / str(index)).write_bytes(form)
            answers.append(self.ask("POST", "/predict", form, _FORM))
        (folder / "answers.jsonl").write_bytes(b"".join(answers))

    def ask(self, method: str, path: str, body: bytes | None = None, content_type: str = "image/jpeg") -> bytes:
        self.connection.request(method, path, body, {"Content-Type": content_type})
        response = self.connection.getresponse()
        answer = response.read()
        if response.status != 200:
            raise click.ClickException(f"The server answered {response.status}: {answer.decode()}")
        return answer

    def load(self, seconds: int) -> Load:
        flags = ["-t1", f"-c{CLIENTS}", f"-d{seconds}", "--timeout", "600", "-s", str(_SCRIPT)]
        command = ["wrk", *flags, f"http://{self._address}/predict", "--", str(self._folder), _FORM]
        requests, microseconds, wrong = map(float, subprocess.check_output(command).split()[-3:])
        while self.metric("swin_deploy_queue"):
            time.sleep(0.05)
        return Load(int(requests), microseconds / 1e6, int(wrong))

    def load_with(self, requests: int) -> list[Load]:
        """At least this many."""
        loads: list[Load] = []
        while sum(load.requests for load in loads) < requests:
            loads.append(self.load(2))
        return loads

    def metric(self, name: str) -> float:
        (value,) = re.findall(rf"^{name} (.*)$", self.ask("GET", "/metrics").decode(), re.MULTILINE)
        return float(value)


@contextmanager
def serving(bundle: Path, files: list[Path]) -> Iterator[Server]:
    command = [sys.executable, "-m", "swin_deploy", "serve", str(bundle), "--port", "0", "--threads", str(THREADS)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, tempfile.TemporaryDirectory() as own:
        assert process.stderr
        try:
            said = ""
            while " is ready" not in said and (line := process.stderr.readline()):
                said += line
            if not (found := re.search(r"http://(\S+).* is ready", said, re.DOTALL)):
                raise click.ClickException(f"The server did not start. {said}")
            yield Server(found[1], files, Path(own))
        finally:
            process.terminate()


def rate(server: Server, bundle: Path, files: list[Path], seconds: int, repeats: int) -> list[Figure]:
    """`predict` is timed with its bundle already loaded, and writes nothing."""
    job = Job(open_bundle(bundle), threads=THREADS)
    items = list(expand(files))
    threads, workers = share_cores(job, sys.maxsize, items)
    theirs = []
    loads = []
    with open_runner(job.bundle, threads, spin=False) as runner:
        scorer = Scorer(job, runner, workers)
        list(scorer.score(iter(items)))
        server.load(1)
        for _ in range(repeats):
            start = time.perf_counter()
            count = sum(1 for _ in scorer.score(_cycled(items, until=start + seconds)))
            theirs.append(count / (time.perf_counter() - start))
            loads.append(server.load(seconds))
    ours = [load.requests / load.seconds for load in loads]
    shares = [100 * own / other for own, other in zip(ours, theirs, strict=True)]
    setting = f"{CLIENTS} clients"
    return [
        _figure(bundle, setting, "swin-deploy predict", "rate", "images a second", theirs, 0),
        _figure(bundle, setting, SERVE, "rate", "images a second", ours, 0),
        _figure(bundle, setting, SERVE, "share of predict's rate", "%", shares, 0),
        _wrong_answers(bundle, setting, loads),
    ]


def lone(server: Server, bundle: Path, files: list[Path], repeats: int) -> list[Figure]:
    contents = [file.read_bytes() for file in files]
    theirs, ours = itertools.tee(itertools.cycle(contents))
    with swin_deploy.load(bundle, threads=THREADS) as runner:
        calls = {
            "results": wall_clock(lambda: runner.results(next(theirs))),
            SERVE: wall_clock(lambda: server.ask("POST", "/predict", next(ours))),
        }
        rounds = [interleave(calls, _LONE_SECONDS, 4) for _ in range(repeats)]
    times = {name: [timings[name].median for timings in rounds] for name in calls}
    extra = [own - other for other, own in zip(*times.values(), strict=True)]
    return [
        *(_figure(bundle, "one client", name, "time", "ms", own, 2) for name, own in times.items()),
        _figure(bundle, "one client", SERVE, "time beyond results", "ms", extra, 2),
    ]


def memory(bundle: Path, files: list[Path], requests: int) -> list[Figure]:
    """The first figure is after a twentieth as many requests, in which the threads start and the buffers grow."""
    with serving(bundle, files) as server, closing(server.connection):
        server.load_with(requests // 20)
        before = server.metric("process_resident_memory_bytes")
        loads = server.load_with(requests)
        after = server.metric("process_resident_memory_bytes")
    setting = f"{requests:,} requests"
    return [
        Figure(bundle.name, setting, SERVE, "memory before", "MB", f"{before / 1e6:.1f}"),
        Figure(bundle.name, setting, SERVE, "memory after", "MB", f"{after / 1e6:.1f}"),
        _wrong_answers(bundle, setting, loads),
    ]


def _cycled(items: list[Item], until: float) -> Iterator[Item]:
    return itertools.takewhile(lambda _: time.perf_counter() < until, itertools.cycle(items))


def _wrong_answers(bundle: Path, setting: str, loads: list[Load]) -> Figure:
    return Figure(bundle.name, setting, SERVE, _WRONG, "count", str(sum(load.wrong for load in loads)))


def _figure(bundle: Path, setting: str, who: str, measure: str, unit: str, values: list[float], places: int) -> Figure:
    return Figure(bundle.name, setting, who, measure, unit, *figures.digits(Spread.of(values), places))


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["rate", "lone", "memory"]))
@click.option("--validation", type=common.FOLDER, required=True, help="Photographs, which are saved again at 500x375.")
@click.option("--bundle", type=common.FOLDER, help="The bundle to time. Default: Swin-T in INT8.")
@click.option("--seconds", type=click.IntRange(1), default=10, show_default=True, help="The length of each load.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option("--requests", default=20_000, show_default=True, help="How many a tiny bundle gets, for the memory.")
@figures.record_option
@common.work_option
def main(
    parts: tuple[str, ...],
    validation: Path,
    bundle: Path | None,
    seconds: int,
    repeats: int,
    requests: int,
    record: str | None,
    work: Path,
) -> None:
    parts = parts or ("rate", "lone", "memory")
    files = find_images(photographs(validation, work / "serving/photos"))[:_FILES]
    options = {"precision": "int8", "batch": "1:8:32"}
    found = []
    if "rate" in parts or "lone" in parts:
        bundle = bundle or common.our_bundle(DEFAULT_MODEL, work / "server/swin-t", **options)
        with serving(bundle, files) as server, closing(server.connection):
            found += rate(server, bundle, files, seconds, repeats) if "rate" in parts else []
            found += lone(server, bundle, files, repeats) if "lone" in parts else []
    if "memory" in parts:
        tiny = common.our_bundle(common.source_of("narrow", work), work / "server/narrow", size=56, **options)
        found += memory(tiny, files, requests)
    common.print_figures(found)
    if any(figure.measure == _WRONG and figure.value != "0" for figure in found):
        raise click.ClickException("Some answers under load failed, or were not the serial ones. Nothing is recorded.")
    if record:
        figures.record("server", found, record)


if __name__ == "__main__":
    main()
