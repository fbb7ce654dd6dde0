"""`swin-deploy predict`: from paths to rows, on this machine or on a cluster."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import InputError
from swin_deploy.runners import default_provider, open_runner
from swin_deploy.serving.inputs import expand
from swin_deploy.serving.journal import Journal, open_journal
from swin_deploy.serving.predict import Scorer
from swin_deploy.serving.rows import Row
from swin_deploy.serving.tables import writer_for
from swin_deploy.support.cores import usable_cores
from swin_deploy.support.progress import counted, log
from swin_deploy.support.replacing import check_writable
from swin_deploy.support.textfiles import replaced
from swin_deploy.values.options import Depth

# Above this, a run for each core would take too much memory.
_MOST_PIXELS_APART = 512 * 512


@dataclass(frozen=True)
class Job:
    bundle: Bundle
    top: int = 5
    depth: Depth | None = None
    threads: int | None = None
    provider: str | None = None
    kernels: bool = True
    ray: str | None = None

    @property
    def on_cpu(self) -> bool:
        return (self.provider or default_provider(self.bundle)) == "cpu"

    @property
    def settings(self) -> str:
        """All that a row depends on, but for its image."""
        return json.dumps(
            [self.bundle.manifest.to_document()["checksum"], self.top, self.depth and self.depth.full_scale]
        )


@dataclass
class Outcome:
    images: int = 0
    failed: int = 0
    first_error: str | None = None

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            self.images += 1
            self.failed += "error" in row
            self.first_error = self.first_error or row.get("error")
            yield row


def show_rows(job: Job, paths: Sequence[Path], show: Callable[[Iterable[Row]], None]) -> Outcome:
    """Hand the rows to `show` as they come, or from a cluster at the end."""
    outcome = Outcome()
    with open_journal(None, expand(paths), job.settings) as journal:
        if job.ray:
            _record(job, journal)
        show(outcome.watch(journal.rows() if job.ray else _scored(job, journal, bar=not sys.stdout.isatty())))
    return outcome


def write_rows(job: Job, paths: Sequence[Path], output: Path) -> Outcome:
    """The output appears only when it is whole. Until then the rows are in a journal, which a rerun takes up."""
    write, outcome = writer_for(output), Outcome()
    if output.is_dir() or any(output.resolve() == path.resolve() for path in paths):
        raise InputError(f"--output {output} is a folder or one of the inputs. Choose another name.")
    check_writable(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    with open_journal(output.with_name(f"{output.name}.progress"), expand(paths), job.settings) as journal:
        if journal.remaining < journal.total:
            log.info("Resuming: %d of %d images are done", journal.total - journal.remaining, journal.total)
        if journal.remaining:
            _record(job, journal)
        with replaced(output) as partial:
            write(partial, outcome.watch(journal.rows()), job.bundle.manifest, job.top)
            if outcome.failed == outcome.images and (output.exists() or journal.holds_results):
                raise InputError(f"No image could be scored, so earlier results are kept. {outcome.first_error}")
    return outcome


def _record(job: Job, journal: Journal) -> None:
    with redirect_stdout(sys.stderr):  # Ray prints its news of workers.
        journal.record(_scored(job, journal, bar=True))


def _scored(job: Job, journal: Journal, bar: bool) -> Iterator[Row]:
    if job.ray:
        from swin_deploy.serving.cluster import scored_on_ray

        rows = scored_on_ray(job, journal.pending())
        yield from counted(rows, journal.remaining, "Predicting", "images", bar)
        return
    signature, cores = job.bundle.manifest.signature, job.threads or usable_cores()
    # Whole batches on separate cores never wait for each other, which beats sharing out each layer.
    apart = math.prod(signature.size) <= _MOST_PIXELS_APART and journal.remaining >= 2 * cores * signature.bulk
    threads, workers = (1, cores) if apart else (job.threads, min(cores, 2) if job.on_cpu else cores)
    with open_runner(job.bundle, threads, job.provider, job.kernels, spin=False) as runner:
        log.info("Running on %s", runner.path)
        rows = Scorer(runner, job.top, job.depth).stream(journal.pending(), workers)
        yield from counted(rows, journal.remaining, "Predicting", "images", bar)
