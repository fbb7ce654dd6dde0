"""Each row of the manual's table of families is true of a small model from that family's own package."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

import swin_deploy
from swin_deploy import UnavailableError
from swin_deploy.making.whole.eager.forward import call
from tests import networks
from tests.models import noise
from tests.networks import PROMPT, seeded
from tests.trained.models import trained
from tests.whole.test_whole import needs_tensorrt, sqnr
from tests.whole.tiny import export


@dataclass(frozen=True)
class Family:
    """`unseen` is a size of the range that the gate does not try."""

    build: object
    size: str
    unseen: tuple
    options: dict = field(default_factory=dict)


RAW_PIXELS = {"mean": 0, "std": 1}
FAMILIES = {
    "UperNet": Family(networks.upernet, "64:64:72", (71, 66)),
    "Mask2Former": Family(networks.mask2former, "64:64:72", (71, 66)),
    "MaskFormer": Family(networks.maskformer, "64:64:72", (71, 66)),
    "DPT": Family(networks.dpt, "64:64:128", (96, 128)),
    "Donut's encoder": Family(networks.donut, "32:32:40", (39, 34)),
    "Grounding DINO": Family(networks.grounding_dino, "128:128:136", (135, 130), {"example_inputs": PROMPT}),
    "Swin2SR": Family(networks.swin2sr, "16:16:28", (24, 20)),
    "SwinIR": Family(networks.swinir, "16:16:28", (24, 20)),
    "HAT": Family(networks.hat, "16:16:28", (24, 20)),
    "Uformer": Family(networks.uformer, "64:64:128", (96, 96)),
    "SCUNet": Family(networks.scunet, "64:64:128", (64, 128), RAW_PIXELS),
    "timm's `strict_img_size=False`": Family(networks.timm_any_size, "64:64:76", (72, 68)),
    "Faster R-CNN": Family(networks.faster_rcnn, "56:56:64", (61, 63), RAW_PIXELS),
    "Mask R-CNN": Family(lambda: trained("mask_rcnn"), "56:56:64", (61, 63), RAW_PIXELS),
    "Video Swin": Family(networks.video_swin, "6x24x28", (6, 24, 28)),
    "SwinUNETR": Family(networks.swin_unetr, "32x32x64", (32, 32, 64)),
    "BiRefNet-style matting": Family(networks.matting, "48:48:56", (55, 50)),
}
LINES = (Path(__file__).parents[2] / "docs/families.md").read_text("utf-8").partition("\n## ")[0].splitlines()
ROWS = [line.strip("| ").split(" | ") for line in LINES if line.startswith("| ")][1:]
TABLE = {name: {"fused": fused, "range": ranged, "engine": engine} for name, _, fused, ranged, engine in ROWS}


def what_is_fused(whole):
    blocks = [part for part in whole.parts if part.kind == "block"]
    if blocks and not any(block.reason for block in blocks):
        return "blocks"
    return "attention" if whole.attentions >= 2 else whole.summary


def kind_of_range(sizes):
    if not sizes:
        return "no"
    if sizes.multiple == 1:
        return "yes"
    return "squares, with a step" if sizes.square else "with a step"


def test_the_table_has_every_family():
    assert list(TABLE) == list(FAMILIES)


def tiers(*in_every_run):
    """The other families take too long for that, and the tests of the tasks export most of them at one size."""
    marks = dict.fromkeys(in_every_run, pytest.mark.slow)
    return [pytest.param(name, marks=marks.get(name, pytest.mark.thorough)) for name in FAMILIES]


ON_BOTH = ("SwinIR", "BiRefNet-style matting")


@pytest.mark.parametrize("name", tiers(*ON_BOTH, "Video Swin", "timm's `strict_img_size=False`"))
def test_on_a_cpu(name, tmp_path):
    family = FAMILIES[name]
    model = seeded(family.build)
    bundle = export(model, tmp_path, size=family.size, precision="int8", **family.options)
    manifest = bundle.manifest
    assert what_is_fused(manifest.whole) == TABLE[name]["fused"]
    assert kind_of_range(manifest.signature.sizes) == TABLE[name]["range"]
    fp32 = manifest.parity.stages[0]
    assert (fp32.status, fp32.min_sqnr) == ("passed", 80)

    x = noise(family.unseen, 1, manifest.signature.channels)
    inputs = family.options.get("example_inputs", {})
    with torch.no_grad():
        wanted = call(model, {"pixel_values": torch.from_numpy(x), **inputs}, {})
    outputs = swin_deploy.load(bundle, threads=1).run(x, **{key: np.asarray(y) for key, y in inputs.items()})
    assert list(outputs) == list(wanted)
    for key in wanted:
        assert manifest.signature.ports[key].after_choice or sqnr(wanted[key], outputs[key]) > 18, key


@needs_tensorrt
@pytest.mark.parametrize("name", tiers(*ON_BOTH, "Faster R-CNN"))
def test_the_engine(name, tmp_path):
    family = FAMILIES[name]
    options = {"backend": "tensorrt", "engine": "tensorrt-rtx", "precision": "fp16", **family.options}
    size = "x".join(map(str, family.unseen))
    if TABLE[name]["engine"] == "yes":
        assert export(seeded(family.build), tmp_path, size=size, **options).manifest.engine.layers
    else:
        with pytest.raises(UnavailableError, match="regular TensorRT"):
            export(seeded(family.build), tmp_path, size=size, **options)
