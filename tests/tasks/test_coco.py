"""An image gets the number of the entry that names it best."""

import json

import pytest

from swin_deploy import InputError
from swin_deploy.tasks.coco import Annotations


@pytest.fixture
def annotations(tmp_path):
    def listing(*names):
        images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
        (tmp_path / "coco.json").write_text(json.dumps({"images": images, "categories": []}))
        return Annotations(tmp_path / "coco.json")

    return listing


def test_the_longest_ending_counts_and_then_the_exact_spelling(annotations):
    listed = annotations("a.png", "..\\val\\a.png", "\xe9.png", "e\u0301.png", "/data/\xe8.png")
    paths = ["/data/a.png", "/data/val/a.png", "/data/\xe9.png", "/data/e\u0301.png", "/data/e\u0300.png"]
    assert listed.image_ids(paths) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a.png"], "lists train/a.png, whose folders"),
        (["b.png"], "does not list"),
        (["a.png", "./a.png"], "2 images that could be"),
        (["a.png", None], "image 1 has no file_name"),
    ],
)
def test_a_doubtful_entry_is_refused(names, message, annotations):
    with pytest.raises(InputError, match=message):
        annotations(*names).image_ids(["/data/val/a.png"])
