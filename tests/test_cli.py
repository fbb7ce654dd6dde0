import json
import os

import pytest

import swin_deploy
from swin_deploy.cli import main
from swin_deploy.values.options import GraphOptions
from tests.models import small_swin
from tests.processes import python


def test_the_public_names():
    errors = {"GateError", "InputError", "SwinDeployError", "UnavailableError"}
    assert set(swin_deploy.__all__) == errors | {
        "__version__",
        "build",
        "export",
        "kernel_library_path",
        "load",
        "verify",
    }
    assert set(main.commands) == {
        "export",
        "build",
        "inspect",
        "verify",
        "bench",
        "report",
        "predict",
        "triton",
        "doctor",
    }


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from swin_deploy.cli import main\n"
        "for command in ([], *([name] for name in main.commands)): main([*command, '--help'], standalone_mode=False)\n"
        "assert not {'torch', 'onnx', 'onnxruntime', 'transformers'} & set(sys.modules)"
    )
    assert "--precision fp32|fp16|int8" in python(code).stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--size 0", "sides of 1 to 4096"),
        ("--size 100000", "sides of 1 to 4096"),
        ("--size 4096x4096", "pixels in all"),
        ("--size 3", "smaller than one 4x4 patch"),
        ("--size 1x2x3", "HEIGHTxWIDTH"),
        ("--size dynamic", "MIN:OPT:MAX"),
        ("--size 224:448x224", "MIN:OPT:MAX"),
        ("--size 64:32:128", "MIN <= OPT <= MAX"),
        ("--size 32:64:4096", "pixels in all"),
        ("--size 16:32:64", "window shrinks to 2x2. Use --size 28x28:32x32:64x64"),
        ("--size 32:32:64 --dialect microsoft", "no range works"),
        ("--size 32:32:64 --resize squash", "--resize is for one size"),
        ("--size 32:32:64 --backend tensorrt", "one bundle for each size"),
        ("--shortest-edge 32", "range of sizes"),
        ("--batch 8:4:2", "MIN <= OPT <= MAX"),
        ("--batch 1:8", "MIN:OPT:MAX"),
        ("--precision int4", "'fp32', 'fp16' or 'int8'"),
        ("--opset 18", "17 or 19"),
        ("--dialect keras", "torchvision"),
        ("--window 7,7,7", "one number or 2"),
        ("--mean 1,2", "2 numbers for 3 channels"),
        ("--std 0", "greater than 0"),
        ("--min-sqnr nan", "finite"),
        ("--min-agreement 99", "--check-data"),
        ("--check-data {empty}", "holds no images"),
        ("--calibration-data {empty}/none", "is not a folder"),
        ("--workspace-mib 5", "--backend tensorrt"),
        ("--model {empty}", "should hold one checkpoint"),
        ("--model {empty}/none.pth", "does not exist"),
        ("--model no-such-user/no-such-swin", "hub did not serve it"),
    ],
)
def test_bad_input_gets_status_2_and_the_cause(flags, cause, checkpoint_file, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    arguments = flags.format(empty=tmp_path).split()
    result = cli("-q", "export", "--model", checkpoint_file, "--output", tmp_path / "out", *arguments, status=2)
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_a_shape_with_channels_is_not_a_range():
    with pytest.raises(swin_deploy.InputError, match="leave out the channels"):
        swin_deploy.export(size=(3, 224, 224))


@pytest.mark.parametrize(
    ("given", "names"),
    [(None, None), ("none", ()), ([], ()), ("ids", ("ids",)), ("ids, mask,ids", ("ids", "mask")), (["ids"], ("ids",))],
)
def test_per_image_inputs_are_a_tuple_of_names(given, names):
    assert GraphOptions.take({"per_image_inputs": given}).per_image_inputs == names


@pytest.mark.parametrize("given", ["", "ids,", "none,ids", True])
def test_per_image_inputs_that_name_nothing_are_refused(given):
    with pytest.raises(swin_deploy.InputError, match="--per-image-inputs"):
        GraphOptions.take({"per_image_inputs": given})


@pytest.mark.parametrize(("arguments", "mixes"), [([], False), (["--mixes-images"], True)])
def test_mixes_images_takes_no_value(arguments, mixes):
    keywords = main.commands["export"].make_context("export", arguments).params
    assert GraphOptions.take(keywords).mixes_images is mixes


def test_an_unknown_keyword():
    with pytest.raises(swin_deploy.InputError, match="precison"):
        swin_deploy.export(precison="int8")


def test_json_is_all_that_goes_to_standard_output(checkpoint_file, tmp_path, cli):
    result = cli("export", "--model", checkpoint_file, "--size", "32X48", "--output", tmp_path / "new/bundle", "--json")
    assert "Writing the FP32 graph at 32x48" in result.stderr
    assert json.loads(result.stdout) == json.loads(cli("inspect", tmp_path / "new/bundle", "--json").stdout)


def test_doctor(cli):
    findings = {finding["name"]: finding for finding in json.loads(cli("doctor", "--json").stdout)}
    assert "CPUExecutionProvider" in findings["Providers"]["found"]
    assert {"CPU features", "GPU", "INT8 kernels", "tensorrt"} <= findings.keys()
    for finding in findings.values():
        assert not finding["found"].startswith("missing") or finding["remedy"].startswith("pip install")


@pytest.mark.parametrize(("before", "after"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_commands_turn_telemetry_off_unless_the_user_has_chosen(before, after):
    code = (
        "import os, sys; from swin_deploy.cli import main; main(['verify', '--help'], standalone_mode=False)\n"
        "assert 'onnxruntime' not in sys.modules; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert python(code, env=environment | before).stdout.split()[-1] == after


@pytest.mark.parametrize(("heads", "cause"), [(2, r"at least 1\.\d GB of memory"), (32, "limited to 2 GB")])
def test_what_cannot_fit_is_refused_before_it_is_built(heads, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("swin_deploy.pipeline.memory._memory_limit", lambda: 1e9)
    monkeypatch.delattr("swin_deploy.pipeline.export.pin")
    with pytest.raises(swin_deploy.InputError, match=cause):
        swin_deploy.export(small_swin(num_heads=[heads] * 2, always_partition=True), tmp_path, window=48)
