import json
import os

import numpy as np
import onnxruntime
import pytest
import torch

import swin_deploy
from tests.models import eager, noise, small_swin
from tests.processes import python


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((1, 32, 32, 3), np.float32), r"shape \(batch, 3, 32, 32\)"),
        (np.zeros((3, 32, 32), np.float32), "shape"),
        (np.zeros((9, 3, 32, 32), np.float32), "--batch 1:2:8"),
        (np.zeros((0, 3, 32, 32), np.float32), "batch is 0"),
        (np.zeros((1, 3, 32, 32), np.uint8), "uint8"),
        (None, "shape"),
        ([], "shape"),
        ([np.zeros((3, 32, 32)), np.zeros((3, 32, 30))], "not one array"),
        (torch.zeros(1, 3, 32, 32, requires_grad=True), "not one array"),
    ],
)
def test_wrong_input(array, cause, bundles):
    with pytest.raises(swin_deploy.InputError, match=cause):
        swin_deploy.load(bundles()).run(array)
    with pytest.raises(swin_deploy.InputError, match=cause.replace("1:2:8", "3")):
        swin_deploy.load(bundles(batch=3)).run_some(array)


def test_float64_and_strided_input(bundles):
    x = noise((32, 32), 4)
    logits = swin_deploy.load(bundles(), threads=2).run(x.astype(np.float64)[::2])["logits"]
    np.testing.assert_allclose(logits, eager(small_swin(), x[::2]), atol=1e-5)


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="the provider is here")
@pytest.mark.parametrize("command", ["bench", "verify"])
def test_a_missing_provider_is_never_a_cpu_run(command, bundles, cli):
    assert "onnxruntime-gpu" in cli(command, bundles().path, "--provider", "cuda", status=3).stderr


def test_load_imports_no_torch(bundles):
    code = "import sys, swin_deploy; swin_deploy.load(sys.argv[1]); print({'torch', 'onnx'} & set(sys.modules))"
    assert python(code, bundles("int8").path).stdout.strip() == "set()"


def test_predict_fills_a_fixed_batch_and_names_the_classes(bundles, photos, cli):
    images = sorted(photos.glob("0/*.png"))
    fixed, ranged = (
        json.loads(cli("predict", bundles(**o).path, *images, "--json").stdout) for o in ({"batch": 3}, {})
    )
    assert [result["image"] for result in fixed] == list(map(str, images))
    for first, second in zip(fixed, ranged, strict=True):
        assert [c["logit"] for c in first["classes"]] == pytest.approx(
            [c["logit"] for c in second["classes"]], abs=1e-5
        )
    assert "[bold]café[/bold]" in cli("predict", bundles().path, images[0], "--top", 10).stdout
    assert "stage2  64x4x4" in cli("predict", bundles("int8", outputs="features").path, images[0]).stdout


FORKING = """
import gc, os, signal, sys, numpy, swin_deploy
runner, x = swin_deploy.load(sys.argv[1], threads=3), numpy.ones((2, 3, 32, 32), "float32")
expected = runner.run(x)["logits"]
for ending in ("pass", "runner.close()", "runner = swin_deploy.load(sys.argv[1]); gc.collect(); runner.run(x)"):
    if not os.fork():
        signal.alarm(30)
        assert numpy.allclose(runner.run(x)["logits"], expected)
        exec(ending)
        sys.exit()
    print(os.wait()[1], flush=True)
assert numpy.allclose(runner.run(x)["logits"], expected)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_forked_child_can_exit_close_and_reload(precision, bundles):
    assert python(FORKING, bundles(precision).path, timeout=200).stdout.split() == ["0"] * 3
