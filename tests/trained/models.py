"""Tiny models that `train.py` has trained on generated shapes, each built by its own library."""

from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_model
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.swin_transformer import SwinTransformerBlock
from torchvision.ops import MultiScaleRoIAlign, Permute

from tests.trained.shapes import CLASSES

FOLDER = Path(__file__).parent
LABELS = {"id2label": dict(enumerate(CLASSES))}
SQUARE = {"size": {"height": 64, "width": 64}}
EDGES = {"size": {"shortest_edge": 64, "longest_edge": 96}}


def backbone(kind=tf.SwinConfig):
    sizes = {"embed_dim": 16, "depths": [2, 1, 1], "num_heads": [1, 2, 4], "window_size": 4, "image_size": 64}
    return kind(**sizes, mlp_ratio=2.0, drop_path_rate=0.0, out_indices=[1, 2, 3])


def upernet():
    options = {"hidden_size": 16, "pool_scales": [1, 2], "use_auxiliary_head": False}
    return tf.UperNetForSemanticSegmentation(tf.UperNetConfig(backbone_config=backbone(), **options, **LABELS))


def mask2former():
    widths = ("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward")
    config = tf.Mask2FormerConfig(
        backbone_config=backbone(),
        **dict.fromkeys(widths, 32),
        **{"encoder_layers": 1, "decoder_layers": 3, "num_attention_heads": 2, "num_queries": 8},
        **{"feature_strides": [4, 8, 16], "train_num_points": 256},
        **LABELS,
    )
    return tf.Mask2FormerForUniversalSegmentation(config)


def dpt():
    sizes = {"neck_hidden_sizes": [16, 32, 64], "fusion_hidden_size": 16}
    return tf.DPTForDepthEstimation(tf.DPTConfig(backbone_config=backbone(tf.Swinv2Config), **sizes))


def swin2sr():
    sizes = {"image_size": 32, "embed_dim": 16, "depths": [2], "num_heads": [1], "window_size": 4}
    config = tf.Swin2SRConfig(**sizes, upscale=2, upsampler="pixelshuffledirect", drop_path_rate=0)
    return tf.Swin2SRForImageSuperResolution(config)


def swinir():
    from spandrel.architectures.SwinIR import SwinIR

    sizes = {"img_size": 16, "embed_dim": 16, "depths": [2, 2], "num_heads": [1, 1], "window_size": 4, "mlp_ratio": 2}
    return SwinIR(**sizes, upscale=2, upsampler="pixelshuffledirect", drop_path_rate=0)


def grounding_dino():
    text = {"vocab_size": 1030, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.GroundingDinoConfig(
        backbone_config=backbone(),
        text_config=tf.BertConfig(**text, intermediate_size=16, max_position_embeddings=16).to_dict(),
        **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
        **{"encoder_layers": 1, "decoder_layers": 2, "num_queries": 12, "max_text_len": 16},
        **{"num_feature_levels": 3, "dropout": 0.0, "fusion_droppath": 0.0},
    )
    return tf.GroundingDinoForObjectDetection(config)


def tokenizer():
    """Grounding DINO's code knows the special tokens by the numbers that they have in BERT."""
    known = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    known |= {5: "a", 6: "disc", 7: "square"}
    vocabulary = {known.get(index, f"[unused{index}]"): index for index in range(1030)}
    made = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    made.normalizer = normalizers.BertNormalizer()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 102), ("[CLS]", 101))
    return tf.BertTokenizer(vocab=vocabulary, tokenizer_object=made)


def _features():
    blocks = [SwinTransformerBlock(32, 2, [4, 4], [shift, shift], mlp_ratio=2) for shift in (0, 2)]
    stem = [nn.Conv2d(3, 32, 4, 4), Permute([0, 2, 3, 1]), nn.LayerNorm(32)]
    return nn.Sequential(*stem, *blocks, Permute([0, 3, 1, 2]))


def mask_rcnn():
    features = _features()
    features.out_channels = 32
    return MaskRCNN(
        features,
        min_size=64,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(((16, 28),), ((1.0,),)),
        **dict.fromkeys(("rpn_pre_nms_top_n_train", "rpn_pre_nms_top_n_test"), 200),
        **dict.fromkeys(("rpn_post_nms_top_n_train", "rpn_post_nms_top_n_test", "box_batch_size_per_image"), 32),
        box_roi_pool=MultiScaleRoIAlign(["0"], 5, 1),
        box_head=TwoMLPHead(32 * 25, 32),
        box_predictor=FastRCNNPredictor(32, len(CLASSES)),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 7, 1),
        mask_head=MaskRCNNHeads(32, [16], 1),
        mask_predictor=MaskRCNNPredictor(16, 16, len(CLASSES)),
    )


class Matting(nn.Module):
    """A user's own module. It takes pixels from 0 to 1, normalises them itself, and gives the logits of alpha."""

    def __init__(self):
        super().__init__()
        self.features = _features()
        self.head = nn.Sequential(nn.Conv2d(32, 16, 3, padding=1), nn.PixelShuffle(4))

    def forward(self, image):
        return self.head(self.features((image - 0.5) / 0.25))


BUILDERS = {
    "upernet": upernet,
    "mask2former": mask2former,
    "dpt": dpt,
    "swin2sr": swin2sr,
    "swinir": swinir,
    "grounding_dino": grounding_dino,
    "mask_rcnn": mask_rcnn,
    "matting": Matting,
}


# The options with which the tests export each.
EXPORTS = {
    "upernet": {"outputs": "model", "batch": "1:4:4"},
    "mask2former": {"task": "instances", "size": "64x96", "keep": "class_queries_logits,masks_queries_logits"},
    "dpt": {"outputs": "model"},
    "swin2sr": {"outputs": "model"},
    "swinir": {"task": "image", "size": 32, "batch": "1:4:4"},
    "grounding_dino": {"outputs": "model", "size": "64x96", "prompt": "a disc.", "keep": "logits,pred_boxes"},
    "mask_rcnn": {"outputs": "model", "labels": CLASSES},
    "matting": {"task": "matte", "size": 64},
}


def processor(name):
    if name == "grounding_dino":
        return tf.GroundingDinoProcessor(tf.GroundingDinoImageProcessorPil(**EDGES), tokenizer())
    return {
        "upernet": lambda: tf.SegformerImageProcessorPil(**SQUARE),
        "mask2former": lambda: tf.Mask2FormerImageProcessorPil(**EDGES, size_divisor=16),
        "dpt": lambda: tf.DPTImageProcessorPil(**SQUARE),
        "swin2sr": lambda: tf.Swin2SRImageProcessorPil(size_divisor=4),
    }[name]()


def trained(name):
    model = BUILDERS[name]()
    load_model(model, FOLDER / f"{name}.safetensors")
    return model.eval()


def source(name, folder):
    """The model as its users have it: a transformers folder with its processor, a .pth file, or a module."""
    if name in ("mask_rcnn", "matting"):
        return trained(name)
    if name == "swinir":
        torch.save({"params": trained(name).state_dict()}, folder / "2x.pth")
        return folder / "2x.pth"
    trained(name).save_pretrained(folder / name)
    processor(name).save_pretrained(folder / name)
    return folder / name
