"""`bench --throughput`. No test here depends on how fast anything ran."""

import json

import pytest

from swin_deploy.measuring.timing import throughput
from swin_deploy.measuring.timing.throughput import splits_of


@pytest.mark.parametrize(
    ("cores", "splits"),
    [(1, [(1, 1)]), (4, [(4, 1), (2, 2), (1, 4)]), (13, [(13, 1), (6, 2), (4, 3), (3, 4), (2, 6), (1, 13)])],
)
def test_splits_use_nearly_all_cores_and_never_more(cores, splits):
    assert splits_of(cores) == splits


def test_every_split_and_batch_runs(bundles, cli):
    arguments = ["bench", bundles().path, "--throughput", "--threads", 2, "--batch", "1,2", "--seconds", 0]
    result = json.loads(cli(*arguments, "--json").stdout)
    timed = [(row["sessions"], row["threads"], row["batch"]) for row in result["results"]]
    assert timed == [(2, 1, 1), (2, 1, 2), (1, 2, 1), (1, 2, 2)]
    assert result["best"] == [max(result["results"], key=lambda row: row["images_per_second"])]


def test_the_best_split_is_the_fastest_that_fits_in_memory(bundles, cli, monkeypatch):
    milliseconds = {4: 10.0, 2: 4.0, 1: 2.5}
    monkeypatch.setattr(throughput, "_run_together", lambda runners, *_: [[milliseconds[len(runners)]]] * len(runners))
    monkeypatch.setattr(throughput, "measure_footprint", lambda *_, **__: (0.1, 100.0))
    arguments = ["bench", bundles().path, "--throughput", "--threads", 4]
    text = cli(*arguments).stdout
    assert "batch 2, sessions 2, threads 2." in text
    assert "1000" in text.replace(",", "")

    monkeypatch.setattr(throughput, "memory_limit", lambda: 150e6)
    cramped = cli(*arguments)
    assert "sessions 1, threads 4." in cramped.stdout
    assert "may not fit in memory" in cramped.stderr


def test_a_speed_gate_is_not_passed_over(bundles, cli):
    path = bundles().path
    assert "--baseline" in cli("bench", path, "--throughput", "--baseline", path, status=2).stderr
