"""Donut-base with seeded weights: its encoder accelerated in INT8 beside `torch.compile`, and its whole `generate`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
import transformers

import swin_deploy
from benchmarks import common, figures
from benchmarks.cache import once, our_code
from benchmarks.figures import Figure
from benchmarks.repeat import Spread, repeat, repeats_option
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.sizes import size_text
from swin_deploy.images.preprocess import normalise
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.options import parse_size
from swin_deploy.measuring.timing.interleave import interleave, wall_clock
from swin_deploy.support.arrays import Size
from swin_deploy.support.sqnr import sqnr

OURS = "swin-deploy INT8"
COMPILED = "torch.compile"
EAGER = "Eager PyTorch"
_PLACES = {"ms": 1, "s": 2, "times": 2, "dB": 1}
# Each value by its contender, measure and unit.
Values = dict[tuple[str, str, str], float]


def save_donut(size: Size, folder: Path) -> None:
    encoder = transformers.DonutSwinConfig(
        image_size=list(size), embed_dim=128, depths=[2, 2, 14, 2], num_heads=[4, 8, 16, 32], window_size=10
    )
    decoder = transformers.MBartConfig(
        decoder_layers=4, vocab_size=57525, max_position_embeddings=1536, scale_embedding=True
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id = 0
    config.pad_token_id = 1
    torch.manual_seed(0)
    model = transformers.VisionEncoderDecoderModel(config)
    for parameter in model.encoder.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def load(source: Path) -> Any:
    return transformers.VisionEncoderDecoderModel.from_pretrained(source)


def accelerated(model: Any, bundle: Path) -> Any:
    return swin_deploy.accelerate(model.encoder, bundle, precision="int8")


@torch.no_grad()
def measure(source: Path, bundle: Path, threads: int, tokens: int, rounds: int) -> Values:
    torch.set_num_threads(threads)
    model = load(source)
    start = time.perf_counter()
    ours = accelerated(model, bundle)
    values = {(OURS, "opening the stored bundle", "s"): time.perf_counter() - start}
    encoders = {EAGER: model.encoder, COMPILED: torch.compile(model.encoder), OURS: ours}
    page = dead_leaves(0, tuple(ours.config.image_size), 3)
    x = torch.from_numpy(normalise(page[None], Preprocessing(mean=(0.5,), std=(0.5,))))

    def encode(encoder: Any) -> torch.Tensor:
        """With the flags of `generate`, so that one compilation serves both."""
        return encoder(pixel_values=x, output_attentions=False, output_hidden_states=False, return_dict=True)[0]

    def generate(encoder: Any) -> None:
        model.encoder = encoder
        flags = {"output_attentions": False, "output_hidden_states": False}
        model.generate(x, min_new_tokens=tokens, max_new_tokens=tokens, **flags)

    states = {name: encode(encoder).numpy() for name, encoder in encoders.items()}
    values[OURS, "SQNR of the encoder", "dB"] = sqnr(states[EAGER], states[OURS])
    jobs: dict[str, Callable[[Any], object]] = {"encoder": encode, f"generate, {tokens} tokens": generate}
    for job, run in jobs.items():
        timings = interleave({name: wall_clock(partial(run, each)) for name, each in encoders.items()}, 0, rounds)
        values |= {(name, f"time of {job}", "ms"): timing.median for name, timing in timings.items()}
        values[OURS, f"lead over {COMPILED}, {job}", "times"] = timings[COMPILED].median / timings[OURS].median
    return values


@click.command(help=__doc__)
@click.option("--size", default="1280x960", show_default=True, help="Of the page, as HEIGHTxWIDTH.")
@click.option("--tokens", default=64, show_default=True, help="How many `generate` writes.")
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=3, show_default=True)
@repeats_option
@figures.record_option
@common.work_option
def main(size: str, tokens: int, threads: int, rounds: int, repeats: int, record: str | None, work: Path) -> None:
    common.show_progress()
    sides = parse_size(size)
    folder = work.resolve() / "donut-base" / size_text(sides)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
    source = once(folder / "source", partial(save_donut, sides))
    bundle = once(folder / "int8", lambda path: accelerated(load(source), path), our_code())
    runs = repeat(partial(measure, source, bundle, threads, tokens, rounds), repeats)
    found = []
    for contender, what, unit in runs[0]:
        digits = figures.digits(Spread.of(run[contender, what, unit] for run in runs), _PLACES[unit])
        found.append(Figure("donut-base", size_text(sides), contender, what, unit, *digits[: 3 if repeats > 1 else 1]))
    common.print_figures(found)
    if record:
        figures.record("accelerate", found, record)


if __name__ == "__main__":
    main()
