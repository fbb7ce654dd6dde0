"""The structure and the verdicts of `bench`. No test here depends on how fast anything ran."""

import json

import pytest
import torch

from swin_deploy.measuring.timing import bench
from swin_deploy.measuring.timing.interleave import Timings, interleave


@pytest.mark.thorough
def test_a_sweep_over_bundles_batches_and_threads(bundles, cli):
    paths = [bundles().path, bundles("int8", batch=1).path]
    result = json.loads(
        cli("bench", *paths, "--batch", "1,2", "--threads", 1, "--threads", 2, "--seconds", 0, "--json").stdout
    )
    names = {1: [*map(str, paths), "eager PyTorch"], 2: [str(paths[0]), "eager PyTorch"]}
    expected = [(name, batch, threads) for threads in (1, 2) for batch in (1, 2) for name in names[batch]]
    assert [(row["name"], row["batch"], row["threads"]) for row in result["results"]] == expected
    first = result["results"][0]
    assert 0 < first["p50"] <= first["p90"] <= first["p99"]
    assert (
        min(first["load_seconds"], first["peak_memory_mb"], first["images_per_second"], first["speedup_over_eager"]) > 0
    )
    assert result["hardware"]["model"]
    assert len(result["winners"]) == 2
    assert torch.get_num_threads() == 1


def test_a_batch_that_no_bundle_takes(bundles, cli):
    assert "does not take batch 9" in cli("bench", bundles().path, "--batch", 9, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("times", "status", "text"),
    [([12] * 4, 1, "20% slower"), ([10.5] * 4, 0, "1.05 times"), ([6, 14, 6, 14], 0, "noisy")],
)
def test_verdicts(times, status, text, bundles, cli, monkeypatch):
    def recorded(contenders, seconds):
        return {name: Timings([[{"wall": 10.0 if "baseline" in name else t}] for t in times]) for name in contenders}

    monkeypatch.setattr(bench, "interleave", recorded)
    assert text in cli("bench", bundles().path, "--baseline", bundles().path, "--no-eager", status=status).output


def test_contenders_take_turns_in_alternating_order():
    calls = []
    interleave({name: lambda name=name: calls.append(name) or {"wall": 1.0} for name in "ab"}, seconds=0, rounds=2)
    assert "".join(calls) == "aaabbb" + "aabb" + "bbaa"
