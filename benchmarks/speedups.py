"""How much faster INT8 bundles run than those of an earlier release. Each release runs its own export, by turns."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
from PIL import Image

from benchmarks import common, figures, whole
from benchmarks.cache import once
from benchmarks.figures import EARLIER_RELEASE, Figure, digits
from benchmarks.repeat import Spread, repeats_option
from benchmarks.whole_models import MODELS, SWIN_T
from swin_deploy.bundle.sizes import size_text
from swin_deploy.images.files import find_images
from swin_deploy.measuring.timing.interleave import interleave
from swin_deploy.support.arrays import Array
from swin_deploy.support.sqnr import decibels

OURS = "swin-deploy INT8"
_HERE = Path(__file__).parent
_FILES = 32


@dataclass(frozen=True)
class Release:
    """An interpreter in which a release is installed, and the folder of that release's bundles."""

    python: str
    bundles: Path

    def bundle(self, model: str) -> Path:
        """The model's bundle, which is exported only if it is missing."""
        path = self.bundles / model
        if not path.exists():
            job = ["checkpoint", SWIN_T, "224", "1:8:32"]
            if model in MODELS:
                job = ["whole", model, size_text(MODELS[model].size)]
            self.bundles.mkdir(parents=True, exist_ok=True)
            subprocess.run([self.python, "-P", _HERE / "export_once.py", *job], cwd=self.bundles, check=True)
            (self.bundles / "bundle").rename(path)
        return path


@dataclass(frozen=True)
class Case:
    """One thing to time. `kind` and `arguments` go to `run_on_request.py`, and `reference` is the eager output."""

    model: str
    setting: str
    kind: str
    arguments: list[str | Path]
    images: int
    reference: Array | None = None


class Worker:
    """A process that runs one case with one release."""

    def __init__(self, release: Release, case: Case, folder: Path) -> None:
        command = [release.python, "-P", _HERE / "run_on_request.py", case.kind, release.bundle(case.model)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([*command, *case.arguments], cwd=folder, stdin=pipe, stdout=pipe, text=True)
        self.folder = folder

    def ask(self, line: str) -> float:
        assert self._process.stdin
        assert self._process.stdout
        print(line, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def timed(self) -> dict[str, float]:
        return {"wall": self.ask("run")}

    def close(self) -> None:
        self._process.communicate()


def whole_model_cases(model: str, validation: Path, work: Path) -> Iterator[Case]:
    described = whole.Case(model, "int8", None, validation, validation, threads=2, rounds=1, avx2=False, work=work)
    (x,) = described.images(validation, 1)
    np.savez(work / "inputs.npz", pixel_values=x, **MODELS[model].inputs)
    arguments = [work / "inputs.npz", MODELS[model].output or ""]
    yield Case(model, size_text(described.size), "run", arguments, 1, whole.eager(described)(x))


def swin_t_cases(bundle: Path, validation: Path, work: Path) -> Iterator[Case]:
    images = common.images_for(bundle, validation, 32)
    eager = common.eager(common.Logits(SWIN_T))
    for batch in (1, 32):
        x = np.concatenate(images[:batch])
        np.savez(work / "inputs.npz", pixel_values=x)
        yield Case("swin-t", f"batch {batch}", "run", [work / "inputs.npz", "logits"], batch, eager(x))


def file_cases(validation: Path, work: Path) -> Iterator[Case]:
    """Enlarged photographs are smooth, and decode quickly. Grain brings them to the size of a camera's files."""
    for setting, grain in (("12-megapixel JPEGs", 0), ("12-megapixel JPEGs with grain", 4)):

        def make(folder: Path, grain: int = grain) -> None:
            folder.mkdir()
            noise = np.random.default_rng(0).normal(0, grain, (3000, 4000, 1)).astype(np.int16)
            for index, file in enumerate(find_images(validation)[:_FILES]):
                pixels = np.asarray(Image.open(file).convert("RGB").resize((4000, 3000))) + noise
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.jpg", quality=92)

        yield Case("swin-t", setting, "predict", [once(work / f"grain-{grain}", make, validation)], _FILES)


def _one_process_each(case: Case, releases: dict[str, Release], rounds: int) -> dict[str, dict[str, float]]:
    with ExitStack() as stack:
        workers = {}
        for name, release in releases.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            workers[name] = stack.enter_context(closing(Worker(release, case, folder)))
        timings = interleave({name: worker.timed for name, worker in workers.items()}, 1.0, rounds)
        found = {}
        for name, worker in workers.items():
            found[name] = {"time": timings[name].median / case.images, "peak memory": worker.ask("peak")}
            if case.reference is not None:
                error = np.load(worker.folder / "output.npy") - case.reference
                found[name]["SQNR"] = decibels(np.square(case.reference).sum(), np.square(error).sum())
        return found


def measure(case: Case, releases: dict[str, Release], repeats: int, rounds: int) -> Iterator[Figure]:
    runs = [_one_process_each(case, releases, rounds) for _ in range(repeats)]
    units = {"time": ("ms", 1), "peak memory": ("MB", 0), "SQNR": ("dB", 1)}
    for name in releases:
        for what in runs[0][name]:
            unit, places = units[what]
            spread = Spread.of(run[name][what] for run in runs)
            yield Figure(case.model, case.setting, name, what, unit, *digits(spread, places))
    speedups = Spread.of(run[EARLIER_RELEASE]["time"] / run[OURS]["time"] for run in runs)
    yield Figure(case.model, case.setting, OURS, "speed-up", "times", *digits(speedups, 2))


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Choice(["swin-t", "files", *MODELS]))
@click.option("--earlier", metavar="PYTHON", required=True, help=f"An interpreter with commit {EARLIER_RELEASE}.")
@click.option("--validation", type=common.FOLDER, required=True, help="Images to run.")
@click.option("--rounds", default=4, show_default=True, help="How many turns each release gets in each process.")
@repeats_option
@figures.record_option
@common.work_option
def main(
    models: tuple[str, ...], earlier: str, validation: Path, rounds: int, repeats: int, record: str | None, work: Path
) -> None:
    work = work.resolve() / "speedups"
    work.mkdir(parents=True, exist_ok=True)
    releases = {OURS: Release(sys.executable, work / "now"), EARLIER_RELEASE: Release(earlier, work / "earlier")}
    for model in models:
        if model == "files":
            cases = file_cases(validation, work)
        elif model == "swin-t":
            cases = swin_t_cases(releases[OURS].bundle(model), validation, work)
        else:
            cases = whole_model_cases(model, validation, work)
        for case in cases:
            found = list(measure(case, releases, repeats, rounds))
            common.print_figures(found)
            if record:
                figures.record("speedups", found, record)


if __name__ == "__main__":
    main()
