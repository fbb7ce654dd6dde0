"""No GPU gives an answer before it has reproduced the bundle's stored samples."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

import swin_deploy
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.serving.runners import routes
from swin_deploy.serving.runners.tensorrt import TensorRTRunner
from swin_deploy.support.user_cache import cache_file
from tests.parity.test_proof import PLAIN_PIXELS, OnlyForRed, red_detector, write_red_photos
from tests.whole.tiny import Tiny, export

REFUSED = partial(pytest.raises, swin_deploy.GateError, match="fails on the bundle's stored samples")


@pytest.fixture(params=["tensorrt", "cuda"])
def load(request, simulated, engines):
    """Loads an FP16 bundle on a provider, and returns how many times that ran the model."""
    bundle = engines()

    def count_runs():
        simulated.counts.clear()
        swin_deploy.load(bundle, provider=request.param).close()
        return simulated.counts["engine runs"] + simulated.counts["provider runs"]

    return count_runs


def test_a_pass_is_recorded_for_one_gpu_and_driver(load, simulated):
    assert [bool(load()), bool(load())] == [True, False]
    simulated.driver_version += 10
    assert [bool(load()), bool(load())] == [True, False]
    simulated.name = "Another simulated GPU"
    assert load()


@pytest.mark.parametrize(
    "distort", [lambda y: 1.1 * y, lambda y: np.full_like(y, np.nan), lambda y: y[::-1]], ids=["scaled", "NaN", "rows"]
)
def test_wrong_outputs_are_refused_at_every_load(distort, load, simulated):
    simulated.distort = distort
    for _ in range(2):
        with REFUSED():
            load()


def test_a_record_does_not_vouch_for_another_bundle(simulated, bundles):
    swin_deploy.load(bundles("fp16"), provider="cuda")
    simulated.distort = np.negative
    with REFUSED():
        swin_deploy.load(bundles(), provider="cuda")


@pytest.mark.slow
def test_an_engine_that_was_built_with_no_gpu(simulated, bundles, photos, tmp_path, cli):
    simulated.present = False
    folder = shutil.copytree(bundles("fp16", backend="tensorrt", engine="none"), tmp_path / "bundle")
    assert "Not run: TensorRT engine" in swin_deploy.build(folder).manifest.parity.verdict
    files = {path: path.read_bytes() for path in folder.iterdir()}
    simulated.present = True
    simulated.distort = np.negative
    assert "--provider cpu" in cli("predict", folder, photos, status=1).stderr
    assert "Parity failed. TensorRT engine" in cli("verify", folder, status=1).output
    simulated.distort = np.positive
    cli("predict", folder, photos)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files


def test_a_cuda_graph_that_does_nothing_is_refused(simulated, engines, monkeypatch):
    bundle = engines()
    launcher = TensorRTRunner._launcher

    def idle_replay(self, shape):
        launch = launcher(self, shape)
        return tuple if self._replay else launch

    monkeypatch.setattr(TensorRTRunner, "_launcher", idle_replay)
    with REFUSED():
        swin_deploy.load(bundle)


@pytest.mark.slow
def test_what_follows_a_selection_may_be_reordered_but_not_changed(simulated, tmp_path):
    def best(self, image, scores):
        return scores[..., 1].flatten(1).gather(1, scores[..., 0].flatten(1).topk(20).indices)

    bundle = export(Tiny(best), tmp_path)
    simulated.distort = lambda y: 2 * y
    with REFUSED():
        swin_deploy.load(bundle, provider="cuda")
    simulated.distort = lambda y: y[:, ::-1]
    assert "CUDA" in swin_deploy.load(bundle, provider="cuda").path


@pytest.mark.slow
def test_a_lone_mask_is_compared_in_place(simulated, tmp_path):
    bundle = export(Tiny(lambda self, image, scores: scores.argmax(-1)), tmp_path)
    simulated.distort = lambda y: y + 1
    with pytest.raises(swin_deploy.GateError, match="output differs"):
        swin_deploy.load(bundle, provider="cuda")
    simulated.distort = np.positive
    swin_deploy.load(bundle, provider="cuda")
    assert cache_file("checked", "").parent.exists()


def test_a_short_selection_may_differ_with_a_warning_but_not_be_nan(simulated, tmp_path, cli, photos):
    def best(self, image, scores):
        means = scores.mean((1, 2))
        return {"means": means, "best": means.gather(1, means.topk(3).indices)}

    bundle = export(Tiny(best), tmp_path)
    simulated.distort = lambda y: np.full_like(y, np.nan) if y.shape[1] == 3 else y
    with pytest.raises(swin_deploy.GateError, match="best has NaN"):
        swin_deploy.load(bundle, provider="cuda")
    assert "best has NaN" in swin_deploy.verify(bundle, provider="cuda").verdict
    simulated.distort = lambda y: y[:, ::-1] if y.shape[1] == 3 else y
    assert "gives the right best." in cli("predict", bundle.path, photos, "--provider", "cuda").stderr


def test_samples_on_which_nothing_is_found_record_no_pass(simulated, tmp_path, cli):
    images = tmp_path / "white"
    images.mkdir()
    Image.new("RGB", (32, 32), "white").save(images / "white.png")

    def only_on_white(self, image, scores):
        return scores.mean((1, 2)) * (image.mean((1, 2, 3))[:, None] - 2).relu()

    bundle = export(Tiny(only_on_white), tmp_path, check_data=images)
    for _ in range(2):
        assert "gives the right output." in cli("predict", bundle.path, images, "--provider", "cuda").stderr


def test_a_detector_that_finds_nothing_is_checked_before_its_threshold(simulated, tmp_path, caplog):
    red = write_red_photos(tmp_path / "red")
    bundle = export(Tiny(red_detector), tmp_path, task="detection", check_data=red, **PLAIN_PIXELS)
    simulated.distort = lambda y: -y if y.dtype.kind == "f" else y
    with REFUSED():
        swin_deploy.load(bundle, provider="cuda")
    simulated.distort = lambda y: y
    swin_deploy.load(bundle, provider="cuda")
    assert "cannot show" not in caplog.text


@pytest.mark.slow
def test_the_users_images_decide_where_synthetic_ones_do_not_suit_the_model(simulated, tmp_path):
    red = write_red_photos(tmp_path / "red")
    bundle = export(OnlyForRed(1e6), tmp_path, check_data=red, **PLAIN_PIXELS)
    assert bundle.manifest.samples_from_graph
    simulated.distort = np.negative
    with pytest.raises(swin_deploy.GateError, match="verify --data"):
        swin_deploy.load(bundle, provider="cuda")
    with np.load(bundle.path / "samples.npz") as file:  # From here on, the GPU differs only on the samples.
        arrays = {name: -file[name] if name.startswith("selected/reference") else file[name] for name in file}
    np.savez(bundle.path / "samples.npz", **arrays)
    seal(bundle)
    simulated.distort = np.positive
    with REFUSED():
        swin_deploy.load(bundle, provider="cuda")
    assert swin_deploy.verify(bundle, red, model=OnlyForRed(1e6), provider="cuda").passed
    swin_deploy.load(bundle, provider="cuda")


def test_a_build_says_what_its_own_stages_leave_unproven(simulated, bundles, tmp_path):
    graph = bundles("fp16", backend="tensorrt", engine="none")
    report = replace(graph.manifest.parity, unproven=("logits",))
    seal(Bundle(shutil.copytree(graph, tmp_path / "bundle"), replace(graph.manifest, parity=report)))
    assert swin_deploy.build(tmp_path / "bundle").manifest.parity.unproven == ()


def test_a_pass_through_pycuda_does_not_vouch_for_cuda_graphs(load, monkeypatch):
    monkeypatch.setenv("SWIN_DEPLOY_CUDA", "pycuda")
    assert [bool(load()), bool(load())] == [True, False]
    monkeypatch.delenv("SWIN_DEPLOY_CUDA")
    assert load()


@pytest.mark.parametrize("provider", ["tensorrt", "cuda"])
def test_a_failed_verify_takes_the_pass_back(provider, simulated, engines):
    bundle = engines()
    swin_deploy.load(bundle, provider=provider).close()
    simulated.distort = np.negative
    assert not swin_deploy.verify(bundle, provider=provider).passed
    with REFUSED():
        swin_deploy.load(bundle, provider=provider)


def test_where_nothing_can_be_recorded_every_load_checks(load, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    assert load() == load() > 0


def test_nothing_is_recorded_for_a_gpu_that_cannot_be_identified(simulated, bundles, monkeypatch):
    monkeypatch.setattr("swin_deploy.serving.runners.checks.first_load.identify_gpu", lambda: None)
    swin_deploy.load(bundles(), provider="cuda")
    assert simulated.counts["provider runs"]
    assert not cache_file("checked", "").parent.exists()


def test_a_new_row_is_a_route_that_loads_and_is_verified(simulated, bundles, monkeypatch):
    cuda = routes.choose_route(bundles().manifest.recipe, "cuda")
    new = replace(cuda, name="new", provider="ours", title=lambda recipe: "Our route")
    monkeypatch.setattr(routes, "ROUTES", (*routes.ROUTES, new))
    stages = swin_deploy.verify(bundles(), provider="ours").stages
    assert [(stage.name, stage.status) for stage in stages if stage.path == "new"] == [
        ("Our route, stored samples", "passed")
    ]
    simulated.distort = lambda y: -y
    with pytest.raises(swin_deploy.GateError, match="stored samples"):
        swin_deploy.load(bundles(), provider="ours")
