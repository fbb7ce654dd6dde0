"""The real hub client, against a small server on this machine."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch

import swin_deploy
from swin_deploy.errors import InputError
from tests.models import hf_swin, load

OLD, NEW = "a" * 40, "b" * 40
SMALL = {"size": 32, "window": 4, "depths": [2, 2], "num_heads": [1, 2]}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        revision, name = self.path.split("/")[-2:]
        commit = self.server.refs.get(revision, revision)
        file = self.server.root / commit / name
        status = self.server.failures.get(name) or (200 if file.exists() else 404)
        content = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"Content-Length": len(content), "ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}
        if status == 404 and not self.server.mirror:
            headers["X-Error-Code"] = "EntryNotFound" if file.parent.exists() else "RevisionNotFound"
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    """A folder for each commit. The newer model has another head, and is saved in shards."""
    folder = tmp_path_factory.mktemp("commits")
    for commit, classes in ((OLD, 2), (NEW, 3)):
        model = hf_swin(num_labels=classes, **SMALL)
        model.config.id2label = {index: f"kind {index}" for index in range(classes)}
        model.save_pretrained(folder / commit, max_shard_size="10KB" if commit == NEW else "1GB")
    return folder


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root = shutil.copytree(commits, tmp_path, dirs_exist_ok=True)
    server.refs = {"main": NEW, "v1": OLD}
    server.failures = {}
    server.mirror = False
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    template = "HUGGINGFACE_CO_URL_TEMPLATE"  # Older clients hold a copy.
    monkeypatch.setattr(f"huggingface_hub.file_download.{template}", settings[template], raising=False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client's retries.
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("mirror", [False, True])
def test_a_404_means_absent(mirror, hub):
    hub.mirror = mirror
    loaded = load("team/tuned")
    assert (loaded.spec.labels[2], loaded.revision) == ("kind 2", NEW)
    np.testing.assert_equal(loaded.weights, load(hf_swin(num_labels=3, **SMALL)).weights)


@pytest.mark.parametrize("status", [503, 500, 429, 403])
@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_any_other_failure_is_an_error(name, status, hub):
    torch.save(hf_swin(num_labels=3, **SMALL).state_dict(), hub.root / NEW / "pytorch_model.bin")
    hub.failures[name] = status
    with pytest.raises(InputError, match=f"did not serve it .{name}: .*{status}"):
        load("team/tuned")


def test_offline_needs_every_file_or_the_mark_of_its_absence(hub, monkeypatch):
    online = load("team/tuned")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load("team/tuned").spec == online.spec
    next(hub.root.glob("cache/*/.no_exist/*/preprocessor_config.json")).unlink()
    with pytest.raises(InputError, match=r"preprocessor_config\.json"):
        load("team/tuned")


@pytest.mark.slow
def test_a_revision_is_pinned_recorded_and_used_again(hub, photos, checkpoint_file, tmp_path):
    bundle = swin_deploy.export("team/tuned", tmp_path / "bundle", revision="v1")
    assert (bundle.manifest.source.revision, bundle.manifest.labels) == (OLD, ("kind 0", "kind 1"))
    hub.refs["v1"] = NEW
    assert swin_deploy.verify(bundle, photos).passed
    for source, revision in (("team/tuned", "v9"), (checkpoint_file, "v1")):
        with pytest.raises(InputError, match="--revision"):
            load(source, revision=revision)
