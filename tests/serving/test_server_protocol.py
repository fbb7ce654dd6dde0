"""`serve` speaks the Open Inference Protocol to NVIDIA's own client."""

import json
import re
from contextlib import closing

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import swin_deploy
from swin_deploy.serving.triton_config import batches, model_config
from tests.serving.servers import SECONDS, served

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.normal(size=(3, 3, 32, 32)).astype(np.float32)
INPUTS = {
    "pixel_values": RANDOM.normal(size=(2, 3, 16, 16)).astype(np.float32),
    "patient": np.float32([[1, 2], [4, 3]]),
    "gain": np.float32([2]),
}


@pytest.fixture(scope="module")
def server(bundles, with_inputs):
    with served(bundles().path, with_inputs("segmenter").path) as server:
        yield server


@pytest.fixture
def client(server):
    with closing(triton.InferenceServerClient(server.address, network_timeout=SECONDS)) as client:
        yield client


def tensors(arrays, binary=True):
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("fp32", "1")) == (True,) * 3
    assert not client.is_model_ready("other")
    assert not client.is_model_ready("fp32", "2")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("fp32")
    assert metadata["inputs"] == [{"name": "pixel_values", "datatype": "FP32", "shape": [-1, 3, 32, 32]}]
    assert metadata["outputs"] == [{"name": "logits", "datatype": "FP32", "shape": [-1, 10]}]


@pytest.mark.parametrize("name", ["fp32", "bundle"])
def test_the_tensors_are_those_of_the_triton_model(name, server, client):
    manifest = server.models[name].bundle.manifest
    config = model_config(manifest, name, None, None, 0, None)
    stated = re.findall(r'put \{ name: "(\w+)" data_type: TYPE_(\w+) dims: (\[.*?\])', config)
    batch = [-1] if batches(manifest) else []
    metadata = client.get_model_metadata(name)
    assert [list(tensor.values()) for tensor in metadata["inputs"] + metadata["outputs"]] == [
        [tensor, kind, batch + json.loads(dims)] for tensor, kind, dims in stated
    ]


@pytest.mark.parametrize("binary_out", [True, False, None])
@pytest.mark.parametrize("binary_in", [True, False])
def test_tensors_travel_exactly(binary_in, binary_out, bundles, client):
    outputs = None if binary_out is None else [triton.InferRequestedOutput("logits", binary_out)]
    result = client.infer("fp32", tensors({"pixel_values": PIXELS}, binary_in), outputs=outputs, request_id="7")
    assert np.array_equal(result.as_numpy("logits"), swin_deploy.load(bundles().path).run(PIXELS)["logits"])
    assert ("data" in result.get_output("logits")) == (binary_out is False)
    assert result.get_response()["id"] == "7"


def test_other_inputs_compressed_and_with_a_fixed_one_left_out(with_inputs, client):
    runner = swin_deploy.load(with_inputs("segmenter").path)
    for names in (INPUTS, ["patient", "pixel_values"]):
        given = {name: INPUTS[name] for name in names}
        result = client.infer("bundle", tensors(given), "1", request_compression_algorithm="gzip")
        ((name, wanted),) = runner.run(**{name: x[0] if name == "gain" else x for name, x in given.items()}).items()
        assert np.array_equal(result.as_numpy(name), wanted)


@pytest.mark.parametrize(
    ("name", "arrays", "options", "cause"),
    [
        ("other", {"pixel_values": PIXELS}, {}, "no model other"),
        ("fp32", {"image": PIXELS}, {}, "unknown or repeated"),
        ("fp32", {"pixel_values": PIXELS.astype(np.float16)}, {}, "takes FP32"),
        ("fp32", {"pixel_values": PIXELS[:, :2]}, {}, "has shape"),
        ("fp32", {"pixel_values": PIXELS.repeat(3, 0)}, {}, "The batch is 9"),
        ("fp32", {"pixel_values": PIXELS}, {"outputs": [triton.InferRequestedOutput("x")]}, "no output x"),
        ("fp32", {"pixel_values": PIXELS}, {"outputs": [triton.InferRequestedOutput("logits", False, 3)]}, "feature"),
        ("bundle", {"pixel_values": INPUTS["pixel_values"]}, {}, "needs patient"),
        ("bundle", {"patient": INPUTS["patient"]}, {}, "pixel_values is missing"),
        ("bundle", INPUTS | {"patient": INPUTS["patient"][:1]}, {}, r"shape \(2, 2\)"),
    ],
)
def test_a_wrong_call_gets_its_cause(name, arrays, options, cause, client):
    with pytest.raises(InferenceServerException, match=rf"\[40[04]\] .*{cause}"):
        client.infer(name, tensors(arrays), **options)


@pytest.mark.parametrize(
    ("tensor", "binary", "cause"),
    [
        ({"data": [1, 2]}, b"", "and 2 values"),
        ({"data": ["1"]}, b"", "list of FP32"),
        ({"data": [[1], [1, 2]]}, b"", "list of FP32"),
        ({"data": [1e300]}, b"", "list of FP32"),
        ({}, b"", "list of FP32"),
        ({"shape": [-1]}, b"", "inputs.0.shape"),
        ({"shape": [10**30], "data": [1]}, b"", "and 1 values"),
        ({"parameters": {"binary_data_size": 8}}, bytes(4), "4 were sent"),
        ({"parameters": {"binary_data_size": 4}}, bytes(6), "2 bytes follow"),
        ({"parameters": {"shared_memory_region": "a"}}, b"", "does not have that feature"),
    ],
)
def test_so_does_a_wrong_body(tensor, binary, cause, server):
    text = json.dumps({"inputs": [{"name": "pixel_values", "datatype": "FP32", "shape": [1]} | tensor]}).encode()
    answer = server.post("/v2/models/fp32/infer", text + binary, {"Inference-Header-Content-Length": len(text)})
    assert answer.refuses(400, cause), answer


def test_so_does_one_that_is_no_request(server):
    for body in (b"\xff\xd8", b"[" * 10**5, b""):
        assert server.post("/v2/models/fp32/infer", body).refuses(400, "not JSON")
    assert server.post("/v2/models/fp32/infer", b"{}", {"Inference-Header-Content-Length": 3}).refuses(400, "length")


def test_outputs_past_the_limit_are_refused(client, monkeypatch):
    monkeypatch.setattr("swin_deploy.serving.server.protocol._NUMBER_BYTES", 2**30)
    with pytest.raises(InferenceServerException, match=r"\[413\] .*binary ones"):
        client.infer("fp32", tensors({"pixel_values": PIXELS}), outputs=[triton.InferRequestedOutput("logits", False)])
