import onnx
import pytest

from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.making.parity.parts import probing
from swin_deploy.serving.runners.routes import cpu_routes
from swin_deploy.support.sqnr import sqnr
from tests.fusion.zoo import SIZE
from tests.models import noise


def test_groups_keep_the_order_and_a_large_tensor_is_alone(monkeypatch):
    monkeypatch.setattr(probing, "_BYTES_AT_ONCE", 4)
    assert list(probing.in_groups(["aaaaa", "b", "ccc", "d"], len)) == [["aaaaa"], ["b", "ccc"], ["d"]]


@pytest.mark.slow
def test_a_graph_gives_the_same_tensors_in_pieces(zoo_bundles, monkeypatch):
    bundle = zoo_bundles("int8")
    graph = onnx.load(bundle.path / "model.onnx")
    names = [name for part in bundle.manifest.plan for name in part.results]
    feeds = [{INPUT_NAME: noise(SIZE, rows)} for rows in (1, 2)]
    for route in cpu_routes(bundle.manifest.recipe):
        monkeypatch.setattr(probing, "_BYTES_AT_ONCE", 2**40)
        at_once, kernels = probing.run_probed(bundle, graph, route, names, feeds)
        monkeypatch.setattr(probing, "_BYTES_AT_ONCE", 2**20)
        in_pieces, kernels_of_pieces = probing.run_probed(bundle, graph, route, names, feeds)
        assert kernels_of_pieces == kernels
        for wanted, found in zip(at_once, in_pieces, strict=True):
            assert found.shapes == wanted.shapes
            assert min(sqnr(wanted[name], found[name]) for name in wanted) > 100
