"""`swin-deploy predict`: from paths to rows, on this machine or on a cluster."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from swin_deploy.bundle.store import check_not_in_bundle
from swin_deploy.errors import InputError
from swin_deploy.serving.coco_results import CocoWriter
from swin_deploy.serving.inputs import Item, expand
from swin_deploy.serving.job import Executor, Job
from swin_deploy.serving.journal import Journal, open_journal
from swin_deploy.serving.local import open_local
from swin_deploy.serving.rows import Row
from swin_deploy.serving.saving import with_targets
from swin_deploy.serving.tables import Writer, writer_for
from swin_deploy.support.progress import counted, log
from swin_deploy.support.replacing import check_writable
from swin_deploy.support.textfiles import replaced
from swin_deploy.tasks.coco import Annotations

# How many images are read beforehand, to see how large the inputs are.
_SAMPLE_SIZE = 8
# With --save and no --output, the journal is this file in the folder of the results.
_PROGRESS = ".progress"


@dataclass
class Outcome:
    """How many rows a run gave, and how many of them are errors."""

    images: int = 0
    failed: int = 0
    first_error: str | None = None

    def count(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Pass the rows on, counting them."""
        for row in rows:
            self.images += 1
            if "error" in row:
                self.failed += 1
                self.first_error = self.first_error or f"{row['image']}: {row['error']}"
            yield row


def show_rows(job: Job, paths: Sequence[Path], show: Callable[[Iterable[Row]], None]) -> Outcome:
    """Pass the rows to `show`: as they are scored on this machine, or else all at the end."""
    job.check()
    _check_no_annotations(job)
    outcome = Outcome()
    with open_journal(job.save / _PROGRESS if job.save else None, _items(job, paths), job.settings) as journal:
        if job.ray or job.save:
            _score_into(journal, job)
            show(outcome.count(journal.rows()))
            return outcome
        with _open_executor(job, journal) as executor, closing(executor.score(journal.pending())) as results:
            rows = (result.row for result in results)
            # A progress bar would garble rows that go to the same terminal.
            show(outcome.count(counted(rows, journal.total, "Predicting", "images", bar=not sys.stdout.isatty())))
    return outcome


def write_rows(job: Job, paths: Sequence[Path], output: Path) -> Outcome:
    """Write the rows to `output`, which appears only when complete. Until then they are in a journal beside it."""
    job.check()
    writer_of = _writer_maker(job, output)
    if output.is_dir() or any(output.resolve() == path.resolve() for path in paths):
        raise InputError(f"--output {output} is a folder or one of the inputs. Choose another name.")
    check_writable(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    outcome = Outcome()
    with open_journal(output.with_name(f"{output.name}.progress"), _items(job, paths), job.settings) as journal:
        write = writer_of(journal)
        _score_into(journal, job)
        # `replaced` syncs the file to disk, and only after that is the journal deleted.
        with replaced(output) as partial:
            write(partial, outcome.count(journal.rows()), job.bundle.manifest, job.top)
            if outcome.failed == outcome.images and (output.exists() or journal.holds_results):
                raise InputError(
                    f"No image could be scored, so earlier results are kept. The first is {outcome.first_error}"
                )
    return outcome


def _items(job: Job, paths: Sequence[Path]) -> Iterable[Item]:
    if not (job.save and job.saving):
        return expand(paths)
    items = with_targets(expand(paths), job.save, job.saving)
    check_writable(job.save)
    try:
        job.save.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {job.save}: {error.strerror}. Choose another --save.") from error
    return items


def _writer_maker(job: Job, output: Path) -> Callable[[Journal], Writer]:
    """A wrong suffix is refused now. COCO results number the images, so their writer is made once those are listed."""
    task = job.task
    if output.suffix.lower() != ".json" or not task or task.is_dense:
        _check_no_annotations(job)
        writer = writer_for(output)
        return lambda _: writer
    check_not_in_bundle(output, "--output", job.bundle.path)
    if job.annotations and output.resolve() == job.annotations.resolve():
        raise InputError(f"--output {output} would overwrite the annotations. Choose another name.")
    annotations = Annotations(job.annotations) if job.annotations else None
    return lambda journal: CocoWriter(journal.names(), task.class_names, annotations)


def _check_no_annotations(job: Job) -> None:
    if job.annotations:
        raise InputError("--annotations numbers a detector's COCO results. Add --output FILE.json, or remove it.")


def _score_into(journal: Journal, job: Job) -> None:
    """Score the images that the journal lacks, and record their rows in it."""
    with _open_executor(job, journal) as executor:
        if journal.holds_results:
            _resume(journal, job, executor.runtime())
        with closing(executor.score(journal.pending())) as results:
            journal.record(counted(results, journal.remaining, "Predicting", "images"))


def _resume(journal: Journal, job: Job, runtime: str) -> None:
    def is_saved(target: str) -> bool:
        return not job.saving or all(map(os.path.isfile, job.saving.files(target)))

    for other in journal.other_runtimes(runtime):
        log.warning("Rows that were scored on %s are scored again, because this run is on %s.", other, runtime)
    journal.reuse_rows(runtime, is_saved)
    if done := journal.total - journal.remaining:
        log.info("Resuming: %d of %d images are done", done, journal.total)


@contextmanager
def _open_executor(job: Job, journal: Journal) -> Iterator[Executor]:
    if job.ray:
        from swin_deploy.serving.cluster import open_cluster

        # Ray prints messages about its workers, and standard output is for results.
        with redirect_stdout(sys.stderr), open_cluster(job) as cluster:
            yield cluster
    else:
        with open_local(job, journal.total, journal.sample(_SAMPLE_SIZE)) as local:
            yield local
