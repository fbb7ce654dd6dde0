from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import swin_deploy
from swin_deploy.exporters.fused import FusedLayers
from swin_deploy.kernels import DOMAIN, instruction_set
from swin_deploy.values.measures import sqnr
from tests.kernels.cases import (
    CAPS,
    RAGGED,
    WITH_VNNI,
    as_kernels,
    assert_steps_match,
    needs_kernels,
    ragged_case,
)
from tests.models import eager, graph_of, hf_swin, load, noise, run_graph, small_swin

pytestmark = needs_kernels
SCATTER_SLOT = 12  # The kernels never read these values.


@pytest.fixture(params=CAPS)
def isa(request, monkeypatch):
    monkeypatch.setenv("SWIN_DEPLOY_ISA", request.param)
    if instruction_set() != request.param:
        pytest.skip(f"this CPU has no {request.param}")
    return request.param


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", RAGGED)
def test_each_kernel_matches_a_plain_reference(name, version, isa):
    checkpoint, graph, x = ragged_case(name, version)
    assert_steps_match(checkpoint, x, graph, as_kernels(vnni=isa in WITH_VNNI), fused=True)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["odd heads", "several groups", "many chunks"])
def test_a_row_depends_on_neither_batch_mates_nor_threads(name, version, isa):
    _, graph, x = ragged_case(name, version, batch=9)
    x[1], x[2, 0, 0, 0], x[3] = np.nan, np.inf, 1e30
    solo = run_graph(graph, x[5:6], fused=True)
    for threads in (1, 2, 7):
        for output, values in run_graph(graph, x, fused=True, threads=threads).items():
            np.testing.assert_array_equal(values[5:6], solo[output])
            assert np.isnan(values[1]).all()
            assert np.isnan(values[2]).any()


@pytest.mark.parametrize("window", [24, 33])
def test_the_faint_keys_of_a_large_window_keep_their_share(window, isa):
    """Each key but the token's own weighs just under half an int16 step, and together they hold 3 to 6%."""
    size, model = (4 * window,) * 2, small_swin(size=4 * window, window=window, depths=[1], num_heads=[1])
    attention = model.layers[0].blocks[0].attn
    table = attention.relative_position_bias_table.data
    table.zero_()[len(table) // 2] = 9.8
    attention.qkv.weight.data[:64], attention.qkv.bias.data[64:] = 0, 1
    checkpoint = load(model)
    graph = graph_of(checkpoint, size, "features", lambda static: FusedLayers(static, False))
    assert_steps_match(checkpoint, noise(size, 1), graph, as_kernels(vnni=isa in WITH_VNNI), fused=True)


def test_concurrent_runs(bundles):
    runner = swin_deploy.load(bundles("int8"), threads=3)
    inputs = [noise((32, 32), 1 + index % 8) + index for index in range(64)]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(runner.run, inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result["logits"], runner.run(x)["logits"])


def test_load_says_which_path_runs_and_has_a_switch(bundles):
    on, off = swin_deploy.load(bundles("int8")), swin_deploy.load(bundles("int8"), kernels=False)
    assert f"fused kernels ({instruction_set()})" in on.path
    assert "standard operators" in off.path
    assert not np.array_equal(on.run(noise((32, 32)))["logits"], off.run(noise((32, 32)))["logits"])


def test_the_path_is_what_the_session_took_and_not_what_was_asked_for(bundles, tmp_path, monkeypatch):
    monkeypatch.setenv("SWIN_DEPLOY_ISA", "avx2")
    assert swin_deploy.load(bundles("int8")).path.endswith("fused kernels (avx2)")
    relu = swin_deploy.export(
        hf_swin(hidden_act="relu", size=32, window=4, depths=[1], num_heads=[1]), tmp_path, precision="int8"
    )
    assert swin_deploy.load(relu).path.endswith("(avx2) but for the MLPs")
    # As a runtime does that is too old for the library.
    monkeypatch.setattr("onnxruntime.SessionOptions.register_custom_ops_library", lambda options, path: None)
    assert swin_deploy.load(bundles("int8")).path.endswith("standard operators")
    assert "Not run: INT8 graph, fused kernels" in swin_deploy.verify(bundles("int8")).verdict


def test_a_block_that_is_not_covered_stays_in_standard_operators():
    model, x = hf_swin(hidden_act="relu", embed_dim=32), noise((224, 224), 1)
    graph = graph_of(load(model), (224, 224), layers=lambda static: FusedLayers(static, False))
    assert {node.op_type for node in graph.graph.node if node.domain} == {
        "Embed",
        "Attention",
        "ShiftedAttention",
        "Merge",
    }
    alone = run_graph(graph, x, fused=True)["logits"]
    assert sqnr(eager(model, x), alone) >= 25
    assert sqnr(alone, run_graph(graph, np.concatenate([x, 50 * x[..., ::-1]]), fused=True)["logits"][:1]) >= 100


def damaged_graphs(graph):
    """One fault at a time, in each input and size attribute of each kind of fused node."""
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.graph.initializer}
    for position in {node.op_type: i for i, node in enumerate(graph.graph.node) if node.domain == DOMAIN}.values():
        node = graph.graph.node[position]
        for slot, name in enumerate(node.input[1:], 1):
            array = arrays[name]
            faults = [array[..., :-1], array[None]]
            if array.dtype == np.int32 and slot != SCATTER_SLOT:
                faults += [np.full_like(array, -1), np.full_like(array, 2**31 - 1)]
            for fault in faults:
                copy = onnx.ModelProto.FromString(graph.SerializeToString())
                copy.graph.initializer.append(onnx.numpy_helper.from_array(fault, "fault"))
                copy.graph.node[position].input[slot] = "fault"
                yield copy
        for size in (0, -1, 2**40, 1000) if node.op_type in ("Embed", "Mlp") else ():
            copy = onnx.ModelProto.FromString(graph.SerializeToString())
            next(item for item in copy.graph.node[position].attribute if item.name == "size").i = size
            yield copy


def test_a_damaged_model_is_an_error_and_never_a_crash():
    _, graph, x = ragged_case("tiny", 1)
    count = 0
    for count, damaged in enumerate(damaged_graphs(graph), 1):  # noqa: B007
        with pytest.raises(Exception, match=r"swin-deploy \w+: "):
            run_graph(damaged, x, fused=True)
    assert count > 100


def test_a_token_that_is_gathered_twice_is_an_error():
    _, graph, x = ragged_case("tiny", 1)
    (index,) = (tensor for tensor in graph.graph.initializer if tensor.name == "stage1.block2.gather")
    index.raw_data = bytes(len(index.raw_data))
    with pytest.raises(Exception, match="each token once"):
        run_graph(graph, x, fused=True)
