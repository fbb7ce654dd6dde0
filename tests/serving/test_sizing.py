"""With a range of sizes, batches and workers follow the real size of the images."""

import os
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import swin_deploy
from swin_deploy.serving.predict import local
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.runners.batching import Batcher


@pytest.fixture
def ranged(bundles):
    return bundles(size="32:48:64")


def test_larger_images_go_in_smaller_batches(ranged):
    runner = swin_deploy.load(ranged, spin=False)
    images = [(np.zeros((side, side, 3), np.uint8), "an image") for side in [48] * 9 + [64] * 9]
    results = Batcher(runner, runner.manifest.preprocessing).run(images, {})
    assert [len(result.positions) for result in results] == [8, 1, 4, 4, 1]


@pytest.mark.parametrize(("side", "threads_and_workers"), [(48, (1, 16)), (1000, (16, 2))])
def test_large_images_are_not_run_on_every_core_at_once(side, threads_and_workers, ranged, tmp_path):
    signature = ranged.manifest.signature
    wide_range = replace(signature, sizes=replace(signature.sizes, max=(1344, 1344)))
    job = Job(replace(ranged, manifest=replace(ranged.manifest, signature=wide_range)), threads=16)
    Image.new("RGB", (side, side)).save(tmp_path / "a.png")
    sample = [Item(name, str(tmp_path / name)) for name in ("missing.png", "a.png")]
    assert local.share_cores(job, 1000, sample) == threads_and_workers


def test_a_quota_limits_the_threads_inside_a_run(bundles, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(local, "usable_cores", lambda: 4)
    assert local.share_cores(Job(bundles()), 1, []) == (4, 2)
