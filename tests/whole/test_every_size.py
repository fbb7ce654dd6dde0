"""A bundle gives what eager PyTorch gives at every size, length and batch of its range, and not only at the gate's."""

import itertools
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock
from transformers.models.swin.modeling_swin import SwinLayer

import swin_deploy
from swin_deploy import InputError
from swin_deploy.making.options import GraphOptions, Overrides
from swin_deploy.making.whole.loader import survey_module
from swin_deploy.support.sqnr import sqnr
from tests.models import hf_swin, noise, randomised
from tests.whole.tiny import Tiny, export

WIDTH = 8


class Step(nn.Module):
    """`function(planes, words, mask, *layers)`, which gives planes."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, planes, words, mask):
        return self.function(planes, words, mask, *self.layers)


def plain(function, *layers):
    return Step(lambda planes, words, mask, *own: function(planes, *own), *layers)


def layer(module):
    return plain(lambda planes, own: own(planes), module)


def on_tokens(function, *layers):
    def step(planes, words, mask, *own):
        tokens = function(planes.flatten(2).transpose(1, 2), words, mask, *own)
        return planes + tokens.transpose(1, 2).reshape(planes.shape)

    return Step(step, *layers)


def resize(factor, mode, **settings):
    return layer(nn.Upsample(scale_factor=factor, mode=mode, **settings))


def cross_attention(tokens, words, mask, attention):
    words = words.transpose(0, 1)
    return attention(tokens.transpose(0, 1), words, words, mask == 0, need_weights=False)[0].transpose(0, 1)


def weighed_attention(tokens, words, mask, attention):
    mixed, weights = attention(tokens, tokens, tokens)
    return mixed + weights.mean(2, keepdim=True)


def masked_rows(tokens, words, mask, as_floats):
    allowed = (mask[:, :, None] * mask[:, None])[:, None]
    words = words[:, None]
    mixed = F.scaled_dot_product_attention(words, words, words, allowed.float().log() if as_floats else allowed > 0)
    return tokens + mixed.mean(2)


def encoded_words(tokens, words, mask, encoder):
    return tokens + encoder(words, src_key_padding_mask=mask == 0).mean(1, keepdim=True)


def decoded(tokens, words, mask, decoder):
    return decoder(tokens, words, nn.Transformer.generate_square_subsequent_mask(tokens.shape[1]))


def transformer(kind):
    return kind(WIDTH, 2, 16, batch_first=True)


def resizings():
    return [
        resize(1.4, "bilinear"),
        resize((0.7, 1.3), "bilinear", align_corners=True),
        resize((1.05, 0.6), "bicubic"),
        resize((1.2, 0.6), "nearest"),
        resize((2.1, 0.7), "nearest-exact"),
        resize(0.7, "area"),
        resize(1.4, "nearest", recompute_scale_factor=True),
        plain(lambda x: F.interpolate(x, scale_factor=11 / x.shape[2], mode="bilinear")),
    ]


def attentions():
    return [
        on_tokens(cross_attention, nn.MultiheadAttention(WIDTH, 2)),
        on_tokens(weighed_attention, nn.MultiheadAttention(WIDTH, 2, batch_first=True)),
        on_tokens(partial(masked_rows, as_floats=True)),
        on_tokens(partial(masked_rows, as_floats=False)),
        on_tokens(lambda tokens, words, mask, own: own(tokens), transformer(nn.TransformerEncoderLayer)),
        on_tokens(encoded_words, nn.TransformerEncoder(transformer(nn.TransformerEncoderLayer), 1)),
        on_tokens(decoded, nn.TransformerDecoder(transformer(nn.TransformerDecoderLayer), 1)),
    ]


def others():
    return [
        layer(nn.Conv2d(WIDTH, WIDTH, 3, padding="same", dilation=2)),
        layer(nn.Conv2d(WIDTH, WIDTH, (2, 4), padding="same", dilation=(3, 1))),
        layer(nn.GroupNorm(2, WIDTH)),
        layer(nn.InstanceNorm2d(WIDTH, eps=0.01)),
        layer(nn.AdaptiveAvgPool2d((5, None))),
        layer(nn.AvgPool2d(3, 1, 1, count_include_pad=False, divisor_override=5)),
        plain(lambda x: F.layer_norm(x, x.shape[1:])),
        plain(lambda x: F.avg_pool2d(F.pad(x, (0, 1, 0, 1)), 2, ceil_mode=True)),
        plain(lambda x: x.roll((9, -x.shape[3] // 2), (2, 3))),
        plain(lambda x: x + x.narrow(2, -1, 1) * (round(x.shape[3] * 0.7) % 3)),
        plain(lambda x: x + torch.arange(0, 1, 1 / x.shape[2]).mean() + torch.atan2(x * 0, 0 * x.abs() - 1).abs()),
    ]


class Composed(nn.Module):
    """Each output is a chain of steps."""

    def __init__(self, chains):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 1)
        self.embedding = nn.Embedding(5, WIDTH)
        self.chains = nn.ModuleList(map(nn.ModuleList, chains))
        randomised(self)

    def forward(self, image, tokens, mask):
        outputs = {}
        for number, chain in enumerate(self.chains):
            planes = self.stem(image)
            for step in chain:
                planes = step(planes, self.embedding(tokens), mask)
            outputs[f"chain_{number}"] = planes
        return outputs


def prompt(rows, length):
    """The last token of each row is padding, and so is all of a third row."""
    mask = np.ones((rows, length), np.int64)
    mask[:, -1] = mask[2:] = 0
    return {"tokens": np.arange(rows * length).reshape(rows, length) % 5, "mask": mask}


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=[pytest.mark.slow, pytest.mark.thorough])])
def test_composed_layers_are_pytorchs_at_every_size_and_length(seed, tmp_path):
    """Every step is in one chain. The seed says which it meets."""
    choose = random.Random(seed)
    kinds = [choose.sample(steps, len(steps)) for steps in (resizings(), attentions(), others())]
    chains = [[step for step in steps if step] for steps in itertools.zip_longest(*kinds)]
    model = Composed(choose.sample(chain, len(chain)) for chain in chains)
    options = {"example_inputs": prompt(1, 4), "input_lengths": "tokens=2:6", "batch": "1:2:3"}
    runner = swin_deploy.load(export(model, tmp_path, size="5:9:15", **options), threads=1)
    for number, size in enumerate(itertools.product(range(5, 16), repeat=2)):
        rows = 1 + number % 3
        image = noise(size, rows)
        inputs = prompt(rows, 2 + number % 5)
        outputs = runner.run(image, **inputs)
        with torch.no_grad():
            expected = model(*map(torch.from_numpy, (image, *inputs.values())))
        for name, y in expected.items():
            np.testing.assert_allclose(outputs[name], y, rtol=1e-3, atol=1e-3, err_msg=f"{name} at {size}")


@pytest.mark.slow
def test_a_factor_that_float32_rounds_up_and_a_fused_masked_row_at_one_size(tmp_path):
    class Model(nn.Module):
        def forward(self, image, mask):
            tokens = image[:, :1, :12, :12]
            outputs = {mode: F.interpolate(image, None, 1.4, mode) for mode in ("nearest", "bilinear", "area")}
            return outputs | {"attended": F.scaled_dot_product_attention(tokens, tokens, tokens, mask)}

    mask = np.ones((1, 1, 12, 12), bool)
    bundle = export(Model(), tmp_path, size=45, example_inputs={"mask": mask.copy()})
    assert "plain attention" in {part.kind for part in bundle.manifest.found_parts}
    mask[:, :, 8:] = False
    image = noise((45, 45), 1)
    for kernels in (True, False):
        outputs = swin_deploy.load(bundle, kernels=kernels).run(image, mask=mask)
        for name, y in Model()(torch.from_numpy(image), torch.from_numpy(mask)).items():
            np.testing.assert_allclose(outputs[name], y, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_norms_keep_their_digits_over_a_large_map(tmp_path):
    class Model(nn.Module):
        def forward(self, image):
            x = image + 3
            return F.group_norm(x, 1), F.instance_norm(x), F.layer_norm(x, x.shape[1:])

    image = noise((1100, 1100), 1)
    outputs = swin_deploy.load(export(Model(), tmp_path, size="16:32:1100"), kernels=False).run(image)
    for found, y in zip(outputs.values(), Model()(torch.from_numpy(image).double()), strict=True):
        assert sqnr(y.numpy(), found) > 100


SPECIAL = {
    "shape": (lambda x, y: x.shape[1:3] == (11, 7), (44, 28), 1),
    "number": (lambda x, y: int(y.size(1)) * y.size(2) == 77, (28, 44), 1),
    "lookup": (lambda x, y: x.shape[2] in {11}, (24, 44), 1),
    "batch": (lambda x, y: len(x) == 7, (32, 32), 7),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", SPECIAL)
def test_a_block_that_treats_one_size_specially_is_guarded(case, tmp_path):
    is_special, size, rows = SPECIAL[case]

    class Special(SwinTransformerBlock):
        def forward(self, x):
            y = super().forward(x)
            return y * (0.5 if is_special(x, y) else 1)

    model = Tiny()
    model.block.__class__ = Special
    options = {"batch": "1:2:8"} if case == "batch" else {"size": "24:32:64"}
    with pytest.raises(InputError, match=r"line \d+ of test_every_size.py"):
        swin_deploy.load(export(model, tmp_path, **options)).run(noise(size, rows))


@pytest.mark.slow
def test_a_block_whose_branches_agree_is_still_replaced(tmp_path):
    class Cached(SwinTransformerBlock):
        def forward(self, x):
            if x.shape[1:3] == (11, 7) or math.ceil(x.shape[1] / 4) * 4 > int(x.shape[1]):
                x = x.contiguous()
            return super().forward(x)

    model = Tiny()
    model.block.__class__ = Cached
    assert [part.values != () for part in export(model, tmp_path, size="24:32:64").manifest.whole.parts] == [True]


def test_an_assertion_on_a_size_holds_in_the_graph(tmp_path):
    def finish(self, image, scores):
        assert image.shape[2] != 29
        assert image.shape[3] != 32 or image.shape[2] > 0
        return scores.mean((1, 2))

    runner = swin_deploy.load(export(Tiny(finish), tmp_path, size="24:32:48"))
    runner.run(noise((30, 29), 1))
    with pytest.raises(InputError, match=r"line \d+ of test_every_size.py"):
        runner.run(noise((29, 30), 1))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int8s_standard_operators_keep_what_is_not_finite_within_its_image(value, bundles):
    runner = swin_deploy.load(bundles("int8", batch="1:2:4"), kernels=False)
    image = noise((32, 32), 2)
    clean = runner.run(image)["logits"]
    image[0, 0, 3, 3] = value
    logits = runner.run(image)["logits"]
    assert np.isnan(logits[0]).all()
    np.testing.assert_array_equal(logits[1], clean[1])


@pytest.mark.thorough
def test_a_block_of_tokens_in_a_later_stage_is_tried_at_its_special_size():
    class Special(SwinLayer):
        def forward(self, tokens, sides, *args, **kwargs):
            y, *rest = super().forward(tokens, sides, *args, **kwargs)
            return (2 * y if sides[0] == 9 and sides[1] == 7 else y, *rest)

    model = hf_swin(1, size=32, window=4, embed_dim=8, depths=[1, 2], num_heads=[1, 1]).swin
    model.encoder.layers[1].blocks[1].__class__ = Special
    options = GraphOptions.take({"size": "32:48:96", "outputs": "model"})
    assert survey_module(model, options, Overrides.take({})).survey.unreplaced == {"encoder.layers.1.blocks.1"}
