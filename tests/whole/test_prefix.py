"""A reference that follows a graph's selections replays what precedes them, and gives what a whole pass gives."""

import numpy as np
import pytest
import torch
from torch import nn

from swin_deploy.making.loading import load_model
from swin_deploy.making.pipeline.request import parse_request
from tests.models import noise

SIZE = (12, 12)


class Picker(nn.Module):
    """`norm` is called both before and after the selection."""

    def __init__(self, leaves_a_note):
        super().__init__()
        self.leaves_a_note = leaves_a_note
        self.norm = nn.GroupNorm(1, 4)
        self.encoder = nn.Sequential(nn.Conv2d(3, 4, 3), self.norm, nn.Conv2d(4, 4, 1))
        self.note = 0.0
        if leaves_a_note:
            self.encoder[0].register_forward_hook(lambda _, __, y: setattr(self, "note", y.mean()))

    def forward(self, image):
        x = self.encoder(image).flatten(2)
        picked = x.gather(2, x.sum(1, keepdim=True).topk(5).indices.expand(-1, 4, -1))
        return self.norm(picked) + self.note


def reference_of(module):
    request = parse_request({"outputs": "model", "size": SIZE, "mean": 0.5, "std": 0.5})
    model = load_model(module, request.graph, request.overrides, request.recipe, None)
    return lambda: model.make_reference(None, "cpu"), model.selections


@pytest.mark.parametrize("leaves_a_note", [False, True])
def test_a_replay_gives_what_a_whole_pass_gives(leaves_a_note, monkeypatch):
    torch.manual_seed(0)
    fresh, (selection,) = reference_of(Picker(leaves_a_note).eval())
    reference = fresh()
    convolutions = []
    convolve = nn.Conv2d.forward
    monkeypatch.setattr(nn.Conv2d, "forward", lambda layer, x: convolutions.append(layer) or convolve(layer, x))
    random = np.random.default_rng(0)
    for image in noise(SIZE, 4)[:, None]:
        given = [{selection: random.normal(size=(1, 1, 100)).astype(np.float32)} for _ in range(3)]
        expected = [fresh().following(image, scores) for scores in given]
        convolutions.clear()
        reference(image)
        np.testing.assert_equal([reference.following(image, scores) for scores in given], expected)
    assert len(convolutions) == 2 * (4 if leaves_a_note else 1)


def test_tuning_replays_each_of_its_images_again_and_again(monkeypatch):
    fresh, (selection,) = reference_of(Picker(leaves_a_note=False).eval())
    reference = fresh()
    images = noise(SIZE, 3)[:, None]
    scores = {selection: np.random.default_rng(0).normal(size=(1, 1, 100)).astype(np.float32)}
    expected = [fresh().following(image, scores) for image in images]
    for image in images:
        reference(image)
    monkeypatch.delattr(nn.Conv2d, "forward")
    np.testing.assert_equal([reference.following(image, scores) for image in images], expected)
