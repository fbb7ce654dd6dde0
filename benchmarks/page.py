"""Rewrite the tables of README.md and docs/benchmarks.md from `benchmarks/results`.

In a page, a table stands between `<!--table:NAME-->` and `<!--end-->`, where NAME is a key of `TABLES`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from benchmarks.figures import EARLIER_RELEASE, Figure, read

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
# The CPU on which all contenders are compared.
HEADLINE_CPU = "Xeon AMX"
INT8 = "swin-deploy INT8"
_TITLES = {
    "swin-t": "Swin-T",
    "swin-b": "Swin-B",
    "swin-l-384": "Swin-L",
    "swinv2-t": "SwinV2-T",
    "upernet": "UperNet",
    "mask2former": "Mask2Former",
    "unet": "U-Net",
    "swinir": "SwinIR",
    "swin2sr": "Swin2SR",
    "hat": "HAT",
    "swin3d": "Video Swin",
    "swin-unetr": "SwinUNETR",
    "matting": "Matting",
    "grounding-dino": "Grounding DINO",
    "maskformer": "MaskFormer",
    "dpt": "DPT",
    "donut-base": "Donut-base",
    "donut": "Donut",
    "uformer": "Uformer",
    "timm": "Swin of timm",
    "narrow": "A tiny Swin",
    "cheapest": "A tiny segmenter",
}
# OpenVINO's precisions that each of ours is compared with. The first one that the CPU ran counts.
_PEERS = {"INT8": ("INT8",), "FP16": ("BF16", "FP32"), "FP32": ("FP32",)}
_ENGINES = ("Stock FP16", "swin-deploy FP16", INT8)
_README_ROWS = {
    INT8: f"**{INT8}**",
    "OpenVINO INT8": "OpenVINO INT8",
    f"{INT8}, standard operators": f"{INT8}, in a stock session",
    "swin-deploy FP16": "**swin-deploy FP16**",
    "swin-deploy FP32": "**swin-deploy FP32**",
    "Stock ORT FP32": "ONNX Runtime FP32",
    "Eager PyTorch": "Eager PyTorch",
}
_MASK_TIME = "time of results, relative to run at 83e18a8"
# Single figures: each one's title, and its benchmark, setting, contender and measure.
_SINGLES = {
    "`predict` with Swin-T, for each 500×375 JPEG": ("serving", "500x375", INT8, "time"),
    "The transformers pipeline on the same files": ("serving", "500x375", "transformers pipeline", "time"),
    "Peak memory of `predict` on 50,000 images": ("serving", "50000 images", INT8, "peak memory"),
    "UperNet's `results`, against `run` at 83e18a8": ("tasks", "150 classes", INT8, _MASK_TIME),
    "The same for Mask2Former": ("tasks", "queries of 150 classes", INT8, _MASK_TIME),
    "Peak memory to upscale 4000×3000 by two": ("tasks", "4000x3000", "swin-deploy", "peak memory"),
    "Peak memory to segment 10000×10000": ("tasks", "10000x10000", "swin-deploy", "peak memory"),
    "PSNR of tiles of 128 against no tiles": ("tasks", "tiles of 128", "swin-deploy", "PSNR against no tiles"),
    "Speed of two threads against one": ("scaling", "2 threads", INT8, "lead over one thread"),
    "A range's time against a static bundle's": ("ranges", "480x640", INT8, "time, relative to a static bundle"),
    "Swin-T on 200 different sizes": ("ranges", "200 sizes", INT8, "time"),
    "OpenVINO INT8 on the same sizes": ("ranges", "200 sizes", "OpenVINO INT8", "time"),
}
_MISSING = Figure("", "", "", "", "", "")
Rows = Iterator[list[str]]


class Results:
    """Looks up stored figures for one table, and remembers their commits."""

    def __init__(self) -> None:
        self.commits: set[str] = set()
        self._read = cache(read)

    def all(self, benchmark: str, **wanted: str) -> list[Figure]:
        return [each for each in self._read(benchmark) if wanted.items() <= vars(each).items()]

    def one(self, benchmark: str, **wanted: str) -> Figure:
        """The last figure with these fields, or an empty one."""
        found = self.all(benchmark, **wanted)
        if not found:
            return _MISSING
        self.commits.add(found[-1].commit)
        return found[-1]

    def beside(self, benchmark: str, figure: Figure, measure: str, **changes: str) -> Figure:
        """Another measure of the same case, on the same CPU."""
        case = {name: getattr(figure, name) for name in ("cpu", "model", "setting", "contender")}
        return self.one(benchmark, **case | changes, measure=measure)

    def peer(self, benchmark: str, ours: Figure, measure: str) -> Figure:
        names = (f"OpenVINO {precision}" for precision in _PEERS[_precision(ours)])
        figures = (self.beside(benchmark, ours, measure, contender=name) for name in names)
        return next((figure for figure in figures if figure.value), _MISSING)

    def lead(self, benchmark: str, time: Figure) -> str:
        """The stored lead, or else the ratio of the two times."""
        if not time.value:
            return ""
        stored = self.beside(benchmark, time, "lead").with_range
        return stored or f"{float(self.peer(benchmark, time, 'time').value) / float(time.value):.2f}"


def _precision(figure: Figure) -> str:
    return figure.contender.removeprefix("swin-deploy ")


def _is_fused(figure: Figure) -> bool:
    return _precision(figure) in _PEERS


def _title(figure: Figure) -> str:
    name = figure.model.removeprefix("tiny-")
    title = _TITLES.get(name, name)
    return title if name == figure.model else f"Tiny {title}"


def _size(figure: Figure) -> str:
    sides = re.split(r"(?<=\d)x(?=\d)", figure.setting)
    return sides[0] if sides == sides[:1] * 2 else "×".join(sides)


def _with_unit(figure: Figure) -> str:
    return f"{figure.value} {figure.unit}".replace(" %", "%").strip()


def headline(results: Results) -> Rows:
    yield ["", "ms", "Times as fast as OpenVINO", "Top-1 agreement", "SQNR, dB"]
    for contender, title in _README_ROWS.items():
        one = partial(results.one, "cpu", cpu=HEADLINE_CPU, model="swin-t", setting="batch 1", contender=contender)
        quality = [_with_unit(one(measure="agreement")), one(measure="SQNR").value]
        yield [title, one(measure="time").value, one(measure="lead").with_range, *quality]


def contenders(results: Results) -> Rows:
    yield ["Contender", "ms", "Agreement", "SQNR, dB", "Peak MB"]
    for time in results.all("cpu", cpu=HEADLINE_CPU, model="swin-t", setting="batch 1", measure="time"):
        of = partial(results.beside, "cpu", time)
        yield [time.contender, of("time").value, _with_unit(of("agreement")), of("SQNR").value, of("peak memory").value]


def processors(results: Results) -> Rows:
    yield ["Model", "CPU", "ms", "Lead", "Lead at batch 8"]
    for time in filter(_is_fused, results.all("cpu", setting="batch 1", measure="time")):
        leads = [results.lead("cpu", each) for each in (time, results.beside("cpu", time, "time", setting="batch 8"))]
        yield [f"{_title(time)} {_precision(time)}", time.cpu, time.value, *leads]


def whole_models(results: Results) -> Rows:
    yield ["Model", "CPU", "ms", "Lead", "SQNR in dB, ours/OpenVINO's", "Peak MB"]
    times = filter(_is_fused, results.all("whole", measure="time"))
    for time in sorted(times, key=_title):
        of = partial(results.beside, "whole", time)
        sqnrs = f"{of('SQNR').value}/{results.peer('whole', time, 'SQNR').value}"
        name = f"{_title(time)} {_size(time)} {_precision(time)}"
        yield [name, time.cpu, time.value, of("lead").with_range, sqnrs, of("peak memory").value]


def exports(results: Results) -> Rows:
    yield ["Model", "CPU", "Seconds", "Peak GB", "Times as fast as 83e18a8", "Share of its memory"]
    for peak in results.all("exports", measure="peak memory"):
        time = results.beside("exports", peak, "time")
        if peak.contender != EARLIER_RELEASE:
            earlier = partial(results.beside, "exports", peak, contender=EARLIER_RELEASE)
            ratios = [_ratio(earlier("time"), time), _ratio(peak, earlier("peak memory"))]
            yield [f"{_title(peak)} {_size(peak)} {_precision(peak)}", peak.cpu, time.with_range, peak.value, *ratios]


def speedups(results: Results) -> Rows:
    yield ["INT8 model", "CPU", "ms an image", "Times as fast", "SQNR in dB, now/then", "Peak MB, now/then"]
    for speedup in results.all("speedups", measure="speed-up"):
        of = partial(results.beside, "speedups", speedup)
        pairs = [
            "/".join(filter(None, (of(measure, contender=name).value for name in (INT8, EARLIER_RELEASE))))
            for measure in ("SQNR", "peak memory")
        ]
        yield [f"{_title(speedup)}, {_size(speedup)}", speedup.cpu, of("time").value, speedup.with_range, *pairs]


def many_cores(results: Results) -> Rows:
    settings = ["8 cores", "16 cores", "32 cores"]
    yield ["INT8 model", "Tasks timed on", *settings]
    for first in results.all("many_cores", setting=settings[0], measure="predicted speed-up: whole model"):
        predicted = [results.beside("many_cores", first, first.measure, setting=setting) for setting in settings]
        yield [_title(first), first.cpu, *(figure.with_range for figure in predicted)]


def _ratio(first: Figure, second: Figure) -> str:
    return f"{float(first.value) / float(second.value):.2f}" if first.value and second.value else ""


def singles(results: Results) -> Rows:
    yield ["Measure", "Figure", "CPU"]
    for title, (benchmark, setting, contender, measure) in _SINGLES.items():
        figure = results.one(benchmark, setting=setting, contender=contender, measure=measure)
        yield [title, _with_unit(figure), figure.cpu]


def engines(results: Results) -> Rows:
    yield ["Model", "Layers", "Fused Swin attentions", "Other fused attentions", "INT8 multiplies", "INT8's SQNR, dB"]
    for layers in results.all("engines", setting="batch 1", contender="Stock FP16", measure="layers"):
        of = partial(results.beside, "engines", layers)
        counts = [
            "/".join(filter(None, (of(measure, contender=name).value for name in _ENGINES)))
            for measure in ("layers", "fused Swin attentions", "other fused attentions")
        ]
        yield [_title(layers), *counts, *(of(measure, contender=INT8).value for measure in ("INT8 multiplies", "SQNR"))]


def listing(benchmark: str, results: Results) -> Rows:
    """Every figure of a benchmark."""
    yield ["Model", "Case", "Of", "Measure", "Figure", "CPU"]
    for stored in results.all(benchmark):
        figure = results.beside(benchmark, stored, stored.measure)
        measure = f"{figure.measure}, {figure.unit}"
        yield [_title(figure), _size(figure), figure.contender, measure, figure.with_range, figure.cpu]


_OWN_TABLES = (headline, contenders, processors, whole_models, speedups, many_cores, exports, singles, engines)
TABLES: dict[str, Callable[[Results], Rows]] = {
    **{table.__name__: table for table in _OWN_TABLES},
    **{benchmark: partial(listing, benchmark) for benchmark in ("server", "scenes", "accelerate")},
}


def table_text(name: str) -> str:
    results = Results()
    titles, *rows = TABLES[name](results)
    if not rows:
        return "No figures have been recorded."
    lines = [f"| {' | '.join(row)} |" for row in (titles, *rows)]
    lines.insert(1, "|---" * len(titles) + "|")
    return "\n".join([*lines, "", f"Commits: {', '.join(sorted(results.commits))}."])


def with_tables(text: str) -> str:
    """A page's text, with each of its tables generated afresh."""
    return re.sub(
        r"(<!--table:(\w+)-->).*?(<!--end-->)",
        lambda found: "\n\n".join([found[1], table_text(found[2]), found[3]]),
        text,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
