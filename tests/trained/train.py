"""Trains the tiny models in this folder, in a few minutes each: python -m tests.trained.train NAME..."""

import functools
import sys

import numpy as np
import torch
from safetensors.torch import save_model
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou, sigmoid_focal_loss

from swin_deploy.images.synthetic import dead_leaves
from tests.trained import models
from tests.trained.shapes import CLASSES, scene

BATCH = 8
SCENES = 1000
# The tests take their scenes from the seeds below this.
FIRST_SEED = 10_000
PROMPTS = [("disc", "square"), ("square", "disc"), ("disc",), ("square",)]

processor = functools.cache(models.processor)


@functools.cache
def training_scene(seed, size):
    return scene(FIRST_SEED + seed, size)


def pixels(scenes):
    return torch.tensor(np.stack([each.pixels for each in scenes])).permute(0, 3, 1, 2) / 255


def processed(name, scenes):
    return processor(name)(images=[each.image for each in scenes], return_tensors="pt")["pixel_values"]


def upernet(model, scenes):
    classes = torch.tensor(np.stack([each.classes for each in scenes])).long()
    return F.cross_entropy(model(processed("upernet", scenes)).logits, classes)


def mask2former(model, scenes):
    masks = [torch.tensor(np.stack([*each.masks, each.classes == 0])).float() for each in scenes]
    classes = [torch.tensor([*each.indices, 0]) for each in scenes]
    return model(processed("mask2former", scenes), mask_labels=masks, class_labels=classes).loss


def dpt(model, scenes):
    depth = model(processed("dpt", scenes)).predicted_depth
    wanted = F.interpolate(torch.tensor(np.stack([each.depth for each in scenes]))[:, None], depth.shape[1:])
    return F.l1_loss(depth, wanted[:, 0])


def upscaler(model, scenes):
    leaves = np.stack([dead_leaves(FIRST_SEED + int(seed), (64, 64), 3) for seed in torch.randint(200, (2,))])
    large = torch.cat([pixels(scenes[:2]), torch.tensor(leaves).permute(0, 3, 1, 2) / 255])
    result = model(F.interpolate(large, scale_factor=0.5, mode="bicubic", antialias=True).clamp(0, 1))
    return F.l1_loss(getattr(result, "reconstruction", result), large)


def grounding_dino(model, scenes):
    """Each shape is given the query that fits it best, in the encoder's proposals and in the decoder's boxes."""
    names = PROMPTS[int(torch.randint(len(PROMPTS), ()))]
    text = " ".join(f"a {name}." for name in names)
    inputs = processor("grounding_dino")(images=[each.image for each in scenes], text=[text] * BATCH)
    outputs = model(**inputs.convert_to_tensors("pt"))
    tokens = inputs["input_ids"].shape[1]
    heads = [
        (outputs.logits, outputs.pred_boxes),
        (outputs.enc_outputs_class, outputs.enc_outputs_coord_logits.sigmoid()),
    ]
    loss = 0
    for logits, boxes in heads:
        wanted = torch.zeros_like(logits[..., :tokens])
        for row, each in enumerate(scenes):
            sides = torch.tensor(each.pixels.shape[1::-1]).repeat(2)
            for corners, index in zip(torch.tensor(each.boxes) / sides, each.indices, strict=True):
                if CLASSES[index] not in names:
                    continue
                token = 3 * names.index(CLASSES[index]) + 1
                box = box_convert(corners, "xyxy", "cxcywh")
                overlap = box_iou(box_convert(boxes[row], "cxcywh", "xyxy"), corners[None])[:, 0]
                cost = 5 * (boxes[row] - box).abs().sum(1) - 2 * overlap
                query = (cost - logits[row, :, token + 1].sigmoid()).argmin()
                wanted[row, query, token : token + 2] = 1
                loss = loss + cost[query] + 2
        loss = loss + 2 * sigmoid_focal_loss(logits[..., :tokens], wanted, reduction="sum")
    return loss / BATCH


def mask_rcnn(model, scenes):
    targets = [{"boxes": each.boxes, "labels": each.indices, "masks": each.masks.astype("uint8")} for each in scenes]
    targets = [{key: torch.tensor(value) for key, value in target.items()} for target in targets]
    return sum(model(list(pixels(scenes)), targets).values())


def matting(model, scenes):
    alpha = torch.tensor(np.stack([each.classes > 0 for each in scenes])).float()
    return F.binary_cross_entropy_with_logits(model(pixels(scenes))[:, 0], alpha)


# For each model: its loss, the number of steps, and the highest learning rate.
RECIPES = {
    "upernet": (upernet, 300, 5e-3),
    "mask2former": (mask2former, 900, 3e-3),
    "dpt": (dpt, 300, 3e-3),
    "swin2sr": (upscaler, 1000, 5e-3),
    "swinir": (upscaler, 1000, 5e-3),
    "grounding_dino": (grounding_dino, 900, 2e-3),
    "mask_rcnn": (mask_rcnn, 500, 5e-3),
    "matting": (matting, 300, 5e-3),
}


def train(name):
    torch.manual_seed(0)
    loss_of, steps, rate = RECIPES[name]
    model = models.BUILDERS[name]().train()
    if name == "dpt":  # Its last ReLU would start at zero, with no gradient.
        model.head.head[-2].bias.data.fill_(3)
    optimiser = torch.optim.AdamW(model.parameters(), rate, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.1)
    sizes = [(64, 64), (64, 96), (80, 64)] if name in ("mask2former", "grounding_dino", "mask_rcnn") else [(64, 64)]
    for step in range(steps):
        size = sizes[step % len(sizes)]
        loss = loss_of(model, [training_scene(int(seed), size) for seed in torch.randint(SCENES, (BATCH,))])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimiser.step()
        schedule.step()
        if step % 100 == 99:
            print(f"{name}, step {step + 1}: {loss.item():.4f}", flush=True)
    save_model(model.half(), models.FOLDER / f"{name}.safetensors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        train(name)
