"""Shapes that public models have: cameras on an axis of their own, einops, a single token, and a decoder's loop."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import swin_deploy
from swin_deploy import GateError, InputError
from swin_deploy.images.preprocess import normalise
from swin_deploy.making.whole.trials.swin_inside import _swin_path
from tests import networks
from tests.models import hf_swin, noise
from tests.whole.test_whole import sqnr
from tests.whole.tiny import Tiny, export

TOKENS = {"decoder_input_ids": np.array([[0]]), "use_cache": False}


class Rig(Tiny):
    """It would also run on a volume, and give nonsense."""

    def forward(self, views):
        return super().forward(views.reshape(-1, 3, *views.shape[-2:])).reshape(views.shape[0], -1)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((3, 16, 32), {}),
        pytest.param((6, 16, 32), {"precision": "int8", "batch": "1:2:4"}, marks=pytest.mark.thorough),
        pytest.param((2, 5, 16, 32), {"input_type": "uint8"}, marks=pytest.mark.thorough),
    ],
)
def test_cameras_have_axes_of_their_own(size, options, tmp_path):
    statistics = {"mean": (0.2, 0.4, 0.6), "std": 0.3}
    bundle = export(Rig(), tmp_path, size="x".join(map(str, size)), **statistics, **options)
    assert bundle.manifest.format_version == 7
    assert not any(part.reason for part in bundle.manifest.whole.parts)
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    views = np.moveaxis((pixels / 255 - statistics["mean"]) / 0.3, -1, -3)[None].astype(np.float32)
    np.testing.assert_allclose(normalise(pixels[None], bundle.manifest.preprocessing), views, atol=1e-5)
    with torch.no_grad():
        wanted = Rig()(torch.from_numpy(views))
    actual = swin_deploy.load(bundle, threads=1).predict(pixels)["output"]
    assert sqnr(wanted, actual) > (25 if "precision" in options else 80)


def test_a_size_with_the_batch_and_the_channels_is_refused(tmp_path):
    with pytest.raises(InputError, match="Leave the batch and the channels out"):
        export(Tiny(), tmp_path, size=(1, 3, 32, 32))


class Decoder(nn.Module):
    def __init__(self, when_alone):
        super().__init__()
        self.when_alone = when_alone

    def forward(self, image, ids):
        summed = ids.cumsum(1) if ids.shape[1] > 1 else self.when_alone * ids
        return image.mean((1, 2, 3))[:, None] + summed


def test_a_shortcut_for_one_token_must_give_the_same(tmp_path):
    options = {"example_inputs": {"ids": np.array([[3]])}, "input_lengths": "ids=1:8", "size": 8}
    runner = swin_deploy.load(export(Decoder(1), tmp_path, **options), threads=1)
    for length in (1, 3):
        x, ids = noise((8, 8), 1), np.arange(5, 5 + length)[None]
        assert sqnr(Decoder(1)(torch.from_numpy(x), torch.from_numpy(ids)), runner.run(x, ids=ids)["output"]) > 80
    with pytest.raises(GateError):
        export(Decoder(2), tmp_path, **options)


def test_an_encoder_decoder_is_refused_for_its_loop(tmp_path):
    networks.captioner().save_pretrained(tmp_path / "folder")
    for outputs in (None, "model"):
        with pytest.raises(InputError, match=r"(?s)in a loop.*model\.encoder = swin_deploy.accelerate\(model\.encoder"):
            swin_deploy.export(tmp_path / "folder", tmp_path / "bundle", outputs=outputs)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList([Tiny()])

    def forward(self, image):
        return {"count": len(self.towers[0](image).nonzero())}


def test_a_refusal_names_the_swin_to_accelerate(tmp_path):
    with pytest.raises(InputError, match=r"model\.towers\[0\] = swin_deploy.accelerate\(model\.towers\[0\], size=\(32"):
        export(Counting(), tmp_path)
    model = nn.ModuleDict({"backbone": hf_swin(task="Backbone", depths=[1], num_heads=[1]), "head": nn.Linear(8, 2)})
    assert _swin_path(model, 3, "head") == "backbone"
    assert _swin_path(model, 3, next(name for name, _ in model.named_modules() if name.endswith("embeddings"))) is None


class Plugin(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return 2 * x

    @staticmethod
    def symbolic(g, x):
        return g.op("mmdeploy::Doubling", x)


class Head(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, scores):
        return self.step(scores)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (Plugin.apply, "submodule 1 .* custom operator mmdeploy::Doubling"),
        (torch.fft.fft, "complex64"),
        (lambda scores: [], "no tensor"),
        pytest.param(lambda y: 2 * y if torch.jit.is_tracing() else y, "Parity failed", marks=pytest.mark.thorough),
    ],
)
def test_a_head_that_no_graph_holds(step, cause, tmp_path):
    with pytest.raises((InputError, GateError), match=rf"(?s){cause}.*model\[0\] = swin_deploy.accelerate"):
        export(nn.Sequential(Tiny(), Head(step)), tmp_path)


@pytest.mark.thorough
def test_a_range_through_einops(tmp_path):
    einops = pytest.importorskip("einops")
    layers = pytest.importorskip("einops.layers.torch")

    def finish(_, image, scores):
        cells = einops.rearrange(scores, "b (h p) (w q) c -> b (h w) p q c", p=2, q=2)
        cells = cells - einops.repeat(einops.reduce(cells, "b n p q c -> b n c", "mean"), "b n c -> b n 1 1 c")
        scores = einops.rearrange(cells, "b (h w) p q c -> b (h p) (w q) c", h=scores.shape[1] // 2)
        return layers.Rearrange("b (h p) w c -> b (c p) h w", p=2)(scores)

    x = noise((56, 24), 3)
    runner = swin_deploy.load(export(Tiny(finish), tmp_path, size="16:32:64", batch="1:2:4"), threads=1)
    with torch.no_grad():
        assert sqnr(Tiny(finish)(torch.from_numpy(x)), runner.run(x)["output"]) > 80


@pytest.mark.thorough
def test_a_captioner_from_its_first_token(tmp_path):
    model, x = networks.captioner(), noise((32, 32), 2)
    options = {"example_inputs": TOKENS, "input_lengths": "decoder_input_ids=1:16", "keep": "logits", "batch": "1:2:4"}
    runner = swin_deploy.load(export(model, tmp_path, **options), threads=1)
    for length in (1, 2, 7):
        ids = np.random.default_rng(length).integers(40, size=(2, length))
        with torch.no_grad():
            wanted = model(torch.from_numpy(x), decoder_input_ids=torch.from_numpy(ids)).logits
        assert sqnr(wanted, runner.run(x, decoder_input_ids=ids)["logits"]) > 80


@pytest.mark.thorough
def test_clap_with_any_mixture_of_long_clips(tmp_path):
    model = networks.fused_clap()
    model.save_pretrained(tmp_path / "folder")
    transformers.ClapFeatureExtractor().save_pretrained(tmp_path / "folder")
    options = {"example_inputs": {"is_longer": np.array([[False]])}, "keep": "audio_embeds", "batch": "1:2:4"}
    runner = swin_deploy.load(export(tmp_path / "folder", tmp_path, size="120x32", **options), threads=1)
    for flags in ([True, False, True], [False, False], [True]):
        x, is_longer = noise((120, 32), len(flags), 4), np.array(flags)[:, None]
        with torch.no_grad():
            wanted = model(torch.from_numpy(x), is_longer=torch.from_numpy(is_longer)).audio_embeds
        assert sqnr(wanted, runner.run(x, is_longer=is_longer)["audio_embeds"]) > 80
