import gc
import hashlib
import os
import shutil

import huggingface_hub.constants
import pytest
import setuptools.command.build_ext  # noqa: F401  setup.py needs it, and it cannot be imported after pip.
import torch
from click.testing import CliRunner
from filelock import FileLock
from PIL import Image

import swin_deploy
from swin_deploy.bundle.store import open_bundle
from swin_deploy.cli import main
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.kernels import CAPS, instruction_set
from tests.fusion.zoo import export_zoo
from tests.models import saved, small_swin
from tests.trained import models as trained
from tests.trained.shapes import write_scenes

# Workers and subprocesses inherit these. Threads that spin would take the other worker's core.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")

LABELS = ["cat", "<script>alert(1)</script>", "[bold]café[/bold]", "猫", *(f"class {i}" for i in range(4, 10))]


def pytest_runtest_setup():
    torch.set_num_threads(1)  # Benchmarks change it.


def pytest_itemcollected(item):
    if item.get_closest_marker("real") or item.get_closest_marker("thorough"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks torch and transformers.
    gc.set_threshold(50_000)  # Building a graph makes many small objects, and little garbage.


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(shared_folder):
    """Keep what the tests record about sources out of the developer's cache. Hugging Face's cache is still shared."""
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(shared_folder("cache", lambda folder: None))


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_idle_threads():
    """No test depends on a time, so none waits for idle threads to stop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("swin_deploy.measuring.timing.interleave._fall_quiet", lambda: None)
        yield


@pytest.fixture
def ray_offline(tmp_path_factory, monkeypatch):
    """Unless it finds this file, a new Ray cluster asks the cloud providers' metadata addresses where it runs."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(home))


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
def shared_folder(tmp_path_factory):
    """shared_folder(key, fill) is a folder that `fill` has filled, once for all of the run's workers."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def folder_for(key, fill):
        folder = root / f"shared-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
        with FileLock(f"{folder}.lock"):
            if not (folder / "filled").exists():
                folder.mkdir(exist_ok=True)
                fill(folder)
                (folder / "filled").touch()
        return folder

    return folder_for


@pytest.fixture(scope="session")
def bundles(shared_folder, checkpoint_file):
    """bundles(precision, **options) exports the small model once. Copy the result before changing it."""

    def bundle(precision="fp32", **options):
        options = {"size": 32, "batch": "1:2:8", "labels": LABELS} | options

        def export(folder):
            swin_deploy.export(checkpoint_file, folder / precision, precision=precision, **options)

        return open_bundle(shared_folder((precision, *sorted(options.items())), export) / precision)

    return bundle


@pytest.fixture(scope="session")
def trained_bundles(shared_folder):
    """trained_bundles(name, **options) exports one of the trained models once, from the files that users would have."""

    def bundle(name, **options):
        options = trained.EXPORTS[name] | options

        def export(folder):
            images = write_scenes(folder / "scenes", range(100, 103))
            swin_deploy.export(trained.source(name, folder), folder / "bundle", check_data=images, **options)

        return open_bundle(shared_folder((name, *sorted(options.items())), export) / "bundle")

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


@pytest.fixture
def every_isa(monkeypatch):
    """Chooses in turn each instruction set that this CPU has."""

    def each():
        for name in CAPS:
            monkeypatch.setenv("SWIN_DEPLOY_ISA", name)
            if instruction_set() == name:
                yield name

    return each


@pytest.fixture(scope="session")
def zoo_bundles(shared_folder):
    """zoo_bundles(precision) exports the model with every kind of traced part once."""

    def bundle(precision):
        folder = shared_folder(("zoo", precision), lambda folder: export_zoo(folder / "bundle", precision))
        return open_bundle(folder / "bundle")

    return bundle
