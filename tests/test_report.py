import re
import shutil

import pytest
from click.testing import CliRunner

import swin_deploy
from swin_deploy.cli import main
from tests.conftest import LABELS
from tests.models import small_swin


@pytest.fixture(scope="module")
def page(bundles, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "images").mkdir()
    shutil.copy(photos / "0/0.png", folder / 'images/"><script>x.png')
    paths = [bundles(precision, labels=(LABELS[1],) * 10).path for precision in ("fp32", "int8")]
    arguments = ["report", *paths, "--data", folder / "images", "--seconds", 0, "--output", folder / "report.html"]
    with pytest.MonkeyPatch.context() as patch:  # The tests of `bench` start the fresh processes.
        patch.setattr("swin_deploy.measuring.timing.bench.measure_footprint", lambda *_, **__: (0.1, 100.0))
        assert CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    return folder / "report.html"


def test_the_page_is_complete_self_contained_and_keeps_text_as_text(page):
    html = page.read_text("utf-8")
    for part in ("Parity passed", "Speed against accuracy", "Latency distribution", "stage2.block2", "Weights SHA-256"):
        assert part in html
    assert html.count("<figure>") == html.count('class="dot"') == 2
    assert "<script" not in html
    assert "&lt;script&gt;alert(1)" in html
    assert "&lt;script&gt;x.png" in html
    assert set(re.findall(r'(?:src|href)="(\w*)', html)) == {"data"}


def test_what_could_not_run_is_said(tmp_path, cli):
    bundle = swin_deploy.export(small_swin(), tmp_path / "bundle", backend="tensorrt", engine="none")
    cli("report", bundle.path, "--output", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "Error by block was not measured" in html
    assert "Not timed" in html
