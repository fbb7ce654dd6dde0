"""Each of a list of faults, planted in every kind of part, is found in each part that has it."""

import shutil

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import swin_deploy
from swin_deploy.bundle.store import Bundle, seal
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
KINDS = {
    *("stem", "block", "merge", "linear", "feed-forward", "convolution", "deformable convolution", "product"),
    *(
        "resize",
        "group norm",
        "plain attention",
        "window attention",
        "deformable attention",
        "transpose",
        "softmax",
        "layer norm",
        "rescale",
        "GELU",
    ),
}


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


@pytest.fixture(scope="module")
def subjects(zoo_bundles, tmp_path_factory):
    swin = small_swin(size=(44, 52))
    of_swin = swin_deploy.export(swin, tmp_path_factory.mktemp("swin") / "bundle", precision="int8")
    return [(zoo_bundles("int8"), zoo()), (of_swin, swin)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_in_every_kind_of_part(fault, subjects, tmp_path):
    kinds = set()
    for number, (bundle, model) in enumerate(subjects):
        report = swin_deploy.verify(with_fault(bundle, fault, tmp_path / str(number)), model=model, min_sqnr=0)
        by_route = [stage for stage in report.stages if stage.check == "blocks" and stage.status != "not run"]
        assert by_route
        for stage in by_route:
            assert {part.name for part in bundle.manifest.plan} - set(stage.faulty) == set(), stage.name
        kinds |= {part.kind for part in bundle.manifest.plan}
    assert kinds == KINDS
