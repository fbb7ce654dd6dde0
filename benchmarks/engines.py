"""TensorRT engine layers, from builds that need no GPU: a stock FP16 export beside each of our lowerings."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import swin_deploy
from benchmarks import common, whole_engines
from benchmarks.whole_engines import RTX
from swin_deploy.bundle.store import open_bundle
from swin_deploy.exporters.tensorrt import A100, Target, build_engine
from swin_deploy.making.options import DEFAULT_MODEL, EngineOptions


@click.command(help=__doc__)
@click.option("--calibration", type=common.FOLDER, required=True, help="Images to calibrate INT8 on.")
@click.option("--validation", type=common.FOLDER, help="Also score the graphs on these, in ONNX Runtime.")
@click.option(
    "--whole",
    multiple=True,
    type=click.Choice(["all", *whole_engines.CASES]),
    help="Build this whole model in place of Swin-T. It needs --validation.",
)
@click.option("--images", default=8, show_default=True, help="How many images of each folder a whole model gets.")
@common.work_option
def main(calibration: Path, validation: Path | None, whole: tuple[str, ...], images: int, work: Path) -> None:
    common.show_progress()
    if not whole:
        swin_t(calibration, validation, work)
        return
    if not validation:
        raise click.UsageError("--whole needs --validation.")
    names = whole_engines.CASES if "all" in whole else whole
    rows = (row for name in names for row in whole_engines.rows(name, calibration, validation, images, work))
    common.print_table(whole_engines.TITLES, rows)


def swin_t(calibration: Path, validation: Path | None, work: Path) -> None:
    folder = work / "swin-t/engines"
    int8 = {
        "precision": "int8",
        "calibration_data": calibration,
        "calibration_cache": common.scales_file(folder, calibration),
    }
    builds: dict[str, dict[str, Any]] = {
        "FP16, slices": {"precision": "fp16", "lowering": "slices"},
        "FP16, gather": {"precision": "fp16", "lowering": "gather"},
        "INT8, slices": int8 | {"lowering": "slices"},
        "INT8, gather": int8 | {"lowering": "gather"},
    }
    rows: dict[str, list[str]] = {name: [] for name in ("Stock FP16 export", *builds)}
    for batch in ("1", "1:8:32"):
        engines = {}
        for name, options in builds.items():
            path = folder / f"{options['precision']}-{options['lowering']}-{batch.replace(':', '-')}"
            manifest = open_bundle(common.our_bundle(DEFAULT_MODEL, path, batch=batch, **RTX, **options)).manifest
            engines[name] = manifest.engine
        stock = common.stock_export(
            DEFAULT_MODEL, folder / f"stock-{len(batch)}.onnx", half=True, batch=1 if batch == "1" else None
        )
        engines["Stock FP16 export"] = build_engine(
            stock, manifest.signature, Target("tensorrt-rtx", A100), EngineOptions.take({})
        )[1]
        for name, engine in engines.items():
            assert engine is not None
            rows[name].append(f"{engine.layers} / {engine.fused_attentions} / {engine.int8_multiplies}")
    click.echo("Layers / fused attentions / INT8 multiplies\n")
    common.print_table(["", "Batch 1", "Batch 1:8:32"], ([name, *cells] for name, cells in rows.items()))

    ranged = common.our_bundle(DEFAULT_MODEL, folder / "fp16-range", size="224:256:1344", precision="fp16", **RTX)
    click.echo(f"FP16 at 224:256:1344: {open_bundle(ranged).manifest.engine}")

    if validation:
        runs = {"eager": common.eager(common.Logits(DEFAULT_MODEL))}
        runner = swin_deploy.load(folder / "int8-gather-1", provider="cpu")
        runs["INT8"] = lambda x: runner.run(x)["logits"]
        tally = common.score(runs, common.images_for(folder / "int8-gather-1", validation))["INT8"]
        click.echo(f"INT8: {runner.manifest.calibration}\nAgreement {tally.agreement:.1f}%, SQNR {tally.sqnr:.1f} dB")


if __name__ == "__main__":
    main()
