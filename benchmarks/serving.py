"""From JPEG files to rows: the rate of `predict`, its memory, and the server install."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import torch
import transformers
from PIL import Image

import swin_deploy
from benchmarks import common
from benchmarks.cache import once
from swin_deploy.bundle.store import open_bundle
from swin_deploy.images.files import find_images
from swin_deploy.making.options import DEFAULT_MODEL
from swin_deploy.measuring.timing.interleave import interleave, wall_clock
from swin_deploy.serving.predict.batch import write_rows
from swin_deploy.serving.predict.job import Job

ROOT = Path(__file__).parents[1]
THREADS = 2
OURS = "import sys, swin_deploy; print(swin_deploy.load(sys.argv[1]).predict(sys.argv[2])['logits'].argmax())"
BARE = """
import sys, numpy, onnxruntime, PIL.Image
x = numpy.asarray(PIL.Image.open(sys.argv[2]).resize((224, 224), 3), "float32") / 255
x = ((x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype("float32")
print(onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx").run(None, {"pixel_values": x})[0].argmax())
"""
PEAK = """
import atexit, sys, swin_deploy.cli, swin_deploy.measuring.timing.footprint as footprint
atexit.register(lambda: print(footprint.memory_mb()))
swin_deploy.cli.main()
"""


def photographs(validation: Path, folder: Path) -> Path:
    def make(target: Path) -> None:
        target.mkdir()
        for index, file in enumerate(find_images(validation)):
            Image.open(file).convert("RGB").resize((500, 375), Image.LANCZOS).save(target / f"{index}.jpg", quality=92)

    return once(folder, make, validation)


def rate(bundle: Path, photos: Path, work: Path) -> None:
    files = find_images(photos)
    runner = swin_deploy.load(bundle, threads=1)
    shared = swin_deploy.load(bundle, threads=THREADS)
    x = runner.preprocess(files[:8])
    torch.set_num_threads(THREADS)
    pipeline = transformers.pipeline("image-classification", DEFAULT_MODEL, device="cpu")
    some = list(map(str, files[:16]))
    calls = {
        "Decoding and preprocessing, one core": (lambda: [runner.preprocess(file) for file in files[:100]], 100),
        "The model at batch 8, one core": (lambda: [runner.run(x) for _ in range(6)], 48),
        "The model at batch 8, both cores": (lambda: [shared.run(x) for _ in range(6)], 48),
        "`predict`, with loading and writing": (
            partial(write_rows, Job(open_bundle(bundle), threads=THREADS), [photos], work / "rows.jsonl"),
            len(files),
        ),
        "transformers pipeline": (partial(pipeline, some), len(some)),
        "transformers pipeline, batch 8": (partial(pipeline, some, batch_size=8), len(some)),
    }
    timings = interleave({name: wall_clock(call) for name, (call, _) in calls.items()}, 0, 5)
    times = {name: timings[name].median / count for name, (_, count) in calls.items()}
    common.print_table(["", "ms an image"], ([name, f"{ms:.2f}"] for name, ms in times.items()))
    decode, alone, together, ours, *theirs = times.values()
    allowed = decode / THREADS + min(alone / THREADS, together)
    click.echo(
        f"predict reaches {allowed / ours:.0%} of what the cores allow, {min(theirs) / ours:.1f} times the pipeline."
    )


def memory(bundle: Path, photos: Path, work: Path) -> None:
    peaks = []
    for count in (5_000, 50_000):
        with tempfile.TemporaryDirectory(dir=work) as folder:
            for index, file in zip(range(count), itertools.cycle(find_images(photos.resolve()))):
                os.link(file, Path(folder, f"{index}.jpg"))
            command = [sys.executable, "-c", PEAK, "-q", "predict", bundle, folder, "--output", work / "rows.jsonl"]
            peaks.append(float(subprocess.check_output([*command, "--threads", str(THREADS)]).split()[-1]))
    click.echo(
        f"Peak MB at 5,000 and 50,000 images: {peaks[0]:.1f} and {peaks[1]:.1f}, {peaks[1] / peaks[0]:.2f} times."
    )


def install(bundle: Path, photos: Path, work: Path) -> None:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        python = Path(folder, "bin/python").absolute()
        subprocess.run([python, "-m", "pip", "install", "-q", ROOT / "server"], check=True)
        size = sum(file.lstat().st_size for file in Path(folder).rglob("*"))
        arguments = [bundle.resolve(), find_images(photos)[0].resolve()]
        commands = {"bare": ["-c", BARE], "load": ["-c", OURS], "predict": ["-m", "swin_deploy", "predict"]}
        run = partial(subprocess.run, check=True, capture_output=True, cwd=folder)
        timings = interleave(
            {name: wall_clock(partial(run, [python, *c, *arguments])) for name, c in commands.items()}, 0, 9
        )
    click.echo(f"The server's environment takes {size / 1e6:.0f} MB, pip included.")
    for name, timing in timings.items():
        click.echo(
            f"First answer, {name}: {timing.median:.0f} ms, {timing.median / timings['bare'].median:.2f} times bare."
        )


PARTS = {"rate": rate, "memory": memory, "install": install}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--validation", type=common.FOLDER, required=True, help="Photographs, which are saved again at 500x375.")
@common.work_option
def main(parts: tuple[str, ...], validation: Path, work: Path) -> None:
    bundle = common.our_bundle(DEFAULT_MODEL, work / "serving/bundle", precision="int8", batch="1:8:32")
    photos = photographs(validation, work / "serving/photos")
    for part in parts or PARTS:
        PARTS[part](bundle, photos, work / "serving")


if __name__ == "__main__":
    main()
