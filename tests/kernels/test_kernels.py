import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser

import swin_deploy
from swin_deploy.calibration.rounding import BundleRounding
from swin_deploy.exporters.probes import probed
from swin_deploy.kernels import DOMAIN, instruction_set
from swin_deploy.serving.runners.onnxruntime import open_session
from swin_deploy.serving.runners.shared_weights import shared_weights
from swin_deploy.support.sqnr import sqnr
from tests.combinations import pairwise
from tests.kernels.cases import (
    LIMITS,
    RAGGED,
    WITH_VNNI,
    Quantised,
    as_kernels,
    assert_steps_match,
    fused_graph,
    needs_kernels,
    ragged_case,
)
from tests.models import FUSED_INT8, eager, graph_of, hf_swin, load, model_of, noise, run_graph, small_swin

pytestmark = needs_kernels

BRANCHING = """b = If<
    then_branch = adding () => (float[16, 16] sum) { sum = Add(a, both) },
    else_branch = keeping () => (float[16, 16] same) { same = Identity(a) }
>(yes)"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision", "version"), pairwise(RAGGED, LIMITS, [1, 2]))
def test_each_kernel_matches_a_plain_reference(name, version, precision, every_isa):
    checkpoint, graph, x = ragged_case(name, version, precision=precision)
    for isa in every_isa():
        rounded = as_kernels(vnni=isa in WITH_VNNI) if precision == "int8" else None
        assert_steps_match(checkpoint, x, graph, rounded, True, LIMITS[precision])


@pytest.mark.parametrize("spike", [0, 1000])
def test_int16_sums_cannot_overflow(spike, every_isa):
    """Every token points the same way as every weight row, so each dot product is the product of two lengths."""
    model = small_swin(embed_dim=400, depths=[1], num_heads=[4])
    block, direction = model.layers[0].blocks[0], torch.ones(400)
    direction[7] += spike
    block.norm2.weight.data[:], block.norm2.bias.data[:] = 0, direction
    block.mlp.fc1.weight.data[:], block.mlp.fc1.bias.data[:] = direction / direction.square().sum(), 0
    block.mlp.fc2.weight.data[:] = -1 / 64
    checkpoint = load(model)
    graph = fused_graph(checkpoint, (32, 32), "fp16")
    assert "HalfMlp" in {node.op_type for node in graph.graph.node}
    for _ in every_isa():
        assert_steps_match(checkpoint, noise((32, 32), 1), graph, None, True, 60)


def test_a_huge_first_channel_costs_the_norm_no_digits(every_isa):
    model = small_swin(embed_dim=768, depths=[1], num_heads=[4])
    model.patch_embed.norm.bias.data[0] = 300
    model.layers[0].blocks[0].attn.proj.weight.data *= 100
    checkpoint = load(model)
    graph = fused_graph(checkpoint, (16, 16), "fp32")
    for _ in every_isa():
        assert_steps_match(checkpoint, noise((16, 16), 1), graph, None, True, 115)


def test_a_float16_weight_that_could_change_is_refused():
    _, graph, x = ragged_case("tiny", 1, precision="fp16")
    weight = next(tensor for tensor in graph.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16)
    graph.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    with pytest.raises(swin_deploy.InputError, match="must be a constant"):
        run_graph(graph, x, fused=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "version", "name"), pairwise(LIMITS, [1, 2], ["odd heads", "several groups", "many chunks"])
)
def test_a_row_depends_on_neither_batch_mates_nor_threads(name, version, precision, every_isa):
    _, graph, x = ragged_case(name, version, 7, precision)
    x[1], x[2, 0, 0, 0], x[3] = np.nan, np.inf, 1e30
    for _ in every_isa():
        solo = run_graph(graph, x[5:6], fused=True)
        for threads in (1, 2, 7):
            for output, values in run_graph(graph, x, fused=True, threads=threads).items():
                np.testing.assert_array_equal(values[5:6], solo[output])
                assert np.isnan(values[1]).all()
                assert np.isnan(values[2]).any()


@pytest.mark.parametrize(("name", "version"), [("odd heads", 2), ("large window", 1), ("many chunks", 1)])
@pytest.mark.parametrize("precision", LIMITS)
def test_one_image_gives_equal_results_at_any_thread_count(name, version, precision):
    _, graph, x = ragged_case(name, version, 1, precision)
    alone = run_graph(graph, x, fused=True)
    for threads in (3, 16, 64):
        np.testing.assert_equal(run_graph(graph, x, fused=True, threads=threads), alone)


@pytest.mark.parametrize(("window", "lead", "limit"), [(24, 9.8, 47), (33, 9.8, 47), (8, 6.3, 40)])
def test_the_faint_keys_of_a_window_keep_their_share(window, lead, limit, every_isa):
    """Each key but the token's own weighs just under half a step of an int16, or of a byte. They hold 3 to 10%."""
    size, model = (4 * window,) * 2, small_swin(size=4 * window, window=window, depths=[1], num_heads=[1])
    attention = model.layers[0].blocks[0].attn
    table = attention.relative_position_bias_table.data
    table.zero_()[len(table) // 2] = lead
    attention.qkv.weight.data[:64], attention.qkv.bias.data[64:] = 0, 1
    checkpoint = load(model)
    graph = graph_of(checkpoint, size, "features", FUSED_INT8)
    for isa in every_isa():
        assert_steps_match(checkpoint, noise(size, 1), graph, as_kernels(vnni=isa in WITH_VNNI), True, limit)


@pytest.mark.parametrize(("version", "window"), [(1, 7), (1, 8), (1, 12), (2, 8)])
def test_the_gate_simulates_how_an_int8_attention_mixes_its_values(version, window, every_isa):
    size = (8 * window,) * 2
    checkpoint = load(small_swin(version, size=size, window=window))
    graph, parts = fused_graph(checkpoint, size), model_of(checkpoint, size, "features").parts
    names = [node.output[0] for node in graph.graph.node if node.domain == DOMAIN][2:4]
    shifted = parts[3]
    rounding = BundleRounding(dict.fromkeys(shifted.layer_names, "int8"))
    for isa in every_isa():
        session = open_session(probed(graph, names, any_batch=True), threads=1, fused=True)
        tokens, actual = session.run([f"probe/{name}" for name in names], {"pixel_values": noise(size, 1)})
        inputs = {"x": torch.from_numpy(tokens).reshape(1, 2 * window, 2 * window, -1)}
        mixed_exactly = shifted.compute(inputs, Quantised(as_kernels(vnni=isa in WITH_VNNI))).numpy().ravel()
        simulated = shifted.compute(inputs, rounding.of_part(shifted, isa)).numpy().ravel()
        # Above 60 dB, mixing is in int16, and what remains are flips of the other roundings.
        found, expected = (min(sqnr(mixed_exactly, result), 60) for result in (actual.ravel(), simulated))
        assert found == pytest.approx(expected, abs=1), isa


@pytest.mark.parametrize("precision", LIMITS)
def test_concurrent_runs(precision, bundles):
    runner = swin_deploy.load(bundles(precision), threads=3)
    inputs = [noise((32, 32), 1 + index % 8) + index for index in range(64)]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(runner.run, inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result["logits"], runner.run(x)["logits"])


@pytest.mark.parametrize("precision", LIMITS)
def test_runners_of_one_bundle_share_weights_that_last_as_long_as_any_of_them(precision, bundles, tmp_path):
    folder = shutil.copytree(bundles(precision).path, tmp_path / "bundle")
    x = noise((32, 32))
    first, second = swin_deploy.load(folder), swin_deploy.load(folder)
    weights = weakref.ref(first._session.shared_weights)
    assert weights() is second._session.shared_weights
    stored = {tensor.name: tensor for tensor in onnx.load(folder / "model.onnx").graph.initializer}
    assert any(".qkv.weight" in name for name in weights().values)
    for name, value in weights().values.items():
        np.testing.assert_array_equal(value.numpy(), numpy_helper.to_array(stored[name]), strict=True)
    wanted = first.run(x)
    first.close()
    np.testing.assert_equal(second.run(x), wanted)
    second.close()
    assert weights() is None


@pytest.mark.parametrize("adding", ["b = Add(a, both)", BRANCHING])
def test_a_constant_that_a_standard_node_also_reads_is_not_shared(adding, tmp_path):
    """ONNX Runtime cancels the two transposes by transposing the constant."""
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17, "{DOMAIN}" : 1]>
        turned (float[16, 16] x) => (float[16, 16] y, float[16, 16] first, float[16, 16] second) <bool yes = {{1}}> {{
            a = Transpose<perm = [1, 0]>(x)
            {adding}
            y = Transpose<perm = [1, 0]>(b)
            first = {DOMAIN}.ShortSoftmax<version = 1, size = 0, epsilon = 0.0>(both)
            second = {DOMAIN}.ShortSoftmax<version = 1, size = 0, epsilon = 0.0>(own)
        }}""")
    x, both, own = np.random.default_rng(0).standard_normal((3, 16, 16), np.float32)
    model.graph.initializer.extend([numpy_helper.from_array(both, "both"), numpy_helper.from_array(own, "own")])
    onnx.save(model, tmp_path / "model.onnx")
    with shared_weights(tmp_path / "model.onnx") as (graph, weights):
        session = open_session(graph, fused=True, weights=weights)
    y, of_constant = session.run(["y", "second"], {"x": x})
    np.testing.assert_array_equal(y, x + both.T)
    np.testing.assert_allclose(of_constant, np.exp(own) / np.exp(own).sum(axis=1, keepdims=True), atol=1e-6)
    assert (both.tobytes() in graph, own.tobytes() in graph) == (True, False)
    assert weights.values.keys() == {"own"}


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_linked_graph_loads_and_its_runner_needs_the_file_no_longer(link, bundles, tmp_path):
    """As in a hub's cache, or a Kubernetes volume."""
    folder = shutil.copytree(bundles("int8").path, tmp_path / "bundle")
    blob = tmp_path / os.fsdecode(b"caf\xe9") / "blob"
    blob.parent.mkdir()
    (folder / "model.onnx").rename(blob)
    link(folder / "model.onnx", blob)
    runner = swin_deploy.load(folder)
    blob.write_bytes(b"")
    assert runner._session.shared_weights.values
    x = noise((32, 32))
    np.testing.assert_equal(runner.run(x), swin_deploy.load(bundles("int8").path).run(x))


def test_a_file_that_is_replaced_shares_nothing_with_its_earlier_sessions(bundles, tmp_path):
    path = Path(shutil.copy(bundles("int8").path / "model.onnx", tmp_path))
    with shared_weights(path) as (_, earlier):
        assert earlier.values
    with pytest.raises(swin_deploy.InputError, match="changed while it was being loaded"), shared_weights(path):
        shutil.copy(bundles("fp32").path / "model.onnx", path)
    with shared_weights(path) as (_, later):
        assert later.values.keys() != earlier.values.keys()


@pytest.mark.parametrize("precision", LIMITS)
def test_load_says_which_path_runs_and_has_a_switch(precision, bundles):
    on, off = swin_deploy.load(bundles(precision)), swin_deploy.load(bundles(precision), kernels=False)
    assert f"fused kernels ({instruction_set()})" in on.path
    assert "standard operators" in off.path
    assert not np.array_equal(on.run(noise((32, 32)))["logits"], off.run(noise((32, 32)))["logits"])


def test_a_misspelt_cap_is_pointed_out(bundles, monkeypatch, caplog):
    monkeypatch.setenv("SWIN_DEPLOY_ISA", "AVX-2")
    swin_deploy.load(bundles("int8"))
    assert "'AVX-2', which caps nothing. Use one of portable, avx2," in caplog.text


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
    graph = graph_of(load(model), (224, 224), style=FUSED_INT8)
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
            if array.dtype == np.int32 and slot != len(node.input) - 5:  # The kernels never read the scatter.
                faults += [np.full_like(array, -1), np.full_like(array, 2**31 - 1)]
            for fault in faults:
                copy = onnx.ModelProto.FromString(graph.SerializeToString())
                copy.graph.initializer.append(onnx.numpy_helper.from_array(fault, "fault"))
                copy.graph.node[position].input[slot] = "fault"
                yield copy
        for size in (0, -1, 2**40, 1000) if node.op_type.endswith(("Embed", "Mlp")) else ():
            copy = onnx.ModelProto.FromString(graph.SerializeToString())
            next(item for item in copy.graph.node[position].attribute if item.name == "size").i = size
            yield copy


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_damaged_model_is_an_error_and_never_a_crash(precision):
    _, graph, x = ragged_case("tiny", 1, precision=precision)
    count = 0
    for count, damaged in enumerate(damaged_graphs(graph), 1):  # noqa: B007
        with pytest.raises(Exception, match=r"swin-deploy \w+: "):
            run_graph(damaged, x, fused=True)
    assert count > 80


def test_a_token_that_is_gathered_twice_is_an_error():
    _, graph, x = ragged_case("tiny", 1)
    (index,) = (tensor for tensor in graph.graph.initializer if tensor.name == "stage1.block2.gather")
    index.raw_data = bytes(len(index.raw_data))
    with pytest.raises(Exception, match="each token once"):
        run_graph(graph, x, fused=True)
