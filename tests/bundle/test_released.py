"""Bundles and caches that earlier releases wrote still open, run and pass every check."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import swin_deploy
from swin_deploy.bundle.store import MODEL, seal
from swin_deploy.kernels import instruction_set
from swin_deploy.support.sqnr import sqnr
from tests.bundle.released.sources import (
    EXPORTS,
    PICTURE,
    SEGMENTATION,
    TENSORRT_INT8,
    WHOLE,
    WITH_OUTPUTS,
    segmenter,
    whole,
)
from tests.graph_hash import graph_hash
from tests.models import noise

RELEASED = Path(__file__).parent / "released"


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTS)
def test_a_released_bundle_passes_every_check_against_its_source(name, photos):
    build, _, format_version = EXPORTS[name]
    assert json.loads((RELEASED / name / "manifest.json").read_text())["format_version"] == format_version
    report = swin_deploy.verify(RELEASED / name, photos / "0", model=build(), layers=True)
    assert report.passed, report.verdict
    passed = {(stage.check, stage.path) for stage in report.stages if stage.status == "passed"}
    assert passed >= {("samples", "graph"), ("blocks", "graph"), ("outputs", "graph")}
    if instruction_set() and "tensorrt" not in name:
        assert passed >= {("samples", "kernels"), ("blocks", "kernels"), ("outputs", "kernels")}


@pytest.mark.parametrize("name", EXPORTS)
def test_inspect_prints_every_key_that_a_released_bundle_stored(name, cli):
    def assert_contains(shown, stored):
        if not isinstance(stored, dict):
            return
        for key, value in stored.items():
            assert_contains(shown[key], value)

    stored = json.loads((RELEASED / name / "manifest.json").read_text())
    shown = json.loads(cli("inspect", RELEASED / name, "--json").stdout)
    assert_contains(shown, stored)
    assert shown["format_version"] == stored["format_version"]


def test_a_released_whole_model_runs_with_its_second_input():
    image = noise((32, 32), 3)
    prior = torch.ones(3, 6)
    with torch.no_grad():
        expected = whole()(torch.from_numpy(image), prior)
    runner = swin_deploy.load(RELEASED / "int8-whole")
    assert sqnr(expected["scores"].numpy(), runner.run(image, prior=prior.numpy())["scores"]) >= 25
    assert runner.manifest.signature.whole
    assert runner.manifest.whole.summary[0].startswith("Replaced 3 of 3 Swin blocks")


@pytest.mark.slow
def test_a_released_calibration_cache_of_a_whole_model_is_reused(tmp_path):
    cache = shutil.copy(RELEASED / "whole-calibration.json", tmp_path)
    bundle = swin_deploy.export(whole(), tmp_path / "bundle", calibration_cache=cache, **WHOLE, **TENSORRT_INT8)
    assert (bundle.manifest.calibration.images, bundle.manifest.calibration.int8_layers) == (12, 13)


def with_released_pooling(path):
    """A graph for batches, with a ReduceMean in place of each Transpose, GlobalAveragePool and Flatten."""
    model = onnx.load(path)
    nodes = model.graph.node
    for pool in [node for node in nodes if node.op_type == "GlobalAveragePool"]:
        (before,) = [node for node in nodes if node.output == pool.input]
        (after,) = [node for node in nodes if node.input == pool.output]
        assert (before.op_type, before.attribute[0].ints, after.op_type) == ("Transpose", [0, 2, 1], "Flatten")
        pool.CopyFrom(onnx.helper.make_node("ReduceMean", before.input, after.output, axes=[1], keepdims=0))
        nodes.remove(before)
        nodes.remove(after)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp32-multi-label", "fp16-embedding"])
def test_a_bare_swins_graph_is_the_one_that_was_released(name, tmp_path):
    build, options, format_version = EXPORTS[name]
    bundle = swin_deploy.export(build(), tmp_path, **options)
    assert graph_hash(with_released_pooling(bundle.path / MODEL)) == graph_hash(onnx.load(RELEASED / name / MODEL))
    assert bundle.manifest.format_version == format_version


@pytest.mark.slow
def test_a_range_gives_the_bits_that_the_released_one_gives(tmp_path):
    """Besides the pooling, the graphs differ in how they compute their indices, and in nothing else."""
    build, options, format_version = EXPORTS["int8-range"]
    bundle = swin_deploy.export(build(), tmp_path, **options)
    assert bundle.manifest.format_version == format_version
    onnx.save(with_released_pooling(bundle.path / MODEL), bundle.path / MODEL)
    seal(bundle)
    for kernels in (False, True):
        ours, released = (swin_deploy.load(path, kernels=kernels) for path in (tmp_path, RELEASED / "int8-range"))
        for size in bundle.manifest.signature.trials:
            np.testing.assert_array_equal(ours.run(noise(size))["logits"], released.run(noise(size))["logits"])


@pytest.mark.parametrize("name", WITH_OUTPUTS)
def test_a_released_bundle_gives_the_outputs_that_it_gave(name):
    stored = np.load(RELEASED / name / "outputs.npz")
    runner = swin_deploy.load(RELEASED / name, provider="cpu", kernels=False)
    # Another CPU may round an INT8 or FP16 value the other way.
    assert sqnr(stored["output"], runner.predict(PICTURE)["output"]) >= (100 if "fp32" in name else 40)
    if "classes" in stored:
        assert (runner.results(PICTURE)[0].classes == stored["classes"]).mean() >= (1 if "fp32" in name else 0.99)


@pytest.mark.slow
def test_a_released_cache_with_scales_outside_the_swin_gives_the_released_graph(tmp_path):
    cache = shutil.copy(RELEASED / "segmenter-calibration.json", tmp_path)
    bundle = swin_deploy.export(
        segmenter(), tmp_path / "bundle", calibration_cache=cache, **SEGMENTATION, **TENSORRT_INT8
    )
    released = swin_deploy.load(RELEASED / "tensorrt-int8-segmenter", provider="cpu")
    assert bundle.manifest.calibration == released.manifest.calibration
    found = swin_deploy.load(bundle, provider="cpu").predict(PICTURE)["output"]
    assert sqnr(released.predict(PICTURE)["output"], found) >= 40
