import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import swin_deploy
from swin_deploy.bundle.store import Bundle, open_bundle, seal
from swin_deploy.images.synthetic import dead_leaves
from tests.models import saved, small_swin
from tests.tasks.conftest import scenes  # noqa: F401

COLOURS = ("red", "green", "blue")
OPTIONS = {"size": 32, "resize": "squash", "mean": 0, "std": 1, "labels": COLOURS, "batch": "1:2:8"}


def fill_team(folder):
    """`good.pth` is right on all 30 images, `weak.pth` calls blue green, and `shifted.pth` is never right."""
    pixels = [
        dead_leaves(seed, (32, 32), 3) // 2 + np.uint8(100) * np.eye(3, dtype="u1")[seed % 3] for seed in range(30)
    ]
    for seed, own in enumerate(pixels):
        (folder / "images" / COLOURS[seed % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(own).save(folder / "images" / COLOURS[seed % 3] / f"{seed}.png")
    model = small_swin(num_classes=3)
    features = model.forward_features(torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2) / 255).mean((1, 2)).detach()
    for name, answers in {"good": [0, 1, 2], "weak": [0, 1, 1], "shifted": [1, 2, 0]}.items():
        model.head.fc.weight.data = 5 * (torch.linalg.pinv(features) @ torch.eye(3)[answers * 10]).T.contiguous()
        model.head.fc.bias.data = -torch.ones(3)  # With logits of 0, rounding would decide which labels are on.
        swin_deploy.export(saved(model, folder / f"{name}.pth"), folder / name, **OPTIONS)


@pytest.fixture(scope="session")
def team(shared_folder):
    return shared_folder("team", fill_team)


@pytest.fixture
def edited(tmp_path):
    """edited(bundle, **changes) is a copy of the bundle with another manifest."""

    def copy(bundle, **changes):
        folder = shutil.copytree(bundle, tmp_path / f"edited-{len(list(tmp_path.iterdir()))}")
        seal(Bundle(folder, replace(open_bundle(folder).manifest, **changes)))
        return folder

    return copy
