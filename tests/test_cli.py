import json
import os
import re
import signal

import click
import pytest

import swin_deploy
from swin_deploy.cli import display, main
from swin_deploy.making.options import GraphOptions
from tests.models import small_swin
from tests.processes import python


def test_the_public_names():
    errors = {"GateError", "InputError", "SwinDeployError", "UnavailableError"}
    assert set(swin_deploy.__all__) == errors | {
        "__version__",
        "accelerate",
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
        "compare",
        "bench",
        "report",
        "predict",
        "serve",
        "portable",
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


@pytest.mark.parametrize("name", ["export", "inspect", "verify", "bench"])
def test_help_lists_each_flag_once_under_a_heading(name, cli):
    text = cli(name, "--help").stdout
    headings = re.findall(r"^(\S.*):$", text, re.MULTILINE)
    assert (headings[0], headings[-1]) == ("Common options", "Other options")
    flags = [option.opts[0] for option in main.commands[name].params if isinstance(option, click.Option)]
    assert sorted(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)) == sorted(flags)
    assert len(re.findall(r"^  --", text.partition("Other options:")[2], re.MULTILINE)) <= 1


def test_the_help_of_export_starts_with_the_common_flags_and_says_what_values_are(cli):
    text = cli("export", "--help").stdout
    assert re.findall(r"^  (--\w+)", text, re.MULTILINE)[:4] == ["--model", "--output", "--size", "--batch"]
    for entry in ("--built-for SIZE", "--check-data FOLDER", "--min-sqnr DB", "--per-image-inputs NAMES"):
        assert entry in text


@pytest.mark.parametrize("name", ["export", "build", "inspect", "verify", "bench", "report"])
def test_every_flag_has_a_help_text_and_names_its_value(name):
    for option in main.commands[name].params:
        if isinstance(option, click.Option):
            assert option.help, option.name
            assert option.is_flag or option.metavar, option.name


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


def strict_json(text):
    """Fails on a second document, on any other text, and on NaN or Infinity."""
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("export --size 0 --json", "sides of 1 to 4096"),
        ("export --no-such-flag --json", "No such option"),
        ("export --json --size", "requires an argument"),
        ("build missing --json", "missing"),
        ("inspect missing.pth --json", "does not exist"),
        ("verify --json", "Missing argument"),
        ("bench missing --json", "missing"),
        ("bench missing --threads 0 --json", "--threads"),
        ("predict missing cat.jpg --json", "missing"),
        ("doctor extra --json", "extra argument"),
        ("report --json", "No such option"),
        ("exprot --json", "No such command"),
        ("--json export", "No such option"),
    ],
)
def test_bad_input_is_a_json_document_too(arguments, cause, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments.split(), status=2)
    document = strict_json(result.stdout)
    assert document.keys() == {"error", "exit_status"}
    assert document["exit_status"] == 2
    assert cause in document["error"]
    assert document["error"] in result.stderr
    assert cli(*arguments.replace("--json", "--no-such-flag").split(), status=2).stdout == ""


def raising(error):
    def fail(*arguments, **options):
        print("what a user's model prints")
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "status", "cause"),
    [
        (swin_deploy.GateError("Too slow."), 1, "Too slow."),
        (OSError("No space left"), 2, "No space left"),
        (swin_deploy.UnavailableError("No GPU."), 3, "No GPU."),
        (ZeroDivisionError("a bug"), 70, "ZeroDivisionError: a bug"),
        (KeyboardInterrupt(), 130, "Interrupted."),
    ],
)
def test_every_kind_of_failure_is_one_json_document(error, status, cause, cli, monkeypatch):
    monkeypatch.setattr(swin_deploy, "export", raising(error))
    result = cli("export", "--json", status=status)
    document = strict_json(result.stdout)
    assert document["exit_status"] == status
    assert cause in document["error"]
    assert cause in result.stderr

    # verify has a document of its own for every failure.
    monkeypatch.setattr(swin_deploy, "verify", raising(error))
    assert strict_json(cli("verify", "bundle", "--json", status=status).stdout)["passed"] is False


def test_sigterm_is_a_json_document(cli, monkeypatch):
    monkeypatch.setattr(swin_deploy, "export", lambda *arguments, **options: signal.raise_signal(signal.SIGTERM))
    assert strict_json(cli("export", "--json", status=143).stdout)["exit_status"] == 143


def test_a_failed_gate_keeps_its_own_document(checkpoint_file, tmp_path, cli):
    result = cli("export", "--model", checkpoint_file, "--output", tmp_path, "--min-sqnr", 199, "--json", status=1)
    assert strict_json(result.stdout)["passed"] is False
    assert "Error: " in result.stderr


def test_error_rows_keep_their_own_document(bundles, photos, tmp_path, cli):
    (tmp_path / "broken.png").write_text("not an image")
    result = cli("predict", bundles().path, photos / "0/0.png", tmp_path / "broken.png", "--json", status=2)
    assert sorted("error" in row for row in strict_json(result.stdout)) == [False, True]


def test_a_failure_between_rows_leaves_no_unfinished_list(cli, monkeypatch):
    def rows():
        yield {"image": "a.png"}
        raise KeyboardInterrupt

    monkeypatch.setattr(swin_deploy, "export", lambda *arguments, **options: display.rows_as_document(rows()))
    assert strict_json(cli("export", "--json", status=130).stdout) == {"error": "Interrupted.", "exit_status": 130}


@pytest.mark.parametrize("show", [display.document, display.rows_as_document])
def test_json_has_null_for_numbers_that_are_not_finite(show, capsys):
    show([{"label": "NaN", "values": (float("nan"), float("-inf"), 0.1)}, {"sqnr": float("inf")}])
    expected = [{"label": "NaN", "values": [None, None, 0.1]}, {"sqnr": None}]
    assert capsys.readouterr().out == json.dumps(expected, indent=1) + "\n"
    show([])
    assert capsys.readouterr().out == "[]\n"


def test_help_stays_on_standard_output_beside_json(cli):
    assert cli("export", "--json", "--help").stdout.startswith("Usage:")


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
    monkeypatch.setattr("swin_deploy.making.model.memory.memory_limit", lambda: 1e9)
    monkeypatch.delattr("swin_deploy.making.pipeline.export.write_graphs")
    with pytest.raises(swin_deploy.InputError, match=cause):
        swin_deploy.export(small_swin(num_heads=[heads] * 2, always_partition=True), tmp_path, window=48)


def test_a_bundles_summary_leads_with_the_verdict(bundles, cli):
    text = cli("inspect", bundles().path).stdout
    assert text.startswith("Parity passed")
    assert text.count("Parity passed") == 1
