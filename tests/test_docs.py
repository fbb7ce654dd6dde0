"""The docs name only commands, flags and files that exist, and their serving script works."""

import json
import re
import shlex
from pathlib import Path

import pytest

from swin_deploy.cli import main
from swin_deploy.values.dialects import DIALECTS
from tests.processes import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    text = page.read_text("utf-8")
    for line in re.findall(r"^(?:.*/bin/)?swin-deploy (\w+ .*)$", text, re.MULTILINE):
        name, *arguments = shlex.split(line)
        assert main.commands[name].make_context(name, arguments).params
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_every_dialect_is_in_the_table():
    text = (ROOT / "docs/sources.md").read_text("utf-8")
    assert [name for name in DIALECTS if f"`{name}`" not in text] == []


@pytest.mark.parametrize("resize", ["squash", "crop"])
def test_serving_with_nothing_of_ours(resize, bundles, photos, cli):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text("utf-8"), re.DOTALL)
    bundle, image = bundles(input_type="uint8", resize=resize).path, photos / "1/1.png"
    printed = python("import sys; sys.modules['swin_deploy'] = None\n" + script, bundle, image).stdout
    assert printed.strip() == json.loads(cli("predict", bundle, image, "--json").stdout)[0]["classes"][0]["label"]
