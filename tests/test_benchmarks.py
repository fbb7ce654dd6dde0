import os
import pkgutil
import re
import shutil
import sys
from functools import partial

import numpy as np
import pytest

from benchmarks import figures, page
from benchmarks.cache import once
from benchmarks.repeat import Spread, in_fresh_process, repeat


def test_a_built_model_is_reused_only_for_the_same_inputs(tmp_path):
    built = []
    source = tmp_path / "source"

    def make(path):
        built.append(path.write_text("model"))

    def die(path):
        path.write_text("half a model")
        raise KeyboardInterrupt

    for content, images, builds in (("a", 0, 1), ("a", 0, 1), ("b", 0, 2), ("b", 1, 3)):
        source.write_text(content)
        once(tmp_path / "model", make, source, np.full(3, images))
        assert len(built) == builds
    with pytest.raises(KeyboardInterrupt):
        once(tmp_path / "model", die, "other")
    assert once(tmp_path / "model", make, source, np.full(3, 1)).read_text() == "model"


def test_every_repeat_has_a_process_of_its_own():
    assert len({os.getpid(), *repeat(os.getpid, 3)}) == 4


def test_a_fresh_process_inherits_no_state(monkeypatch):
    monkeypatch.setattr(sys, "planted", True, raising=False)
    assert in_fresh_process(partial(eval, "hasattr(__import__('sys'), 'planted')")) is False


def test_a_failure_in_a_fresh_process_is_raised():
    with pytest.raises(ValueError, match="not a number"):
        repeat(partial(int, "not a number"), 2)


@pytest.mark.parametrize(
    ("values", "text"),
    [([1.78, 1.41, 1.44], "1.44 (1.41 to 1.78)"), ([9, 1, 2, 3], "2.50 (1.00 to 9.00)"), ([2], "2.00 (2.00 to 2.00)")],
)
def test_a_spread_is_the_median_with_the_range(values, text):
    assert f"{Spread.of(iter(values)):.2f}" == text


@pytest.mark.parametrize("file", page.PAGES, ids=lambda file: file.name)
def test_the_tables_are_those_that_the_data_gives(file):
    text = file.read_text("utf-8")
    assert "<!--table:" in text
    assert page.with_tables(text) == text, "Run: python -m benchmarks.page"


def test_every_figure_has_its_cpu_and_commit():
    for file in figures.FOLDER.glob("*.csv"):
        stored = figures.read(file.stem)
        assert len({figure.key for figure in stored}) == len(stored)
        assert all(figure.cpu and re.fullmatch("[0-9a-f]{7,}", figure.commit) for figure in stored)


@pytest.mark.skipif(not (page.ROOT / ".git").exists(), reason="Recording needs a commit.")
def test_a_recorded_figure_replaces_that_of_the_same_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FOLDER", shutil.copytree(figures.FOLDER, tmp_path / "results"))
    count = len(figures.read("cpu"))
    time = figures.Figure("swin-t", "batch 1", page.INT8, "time", "ms", *figures.digits(Spread.of([3, 1, 2]), 1))
    figures.record("cpu", [time], page.HEADLINE_CPU)
    assert len(figures.read("cpu")) == count
    assert "| **swin-deploy INT8** | 2.0 |" in page.table_text("headline")
    figures.record("cpu", [time], "another CPU")
    assert len(figures.read("cpu")) == count + 1


def test_every_name_of_ours_that_a_benchmark_uses_exists():
    """The benchmarks cannot be imported without their rivals, and some names are in scripts for other processes."""
    for file in (page.ROOT / "benchmarks").glob("*.py"):
        text = file.read_text("utf-8")
        names = re.findall(r"\bswin_deploy(?:\.\w+)+", text)
        for module, imported in re.findall(r"from (swin_deploy[\w.]*) import (\w+(?:, \w+)*)", text):
            names += [f"{module}.{name}" for name in imported.split(", ")]
        for name in names:
            pkgutil.resolve_name(name)
