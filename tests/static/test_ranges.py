"""One bundle for a range of sizes: it equals a static one and the source at every size, and refuses all others."""

import json
import re
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import swin_deploy
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.errors import InputError
from swin_deploy.images.preprocess import normalise, prepare
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.kernels import instruction_set
from swin_deploy.making.bare.plain import PlainSwin
from swin_deploy.making.model.assembly import write_graph
from swin_deploy.making.options import parse_sizes
from swin_deploy.making.parts.writing import Style
from swin_deploy.making.swin.dialects import DIALECTS
from swin_deploy.making.swin.windows import windows_by_stage
from swin_deploy.support.sqnr import sqnr
from tests.combinations import in_turn
from tests.faults import plant_in_shipped_graph
from tests.models import (
    FUSED_INT8,
    as_proto,
    eager,
    graph_of,
    hf_swin,
    load,
    model_of,
    noise,
    run_graph,
    saved,
    small_swin,
    torchvision_swin,
)
from tests.processes import LEAN, MAIN, python
from tests.serving.test_triton import config_of
from tests.sources.test_vectors import VECTORS

MODELS = {version: load(small_swin(version, embed_dim=8)) for version in (1, 2)}
RANGE = "32:40x50:70"


@pytest.mark.slow
@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name != "microsoft"])
@settings(max_examples=2, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_range_equals_static_graphs_and_the_paper(dialect, data):
    base, window = MODELS[data.draw(st.sampled_from([1, 2]))], data.draw(st.integers(2, 5))
    built_for = data.draw(st.tuples(st.integers(16, 60), st.integers(16, 60))) if dialect.endswith("v2") else None
    stages = tuple(replace(stage, window=window) for stage in base.spec.stages)
    spec = replace(base.spec, dialect=DIALECTS[dialect], stages=stages, built_for=built_for)
    low = (data.draw(st.integers(4, 50)), data.draw(st.integers(4, 50)))
    sizes = SizeRange(low, low, (low[0] + data.draw(st.integers(0, 40)), low[1] + 40))
    checkpoint = replace(base, spec=spec)
    try:
        model_of(checkpoint, sizes)
    except InputError as error:  # The range that it names must work.
        sizes = parse_sizes(re.search(r"Use --size (\S+)\.", str(error))[1])
    floats, int8 = (graph_of(checkpoint, sizes, "features", style) for style in (Style(), FUSED_INT8))
    inside = st.tuples(*(st.integers(least, most) for least, most in zip(sizes.min, sizes.max, strict=True)))
    for size in (data.draw(st.sampled_from(sizes.corners)), data.draw(inside)):
        x = noise(size)
        outputs = run_graph(floats, x)
        for name, y in PlainSwin(spec, base.weights, ["features"])(torch.from_numpy(x)).items():
            assert sqnr(y.numpy(), outputs[name]) >= 90
        assert sqnr(run_graph(graph_of(checkpoint, size, "features", Style()), x)["stage2"], outputs["stage2"]) >= 110
        fixed = graph_of(checkpoint, size, "features", FUSED_INT8)
        for fused in {False, bool(instruction_set())}:
            score = sqnr(*(run_graph(own, x, fused=fused)["stage2"] for own in (fixed, int8)))
            # In standard operators, the last bit of a float can tip an INT8 rounding.
            assert score >= (200 if fused else 40)


SMALL = {"size": 32, "window": 4, "depths": [2, 2], "num_heads": [1, 2]}
SOURCES = {
    "timm": (lambda: small_swin(), "timm", RANGE),
    "timm V2, always partitioned": (lambda: small_swin(2, always_partition=True), "timm", "8:20:45"),
    "torchvision": (lambda: torchvision_swin(window=2), "the live", "20:40:70"),
    "transformers": (lambda: hf_swin(**SMALL), "the live", "25:40:70"),
    "transformers V2": (lambda: hf_swin(2, **SMALL), "the live", "9:40:70"),
    "transformers backbone": (lambda: hf_swin(task="Backbone", out_indices=[1, 2], **SMALL), "the live", "5:40:70"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_the_gate_compares_a_range_with_the_source_itself(name, tmp_path):
    build, reference, sizes = SOURCES[name]
    manifest = swin_deploy.export(build(), tmp_path, size=sizes).manifest
    assert manifest.parity.reference.startswith(reference)
    assert manifest.format_version == 2
    assert set(manifest.signature.trials) > set(manifest.signature.sizes.corners)
    assert all(f"{height}x{width}" in manifest.parity.data for height, width in manifest.signature.trials)


def test_the_trials_include_where_a_shift_stops_and_starts():
    checkpoint = load(hf_swin())
    trials = model_of(checkpoint, parse_sizes("224:800x1216:1344")).signature.trials
    shifts = {windows_by_stage(checkpoint.spec, size)[3][1].shift for size in trials}
    assert shifts == {(0, 0), (3, 3)}
    assert any(height % 4 and width % 4 for height, width in trials)
    assert len(trials) <= 12


@pytest.mark.slow
def test_an_absolute_embedding_follows_the_size_where_the_sources_does(tmp_path):
    position = {"backbone.absolute_pos_embed": torch.randn(1, 8, 5, 6, generator=torch.Generator().manual_seed(0))}
    state = torch.load(VECTORS / "microsoft-detection.pth")["state_dict"] | position
    assert swin_deploy.export(saved(state, tmp_path / "m.pth"), tmp_path / "b", size="8:20:45", precision="fp16")


def test_sources_that_cannot_run_every_size(tmp_path):
    with pytest.raises(InputError, match="no range works"):
        swin_deploy.export(hf_swin(use_absolute_embeddings=True, **SMALL), tmp_path, size=RANGE)


def test_a_source_that_runs_only_whole_patches_gets_a_step(tmp_path):
    model = small_swin(strict_img_size=False)
    bundle = swin_deploy.export(model, tmp_path, size="33:40:50")
    assert bundle.manifest.signature.sizes.multiple == 4
    x = noise((36, 44), 1)
    assert sqnr(eager(model, x), swin_deploy.load(bundle).run(x)["logits"]) >= 90


def test_an_axis_of_one_length_may_keep_a_shrunken_window(tmp_path):
    model, x = small_swin(size=(20, 50)), noise((20, 50), 1)
    runner = swin_deploy.load(swin_deploy.export(model, tmp_path, size="20x32:20x50:20x70"))
    assert sqnr(eager(model, x), runner.run(x)["logits"]) >= 90
    with pytest.raises(InputError, match="oblong window"):
        swin_deploy.export(model, tmp_path, size="20x32:20x50:70x70")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "precision"), in_turn([(31, 40), (40, 71), (71, 31), (8, 8), (140, 140)], ["fp32", "fp16", "int8"])
)
def test_a_size_outside_the_range_is_an_error(size, precision, bundles):
    bundle, x = bundles(precision, size=RANGE), noise(size)
    with pytest.raises(InputError, match="takes 32x32 to 70x70"):
        swin_deploy.load(bundle).run(x)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    with pytest.raises(Exception, match="the size must be from 32x32 to 70x70"):
        onnxruntime.InferenceSession(bundle.path / "model.onnx", options).run(None, {"pixel_values": x})


def test_only_the_geometry_looks_at_shapes_and_it_does_not_grow_with_the_depth():
    counts = []
    for depth in (2, 6):
        checkpoint = load(small_swin(depths=[2, depth]))
        graph = as_proto(write_graph(model_of(checkpoint, parse_sizes(RANGE), "features"), Style()))
        onnx.checker.check_model(graph, full_check=True)
        assert [node.op_type for node in graph.graph.node].count("Shape") == 1
        counts.append(sum(node.name.startswith("geometry/") for node in graph.graph.node))
    assert counts[0] == counts[1] < 150


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["dropped mask", "swapped merge order"])
def test_a_fault_in_the_shipped_graph_names_its_block_and_size(fault, tmp_path, monkeypatch):
    name = "stage1.merge" if "merge" in fault else "stage2.block2"
    plant_in_shipped_graph(monkeypatch, fault, [name])
    with pytest.raises(swin_deploy.GateError, match=rf"each block: {name} .* at \d+x\d+"):
        swin_deploy.export(hf_swin(embed_dim=32, **SMALL), tmp_path, size=RANGE, precision="int8", min_sqnr=0)


@pytest.mark.parametrize(
    ("own", "scaled", "given"),
    [
        ((33, 69), (33, 69), (33, 69)),
        ((140, 100), (70, 50), (70, 50)),
        ((16, 20), (32, 40), (32, 40)),
        ((20, 140), (10, 70), (32, 70)),
    ],
)
def test_an_image_is_scaled_only_to_fit(own, scaled, given, bundles):
    manifest, image = bundles(size=RANGE).manifest, Image.fromarray(dead_leaves(0, own, 3))
    pixels = prepare(image, manifest.signature, manifest.preprocessing)
    assert pixels.shape[:2] == given
    np.testing.assert_array_equal(pixels[: scaled[0]], image.resize(scaled[::-1], Image.BICUBIC))
    assert not normalise(pixels[None, scaled[0] :], manifest.preprocessing).any()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "options"), [("Detr", {}), ("Mask2Former", {"size_divisor": 8})])
def test_an_image_is_scaled_as_the_sources_processor_does(family, options, tmp_path):
    size = {"shortest_edge": 48, "longest_edge": 80}
    processor = getattr(transformers, f"{family}ImageProcessorPil")(size=size, **options)
    hf_swin(task="Backbone", out_indices=[1, 2], **SMALL).save_pretrained(tmp_path / "m")
    processor.save_pretrained(tmp_path / "m")
    manifest = swin_deploy.export(tmp_path / "m", tmp_path / "b", size="8:48:96", transform=processor).manifest
    for own in ((100, 133), (301, 77), (48, 50), (20, 20)):
        image = Image.fromarray(dead_leaves(0, own, 3))
        ours = normalise(prepare(image, manifest.signature, manifest.preprocessing)[None], manifest.preprocessing)
        np.testing.assert_allclose(ours[0], processor(image)["pixel_values"][0], atol=1e-5)


@pytest.mark.slow
def test_every_command_takes_a_range(checkpoint_file, tmp_path, cli):
    (tmp_path / "images").mkdir()
    for index, size in enumerate([(40, 52), (40, 52), (61, 33), (200, 300)]):
        Image.fromarray(dead_leaves(index, size, 3)).save(tmp_path / f"images/{index}.png")
    bundle, images = tmp_path / "b", tmp_path / "images"
    flags = (
        "--size",
        RANGE,
        "--precision",
        "int8",
        "--outputs",
        "features",
        "--batch",
        "1:2:4",
        "--input-type",
        "uint8",
    )
    assert (
        "uint8 ?x?x3, batch 1:2:4, size 32x32:40x50:70x70"
        in cli("export", "--model", checkpoint_file, *flags, "--output", bundle).stdout
    )
    results = json.loads(cli("predict", bundle, images, "--json").stdout)
    assert [result["outputs"]["stage1"]["shape"][1:] for result in results] == [[10, 13], [10, 13], [15, 8], [11, 17]]
    assert python(LEAN + MAIN, "verify", bundle).stdout.count("passed") >= 3
    assert "The range was tried on" in cli("verify", bundle, "--data", images, "--layers").stdout
    rows = json.loads(cli("bench", bundle, "--size", "33x61", "--seconds", 0, "--json").stdout)["results"]
    assert [row["size"] for row in rows] == [[33, 61]] * 2
    assert "takes 32x32 to 70x70" in cli("bench", bundle, "--size", 71, status=2).stderr
    assert "The gate would run 32x32" in cli("inspect", checkpoint_file, "--size", RANGE).stdout
    cli("report", bundle, "--data", images, "--seconds", 0, "--output", tmp_path / "report.html")
    assert "in the range 32x32:40x50:70x70" in (tmp_path / "report.html").read_text("utf-8")
    cli("triton", bundle, "--output", tmp_path / "models")
    config = config_of(tmp_path / "models")
    assert (config.input[0].dims, config.output[1].dims) == ([-1, -1, 3], [64, -1, -1])


def test_a_fixed_batch_at_any_size(tmp_path):
    model, x = hf_swin(**SMALL), noise((37, 66), 3)
    runner = swin_deploy.load(swin_deploy.export(model, tmp_path, size=(32, (40, 50), 70), batch=3))
    assert sqnr(eager(model, x), runner.run(x)["logits"]) >= 90
