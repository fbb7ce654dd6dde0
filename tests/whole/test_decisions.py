"""A trace never fixes a decision: it is refused with its line, or the graph follows it, or the graph guards it."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock

import swin_deploy
from swin_deploy import GateError, InputError
from tests.models import noise, randomised
from tests.whole.tiny import Tiny, assert_right, export


def bright(image, scores):
    """The rows of scores for very bright patches. The synthetic images have none."""
    return scores.flatten(0, 2)[F.avg_pool2d(image, 4).amin(1).flatten() > 2.1]


def caught_assertion(self, image, scores):
    try:
        assert image.mean() < 2
    except AssertionError:
        return -scores
    return scores


def loop_over_detections(self, image, scores):
    return scores + sum(row.sum() for row in bright(image, scores))


def largest_or_zero(select):
    def finish(self, image, scores):
        try:
            return scores + select(image, scores).max(0).values
        except IndexError:
            return scores

    return finish


ESCAPES = {
    "len": lambda self, image, scores: scores if len(bright(image, scores)) == 0 else -scores,
    "shape": lambda self, image, scores: scores if bright(image, scores).shape[0] == 0 else -scores,
    "numel": lambda self, image, scores: -scores if bright(image, scores).numel() else scores,
    "slice by a count": lambda self, image, scores: scores * (1 + len(scores[0, : (image > 2.2).sum()])),
    "loop": loop_over_detections,
    "in": lambda self, image, scores: -scores if True in (image > 9) else scores,
    "is_nonzero": lambda self, image, scores: -scores if torch.is_nonzero(image.mean() > 2) else scores,
    "text": lambda self, image, scores: scores * float(f"{image.mean().clamp(min=2):.2f}"),
    "numpy": lambda self, image, scores: scores * max(np.asarray(image).mean(), 2),
    "math": lambda self, image, scores: scores * math.ceil(image.mean().abs() / 2),
    "a plain number": lambda self, image, scores: F.layer_norm(scores, [4], eps=image.mean().clamp(min=2)),
    "caught assertion": caught_assertion,
    "torch.numel": lambda self, image, scores: scores if torch.numel(bright(image, scores)) == 0 else -scores,
    "rank after squeeze": lambda self, image, scores: scores * bright(image, scores).squeeze().dim(),
    "number of chunks": lambda self, image, scores: scores * len(bright(image, scores).chunk(2)),
    "same size": lambda self, image, scores: scores * (1 + bright(image, scores).is_same_size(scores[0, 0, :0])),
    "caught on no detection": largest_or_zero(bright),
    "caught on a later image": largest_or_zero(lambda image, scores: bright(-image + 3, scores)),
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_decision_on_the_images_content_is_refused_with_its_line(name, tmp_path):
    with pytest.raises(InputError, match=r"cannot be traced \(line \d+ of test_decisions.py (takes|fails)"):
        export(Tiny(ESCAPES[name]), tmp_path)


def asserting(self, image, scores):
    assert image.isfinite().all()
    if scores.isnan().any():
        message = "no scores"
        raise ValueError(message)
    return scores


def stand_ins(self, image, scores):
    return {
        "cummax": scores.cummax(1).values,
        "eye": scores @ torch.eye(4, requires_grad=False),
        "linspace": scores * torch.linspace(0, 1, 4, requires_grad=False),
        "unflatten": torch.unflatten(input=scores, dim=3, sizes=(2, 2)),
        "isin": scores + torch.isin(2, torch.arange(3)),
        "true": scores + True,
        "float64": F.adaptive_avg_pool2d(scores.double(), (3, 3)).float(),
        "area": F.interpolate(scores, (3, 3), mode="area"),
    }


def floor_divisions(self, image, scores):
    height = image.shape[2]
    numbers = torch.arange(-4, 4)[:, None] + (scores > 100).long()
    in_place = numbers.clone()
    in_place //= 3
    return {
        "size": scores * -(-(height + 1) // 4),
        "integers": numbers // 3,
        "reflected": 7 // (numbers - 9),
        "in place": in_place,
        "floats": (numbers + 0.25) // 1.5,
    }


def writing_through(alias):
    def finish(self, image, scores):
        levels = image.mean((2, 3))[:, None]
        earlier = levels[:, 0, 1:]
        alias(levels).clamp_(max=0.1)
        return {"levels": levels, "earlier view": earlier * scores.mean()}

    return finish


def scratch_buffer(self, image, scores):
    self.scratch = getattr(self, "scratch", torch.zeros(1, 8, 8, 4))
    self.scratch[:] = scores
    return 2 * self.scratch


def _division(x: torch.Tensor):
    return (10 * x).long() // 3


with warnings.catch_warnings(action="ignore"):
    scripted_division = torch.jit.script(_division)


FOLLOWED = {
    "write through a view": writing_through(lambda x: x.view(-1)),
    "write through data": writing_through(lambda x: x.data),
    "write through a piece": writing_through(lambda x: x.unbind(-1)[1]),
    "write through an index": writing_through(lambda x: x[0].T[1:]),
    "scratch buffer": scratch_buffer,
    "scripted division": lambda self, image, scores: {"y": scores, "levels": scripted_division(image.amin((2, 3)))},
    "asarray": lambda self, image, scores: scores * torch.asarray([image.mean().clamp(min=2)]),
    "padded with NaN": lambda self, image, scores: F.pad(scores, (0, 1), value=math.nan),
    "three scales": lambda self, image, _: sum(self.features(F.avg_pool2d(image, k)).mean((1, 2)) for k in (1, 2, 4)),
    "data": lambda self, image, scores: scores * image.data.mean().clamp(min=2),
    "tensor of values": lambda self, image, scores: scores * torch.tensor([image.mean().clamp(min=2)]),
    "tensor of a tensor": lambda self, image, scores: scores * torch.tensor(image.mean().clamp(min=2)),
    "detections": lambda self, image, scores: {"all": scores, "kept": bright(image, scores)},
    "width of detections": lambda self, image, scores: scores * (2 if bright(image, scores).shape[1] == 4 else 1),
    "assertions": asserting,
    "stand-ins": stand_ins,
    "floor division": floor_divisions,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", FOLLOWED)
def test_what_a_graph_can_follow_is_exported(name, tmp_path):
    assert_right(export(Tiny(FOLLOWED[name]), tmp_path), lambda: Tiny(FOLLOWED[name]))


@pytest.mark.slow
def test_floor_division_of_a_size_in_a_range(tmp_path):
    def build():
        return Tiny(lambda self, image, scores: scores * -(-image.shape[2] // 5))

    assert_right(export(build(), tmp_path, size="20:32:40"), build, size=(26, 33))


def test_a_branch_at_the_largest_batch_is_found(tmp_path):
    with pytest.raises(InputError, match=r"Python value in the model \(line \d+ of test_decisions.py"):
        export(Tiny(lambda self, image, scores: scores * (2 if len(image) > 20 else 1)), tmp_path, batch="1:2:32")


def test_a_size_that_is_looked_up_in_a_set_is_seen(tmp_path):
    with pytest.raises(InputError, match="a size becomes a Python value"):
        export(Tiny(lambda self, image, scores: scores * (1 + (image.shape[2] in {37, 38}))), tmp_path, size="20:32:40")


def test_a_hook_that_only_bright_images_need_is_not_lost_silently(tmp_path):
    model = Tiny(lambda self, image, scores: scores + (image.mean() > 2) * self.kept.get("mlp", scores)[..., :4])
    model.kept = {}
    model.block.mlp.register_forward_hook(lambda _, args, output: model.kept.update(mlp=output))
    with pytest.raises(GateError, match="extreme images"):
        export(model, tmp_path)


def test_a_node_that_the_exporter_gets_wrong_is_named(tmp_path):
    with pytest.raises(InputError, match=r"invalid node.*OneHot"):
        export(Tiny(lambda self, image, scores: F.one_hot(scores.argmax(-1).clamp(max=0))), tmp_path)


@pytest.mark.slow
def test_a_guard_fails_even_where_the_output_is_empty(tmp_path):
    def finish(self, image, scores):
        return {"kept": bright(image, scores) * (2 if image.shape[2] == 38 else 1), "scores": scores}

    bundle = export(Tiny(finish), tmp_path, size="20:32:40")
    assert 38 not in {height for height, _ in bundle.manifest.signature.trials}
    with pytest.raises(InputError, match=r"line \d+ of test_decisions.py"):
        swin_deploy.load(bundle).run(0 * noise((38, 32), 1))


MIXING = {
    "scaled by the extremes": lambda self, image, scores: (scores - scores.min()) / (scores.max() - scores.min()),
    "divided by the count": lambda self, image, scores: scores / scores.shape[0],
    "two rows on": lambda self, image, scores: scores + scores.roll(2, 0),
    "only beside a bright image": lambda self, image, scores: scores / image.mean((1, 2, 3)).max().clamp(min=1.5),
    "under a large offset": lambda self, image, scores: 5000 + scores - scores.mean(0),
    "by position": lambda self, image, scores: scores + torch.arange(scores.shape[0])[:, None, None, None],
}


@pytest.mark.parametrize(("name", "batch"), [*((name, "1:2:8") for name in MIXING), ("scaled by the extremes", 4)])
def test_a_model_that_mixes_images_is_refused_a_batch(name, batch, tmp_path):
    with pytest.raises(InputError, match=r"mixes the images.*--mixes-images"):
        export(Tiny(MIXING[name]), tmp_path, batch=batch)


def test_mixing_that_is_meant(tmp_path):
    model = Tiny(MIXING["scaled by the extremes"])
    bundle = export(model, tmp_path, batch="1:2:4", mixes_images=True)
    x = noise((32, 32), 3)
    with torch.no_grad():
        np.testing.assert_allclose(swin_deploy.load(bundle).run(x)["output"], model(torch.from_numpy(x)), atol=1e-5)
    assert swin_deploy.verify(bundle).passed


class ZeroShot(Tiny):
    def forward(self, image, classes):
        return (self.features(image).mean((1, 2)) @ classes.T).logsumexp(-1, keepdim=True)


def test_class_embeddings_are_not_taken_for_a_row_an_image(tmp_path):
    classes = np.random.RandomState(0).standard_normal((8, 16)).astype("float32")
    bundle = export(ZeroShot(), tmp_path, batch="1:8:12", example_inputs={"classes": classes})
    assert "classes is shared by the whole batch (--per-image-inputs)" in bundle.manifest.source.guesses
    assert_right(bundle, ZeroShot, classes=classes)


def test_the_flag_overrides_the_guess(tmp_path):
    options = {"batch": "1:2:4", "example_inputs": {"classes": np.ones((1, 16), "float32")}}
    with pytest.raises(InputError, match="--per-image-inputs"):
        export(ZeroShot(), tmp_path, **options)
    bundle = export(ZeroShot(), tmp_path, per_image_inputs="none", **options)
    assert not any("--per-image-inputs" in guess for guess in bundle.manifest.source.guesses)
    assert_right(bundle, ZeroShot, **options["example_inputs"])
    with pytest.raises(InputError, match="names klasses"):
        export(ZeroShot(), tmp_path, per_image_inputs="klasses", **options)


class Clamping(SwinTransformerBlock):
    def forward(self, x):
        return super().forward(x).clamp(-30, 30)


class ClampedGelu(nn.GELU):
    def forward(self, x):
        return super().forward(x).clamp(max=10)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "kind"), [("block", Clamping), ("block.mlp.1", ClampedGelu)])
def test_a_block_that_differs_only_on_large_values_stays_traced(path, kind, tmp_path):
    model = Tiny()
    model.get_submodule(path).__class__ = kind
    assert "differs from ours on large" in export(model, tmp_path).manifest.whole.summary[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "least"), [("fp32", 80), ("fp16", 35), ("int8", 20)])
def test_blocks_may_differ_in_epsilon(precision, least, tmp_path):
    def build():
        model = Tiny()
        other = SwinTransformerBlock(16, 2, [4, 4], [2, 2], norm_layer=lambda width: nn.LayerNorm(width, eps=0.5))
        model.block = randomised(nn.Sequential(model.block, other))
        return model

    bundle = export(build(), tmp_path, precision=precision)
    assert bundle.manifest.whole.summary[0].startswith("Replaced 2 of 2")
    assert_right(bundle, build, least=least)
