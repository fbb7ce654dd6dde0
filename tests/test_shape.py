"""The shape of the code: typed keywords, variants in one table, and one pipeline for every model."""

import graphlib
import inspect
import re
from dataclasses import replace
from pathlib import Path

import pytest

import swin_deploy
from swin_deploy.bundle import recipes
from swin_deploy.cli import main
from swin_deploy.serving.runners import routes

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("command", ["export", "build", "verify"])
def test_every_flag_is_a_typed_keyword(command):
    parameters = inspect.signature(getattr(swin_deploy, command)).parameters
    flags = {parameter.name for parameter in main.commands[command].params} - {"as_json", "junit"}
    assert parameters.keys() - {"unknown", "transform"} == flags
    assert all(parameter.annotation not in (parameter.empty, "Any") for parameter in parameters.values())


def files_with(pattern):
    files = (path for folder in ("swin_deploy", "exporters", "calibration") for path in (ROOT / folder).rglob("*.py"))
    return {f"{path.parent.name}/{path.name}" for path in files if re.search(pattern, path.read_text())}


def test_no_step_tests_the_name_of_a_precision_or_a_backend():
    assert files_with(r"\b(precision|backend) (==|!=|in|not in) ") == set()


def test_no_step_tests_the_name_of_a_route_or_a_provider():
    names = {name for route in routes.ROUTES for name in (route.name, route.provider)}
    name = rf"""["']({"|".join(names)})["']"""
    subject = r"(route|provider|path)\w*(\.name|\(\w*\))?\)*"
    assert files_with(rf"{subject} (==|!=|in|not in) [(\[{{]?(None, )?{name}") == set()
    assert files_with(rf"{name} (==|!=|in|not in) [\w.]*(route|provider|path|runner)") == set()


def test_what_runs_a_bundle_has_no_circle_of_imports_even_a_late_one():
    imports = {}
    for path in (ROOT / "swin_deploy/serving").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        imports[module] = re.findall(r"from (swin_deploy\.serving\S*) import", path.read_text())
    graphlib.TopologicalSorter(imports).prepare()


def test_only_loading_storing_and_showing_ask_whether_a_model_is_whole():
    asking = files_with(r"(manifest|signature|request|model|loaded)\.whole\b(?!_)")
    assert asking <= {
        "making/loading.py",
        "whole/loader.py",
        "pipeline/request.py",
        "pipeline/export.py",
        "parts/stored_plan.py",
        "cli/display.py",
        "report/page.py",
    }


def test_a_row_of_the_table_decides_the_build(checkpoint_file, tmp_path, monkeypatch):
    halved = replace(recipes.RECIPES[0], half=True, tolerance=replace(recipes.FP16, outputs=41.0))
    monkeypatch.setattr(recipes, "RECIPES", (halved,))
    stages = swin_deploy.export(checkpoint_file, tmp_path, size=32).manifest.parity.stages
    limits = {stage.check: stage.min_sqnr for stage in stages}
    assert (limits["model"], limits["outputs"], limits["range"]) == (80, 41, None)
