"""Each of a list of faults, planted in every kind of part, is found in each part that has it."""

import importlib
import inspect
import shutil
from pkgutil import iter_modules

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import swin_deploy
from swin_deploy.bundle.store import Bundle, seal
from swin_deploy.making.parts import kinds
from tests.fusion.hybrid import export_hybrid, hybrid
from tests.fusion.zoo import zoo
from tests.models import small_swin

END = 2**31
# Each is an axis of the part's result, and the pieces of it that are joined again, as (start, stop, factor).
FAULTS = {
    "a doubled channel": (-1, [(0, 3, 1), (3, 4, 2), (4, END, 1)]),
    "two swapped channels": (-1, [(-1, END, 1), (1, -1, 1), (0, 1, 1)]),
    "a halved last row": (1, [(0, -1, 1), (-1, END, 0.5)]),
    "a shift by one": (1, [(1, END, 1), (0, 1, 1)]),
}
ONLY_IN_HYBRID = {"gathered attention", "channel means"}
# The mean of each channel has one row, so a shift leaves it as it is.
HARMLESS = {("a shift by one", "channel means")}


def every_kind():
    modules = (importlib.import_module(f"{kinds.__name__}.{each.name}") for each in iter_modules(kinds.__path__))
    classes = (each for module in modules for _, each in inspect.getmembers(module, inspect.isclass))
    return {each.kind for each in classes if isinstance(vars(each).get("kind"), str)}


def with_fault(bundle, fault, folder):
    """A copy in which every part has the fault. A part is judged on the graph's own inputs, so none hides another."""
    axis, pieces = FAULTS[fault]
    shutil.copytree(bundle, folder)
    model = onnx.load(folder / "model.onnx")
    results = {part.results[-1] for part in bundle.manifest.plan}

    def constant(name, value):
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        return name

    def spoiled(sound, result):
        nodes = []
        names = [f"{result}/piece{index}" for index in range(len(pieces))]
        for name, (start, stop, factor) in zip(names, pieces, strict=True):
            bounds = [constant(f"{name}/{index}", np.array([value])) for index, value in enumerate((start, stop, axis))]
            nodes.append(make_node("Slice", [sound, *bounds], [f"{name}/cut"]))
            nodes.append(make_node("Mul", [f"{name}/cut", constant(f"{name}/factor", np.float32(factor))], [name]))
        return [*nodes, make_node("Concat", names, [result], axis=axis)]

    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        for slot, result in enumerate(node.output):
            if result in results:
                node.output[slot] = f"{result}/sound"
                nodes += spoiled(node.output[slot], result)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    onnx.save(model, folder / "model.onnx")
    seal(Bundle(folder, bundle.manifest))
    return folder


def assert_found(fault, bundle, model, folder):
    report = swin_deploy.verify(with_fault(bundle, fault, folder), model=model, min_sqnr=0)
    by_route = [stage for stage in report.stages if stage.check == "blocks" and stage.status != "not run"]
    assert by_route
    faulty = {part.name for part in bundle.manifest.plan if (fault, part.kind) not in HARMLESS}
    for stage in by_route:
        assert faulty - set(stage.faulty) == set(), stage.name


@pytest.fixture(scope="module")
def subjects(zoo_bundles, tmp_path_factory):
    swin = small_swin(size=(44, 52))
    of_swin = swin_deploy.export(swin, tmp_path_factory.mktemp("swin") / "bundle", precision="int8")
    return [(zoo_bundles("int8"), zoo()), (of_swin, swin)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_in_every_kind_of_part(fault, subjects, tmp_path):
    for number, (bundle, model) in enumerate(subjects):
        assert_found(fault, bundle, model, tmp_path / str(number))
    assert {part.kind for bundle, _ in subjects for part in bundle.manifest.plan} == every_kind() - ONLY_IN_HYBRID


@pytest.mark.parametrize(
    "faults",
    [
        pytest.param(list(FAULTS)[:1], marks=pytest.mark.slow),
        pytest.param(list(FAULTS)[1:], marks=pytest.mark.thorough),
    ],
)
def test_a_fault_is_found_in_the_kinds_that_need_one_shape_or_a_large_map(faults, tmp_path):
    bundle = export_hybrid(tmp_path / "bundle", "int8")
    assert {part.kind for part in bundle.manifest.plan} >= ONLY_IN_HYBRID
    for fault in faults:
        assert_found(fault, bundle, hybrid(), tmp_path / fault)
