"""A loaded model in the one layout that every later step reads.

Weights are float32, under these names (each layer has `.weight` and perhaps `.bias`):

    stem.proj, stem.norm, position [C, h, w]
    stageI.blockJ.{norm1, qkv, proj, norm2, fc1, fc2}
    stageI.blockJ.table [rows, heads]                     V1
    stageI.blockJ.{logit_scale [heads], cpb1, cpb2}       V2
    stageI.merge.{norm, reduction}, stageI.norm           the latter is a backbone's output norm
    norm, neck.{weight, bias, mean, var}, head            the last two of the neck for a BatchNorm
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from swin_deploy.bundle.manifest import SourceKind
from swin_deploy.making.swin.spec import Spec
from swin_deploy.support.arrays import Arrays

if TYPE_CHECKING:
    from swin_deploy.images.transforms import Processor


@dataclass(frozen=True)
class Native:
    """The model as its own library knows it. Only the eager reference looks at this.

    `tensors` keeps the library's keys, less any wrapper prefix. `module` is a live model with its adapters
    merged, `original` is that model as the user gave it, and `prefix` is the path from `module` to the Swin inside.
    """

    layout: str
    tensors: dict[str, Any] = field(repr=False)
    module: Any = field(default=None, repr=False)
    prefix: str = ""
    original: Any = field(default=None, repr=False)

    @property
    def wrapped(self) -> bool:
        """Whether a live Swin lies inside a module of the user's own, which may change its input."""
        path = self.prefix.split(".")[:-1]
        module = self.module
        while module is not None and path and path[0] in ("module", "_orig_mod"):
            module = module.get_submodule(path.pop(0))
        library = type(module).__module__.partition(".")[0] in ("transformers", "timm", "torchvision")
        return module is not None and bool(path) and not library


@dataclass(frozen=True)
class HeadProblem:
    """Why a checkpoint with a head gives no logits. `deep` means that the head was left out as a whole."""

    cause: str
    remedy: str
    deep: bool

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}."


@dataclass(frozen=True)
class Checkpoint:
    """Spec and weights, with what the loader guessed and which tensors it left out.

    `revision` is the commit of a hub model, and `base` the place of an adapter's base model. `transform` is the
    user's own preprocessing. `doubt` is a problem with the head that only the user's own module can clear.
    """

    name: str
    spec: Spec
    weights: Arrays = field(repr=False)
    native: Native
    guesses: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    kind: SourceKind = "path"
    revision: str | None = None
    base: str | None = None
    transform: Callable[[Any], Any] | None = field(default=None, repr=False)
    processor: Processor | None = None
    head_problem: HeadProblem | None = None
    doubt: HeadProblem | None = None

    @property
    def left_out_summary(self) -> list[str]:
        """A line that counts the left-out tensors by module, if there are any."""
        modules = Counter(key.removeprefix("module.").partition(".")[0] for key in self.left_out)
        counts = ", ".join(f"{module} ({count})" for module, count in modules.items())
        if not modules:
            return []
        return [f"Tensors left out, as they are not part of the Swin: {counts}. --outputs model exports them too."]

    @cached_property
    def sha256(self) -> str:
        """A hash of the weights that does not depend on the file that held them."""
        digest = hashlib.sha256()
        for name, array in sorted(self.weights.items()):
            digest.update(f"{name}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
