"""Adding a kind of part means adding one file."""

import sys

import pytest

import swin_deploy
from swin_deploy.making.parts import kinds
from tests.whole.tiny import Tiny, assert_right, export

LINEAR = """
from dataclasses import dataclass

from torch import nn

from swin_deploy.making.parts.from_module.modules import weights_of
from swin_deploy.making.parts.from_module.submodule import Submodule, SubmodulePart


@dataclass(frozen=True, eq=False, kw_only=True)
class Projection(SubmodulePart):
    @property
    def layers(self):
        return (self.of.linear("layer"),)

    def kernel(self, inputs):
        return None

    def write(self, g, inputs, linears):
        return linears.linear(g, inputs["x"], self.layers[0])

    def compute(self, inputs, rounding):
        return rounding.linear(inputs["x"], self.layers[0])


@dataclass(frozen=True, eq=False)
class LoneLinear(Submodule):
    kind = "linear"

    @property
    def parts(self):
        return (Projection(name=self.name, of=self),)

    @property
    def widths(self):
        return self.weights["layer.weight"].shape[::-1]

    @classmethod
    def from_module(cls, name, module):
        return cls(name, weights_of("layer", module), (0, 0)) if isinstance(module, nn.Linear) else None
"""

SQUASH = """
from dataclasses import dataclass

import torch

from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.from_graph.editor import Finder


@dataclass(frozen=True, eq=False, kw_only=True)
class Squash(Part):
    kind = "squash"

    def kernel(self, inputs):
        return None

    def write(self, g, inputs, linears):
        return g.op("Tanh", inputs["x"])

    def compute(self, inputs, rounding):
        return torch.tanh(inputs["x"])


def find(editor):
    for node in editor.nodes("Tanh"):
        (x,), (y,) = node.inputs, node.outputs
        editor.replace(y, editor.add_part(Squash(name="squash"), {"x": x}, editor.shape(y)))


FINDER = Finder("rest", find)
"""


def add_file(name, text, folder, monkeypatch):
    (folder / f"{name}.py").write_text(text)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(folder)])
    monkeypatch.delitem(sys.modules, f"{kinds.__name__}.{name}", raising=False)


def test_a_file_with_a_finder_is_found_in_the_graph_and_checked(tmp_path, monkeypatch):
    add_file("squash", SQUASH, tmp_path, monkeypatch)
    bundle = export(Tiny(lambda self, image, scores: scores.tanh()), tmp_path)
    assert "squash" in [part.kind for part in bundle.manifest.plan]
    assert "squash" in next(stage for stage in bundle.manifest.parity.stages if stage.check == "blocks").outputs


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "least"), [("fp32", 80), ("int8", 20)])
def test_a_file_in_the_folder_is_matched_written_planned_and_checked(precision, least, tmp_path, monkeypatch):
    add_file("lone_linear", LINEAR, tmp_path, monkeypatch)
    bundle = export(Tiny(), tmp_path, precision=precision, batch="1:2:3")
    planned = [(part.name, part.kind, part.arithmetic) for part in bundle.manifest.plan if not part.in_trace]
    assert planned == [("block", "block", precision), ("head", "linear", precision)]
    report = swin_deploy.verify(bundle, model=Tiny(), layers=True)
    assert "head" in next(stage for stage in report.stages if stage.check == "blocks").outputs
    assert [block.name for block in report.blocks] == ["block", "head", "outputs"]
    assert_right(bundle, Tiny, least=least)
