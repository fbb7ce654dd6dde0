"""Checkpoints of libraries that do not install, against the outputs that their own code gave."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import swin_deploy
from swin_deploy.errors import InputError
from swin_deploy.making.bare.reference import reference_for
from swin_deploy.support.sqnr import sqnr
from tests.models import load, noise, run_fp32, saved

VECTORS = Path(__file__).parents[1] / "vectors"
CASES = json.loads((VECTORS / "index.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["checkpoint"])
def test_the_graph_and_the_reference_match(case):
    checkpoint = load(
        VECTORS / case["checkpoint"], dialect="tutorial" if case["checkpoint"] == "tutorial.pth" else None
    )
    x, expected = noise(case["size"]), np.load(VECTORS / case["expected"])
    has_head = bool(checkpoint.spec.classes)
    graph_outputs = run_fp32(checkpoint, x, "logits" if has_head else "features")
    for outputs in (graph_outputs, reference_for(checkpoint, x.shape[2:], has_head)(x)):
        assert list(outputs) == list(case["outputs"])
        for name, output in outputs.items():
            assert sqnr(expected[name], output) >= 90


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["microsoft-v2-pretrained-window.pth", "mmdet.pth"])
def test_the_bundle_of_a_classifier_and_of_a_backbone_match(checkpoint, tmp_path):
    case = next(case for case in CASES if case["checkpoint"] == checkpoint)
    bundle = swin_deploy.export(VECTORS / checkpoint, tmp_path, size=case["size"], batch=2)
    outputs, expected = swin_deploy.load(bundle).run(noise(case["size"])), np.load(VECTORS / case["expected"])
    assert list(outputs) == list(case["outputs"])
    for name, output in outputs.items():
        assert sqnr(expected[name], output) >= 90


def test_an_early_mmpretrain_file(tmp_path):
    state = torch.load(VECTORS / "mmpretrain-v1.pth")["state_dict"]
    early = {key.replace("backbone.norm3", "backbone.norm"): tensor for key, tensor in state.items()}
    early["backbone.stages.0.blocks.1.attn.attn_mask"] = torch.zeros(64, 49, 49)
    assert load(saved(early, tmp_path / "m.pth")).sha256 == load(VECTORS / "mmpretrain-v1.pth").sha256


def test_mmpretrain_v2_is_microsofts_model_under_other_names(tmp_path):
    state = {}
    for key, tensor in torch.load(VECTORS / "microsoft-v2-pretrained-window.pth")["model"].items():
        if key.endswith("reduction.weight"):  # Unfold's order: channel 4c + 2dy + dx.
            width = tensor.shape[1] // 4
            tensor = tensor[:, [(2 * dx + dy) * width + c for c in range(width) for dy in (0, 1) for dx in (0, 1)]]
        key = re.sub(r"layers\.(\d)\.downsample", lambda match: f"layers.{int(match[1]) + 1}.downsample", key)
        renames = {"^layers": "stages", r"attn\.": "attn.w_msa.", r"\.mlp\.fc1": ".ffn.layers.0.0"}
        renames |= {r"\.mlp\.fc2": ".ffn.layers.1", "embed.proj": "embed.projection", r"^norm\.": "norm3."}
        for theirs, ours in renames.items():
            key = re.sub(theirs, ours, key)
        state[key.replace("head.", "head.fc.") if key.startswith("head") else f"backbone.{key}"] = tensor
    checkpoint = load(saved({"state_dict": state}, tmp_path / "m.pth"))
    expected = np.load(VECTORS / "microsoft-v2-pretrained-window.npz")["logits"]
    assert checkpoint.spec.dialect.name == "mmpretrain"
    assert sqnr(expected, run_fp32(checkpoint, noise((256, 256)))["logits"]) >= 90


@pytest.mark.parametrize(("name", "shape"), [("microsoft-detection.pth", (1, 8, 5, 5)), ("mmdet.pth", (1, 64, 8))])
def test_an_absolute_embedding_is_resized_only_where_the_source_does(name, shape, tmp_path):
    state = torch.load(VECTORS / name)["state_dict"] | {"backbone.absolute_pos_embed": torch.randn(shape)}
    checkpoint, x = load(saved(state, tmp_path / "m.pth")), noise((32, 32))
    expected = reference_for(checkpoint, (32, 32), logits=False)(x)
    for stage, output in run_fp32(checkpoint, x, "features").items():
        assert sqnr(expected[stage], output) >= 80
    if name == "mmdet.pth":
        with pytest.raises(InputError, match=r"position embedding does not fit.*--size 32x32"):
            run_fp32(checkpoint, noise((64, 64)), "features")


def test_the_tutorial_look_alike_is_reported():
    checkpoint = load(VECTORS / "tutorial.pth")
    assert "may be 'tutorial'" in checkpoint.guesses[0]
    assert sqnr(np.load(VECTORS / "tutorial.npz")["logits"], run_fp32(checkpoint, noise((224, 224)))["logits"]) < 80


def test_inspect_shows_stages_guesses_and_left_out_tensors(cli):
    arguments = ("inspect", VECTORS / "mmdet.pth", "--size", "100x164")
    summary = json.loads(cli(*arguments, "--json").stdout)
    assert [stage["shape"] for stage in summary["stages"]] == [[8, 25, 41], [16, 13, 21], [32, 7, 11], [64, 4, 6]]
    assert summary["left_out"] == ["neck.lateral_convs.0.conv.weight"]
    text = cli(*arguments).stdout
    assert "Guessed: dialect mmdet" in text
    assert "neck (1)" in text


def test_windows_and_size_are_read_from_microsofts_buffers():
    spec = load(VECTORS / "microsoft-v2-pretrained-window.pth").spec
    assert [(stage.window, stage.pretrained_window) for stage in spec.stages] == [(8, 6), (8, 6), (8, 6), (8, 3)]
    assert spec.size == (256, 256)


def test_a_size_that_microsoft_cannot_run_names_the_nearest():
    with pytest.raises(InputError, match=r"not whole windows.*--size 224x448.*--dialect microsoft-detection"):
        run_fp32(load(VECTORS / "microsoft-v1-training.pth"), noise((256, 500)))


def test_yaml_config_as_saved_on_windows(tmp_path):
    (tmp_path / "base.yaml").write_text("MODEL:\n  SWIN:\n    WINDOW_SIZE: 7\n    QK_SCALE: 0.5\n")
    text = "# größer\nBASE: [base.yaml]\n\nDATA:\n  IMG_SIZE: 448\nTEST:\n  CROP: False\nMODEL:\n  TYPE: swin\n"
    (tmp_path / "swin.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    spec = load(VECTORS / "tutorial.pth", config=tmp_path / "swin.yaml").spec
    assert (spec.size, spec.qk_scale, spec.preprocessing.resize) == ((448, 448), 0.5, "squash")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("MODEL:\n  TYPE: swin_moe\n", "swin_moe"),
        ("MODEL:\n  SWIN:\n    DEPTHS: [2, 2, 6, 2]\n", "depths"),
        ("MODEL: !!python/object/apply:os.getcwd []\n", "Cannot parse"),
        ("BASE: [swin.yaml]\n", "loop"),
        ("", "not a Microsoft Swin config"),
    ],
)
def test_bad_yaml_config(text, cause, tmp_path):
    (tmp_path / "swin.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load(VECTORS / "tutorial.pth", config=tmp_path / "swin.yaml")
