"""A loaded model, in the form that every later step of an export or a check works from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import onnx_ir as ir
from torch import Tensor

from swin_deploy.bundle.decoding import Decoding, TaskName
from swin_deploy.bundle.manifest import Source
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.whole_model import Whole
from swin_deploy.images.transforms import Processor
from swin_deploy.making.model.memory import Footprint
from swin_deploy.making.parts.base import Part
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.parts.placeholders import inputs_of, placeholders
from swin_deploy.support.arrays import Array, Arrays, Size

# Gives a submodule's result for its input. Both are maps of [batch, rows, columns, channels].
ComputeSubmodule = Callable[[Submodule, Tensor], Tensor]


class Reference(Protocol):
    """The eager PyTorch model that a bundle is compared with. `own` means that it is the user's own module."""

    @property
    def name(self) -> str: ...

    @property
    def own(self) -> bool: ...

    def __call__(self, pixel_values: Array, /) -> Arrays:
        """The outputs for a batch of normalised images."""

    def following(self, pixel_values: Array, scores: Arrays, /) -> tuple[Arrays, Arrays]:
        """The outputs when each top-k, argmax or threshold is given these scores, and the scores that it had itself."""


@dataclass(frozen=True)
class Frame:
    """The surroundings' graph, and the parts that were found in it, in the order in which they run.

    The graph has a placeholder for each of those, and for each submodule. See `placeholders.py`. `rewrites` has
    the bundle formats, from 7 on, whose rewrites have changed it.
    """

    model: ir.Model
    parts: dict[str, Part] = field(default_factory=dict)
    rewrites: frozenset[int] = frozenset()

    @cached_property
    def nodes(self) -> dict[str, ir.Node]:
        return placeholders(self.model.graph)

    def inputs(self, name: str) -> dict[str, str]:
        """The graph's names for a part's inputs."""
        return {role: str(value.name) for role, value in inputs_of(self.nodes[name]).items()}

    def result(self, name: str) -> str:
        return str(self.nodes[name].outputs[0].name)


class Surroundings(ABC):
    """All of a model but the submodules that we replace.

    It exists twice: as an ONNX graph, and as a function in PyTorch.
    """

    # Whether the graph is a trace. A trace is simplified already, may be deep, and may hide what it was not shown.
    traced = False

    @property
    @abstractmethod
    def frame(self) -> Frame:
        """Its graph must not be edited."""

    @abstractmethod
    def value_names(self, submodule: Submodule) -> tuple[str | None, str]:
        """The graph's names for a submodule's input and result. The first is None if no node stands before it."""

    @abstractmethod
    def run(self, image: Tensor, compute: ComputeSubmodule) -> dict[str, Tensor]:
        """The model's outputs for a normalised NCHW batch, with `compute` standing in for every submodule."""

    def run_submodules(self, image: Tensor, compute: ComputeSubmodule) -> None:
        """As `run`, where the outputs are not needed. It may stop after the last submodule."""
        self.run(image, compute)

    def run_for_tuning(self, image: Tensor, compute: ComputeSubmodule) -> dict[str, Tensor]:
        """The tensors whose error calibration and the precision search keep small, for a single image."""
        return self.run(image, compute)


@dataclass(frozen=True)
class Model:
    """A checkpoint or a user's module, loaded for one signature.

    submodules: those that our parts replace, in the order in which they run.
    make_reference: builds the eager model. Given a size and a device, it builds one that is only for timing.
    source: what the manifest records of where the model came from.
    calibration_subject: all that calibrated scales depend on, other than the images.
    mismatch_advice: what to tell the user if the FP32 graph differs from the reference, given that reference.
    examples: its inputs besides the image.
    made_up_inputs: what the bundle stores in place of some of those.
    transform: the user's own preprocessing, from a PIL image to a tensor.
    notes: remarks for the parity report.
    whole, decoding: the manifest's sections of those names.
    full_size_scores: a segmenter's output of scores, if it always has the input's size.
    tokenizer: the JSON of the one that reads its prompt.
    processor: the image processor that came with it.
    reference_given: the reference for other inputs than `examples`.
    earlier_hashes: what earlier releases computed in place of `source.sha256`.
    """

    submodules: tuple[Submodule, ...]
    surroundings: Surroundings
    signature: Signature
    make_reference: Callable[[Size | None, str], Reference]
    source: Source
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    task: TaskName
    footprint: Footprint
    calibration_subject: dict[str, Any]
    mismatch_advice: Callable[[Reference], str]
    examples: Arrays = field(default_factory=dict, repr=False)
    made_up_inputs: Arrays = field(default_factory=dict, repr=False)
    transform: Callable[[Any], Any] | None = None
    notes: tuple[str, ...] = ()
    whole: Whole | None = None
    earlier_hashes: tuple[str, ...] = ()
    decoding: Decoding | None = None
    full_size_scores: str | None = None
    tokenizer: str | None = field(default=None, repr=False)
    processor: Processor | None = None
    reference_given: Callable[[Arrays], Reference] | None = None

    @property
    def selections(self) -> tuple[str, ...]:
        """The graph's names for the scores that feed each top-k, argmax or threshold."""
        return self.whole.choices if self.whole else ()

    @property
    def parts(self) -> list[Part]:
        """Those of the submodules, and then those that were found in a trace."""
        return [*(part for submodule in self.submodules for part in submodule.parts), *self.found_parts]

    @property
    def found_parts(self) -> list[Part]:
        return list(self.surroundings.frame.parts.values())

    @cached_property
    def reference(self) -> Reference:
        return self.make_reference(None, "cpu")


def result_names(submodule: Submodule, surroundings: Surroundings) -> tuple[str, ...]:
    """The graph's name for the result of each of a submodule's parts."""
    _, result = surroundings.value_names(submodule)
    return *(f"{part.name}/{part.step}" for part in submodule.parts[:-1]), result
