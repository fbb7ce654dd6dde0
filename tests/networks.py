"""Tiny seeded models with Swin inside, each built by its own library."""

import timm
import torch
import transformers as tf
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.swin_transformer import SwinTransformerBlock
from torchvision.models.video.swin_transformer import SwinTransformer3d
from torchvision.ops import Permute

from benchmarks.matting import Matting
from tests.models import randomised, small_swin, torchvision_swin

SWIN = {"embed_dim": 16, "depths": [2, 1, 1, 1], "num_heads": [1, 2, 2, 4], "window_size": 4, "image_size": 64}
STAGES = {"out_features": ["stage1", "stage2", "stage3", "stage4"]}
PROMPT = {
    "input_ids": torch.tensor([[101, 7, 8, 1012, 9, 1012, 102, 0]]),
    "attention_mask": torch.tensor([[1] * 7 + [0]]),
}


def upernet():
    config = tf.UperNetConfig(
        backbone_config=tf.SwinConfig(**SWIN, **STAGES), hidden_size=16, num_labels=5, use_auxiliary_head=False
    )
    return tf.UperNetForSemanticSegmentation(config)


def mask2former():
    sizes = dict.fromkeys(
        ("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward"), 32
    )
    layers = {"encoder_layers": 1, "decoder_layers": 3, "num_attention_heads": 2, "num_queries": 6, "num_labels": 5}
    return tf.Mask2FormerForUniversalSegmentation(
        tf.Mask2FormerConfig(backbone_config=tf.SwinConfig(**SWIN, **STAGES), **sizes, **layers)
    )


def maskformer():
    decoder = tf.DetrConfig(d_model=32, decoder_layers=1, decoder_ffn_dim=32, decoder_attention_heads=2, num_queries=6)
    config = tf.MaskFormerConfig(
        backbone_config=tf.SwinConfig(**SWIN, **STAGES),
        decoder_config=decoder,
        fpn_feature_size=32,
        mask_feature_size=32,
    )
    return tf.MaskFormerForInstanceSegmentation(config)


def dpt():
    backbone = tf.Swinv2Config(**SWIN, **STAGES)
    return tf.DPTForDepthEstimation(
        tf.DPTConfig(backbone_config=backbone, neck_hidden_sizes=[16, 32, 64, 128], fusion_hidden_size=16)
    )


def swin2sr():
    config = tf.Swin2SRConfig(image_size=64, embed_dim=24, depths=[2], num_heads=[2], window_size=4, upscale=2)
    return tf.Swin2SRForImageSuperResolution(config)


def donut():
    return tf.DonutSwinModel(tf.DonutSwinConfig(**SWIN | {"depths": [2, 2], "num_heads": [1, 2]}))


def captioner():
    encoder = tf.Swinv2Config(embed_dim=16, depths=[2], num_heads=[1], window_size=4, image_size=32)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0}
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, tf.GPT2Config(**sizes))
    return randomised(tf.VisionEncoderDecoderModel(config))


def fused_clap():
    swin = {"patch_embeds_hidden_size": 16, "hidden_size": 32, "depths": [2, 1], "num_attention_heads": [1, 2]}
    config = tf.ClapAudioConfig(**swin, spec_size=64, num_mel_bins=32, window_size=4, enable_fusion=True)
    return randomised(tf.ClapAudioModelWithProjection(config))


def grounding_dino():
    text = tf.BertConfig(
        vocab_size=1100, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    config = tf.GroundingDinoConfig(
        backbone_config=tf.SwinConfig(**SWIN, out_indices=[2, 3, 4]),
        text_config=text.to_dict(),
        **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
        **{"encoder_layers": 1, "decoder_layers": 2, "num_queries": 12, "max_text_len": 16},
    )
    return tf.GroundingDinoForObjectDetection(config)


def faster_rcnn():
    backbone = nn.Sequential(torchvision_swin(window=4).features[:4], Permute([0, 3, 1, 2]))
    backbone.out_channels = 16
    anchors = AnchorGenerator(((16, 32),), ((1.0,),))
    return FasterRCNN(backbone, 3, 96, 160, rpn_anchor_generator=anchors, rpn_post_nms_top_n_test=10)


def swinir():
    from spandrel.architectures.SwinIR import SwinIR

    sizes = {"img_size": 16, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4, "mlp_ratio": 2}
    return SwinIR(**sizes, upscale=2, upsampler="pixelshuffledirect")


def hat():
    from spandrel.architectures.HAT import HAT

    sizes = {"img_size": 16, "embed_dim": 24, "depths": [2], "num_heads": [2], "window_size": 4, "mlp_ratio": 2}
    return HAT(**sizes, squeeze_factor=4, conv_scale=0.3, num_feat=16, upscale=2)


def uformer():
    from spandrel.architectures.Uformer import Uformer

    depths = [2, 1, 1, 1, 1, 1, 1, 1, 1]
    return Uformer(img_size=64, embed_dim=4, depths=depths, num_heads=[1] * 9, win_size=2, mlp_ratio=1, modulator=True)


def scunet():
    from spandrel.architectures.SCUNet import SCUNet

    return SCUNet(config=[2, 0, 0, 1, 0, 0, 0])


def video_swin():
    return SwinTransformer3d([2, 4, 4], 16, [2, 2], [1, 2], [2, 3, 3], num_classes=5)


def swin_unetr():
    from monai.networks.nets import SwinUNETR

    return SwinUNETR(1, 3, depths=(2, 1, 1, 1), num_heads=(1, 1, 2, 2), window_size=3, feature_size=12)


def matting():
    backbone = tf.SwinBackbone(tf.SwinConfig(**SWIN | {"depths": [2, 1], "num_heads": [1, 2]}, out_indices=[1, 2]))
    return Matting(backbone, width=8, sides=(1, 3))


def timm_any_size():
    return Headed(small_swin(size=64, num_classes=0, strict_img_size=False))


def timm_features():
    options = {"img_size": 64, "window_size": 4, "embed_dim": 16, "depths": (2, 1, 1, 1), "num_heads": (1, 2, 2, 4)}
    return timm.create_model("swin_tiny_patch4_window7_224", features_only=True, **options)


class Headed(nn.Module):
    """A Swin under a two-layer head."""

    def __init__(self, swin=None, width=64):
        super().__init__()
        self.swin = swin or small_swin(num_classes=0)
        self.head = nn.Sequential(nn.Linear(width, 24), nn.ReLU(), nn.Linear(24, 3))

    def forward(self, x):
        return self.head(self.swin(x))


def over_timm():
    return Headed(small_swin(size=64, num_classes=0))


def over_torchvision():
    swin = torchvision_swin(2, window=4)
    swin.head = nn.Identity()
    return Headed(swin)


def seeded(build):
    torch.manual_seed(0)
    return randomised(build())


class Restorer(nn.Module):
    """Blocks outside any backbone, called as SwinIR and Swin-Unet call theirs: with tokens and their grid."""

    class Layer(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.block = SwinTransformerBlock(16, 2, [4, 4], [shift, shift])

        def forward(self, tokens, grid):
            return self.block(tokens.unflatten(1, grid)).flatten(1, 2)

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 3, 3, padding=1)
        self.layers = nn.ModuleList([self.Layer(0), self.Layer(2)])

    def forward(self, x):
        tokens = self.first(x).flatten(2).mT
        for layer in (*self.layers, self.layers[0]):
            tokens = layer(tokens, x.shape[2:])
        return x + self.last(tokens.mT.unflatten(2, x.shape[2:]))
