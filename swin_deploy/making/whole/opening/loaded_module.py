"""A user's module with Swin inside, as it was loaded and before anything has run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from swin_deploy.bundle.decoding import Decoding, TaskName
from swin_deploy.bundle.manifest import SourceKind
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.images.transforms import Processor
from swin_deploy.support.arrays import Arrays, Size

# Where a mean and a standard deviation come from: a processor or a flag, a backbone's config, or nowhere.
Normalisation = Literal["stated", "backbone", "unknown"]


@dataclass(frozen=True)
class LoadedModule:
    """An `nn.Module`, and what its files and the flags say about it.

    original: the user's very object, which is the reference.
    module: the one to trace. It is the same object, or a copy with its adapters merged.
    left_out: the checkpoint's tensors that the module has no place for.
    examples: its inputs besides the image. `constants` are its arguments that are not tensors.
    own_inputs: those examples that we made. Each has one row, which holds for every image.
    stuff: the classes that have no instances, if its files state them.
    sizes: the range that its processor's images need, if they keep their own shapes.
    minds_tiles: its library says that tiles may give other results than a whole image.
    folder: the one that its files are in.
    photographs: a folder of the user's, for trials of a module that does not run on synthetic images.
    tokenizer: the JSON of the one that reads its `prompt`. `needs_prompt` and `reduce_labels` are as in `Decoding`.
    """

    name: str
    kind: SourceKind
    module: Any = field(repr=False)
    original: Any = field(repr=False)
    size: Size
    channels: int
    preprocessing: Preprocessing
    labels: tuple[str, ...] = ()
    task: TaskName = "single-label"
    guesses: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    revision: str | None = None
    transform: Callable[[Any], Any] | None = field(default=None, repr=False)
    examples: Arrays = field(default_factory=dict, repr=False)
    constants: dict[str, Any] = field(default_factory=dict)
    own_inputs: tuple[str, ...] = ()
    stuff: tuple[int, ...] | None = None
    sizes: SizeRange | None = None
    normalisation: Normalisation = "stated"
    processor: Processor | None = None
    folder: Path | None = None
    photographs: Path | None = None
    tokenizer: str | None = field(default=None, repr=False)
    prompt: str | None = None
    needs_prompt: bool = False
    reduce_labels: bool = False
    minds_tiles: bool = False
    decoding: Decoding | None = None
