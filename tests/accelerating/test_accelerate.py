"""An accelerated module answers as the original does, or says why it cannot."""

import copy
import inspect
import pickle
import shutil
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn

import swin_deploy
from swin_deploy import InputError, accelerate
from swin_deploy.making.accelerating.digests import settings_digest
from swin_deploy.making.pipeline import export
from swin_deploy.serving.runners.onnxruntime import OnnxRuntimeRunner
from tests import networks
from tests.models import noise, randomised

Pair = namedtuple("Pair", "plain doubled")
SIZE = (32, 16)


@dataclass
class Maps:
    pair: Pair
    by_index: dict
    absent: None = None


class Stem(nn.Module):
    """Quick to export, with a further input, a flag, a setting and a nested result."""

    def __init__(self, gain=2.0):
        super().__init__()
        self.layer = randomised(nn.Conv2d(3, 4, 4, 4))
        self.gain = gain
        self.eval()

    def forward(self, x, offset, flip=False):
        y = self.layer(x.flip(3) if flip else x) + offset[:, None, None, None]
        return Maps(Pair(y, self.gain * y), {0: [y.mean((2, 3))]})


STEM = {"size": SIZE, "example_inputs": {"offset": np.ones(1, np.float32)}}


def images(rows=1, size=SIZE):
    return torch.from_numpy(noise(size, rows))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def reader():
    """Its last map is no larger than the window, so a call changes that block's settings."""
    encoder = transformers.DonutSwinConfig(
        image_size=list(SIZE), window_size=2, embed_dim=8, depths=[1, 2], num_heads=[1, 2]
    )
    shape = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "vocab_size": 40}
    decoder = transformers.MBartConfig(is_decoder=True, add_cross_attention=True, **shape)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = 0, 1
    return randomised(transformers.VisionEncoderDecoderModel(config))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerated")
    accelerate(reader().encoder, folder / "encoder")
    accelerate(Stem(), folder / "stem", **STEM)
    return folder


class Exported(Exception):
    pass


@pytest.fixture
def no_export(stored, monkeypatch):
    def refuse(*_):
        raise Exported

    monkeypatch.setattr(export, "export_bundle", refuse)


@pytest.fixture
def stem(stored, no_export):
    return accelerate(Stem(), stored / "stem", **STEM)


@pytest.fixture
def encoder(stored, no_export):
    return accelerate(reader().encoder, stored / "encoder")


@torch.no_grad()
def test_the_parent_generates_the_same_tokens(stored, no_export):
    model, x = reader(), images(3)
    options = {"max_new_tokens": 5, "num_beams": 2, "return_dict_in_generate": True, "output_scores": True}
    wanted, keys, original = model.generate(x, **options), list(model.state_dict()), model.encoder
    model.encoder = accelerate(original, stored / "encoder")
    model.encoder.embeddings.forward = None  # PyTorch must not run it.
    actual = model.eval().to("cpu").generate(x, **options)
    assert torch.equal(actual.sequences, wanted.sequences)
    assert_close(actual.scores, wanted.scores)
    assert list(model.state_dict()) == keys
    assert isinstance(model.encoder, type(original))
    assert model.encoder.config is original.config
    assert (model.encoder.dtype, model.encoder.device) == (original.dtype, original.device)
    assert inspect.signature(model.encoder.forward) == inspect.signature(original.forward)


@pytest.mark.parametrize("flags", [{}, {"return_dict": False}, {"output_attentions": False, "attention_mask": None}])
def test_flags_that_change_no_tensor(encoder, flags):
    wanted, actual = reader().encoder(images(), **flags), encoder(pixel_values=images(), **flags)
    assert type(actual) is type(wanted)
    assert_close(actual, wanted)


def test_other_calls_are_refused(encoder, stem):
    with pytest.raises(InputError, match=r"example_inputs=\{'output_hidden_states': True\}"):
        encoder(images(), output_hidden_states=True)
    with pytest.raises(InputError, match="a Tensor as bool_masked_pos"):
        encoder(images(), torch.ones(1, 32, dtype=torch.bool))
    with pytest.raises(InputError, match=r"flip=True.*flip=False"):
        stem(images(), torch.ones(1), True)
    with pytest.raises(InputError, match="a row for each"):
        stem(images(3), torch.ones(2))
    with pytest.raises(InputError, match="32, 16"):
        encoder(images(size=(16, 32)))
    with pytest.raises(InputError, match="empty"):
        encoder(images(0))
    with pytest.raises(InputError, match="needs gradients"):
        encoder(images().requires_grad_())
    with pytest.raises(InputError, match="trace"):
        torch.jit.trace(lambda x: encoder(x)[0], images())
    encoder.config.output_hidden_states = True
    with pytest.raises(InputError, match="output_hidden_states=True"):
        encoder(images())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda module: module.layer.train(), "training mode"),
        (lambda module: setattr(module, "gain", 3.0), "other settings"),
        (lambda module: setattr(module.layer, "padding_mode", None), "layer.padding_mode has changed"),
        (lambda module: module.add_module("further", nn.ReLU().eval()), "added, removed or replaced"),
        (lambda module: module.layer.weight.data[1, 2].mul_(2), "weights have changed"),
        (lambda module: setattr(module.layer.bias, "data", module.layer.bias + 1), "weights have changed"),
        (lambda module: module.half(), "weights have changed"),
        (lambda module: module.layer.bias.add_(1), "weights have changed"),
        (lambda module: module.layer.register_forward_hook(lambda *_: None), "layer has a forward hook"),
    ],
)
def test_a_change_is_refused_and_spares_the_original(stored, no_export, change, cause):
    original = Stem()
    changed = accelerate(original, stored / "stem", **STEM)
    change(changed)
    with pytest.raises(InputError, match=cause):
        changed(images(), torch.ones(1))
    assert_close(original.state_dict(), Stem().state_dict())
    assert settings_digest(original) == settings_digest(Stem())
    assert not original.layer.training
    assert original.layer.bias.requires_grad


def test_a_change_to_a_config_is_refused_unless_it_is_for_saving_or_a_head(encoder, tmp_path):
    encoder.save_pretrained(tmp_path)
    encoder.config.num_labels = 5
    assert_close(encoder(images()), reader().encoder(images()))
    assert_close(copy.deepcopy(encoder)(images()), pickle.loads(pickle.dumps(encoder))(images()))
    encoder.config.depths[0] = 2
    with pytest.raises(InputError, match=r"config\.depths has changed"):
        encoder(images())


def test_any_batch_gives_the_same_structure(stem):
    x, offset = images(3, SIZE[::-1]).transpose(2, 3), torch.arange(3.0)
    wanted = Stem()(x, offset)
    stem.load_state_dict(Stem().state_dict())
    for module in (stem, copy.deepcopy(stem), pickle.loads(pickle.dumps(stem))):
        actual = module(offset=offset, x=x)
        assert (type(actual), type(actual.pair), type(actual.by_index[0])) == (Maps, Pair, list)
        assert_close(vars(actual), vars(wanted))


def test_tensors_are_neither_copied_nor_overwritten(stem, monkeypatch):
    seen = []
    run = OnnxRuntimeRunner._run

    def recording(self, **inputs):
        seen.append((inputs, run(self, **inputs)))
        return seen[-1][1]

    monkeypatch.setattr(OnnxRuntimeRunner, "_run", recording)
    x = images()
    first = stem(x, torch.ones(1)).pair.plain
    kept = first.clone()
    stem(-x, torch.ones(1))
    inputs, outputs = seen[0]
    assert (inputs["pixel_values"].ctypes.data, outputs["pair_plain"].ctypes.data) == (x.data_ptr(), first.data_ptr())
    assert torch.equal(first, kept)


def test_only_a_real_difference_exports_again(stored, no_export, tmp_path, monkeypatch):
    folder = shutil.copytree(stored / "stem", tmp_path / "stem")
    accelerate(Stem(), folder, **STEM | {"size": "32x16", "precision": "fp32"})
    retrained = Stem()
    retrained.layer.bias.data += 1e-3
    for module, options in ((retrained, {}), (Stem(gain=3.0), {}), (Stem(), {"precision": "int8"})):
        with pytest.raises(Exported):
            accelerate(module, folder, **STEM | options)
    with monkeypatch.context() as patch:
        patch.setattr(Stem, "forward", lambda self, x, offset: self.layer(x))
        with pytest.raises(Exported):
            accelerate(Stem(), folder, **STEM)
    for owner, name in ((nn.Conv2d, "forward"), (nn.modules.conv, "_pair")):
        with monkeypatch.context() as patch:
            module = Stem()
            patch.setattr(owner, name, lambda self, x: x)
            with pytest.raises(Exported):
                accelerate(module, folder, **STEM)
    shutil.copy(stored / "encoder/accelerate.json", folder)
    with pytest.raises(Exported):
        accelerate(Stem(), folder, **STEM)


class Centring(Stem):
    def forward(self, x):
        return self.layer(x - x.mean())


def test_a_module_that_mixes_images_gets_no_pieces():
    centring = accelerate(Centring(), size=SIZE)
    assert_close(centring(images()), Centring()(images()))
    with pytest.raises(InputError, match="batch is 2"):
        centring(images(2))
    with pytest.raises(InputError, match="temporary"):
        pickle.dumps(centring)


class Noting(Stem):
    def forward(self, x):
        self.scale = torch.ones(1)
        self.maps = [self.layer(x) * self.scale]
        return self.maps[0], torch.tensor(x.shape[2:])


def test_nothing_of_another_call_passes_for_a_result():
    """The sides look like one value for each image of the bundle's batch."""
    module = Noting()
    module(images())
    noting = accelerate(module, size=16, batch=2)
    assert_close(noting(images(2, (16, 16))), module(images(2, (16, 16))))
    assert (hasattr(noting, "scale"), hasattr(noting, "maps")) == (True, False)
    with pytest.raises(InputError, match="batch is 4"):
        noting(images(4, (16, 16)))


def test_what_cannot_stand_in_is_refused_at_once(stem):
    hooked = Stem()
    hooked.layer.register_forward_hook(lambda *_: None)
    for module, options, cause in (
        ("folder", {}, "nn.Module"),
        (stem, {}, "accelerated already"),
        (hooked, {}, "forward hook"),
        (Stem(), {"outputs": "features"}, "Remove outputs"),
        (Stem(), {"sise": 32}, "no option 'sise'"),
    ):
        with pytest.raises(InputError, match=cause):
            swin_deploy.accelerate(module, **options)


@pytest.mark.thorough
@torch.no_grad()
def test_the_features_of_timm():
    options = {"img_size": 32, "window_size": 4, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]}
    model = randomised(timm.create_model("swin_tiny_patch4_window7_224", features_only=True, out_indices=2, **options))
    fast, x = accelerate(model, batch=2), images(5, (32, 32))
    assert fast.feature_info.channels() == [8, 16]
    assert type(fast(x)) is list
    assert_close(fast(x), model(x))
    assert_close(torch.compile(nn.Sequential(nn.ReLU(), fast), backend="eager")(x), model(x.relu()))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("build", "path"),
    [
        (networks.upernet, "backbone"),
        (networks.mask2former, "model.pixel_level_module.encoder"),
        (networks.grounding_dino, "model.backbone.conv_encoder.model"),
    ],
)
@torch.no_grad()
def test_a_backbone_of_transformers(build, path):
    model, x = networks.seeded(build), images(1, (135, 130))
    inputs = networks.PROMPT if build is networks.grounding_dino else {}
    wanted = model(x, **inputs)[0]
    model.set_submodule(path, accelerate(model.get_submodule(path), size="128:128:136"))
    torch.testing.assert_close(model(x, **inputs)[0], wanted, atol=1e-3, rtol=1e-3)
    model.get_submodule(path).out_features = ["stage1"]
    with pytest.raises(InputError, match="other settings"):
        model(x, **inputs)
