"""The exact rewrites give PyTorch's values at FP32, up to the last row and column."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.swin_transformer import SwinTransformerBlock

import swin_deploy
from swin_deploy.bundle import recipes
from swin_deploy.kernels import DOMAIN
from swin_deploy.support.sqnr import sqnr
from tests.fusion import hybrid, thin_head
from tests.fusion.zoo import WIDTH, Deformable, eager
from tests.models import noise, randomised


class Rewritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 2, 2)
        self.block = SwinTransformerBlock(16, 2, [4, 4], [0, 0])
        self.levels = nn.ModuleList(nn.Conv2d(16, 48, side, side) for side in (3, 5, 9))
        self.mixing = nn.Conv2d(16 + 3 * 48, 19, 3, 1, 1)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        randomised(self)

    def forward(self, image):
        x = self.block(self.stem(image).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        modes = [{"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}, {"mode": "nearest"}]
        enlarged = [
            F.interpolate(level(x), x.shape[2:], **mode) for level, mode in zip(self.levels, modes, strict=True)
        ]
        tokens = x.flatten(2).transpose(1, 2)
        queries = tokens[:, :11]
        masks = F.interpolate(torch.einsum("bqc,bchw->bqhw", queries, x), (5, 7), mode="bilinear")
        # As in Mask2Former: each head gets a copy, and a query that would see nothing sees everything.
        hidden = masks.flatten(2).unsqueeze(1).repeat(1, 2, 1, 1).flatten(0, 1).sigmoid() < 0.5
        hidden = hidden & (hidden.sum(-1) != hidden.shape[-1]).unsqueeze(-1)
        attended, _ = self.attention(queries, tokens[:, :35], tokens[:, :35], attn_mask=hidden)
        return {"mixed": self.mixing(torch.cat([x, *enlarged], 1)), "masks": masks * 2, "attended": attended}


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 2])
def test_each_value_is_kept_and_the_costly_nodes_are_gone(batch, tmp_path):
    torch.manual_seed(0)
    model = Rewritten().eval()
    bundle = swin_deploy.export(
        model, tmp_path / "bundle", outputs="model", size=(38, 46), batch=f"{batch}:{batch}:{batch}"
    )
    nodes = onnx.load(bundle.path / "model.onnx").graph.node
    fused = [node.op_type for node in nodes if node.domain == DOMAIN]
    assert sum(name.endswith("EnlargedConvolution") for name in fused) == 3
    assert any(name.endswith("MaskedAttention") for name in fused)
    assert not {"Tile", "Resize", "Conv"} & {node.op_type for node in nodes}
    x = noise((38, 46), batch)
    for kernels in (False, True):
        outputs = swin_deploy.load(bundle, kernels=kernels).run(x)
        for name, y in eager(model, x).items():
            np.testing.assert_allclose(outputs[name], y, atol=2e-5 * np.abs(y).max(), rtol=0, err_msg=name)


class Unfolding(nn.Module):
    """Overlapping windows as HAT cuts them, and a patch merging."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 2, 2)
        self.windows = nn.Linear(16, 16)
        self.merged = nn.Linear(64, 16)
        randomised(self)

    def forward(self, image):
        planes = self.stem(image)
        windows = F.unfold(planes, 6, stride=4, padding=1).unflatten(1, (16, 36)).permute(0, 3, 2, 1)
        x = planes.permute(0, 2, 3, 1)
        corners = torch.cat([x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], -1)
        return {"windows": self.windows(windows), "merged": self.merged(corners)}


def test_a_chain_of_copies_becomes_one_gather(tmp_path):
    model = Unfolding().eval()
    bundle = swin_deploy.export(model, tmp_path / "bundle", outputs="model", size=(16, 24), batch=2)
    operators = [node.op_type for node in onnx.load(bundle.path / "model.onnx").graph.node]
    assert (operators.count("Gather"), operators.count("Transpose"), operators.count("Slice")) == (2, 1, 0)
    x = noise((16, 24), 2)
    outputs = swin_deploy.load(bundle).run(x)
    for name, y in eager(model, x).items():
        np.testing.assert_allclose(outputs[name], y, atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [pytest.param("fp32", 105, marks=pytest.mark.thorough), ("fp16", 55)])
def test_overlapping_windows_become_one_part_and_large_tensors_lose_passes(precision, limit, tmp_path, every_isa):
    bundle = hybrid.export_hybrid(tmp_path / "bundle", precision)
    operators = [node.op_type for node in onnx.load(bundle.path / "model.onnx").graph.node]
    assert sum(name.endswith(("GatheredAttention", "ChannelMeans", "Rescale")) for name in operators) == 3
    assert not {"Softmax", "MaskedAttention", "Add"} & set(operators)
    assert operators.count("Pad") == 1  # It turns the gate into factors.
    assert operators.count("Concat") <= 1
    x = noise(hybrid.SIZE, 2)
    results = [swin_deploy.load(bundle, kernels=False).run(x)]
    results += [swin_deploy.load(bundle, threads=1).run(x) for _ in every_isa()]
    for threads in (3, 16, 64):
        np.testing.assert_equal(swin_deploy.load(bundle, threads=threads, spin=False).run(x), results[-1])
    for name, y in eager(hybrid.hybrid(), x).items():
        assert min(sqnr(y, outputs[name]) for outputs in results) >= limit, name


class MaskDecoder(nn.Module):
    """The steps of Mask2Former that a trace leaves as copies, with a mask that is large enough to matter."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 2, 2)
        self.norm = nn.LayerNorm(16)
        self.projection = nn.Conv2d(16, 32, 1)
        self.level = nn.Parameter(torch.zeros(32))
        self.attention = nn.MultiheadAttention(32, 2)
        self.after = nn.LayerNorm(32)
        randomised(self)

    def forward(self, image):
        tokens = self.norm(self.stem(image).flatten(2).transpose(1, 2))
        planes = self.projection(tokens.view(-1, 16, 20, 16).permute(0, 3, 1, 2))
        memory = (F.group_norm(planes, 4).flatten(2) + self.level[None, :, None]).permute(2, 0, 1)
        queries = memory[::4]
        masks = torch.einsum("qbc,kbc->bqk", queries, memory)
        hidden = masks.unsqueeze(1).repeat(1, 2, 1, 1).flatten(0, 1).sigmoid() < 0.5
        hidden = hidden & (hidden.sum(-1) != hidden.shape[-1]).unsqueeze(-1)
        attended, _ = self.attention(queries, memory, memory, attn_mask=hidden)
        return {"queries": self.after(queries + attended).transpose(0, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_a_mask_decoder_loses_its_copies_and_is_checked_again(batch, tmp_path):
    torch.manual_seed(0)
    model = MaskDecoder().eval()
    bundle = swin_deploy.export(model, tmp_path / "b", outputs="model", size=(32, 40), batch=f"{batch}:{batch}:{batch}")
    graph = onnx.load(bundle.path / "model.onnx").graph
    operators = {node.op_type for node in graph.node}
    assert "GroupNorm" in operators
    assert not {"InstanceNormalization", "LayerNormalization"} & operators
    assert batch > 1 or "Expand" not in operators
    assert max(np.prod(each.dims) for each in graph.initializer) < 80 * 320
    assert bundle.manifest.format_version == 7
    report = swin_deploy.verify(bundle, model=model)
    assert {stage.status for stage in report.stages if stage.check == "blocks"} == {"passed"}
    x = noise((32, 40), batch)
    assert sqnr(eager(model, x)["queries"], swin_deploy.load(bundle).run(x)["queries"]) >= 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "size", "batch", "least"),
    [
        ("fp32", thin_head.SIZE, 1, 100),
        pytest.param("fp16", thin_head.SIZE, 2, 50, marks=pytest.mark.thorough),
        pytest.param("int8", (384, 460), 2, 25, marks=pytest.mark.thorough),
    ],
)
def test_a_thin_head_is_fused_and_keeps_its_values(precision, size, batch, least, tmp_path):
    model = thin_head.thin_head()
    bundle = thin_head.export_thin_head(tmp_path / "bundle", precision, size, batch)
    operators = [node.op_type for node in onnx.load(bundle.path / "model.onnx").graph.node]
    fused = ["LoneGelu", "Rescale", "EnlargedConvolution", "NormFactors", "RescalingConvolution", "ConvolutionToPlanes"]
    assert [name for name in fused if not any(each.endswith(name) for each in operators)] == []
    assert not {"Erf", "Concat", "Resize", "Mul"} & set(operators)
    assert bundle.manifest.format_version == 8
    x = noise(size, batch)
    for kernels in (False, True):
        assert sqnr(eager(model, x)["scores"], swin_deploy.load(bundle, kernels=kernels).run(x)["scores"]) >= least
    if precision != "fp32":
        report = swin_deploy.verify(bundle, model=model)
        assert {stage.status for stage in report.stages if stage.check == "blocks"} == {"passed"}


@pytest.mark.thorough
def test_a_bundle_of_an_earlier_format_is_checked_without_the_later_rewrites(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(recipes, "RECIPES", [replace(recipe, rewrites=7) for recipe in recipes.RECIPES])
        bundle = thin_head.export_thin_head(tmp_path / "bundle", "fp32")
    assert bundle.manifest.format_version < 8
    report = swin_deploy.verify(bundle, model=thin_head.thin_head())
    assert {stage.status for stage in report.stages if stage.check == "blocks"} == {"passed"}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.coarse = nn.Conv2d(3, 4, 3, 8, 1)

    def forward(self, image):
        return {"map": F.interpolate(self.coarse(image), image.shape[2:])}


@pytest.mark.slow
@pytest.mark.parametrize("size", [122, "32:64:160"])
def test_nearest_resizing_picks_pytorchs_pixels(size, tmp_path):
    model = Decoder().eval()
    runner = swin_deploy.load(swin_deploy.export(model, tmp_path / "bundle", outputs="model", size=size))
    for side in [size] if size == 122 else range(32, 161):
        x = noise((side, 122), 1)
        np.testing.assert_allclose(runner.run(x)["map"], eager(model, x)["map"], atol=1e-5, err_msg=str(side))


class OpenSides(Deformable):
    def sides_of(self, level):
        return level.shape[2], -1


class Unusual(nn.Module):
    """Five forms of MLP, "same" padding, a reshape with -1, and a sum that broadcasts at all but the traced size."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 4, 4)
        self.same = nn.Conv2d(WIDTH, WIDTH, 3, padding="same")
        self.coarse = nn.Conv2d(WIDTH, WIDTH, 8, 8)
        self.pooled = nn.Conv2d(WIDTH, WIDTH, 1)
        self.deformable = OpenSides()

        def mlp(activation):
            return [nn.Linear(WIDTH, 256), activation, nn.Linear(256, WIDTH)]

        forms = [[*mlp(nn.ReLU()), nn.LayerNorm(WIDTH)], [*mlp(nn.GELU()), nn.LayerNorm(WIDTH)]]
        forms += [[nn.LayerNorm(WIDTH), *mlp(nn.GELU())], mlp(nn.ReLU()), mlp(nn.GELU())]
        self.mlps = nn.ModuleList(nn.Sequential(*form) for form in forms)
        randomised(self)

    def forward(self, image):
        x = self.same(self.stem(image))
        coarse = self.coarse(x)
        tokens = self.deformable([x, x[:, :, ::2, ::2]])
        results = {f"mlp{number}": mlp(tokens) for number, mlp in enumerate(self.mlps)}
        return results | {"sum": coarse.sin() + self.pooled(coarse.mean((2, 3), keepdim=True))}


def test_unusual_forms_are_fused_and_hold_at_any_size(tmp_path):
    model = Unusual().eval()
    bundle = swin_deploy.export(model, tmp_path / "bundle", outputs="model", size="32:32:96")
    operators = [node.op_type for node in onnx.load(bundle.path / "model.onnx").graph.node]
    assert sum(name.endswith("FeedForward") for name in operators) == 5
    assert "DeformableAttention" in operators
    assert "Conv" not in operators
    x = noise((64, 88), 1)
    outputs = swin_deploy.load(bundle).run(x)
    for name, y in eager(model, x).items():
        np.testing.assert_allclose(outputs[name], y, atol=2e-5 * np.abs(y).max(), rtol=0, err_msg=name)
