"""The docs' commands and scripts run, and their links resolve."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import tifffile
import torch
import transformers
from PIL import Image

import swin_deploy
from swin_deploy.cli import main
from swin_deploy.making.options import DEFAULT_MODEL
from swin_deploy.making.swin.dialects import DIALECTS
from swin_deploy.measuring.timing import bench
from swin_deploy.measuring.timing.interleave import Timings
from swin_deploy.serving.gpu.flavours import installed_flavours
from tests.conftest import LABELS
from tests.models import hf_swin, saved
from tests.tasks.test_meaning import GEO_TAGS
from tests.trained import models as trained
from tests.trained.shapes import coco_of, scene
from tests.whole.test_volumes import Segmenter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def desk(shared_folder, photos):
    return shared_folder("desk", lambda folder: fill_desk(folder, photos))


def fill_desk(folder, photos):
    """The files that the docs speak of. A folder of the default model's name stands in for the download."""
    model = hf_swin(embed_dim=32, depths=[2, 1], num_heads=[1, 2], patch_size=16)
    model.classifier.bias.data[0] = 3  # Random weights have no clear top class of their own.
    model.save_pretrained(folder / DEFAULT_MODEL)
    saved(model, folder / "tuned.pth")
    (folder / "labels.txt").write_text("\n".join(LABELS), "utf-8")
    shutil.copytree(photos / "0", folder / "images/cat")
    transformers.ViTImageProcessorPil().save_pretrained(folder / DEFAULT_MODEL)
    swin_deploy.export(folder / DEFAULT_MODEL, folder / "bundle", precision="int8", batch="1:8:32", labels=LABELS)

    shutil.copytree(ROOT / "examples", folder / "examples")
    for name, known_as in {
        "mask2former": "mask2former-swin",
        "dpt": "dpt-swinv2",
        "grounding_dino": "grounding-dino",
    }.items():
        trained.source(name, folder).rename(folder / known_as)
    # One size is quicker to export than a range.
    for known_as, file in (("mask2former-swin", "preprocessor_config"), ("grounding-dino", "processor_config")):
        config = json.loads((folder / known_as / f"{file}.json").read_text())
        config.get("image_processor", config)["size"] = {"height": 48, "width": 48}
        (folder / known_as / f"{file}.json").write_text(json.dumps(config))
    # So are fewer layers. The weights of the others are left out.
    file = folder / "mask2former-swin/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"decoder_layers": 2}))
    weights = trained.trained("swinir").state_dict()
    torch.save({name: tensor for name, tensor in weights.items() if "layers.1." not in name}, folder / "2x.pth")
    (folder / "matting.py").write_text(
        "from tests.trained.models import trained\ndef build(): return trained('matting')"
    )
    street = scene(1, (96, 144))
    answers = {"true-masks": Image.fromarray(street.classes), "originals": scene(1, (192, 288)).image}
    for name, image in {"scenes": street.image, **answers}.items():
        (folder / name).mkdir()
        image.save(folder / name / "street.png")
    tifffile.imwrite(folder / "scene.tif", street.pixels[..., ::-1], extratags=GEO_TAGS)
    # SwinUNETR is too large here, so a small model stands in for the bundle that the page exports.
    swin_deploy.export(Segmenter(attends=False), folder / "organs", size="16x24x28")
    (folder / "coco.json").write_text(json.dumps(coco_of({"street.png": street})))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_flag_that_the_manual_shows_exists():
    flags = {
        flag
        for command in main.commands.values()
        for each in command.params
        for flag in each.opts + each.secondary_opts
    }
    for page in set(PAGES) - {ROOT / "docs/development.md"}:
        assert set(re.findall(r"`(--[a-z-]+)", page.read_text("utf-8"))) <= flags, page


def walkthroughs():
    """The code blocks that a reader runs in order: those of a page, or of one job."""
    for page in PAGES:
        text = page.read_text("utf-8")
        for section in text.split("\n## ") if page.name == "jobs.md" else [text]:
            blocks = re.findall(r"```(sh|python)\n(.*?)```", section, re.DOTALL)
            # These take as long to export as all the others together, and tests/tasks exports them too.
            is_heavy = re.search("--model (grounding-dino|mask2former-swin)|land-cover", section)
            if blocks:
                title = section.splitlines()[0].lstrip("# ")
                yield pytest.param(page, blocks, id=title, marks=pytest.mark.thorough if is_heavy else ())


@pytest.mark.slow
@pytest.mark.parametrize(("page", "blocks"), list(walkthroughs()))
def test_commands_run(page, blocks, desk, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(desk, tmp_path / "desk"))
    # Every contender takes 1 ms, as no test may depend on a speed.
    monkeypatch.setattr(bench, "interleave", lambda timers, _: {name: Timings([[{"wall": 1.0}]]) for name in timers})
    monkeypatch.setattr(bench, "measure_footprint", lambda *arguments, **options: (0.1, 100.0))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # OpenVINO then reports nothing.
    for language, block in blocks:
        if language == "python":
            exec(block, {})
        if named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block)
        for line in re.findall(r"(?:^|/bin/)swin-deploy (.*)$", block, re.MULTILINE):
            if "tensorrt" not in page.name or installed_flavours():
                cli(*shlex.split(line))


def test_every_dialect_is_in_the_table():
    text = (ROOT / "docs/sources.md").read_text("utf-8")
    assert [name for name in DIALECTS if f"`{name}`" not in text] == []
