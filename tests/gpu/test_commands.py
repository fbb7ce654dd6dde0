"""`doctor --check`, `benchmarks.gpu` and Ray, each with a GPU."""

import json
import logging
import os
import pickle
import re
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import swin_deploy
from swin_deploy import kernels
from swin_deploy.bundle.recipes import RECIPES
from swin_deploy.measuring import checkup
from swin_deploy.serving.predict.cluster import Cluster, Worker, _parse_reply
from swin_deploy.serving.predict.job import Job
from swin_deploy.serving.runners.routes import choose_route
from swin_deploy.support.progress import log
from tests.models import hf_swin
from tests.serving.test_predict import OVERFLOWING, interrupt_after, lines, press_control_c


@pytest.fixture
def check(cli, monkeypatch):
    """Runs `doctor --check` for some recipes, and returns its rows by path and precision."""
    monkeypatch.setattr(checkup, "SIZE", 36)
    monkeypatch.setattr(checkup, "_ARCHITECTURE", {"embed_dim": 16, "depths": [2], "num_heads": [1], "num_labels": 20})
    monkeypatch.setattr(checkup, "_TIMED_RUNS", 1)
    monkeypatch.setattr(checkup, "_WARM_UP_RUNS", 0)

    def run(*wanted, status=0):
        monkeypatch.setattr(checkup, "RECIPES", [r for r in RECIPES if f"{r.backend} {r.precision}" in wanted])
        document = json.loads(cli("doctor", "--check", "--json", status=status).stdout)
        assert "CPU" in [finding["name"] for finding in document["findings"]]
        return {(row["path"], row["precision"]): row for row in document["checks"]}

    return run


@pytest.mark.slow
def test_doctor_verifies_and_times_every_route(check, simulated, monkeypatch):
    monkeypatch.setattr(checkup, "installed_flavours", lambda: ["tensorrt"])
    monkeypatch.setenv("SWIN_DEPLOY_ISA", "avx2")
    rows = check("onnxruntime fp16", "tensorrt int8")
    assert os.environ["SWIN_DEPLOY_ISA"] == "avx2"
    monkeypatch.delenv("SWIN_DEPLOY_ISA")
    paths = {"CPU, standard operators", "CUDA provider", "tensorrt", "tensorrt, CUDA graphs"}
    if best := kernels.instruction_set():
        paths |= {f"CPU, {name} kernels" for name in ("portable", "avx2", best)}
    assert {path for path, _ in rows} >= paths
    assert {row["status"] for row in rows.values()} == {"passed"}
    assert all(row["sqnr"] >= 15 and row["milliseconds"] > 0 for row in rows.values())


def test_doctor_reports_each_failure_and_goes_on(check, simulated, monkeypatch):
    simulated.distort = np.negative
    monkeypatch.setattr(checkup, "installed_flavours", lambda: ["tensorrt"])
    monkeypatch.setattr(kernels, "fails_self_check", lambda name: name == "avx2")
    monkeypatch.setattr(kernels, "CAPS", ("avx2", "a set that this CPU lacks"))
    rows = check("onnxruntime fp32", "tensorrt fp32", status=1)
    failed = {path: row["detail"] for (path, _), row in rows.items() if row["status"] == "failed"}
    assert failed.keys() == {"CPU, avx2 kernels", "CUDA provider", "tensorrt"}
    assert "logits has -6.0 dB" in failed["CUDA provider"]
    assert rows["CPU, standard operators", "fp32"]["status"] == "passed"


def test_doctor_does_not_pass_a_route_that_fails_to_open_or_falls_back(simulated, engines):
    bundle = engines()
    route = choose_route(bundle.manifest.recipe)
    simulated.refused = {"cudaStreamEndCapture"}
    assert checkup._try("graphs", bundle, route, checkup._why_no_graph).status == "not run"
    simulated.refused = {"cudaMalloc"}
    assert "out of memory" in checkup._try("engine", bundle, route).detail


@pytest.mark.slow
def test_doctor_says_what_it_could_not_run(check, simulated, cli, monkeypatch):
    simulated.present = False
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(checkup, "RECIPES", RECIPES[:1])
    monkeypatch.setattr(checkup, "_export_options", lambda recipe, folder: {"min_sqnr": 199})
    table = " ".join(cli("doctor", "--check", status=1).stdout.split())
    assert "Export for onnxruntime fp32 failed Parity failed" in table
    assert "CUDA provider not run it needs onnxruntime-gpu TensorRT not run it needs a GPU" in table
    monkeypatch.setattr(checkup, "find_spec", lambda name: None)
    assert "swin-deploy verify" in cli("doctor", "--check", status=3).stderr


@pytest.mark.slow
def test_doctor_does_not_fail_what_the_machine_does_not_offer(simulated, bundles):
    bundle = bundles("fp32", backend="tensorrt", engine="none")
    simulated.capability = (7, 5)
    (trial,) = checkup._try_engine(bundle, choose_route(bundle.manifest.recipe), "tensorrt-rtx")
    assert (trial.status, "--precision fp16" in trial.detail) == ("not run", True)
    simulated.present = False
    trial = checkup._try_route(bundle, choose_route(bundle.manifest.recipe, "cuda"))
    assert (trial.status, "it needs a GPU" in trial.detail) == ("not run", True)


def test_a_gpu_that_is_refused_on_a_ray_worker_fails_the_gate(simulated, bundles, monkeypatch):
    ray = pytest.importorskip("ray")
    bundle = bundles()
    files = {path.name: path.read_bytes() for path in bundle.path.iterdir()}
    monkeypatch.setattr(ray, "get", lambda reference: (Job(bundle, provider="cuda"), files))
    simulated.distort = np.negative
    with pytest.raises(swin_deploy.GateError, match="On a Ray worker"):
        _parse_reply(Worker(pickle.dumps(None)).reply("[]"))


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """Sends to the CPU whatever PyTorch is asked to put on a GPU."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.pin_memory:
            return arguments[0]
        arguments = ["cpu" if isinstance(each, str) and each == "cuda" else each for each in arguments]
        return function(*arguments, **keywords or {})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_benchmark_keeps_what_it_has_when_time_runs_out(simulated, photos, tmp_path, monkeypatch):
    from benchmarks import gpu as benchmark

    def compile_and_use_up_the_time(model, **options):
        monkeypatch.setattr(benchmark, "time", SimpleNamespace(monotonic=lambda: float("inf")))
        return model

    event = SimpleNamespace(record=tuple, elapsed_time=lambda end: 1.0)
    cuda = SimpleNamespace(is_available=lambda: True, Event=lambda enable_timing: event, synchronize=tuple)
    monkeypatch.setattr(benchmark, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr(benchmark.torch, "compile", compile_and_use_up_the_time)
    monkeypatch.setattr(benchmark.common, "show_progress", tuple)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    hf_swin(size=32, window=4, embed_dim=16, depths=[2], num_heads=[1]).save_pretrained(tmp_path / "model")
    arguments = ["--model", tmp_path / "model", "--calibration", photos / "0", "--validation", photos / "1"]
    arguments += ["--batch", 2, "--batch", 3, "--seconds", 0, "--work", tmp_path / "work"]
    with OnTheCpu():
        done = CliRunner().invoke(benchmark.main, list(map(str, arguments)), catch_exceptions=False)
    results = json.loads((tmp_path / "work/gpu.json").read_text())["results"]
    assert [result.get("missing") for result in results] == [None] * 8 + ["out of time"] * 6
    assert all(result["sqnr"] >= 20 and result["compute"] <= result["with_copies"] for result in results[:7])
    assert "| out of time | " in done.stdout

    (tmp_path / "empty").mkdir()
    engines = benchmark.Engines(str(tmp_path / "empty"), tmp_path, photos, "tensorrt-rtx")
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(benchmark, "torch_contender", lambda *arguments, **options: "not tried")
    assert re.match("failed: .*empty", benchmark.prepare(engines, np.zeros(1), 1, ExitStack())["swin-deploy INT8"])
    simulated.present = False
    assert CliRunner().invoke(benchmark.main, list(map(str, arguments))).exit_code == 3


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("ray_offline")
def test_ray_waits_for_a_gpu_node_resumes_a_local_run_and_gives_error_rows(
    simulated, bundles, photos, tmp_path, cli, in_child_processes, monkeypatch
):
    """The head has nothing to offer. As an autoscaler would, the test adds a node once the run has asked for one."""
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    np.save(tmp_path / "overflows.npy", OVERFLOWING)
    output = tmp_path / "rows.jsonl"
    arguments = ["predict", bundles().path, photos, tmp_path / "overflows.npy", "--output", output]
    arguments += ["--full-scale", 1, "--threads", 1, "--provider", "cuda"]
    with monkeypatch.context() as patch:
        interrupt_after(8, patch, press_control_c)
        cli(*arguments, status=130)

    class Autoscaler(logging.Handler):
        def emit(self, record):
            if "1 CPU and 1 GPU yet" in record.getMessage():
                # A cluster that we started ourselves would never grow.
                with pytest.raises(swin_deploy.UnavailableError, match="No node of the cluster has 1 CPU and 1 GPU"):
                    Cluster(Job(bundles(), provider="cuda", ray="local"))
                cluster.add_node(num_cpus=1, num_gpus=1)

    monkeypatch.setattr(log, "handlers", [Autoscaler()])
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    in_child_processes("default_worker.py")
    cluster = cluster_utils.Cluster(True, head_node_args={"num_cpus": 0, "num_gpus": 0, "include_dashboard": False})
    try:
        assert "8 of 13 images are done" in cli(*arguments, "--ray", cluster.address, status=2).stderr
    finally:
        cluster.shutdown()
    *good, bad = lines(output)
    assert [list(row) for row in good] == [["image", "classes"]] * 12
    assert "logits contains NaN" in bad["error"]
