import os
import sys
from functools import partial

import numpy as np
import pytest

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
