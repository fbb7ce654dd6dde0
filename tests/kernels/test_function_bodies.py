"""The fused nodes' standard operators, which need no kernel library."""

import numpy as np
import pytest

from tests.combinations import in_turn
from tests.kernels.cases import RAGGED, as_standard_operators, assert_steps_match, ragged_case
from tests.models import run_graph


@pytest.mark.slow
@pytest.mark.parametrize(("name", "version"), in_turn(RAGGED, [1, 2]))
def test_each_function_body_matches_a_plain_reference_and_ignores_batch_mates(name, version):
    checkpoint, graph, x = ragged_case(name, version)
    assert_steps_match(checkpoint, x[:1], graph, as_standard_operators, fused=False)
    x[1], x[2] = np.nan, 50 * x[2]
    np.testing.assert_array_equal(run_graph(graph, x)["stage2"][:1], run_graph(graph, x[:1])["stage2"])


@pytest.mark.parametrize(("name", "version"), in_turn(["tiny", "odd heads", "one token"], [1, 2]))
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 50), ("fp32", 115)])
def test_each_float_body_matches_the_plain_model(name, version, precision, limit):
    checkpoint, graph, x = ragged_case(name, version, precision=precision)
    assert_steps_match(checkpoint, x, graph, None, False, limit)
