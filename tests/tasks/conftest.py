import json

import pytest
from PIL import Image

from tests.trained.shapes import coco_of, scene


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A folder of `images`, with their true `masks` and their `coco.json`."""
    folder = tmp_path_factory.mktemp("scenes")
    made = {name: scene(seed, (96, 144)) for seed, name in enumerate(["a.png", "b.png", "more/a.png", "more/c.png"])}
    for name, each in made.items():
        for kind, image in (("images", each.image), ("masks", Image.fromarray(each.classes))):
            (folder / kind / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(folder / kind / name)
    (folder / "coco.json").write_text(json.dumps(coco_of(made)))
    return folder
