"""The reference is the user's very module, and an export leaves it as it was."""

import json
from collections import Counter, deque

import numpy as np
import peft
import pytest
import torch
from torch import nn

import swin_deploy
from swin_deploy import GateError, InputError
from swin_deploy.making.options import Overrides
from swin_deploy.making.sources import adapters
from swin_deploy.making.sources.borrowing import Borrowed
from swin_deploy.making.whole.opening.modules import load_module, weight_hashes
from tests import networks
from tests.networks import seeded
from tests.whole.tiny import Tiny, assert_right, export

KEPT = {}


def with_hook(path, store):
    """A model that reads what a hook has kept, and that has been run once."""

    def build():
        model = Tiny(lambda self, image, scores: scores.mean((1, 2)) + store(self)["kept"].mean((1, 2))[:, :4])
        model.own = {}
        model.get_submodule(path).register_forward_hook(lambda _, args, output: store(model).update(kept=output))
        with torch.no_grad():
            model(torch.ones(1, 3, 32, 32))
        return model

    return build


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "store", "replaced"),
    [("block", lambda model: model.own, 1), ("block", lambda _: KEPT, 1), ("block.mlp", lambda model: model.own, 0)],
)
def test_a_hook_that_is_a_closure(path, store, replaced, tmp_path):
    model = with_hook(path, store)()
    kept = store(model)["kept"]
    bundle = export(model, tmp_path)
    assert store(model)["kept"] is kept
    assert bundle.manifest.whole.summary[0].startswith(f"Replaced {replaced} of 1")
    assert_right(bundle, with_hook(path, store))


def test_a_borrowed_module_is_given_back_as_it_came():
    class Restless(Tiny):
        def train(self, mode=True):
            self.switches = getattr(self, "switches", 0) + 1
            return super().train(mode)

        def forward(self, image):
            self.calls += 1
            self.history.append(image)
            self.seen += 1
            self.cache = image
            self.classes["cat"] += 1
            self.exact.data.clamp_(max=0)
            return super().forward(image)

    model = Restless().half().train()
    model.calls = 0
    model.history = []
    model.classes = Counter(cat=3)
    model.exact = nn.Parameter(torch.ones(2))
    model.register_buffer("seen", torch.zeros(1))
    before = dict(vars(model))
    with Borrowed(model).lent() as lent:
        assert not lent.block.training
        assert lent(torch.ones(1, 3, 32, 32)).dtype == torch.float32
    assert vars(model) == before
    assert (model.classes, model.exact.tolist()) == ({"cat": 3}, [1, 1])
    assert (model.history, model.seen.item(), model.head.weight.dtype, model.block.training) == (
        [],
        0,
        torch.half,
        True,
    )


def running_mean(self, image, scores):
    now = scores.mean((1, 2))
    self.last = (now + getattr(self, "last", now)) / 2
    return {"scores": self.last, "best": self.last.argmax(-1)}


def first_image_as_background(self, image, scores):
    self.background = getattr(self, "background", scores)
    return scores + (self.background > 100)


def warming_up(self, image, scores):
    self.calls = getattr(self, "calls", 0) + 1
    return scores * (2 if self.calls > 500 else 1)


def every_tenth_call(self, image, scores):
    self.calls = getattr(self, "calls", 0) + 1
    return scores * (2 if self.calls % 10 == 0 else 1)


def counting_in_a_tensor(self, image, scores):
    self.calls = getattr(self, "calls", torch.zeros(())) + 1
    return torch.where(self.calls > 10, -scores, scores)


def delayed_frames(self, image, scores):
    self.frames = getattr(self, "frames", deque(maxlen=8))
    self.frames.append(scores)
    return scores - self.frames[0] if len(self.frames) == 8 else scores


@pytest.mark.parametrize(
    ("finish", "cause"),
    [
        (running_mean, r"keeps state.* line \d+ of test_reference.py reads"),
        (first_image_as_background, "keeps state"),
        (counting_in_a_tensor, "depends on `calls`"),
        (delayed_frames, "keeps state"),
        (warming_up, "depends on `calls`"),
        (every_tenth_call, "depends on `calls`"),
        (lambda self, image, scores: nn.functional.dropout(scores, 0.5), "randomness, such as"),
    ],
)
def test_a_result_that_depends_on_more_than_the_image_is_refused(finish, cause, tmp_path):
    model = Tiny(finish)
    before = set(vars(model))
    with pytest.raises(GateError, match=cause) as caught:
        export(model, tmp_path)
    assert ("random" in str(caught.value)) == ("random" in cause)
    assert set(vars(model)) == before


def test_a_counter_that_nothing_reads_does_no_harm(tmp_path):
    def counting(self, image, scores):
        self.calls = getattr(self, "calls", 0) + 1
        return scores

    assert_right(export(Tiny(counting), tmp_path), lambda: Tiny(counting))


@pytest.mark.slow
def test_a_wrong_merge_of_adapters_fails_though_the_model_has_an_argmax(tmp_path, monkeypatch):
    def build():
        model = Tiny(lambda self, image, scores: {"best": scores.argmax(-1), "top": scores * (scores > 0)})
        return networks.randomised(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["stem", "head"])))

    assert_right(export(build(), tmp_path), build)
    merged_module = adapters.merged_module

    def merged_wrongly(module):
        merged = merged_module(module)
        merged.head.weight.data *= 1.0005
        return merged

    monkeypatch.setattr(adapters, "merged_module", merged_wrongly)
    with pytest.raises(GateError, match="Parity failed"):
        export(build(), tmp_path)


def test_adapters_stay_unmerged_where_a_copy_would_miss_a_hook(tmp_path):
    def build():
        model = with_hook("block", lambda model: model.own)()
        return networks.randomised(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["head"])))

    assert_right(export(build(), tmp_path), build)


@pytest.mark.slow
def test_a_compiled_submodule(tmp_path):
    model = Tiny()
    model.block = torch.compile(model.block, backend="eager")
    assert_right(export(model, tmp_path), Tiny)


def test_a_config_that_names_an_attention_kernel_is_refused(tmp_path):
    seeded(networks.donut).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    with pytest.raises(InputError, match="attention kernel someone/kernel"):
        load_module(tmp_path, Overrides.take({}))


def test_the_hash_covers_buffers(tmp_path):
    def build(mean):
        model = Tiny(lambda self, image, scores: self.norm(scores.mean((1, 2))))
        model.norm = nn.BatchNorm1d(4).eval()
        model.norm.running_mean += mean
        return model

    assert weight_hashes(build(0))[0] != weight_hashes(build(1))[0]
    bundle = export(build(0), tmp_path)
    assert swin_deploy.verify(bundle, model=build(0)).passed
    with pytest.raises(InputError, match="other weights"):
        swin_deploy.verify(bundle, model=build(1))


def test_calibration_leaves_no_gradients(photos, tmp_path):
    model = Tiny()
    export(model, tmp_path, backend="tensorrt", engine="none", precision="int8", calibration_data=photos / "0")
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_failure_of_the_forward_pass_names_its_line(tmp_path):
    with pytest.raises(InputError, match=r"fails at line \d+ of test_reference.py on a batch of 1 at 32x32"):
        export(Tiny(lambda self, image, scores: scores @ torch.from_numpy(np.ones((5, 5), "float32"))), tmp_path)
