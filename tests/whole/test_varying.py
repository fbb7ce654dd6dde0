"""What varies from one call to the next: sizes with a step, lengths of other inputs, and numbers of results."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import deform_conv2d

import swin_deploy
from swin_deploy import InputError
from swin_deploy.images.preprocess import normalise
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.making.options import GraphOptions, Overrides
from swin_deploy.making.whole.loader import survey_module
from tests.fusion.zoo import WIDTH, WindowAttention
from tests.models import eager, noise, randomised
from tests.whole.tiny import Tiny, assert_right, export


class PaddingIfNeeded(Tiny):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def forward(self, image):
        below, beside = (-side % 12 for side in image.shape[2:])
        if below > 0 or beside > 0:
            image = F.pad(image, (0, beside, 0, below), self.mode)
        return super().forward(image)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "step"), [("reflect", None), ("replicate", 12), ("constant", 12)])
def test_the_step_is_found_and_images_are_padded_as_the_model_pads(mode, step, tmp_path):
    bundle = export(PaddingIfNeeded(mode), tmp_path, size="20:36:50", size_multiple=step)
    sizes = bundle.manifest.signature.sizes
    assert (sizes.min, sizes.max, sizes.multiple) == ((24, 24), (48, 48), 12)
    pixels = dead_leaves(7, (29, 41), 3)
    expected = eager(PaddingIfNeeded(mode), normalise(pixels[None], bundle.manifest.preprocessing))
    runner = swin_deploy.load(bundle)
    np.testing.assert_allclose(runner.predict(pixels)["output"], expected, atol=1e-5)
    with pytest.raises(InputError, match="in multiples of 12"):
        runner.run(noise((29, 41), 1))


def test_a_model_that_runs_only_squares_gets_a_range_of_them():
    model = Tiny(lambda self, image, scores: (image + image.mT).mean((2, 3)) + scores.mean((1, 2))[:, :3])
    options = GraphOptions.take({"size": "16:20:24", "outputs": "model"})
    assert survey_module(model, options, Overrides()).survey.signature.sizes.square


def test_a_stated_step_is_kept(tmp_path):
    assert export(Tiny(), tmp_path, size="20:32:50", size_multiple=8).manifest.signature.sizes.bounds[0] == (24, 24)
    with pytest.raises(InputError, match="--size-multiple"):
        export(Tiny(), tmp_path, size=32, size_multiple=8)


def arithmetic_of_sizes(self, image, scores):
    """Python works in float64, and float32 would round several of these the other way."""
    height, width = image.shape[2:]
    scaled = F.interpolate(image, scale_factor=1.7, recompute_scale_factor=True)
    numbers = {
        "windows": math.ceil(height / 0.7),
        "to an edge": int(height * (96 / height)),
        "shrunk": int(width * 0.7),
        "by NumPy": int(height * np.float64(0.7)),
        "ratio": int(width / height * height),
        "resized": scaled.shape[2],
    }
    return {name: scores.mean((1, 2)) * number for name, number in numbers.items()}


@pytest.mark.slow
def test_arithmetic_on_sizes_is_pythons_at_every_size(tmp_path):
    runner = swin_deploy.load(export(Tiny(arithmetic_of_sizes), tmp_path, size="20:32:120"), threads=1)
    model = Tiny(arithmetic_of_sizes)
    for height in range(20, 121):
        x = noise((height, 140 - height), 1)
        outputs = runner.run(x)
        with torch.no_grad():
            for name, y in model(torch.from_numpy(x)).items():
                np.testing.assert_allclose(outputs[name], y, rtol=1e-3, atol=1e-3, err_msg=f"{name} at {height}")


class Prompted(Tiny):
    def forward(self, image, tokens, mask):
        words = self.head.weight[tokens] * mask[..., None]
        return self.features(image).mean(1) @ words.mT


PROMPT = {"tokens": np.array([[0, 1, 2, 3, 1]]), "mask": np.ones((1, 5), np.float32)}


def test_inputs_that_are_shaped_alike_share_a_length(tmp_path):
    bundle = export(Prompted(), tmp_path, example_inputs=PROMPT, input_lengths="tokens=2:9")
    for length in (2, 7, 9):
        assert_right(bundle, Prompted, tokens=np.arange(length)[None] % 4, mask=np.ones((1, length), np.float32))
    runner = swin_deploy.load(bundle)
    with pytest.raises(InputError, match="takes 2 to 9"):
        runner.run(noise((32, 32), 1), tokens=np.zeros((1, 10), int), mask=np.ones((1, 10), np.float32))
    with pytest.raises(InputError, match="mask"):
        runner.run(noise((32, 32), 1), tokens=np.zeros((1, 3), int), mask=PROMPT["mask"])
    assert swin_deploy.verify(bundle).passed


def test_a_branch_on_a_length_is_found(tmp_path):
    class Branching(Prompted):
        def forward(self, image, tokens, mask):
            return super().forward(image, tokens, mask) * (2 if tokens.shape[1] > 7 else 1)

    with pytest.raises(InputError, match=r"line \d+ of test_varying.py"):
        export(Branching(), tmp_path, example_inputs=PROMPT, input_lengths="tokens=2:9")


@pytest.mark.parametrize(
    ("lengths", "message"),
    [("words=2:9", "names words"), ("tokens=6:9", "from 6 to 9"), ("tokens[0]=1:9", "not the batch"), ("9", "MIN:MAX")],
)
def test_lengths_that_do_not_fit_are_refused(lengths, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(Prompted(), tmp_path, example_inputs=PROMPT, input_lengths=lengths)


def test_each_image_gets_its_own_results(photos, tmp_path):
    def build():
        def finish(self, image, scores):
            return {"kept": scores[scores[..., 0] > 0], "mean": scores.mean((1, 2)), "best": scores.max()}

        return Tiny(finish)

    runner = swin_deploy.load(export(build(), tmp_path, batch="1:2:3"))
    files = sorted(photos.glob("0/*.png"))
    outputs = runner.predict(files)
    assert len({len(kept) for kept in outputs["kept"]}) > 1
    assert len(runner.run(runner.preprocess(files[:3]))["kept"]) == 3
    for index, file in enumerate(files):
        with torch.no_grad():
            expected = build()(torch.from_numpy(runner.preprocess(file)))
        np.testing.assert_allclose(outputs["kept"][index], expected["kept"], atol=1e-5)
        np.testing.assert_allclose(outputs["mean"][index], expected["mean"][0], atol=1e-5)
        np.testing.assert_allclose(outputs["best"][index], expected["best"], atol=1e-5)


@pytest.mark.slow
def test_torchvisions_transform_resizes_as_it_does_untraced(tmp_path):
    def resizing(self, image, scores):
        resized, _ = GeneralizedRCNNTransform(96, 160, [0] * 3, [1] * 3).eval().resize(image[0])
        return scores.mean((1, 2)) * (resized.shape[1] + resized.shape[2])

    runner = swin_deploy.load(export(Tiny(resizing), tmp_path, size="48:64:80"), threads=1)
    model = Tiny(resizing)
    for height in range(48, 81):
        x = noise((height, 61), 1)
        np.testing.assert_allclose(runner.run(x)["output"], eager(model, x), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_padding_that_we_cannot_reproduce_needs_a_stated_step(tmp_path):
    class Centring(Tiny):
        def forward(self, image):
            below, beside = (-side % 8 for side in image.shape[2:])
            if below > 0 or beside > 0:
                image = F.pad(image, (beside // 2, beside - beside // 2, below // 2, below - below // 2))
            return super().forward(image)

    with pytest.raises(InputError, match="Give --size-multiple 8"):
        export(Centring(), tmp_path, size="24:32:40")
    guesses = export(Centring(), tmp_path, size="24:32:40", size_multiple=8).manifest.source.guesses
    assert any("not as the model itself" in guess for guess in guesses)


def test_attention_whose_queries_follow_the_size_stays_traced(tmp_path):
    class Scaling(WindowAttention):
        def forward(self, image):
            tokens = image.flatten(1)[:, : 35 * WIDTH].unflatten(1, (35, WIDTH))
            with self.queries.register_forward_hook(lambda _, x, y: y * (1 + 1.0 * (image.shape[2] == 27))):
                return super().forward(tokens)

    model = randomised(Scaling())
    bundle = export(model, tmp_path, size="20:24:32")
    x = noise((27, 20), 1)
    np.testing.assert_allclose(swin_deploy.load(bundle).run(x)["output"], eager(model, x), atol=1e-5)


@pytest.mark.slow
def test_a_deformable_filter_that_follows_the_size_is_guarded(tmp_path):
    def finish(self, image, scores):
        weight = self.stem.weight[:, :, :1, :1] * (1 + 1.0 * (image.shape[2] == 27))
        return scores.mean() + deform_conv2d(image, image[:, :2], weight)

    runner = swin_deploy.load(export(Tiny(finish), tmp_path, size="20:24:32"))
    with pytest.raises(InputError, match="The graph fails"):
        runner.run(noise((27, 20), 1))
