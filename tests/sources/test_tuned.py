"""Fine-tuned variants: each matches its own forward pass, is refused with a remedy, or rests on a named guess."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import swin_deploy
from swin_deploy.cli import main
from swin_deploy.errors import InputError
from swin_deploy.support.sqnr import sqnr
from tests.combinations import in_turn
from tests.models import eager, hf_swin, load, noise, randomised, run_fp32, saved, small_swin

SMALL = {"size": 32, "window": 4, "depths": [2, 1], "num_heads": [1, 2], "embed_dim": 8}
X = noise((32, 32), 1)


class GeM(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x.clamp(min=1e-6).pow(self.p + 3).mean((1, 2)).pow(1 / (self.p + 3))


NECKS = {
    None: nn.Identity,
    "batch": lambda: nn.BatchNorm1d(16),
    "bare batch": lambda: nn.BatchNorm1d(16, affine=False),
    "layer": lambda: nn.LayerNorm(16),
    "group": lambda: nn.GroupNorm(4, 16),
    "rms": lambda: nn.RMSNorm(16),
    "linear": lambda: nn.Linear(16, 16),
    "tanh": nn.Tanh,
}
HEADS = {
    "linear": lambda: nn.Linear(16, 3),
    "no bias": lambda: nn.Linear(16, 3, bias=False),
    "dropout": lambda: nn.Sequential(nn.Dropout(), nn.Linear(16, 3)),
    "deep": lambda: nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3)),
}


class Tuned(nn.Module):
    def __init__(self, neck=None, pooling="average", head="linear", activation="gelu"):
        super().__init__()
        self.backbone = small_swin(num_classes=0, **SMALL)
        for name, part in self.backbone.named_modules():
            if name.endswith("mlp") and activation != "gelu":
                part.act = {"silu": nn.SiLU, "mish": nn.Mish}[activation]()
        self.pool = {"average": lambda x: x.mean((1, 2)), "max": lambda x: x.amax((1, 2)), "gem": GeM()}[pooling]
        self.neck, self.head = NECKS[neck](), HEADS[head]()
        if neck and "batch" in neck:
            self.neck.running_mean += torch.linspace(-1, 1, 16)
            self.neck.running_var += torch.linspace(-0.5, 2, 16)
        randomised(self)

    def forward(self, x):
        return self.head(self.neck(self.pool(self.backbone.forward_features(x))))


def adapted(model, config):
    """With every trained tensor moved from where it starts, which for most kinds changes nothing."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model.eval()


def mostly(usual, *others):
    return st.just(usual) | st.sampled_from(others)


def is_supported(neck, pooling, activation):
    return neck in (None, "batch", "bare batch", "layer") and (pooling, activation) == ("average", "gelu")


def with_lora(model):
    return adapted(model, peft.LoraConfig(r=2, lora_alpha=5, target_modules=["qkv", "fc2"]))


def assert_fair_refusal(refusal, supported):
    """Only an unsupported model is refused, and the message names a flag and does not blame the file."""
    assert not supported, refusal
    assert "--" in str(refusal)
    assert "incomplete" not in str(refusal)


VARIANTS = {
    "neck": mostly(*NECKS),
    "pooling": mostly("average", "max", "gem"),
    "head": mostly(*HEADS),
    "activation": mostly("gelu", "silu", "mish"),
    "adapter": st.booleans(),
}


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(**VARIANTS)
def test_a_live_variant_is_right_or_refused(neck, pooling, head, activation, adapter):
    """Here the gate is what refuses a wrong guess, so the whole export is the unit."""
    model = Tuned(neck, pooling, head, activation)
    if adapter:
        model = with_lora(model)
    with tempfile.TemporaryDirectory() as folder:
        try:
            bundle = swin_deploy.export(model, folder, size=32)
        except swin_deploy.SwinDeployError as error:
            assert_fair_refusal(error, is_supported(neck, pooling, activation))
            return
        logits = swin_deploy.load(bundle).run(X).get("logits")
        if logits is None:
            assert head == "deep"
            assert "features, not logits" in CliRunner().invoke(main, ["inspect", folder]).stdout
        else:
            assert sqnr(eager(model, X), logits) >= 80


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(**VARIANTS, as_folder=st.booleans())
def test_a_stored_variant_is_right_or_refused_or_names_its_guess(neck, pooling, head, activation, adapter, as_folder):
    """The gate's reference would share the loader's guesses, so the loader is the unit."""
    model = Tuned(neck, pooling, head, activation)
    supported = is_supported(neck, pooling, activation)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        file = saved(model, folder / "base.pth")
        source = folder if as_folder else file
        base = None
        if adapter:
            model = with_lora(model)
            if as_folder:
                source, base = folder / "adapter", file
                model.save_pretrained(source)
            else:
                saved(model, file)
        try:
            checkpoint = load(source, base=base)
        except InputError as error:
            unmerged = adapter and not as_folder
            assert_fair_refusal(error, supported and not unmerged)
            return

    if problem := checkpoint.head_problem:
        assert checkpoint.spec.classes == 0
        if problem.deep:
            assert head == "deep"
        else:
            assert_fair_refusal(problem, supported)
    elif sqnr(eager(model, X), run_fp32(checkpoint, X)["logits"]) < 80:
        wrong = {
            "--pooling": pooling != "average",
            "--activation": activation != "gelu",
            "is a LayerNorm": neck == "group",
            "no activation around it": neck == "tanh",
        }
        needed = [words for words, is_wrong in wrong.items() if is_wrong]
        assert needed
        assert [words for words in needed if words not in " ".join(checkpoint.guesses)] == []


def test_the_summary_lists_the_guesses_that_the_gate_could_not_test(tmp_path, cli):
    file = saved(Tuned(pooling="max"), tmp_path / "m.pth")
    summary = cli("export", "--model", file, "--size", 32, "--output", tmp_path / "b").stdout
    assert "--pooling" in summary
    assert "a reference that shares" in summary


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "neck"), in_turn(["fp32", "fp16", "int8"], ["layer", "batch"]))
def test_max_pooling_by_a_flag_and_a_neck(neck, precision, tmp_path, photos):
    model = Tuned(neck, "max")
    bundle = swin_deploy.export(
        saved(model, tmp_path / "m.pth"), tmp_path / "b", size=32, pooling="max", precision=precision
    )
    assert sqnr(eager(model, X), swin_deploy.load(bundle).run(X)["logits"]) >= bundle.manifest.min_sqnr
    assert swin_deploy.verify(bundle, photos / "0").passed


@pytest.mark.slow
def test_tensors_that_may_lie_before_the_head(tmp_path, cli):
    model = Tuned()
    model.projector = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4))
    path = saved(model, tmp_path / "m.pth")
    arguments = ("export", "--model", path, "--size", 32, "--output", tmp_path / "b")
    assert "projector.0 may lie between" in cli(*arguments, status=2).stderr
    assert "may lie between" in cli("inspect", path).stdout
    assert "stage2 16x4x4" in cli(*arguments, "--outputs", "features").stdout
    assert "logits 3" in cli(*arguments, "--unused", "projector").stdout
    assert "your own module" in swin_deploy.export(model, tmp_path / "b").manifest.parity.verdict


@pytest.mark.parametrize(
    "layers",
    [
        {"attention": nn.Linear(16, 1), "head": nn.Linear(16, 3)},
        {"fc": nn.Linear(16, 8), "metric_fc": nn.Linear(8, 3)},
        {"head": nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))},
    ],
)
def test_other_heads_that_give_no_logits(layers, tmp_path):
    model = nn.ModuleDict({"backbone": Tuned().backbone, **layers})
    assert load(saved(model, tmp_path / "m.pth")).spec.classes == 0


def test_a_live_head_under_weight_norm(tmp_path):
    model = Tuned()
    randomised(nn.utils.parametrizations.weight_norm(model.head))
    assert sqnr(eager(model, X), swin_deploy.load(swin_deploy.export(model, tmp_path)).run(X)["logits"]) >= 80


def test_the_features_of_a_wrapped_swin_do_not_rest_on_the_wrapper(tmp_path):
    manifest = swin_deploy.export(Tuned(), tmp_path, outputs="features").manifest
    assert not manifest.parity.basis.own_module
    assert "hands the image to backbone as it is" in manifest.source.guesses[-1]


def test_a_deep_head_in_a_transformers_folder(tmp_path, cli):
    model = hf_swin(**SMALL)
    model.classifier = HEADS["deep"]()
    model.save_pretrained(tmp_path / "m")
    arguments = ("export", "--model", tmp_path / "m", "--output", tmp_path / "b")
    assert "The outputs are features, not logits" in cli(*arguments).stdout
    for flags in (("--outputs", "logits"), ("--head", "classifier.2")):
        assert "not one linear layer" in cli(*arguments, *flags, status=2).stderr


TARGETS = {"target_modules": ["q_proj", "v_proj", "fc1"], "modules_to_save": ["classifier"]}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, bias="all", use_rslora=True, rank_pattern={"fc1": 3}, **TARGETS),
    "dora": lambda: peft.LoraConfig(
        r=2, use_dora=True, target_modules=["projection", "o_proj"], modules_to_save=["classifier"]
    ),
    "pissa": lambda: peft.LoraConfig(r=2, init_lora_weights="pissa", **TARGETS),
    "ia3": lambda: peft.IA3Config(feedforward_modules=["fc1"], **TARGETS),
    "loha": lambda: peft.LoHaConfig(r=2, **TARGETS),
    "lokr": lambda: peft.LoKrConfig(r=2, **TARGETS),
    "oft": lambda: peft.OFTConfig(oft_block_size=4, **TARGETS),
    "vera": lambda: peft.VeraConfig(r=4, **TARGETS),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_with_a_new_head_live_and_as_a_folder(kind, tmp_path):
    hf_swin(**SMALL).save_pretrained(tmp_path / "base")
    base = transformers.SwinForImageClassification.from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    model = adapted(base, ADAPTERS[kind]())
    model.save_pretrained(tmp_path / "adapter")
    expected = eager(model, X)
    for source in (model, tmp_path / "adapter"):
        assert sqnr(expected, run_fp32(load(source), X)["logits"]) >= 80
    assert sqnr(expected, eager(model, X)) == 200


@pytest.mark.slow
def test_an_adapters_base_is_found_again_and_never_run(tmp_path, photos, monkeypatch):
    hf_swin(**SMALL).save_pretrained(tmp_path / "base")
    model = adapted(hf_swin(**SMALL), ADAPTERS["lora"]())
    assert swin_deploy.export(model, tmp_path / "b").manifest.parity.reference == "the live PeftModel"
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="--base"):
        load(tmp_path / "adapter")
    bundle = swin_deploy.export(tmp_path / "adapter", tmp_path / "b", base=tmp_path / "base")
    assert str(tmp_path) not in (bundle.path / "manifest.json").read_text()
    assert swin_deploy.verify(bundle, photos / "0").passed
    monkeypatch.chdir(tmp_path)
    Path("trap.py").write_text("open('marker', 'w')")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    traps = [{"base_model_name_or_path": "trap.py:f"}, {"megatron_config": {"a": 1}, "megatron_core": "trap"}]
    for trap, cause in zip(traps, ("does not exist", "sets megatron_config"), strict=True):
        Path("adapter/adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "base"} | trap))
        with pytest.raises(InputError, match=cause):
            swin_deploy.export("adapter", "c")
    assert not Path("marker").exists()


def timm_folder(folder, **arguments):
    small = {"embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2), "num_classes": 3, "img_size": 64, "window_size": 4}
    model = randomised(timm.create_model("swinv2_tiny_window8_256", **small | arguments))
    timm.models._hub.save_for_hf(model, folder, model_args=small | arguments, safe_serialization=True)
    return model


@pytest.mark.parametrize("arguments", [{"act_layer": "gelu_tanh"}, {"global_pool": "max"}, {"window_size": [2, 2]}])
def test_timm_model_args(arguments, tmp_path):
    model, x = timm_folder(tmp_path, **arguments), noise((64, 64), 1)
    assert sqnr(eager(model, x), run_fp32(load(tmp_path), x)["logits"]) >= 90


@pytest.mark.parametrize(
    "arguments",
    [
        {"qk_norm": True},
        {"act_layer": "mish"},
        {"global_pool": "avgmax"},
        {"norm_layer": "rmsnorm"},
        {"window_size": [4, 2]},
    ],
)
def test_timm_model_args_that_are_refused_by_name(arguments, tmp_path):
    timm_folder(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": config["model_args"] | arguments}))
    with pytest.raises(InputError, match=next(iter(arguments))):
        load(tmp_path)


def test_the_args_of_a_timm_training_checkpoint(tmp_path):
    model, x = timm_folder(tmp_path / "m", act_layer="relu", global_pool="max"), noise((64, 64), 1)
    shutil.rmtree(tmp_path / "m")
    args = argparse.Namespace(model="swinv2_tiny_window8_256", img_size=64, input_size=None, gp="max", crop_pct=0.8)
    vars(args).update(mean=[0.5] * 3, std=None, interpolation="", model_kwargs={"act_layer": "relu", "window_size": 4})
    checkpoint = load(saved({"state_dict": model.state_dict(), "args": args}, tmp_path / "last.pth.tar"))
    assert sqnr(eager(model, x), run_fp32(checkpoint, x)["logits"]) >= 90
    pixels = checkpoint.spec.preprocessing
    assert (checkpoint.spec.size, pixels.crop_fraction, pixels.mean, pixels.std[0]) == (
        (64, 64),
        0.8,
        (0.5,) * 3,
        0.229,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("MODEL:\n  NAME: swin", "sets nothing"),
        ("MODEL:\nSWIN:\n  WINDOW_SIZE: 4\nDATA:\n  IMG_SIZE: 32", "SWIN is outside its section"),
        ("MODEL:\n  SWIN:\n    WINDOWSIZE: 4", "MODEL.SWIN.WINDOWSIZE"),
        ("MODEL:\n  SWIN:\n    WINDOW_SIZE: four", "MODEL.SWIN.WINDOW_SIZE is 'four'"),
        ("MODEL:\n  SWIN:\n\tWINDOW_SIZE: 4", "line 3"),
        ("MODEL:\n  SWIN:\n    EMBED_DIM: 96", "width 96"),
        ("DATA:\n  INTERPOLATION: cubic", "DATA.INTERPOLATION"),
        ("TEST:\n  CROP: maybe", "TEST.CROP"),
    ],
)
def test_a_yaml_error_names_its_line_or_key(text, cause, checkpoint_file, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load(checkpoint_file, config=tmp_path / "c.yaml")


def test_a_quoted_false_is_false(checkpoint_file, tmp_path):
    (tmp_path / "c.yaml").write_text('TEST:\n  CROP: "False"')
    assert load(checkpoint_file, config=tmp_path / "c.yaml").spec.preprocessing.resize == "squash"
