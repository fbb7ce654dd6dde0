"""Draws the manual's pictures with the trained models: python -m tests.trained.pictures"""

import tempfile
from pathlib import Path

from PIL import Image

import swin_deploy
from swin_deploy.making.parity.task_check import task_of
from tests.trained import models
from tests.trained.shapes import scene, write_scenes

PAGES = {
    "segmentation": "upernet",
    "instances": "mask_rcnn",
    "detection": "mask_rcnn",
    "depth": "dpt",
    "mattes": "matting",
    "upscaling": "swinir",
}
SIZE = (240, 360)


def picture(page, name, folder):
    options = dict(models.EXPORTS[name])
    if page == "detection":
        options["task"] = page
    images = write_scenes(folder / "scenes", range(100, 103))
    bundle = swin_deploy.export(models.source(name, folder), folder / "bundle", check_data=images, **options)
    image = scene(3, (40, 60) if name == "swinir" else SIZE).image
    (result,) = swin_deploy.load(bundle).results(image)
    both = Image.new("RGB", (2 * SIZE[1] + 8, SIZE[0]), "white")
    for place, side in enumerate((image, task_of(bundle).draw(result, image.copy()))):
        both.paste(side.resize(SIZE[::-1], Image.NEAREST), (place * (SIZE[1] + 8), 0))
    return both


if __name__ == "__main__":
    for page, name in PAGES.items():
        with tempfile.TemporaryDirectory() as folder:
            picture(page, name, Path(folder)).save(f"docs/pictures/{page}.jpg", quality=88)
