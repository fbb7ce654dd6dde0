"""What the comparisons share: the model, the images, a stock export and the tables."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers

import swin_deploy
from benchmarks.cache import fingerprint, once, our_code
from benchmarks.figures import Figure
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.images.feed import Feed
from swin_deploy.making.options import DEFAULT_MODEL
from swin_deploy.making.sources.files import locate
from swin_deploy.serving.runners.checks.tally import Tally
from swin_deploy.support.arrays import Array
from swin_deploy.support.progress import log, track

Run = Callable[[Array], Array]
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
work_option = click.option(
    "--work", type=click.Path(path_type=Path), default="build/benchmarks", help="Built models are kept here."
)

# Models that are built with seeded random weights, which is enough for timing.
SHAPES: dict[str, dict[str, Any]] = {
    "swin-b": {"embed_dim": 128, "depths": [2, 2, 18, 2], "num_heads": [4, 8, 16, 32]},
    "swin-l-384": {
        "embed_dim": 192,
        "depths": [2, 2, 18, 2],
        "num_heads": [6, 12, 24, 48],
        "window_size": 12,
        "image_size": 384,
    },
    "narrow": {"embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2]},
    "swinv2-t": {"window_size": 8, "image_size": 256},
}


def source_of(model: str, work: Path) -> str:
    """A hub name or a folder that both transformers and swin-deploy load."""
    if model == "swin-t":
        return DEFAULT_MODEL

    def make(folder: Path) -> None:
        family = "Swinv2" if "v2" in model else "Swin"
        torch.manual_seed(0)
        built = getattr(transformers, f"{family}ForImageClassification")(
            getattr(transformers, f"{family}Config")(num_labels=1000, **SHAPES[model])
        )
        for parameter in built.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
        built.save_pretrained(folder)

    return str(once(work / model / "source", make))


class Logits(torch.nn.Module):
    """A transformers classifier that returns only its logits, in float32."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(source)
        self.eval()

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values).logits.float()


def eager(
    model: Callable[[torch.Tensor], torch.Tensor], device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Run:
    @torch.inference_mode()
    def run(x: Array) -> Array:
        return model(torch.from_numpy(x).to(device, dtype)).cpu().numpy()

    return run


def our_bundle(source: str, folder: Path, **options: Any) -> Path:
    inputs = (locate(source), our_code(), *(part for option in sorted(options.items()) for part in option))
    return once(folder, lambda path: swin_deploy.export(source, path, **options), *inputs)


def scales_file(folder: Path, calibration: Path) -> str:
    """The path of a calibration cache for these images and this code.

    It is a string because `fingerprint` would hash the content of a Path, and the export changes that content.
    """
    return str(folder / f"scales-{fingerprint(calibration, our_code())[:12]}.json")


def stock_export(source: str, path: Path, half: bool = False, batch: int | None = None) -> Path:
    """What `torch.onnx.export` makes of the transformers model, with a free batch axis unless one is given."""

    class Half(Logits):
        """The same classifier, for float16 weights and float32 pixels."""

        def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
            return super().forward(pixel_values.half())

    def make(target: Path) -> None:
        model = Half(source).half() if half else Logits(source)
        side = model.model.config.image_size
        torch.onnx.export(
            model,
            (torch.zeros(batch or 2, 3, side, side),),
            target,
            dynamo=False,
            opset_version=17,
            input_names=[INPUT_NAME],
            output_names=["logits"],
            dynamic_axes=None if batch else {INPUT_NAME: {0: "batch"}, "logits": {0: "batch"}},
        )

    return once(path, make, locate(source), half, batch)


def stock_ranged_export(model: Logits, path: Path) -> Path:
    """A stock export with free height and width. Tracing at a size that pads and shifts keeps those steps in it."""

    def make(target: Path) -> None:
        names = {"input_names": [INPUT_NAME], "output_names": ["logits"]}
        axes = {INPUT_NAME: {2: "height", 3: "width"}}
        torch.onnx.export(
            model, (torch.zeros(1, 3, 257, 321),), target, dynamo=False, opset_version=17, dynamic_axes=axes, **names
        )

    return once(path, make, locate(DEFAULT_MODEL))


def images_for(bundle: Path, folder: Path | None, count: int | None = None) -> list[Array]:
    """The first `count` images, or all, each as a batch of one. With no folder they are synthetic."""
    manifest = swin_deploy.load(bundle, provider="cpu").manifest
    images = Feed.of(folder, manifest.signature, manifest.preprocessing).singles("Images")
    return [image.eager_input for image in itertools.islice(images, count)]


def logits_on(run: Run, images: Sequence[Array], name: str) -> Array:
    return np.concatenate([run(x) for x in track(images, f"Scoring {name}")])


def compare(logits: dict[str, Array]) -> dict[str, Tally]:
    """Compare each contender's logits with the first contender's."""
    reference = next(iter(logits.values()))
    tallies = {name: Tally(classify=True) for name in logits}
    for name, tally in tallies.items():
        tally.add([""] * len(reference), {"logits": reference}, {"logits": logits[name]})
    return tallies


def score(runs: dict[str, Run], images: Sequence[Array]) -> dict[str, Tally]:
    """Run every contender on the images, and compare each with the first."""
    return compare({name: logits_on(run, images, name) for name, run in runs.items()})


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    for row in itertools.chain([titles, ["---"] * len(titles)], rows):
        click.echo("| " + " | ".join(map(str, row)) + " |")
    click.echo()


def print_figures(figures: Iterable[Figure]) -> None:
    rows = ([each.model, each.setting, each.contender, each.measure, each.with_range, each.unit] for each in figures)
    print_table(["Model", "Setting", "Contender", "Measure", "Value", "Unit"], rows)


def show_progress() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
