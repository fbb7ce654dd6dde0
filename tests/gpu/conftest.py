import gc
import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest

import swin_deploy
from swin_deploy.serving.gpu.device import find_gpu
from swin_deploy.support.user_cache import cache_file

ON_A_REAL_GPU = [pytest.mark.gpu, pytest.mark.skipif(find_gpu() is None, reason="no NVIDIA GPU")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Save each result from a real GPU at once, so that a crash or a time limit does not lose the earlier ones."""
    report = yield
    if item.get_closest_marker("gpu") and not report.skipped and (report.when == "call" or report.failed):
        results = item.config.rootpath / "build/gpu-tests.jsonl"
        results.parent.mkdir(exist_ok=True)
        result = {"test": item.nodeid, "outcome": report.outcome, "seconds": report.duration}
        with results.open("a", encoding="utf-8") as file:
            print(json.dumps(result | {"failure": report.longreprtext}), file=file)
    return report


@pytest.fixture
def simulated(monkeypatch):
    """A simulated GPU that has seen no bundle. The test fails if it misuses the GPU or leaves anything allocated."""
    pytest.importorskip("tensorrt_rtx")
    from tests.gpu.simulated import install

    for kind in ("checked", "rtx-kernels"):
        shutil.rmtree(cache_file(kind, "").parent, ignore_errors=True)
    monkeypatch.delenv("SWIN_DEPLOY_CUDA", raising=False)
    gpu = install(monkeypatch)
    yield gpu
    if gpu.live:
        gc.collect()
    assert gpu.faults == []
    assert [kind for kind, _ in gpu.live.values()] == []


@pytest.fixture(params=["simulated", pytest.param("real", marks=ON_A_REAL_GPU)])
def gpu(request):
    """The simulated GPU, and then None for a real one."""
    return request.getfixturevalue("simulated") if request.param == "simulated" else None


@pytest.fixture(params=["cuda-bindings", "pycuda"])
def binding(request, gpu, monkeypatch):
    if request.param == "pycuda" and not importlib.util.find_spec("pycuda"):
        pytest.skip("pycuda is not installed")
    monkeypatch.setenv("SWIN_DEPLOY_CUDA", request.param)
    return request.param


@pytest.fixture(scope="session")
def engines(bundles, tmp_path_factory):
    """engines(flavour, precision, **options) builds the small model's plan once, for the GPU that the test is using."""
    made = {}

    def engine(flavour="auto", precision="fp16", **options):
        key = (find_gpu(), flavour, precision, *sorted(options.items()))
        if key not in made:
            graph = bundles(precision, backend="tensorrt", engine="none", **options)
            folder = shutil.copytree(graph, tmp_path_factory.mktemp("engines") / precision)
            made[key] = swin_deploy.build(folder, engine=flavour)
        return made[key]

    return engine


@pytest.fixture
def in_child_processes(tmp_path, monkeypatch):
    """Call it with a word: each new Python whose command line has that word gets a simulated GPU of its own."""

    def arrange(word):
        (tmp_path / "sitecustomize.py").write_text(
            f"import sys\nif {word!r} in ' '.join(sys.orig_argv):\n"
            "    import pytest, tests.gpu.simulated\n    tests.gpu.simulated.install(pytest.MonkeyPatch())\n"
        )
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])]))

    return arrange
