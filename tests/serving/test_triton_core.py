"""The generated repositories in a real Triton core. TRITON_CORE names a folder that .ci/fetch-triton has filled."""

import io
import json
import os
import shutil
import site
import socket
import subprocess
import time
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as grpc
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import swin_deploy
from tests.conftest import LABELS
from tests.serving.conftest import KINDS
from tests.serving.test_predict import rows_of
from tests.trained.shapes import scene

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TRITON_CORE" not in os.environ, reason="TRITON_CORE names no folder"),
]


@contextmanager
def serving(repository, folder):
    core, backends = Path(os.environ["TRITON_CORE"]), folder / "backends"
    (backends / "onnxruntime").mkdir(parents=True)
    (backends / "python").symlink_to(core / "pytriton/tritonserver/backends/python")
    shutil.copy(Path(__file__).with_name("onnxruntime_backend.py"), backends / "onnxruntime/model.py")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [core / "pytriton/tritonserver/bin/tritonserver", f"--model-repository={repository}"]
    command += [f"--backend-directory={backends}", "--allow-http=0", "--allow-metrics=0", "--exit-timeout-secs=0"]
    command += [
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--backend-config=python,shm-default-byte-size=1048576",
    ]
    # The Python backend ignores PYTHONPATH, and takes the environment of the first Python on the PATH.
    venv.create(folder / "venv", symlinks=True)
    paths = [core / "numpy1", Path(swin_deploy.__file__).parents[1], *site.getsitepackages()]
    next(folder.glob("venv/lib/*/site-packages")).joinpath("ours.pth").write_text("\n".join(map(str, paths)))
    environment = os.environ | {"PATH": f"{folder}/venv/bin:{os.environ['PATH']}"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            client, deadline = grpc.InferenceServerClient(f"127.0.0.1:{port}"), time.monotonic() + 180
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(InferenceServerException):
                    if client.is_server_ready():
                        break
                time.sleep(0.2)
            else:
                pytest.fail((folder / "log").read_text())
            yield client
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(60)
            server.kill()


def tensor_of(name, array):
    return grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def ask(client, model, name, array, **options):
    return client.infer(model, [tensor_of(name, array)], **options)


def test_a_real_core_gives_the_answers_of_load(bundles, photos, tmp_path, cli):
    models = {
        "batched": bundles("int8", outputs="logits,embedding"),
        "fixed": bundles(batch=3, input_type="uint8"),
        "single": bundles("fp16", batch=1),
        "floats": bundles(full_scale=1),
        "ranged": bundles(size="32:48:64"),
    }
    repository, files = tmp_path / "models", sorted(photos.rglob("*.png"))
    for name, bundle in models.items():
        extras = []
        if name in ("batched", "fixed", "floats"):
            extras += ["--images", "--top", 3]
        if name != "ranged":
            extras += ["--provider", "cpu"]
        cli("triton", bundle.path, "--output", repository, "--mount", repository, "--name", name, *extras)
    with serving(repository, tmp_path) as client:
        for name, bundle in models.items():
            runner = swin_deploy.load(bundle)
            x = runner.preprocess(files[: 1 if name == "single" else 3])
            wanted = runner.run(x)["logits"]
            np.testing.assert_allclose(ask(client, name, "pixel_values", x).as_numpy("logits"), wanted, atol=1e-4)
            if name != "fixed":
                best = ask(
                    client, name, "pixel_values", x, outputs=[grpc.InferRequestedOutput("logits", class_count=1)]
                )
                labels = [text.decode().split(":", 2)[2] for text in best.as_numpy("logits").ravel()]
                assert labels == [LABELS[index] for index in wanted.argmax(1)]

        encoded = np.array([file.read_bytes() for file in files[:11]], object)
        with pytest.raises(InferenceServerException, match="image at index 1"):
            ask(client, "batched_images", "image", np.array([encoded[0], b"junk"], object))
        overflowing = io.BytesIO()
        np.save(overflowing, np.full((32, 32, 3), 3e38, np.float32))
        with pytest.raises(InferenceServerException, match=r"image at index 1\. The output logits contains NaN"):
            ask(client, "floats_images", "image", np.array([encoded[0], overflowing.getvalue()], object))
        for name in ("fixed", "batched"):
            answer, rows = (
                ask(client, f"{name}_images", "image", encoded),
                rows_of(models[name], files[:11], 3),
            )
            labels, indices, shares = (
                [[entry[key] for entry in row["classes"]] for row in rows] for key in ("label", "index", "probability")
            )
            assert [[text.decode() for text in row] for row in answer.as_numpy("label")] == labels
            assert answer.as_numpy("index").tolist() == indices
            np.testing.assert_allclose(answer.as_numpy("probability"), shares, atol=1e-5)
        np.testing.assert_allclose(answer.as_numpy("embedding"), [row["embedding"] for row in rows], atol=1e-5)


def test_a_real_core_gives_each_tasks_results(trained_bundles, with_inputs, tmp_path, cli):
    requests = {
        "upernet": {"tile": np.array([True])},
        "swinir": {},
        "dpt": {},
        "matting": {},
        "mask_rcnn": {"threshold": np.array([0.25], np.float32)},
        "grounding_dino": {"prompt": np.array(["a square. a disc."], object)},
    }
    repository = tmp_path / "models"
    bundles = {name: trained_bundles(name) for name in requests} | {kind: with_inputs(kind) for kind in KINDS}
    for name, bundle in bundles.items():
        options = ("--mount", repository, "--name", name, "--provider", "cpu", "--images")
        cli("triton", bundle.path, "--output", repository, *options)
        config = repository / f"{name}_images/config.pbtxt"
        config.write_text(config.read_text().replace("count: 2", "count: 1"))  # Each instance starts a process.
    files = [tmp_path / "scene.png", tmp_path / "blank.png"]
    scene(5, (70, 105)).image.save(files[0])
    Image.new("RGB", (40, 30), (150, 150, 150)).save(files[1])
    encoded = np.array([file.read_bytes() for file in files], object)

    with serving(repository, tmp_path) as client:
        for name, options in requests.items():
            tensors = [tensor_of(key, array) for key, array in {"image": encoded, **options}.items()]
            answer = client.infer(f"{name}_images", tensors)
            flags = ["--tile"] if "tile" in options else [f"--{key}={value[0]}" for key, value in options.items()]
            if answer.as_numpy("file") is not None:
                flags += ["--save", tmp_path / name]
            rows = json.loads(
                cli("predict", trained_bundles(name).path, *files, "--json", "--threads", 1, *flags).stdout
            )
            for index, row in enumerate(rows):
                result = json.loads(answer.as_numpy("result")[index])
                assert result == {key: value for key, value in row.items() if key not in ("image", "outputs", "saved")}
                for saved in row.get("saved", ()):
                    assert answer.as_numpy("file")[index] == Path(saved).read_bytes()
        with pytest.raises(InferenceServerException, match="image at index 1"):
            ask(client, "dpt_images", "image", np.array([encoded[0], b"junk"], object))
        for kind in KINDS:
            assert_takes_inputs(client, kind, swin_deploy.load(bundles[kind]), encoded)


def assert_takes_inputs(client, kind, runner, encoded):
    """`patient` is required, and `gain`, a scalar, is fixed."""

    def infer(**inputs):
        tensors = [tensor_of(name, np.atleast_1d(array)) for name, array in {"image": encoded, **inputs}.items()]
        return client.infer(f"{kind}_images", tensors)

    patients = np.float32([[3, 0], [0, 3]])
    for inputs in ({"patient": patients}, {"patient": patients[1:], "gain": np.array(-2, np.float32)}):
        answer, wanted = infer(**inputs), runner.results(list(encoded), **inputs)
        if kind == "classifier":
            np.testing.assert_allclose(
                answer.as_numpy("probability")[:, 0], [x.probabilities.max() for x in wanted], 1e-5
            )
            assert answer.as_numpy("index")[:, 0].tolist() == [each.index for each in wanted]
        else:
            for file, mask in zip(answer.as_numpy("file"), wanted, strict=True):
                np.testing.assert_array_equal(Image.open(io.BytesIO(file)), mask.classes)
    with pytest.raises(InferenceServerException, match="patient"):
        infer()
    with pytest.raises(InferenceServerException, match="3 rows for 2 images"):
        infer(patient=patients[[0, 1, 0]])
