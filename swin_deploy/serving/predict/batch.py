"""`swin-deploy predict`: from paths to rows, on this machine or on a cluster."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from swin_deploy.bundle.store import check_not_in_bundle
from swin_deploy.errors import InputError
from swin_deploy.images.windows import require_rasterio
from swin_deploy.serving.predict import geojson
from swin_deploy.serving.predict.cluster import Cluster, open_cluster
from swin_deploy.serving.predict.coco_panoptic import PanopticWriter
from swin_deploy.serving.predict.coco_results import CocoWriter
from swin_deploy.serving.predict.inputs import Item, expand, identity
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.predict.journal import Journal, open_journal
from swin_deploy.serving.predict.local import share_cores
from swin_deploy.serving.predict.ownership import check_replaceable, write_own
from swin_deploy.serving.predict.rows import Row
from swin_deploy.serving.predict.saving import with_targets
from swin_deploy.serving.predict.scorer import Scorer
from swin_deploy.serving.predict.tables import Writer, holds_other_data, writer_for
from swin_deploy.serving.predict.trimaps import with_trimaps
from swin_deploy.serving.runners import open_runner
from swin_deploy.support.progress import counted, log
from swin_deploy.support.replacing import check_writable
from swin_deploy.support.textfiles import remove_leftovers, replaced
from swin_deploy.tasks.coco import Annotations
from swin_deploy.tasks.prompts import TOKENS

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
    with _open_journal(job, expand(paths), job.save / _PROGRESS if job.save else None) as journal:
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
    _check_output(job, paths, output)
    output.parent.mkdir(parents=True, exist_ok=True)
    outcome = Outcome()
    items = _sparing(output, expand(paths))
    with _open_journal(job, items, output.with_name(f"{output.name}.progress")) as journal:
        remove_leftovers([output])
        write = writer_of(journal)
        _score_into(journal, job)
        # `replaced` syncs the file to disk, and only after that is the journal deleted.
        with replaced(output) as file:
            write(file, outcome.count(journal.rows()), job.bundle.manifest, job.top)
            if outcome.failed == outcome.images and (output.exists() or journal.holds_results):
                raise InputError(
                    f"No image could be scored, so earlier results are kept. The first is {outcome.first_error}"
                )
        if masks := _masks_file(job, output):
            assert isinstance(write, CocoWriter)
            write_own(masks, partial(write.write_masks, journal.rows()), job.overwrite)
            log.info("%s has the masks without their boxes. Give pycocotools that file to score masks by size.", masks)
    return outcome


@contextmanager
def _open_journal(job: Job, items: Iterable[Item], path: Path | None) -> Iterator[Journal]:
    """A journal of these images, each with its other inputs and the place of its saved files."""
    if job.preprocessing.trimap:
        items = with_trimaps(items, job.trimap)
    items = job.given.matched(items)
    files: list[Path] = []
    if job.save and job.saving:
        items, files = with_targets(items, job.save, job.saving)
        check_writable(job.save)
        try:
            job.save.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {job.save}: {error.strerror}. Choose another --save.") from error
    with open_journal(path, items, job.settings) as journal:
        remove_leftovers(files)  # Only now is it sure that no other run of this command is writing them.
        yield journal


def _check_output(job: Job, paths: Sequence[Path], output: Path) -> None:
    """`--output` replaces earlier results, but no other data, and nothing that the run reads."""
    check_not_in_bundle(output, "--output", job.bundle.path)
    if output.is_dir():
        raise InputError(f"--output {output} is a folder. Choose another name.")
    masks = _masks_file(job, output)
    read = {identity(path) for path in (*paths, job.annotations, job.inputs) if path}
    for file in (output, masks):
        if file and identity(file) in read:
            raise _would_overwrite(file)
    check_writable(output)
    if masks:
        check_replaceable([masks], job.overwrite)
    if output.is_file() and not job.overwrite and holds_other_data(output, job.bundle.manifest):
        raise InputError(
            f"--output {output} holds no results of predict, and may be annotations or labels. "
            "Choose another name, or add --overwrite."
        )


def _sparing(output: Path, items: Iterable[Item]) -> Iterator[Item]:
    """The items, of which none may be `output`, as it could be through a list file or a link."""
    own = identity(output)
    for item in items:
        if identity(item.path) == own:
            raise _would_overwrite(output)
        yield item


def _would_overwrite(file: Path) -> InputError:
    return InputError(f"{file} is one of the inputs, and --output would overwrite it. Choose another name.")


def _masks_file(job: Job, output: Path) -> Path | None:
    """The second file of COCO results, for a task with masks."""
    has_masks = output.suffix.lower() == ".json" and job.bundle.manifest.task == "instances"
    return output.with_suffix(".masks.json") if has_masks else None


def _writer_maker(job: Job, output: Path) -> Callable[[Journal], Writer]:
    """A wrong suffix is refused now. COCO results number the images, so their writer is made once those are listed."""
    task = job.task
    if output.suffix.lower() == geojson.SUFFIX:
        if not task or task.is_dense:
            raise InputError(
                f"--output {output} is for detections, and this bundle gives none. "
                "End it in .jsonl. With --save, a mask is a GeoTIFF."
            )
        _check_no_annotations(job)
        require_rasterio("GeoJSON")
        return lambda journal: geojson.GeoJsonWriter(journal.items(), job.bundle.manifest.signature.channels)
    if output.suffix.lower() != ".json" or not task or (task.is_dense and task.name != "panoptic"):
        _check_no_annotations(job)
        writer = writer_for(output)
        return lambda _: writer
    if job.annotations and any(TOKENS in values for values in job.given.own.values()):
        raise InputError("--annotations needs one prompt for all the images, and --inputs has one for each. Give one.")
    annotations = Annotations(job.annotations) if job.annotations else None
    if task.name == "panoptic":
        return lambda journal: PanopticWriter(journal.names(), task, annotations, job.save)
    return lambda journal: CocoWriter(journal.names(), task.class_names, annotations)


def _check_no_annotations(job: Job) -> None:
    if job.annotations:
        raise InputError("--annotations numbers a detector's COCO results. Add --output FILE.json, or remove it.")


def _score_into(journal: Journal, job: Job) -> None:
    """Score the images that the journal lacks, and record their rows in it."""
    with _open_executor(job, journal) as executor:
        if journal.holds_results:
            _resume(journal, executor.runtime())
        with closing(executor.score(journal.pending())) as results:
            journal.record(counted(results, journal.remaining, "Predicting", "images"))


def _resume(journal: Journal, runtime: str) -> None:
    for other in journal.other_runtimes(runtime):
        log.warning("Rows that were scored on %s are scored again, because this run is on %s.", other, runtime)
    journal.reuse_rows(runtime)
    if done := journal.total - journal.remaining:
        log.info("Resuming: %d of %d images are done", done, journal.total)


@contextmanager
def _open_executor(job: Job, journal: Journal) -> Iterator[Scorer | Cluster]:
    """Where the images are scored. Either tells its `runtime`, and can `score` items in order."""
    if job.ray:
        # Ray prints messages about its workers, and standard output is for results.
        with redirect_stdout(sys.stderr), open_cluster(job) as cluster:
            yield cluster
    else:
        threads, workers = share_cores(job, journal.total, journal.sample(_SAMPLE_SIZE))
        with open_runner(job.bundle, threads, job.provider, job.kernels, spin=False) as runner:
            log.info("Running on %s", runner.path)
            yield Scorer(job, runner, workers)
