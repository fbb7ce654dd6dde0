"""What a runner says when its graph fails, and which images the failure reaches."""

import numpy as np
import onnx.parser
import pytest

from swin_deploy.serving.runners.batching import Batcher
from swin_deploy.serving.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.serving.runners.tensors import GraphFailure

GUARD = "The model's branch at line 12 of net.py doesn't hold: the image is too bright"


def runner_of(bundle, body, last_node):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[n, 3, 32, 32] pixel_values) => (float[?] logits) {{{body}}}'
    )
    model.graph.node[-1].name = last_node
    return OnnxRuntimeRunner(bundle, model=model.SerializeToString(), spin=False)


def failing_on_bright_images(bundle, name):
    """Its last node indexes out of bounds if any normalised pixel is 1 or more."""
    body = """
        brightest = ReduceMax<axes = [1, 2, 3], keepdims = 0>(pixel_values)
        index = Cast<to = 7>(brightest)
        table = Constant<value = float[1] {7}>()
        logits = Gather(table, index)
    """
    return runner_of(bundle, body, name)


@pytest.mark.parametrize(("name", "ending"), [(GUARD, f": {GUARD}."), ("head/Gather", "head/Gather (indices")])
def test_a_failure_names_its_node_in_full(name, ending, bundles):
    with pytest.raises(GraphFailure, match=r"The graph fails on an input of shape \(1, 3, 32, 32\)") as caught:
        failing_on_bright_images(bundles(), name).run(np.full((1, 3, 32, 32), 5, np.float32))
    assert ending in str(caught.value)


def test_running_out_of_memory_says_so(bundles):
    body = """
        length = ReduceMax<axes = [1, 2, 3], keepdims = 0>(pixel_values)
        shape = Cast<to = 7>(length)
        logits = ConstantOfShape(shape)
    """
    with pytest.raises(GraphFailure, match="ran out of memory"):
        # More bytes than a process can address, so nothing is ever allocated.
        runner_of(bundles(), body, "fill").run(np.full((1, 3, 32, 32), 2.0**58, np.float32))


def test_one_image_does_not_fail_the_others_in_its_batch(bundles):
    runner = failing_on_bright_images(bundles(), GUARD)
    images = [(np.full((32, 32, 3), level, np.uint8), "an image") for level in (120, 255, 120)]
    results = Batcher(runner, runner.manifest.preprocessing).run(images, {})
    assert [(result.positions, bool(result.error)) for result in results] == [([0], False), ([1], True), ([2], False)]
