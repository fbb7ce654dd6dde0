"""Containers, prefixes, side files and broken checkpoints."""

import argparse
import json
import os
import re

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

import swin_deploy
from swin_deploy.errors import InputError
from swin_deploy.making.bare.summary import summarise
from swin_deploy.making.sources.architecture import read_architecture
from swin_deploy.making.sources.labels import read_labels
from swin_deploy.making.sources.layouts import translate
from swin_deploy.making.sources.processors import processor_hints
from swin_deploy.making.sources.settings import setting
from swin_deploy.support.arrays import Size
from swin_deploy.support.sqnr import sqnr
from tests.models import (
    eager,
    hf_swin,
    load,
    noise,
    randomised,
    run_fp32,
    saved,
    small_swin,
    timm_swin,
    torchvision_swin,
)


@pytest.fixture(scope="module")
def state():
    return small_swin().state_dict()


def prefixed(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: prefixed(s, "module._orig_mod.backbone."),
        lambda s: prefixed(s, "module.") | {"n_averaged": torch.tensor(3)},
        lambda s: {"state_dict": prefixed(s, "encoder."), "args": argparse.Namespace(lr=1), "best": np.float64(3)},
        lambda s: {"anything": s, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
        lambda s: {"net": s, "acc": torch.tensor(0.9), "history": torch.ones(64)},
        lambda s: {key: tensor.double() for key, tensor in s.items()},
    ],
)
@pytest.mark.parametrize("legacy", [False, True])
def test_wrappers(wrap, legacy, state, checkpoint_file, tmp_path):
    torch.save(wrap(state), tmp_path / "m.pth", _use_new_zipfile_serialization=not legacy)
    assert load(tmp_path).sha256 == load(checkpoint_file).sha256


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, state, tmp_path):
    save_file({key: tensor.to(dtype) for key, tensor in state.items()}, tmp_path / "m.safetensors")
    weight = load(tmp_path / "m.safetensors").weights["head.weight"]
    np.testing.assert_array_equal(weight, state["head.fc.weight"].to(dtype).float())


@pytest.mark.parametrize(
    ("ema_key", "raw_key", "extra"),
    [
        ("state_dict_ema", "state_dict", {}),
        ("ema_state_dict", "model_state_dict", {}),
        ("state_dict", "ema_state_dict", {"meta": {"epoch": 1}}),
        ("state_dict", "current_model_state", {"averaging_state": {"n_averaged": torch.tensor(3)}}),
        ("swa_model", "model", {}),
        ("swa_state_dict", "net", {}),
    ],
)
def test_ema_weights_are_the_default_and_raw_ones_an_option(ema_key, raw_key, extra, state, tmp_path):
    raw = randomised(small_swin(), seed=1).state_dict()
    path = saved({ema_key: state, raw_key: prefixed(raw, "module."), **extra}, tmp_path / "m.pth")
    assert "EMA" in load(path).guesses[0]
    np.testing.assert_array_equal(load(path).weights["head.bias"], state["head.fc.bias"])
    np.testing.assert_array_equal(load(path, weights="raw").weights["head.bias"], raw["head.fc.bias"])


@pytest.mark.parametrize(
    ("ema", "raw"),
    [
        ("model_ema.module.", "model."),
        ("model_ema.", "model."),
        ("swa_model.module.", ""),
        ("ema.ema_model.", "ema.online_model."),
    ],
)
def test_an_average_inside_the_state_dict(ema, raw, state, tmp_path):
    other = randomised(small_swin(), seed=1).state_dict()
    counter = {f"{ema.partition('.')[0]}.step": torch.tensor(9)}
    path = saved({"state_dict": prefixed(state, ema) | prefixed(other, raw) | counter}, tmp_path / "m.ckpt")
    assert "EMA" in load(path).guesses[0]
    for copy, wanted in ((None, state), ("ema", state), ("raw", other)):
        np.testing.assert_array_equal(load(path, weights=copy).weights["head.bias"], wanted["head.fc.bias"])


def test_an_average_without_names_is_reported(state, tmp_path):
    path = saved({"model": state, "ema": {"decay": 0.9, "shadow_params": list(state.values())}}, tmp_path / "m.pth")
    assert "list without names" in load(path).guesses[0]
    with pytest.raises(InputError, match="copy_to"):
        load(path, weights="ema")


def test_a_copy_that_is_not_there(state, tmp_path):
    for key, copy in (("model_ema", "raw"), ("model", "ema")):
        with pytest.raises(InputError, match=f"Remove --weights {copy}"):
            load(saved({key: state}, tmp_path / "m.pth"), weights=copy)


def test_a_trainers_output_folder_points_to_its_checkpoints(tmp_path):
    for step in (500, 1000):
        (tmp_path / f"checkpoint-{step}").mkdir()
    (tmp_path / "training_args.bin").touch()
    (tmp_path / "checkpoint-1000/trainer_state.json").write_text('{"best_model_checkpoint": "out/checkpoint-500"}')
    with pytest.raises(InputError, match=r"latest is .*checkpoint-1000, and the best was .*checkpoint-500"):
        load(tmp_path)


def test_a_stored_position_index_is_used_or_refused(tmp_path):
    model, x = torchvision_swin(), noise((224, 224), 1)
    attention = model.features[1][0].attn
    attention.relative_position_index = attention.relative_position_index.view(49, 49).T.flatten()
    checkpoint = load(saved(model, tmp_path / "m.pth"))
    assert "1 stored position indices differ" in checkpoint.guesses[0]
    assert sqnr(eager(model, x), run_fp32(checkpoint, x)["logits"]) >= 90
    attention.relative_position_index[1] = 0
    with pytest.raises(InputError, match="not Swin's position index"):
        load(saved(model, tmp_path / "m.pth"))
    assert load(tmp_path / "m.pth", unused="*.relative_position_index").sha256 == load(torchvision_swin()).sha256


def test_old_timm_layout(state, checkpoint_file, tmp_path):
    old = {
        key.replace("layers.1.downsample", "layers.0.downsample").replace("head.fc", "head"): t
        for key, t in state.items()
    }
    checkpoint = load(saved(old, tmp_path / "m.pth"))
    assert (checkpoint.sha256, checkpoint.spec.dialect.name) == (load(checkpoint_file).sha256, "microsoft")


class Wrapper(torch.nn.Module):
    def __init__(self, own_classes):
        super().__init__()
        self.backbone, self.fc = small_swin(num_classes=own_classes), torch.nn.Linear(64, 3)

    def forward(self, x):
        features = self.backbone.forward_features(x).mean((1, 2))
        return {"logits": self.fc(features), "features": features}


def test_a_head_beside_the_swin(tmp_path):
    model = Wrapper(own_classes=0)
    parts = {"model": model.backbone.state_dict(), "fc": model.fc.state_dict()}
    x = noise((32, 32))
    expected = model(torch.from_numpy(x))["logits"].detach().numpy()
    for source in (model, saved(model, tmp_path / "a.pth"), saved(parts, tmp_path / "b.pth")):
        assert sqnr(expected, run_fp32(load(source), x)["logits"]) >= 90
    with pytest.raises(InputError, match=r"backbone\.head\.fc and fc .*--head"):
        load(Wrapper(own_classes=10))
    assert swin_deploy.export(Wrapper(own_classes=10), tmp_path / "bundle", head="fc").manifest.parity.passed


def test_a_fine_tuned_folder_with_a_stale_config(tmp_path):
    model = hf_swin()
    model.classifier = torch.nn.Linear(64, 3)
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size={"height": 448, "width": 320}).save_pretrained(tmp_path)
    spec = load(tmp_path).spec
    assert (spec.classes, spec.labels, spec.size) == (3, (), (448, 320))


def test_headless_and_replaced_heads(tmp_path):
    assert load(saved(small_swin(num_classes=0), tmp_path / "m.pth")).spec.classes == 0
    model = torchvision_swin()
    model.head = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(64, 3))
    assert load(model).spec.classes == 3
    model.head = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    assert load(model).spec.classes == 0
    assert "head.2.weight" in load(model).left_out


@pytest.mark.parametrize("legacy", [False, True])
def test_a_pickle_with_a_side_effect_has_none(legacy, state, checkpoint_file, tmp_path):
    class Call:
        def __init__(self, function, *arguments):
            self.reduced = (function, arguments)

        def __reduce__(self):
            return self.reduced

    marker = tmp_path / "marker"
    calls = [Call(os.mkdir, str(marker)), Call(exec, f"open({str(marker)!r}, 'w')"), Call(getattr, str, "upper")]
    torch.save({"model": state, "meta": calls}, tmp_path / "m.pth", _use_new_zipfile_serialization=not legacy)
    assert load(tmp_path / "m.pth").sha256 == load(checkpoint_file).sha256
    assert not marker.exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_programs_and_whole_models_are_refused(tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "script.pt")
    with pytest.raises(InputError, match="TorchScript"):
        load(tmp_path / "script.pt")
    torch.save(small_swin(), tmp_path / "whole.pt")
    with pytest.raises(InputError, match=r"state_dict\(\)"):
        load(tmp_path / "whole.pt")


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [lambda: small_swin(1), lambda: small_swin(2), lambda: hf_swin(depths=[2, 2], num_heads=[1, 2])]
)
def test_every_missing_or_misshapen_tensor_is_an_error(build):
    state = build().state_dict()
    assert read_architecture(translate(state)).classes == 10
    for key, tensor in state.items():
        with pytest.raises(InputError):
            read_architecture(translate(state | {key: torch.cat([tensor, tensor[:1]])}))
        if key not in ("head.fc.bias", "classifier.bias"):  # A head may be built without a bias.
            with pytest.raises(InputError):
                read_architecture(translate({name: state[name] for name in state if name != key}))


def test_a_config_reveals_a_missing_last_block_or_head(tmp_path):
    model = hf_swin()
    model.save_pretrained(tmp_path)
    for lost, cause in (("layers.3.blocks.1", "depths"), ("classifier", "classes")):
        save_file({key: t for key, t in model.state_dict().items() if lost not in key}, tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=cause):
            load(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"patch_embed.proj.weight": torch.ones(32, 3, 2, 4, 4)}, "Video Swin"),
        ({"layers.0.blocks.0.mlp._moe_layer.experts.w": torch.ones(1)}, "Swin-MoE"),
        ({"layers.0.blocks.0.spatial_mlp.weight": torch.ones(1)}, "Swin-MLP"),
        ({"layers.0.blocks.0.attn.qkv.lora_A": torch.ones(1)}, "lora_A"),
        ({"norm.bias": torch.full([64], torch.nan)}, "NaN"),
    ],
)
def test_other_models_are_refused_by_name(change, cause, state, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(saved(state | change, tmp_path / "m.pth"))


def test_a_resnet_is_not_a_swin():
    with pytest.raises(InputError, match="not a Swin"):
        load(torchvision.models.resnet18())


@pytest.mark.parametrize("name", ["m.pth", "m.safetensors"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99])
def test_truncated_file(name, share, state, tmp_path):
    path = tmp_path / name
    (torch.save if name.endswith("pth") else save_file)(dict(state), path)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(InputError, match="truncated"):
        load(path)


def test_v2_without_a_recorded_window_names_the_flag(tmp_path):
    with pytest.raises(InputError, match="--window"):
        load(saved(timm_swin(2, 256, 8), tmp_path / "timm.pth"))
    with pytest.raises(InputError, match="--built-for"):
        load(saved(hf_swin(2, 256, 8), tmp_path / "hf.pth"), window=8)


def test_timm_hub_folder(tmp_path):
    options = {"embed_dim": 8, "depths": (2, 2, 2, 2), "num_heads": (1, 2, 2, 4), "num_classes": 2}
    model = timm.create_model("swinv2_base_window12to16_192to256", **options)
    timm.models._hub.save_for_hf(model, tmp_path, model_config={"label_names": ["a", "b"]})
    spec = load(tmp_path).spec
    assert [(stage.window, stage.pretrained_window) for stage in spec.stages] == [(16, 12)] * 3 + [(16, 6)]
    assert (spec.size, spec.labels, spec.preprocessing.crop_fraction) == ((256, 256), ("a", "b"), 0.9)
    assert spec.stages == load(model).spec.stages


@pytest.mark.parametrize(("written", "size"), [(224.0, (224, 224)), ([192.0, 256], (192, 256)), ("224", (224, 224))])
def test_a_size_may_be_written_with_a_point_or_quotes(written, size):
    assert setting({"image_size": written}, "image_size", Size) == size


def test_a_size_with_a_fraction_is_refused():
    with pytest.raises(ValueError, match=r"image_size is 224\.5"):
        setting({"image_size": 224.5}, "image_size", Size)


def test_config_json_with_a_byte_order_mark(tmp_path):
    hf_swin(num_labels=2).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"id2label": {"1": "猫", "0": "café"}}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    assert load(tmp_path).spec.labels == ("café", "猫")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.txt", "café, noir\n猫"),
        ("l.txt", "\ufeff\r\n café, noir \r\n\r\n猫\r\n\r\n"),
        ("l.txt", "café, noir\r猫\r"),
        ("l.json", '\ufeff["café, noir", "猫"]'),
        ("l.JSON", '{"1": "猫", "0": "café, noir"}'),
        ("l.json", '{"猫": 1, "café, noir": 0}'),
        ("l.json", '{"猫": "1", "café, noir": "0"}'),
        ("l.json", '{"0": ["n01", "café, noir"], "1": ["n02", "猫"]}'),
        ("l.txt", "1 猫\n0 café, noir"),
        ("l.txt", "猫\t1\ncafé, noir\t0"),
        ("l.txt", "1. 猫\n0. café, noir"),
        ("l.txt", "1 - 猫\n0 - café, noir"),
        ("l.csv", 'ClassId,SignName\n1,猫\n0,"café, noir"'),
        ("l.csv", ',0\n1,猫\n0,"café, noir"'),
        ("l.txt", "0: café, noir\n1: 猫"),
        ("l.txt", "{0: 'café, noir',\n 1: '猫'}"),
        ("l.csv", 'name,index\n猫,1\n"café, noir",0\n,\n'),
        ("l.csv", 'class_id;label;;\r\n"1";"猫";;\r\n"0";"café, noir";;\r\n'),
        ("l.csv", '"café, noir"\n猫\n'),
        ("l.csv", "sep=;\nindex;name\n0;café, noir\n1;猫\n"),
    ],
)
def test_label_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_labels(tmp_path / name) == ("café, noir", "猫")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("café\nb".encode("cp1252"), "UTF-8"),
        ("a\nb".encode("utf-16"), "UTF-8"),
        (b"name\na\nb", "3 labels for 2"),
        (b"1,a\n2,b", "0 is missing"),
        (b"1 a\n2 b", "0 is missing"),
        (b"a,0\nb,0", "1 is missing"),
        (b"a,0\nb", "line 2"),
        (b"index,kind,note\n0,a,seen\n1,b,seen", "header has 3 columns"),
        (b"b,1,seen\na,0,seen", "add a header"),
    ],
)
def test_bad_label_files(content, cause, tmp_path):
    (tmp_path / "l.txt").write_bytes(content)
    with pytest.raises(InputError, match=re.escape(cause)):
        load(small_swin(num_classes=2), labels=tmp_path / "l.txt")


@pytest.mark.parametrize(
    "names",
    [
        ("grade 1", "grade 0"),
        ("1 star", "2 stars"),
        ("747 jet", "380 jet"),
        ("1", "0"),
        ("Mazda 3", "Model 3"),
        ("4:3", "1:1"),
    ],
)
def test_numbers_that_are_part_of_the_names(names, tmp_path):
    (tmp_path / "l.txt").write_text("\n".join(names))
    assert read_labels(tmp_path / "l.txt") == names


def test_a_label_file_names_the_classes(tmp_path):
    (tmp_path / "l.txt").write_text("cat\ndog\n")
    assert load(small_swin(num_classes=2), labels=tmp_path / "l.txt").spec.labels == ("cat", "dog")


@pytest.mark.parametrize(
    "family",
    [
        *("ViT", "DeiT", "Beit", "Siglip", "ConvNext", "MobileNetV1", "MobileNetV2", "Donut", "DPT"),
        *("Segformer", "MaskFormer", "Mask2Former", "OneFormer", "Bit", "Blip", "CLIP"),
        *("Detr", "ConditionalDetr", "DeformableDetr", "GroundingDino"),
    ],
)
def test_a_processor_file_without_a_mean_gets_that_of_its_class(family):
    theirs = getattr(transformers, f"{family}ImageProcessorPil")
    ours = processor_hints({"image_processor_type": f"{family}ImageProcessor", "size": 224}).preprocessing
    np.testing.assert_allclose(np.broadcast_to(ours.mean, 3), theirs.image_mean)
    np.testing.assert_allclose(np.broadcast_to(ours.std, 3), theirs.image_std)


@pytest.mark.parametrize("size", [[480, 640], {"height": 640, "width": 480}])
def test_donut_lists_the_width_first(size):
    config = {"image_processor_type": "DonutImageProcessor", "size": size}
    theirs = transformers.DonutImageProcessorPil.from_dict(config).size
    assert processor_hints(config).size == (theirs.height, theirs.width) == (640, 480)


@pytest.mark.parametrize(
    ("name", "value"), [("mean", 123.7), ("std", 58.4), ("mean", float("nan")), ("std", float("inf")), ("std", 0)]
)
def test_an_unusable_normalisation_names_its_flag(name, value, tmp_path):
    hf_swin().save_pretrained(tmp_path)
    processor = {"size": 224, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, f"image_{name}": [0.5, value, 0.5]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    with pytest.raises(InputError, match=f"--{name}"):
        load(tmp_path)
    assert getattr(load(tmp_path, **{name: (0.25,)}).spec.preprocessing, name) == (0.25,) * 3


def test_parameters_and_macs_match_pytorch():
    model = torchvision_swin()
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 200, 260))
    summary = summarise(load(model), (200, 260))
    assert summary["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert summary["macs"] == counter.get_total_flops() // 2
