"""Generated scenes of discs and squares, with the right answer for every task."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from swin_deploy.tasks.run_lengths import encode_mask

CLASSES = ("background", "disc", "square")
_COLOURS = {1: (210, 70, 60), 2: (60, 110, 215)}


@dataclass(frozen=True)
class Scene:
    """`masks` and `indices` have an entry for each shape. The shapes do not overlap."""

    pixels: np.ndarray
    masks: np.ndarray
    indices: np.ndarray

    @property
    def image(self):
        return Image.fromarray(self.pixels)

    @property
    def classes(self):
        return (self.masks * self.indices[:, None, None]).sum(0).astype(np.uint8)

    @property
    def boxes(self):
        places = [np.nonzero(mask) for mask in self.masks]
        return np.array([[x.min(), y.min(), x.max() + 1, y.max() + 1] for y, x in places], np.float32)

    @property
    def depth(self):
        """A floor that recedes upwards, with squares in front of it and discs nearest."""
        floor = np.linspace(4, 3, len(self.pixels), dtype=np.float32)[:, None]
        return np.where(self.classes > 0, self.classes, floor).astype(np.float32)


def scene(seed, size=(64, 64)):
    random = np.random.default_rng(seed)
    y, x = np.mgrid[: size[0], : size[1]] + 0.5
    angle = random.uniform(0, np.pi)
    stripes = np.sin((x * np.cos(angle) + y * np.sin(angle)) * random.uniform(10, 40) / min(size))
    pixels = random.normal(150, 20) + random.normal(0, 8, 3) + 18 * stripes[..., None]
    masks = []
    indices = []
    for _ in range(5):
        index = int(random.integers(1, 3))
        radius = random.uniform(0.12, 0.24) * min(size)
        down, across = (
            (place - random.uniform(radius, side - radius)) / radius for place, side in zip((y, x), size, strict=True)
        )
        distance = np.hypot(down, across) if index == 1 else np.maximum(abs(down), abs(across))
        if any(mask[distance < 1.3].any() for mask in masks):
            continue
        cover = np.clip((1 - distance) * radius + 0.5, 0, 1)[..., None]
        pixels = pixels * (1 - cover) + cover * (random.normal(_COLOURS[index], 18) - 15 * down[..., None])
        masks.append(distance < 1)
        indices.append(index)
    return Scene(pixels.clip(0, 255).astype(np.uint8), np.array(masks), np.array(indices))


def write_scenes(folder, seeds, size=(96, 144)):
    folder.mkdir(parents=True)
    for seed in seeds:
        scene(seed, size).image.save(folder / f"{seed}.png")
    return folder


def coco_of(scenes):
    """COCO annotations for scenes by their file names. The categories have other numbers than the classes."""
    document = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "disc"}, {"id": 3, "name": "Square"}]}
    for number, (name, made) in enumerate(scenes.items(), 100):
        height, width, _ = made.pixels.shape
        document["images"].append({"id": number, "file_name": name, "height": height, "width": width})
        for mask, index, box in zip(made.masks, made.indices, made.boxes, strict=True):
            place = {"bbox": np.concatenate([box[:2], box[2:] - box[:2]]).tolist(), "segmentation": encode_mask(mask)}
            numbers = {"id": len(document["annotations"]) + 1, "image_id": number, "category_id": [0, 7, 3][index]}
            document["annotations"].append(numbers | place | {"iscrowd": 0, "area": int(mask.sum())})
    return document
