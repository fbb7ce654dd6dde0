import numpy as np
import pytest

from benchmarks.cache import once


def test_a_built_model_is_reused_only_for_the_same_inputs(tmp_path):
    built, source = [], tmp_path / "source"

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
