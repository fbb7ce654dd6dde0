"""Tiny seeded Swins, built by the real libraries, and short ways to run them through the product."""

import numpy as np
import onnx_ir as ir
import timm.models
import torch
import transformers
from torchvision.models import swin_transformer as tv

from swin_deploy.bundle.signature import Batch
from swin_deploy.exporters.integer import IntegerLinears
from swin_deploy.making.bare.loader import checkpoint_model
from swin_deploy.making.bare.submodules import checkpoint_submodules
from swin_deploy.making.bare.surroundings import checkpoint_signature
from swin_deploy.making.model.assembly import assemble
from swin_deploy.making.options import Overrides
from swin_deploy.making.parts.writing import Style
from swin_deploy.making.sources import load_source
from swin_deploy.serving.runners.onnxruntime import open_session

DEPTHS, HEADS = [2, 2, 2, 2], [1, 2, 2, 4]
SLICES = Style(lowering="slices")
FUSED_INT8 = Style(IntegerLinears(), fused=True)
ANY_BATCH = Batch(1, 2, 64)


def randomised(model, seed=0):
    """Default initialisation zeroes biases and some norms, which would hide faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "logit_scale" in name:
                parameter.copy_(1.5 + 0.3 * noise)
            elif "bias_table" in name or "position_embeddings" in name:
                parameter.copy_(noise)
            elif parameter.ndim == 1:
                parameter.copy_(0.1 * noise + name.endswith("weight"))
            else:
                parameter.copy_(noise * 0.7 / parameter[0].numel() ** 0.5)
    return model.eval()


def timm_swin(version=1, size=224, window=7, **options):
    kind = timm.models.SwinTransformer if version == 1 else timm.models.SwinTransformerV2
    options = {"embed_dim": 8, "depths": DEPTHS, "num_heads": HEADS, "num_classes": 10} | options
    return randomised(kind(img_size=size, window_size=window, **options))


def torchvision_swin(version=1, window=7):
    v2 = {"block": tv.SwinTransformerBlockV2, "downsample_layer": tv.PatchMergingV2} if version == 2 else {}
    return randomised(tv.SwinTransformer([4, 4], 8, DEPTHS, HEADS, [window] * 2, num_classes=10, **v2))


def hf_swin(version=1, size=224, window=7, task="ForImageClassification", **options):
    family = "Swin" if version == 1 else "Swinv2"
    options = {"embed_dim": 8, "depths": DEPTHS, "num_heads": HEADS, "num_labels": 10} | options
    config = getattr(transformers, f"{family}Config")(image_size=size, window_size=window, **options)
    return randomised(getattr(transformers, family + task)(config))


def small_swin(version=1, **options):
    """Two stages at 32x32: quick, and wide enough for INT8 and for TensorRT's fused attention."""
    return timm_swin(
        version, **{"size": 32, "window": 4, "embed_dim": 32, "depths": [2, 2], "num_heads": [1, 2]} | options
    )


def saved(content, path):
    torch.save(content.state_dict() if isinstance(content, torch.nn.Module) else content, path)
    return path


def load(source, **overrides):
    return load_source(source, Overrides.take(overrides))


def noise(size, batch=2, channels=3):
    return np.random.RandomState(0).standard_normal((batch, channels, *size)).astype("float32")


def eager(model, x):
    with torch.inference_mode():
        result = model(torch.from_numpy(x))
    return getattr(result, "logits", result).numpy()


def model_of(checkpoint, size, outputs="logits", batch=ANY_BATCH):
    checkpoint_submodules(checkpoint.spec, checkpoint.weights, size)  # It refuses a size that the source cannot run.
    return checkpoint_model(checkpoint, checkpoint_signature(checkpoint.spec, size, batch, outputs, "float32"))


def assembled(model, style):
    return assemble(model.submodules, model.surroundings, model.signature, style)


def as_proto(graph):
    return ir.to_proto(graph)


def graph_of(checkpoint, size, outputs="logits", style=SLICES):
    return as_proto(assembled(model_of(checkpoint, size, outputs), style))


def run_graph(graph, x, **options):
    session = open_session(graph.SerializeToString(), **{"threads": 1} | options)
    return dict(
        zip((output.name for output in graph.graph.output), session.run(None, {"pixel_values": x}), strict=True)
    )


def run_fp32(checkpoint, x, outputs="logits"):
    return run_graph(graph_of(checkpoint, x.shape[2:], outputs), x)
