"""A segmenter's mask comes from the scores before its last resize, and is still the one that PyTorch gives."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import swin_deploy
from swin_deploy.bundle.store import Bundle
from swin_deploy.images.placement import Placement
from swin_deploy.serving.predict.rows import row_of
from swin_deploy.serving.runners.checks.candidates import Candidate
from swin_deploy.serving.runners.checks.stored_samples import compare_with_samples
from swin_deploy.serving.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.tasks import winners
from swin_deploy.tasks.enlarged import Enlarged
from tests.trained.shapes import scene

MODES = {
    "nearest": {"mode": "nearest"},
    "linear": {"mode": "bilinear"},
    "corners": {"mode": "bilinear", "align_corners": True},
}


def scores_of(classes, *size):
    return np.random.default_rng(0).standard_normal((classes, *size), np.float32) + 3


def interpolated(planes, size, sampling="linear"):
    return F.interpolate(torch.from_numpy(planes)[None], size, **MODES[sampling])[0].numpy()


@pytest.fixture(params=["kernel", "NumPy"])
def marking(request, monkeypatch):
    if request.param == "NumPy":
        monkeypatch.setattr(winners, "winners_kernel", lambda: None)
        monkeypatch.setattr(winners, "query_winners_kernel", lambda: None)
    elif not winners.winners_kernel():
        pytest.skip("the kernel library is not built")


@pytest.mark.parametrize("sampling", MODES)
@pytest.mark.parametrize("small", [(1, 1), (9, 13), (40, 50)])
def test_enlarged_scores_have_the_values_and_the_statistics_of_the_full_ones(sampling, small):
    enlarged = Enlarged(scores_of(5, *small), (37, 52), sampling)
    full = interpolated(enlarged.small, enlarged.size, sampling)
    np.testing.assert_allclose(enlarged, full, atol=5e-5)
    assert enlarged.mean_and_std() == pytest.approx((full.mean(), full.std()), rel=1e-5)


@pytest.mark.parametrize("sampling", MODES)
@pytest.mark.parametrize(("classes", "image"), [(2, (37, 52)), (300, (45, 33)), (7, (3, 1)), (7, (270, 301))])
def test_each_pixel_has_the_best_class_after_both_resizes(marking, sampling, classes, image):
    enlarged = Enlarged(scores_of(classes, 9, 13), (37, 52), sampling)
    mask = np.empty(image, np.uint8 if classes < 256 else np.uint16)
    winners.mark_winners(mask, enlarged, Placement(image, enlarged.size, enlarged.size))
    full = interpolated(interpolated(enlarged.small, enlarged.size, sampling), image)
    np.testing.assert_allclose(np.take_along_axis(full, mask[None], 0)[0], full.max(axis=0), atol=5e-5)


@pytest.mark.parametrize(("classes", "sharpness"), [(3, 1), (40, 0.1), (40, 10)])
@pytest.mark.parametrize("image", [(5, 7), (150, 131)])
def test_each_pixel_has_the_best_sum_of_the_queries_masks(marking, classes, sharpness, image):
    """With sharp shares, the likeliest classes settle some of the rows. With flat ones they settle none."""
    logits = 8 * (scores_of(20, 9, 13) - 3)
    shares = torch.from_numpy(sharpness * scores_of(20, classes)).softmax(-1).numpy()
    mask = np.empty(image, np.uint8)
    winners.mark_winners_of_queries(mask, logits, shares, 48, Placement(image, (36, 52), (36, 52)))
    probabilities = torch.from_numpy(interpolated(logits, (48, 48))).sigmoid().numpy()
    full = interpolated(np.tensordot(shares.T, probabilities, axes=1), image)
    np.testing.assert_allclose(np.take_along_axis(full, mask[None], 0)[0], full.max(axis=0), atol=5e-5)


@pytest.mark.parametrize("side", [None, 100])
@pytest.mark.parametrize("image", [(40, 33), (301, 270)])
def test_ruling_classes_out_leaves_the_mask_of_sure_queries_as_it_is(marking, side, image):
    """As a trained model's: each query is sure of one patch and one class, or of no object. One patch has no query."""
    owners = scores_of(9, 4, 4)
    fields = interpolated(owners, (70, 75))
    logits = np.concatenate([30 * (fields - fields.max(axis=0))[1:] + 6, 5 * scores_of(6, 70, 75) - 25])
    logits[-1] = -np.inf
    votes = 2 * scores_of(14, 301)
    votes[np.arange(8), 40 * np.arange(8)] += 16
    votes[8:, -1] += 20
    shares = torch.from_numpy(votes).softmax(-1).numpy()[:, :-1]
    mask = np.empty(image, np.uint16)
    winners.mark_winners_of_queries(mask, logits, shares, side, Placement(image, (70, 75), (70, 75)))
    on_grid = interpolated(logits[:-1], (side, side)) if side else logits[:-1]
    full = interpolated(np.tensordot(shares[:-1].T, torch.from_numpy(on_grid).sigmoid().numpy(), axes=1), image)
    np.testing.assert_allclose(np.take_along_axis(full, mask[None], 0)[0], full.max(axis=0), rtol=1e-4)
    assert len(np.unique(mask)) > 4


def test_where_no_query_claims_a_pixel_the_first_class_has_it(marking):
    logits = np.full((2, 40, 40), -np.inf, np.float32)
    logits[1, :, :10] = 5
    mask = np.full((40, 40), 255, np.uint8)
    shares = np.array([[0.1, 0.8, 0.1], [0.1, 0.2, 0.7]], np.float32)
    winners.mark_winners_of_queries(mask, logits, shares, None, Placement.filling((40, 40)))
    assert (mask == [2] * 10 + [0] * 30).all()


def test_ties_go_to_the_first_class_masked_ones_lose_and_unseen_pixels_stay(marking):
    scores = np.ones((4, 8, 8), np.float32)
    scores[0] = -np.inf
    scores[3, :, 4:] = 2
    mask = np.full((8, 12), 255, np.uint8)
    winners.mark_winners(mask, scores, Placement((8, 12), (8, 12), (8, 8), (0, -2)))
    assert (mask == [255] * 2 + [1] * 4 + [3] * 4 + [255] * 2).all()


@pytest.mark.parametrize("kernels", [True, False])
def test_a_bundle_gives_either_size_from_one_session(trained_bundles, kernels):
    bundle = trained_bundles("upernet")
    runner = swin_deploy.load(bundle, kernels=kernels)
    x = runner.preprocess([scene(seed).image for seed in range(2)])
    for _ in range(2):
        small = runner.run_for_task(x, {}, ["logits"])
        full = runner.run(x)
        assert (small["logits"].small.shape[2:], list(full)) == ((16, 16), ["logits"])
        np.testing.assert_allclose(small["logits"], full["logits"], atol=1e-4)
    summary, wanted = (row_of(runner.manifest, each, 1, 5)["outputs"]["logits"] for each in (small, full))
    assert summary.pop("shape") == wanted.pop("shape")
    assert summary == pytest.approx(wanted, rel=1e-5)

    switched_off = {"pixel_values": x, runner.enlargement.switch: np.array(False)}
    assert runner._session.run(["logits"], switched_off)[0].shape[2:] == (1, 1)
    assert not any(isinstance(value, bytes) for owner in (runner, runner._session) for value in vars(owner).values())


def test_the_stored_graph_has_only_the_models_inputs_and_outputs(trained_bundles):
    session = onnxruntime.InferenceSession(trained_bundles("upernet").path / "model.onnx")
    ports = [*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs()]
    assert [port.name for port in ports] == ["pixel_values", "logits"]


def test_the_stored_samples_show_an_enlargement_that_is_not_the_graphs(trained_bundles):
    bundle = trained_bundles("upernet")
    for sampling, status in (("linear", "passed"), ("corners", "failed")):
        manifest = replace(bundle.manifest, enlargement=replace(bundle.manifest.enlargement, sampling=sampling))
        runner = OnnxRuntimeRunner(Bundle(bundle.path, manifest))
        *_, stage = compare_with_samples(bundle, [Candidate("graph", runner, 60)])
        assert (stage.status, "small scores" in stage.name) == (status, True)
