"""Choosing the reference: the live module, else the source's library, else the plain implementation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import torch

from swin_deploy.bundle.signature import Output, Signature
from swin_deploy.errors import InputError, first_line
from swin_deploy.making.bare.libraries import Forward, library_forward, library_model
from swin_deploy.making.bare.plain import PlainSwin
from swin_deploy.making.sources.borrowing import Borrowed
from swin_deploy.making.swin.checkpoint import Checkpoint
from swin_deploy.making.swin.spec import stage_name
from swin_deploy.support.arrays import Array, Arrays, Size

PLAIN = "swin-deploy's plain PyTorch Swin"


@dataclass(frozen=True)
class Reference:
    """An eager model, and its name for reports. `own` means that it is the user's module, which rests on no guess."""

    name: str
    forward: Callable[[torch.Tensor], dict[str, torch.Tensor]]
    device: str
    own: bool = False

    def __call__(self, pixel_values: Array) -> Arrays:
        # The plain model makes its masks on the default device. Setting that slows every operator, so only a GPU does.
        with torch.inference_mode(), nullcontext() if self.device == "cpu" else torch.device(self.device):
            outputs = self.forward(torch.from_numpy(pixel_values).to(self.device))
            return {name: y.cpu().numpy() for name, y in outputs.items()}

    def following(self, pixel_values: Array, scores: Arrays) -> tuple[Arrays, Arrays]:
        """A bare Swin makes no selections."""
        return self(pixel_values), {}


def reference_for(checkpoint: Checkpoint, size: Size, logits: bool, device: str = "cpu") -> Reference:
    """Build a fresh reference for one size. A live module is left as it was."""
    spec = checkpoint.spec
    plain = PlainSwin(spec, checkpoint.weights, ["logits" if logits else "features"], device)
    forward = live = _borrowed_forward(checkpoint, size, logits)
    if forward:
        name = f"the live {type(checkpoint.native.original).__name__}"
    elif built := library_model(checkpoint, size, logits and spec.usual_head):
        library, model = built
        name = f"{library} {version(library)}"
        forward = trunk = library_forward(library, model.to(device), spec, logits and spec.usual_head)
        if logits and not spec.usual_head:
            name += " under a plain head"

            def forward(x: torch.Tensor) -> Any:
                return plain.stage_outputs(len(spec.stages) - 1, trunk(x)[-1].permute(0, 2, 3, 1))
    else:
        return Reference(PLAIN, plain, device)

    def named(x: torch.Tensor) -> dict[str, torch.Tensor]:
        try:
            result = forward(x)
        except Exception as error:
            if checkpoint.native.module is None:
                raise
            raise InputError(
                f"The live module fails at {size[0]}x{size[1]} ({first_line(error)}). "
                "Choose a size that it runs, or export its saved state_dict."
            ) from error
        if logits:
            scores = _logits_in(result)
            return {"logits": scores[:, None] if scores.ndim == 1 else scores}  # A lone output is often squeezed.
        # A backbone may return only some stages; the plain model stands in for the others.
        stages = {stage.width: stage_name(i) for i, stage in enumerate(spec.stages)}
        maps = {stages[y.shape[1]]: y for y in (result.values() if isinstance(result, Mapping) else result)}
        return maps if len(maps) == len(stages) else plain(x) | maps

    # For features only the Swin runs, which says nothing of the module around it.
    return Reference(name, named, device, own=live is not None and (logits or not checkpoint.native.wrapped))


def reference_with(checkpoint: Checkpoint, size: Size, kinds: Sequence[Output], device: str = "cpu") -> Reference:
    """The reference for any mix of outputs. An embedding is pooled from the reference's last map."""
    if list(kinds) in (["logits"], ["features"]):
        return reference_for(checkpoint, size, "logits" in kinds, device)
    spec = checkpoint.spec
    plain = PlainSwin(spec, checkpoint.weights, ["features"], device)
    head = reference_for(checkpoint, size, True, device) if "logits" in kinds else None
    trunk = reference_for(checkpoint, size, False, device)
    norm, eps = spec.embedding_norm(checkpoint.weights)

    def forward(x: torch.Tensor) -> dict[str, torch.Tensor]:
        maps = trunk.forward(x)
        outputs = head.forward(x) if head else {}
        if "embedding" in kinds:  # The maps have been through their own norms.
            last = maps[stage_name(len(spec.stages) - 1)].permute(0, 2, 3, 1)
            outputs["embedding"] = plain.pooled(last, norm if norm == "norm" else "", eps)
        return outputs | (maps if "features" in kinds else {})

    return replace(head or trunk, forward=forward)


def reference_of(checkpoint: Checkpoint, signature: Signature) -> Reference:
    """The reference for whatever sizes a bundle takes."""
    kinds = signature.kinds
    if not signature.sizes:
        return reference_with(checkpoint, signature.size, kinds)
    # timm builds a model for one size. Every other takes them all.
    rebuilt = checkpoint.spec.dialect.name.startswith("timm")
    at = functools.lru_cache(1)(lambda size: reference_with(checkpoint, size, kinds))
    own = at(signature.sizes.min).own
    largest = at(signature.sizes.max)

    def forward(x: torch.Tensor) -> dict[str, torch.Tensor]:
        return (at((x.shape[2], x.shape[3])) if rebuilt else largest).forward(x)

    return Reference(largest.name, forward, "cpu", own and largest.own)


def _logits_in(result: Any) -> torch.Tensor:
    if isinstance(result, Mapping):
        result = result.get("logits")
    elif isinstance(result, (tuple, list)) and result:
        result = result[0]
    if not isinstance(result, torch.Tensor):
        raise InputError(
            "The live module returns no logits: not alone, first, or under that key. Export its state_dict."
        )
    return result


def _borrowed_forward(checkpoint: Checkpoint, size: Size, logits: bool) -> Forward | None:
    """The live module's forward pass. Each call starts from the state that the module came in."""
    native = checkpoint.native
    forward = None if native.module is None else _live_forward(checkpoint, size, logits)
    if forward is None:
        return None
    borrowed = Borrowed(native.original if logits else native.module)

    def run(x: torch.Tensor) -> Any:
        with borrowed.lent():
            return forward(x)

    return run


def _live_forward(checkpoint: Checkpoint, size: Size, logits: bool) -> Forward | None:
    native = checkpoint.native
    spec = checkpoint.spec
    module: Any = native.module
    # Logits come from the adapters as the user runs them, which puts our merging to the test.
    adapted = native.original if logits and native.original is not module else None
    path = native.prefix.split(".")[:-1]
    while path and path[0] in ("module", "_orig_mod"):
        module = module.get_submodule(path.pop(0))
    trunk = module.get_submodule(".".join(path))
    owners = {type(layer).__module__.partition(".")[0] for layer in trunk.modules()}
    library = next((name for name in ("transformers", "timm", "torchvision") if name in owners), None)
    # The module speaks for itself only at a size that it accepts.
    stem = getattr(trunk, "patch_embed", None)
    strict = getattr(stem, "strict_img_size", spec.dialect.name == "microsoft")
    if strict and tuple(getattr(stem, "img_size", size)) != size:
        return None
    if type(trunk).__name__.startswith("MaskFormer"):
        return None  # Its own copy of Swin has other internals; transformers' Swin stands in.
    if library == "transformers":
        owner = module if logits or hasattr(module, "hidden_states_norms") else trunk
        if adapted is not None:
            return library_forward(library, adapted, spec, logits)
        parent = module.get_submodule(".".join(path[:-1]))
        return library_forward(library, parent if hasattr(parent, "hidden_states_norms") else owner, spec, logits)
    if logits:
        return module if adapted is None else adapted
    if library and spec.dialect.name.startswith(library):
        return library_forward(library, trunk, spec, logits)
    return trunk if any(f"{stage_name(i)}.norm.weight" in checkpoint.weights for i in range(len(spec.stages))) else None
