import gc
import os
import shutil

import huggingface_hub.constants
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import swin_deploy
from swin_deploy.cli import main
from swin_deploy.images.synthetic import dead_leaves
from tests.models import saved, small_swin

# Workers and subprocesses inherit these. Threads that spin would take the other worker's core.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")

LABELS = ["cat", "<script>alert(1)</script>", "[bold]café[/bold]", "猫", *(f"class {i}" for i in range(4, 10))]


def pytest_runtest_setup():
    torch.set_num_threads(1)  # Benchmarks change it.


def pytest_itemcollected(item):
    if item.get_closest_marker("real"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks torch and transformers.
    gc.set_threshold(50_000)  # Building a graph makes many small objects, and little garbage.


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep what the tests record about sources out of the developer's cache. Hugging Face's cache is still shared."""
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_idle_threads():
    """No test depends on a time, so none waits for idle threads to stop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("swin_deploy.timing.interleave._fall_quiet", lambda: None)
        yield


@pytest.fixture(scope="session")
def checkpoint_file(tmp_path_factory):
    return saved(small_swin(), tmp_path_factory.mktemp("source") / "small.pth")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Twelve images in folders named by class index."""
    folder = tmp_path_factory.mktemp("photos")
    for index in range(12):
        (folder / str(index % 3)).mkdir(exist_ok=True)
        Image.fromarray(dead_leaves(500 + index, (40, 52), 3)).save(folder / str(index % 3) / f"{index}.png")
    return folder


@pytest.fixture(scope="session")
def bundles(tmp_path_factory, checkpoint_file):
    """bundles(precision, **options) exports the small model once. Copy the result before changing it."""
    made = {}

    def bundle(precision="fp32", **options):
        key = (precision, *sorted(options.items()))
        if key not in made:
            options = {"size": 32, "batch": "1:2:8", "labels": LABELS} | options
            output = tmp_path_factory.mktemp("bundles") / precision
            made[key] = swin_deploy.export(checkpoint_file, output, precision=precision, **options)
        return made[key]

    return bundle


@pytest.fixture
def own_bundle(bundles, tmp_path):
    return shutil.copytree(bundles(), tmp_path / "bundle")


@pytest.fixture
def cli():
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
