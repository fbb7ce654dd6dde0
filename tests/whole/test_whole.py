"""Whole models, against the libraries that define them."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn

import swin_deploy
from swin_deploy import GateError, InputError
from swin_deploy.kernels import instruction_set
from swin_deploy.making.whole.eager.forward import call
from swin_deploy.serving.gpu.flavours import installed_flavours
from tests import networks
from tests.models import hf_swin, noise, small_swin
from tests.networks import PROMPT, Headed, seeded
from tests.whole.tiny import Tiny, export

needs_tensorrt = pytest.mark.skipif(not installed_flavours(), reason="TensorRT is not installed")


def sqnr(wanted, actual):
    wanted, actual = (np.nan_to_num(np.asarray(y, np.float64), neginf=0) for y in (wanted, actual))
    return 10 * np.log10((np.square(wanted).sum() + 1e-30) / (np.square(wanted - actual).sum() + 1e-45))


def worst(bundle, model, size, batch=1, **inputs):
    """The least SQNR of any output, on an input that the export never saw."""
    x = noise(size, batch)
    with torch.no_grad():
        wanted = call(model, {"pixel_values": torch.from_numpy(x), **inputs}, {})
    outputs = swin_deploy.load(bundle.path, threads=1).run(x, **{name: y.numpy() for name, y in inputs.items()})
    assert list(outputs) == list(wanted)
    return min(sqnr(wanted[name], outputs[name]) for name in wanted)


class Finishing(Headed):
    """A classifier with one more step."""

    def __init__(self, step):
        super().__init__()
        self.last = type("Step", (nn.Module,), {"forward": lambda _, y: step(y)})()

    def forward(self, x):
        return self.last(super().forward(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("upernet", "logits"),
        ("timm_features", "output_3"),
        ("over_timm", "output"),
        ("over_torchvision", "output"),
        ("Restorer", "output"),
    ],
)
def test_every_block_is_replaced_and_every_output_matches(name, output, tmp_path):
    model = seeded(getattr(networks, name))
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    hooks = [dict(part._forward_hooks) for part in model.modules()]
    bundle = export(model, tmp_path, size=64, batch="1:1:2")
    manifest = bundle.manifest
    assert output in manifest.signature.outputs
    assert (manifest.opset, manifest.format_version > 2) == (17, True)
    assert [part for part in manifest.whole.parts if part.reason] == []
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert hooks == [part._forward_hooks for part in model.modules()]
    assert not any("forward" in vars(part) for part in model.modules())
    assert worst(bundle, model, (64, 64), batch=2) > 80


@pytest.mark.thorough
def test_grounding_dino_from_a_folder_is_the_plainly_loaded_model_for_any_prompt(tmp_path):
    seeded(networks.grounding_dino).save_pretrained(tmp_path / "source")
    bundle = export(tmp_path / "source", tmp_path, size=128, example_inputs=PROMPT)
    model = transformers.GroundingDinoForObjectDetection.from_pretrained(tmp_path / "source")
    other = {"input_ids": torch.tensor([[101, 5, 1012, 6, 7, 8, 1012, 102]]), "attention_mask": torch.ones(1, 8).long()}
    assert worst(bundle, model, (128, 128), **other) > 80
    runner = swin_deploy.load(bundle.path)
    image = noise((128, 128), 1)
    exported_prompt = {name: tensor.numpy() for name, tensor in PROMPT.items()}
    np.testing.assert_array_equal(runner.run(image)["logits"], runner.run(image, **exported_prompt)["logits"])
    with pytest.raises(InputError, match="attention_mask"):
        runner.run(image, input_ids=other["input_ids"].numpy())


@pytest.mark.slow
def test_a_branch_on_the_size_is_never_frozen_silently(tmp_path):
    def doubling_at(height):
        return Tiny(lambda self, image, scores: scores * (2 if image.shape[2] == height else 1))

    with pytest.raises(InputError, match=r"becomes a Python value in the model \(line \d+ of test_whole.py"):
        export(doubling_at(48), tmp_path, size="16:24:48")
    bundle = export(doubling_at(47), tmp_path, size="16:24:48")
    with pytest.raises(InputError, match="The graph fails"):
        swin_deploy.load(bundle).run(noise((47, 20), 1))


@pytest.mark.thorough
def test_every_command_takes_a_whole_model(cli, photos, tmp_path):
    model = seeded(networks.upernet)
    source = tmp_path / "source"
    bundle = tmp_path / "bundle"
    model.save_pretrained(source)
    options = ("--size", 64, "--precision", "int8", "--batch", "1:2:4", "--input-type", "uint8")
    cli("export", "--model", source, "--outputs", "model", "--output", bundle, *options)
    assert "Replaced 5 of 5 Swin blocks" in cli("inspect", bundle).stdout
    assert ("fused kernels" in swin_deploy.load(bundle).path) == bool(instruction_set())
    assert "Replaced 5 of 5" in cli("inspect", source, "--outputs", "model", "--size", 64).stdout
    assert "logits" in json.loads(cli("predict", bundle, photos / "0", "--json").stdout)[0]["outputs"]
    cli("report", bundle, "--data", photos / "0", "--seconds", 0.01, "--output", tmp_path / "report.html")
    assert "UperNet" in (tmp_path / "report.html").read_text()
    cli("triton", bundle, "--output", tmp_path / "models")
    assert "dims: [5, 64, 64]" in (tmp_path / "models/swin/config.pbtxt").read_text()
    cli("bench", bundle, "--seconds", 0.01)
    with pytest.raises(InputError):
        swin_deploy.verify(bundle, photos / "0", model=networks.randomised(model, 1))


@pytest.mark.slow
@needs_tensorrt
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tensorrt_builds(precision, photos, tmp_path):
    options = {"backend": "tensorrt", "precision": precision, "calibration_data": photos / "0"}
    bundle = export(seeded(Headed), tmp_path, **options)
    assert bundle.manifest.engine.fused_attentions == 4
    kinds = {node.op_type for node in onnx.load(bundle.path / "model.onnx").graph.node}
    assert ("QuantizeLinear" in kinds) == (precision == "int8")


@pytest.mark.slow
@pytest.mark.parametrize("size", [32, "24:32:40"])
def test_a_grid_computed_from_the_size_stays_in_float32(size, tmp_path):
    class Warping(networks.Restorer):
        def forward(self, x):
            height, width = x.shape[2:]
            down = torch.linspace(0.5, height - 0.5, height, dtype=x.dtype) / height
            across = (torch.arange(width) + 0.5) / (width - 0.5) + torch.linspace(0.1, 9, 1)
            grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)[None]
            return super().forward(nn.functional.grid_sample(x, 1.5 * grid - 0.9, align_corners=False))

    model = seeded(Warping)
    assert worst(export(model, tmp_path, size=size), model, (32, 32)) > 80


@pytest.mark.slow
def test_integers_that_meet_a_float_become_floats(tmp_path):
    def mixed(y):
        whole = torch.arange(3) + (y > 1e9).long()
        steps = {
            "clamp": whole.clamp(0.5, 1.5),
            "clamp_by_name": torch.clamp(whole, max=1.5),
            "clamp_min": whole.clamp_min(0.5),
            "clamp_by_tensor": whole.clamp(max=0 * y + 1.5),
            "clip": whole.clip(0, 1.5),
            "whole_clamp": whole.clamp(0, 1),
            "where": torch.where(whole > 0, whole, 0.5),
            "maximum": torch.maximum(whole, 0 * y + 0.5),
            "less": whole < 1.5,
            "equal": whole == 1.5,
        }
        return {name: y + step for name, step in steps.items()}

    model = seeded(lambda: Finishing(mixed))
    assert worst(export(model, tmp_path), model, (32, 32)) > 80


@pytest.mark.slow
def test_a_changed_block_stays_traced(tmp_path):
    model = seeded(Headed)
    model.swin.layers[0].blocks[1].mlp.act = nn.Hardswish()
    bundle = export(model, tmp_path)
    assert bundle.manifest.whole.summary[0].startswith("Replaced 3 of 4 Swin blocks")
    assert bundle.manifest.whole.attentions == 1
    assert "swin.layers.0.blocks.1; no dialect's rules reproduce" in bundle.manifest.whole.summary[-1]
    assert worst(bundle, model, (32, 32)) > 80


@pytest.mark.parametrize(
    "step", [lambda y: y if y.sum() > 0 else -y, lambda y: y / y.max().item(), lambda y: torch.fft.fft(y).real]
)
def test_what_cannot_be_traced_is_named(step, tmp_path, capfd):
    with pytest.raises(InputError, match="The submodule last cannot be traced"):
        export(seeded(lambda: Finishing(step)), tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr().out == ""


def test_a_trace_that_is_not_the_model_is_refused(tmp_path):
    with pytest.raises(GateError, match="randomness"):
        export(seeded(lambda: Finishing(lambda y: y + float(np.random.default_rng().normal()))), tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_choices_pass_though_rounding_tips_them(tmp_path):
    def ranked(y):
        near_ties = y.repeat(1, 40) * torch.linspace(-1, 1, 120).roll(7)
        return dict(zip(("values", "order"), near_ties.topk(100), strict=True))

    bundle = export(seeded(lambda: Finishing(ranked)), tmp_path, precision="int8")
    ports = bundle.manifest.signature.ports
    assert (ports["order"].dtype, ports["order"].after_choice, ports["values"].after_choice) == ("int64", True, False)
    assert any("order differs" in note for note in bundle.manifest.parity.notes)
    assert swin_deploy.verify(bundle.path).passed


@pytest.mark.slow
def test_a_deep_head_is_told_the_remedy_and_it_works(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("from tests.networks import *\ndef build(): return seeded(Headed)\n")
    assert "--outputs model" in cli("export", "--model", "mine.py:build", "--outputs", "logits", status=2).output
    cli("export", "--model", "mine.py:build", "--outputs", "model", "--labels", labels(tmp_path))
    assert swin_deploy.load("bundle").manifest.scores == "output"


def labels(folder):
    (folder / "labels.txt").write_text("a\nb\nc\n")
    return folder / "labels.txt"


@pytest.mark.slow
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_the_embedding_is_the_librarys_pooled_vector(library, tmp_path):
    model, x = (
        small_swin() if library == "timm" else hf_swin(size=32, window=4, depths=[2], num_heads=[1]),
        noise((32, 32), 1),
    )
    with torch.no_grad():
        image = torch.from_numpy(x)
        pooled = model.forward_head(model.forward_features(image), True) if library == "timm" else model.swin(image)[1]
    outputs = swin_deploy.load(export(model, tmp_path, outputs="logits,embedding").path).run(x)
    assert list(outputs) == ["logits", "embedding"]
    assert sqnr(pooled, outputs["embedding"]) > 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "model,logits"}, "model"),
        ({"outputs": "logits", "example_inputs": {"a": 1}}, "is for a whole model"),
        ({"example_inputs": {"nothing": np.zeros(1)}}, "nothing"),
        ({"window": 4}, "--window"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(seeded(Headed), tmp_path, **options)


@pytest.mark.slow
def test_every_image_gets_its_own_inputs_and_every_output_has_its_place(photos, tmp_path, cli):
    class Prompted(Headed):
        def forward(self, x, prior):
            logits = super().forward(x) + prior
            return {"logits": logits, "best": logits.amax(-1)}

    bundle = export(
        seeded(Prompted), tmp_path, batch="1:2:4", example_inputs={"prior": torch.zeros(2, 1)}, fixed_inputs="prior"
    )
    runner, files = swin_deploy.load(bundle.path), [photos / "0/0.png"] * 3
    best = runner.predict(files)["best"]
    np.testing.assert_allclose(runner.predict(files, prior=[[0.0], [1], [2]])["best"] - best[0], [0, 1, 2], atol=1e-5)
    rows = json.loads(cli("predict", bundle.path, *files, "--json").stdout)
    np.testing.assert_allclose([best, [row["outputs"]["best"]["mean"] for row in rows]], best[0], atol=1e-5)


@pytest.mark.slow
def test_triton_passes_a_scalar_as_a_vector(tmp_path, cli):
    bundle = export(seeded(lambda: Finishing(lambda y: {"scores": y, "mean": y.mean()})), tmp_path)
    cli("triton", bundle.path, "--output", tmp_path / "models")
    assert '"mean" data_type: TYPE_FP32 dims: [1] }' in (tmp_path / "models/swin/config.pbtxt").read_text()


@pytest.mark.slow
def test_a_torchvision_detector_is_guarded_where_its_own_code_counts_proposals(tmp_path):
    model = seeded(networks.faster_rcnn)
    bundle = export(model, tmp_path, size=64, mean=0, std=1)
    assert bundle.manifest.signature.ports["output_0_boxes"].shape == (None, 4)
    assert worst(bundle, model, (64, 64)) > 80


@pytest.mark.slow
def test_an_output_that_follows_the_prompt_more_than_the_image_passes_in_fp16(tmp_path):
    class Prompted(Tiny):
        def forward(self, image, prompt):
            scores = super().forward(image)
            return {"scores": scores, "text": self.head(prompt) + 1e-4 * scores}

    bundle = export(Prompted(), tmp_path, example_inputs={"prompt": torch.ones(1, 16)}, precision="fp16")
    assert swin_deploy.verify(bundle).passed


def test_a_model_with_no_swin_is_traced_and_says_so(tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)))
    bundle = export(model, tmp_path, precision="int8")
    assert bundle.manifest.whole.summary == ["No Swin block was found, so the whole model is traced."]
    assert worst(bundle, model, (32, 32)) > 30


def test_a_module_may_override_to_eval_and_train(tmp_path):
    class Overriding(Tiny):
        def to(self, *args, **kwargs):
            super().to(*args, **kwargs)

        def train(self, mode=True):
            super().train(mode)

        def eval(self):
            self.train(False)

    model = Overriding()
    model.train()
    bundle = export(model, tmp_path)
    assert model.training
    assert worst(bundle, Tiny(), (32, 32)) > 80


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_one_swin_at_two_scales_is_stored_once(precision, tmp_path):
    def stored_bytes(finish):
        graph = onnx.load(export(Tiny(finish), tmp_path, precision=precision).path / "model.onnx").graph
        return sum(len(tensor.raw_data) for tensor in graph.initializer if tensor.data_type != onnx.TensorProto.INT32)

    def twice(self, image, scores):
        return scores.mean((1, 2)) + self.head(self.features(image[:, :, ::2, ::2])).mean((1, 2))

    assert stored_bytes(twice) < 1.1 * stored_bytes(None)
