"""`serve`: its answers for images, its limits and its life."""

import gc
import gzip
import io
import json
import re
import signal
import socket
import subprocess
import sys
import tracemalloc
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import swin_deploy
from swin_deploy.bundle.store import SAMPLES, open_bundle, seal
from swin_deploy.cli import main
from swin_deploy.images.synthetic import dead_leaves
from swin_deploy.serving.runners.onnxruntime import OnnxRuntimeRunner
from swin_deploy.serving.server.models import models_of
from swin_deploy.serving.server.scheduler import Scheduler
from tests.models import noise
from tests.processes import LEAN, MAIN
from tests.serving.servers import HOST, SECONDS, Answer, Client, paused, served, wait_until
from tests.tasks.test_meaning import known  # noqa: F401
from tests.trained.shapes import scene

ROOT = Path(__file__).parents[2]
PNG = {"Accept": "image/png"}


def encoded(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def picture(seed=0, size=(40, 52)):
    return encoded(Image.fromarray(dead_leaves(seed, size, 3)))


def blank(width, height):
    """A PNG whose heading states this size, with the pixels of a far smaller one."""
    file = picture()
    heading = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + file[24:29]
    return file[:12] + heading + zlib.crc32(heading).to_bytes(4) + file[33:]


@pytest.fixture(scope="module")
def client(bundles, known, with_inputs, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("served")
    targets = {"small": bundles().path, "patients": with_inputs("segmenter").path}
    for name, target in (targets | {name: known(name) for name in ("nearest", "mask", "depth")}).items():
        (folder / name).symlink_to(target)
    with served(*folder.iterdir(), max_request_mib=1, max_pixels=2**20, max_result_mib=4, max_queue=20) as client:
        yield client


@pytest.fixture
def all_waiting(monkeypatch):
    """Sends requests while the graphs are paused, and returns their answers and the sizes of their batches."""
    calls = []
    call = Scheduler._call
    monkeypatch.setattr(Scheduler, "_call", lambda *arguments: calls.append(1) or call(*arguments))

    def send(client, requests):
        calls.clear()
        with paused(client) as batches:
            connections = [client.begin(*request) for request in requests]
            wait_until(lambda: len(calls) >= min(len(requests), 8))
            wait_until(lambda: client.metric("queue") == len(requests))
        answers = [Answer.read(connection) for connection in connections]
        for connection in connections:
            connection.close()
        return answers, batches

    return send


@pytest.mark.parametrize(
    ("name", "query", "flags", "media_type"),
    [
        ("small", "top=2", ["--top", 2], None),
        ("mask", "tile=true&overlap=4", ["--tile", "--overlap", 4], "image/png"),
        ("mask", "overlay=true&format=jpeg", ["--overlay", "--format", "jpeg"], "image/jpeg"),
        ("nearest", "", [], "image/png"),
        ("depth", "", [], "image/tiff"),
    ],
)
def test_the_row_and_the_file_are_those_of_predict(name, query, flags, media_type, client, cli, tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    saving = ["--save", tmp_path / "out"] if media_type else []
    command = ["predict", client.models[name].bundle.path, tmp_path / "a.png", "--json", *flags, *saving]
    (row,) = json.loads(cli(*command).stdout)
    saved = row.pop("saved", None)
    if "overlay" not in query:
        assert client.post(f"/predict/{name}?{query}", picture()).json == row | {"image": "upload"}
        assert client.form(f"/predict/{name}?{query}", ("a.png", picture())).json == row | {"image": "a.png"}
    if media_type:
        answer = client.post(f"/predict/{name}?{query}", picture(), PNG)
        assert (answer.headers["Content-Type"], answer.body) == (media_type, Path(saved[-1]).read_bytes())


@pytest.mark.parametrize(
    ("name", "accept", "media_type"),
    [
        ("nearest", "application/json, text/plain, */*", "application/json"),
        ("nearest", "*/*, image/webp", "image/webp"),
        ("nearest", "image/png;q=0.5, image/jpeg", "image/jpeg"),
        ("mask", "image/jpeg, image/*;q=.1", "image/png"),
        ("small", "image/png, */*;q=0.1", "application/json"),
    ],
)
def test_the_answer_has_the_type_that_is_wanted_most(name, accept, media_type, client):
    assert client.post(f"/predict/{name}", picture(), {"Accept": accept}).headers["Content-Type"] == media_type


def test_a_form_may_have_several_images_and_parameters(client):
    rows = client.form("/predict/small", ("a", picture(1)), ("bad", b"text"), ("c", picture(2)), top="1").json
    assert [row["image"] for row in rows] == ["a", "bad", "c"]
    assert "Cannot read the image bad" in rows[1]["error"]
    for row, seed in ((rows[0], 1), (rows[2], 2)):
        (alone,) = client.post("/predict/small?top=1", picture(seed)).json["classes"]
        assert row["classes"] == [pytest.approx(alone, abs=1e-5)]
    assert client.form("/predict/small", ("a", picture()), tpo="1").refuses(400, "neither a file nor a parameter")
    assert client.form("/predict/mask", ("a", picture()), ("b", picture()), headers=PNG).refuses(400, "only one file")


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("/predict", picture(), {}, 400, "several bundles"),
        ("/predict/other", picture(), {}, 404, "no model other"),
        ("/metrics", b"", {}, 405, "no POST /metrics"),
        ("/predict/small", b"", {}, 400, "no image"),
        ("/predict/small", picture()[:300], {}, 400, "Cannot read the image"),
        ("/predict/small", __file__.encode(), {}, 400, "no known format"),
        ("/predict/small?top=0", picture(), {}, 400, "top 0"),
        ("/predict/small?top=1&top=2", picture(), {}, 400, "twice"),
        ("/predict/small?save=out", picture(), {}, 400, "no parameter 'save'"),
        ("/predict/mask?threshold=0.5", picture(), {}, 400, "is for detections"),
        ("/predict/mask?format=jpeg", picture(), {}, 400, "would change the values"),
        ("/predict/mask", picture(), {"Accept": "image/jpeg"}, 406, "image/png"),
        ("/predict/small", picture(), PNG, 406, "application/json"),
        ("/predict/patients", picture(), {}, 400, "needs patient"),
        ("/predict/patients?patient=[1,2,3]", picture(), {}, 400, "shape (1, 2)"),
        ("/predict/patients?patient=old", picture(), {}, 400, "as JSON"),
        ("/predict/patients?patient=[NaN,0]", picture(), {}, 400, "NaN"),
        ("/predict/small", picture(), {"Content-Type": "multipart/form-data"}, 400, "Cannot read the body"),
        ("/predict/small", b"--a\r\n\r\nab", {"Content-Type": "multipart/form-data; boundary=a"}, 400, "Cannot read"),
        ("/predict/small", gzip.compress(bytes(2**22)), {"Content-Encoding": "gzip"}, 413, "larger than 1 MiB"),
        ("/predict/small", blank(1025, 1024), {}, 413, "1,048,576 pixels"),
        ("/predict/small", blank(10**5, 10**5), {}, 413, "too large"),
        ("/predict/nearest", blank(1000, 1000), {}, 413, "2000x2000"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_a_wrong_request_gets_its_cause(path, body, headers, status, cause, client):
    answer = client.post(path, body, headers)
    assert answer.refuses(status, cause), answer
    assert client.metric("held_bytes") == client.metric("queue") == 0


@pytest.mark.parametrize("path", ["/predict/small", "/predict/mask", "/v2/models/small/infer"])
def test_a_request_that_failed_leaves_nothing_in_memory(path, client):
    gc.disable()
    tracemalloc.start()
    try:
        assert [client.post(path, bytes(2**20)).status for _ in range(8)] == [400] * 8
        assert tracemalloc.get_traced_memory()[0] < 3 * 2**20
    finally:
        tracemalloc.stop()
        gc.enable()


def test_too_much_is_refused_before_it_has_arrived(client):
    assert client.post("/predict/small", b"a", length=2**40).refuses(413, "--max-request-mib")
    assert client.form("/predict/small", *[("a", b"a")] * 21).refuses(413, "20 images")


def test_an_answer_does_not_depend_on_its_batch(client, all_waiting):
    requests = [(f"/predict/small?top={seed + 1}", picture(seed, (30 + seed, 60))) for seed in range(4)]
    for seed, (patient, gain) in enumerate([("[9,0]", 1), ("[0,9]", 1), ("[0,0]", 1), ("[9,0]", -1)] * 2):
        requests.append((f"/predict/patients?patient={patient}&gain={gain}", picture(seed, (20, 20 + seed)), PNG))
    alone = [client.post(*request) for request in requests]
    assert [np.array(Image.open(io.BytesIO(alone[at].body))).mean() for at in (4, 5, 7)] == [0, 1, 1]
    together, batches = all_waiting(client, requests)
    assert max(batches) > 1
    assert [answer.body for answer in together] == [answer.body for answer in alone]


def test_not_even_in_its_last_bits(bundles):
    """At this size, the last stage has enough tokens for the order of their sum to matter."""
    images = noise((64, 64), 8)
    bundle = bundles(size=64)
    with swin_deploy.load(bundle, threads=2) as serial, swin_deploy.load(bundle, threads=1) as busy:
        alone = np.concatenate([serial.run(image[None])["logits"] for image in images])
        for count in (1, 2, 3, 8):
            np.testing.assert_array_equal(busy.run(images[:count])["logits"], alone[:count])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "options", "queries"),
    [
        ("grounding_dino", {"batch": "1:4:4"}, ["prompt=a+disc.", "prompt=a+square.&threshold=0.1", "threshold=0.6"]),
        ("mask_rcnn", {"batch": "1:4:4"}, ["threshold=0.05", "threshold=0.9"]),
        ("swinir", {}, ["format=png", "overlap=4&format=webp"]),
    ],
)
def test_nor_does_that_of_a_trained_model(name, options, queries, trained_bundles, all_waiting):
    images = [encoded(scene(seed, (64 + 8 * seed, 96)).image) for seed in range(4)]
    requests = [(f"/predict?{query}", image) for image in images for query in queries]
    with served(trained_bundles(name, **options).path) as client:
        alone = [client.post(*request) for request in requests]
        together, batches = all_waiting(client, requests)
    assert {answer.status for answer in alone} == {200}
    assert max(batches) > 1 or name == "mask_rcnn"
    for one, other in zip(alone, together, strict=True):
        if name == "swinir":
            assert one.body == other.body
            continue
        for wanted, found in zip(one.json["detections"], other.json["detections"], strict=True):
            assert wanted["label"] == found["label"]
            assert [wanted["score"], *wanted["box"]] == pytest.approx([found["score"], *found["box"]], abs=1e-3)


def test_an_input_that_fails_the_graph_fails_only_its_request(with_inputs, all_waiting, monkeypatch):
    run = OnnxRuntimeRunner._run

    def failing(self, pixel_values, **inputs):
        if (inputs["patient"] == 13).any():
            raise swin_deploy.InputError("Unlucky.")
        return run(self, pixel_values, **inputs)

    monkeypatch.setattr(OnnxRuntimeRunner, "_run", failing)
    with served(with_inputs("classifier").path, cores=1) as client:
        answers, batches = all_waiting(client, [(f"/predict?patient=[{age},0]", picture()) for age in range(10, 16)])
    assert max(batches) > 1
    assert [answer.status for answer in answers] == [200, 200, 200, 400, 200, 200]


def test_a_full_queue_refuses_at_once_and_clients_that_leave_free_it(client):
    gone = client.metric("requests_total", status="499")
    with paused(client) as batches:
        connections = [client.begin("/predict/nearest", picture(size=(90, 90))) for _ in range(20)]
        wait_until(lambda: client.metric("queue") == 20)
        refusal = client.post("/predict/small", b"a", length=1000)
        assert refusal.refuses(503, "queue is full")
        assert refusal.headers["Retry-After"]
        assert client.get("/v2/health/ready").status == 200
        for connection in connections:
            connection.close()
        client.get("/v2/health/live")
    wait_until(lambda: client.metric("requests_total", status="499") == gone + 20)
    assert len(batches) < 20  # Each image has more tiles than that.
    assert client.metric("held_bytes") == client.metric("queue") == 0


def test_slow_clients_take_no_place_and_only_so_much_memory(known):  # noqa: F811
    with served(known("mask"), max_queue=1, max_request_mib=1, max_result_mib=1) as client:
        slow = [client.begin("/predict", picture()[:10], length=len(picture())) for _ in range(30)]
        assert client.post("/predict", picture()).status == 200
        slow[0].sendall(picture()[10:])
        assert Answer.read(slow[0]).status == 200
        slow += [client.begin("/predict", bytes(10**6), length=2**20) for _ in range(4)]
        wait_until(lambda: client.metric("held_bytes") > 4 * 10**6)
        assert client.post("/predict", bytes(2**18)).refuses(503, "memory")
        for connection in slow:
            connection.close()
        wait_until(lambda: client.metric("held_bytes") == 0)


def test_a_client_that_stalls_is_cut_off(known, monkeypatch):  # noqa: F811
    monkeypatch.setattr("swin_deploy.tasks.Mask.to_bytes", lambda *_: bytes(2**25))
    with served(known("mask"), client_seconds=0.2) as client:
        assert client.post("/predict", b"a", length=2).refuses(408, "within 0.2 seconds")
        with client.begin("/predict", picture(), PNG):
            wait_until(lambda: client.metric("requests_total", status="200"))
            assert client.metric("held_bytes") == 0


def test_it_is_live_at_once_and_ready_only_after_the_check(bundles, monkeypatch):
    with served(bundles().path, load=False) as client:
        assert client.get("/v2/health/live").status == 200
        with monkeypatch.context() as patch:
            run = OnnxRuntimeRunner._run
            patch.setattr(OnnxRuntimeRunner, "_run", lambda self, pixel_values: run(self, -pixel_values))
            with pytest.raises(swin_deploy.GateError, match="fails on the stored samples of fp32"):
                client.models["fp32"].load(1)
        checks = ("/v2/health/ready", "/v2/models/fp32/ready")
        assert [client.get(path).status for path in checks] == [503, 503]
        assert client.post("/predict", picture()).refuses(503, "being loaded")
        client.models["fp32"].load(1)
        assert [client.get(path).status for path in checks] == [200, 200]


@pytest.mark.parametrize("manifest", sorted(ROOT.glob("tests/bundle/**/manifest.json")), ids=lambda at: at.parent.name)
def test_a_bundle_of_any_released_format_becomes_ready(manifest):
    (model,) = models_of([manifest.parent], "cpu", True).values()
    with closing(model):
        model.load(1)
        assert model.is_ready


@pytest.mark.parametrize("damage", [np.savez, Path.unlink, lambda file: file.write_bytes(b"")])
def test_one_without_its_samples_is_called_damaged(damage, own_bundle):
    bundle = open_bundle(own_bundle)
    damage(own_bundle / SAMPLES)
    seal(bundle)
    with pytest.raises(swin_deploy.InputError, match="is damaged"):
        models_of([own_bundle], None, True)["bundle"].load(1)


def test_the_description_has_each_endpoint_and_key(client):
    paths = client.get("/openapi.json").json["paths"]
    assert {client.get(path).status for path, methods in paths.items() if "get" in methods} == {200}
    for name in ("small", "mask", "nearest", "depth"):
        described = paths[f"/predict/{name}"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
        assert client.post(f"/predict/{name}", picture()).json.keys() <= described["oneOf"][0]["properties"].keys()
    assert {"threshold", "patient"} <= {each["name"] for each in paths["/predict/patients"]["post"]["parameters"]}


def test_the_command_needs_no_torch_and_finishes_what_it_accepted(bundles):
    command = [sys.executable, "-c", LEAN + MAIN, "serve", bundles().path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = Client(int(re.fullmatch(rf"Listening on http://{HOST}:(\d+)\n", process.stderr.readline())[1]))
            assert "fp32 is ready" in process.stderr.readline()
            drawing = encoded(Image.new("RGB", (8, 8)), "EPS")
            assert client.post("/predict", drawing).refuses(400, "no known format")
            with client.begin("/predict", picture()[:10], length=len(picture())) as accepted:
                wait_until(lambda: client.metric("held_bytes"))
                process.send_signal(signal.SIGTERM)
                assert "Finishing" in process.stderr.readline()
                accepted.sendall(picture()[10:])
                assert len(Answer.read(accepted).json["classes"]) == 5
            assert (process.wait(SECONDS), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_what_keeps_it_from_starting_is_named(bundles, cli, monkeypatch):
    folder = bundles().path
    assert "Rename one" in cli("serve", folder, folder, status=2).stderr
    assert "It is empty" in cli("serve", folder, "--host", "", status=2).stderr
    Image.init()
    monkeypatch.setattr(Image, "ID", list(Image.ID))
    monkeypatch.setattr("swin_deploy.serving.server.running.return_large_blocks_at_once", lambda: None)
    with socket.create_server((HOST, 0)) as taken:
        assert "Change --host or --port" in cli("serve", folder, "--port", taken.getsockname()[1], status=2).stderr
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    assert re.search(r"pip install .*\[serve\]", cli("serve", folder, status=3).stderr)


def test_the_container_and_the_manifest_use_what_exists(client):
    """Neither runs here. This checks their commands, paths and ports against the product."""
    lines = dict(line.split(" ", 1) for line in (ROOT / "server/Dockerfile").read_text().splitlines() if " " in line)
    program, command, *flags = json.loads(lines["ENTRYPOINT"])
    deployment, service, *_ = yaml.safe_load_all((ROOT / "server/kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    options = main.commands[command].make_context(program, flags + container["args"]).params
    assert options["port"] == int(lines["EXPOSE"]) == container["ports"][0]["containerPort"]
    assert options["bundles"][0].is_relative_to(container["volumeMounts"][0]["mountPath"])
    assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
    for probe in ("readinessProbe", "livenessProbe"):
        assert client.get(container[probe]["httpGet"]["path"]).status == 200
