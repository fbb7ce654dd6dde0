"""What surrounds a checkpoint's submodules: the image's normalisation, the output norms and the head.

Nothing is traced, so the opset is exact, no shape arithmetic appears, and the cost does not depend on the image size.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir
from torch import Tensor

from swin_deploy.bundle.signature import INPUT_NAME, Batch, InputType, Signature
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.errors import InputError
from swin_deploy.exporters.builder import Graph
from swin_deploy.exporters.geometry.dynamic import guarded_size
from swin_deploy.exporters.graph import IR_VERSIONS, batch_axis, declare, normalised_image
from swin_deploy.exporters.layers import FloatLinears, layer_norm
from swin_deploy.making.bare.plain import PlainSwin
from swin_deploy.making.model.model import ComputeSubmodule, Frame, Surroundings
from swin_deploy.making.options import Outputs, parse_outputs
from swin_deploy.making.parts import placeholders
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.swin.size_range import trial_sizes
from swin_deploy.making.swin.spec import Spec, block_name, stage_name
from swin_deploy.making.swin.weights import Linear, Norm
from swin_deploy.making.swin.windows import windows_by_stage
from swin_deploy.support.arrays import Arrays, Size


def checkpoint_signature(
    spec: Spec, size: Size | SizeRange, batch: Batch, outputs: Outputs, input_type: InputType
) -> Signature:
    """The input and outputs that the graph will have."""
    signature = Signature.without_outputs(input_type, spec.channels, size, batch)
    kinds = parse_outputs(outputs)
    shapes: dict[str, tuple[int, ...]] = {}
    if "logits" in kinds:
        if not spec.classes:
            raise InputError("The checkpoint has no linear head, so it has no logits. Use --outputs features.")
        shapes["logits"] = (spec.classes,)
    if "embedding" in kinds:
        shapes["embedding"] = (spec.stages[-1].width,)
    if "features" in kinds:
        for i, (windows, _) in enumerate(windows_by_stage(spec, signature.size)):
            shapes[stage_name(i)] = (spec.stages[i].width, *windows.grid)
    trials = trial_sizes(spec, signature.sizes) if signature.sizes else ()
    return Signature(input_type, spec.channels, signature.size, batch, shapes, signature.sizes, trials)


class CheckpointSurroundings(Surroundings):
    """Surroundings that we write ourselves, around submodules that simply follow each other."""

    def __init__(
        self, spec: Spec, weights: Arrays, submodules: Sequence[Submodule], signature: Signature, opset: int
    ) -> None:
        self._spec = spec
        self._weights = weights
        self._submodules = submodules
        self._signature = signature
        self._opset = opset
        self._plain = PlainSwin(spec, weights, signature.kinds)
        self._stage_ends = {block_name(i, stage.depth - 1): i for i, stage in enumerate(spec.stages)}

    def value_names(self, submodule: Submodule) -> tuple[str | None, str]:
        return None, submodule.name

    def run(self, image: Tensor, compute: ComputeSubmodule) -> dict[str, Tensor]:
        x = image.permute(0, 2, 3, 1)
        outputs: dict[str, Tensor] = {}
        for submodule in self._submodules:
            x = compute(submodule, x)
            if submodule.name in self._stage_ends:
                outputs |= self._plain.stage_outputs(self._stage_ends[submodule.name], x)
        return outputs

    @cached_property
    def frame(self) -> Frame:
        return Frame(self._graph())

    def _graph(self) -> ir.Model:
        signature = self._signature
        g = Graph("image", self._opset)
        x = normalised_image(g, signature, self._spec.preprocessing)
        grid = guarded_size(g, x, signature.sizes) if signature.sizes else g.constant(np.array(signature.size))
        stage = 0
        for submodule in self._submodules:
            g.scope = submodule.name
            attributes = {placeholders.NAME: submodule.name}
            x, grid = g.multiple(placeholders.OPERATOR, ["grid"], x, grid, domain=placeholders.DOMAIN, **attributes)
            x = g.rename(x, submodule.name)
            if signature.sizes:
                # Told that a stage's maps have one shape, ONNX Runtime reuses their buffers as it does for one size.
                g.value(x).shape = ir.Shape([batch_axis(signature), f"{stage_name(stage)}_tokens", submodule.widths[1]])
            if submodule.name in self._stage_ends:
                self._write_stage_output(g, stage_name(stage), submodule, x, grid)
                stage += 1
        self._write_head(g, x)

        for name in (INPUT_NAME, *signature.outputs):
            declare(g.value(name), signature, name)
        graph = ir.Graph(
            [g.value(INPUT_NAME)],
            list(map(g.value, signature.outputs)),
            nodes=g.nodes,
            initializers=g.initializers(),
            opset_imports={"": self._opset},
            name="swin",
        )
        return ir.Model(graph, ir_version=IR_VERSIONS[self._opset])

    def _write_stage_output(self, g: Graph, name: str, last_block: Submodule, x: str, grid: str) -> None:
        if name not in self._signature.outputs:
            return
        g.scope = name
        width = last_block.widths[1]
        y = g.op("Transpose", self._norm(g, x, f"{name}.norm", self._spec.outer_eps), perm=[0, 2, 1])
        if self._signature.sizes:
            y = g.op("Reshape", y, g.op("Concat", [0, width], grid, axis=0))
        else:
            y = g.op("Reshape", y, [-1, width, *last_block.grid])
        g.rename(y, name)

    def _write_head(self, g: Graph, x: str) -> None:
        spec = self._spec
        weights = self._weights
        g.scope = "head"
        if "embedding" in self._signature.outputs:
            g.rename(self._pooled(g, x, *spec.embedding_norm(weights)), "embedding")
        if "logits" not in self._signature.outputs:
            return
        x = self._pooled(g, x, "norm", spec.eps)
        if spec.neck == "batch":
            gain = weights["neck.weight"] / np.sqrt(weights["neck.var"] + np.float32(spec.neck_eps))
            x = g.op("Sub", x, g.parameter("neck.mean", weights["neck.mean"]))
            x = g.op("Mul", x, g.parameter("neck.weight", gain))
            x = g.op("Add", x, g.parameter("neck.bias", weights["neck.bias"]))
        else:
            x = self._norm(g, x, "neck", spec.neck_eps)
        head = Linear("head", weights["head.weight"], weights.get("head.bias"))
        g.rename(FloatLinears().linear(g, x, head), "logits")

    def _pooled(self, g: Graph, x: str, norm: str, eps: float) -> str:
        x = self._norm(g, x, norm, eps)
        if self._spec.pooling == "max":
            return g.reduce("ReduceMax", x, 1, keepdims=0)
        if self._signature.batch.max == 1:
            return g.reduce("ReduceMean", x, 1, keepdims=0)
        # ONNX Runtime's ReduceMean adds in another order for a larger batch, which would change an image's last bits.
        return g.op("Flatten", g.op("GlobalAveragePool", g.op("Transpose", x, perm=[0, 2, 1])))

    def _norm(self, g: Graph, x: str, name: str, eps: float) -> str:
        return layer_norm(g, x, Norm.find(self._weights, name, eps))
