"""Shared weights are read only after their first session has opened. Nothing may see them before that."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from swin_deploy import InputError
from swin_deploy.kernels import DOMAIN
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.serving.runners.shared_weights import shared_weights
from tests.kernels.cases import needs_kernels

pytestmark = needs_kernels

X, WEIGHT, *SCORES = np.random.default_rng(0).standard_normal((4, 16, 16), np.float32)


@pytest.fixture
def path(tmp_path):
    """The kernels lack one of its operators, and the other has only constants, which are of one shape."""
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17, "{DOMAIN}" : 1]>
        mixed (float[16, 16] x) => (float[16, 16] y, float[16, 16] first, float[16, 16] second) {{
            y = {DOMAIN}.OfALaterRelease(x, weight)
            first = {DOMAIN}.ShortSoftmax<version = 1, size = 0, epsilon = 0.0>(a)
            second = {DOMAIN}.ShortSoftmax<version = 1, size = 0, epsilon = 0.0>(b)
        }}
        <domain: "{DOMAIN}", opset_import: ["" : 17]>
        OfALaterRelease (x, weight) => (y) {{ y = MatMul(x, weight) }}""")
    model.graph.initializer.extend(map(numpy_helper.from_array, (WEIGHT, *SCORES), ("weight", "a", "b")))
    (tmp_path / "bundle").mkdir()
    onnx.save(model, tmp_path / "bundle/model.onnx")
    return tmp_path / "bundle/model.onnx"


def opened(path):
    with shared_weights(path) as (graph, weights):
        return open_session(graph, threads=1, fused=True, weights=weights)


def assert_softmaxes_are_right(session):
    wanted = np.exp(SCORES) / np.exp(SCORES).sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(session.run(["first", "second"], {"x": X}), wanted, atol=1e-6)


def test_an_operator_that_the_kernels_lack_runs_its_body_on_the_real_weights(path):
    """ONNX Runtime packs the weight of that MatMul while it loads."""
    np.testing.assert_allclose(opened(path).run(["y"], {"x": X})[0], X @ WEIGHT, atol=1e-5)


def test_threads_that_load_at_once_share_one_copy(path):
    with ThreadPoolExecutor(4) as threads:
        sessions = list(threads.map(opened, [path] * 4))
    assert len({session.shared_weights for session in sessions}) == 1
    for session in sessions:
        assert_softmaxes_are_right(session)


def test_a_folder_that_was_renamed_while_in_use_loads_from_its_new_place(path, tmp_path):
    earlier = opened(path)
    moved = path.parent.rename(tmp_path / "previous")
    assert_softmaxes_are_right(opened(moved / path.name))
    assert_softmaxes_are_right(earlier)


def test_a_file_that_is_removed_while_it_loads_is_named(path):
    with pytest.raises(InputError, match=r"model\.onnx changed while it was being loaded"), shared_weights(path):
        shutil.rmtree(path.parent)
