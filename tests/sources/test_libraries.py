"""Exactness against timm, torchvision and transformers, each built here and independently of the product."""

import pytest
import timm
import torch
import transformers

from swin_deploy.errors import InputError
from swin_deploy.making.bare.plain import PlainSwin
from swin_deploy.making.bare.reference import PLAIN, reference_for
from swin_deploy.support.sqnr import sqnr
from tests.combinations import in_turn
from tests.models import eager, hf_swin, load, noise, randomised, run_fp32, saved, timm_swin, torchvision_swin

SIZES = [
    (96, 96),
    (112, 112),
    (192, 224),
    (224, 224),
    (226, 224),
    (256, 256),
    (384, 384),
    (500, 500),
    (640, 480),
    (800, 1344),
]
WINDOW = {1: 7, 2: 8}


def assert_exact(checkpoint, x, expected, library):
    """The graph, the plain model and the product's own build of the library's model all match."""
    outputs = "logits" if "logits" in expected else "features"
    reference = reference_for(checkpoint, x.shape[2:], outputs == "logits")
    assert reference.name.startswith(library)
    plain = PlainSwin(checkpoint.spec, checkpoint.weights, [outputs])(torch.from_numpy(x))
    for result in (run_fp32(checkpoint, x, outputs), reference(x), {name: y.numpy() for name, y in plain.items()}):
        for name, wanted in expected.items():
            assert sqnr(wanted, result[name]) >= 90, name


def stages(maps):
    return {f"stage{i}": stage.detach().numpy() for i, stage in enumerate(maps, 1)}


@pytest.mark.parametrize(("size", "version"), in_turn(SIZES, [1, 2]), ids=str)
class TestEverySize:
    @pytest.mark.slow
    def test_timm(self, version, size, tmp_path):
        """The file is saved at the usual size, so small maps also need timm's resized bias tables."""
        window, x = WINDOW[version], noise(size, 1)
        state = timm_swin(version, 32 * window, window).state_dict()
        model = timm_swin(version, size, window)
        module = timm.models.swin_transformer if version == 1 else timm.models.swin_transformer_v2
        model.load_state_dict(module.checkpoint_filter_fn(state, model))
        checkpoint = load(saved(state, tmp_path / "m.pth"), window=window if version == 2 else None)
        assert_exact(checkpoint, x, {"logits": eager(model, x)}, "timm")

    @pytest.mark.slow
    def test_torchvision(self, version, size, tmp_path):
        model, x = torchvision_swin(version, WINDOW[version]), noise(size, 1)
        checkpoint = load(saved(model, tmp_path / "m.pth"))
        assert_exact(checkpoint, x, {"logits": eager(model, x)}, "torchvision")

    @pytest.mark.slow
    def test_transformers(self, version, size, tmp_path):
        model, x = hf_swin(version, 32 * WINDOW[version], WINDOW[version]), noise(size, 1)
        model.save_pretrained(tmp_path)
        if version == 1 and min(size) <= 192:
            with pytest.raises(RuntimeError):
                eager(model, x)
            with pytest.raises(InputError, match=r"smaller than its window.*Use --size \d+x\d+.*huggingface-backbone"):
                run_fp32(load(tmp_path), x)
        else:
            assert_exact(load(tmp_path), x, {"logits": eager(model, x)}, "transformers")


@pytest.mark.slow
@pytest.mark.parametrize(("version", "window", "size"), [(1, 12, 384), (2, 12, 192), (2, 16, 256), (2, 24, 384)])
def test_larger_windows_of_a_live_timm_model(version, window, size):
    pretrained = {"pretrained_window_sizes": (12, 12, 12, 6)} if window > 12 else {}
    model, x = timm_swin(version, size, window, **pretrained), noise((size, size), 1)
    assert_exact(load(model), x, {"logits": eager(model, x)}, "the live")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"always_partition": True}, (100, 164)),
        ({"in_chans": 1, "num_classes": 1}, (224, 224)),
        ({"in_chans": 6, "patch_size": 2}, (64, 80)),
        ({"qkv_bias": False, "mlp_ratio": 2.5}, (224, 224)),
        ({"window": (7, 7, 14, 7)}, (224, 224)),
        ({}, (192, 224)),
    ],
    ids=str,
)
def test_timm_variants(options, size, tmp_path):
    model = timm_swin(size=size, **options)
    x = noise(size, channels=options.get("in_chans", 3))
    dialect = "timm-always-partition" if "always_partition" in options else None
    assert_exact(load(model), x, {"logits": eager(model, x)}, "the live")
    assert_exact(load(saved(model, tmp_path / "m.pth"), dialect=dialect), x, {"logits": eager(model, x)}, "timm")


def test_a_flexible_timm_model_keeps_the_shifts_it_was_built_with():
    model, x = timm_swin(strict_img_size=False), noise((448, 320), 1)
    assert_exact(load(model), x, {"logits": eager(model, x)}, "the live")


def test_timm_features_only(tmp_path):
    options = {"embed_dim": 8, "depths": (2, 2, 2, 2), "num_heads": (1, 2, 2, 4), "img_size": (100, 164)}
    model = randomised(timm.create_model("swin_tiny_patch4_window7_224", features_only=True, **options))
    x = noise((100, 164))
    expected = stages(stage.permute(0, 3, 1, 2) for stage in model(torch.from_numpy(x)))
    assert_exact(load(model), x, expected, "the live")
    assert_exact(load(saved(model, tmp_path / "m.pth")), x, expected, "timm")


def test_torchvision_features(tmp_path):
    model, x = torchvision_swin(), noise((100, 164))
    expected = stages(model.features[:end](torch.from_numpy(x)).permute(0, 3, 1, 2) for end in (2, 4, 6, 8))
    assert_exact(load(saved(model, tmp_path / "m.pth")), x, expected, "torchvision")


@pytest.mark.parametrize("version", [1, 2])
def test_transformers_backbone(version, tmp_path):
    model = hf_swin(version, 256, WINDOW[version], "Backbone", out_indices=[1, 2, 3, 4])
    model.save_pretrained(tmp_path)
    x = noise((100, 164))
    expected = stages(model(torch.from_numpy(x)).feature_maps)
    assert_exact(load(tmp_path), x, expected, "transformers")
    assert_exact(load(model), x, expected, "the live")


@pytest.mark.parametrize(
    ("version", "options"),
    [
        (1, {"hidden_act": "gelu_new", "layer_norm_eps": 1e-2}),
        (1, {"hidden_act": "relu", "qkv_bias": False, "num_channels": 1}),
        (1, {"use_absolute_embeddings": True, "hidden_act": "silu"}),
        (2, {"pretrained_window_sizes": [5, 5, 5, 3], "qkv_bias": False}),
    ],
    ids=str,
)
def test_transformers_config_is_honoured(version, options, tmp_path):
    model, x = hf_swin(version, **options), noise((224, 224), channels=options.get("num_channels", 3))
    model.save_pretrained(tmp_path)
    assert_exact(load(tmp_path), x, {"logits": eager(model, x)}, "transformers")


def test_the_backbone_inside_maskformer(tmp_path):
    options = {"embed_dim": 8, "depths": [2, 2, 2, 2], "num_heads": [1, 2, 2, 4], "out_indices": [1, 2, 3, 4]}
    config = transformers.MaskFormerConfig(backbone_config=transformers.MaskFormerSwinConfig(**options))
    model = transformers.MaskFormerModel(config).eval()
    backbone, x = randomised(model.pixel_level_module.encoder), noise((226, 250), 1)
    model.save_pretrained(tmp_path)
    for source in (tmp_path, model):
        assert_exact(load(source), x, stages(backbone(torch.from_numpy(x)).feature_maps), "transformers")


def test_absolute_embedding_is_resized_as_transformers_does(tmp_path):
    model, x = hf_swin(use_absolute_embeddings=True), noise((256, 320))
    model.save_pretrained(tmp_path)
    expected = eager(lambda pixels: model(pixels, interpolate_pos_encoding=True), x)
    assert_exact(load(tmp_path), x, {"logits": expected}, "transformers")


def test_both_transformers_spellings_give_one_model(tmp_path):
    model = hf_swin()
    model.save_pretrained(tmp_path / "old", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "new", save_original_format=False)
    assert load(tmp_path / "old").sha256 == load(tmp_path / "new").sha256 == load(model).sha256


def test_a_live_transformers_model_that_changed_itself_is_still_a_true_reference():
    used, x = hf_swin(), noise((448, 448), 1)
    eager(used, noise((224, 224)))
    assert_exact(load(used), x, {"logits": eager(hf_swin(), x)}, "the live")


def test_another_dialect_falls_back_to_the_plain_reference(tmp_path):
    checkpoint = load(saved(torchvision_swin(), tmp_path / "m.pth"), dialect="mmdet")
    assert reference_for(checkpoint, (224, 224), True).name == PLAIN
