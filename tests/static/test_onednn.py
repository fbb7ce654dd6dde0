"""Linear layers in oneDNN give what PyTorch's own do, and nothing else notices them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from swin_deploy.making.swin import onednn
from swin_deploy.making.swin.onednn import faster_linear_layers

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This PyTorch has no oneDNN.")
STOCK = F.linear


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(onednn, "_mkl_is_slow", lambda: True)
    torch.manual_seed(0)


def runs_in_onednn(*arguments):
    expected = STOCK(*arguments)
    with faster_linear_layers(), torch.profiler.profile() as profile:
        found = F.linear(*arguments)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert found.requires_grad == expected.requires_grad
    return any("mkldnn" in event.name for event in profile.events())


@torch.no_grad()
def test_any_arguments_give_pytorchs_result():
    x, weight, bias = torch.randn(2, 5, 100), torch.randn(90, 100), torch.randn(90)
    assert runs_in_onednn(x, weight, bias)
    assert runs_in_onednn(x[0, :1], weight)
    assert runs_in_onednn(x.transpose(0, 1), weight, bias)
    assert runs_in_onednn(x[:1].expand(3, 2, 5, 100), weight, bias)
    assert runs_in_onednn(x.where(x < 2.5, torch.nan), weight, bias)
    assert runs_in_onednn(x.where(x < 2.5, torch.inf), weight, bias)
    assert not runs_in_onednn(x[:0], weight, bias)
    assert not runs_in_onednn(x[0, 0], weight, bias)
    assert not runs_in_onednn(x, weight, bias[:1])
    assert not runs_in_onednn(x, weight.T.contiguous().T, bias)
    assert not runs_in_onednn(x.double(), weight.double())
    with torch.enable_grad():
        assert not runs_in_onednn(x, nn.Parameter(weight))


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
@torch.no_grad()
def test_a_mode_sees_one_call_and_a_trace_sees_pytorchs():
    seen = []

    class Listing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    def call(x):
        with faster_linear_layers():
            return layer(x)

    layer = nn.Linear(100, 100).requires_grad_(False)
    x = torch.randn(3, 100)
    with faster_linear_layers():
        with Listing():
            call(x)
        assert "aten::linear" in str(torch.jit.trace(call, x, check_trace=False).graph)
    assert seen == ["linear"]
    assert F.linear is STOCK


@torch.no_grad()
def test_a_program_that_replaces_linear_keeps_its_own(monkeypatch):
    monkeypatch.setattr(F, "linear", lambda *arguments: STOCK(*arguments).clamp(min=0))
    with faster_linear_layers():
        assert nn.Linear(100, 100)(torch.randn(3, 100)).min() == 0


def test_a_replacement_that_a_model_makes_as_it_runs_stays(monkeypatch):
    monkeypatch.setattr(F, "linear", STOCK)
    with faster_linear_layers():
        F.linear = torch.matmul
    assert F.linear is torch.matmul


@pytest.mark.filterwarnings("ignore:`torch.jit.(trace|script)")
@torch.no_grad()
def test_a_model_may_use_linear_in_any_way_that_pytorch_allows():
    layer = nn.Linear(100, 100, bias=False).requires_grad_(False)
    x = torch.randn(2, 3, 100)
    expected = layer(x)
    with faster_linear_layers():
        kept = F.linear
        found = [
            torch.jit.script(layer)(x),
            F.linear(x[0], layer.weight, out=torch.empty(3, 100)).expand(1, 3, 100),
            torch.func.jvp(layer, (2 * x,), (x,))[1],
        ]
    found.append(torch.jit.trace(lambda x: kept(x, layer.weight), x, check_trace=False)(x))
    for each in found:
        torch.testing.assert_close(each, expected[: len(each)], rtol=1e-4, atol=1e-4)
