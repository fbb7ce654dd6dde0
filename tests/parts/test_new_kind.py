"""Adding a kind of part means adding one file."""

import sys

import pytest

import swin_deploy
from swin_deploy.making.parts import kinds
from tests.whole.tiny import Tiny, assert_right, export

LINEAR = """
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from swin_deploy.parts.base import Part, Step
from swin_deploy.parts.modules import weights_of


@dataclass(frozen=True, eq=False)
class LoneLinear(Part):
    kind = "linear"

    @cached_property
    def steps(self):
        return (Step("linear", (self.linear("layer"),)),)

    @property
    def widths(self):
        return self.weights["layer.weight"].shape[::-1]

    @classmethod
    def from_module(cls, name, module):
        return cls(name, weights_of("layer", module), (0, 0)) if isinstance(module, nn.Linear) else None

    def write(self, writer, x, grid):
        return [writer.step(x, self.layers, None, lambda g, linears, x: linears.linear(g, x, self.layers[0]))], grid

    def compute_step(self, step, x, rounding):
        return rounding.linear(x, step.layers[0])
"""


@pytest.mark.parametrize(("precision", "least"), [("fp32", 80), ("int8", 20)])
def test_a_file_in_the_folder_is_matched_written_planned_and_checked(precision, least, tmp_path, monkeypatch):
    (tmp_path / "lone_linear.py").write_text(LINEAR)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    monkeypatch.delitem(sys.modules, f"{kinds.__name__}.lone_linear", raising=False)
    bundle = export(Tiny(), tmp_path, precision=precision, batch="1:2:3")
    planned = [(part.name, part.kind, part.arithmetic) for part in bundle.manifest.plan if not part.in_trace]
    assert planned == [("block", "block", precision), ("head", "linear", precision)]
    report = swin_deploy.verify(bundle, model=Tiny(), layers=True)
    assert "head" in next(stage for stage in report.stages if stage.check == "blocks").outputs
    assert [block.name for block in report.blocks] == ["block", "head", "outputs"]
    assert_right(bundle, Tiny, least=least)
