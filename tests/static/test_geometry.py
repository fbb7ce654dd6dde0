from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from swin_deploy.errors import InputError
from swin_deploy.making.bare.plain import PlainSwin
from swin_deploy.making.parts.writing import Style
from swin_deploy.making.swin.dialects import DIALECTS
from swin_deploy.making.swin.windows import Windows, stem_grid
from swin_deploy.support.sqnr import sqnr
from tests.models import graph_of, load, noise, run_graph, small_swin

MODELS = {version: load(small_swin(version, embed_dim=8)) for version in (1, 2)}
sides = st.integers(4, 90) | st.sampled_from([16, 32, 48, 64, 96])


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    version=st.sampled_from([1, 2]),
    dialect=st.sampled_from(sorted(DIALECTS)),
    size=st.tuples(sides, sides),
    window=st.integers(2, 9),
    built_for=st.none() | st.tuples(st.integers(8, 90), st.integers(8, 90)),
    lowering=st.sampled_from(["slices", "gather"]),
)
@example(version=1, dialect="mmdet", size=(4, 8), window=2, built_for=None, lowering="gather")
def test_the_rewrite_equals_the_paper(version, dialect, size, window, built_for, lowering):
    base = MODELS[version]
    stages = tuple(replace(stage, window=window) for stage in base.spec.stages)
    checkpoint = replace(base, spec=replace(base.spec, dialect=DIALECTS[dialect], stages=stages, built_for=built_for))
    try:
        graph = graph_of(checkpoint, size, "features", Style(lowering=lowering))
    except InputError:
        assert DIALECTS[dialect].ragged == "error" or DIALECTS[dialect].small_map == "unshift-both"
        assume(False)
    x = noise(size)
    expected = PlainSwin(checkpoint.spec, checkpoint.weights, ["features"])(torch.from_numpy(x))
    for name, output in run_graph(graph, x).items():
        assert sqnr(expected[name].numpy(), output) >= 90


def test_masks_do_not_grow_with_the_map():
    masks, kinds = Windows((200, 336), (7, 7), (3, 3), roll_first=False, mask_value=-100).masks
    assert masks.shape == (4, 49, 49)
    assert not masks[0].any()
    assert np.bincount(kinds).tolist() == [28 * 47, 47, 28, 1]


@pytest.mark.parametrize(("dialect", "grid"), [("timm", (56, 56)), ("mmdet", (57, 56)), ("tutorial", (57, 57))])
def test_stem_rules_at_226x224(dialect, grid):
    assert stem_grid(replace(MODELS[1].spec, dialect=DIALECTS[dialect]), (226, 224)) == grid
