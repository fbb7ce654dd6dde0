"""A whole model with Swin inside, and what a bundle records of its parts."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from swin_deploy.values.checkpoint import SourceKind
from swin_deploy.values.spec import Arrays, Preprocessing, Size, Task

PartKind = Literal["block", "merge", "stem"]
# A choice's scores keep this prefix in the graph, and the nodes that PyTorch's exporter wrote the next.
CHOICE, TRACED = "choice/", "traced/"


@dataclass(frozen=True)
class Network:
    """`module` is our float32 copy with its adapters merged, and `original` one as the user runs it.

    `examples` are its inputs besides the image, and `constants` its arguments that are not tensors.
    """

    name: str
    kind: SourceKind
    module: Any = field(repr=False)
    original: Any = field(repr=False)
    size: Size
    channels: int
    preprocessing: Preprocessing
    labels: tuple[str, ...] = ()
    task: Task = "single-label"
    guesses: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    revision: str | None = None
    transform: Callable[[Any], Any] | None = field(default=None, repr=False)
    examples: Arrays = field(default_factory=dict, repr=False)
    constants: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def sha256(self) -> str:
        """A hash of the parameters. Their names are left out, as libraries rename them from version to version."""
        parts = (hashlib.sha256(p.detach().contiguous().numpy().data).digest() for p in self.module.parameters())
        return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


@dataclass(frozen=True)
class Part:
    """One call of a Swin block, a patch merging or a patch embedding, and its share of eager's time in percent.

    `reason` says why it stayed traced. One that was replaced has `values`: the names in the graph of its input and
    of each step's result.
    """

    name: str
    kind: PartKind
    share: float
    reason: str | None = None
    values: tuple[str, ...] = ()


@dataclass(frozen=True)
class Whole:
    """`unordered_min_sqnr` is the limit for outputs that follow a choice, where eager cannot be made to share it."""

    parts: tuple[Part, ...]
    choices: tuple[str, ...] = ()
    constants: dict[str, Any] = field(default_factory=dict)
    unordered_min_sqnr: float = -200.0

    @property
    def summary(self) -> list[str]:
        """How many blocks were replaced and, for each reason, which parts were not."""
        replaced = [part for part in self.parts if not part.reason]
        done, found = ([part for part in parts if part.kind == "block"] for parts in (replaced, self.parts))
        lines = [
            f"Replaced {len(done)} of {len(found)} Swin blocks, which took {sum(p.share for p in done):.0f}% of "
            f"eager's time, and {len(replaced) - len(done)} embeddings and merges."
        ]
        for reason in dict.fromkeys(filter(None, (part.reason for part in self.parts))):
            left = [part for part in self.parts if part.reason == reason]
            names = ", ".join(part.name for part in left[:3]) + f" and {len(left) - 3} more" * (len(left) > 3)
            lines.append(f"Left traced, with {sum(part.share for part in left):.0f}% of the time: {names}; {reason}.")
        return lines
