"""From photographs to results: fidelity to the libraries, seams, memory, and the time of all but the model.

    python -m benchmarks.tasks libraries seams memory overhead masks

The first two use the trained models of the tests, and the next two narrow seeded models with full-size outputs.
`masks` times the `results` of full-size INT8 segmenters beside `run`, which is also timed in an earlier release.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import spandrel
import torch
import transformers
from PIL import Image
from torchvision.transforms.functional import to_tensor

import swin_deploy
from benchmarks.cache import once, our_code
from benchmarks.common import FOLDER, print_table, work_option
from benchmarks.figures import EARLIER_RELEASE
from benchmarks.repeat import Spread, repeat, repeats_option
from benchmarks.speedups import Case, Release, Worker
from swin_deploy.bundle.store import open_bundle
from swin_deploy.images.files import find_images
from swin_deploy.measuring.timing.interleave import interleave
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.predict.scorer import Scorer
from tests.models import randomised
from tests.trained import models
from tests.trained.shapes import scene, write_scenes

THREADS = 2
SCENES = 50
ROUNDS = 5
# For each seeded model: the pipeline that transformers has for it, and its input size.
PIPELINES = {
    "UperNet, 150 classes": ("image-segmentation", "512"),
    "Mask2Former, 150 classes": ("image-segmentation", "384"),
    "DETR, 91 classes": ("object-detection", "800x1066"),
}


def trained_bundle(name: str, work: Path, **options: Any) -> Path:
    options = models.EXPORTS[name] | options

    def make(folder: Path) -> None:
        images = write_scenes(folder / "scenes", range(100, 103))
        swin_deploy.export(models.source(name, folder), folder / "bundle", check_data=images, **options)

    key = "-".join([name, *map(str, options.values())])[:80]
    return once(work / key, make, our_code()) / "bundle"


@torch.no_grad()
def libraries(work: Path, **_: Any) -> None:
    size = (300, 450)
    images = [scene(seed, size).image for seed in range(SCENES)]
    rows = []
    for name, options in (("upernet", {}), ("mask2former", {"task": "segmentation"})):
        processor = models.processor(name)
        model = models.trained(name)
        same = []
        results = swin_deploy.load(trained_bundle(name, work, **options)).results(images)
        for image, ours in zip(images, results, strict=True):
            outputs = model(**processor(image, return_tensors="pt"))
            same.append(
                (processor.post_process_semantic_segmentation(outputs, [size])[0].numpy() == ours.classes).mean()
            )
        rows.append((name, f"{np.mean(same):.4%} of pixels; {min(same):.4%} in the worst image"))
    for name in ("grounding_dino", "mask_rcnn"):
        model = models.trained(name)
        errors = []
        for image, ours in zip(images, swin_deploy.load(trained_bundle(name, work)).results(images), strict=True):
            theirs = _library_boxes(name, model, image)
            assert len(theirs) == len(ours.detections)
            errors += [np.abs(theirs - each.box).max(axis=1).min() for each in ours.detections]
        rows.append((name, f"{len(errors)} boxes, all within {max(errors):.4f} pixels"))
    print_table(("Model", "FP32 against its library"), rows)


def _library_boxes(name: str, model: Any, image: Image.Image) -> np.ndarray:
    if name == "mask_rcnn":
        (found,) = model([to_tensor(image)])
        return found["boxes"][found["scores"] >= 0.5].numpy()
    processor = models.processor(name)
    outputs = model(**processor(images=image, text=models.EXPORTS[name]["prompt"], return_tensors="pt"))
    return processor.post_process_grounded_object_detection(outputs, target_sizes=[image.size[::-1]])[0][
        "boxes"
    ].numpy()


def seams(work: Path, validation: Path, **_: Any) -> None:
    """The worst row or column would show a seam. Rounding to 8 bits alone gives 58.9 dB."""
    rows = []
    for tile in (32, 128):
        bundle = trained_bundle("swinir", work, size=tile)
        untiled = spandrel.ModelLoader().load_from_file(bundle.parent / "2x.pth")
        runner = swin_deploy.load(bundle)
        whole = []
        lines = []
        for file in find_images(validation)[::25]:
            theirs = untiled(to_tensor(Image.open(file).convert("RGB"))[None])[0].permute(1, 2, 0).numpy()
            squares = np.square(runner.results(file)[0].pixels / 255 - theirs)
            whole.append(-10 * np.log10(squares.mean()))
            lines.append(-10 * np.log10(max(squares.mean((0, 2)).max(), squares.mean((1, 2)).max())))
        rows.append((tile, f"{Spread.of(whole):.1f}", f"{min(lines):.1f}"))
    print_table(("Tile", "PSNR against untiled, dB", "Worst row or column, dB"), rows)


def seeded_source(name: str, work: Path) -> Path:
    def make(folder: Path) -> None:
        torch.manual_seed(0)
        backbone = models.backbone()
        if name.startswith("UperNet"):
            model = models.upernet()
            model.config.num_labels = 150
            processor = transformers.SegformerImageProcessor()
        elif name.startswith("Mask2Former"):
            model = models.mask2former()
            model.config.update({"num_labels": 150, "num_queries": 100})
            processor = transformers.Mask2FormerImageProcessor(size={"height": 384, "width": 384})
        else:
            backbone.patch_size = 8
            sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32}
            config = transformers.DetrConfig(backbone_config=backbone, num_labels=91, **sizes)
            model = transformers.DetrForObjectDetection(config)
            processor = transformers.DetrImageProcessor()
        randomised(type(model)(model.config)).save_pretrained(folder)
        processor.save_pretrained(folder)

    return once(work / name.partition(",")[0] / "source", make)


def seeded_bundle(name: str, work: Path) -> Path:
    source = seeded_source(name, work)
    options = {"outputs": "model", "size": PIPELINES[name][1]}
    return once(source.with_name("bundle"), lambda folder: swin_deploy.export(source, folder, **options), our_code())


def photograph(validation: Path, width: int, height: int, work: Path) -> Path:
    def make(path: Path) -> None:
        Image.open(find_images(validation)[0]).convert("RGB").resize((width, height)).save(path, "JPEG", quality=90)

    return once(work / f"{width}x{height}.jpg", make)


def memory(work: Path, validation: Path, **_: Any) -> None:
    jobs = {
        "4000x3000 at x2": (trained_bundle("swinir", work, size=128), photograph(validation, 4000, 3000, work)),
        "10000x10000, 150 classes": (
            seeded_bundle("UperNet, 150 classes", work),
            photograph(validation, 10_000, 10_000, work),
        ),
    }
    # A child's peak starts from its parent's memory, so a small process stands between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    rows = []
    for title, (bundle, image) in jobs.items():
        command = [sys.executable, "-m", "swin_deploy", "predict", bundle, image, "--tile", "--save", work / "saved"]
        start = time.perf_counter()
        kibibytes = int(subprocess.check_output([sys.executable, "-c", measure, *map(str, command)]))
        rows.append((title, f"{kibibytes * 1024 / 1e9:.2f}", f"{time.perf_counter() - start:.0f}"))
    print_table(("predict --save", "Peak memory, GB", "Seconds"), rows)


def _all_but_the_model(name: str, bundle: Path, image: Path) -> tuple[float, float]:
    """Our milliseconds and the pipeline's. Each side's model runs once, and its outputs are then reused."""
    torch.set_num_threads(THREADS)
    task = PIPELINES[name][0]
    pipeline = transformers.pipeline(task, model=str(bundle.with_name("source")), device="cpu")
    options = {"subtask": "semantic"} if task == "image-segmentation" else {"threshold": 0.5}
    their_outputs = pipeline.forward(pipeline.preprocess(str(image)))
    runner = swin_deploy.load(bundle, threads=THREADS, spin=False)
    our_outputs = runner.run_for_task(runner.preprocess(image), {}, list(runner.manifest.signature.outputs))
    runner.run_for_task = lambda *_: our_outputs
    scorer = Scorer(Job(open_bundle(bundle)), runner)

    def ours() -> None:
        assert "error" not in scorer.rows([Item(image.name, str(image))])[0]

    def theirs() -> None:
        pipeline.preprocess(str(image))
        pipeline.postprocess(their_outputs, **options)

    times: dict[Callable[[], None], list[float]] = {ours: [], theirs: []}
    for _ in range(ROUNDS + 1):
        for side, seconds in times.items():
            time.sleep(0.2)  # The other side's threads fall quiet.
            start = time.perf_counter()
            side()
            seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[ours][1:]), 1e3 * statistics.median(times[theirs][1:])


def overhead(work: Path, validation: Path, repeats: int, **_: Any) -> None:
    image = photograph(validation, 1152, 864, work)
    rows = []
    for name in PIPELINES:
        runs = repeat(partial(_all_but_the_model, name, seeded_bundle(name, work), image), repeats)
        ours, theirs = (Spread.of(side) for side in zip(*runs, strict=True))
        rows.append((name, f"{ours:.0f}", f"{theirs:.0f}", f"{Spread.of(slow / fast for fast, slow in runs):.2f}"))
    print_table(("Model", "Ours, ms", "Pipeline, ms", "Times as fast"), rows)


def _median_times(contenders: dict[str, tuple[Release, Case]], work: Path) -> dict[str, float]:
    """Milliseconds, by turns, with a new process for each."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(*each, work))) for name, each in contenders.items()}
        timings = interleave({name: worker.timed for name, worker in workers.items()}, 1.0, ROUNDS)
    return {name: timing.median for name, timing in timings.items()}


def masks(work: Path, validation: Path, repeats: int, earlier: str | None) -> None:
    """The bundles are those of `benchmarks.speedups`. `results` starts from a picture's pixels, at the graph's size."""
    if not earlier:
        raise click.UsageError("masks needs --earlier.")
    work = work.resolve()
    now = Release(sys.executable, work.with_name("speedups") / "now")
    before = Release(earlier, work.with_name("speedups") / "earlier")
    rows = []
    for model in ("upernet", "mask2former"):
        with swin_deploy.load(now.bundle(model)) as runner:
            picture = np.asarray(Image.open(photograph(validation, *runner.manifest.signature.size[::-1], work)))
            np.save(work / "picture.npy", picture)
            np.savez(work / "inputs.npz", pixel_values=runner.preprocess(picture))
        run = Case(model, "", "run", [work / "inputs.npz", ""], 1)
        results = Case(model, "", "results", [work / "picture.npy"], 1)
        contenders = {"results": (now, results), "run": (now, run), "earlier run": (before, run)}
        runs = [_median_times(contenders, work) for _ in range(repeats)]
        times = [f"{Spread.of(each[name] for each in runs):.0f}" for name in contenders]
        rows.append((model, *times, f"{Spread.of(each['results'] / each['earlier run'] for each in runs):.2f}"))
    print_table(("Model", "results, ms", "run, ms", f"run at {EARLIER_RELEASE}, ms", "results over that"), rows)


PARTS: dict[str, Callable[..., None]] = {part.__name__: part for part in (libraries, seams, memory, overhead, masks)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, required=True, type=click.Choice(list(PARTS)))
@click.option("--validation", type=FOLDER, required=True, help="Photographs.")
@click.option("--earlier", metavar="PYTHON", help=f"For masks, an interpreter with commit {EARLIER_RELEASE}.")
@repeats_option
@work_option
def main(parts: tuple[str, ...], work: Path, **options: Any) -> None:
    (work / "tasks").mkdir(parents=True, exist_ok=True)
    for part in parts:
        PARTS[part](work=work / "tasks", **options)


if __name__ == "__main__":
    main()
