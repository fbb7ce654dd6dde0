"""The whole models that are timed: at full size, over the trained Swin-T where it fits, and otherwise seeded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers as tf
from torch import nn
from torchvision.models.video import swin3d_t

from benchmarks.matting import Matting

if TYPE_CHECKING:  # An earlier release imports this file too, and has other modules.
    from swin_deploy.support.arrays import Arrays, Size

SWIN_T = "microsoft/swin-tiny-patch4-window7-224"


class Headed(nn.Module):
    """Swin-T with a two-layer classification head."""

    def __init__(self) -> None:
        super().__init__()
        self.swin = tf.SwinModel.from_pretrained(SWIN_T)
        self.head = nn.Sequential(nn.Linear(768, 512), nn.GELU(), nn.Linear(512, 100))

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.head(self.swin(pixel_values).pooler_output)}


def _over_swin(kind: type, config: type, stages: range, **options: object) -> nn.Module:
    backbone = tf.SwinBackbone.from_pretrained(SWIN_T, out_features=[f"stage{i}" for i in stages])
    model = kind(config(backbone_config=backbone.config, **options))
    next(part for part in model.modules() if isinstance(part, tf.SwinBackbone)).load_state_dict(backbone.state_dict())
    return model


def _swinir() -> nn.Module:
    from spandrel.architectures.SwinIR import SwinIR

    sizes = {"embed_dim": 180, "depths": [6] * 6, "num_heads": [6] * 6, "window_size": 8, "mlp_ratio": 2}
    return SwinIR(**sizes, upscale=2, upsampler="pixelshuffle")


def _unet() -> nn.Module:
    from segmentation_models_pytorch import Unet

    return Unet("tu-swin_tiny_patch4_window7_224", encoder_weights=None, classes=21, img_size=512)


def _hat() -> nn.Module:
    from spandrel.architectures.HAT import HAT

    sizes = {"embed_dim": 180, "depths": [6] * 6, "num_heads": [6] * 6, "window_size": 16, "mlp_ratio": 2}
    return HAT(**sizes, upscale=2, upsampler="pixelshuffle")


def _swin_unetr() -> nn.Module:
    from monai.networks.nets import SwinUNETR

    return SwinUNETR(in_channels=1, out_channels=14, feature_size=48)


def _matting() -> nn.Module:
    return Matting(tf.SwinBackbone.from_pretrained(SWIN_T, out_features=[f"stage{i}" for i in range(1, 5)]))


@dataclass(frozen=True)
class WholeModel:
    """`output` is the one that is scored, or None for a model that returns a bare tensor. `options` go to `export`.

    takes_0_to_1: it is fed pixels from 0 to 1, and not normalised as for ImageNet.
    against_eager: eager PyTorch is timed too.
    unscored: further outputs that the peers must compute. Those behind a top-k cannot be scored row by row, because
        near ties change their order.
    """

    build: Callable[[], nn.Module]
    size: Size
    output: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    inputs: Arrays = field(default_factory=dict)
    channels: int = 3
    takes_0_to_1: bool = False
    against_eager: bool = False
    unscored: tuple[str, ...] = ()


class NeededOutputs(nn.Module):
    """What the peers run: it returns the scored output, then any `unscored` ones. Our bundle computes every output."""

    def __init__(self, model: nn.Module, described: WholeModel) -> None:
        super().__init__()
        self.model = model
        self.described = described
        self.eval()

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = {name: torch.from_numpy(array) for name, array in self.described.inputs.items()}
        result = self.model(pixel_values, **inputs)
        if not self.described.output:
            return (result,)
        return tuple(result[name] for name in (self.described.output, *self.described.unscored))


_SEGMENTER = {"stages": range(1, 5), "num_labels": 150}
# "a cat. a dog." in BERT's tokens.
_PROMPT = np.array([[101, 1037, 4937, 1012, 1037, 3899, 1012, 102]])

MODELS = {
    "classifier": WholeModel(Headed, (224, 224), "logits"),
    "upernet": WholeModel(
        partial(
            _over_swin, tf.UperNetForSemanticSegmentation, tf.UperNetConfig, **_SEGMENTER, use_auxiliary_head=False
        ),
        (512, 512),
        "logits",
    ),
    "mask2former": WholeModel(
        partial(_over_swin, tf.Mask2FormerForUniversalSegmentation, tf.Mask2FormerConfig, **_SEGMENTER),
        (512, 512),
        "masks_queries_logits",
    ),
    "swinir": WholeModel(_swinir, (128, 128), options={"task": "image"}, takes_0_to_1=True),
    "swin2sr": WholeModel(
        lambda: tf.Swin2SRForImageSuperResolution(tf.Swin2SRConfig()), (128, 128), "reconstruction", takes_0_to_1=True
    ),
    "hat": WholeModel(_hat, (64, 64), options={"task": "image"}, takes_0_to_1=True),
    "swin3d": WholeModel(swin3d_t, (16, 224, 224), against_eager=True),
    "swin-unetr": WholeModel(_swin_unetr, (96, 96, 96), channels=1, takes_0_to_1=True, against_eager=True),
    "matting": WholeModel(_matting, (1024, 1024), against_eager=True),
    "unet": WholeModel(_unet, (512, 512)),
    # These two have no Swin. They are here for their trained layers.
    "resnet-50": WholeModel(
        partial(tf.ResNetForImageClassification.from_pretrained, "microsoft/resnet-50"), (224, 224), "logits"
    ),
    "detr-resnet-50": WholeModel(
        partial(tf.DetrForObjectDetection.from_pretrained, "facebook/detr-resnet-50"), (384, 384), "logits"
    ),
    "grounding-dino": WholeModel(
        partial(_over_swin, tf.GroundingDinoForObjectDetection, tf.GroundingDinoConfig, range(2, 5)),
        (800, 1216),
        "encoder_last_hidden_state_vision",
        inputs={"input_ids": _PROMPT, "attention_mask": np.ones_like(_PROMPT)},
        unscored=("pred_boxes",),
    ),
}
