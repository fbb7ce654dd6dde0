"""manifest.json. docs/bundles.md describes the format."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from swin_deploy.bundle.builds import Calibrated, Engine
from swin_deploy.bundle.decoding import PROMPT_INPUTS, Decoding, Enlargement, TaskName
from swin_deploy.bundle.guesses import Guess, Topic
from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import ParityReport
from swin_deploy.bundle.precision_plan import PlannedPart
from swin_deploy.bundle.preprocessing import Preprocessing
from swin_deploy.bundle.recipes import Backend, Precision, Recipe, recipe_for
from swin_deploy.bundle.signature import Signature
from swin_deploy.bundle.unused_settings import stated_decoding, stated_preprocessing
from swin_deploy.bundle.upgrade import upgraded
from swin_deploy.bundle.whole_model import Whole
from swin_deploy.errors import InputError

SourceKind = Literal["path", "hub", "live", "function"]

FORMAT = "swin-deploy bundle"
FORMAT_VERSION = 8


@dataclass(frozen=True)
class Source:
    """Where the model came from. Loading it with `overrides` gives weights with this hash.

    `topics` has what each of the guesses is about.
    """

    name: str
    sha256: str
    version: int
    overrides: dict[str, Any]
    guesses: tuple[str, ...]
    left_out: tuple[str, ...]
    kind: SourceKind = "path"
    revision: str | None = None
    topics: tuple[Topic, ...] = ()

    @property
    def topical_guesses(self) -> list[Guess]:
        topics: Iterable[Topic] = self.topics or itertools.repeat("model")
        return list(map(Guess, self.guesses, topics))

    @property
    def title(self) -> str:
        """The name for people. Earlier releases stored a file's whole path, which is not shown."""
        name = PureWindowsPath(self.name).name if self.kind == "path" else self.name
        return f"{name} at {self.revision}" if self.revision else name


@dataclass(frozen=True)
class Manifest:
    """All that is known about a bundle.

    min_sqnr: the limit that export applied. `sample_min_sqnr` is the one for the stored samples.
    fused_nodes: false for FP32 and FP16 bundles of earlier releases, which had none.
    plan: the precision plan. Bundles of earlier releases have none.
    decoding: how the outputs become a mask, boxes or a picture, if the task is one of those.
    enlargement: the resize that ends a segmenter's graph, if it has one.
    samples_from_graph: the stored samples hold the graph's own outputs. It matched the reference on the user's images,
        and synthetic ones are too unlike those to compare the two on.
    task_limits: the limits on those that the user gave at export, by their keywords.
    seconds: how long each step of the export took, by its title.
    """

    source: Source
    signature: Signature
    precision: Precision
    backend: Backend
    opset: int
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    tools: dict[str, str]
    min_sqnr: float
    sample_min_sqnr: float
    kept_in_fp32: tuple[str, ...] = ()
    calibration: Calibrated | None = None
    engine: Engine | None = None
    parity: ParityReport | None = None
    files: dict[str, str] = field(default_factory=dict)
    task: TaskName = "single-label"
    whole: Whole | None = None
    fused_nodes: bool = False
    kept_in_16_bits: tuple[str, ...] = ()
    plan: tuple[PlannedPart, ...] | None = None
    decoding: Decoding | None = None
    enlargement: Enlargement | None = None
    task_limits: dict[str, float] = field(default_factory=dict)
    samples_from_graph: bool = False
    seconds: dict[str, float] = field(default_factory=dict, compare=False)

    @property
    def limits_of_task(self) -> Limits:
        return Limits.take(dict(self.task_limits))

    @property
    def found_parts(self) -> list[PlannedPart]:
        return [part for part in self.plan or () if part.in_trace]

    @property
    def fixed_inputs(self) -> tuple[str, ...]:
        """The inputs that take their stored value where none is given. A prompt that was given at export is one."""
        fixed = self.whole.fixed_inputs if self.whole else ()
        if self.decoding and self.decoding.form == "phrase-queries" and not self.decoding.needs_prompt:
            fixed += tuple(name for name in PROMPT_INPUTS if name in self.signature.inputs)
        return fixed

    def check_inputs(self, given: Collection[str]) -> None:
        """Refuse to run without one of the model's inputs, or with one that it does not have."""
        inputs = self.signature.inputs
        if unknown := [name for name in given if name not in inputs]:
            raise InputError(
                f"This bundle has no input {unknown[0]}. Besides the image, it takes {', '.join(inputs) or 'nothing'}."
            )
        if missing := [name for name in inputs if name not in given and name not in self.fixed_inputs]:
            raise InputError(
                f"The model needs {', '.join(missing)} besides the image. Give that with `predict --inputs`, or as a "
                "request's parameter or a keyword in Python. If one value holds for every image, export with "
                "--fixed-inputs."
            )
        self.signature.check_related(given, self.fixed_inputs)

    @property
    def selections(self) -> tuple[str, ...]:
        """The graph's names for the scores that feed each top-k, argmax or threshold."""
        return self.whole.choices if self.whole else ()

    def sorted_limit(self, min_sqnr: float) -> float:
        """The limit for the smoke check of sorted values, beside outputs that are held to `min_sqnr`."""
        return min(min_sqnr, self.whole.unordered_min_sqnr) if self.whole else min_sqnr

    @property
    def scores(self) -> str | None:
        """The output that has one value for each class: the logits, or a whole model's lone output if it has labels."""
        signature = self.signature
        name = "output" if self.labels and "output" in signature.outputs else "logits"
        if name not in signature.outputs or self.decoding:
            return None
        port = signature.port(name)
        return name if port.batched and port.dtype == "float32" and len(port.shape) == 1 and port.shape[0] else None

    @property
    def format_version(self) -> int:
        """The oldest format whose readers understand this bundle."""
        settings = self.preprocessing
        decoding = self.decoding
        if self.whole and self.whole.rewrites > 6:  # An earlier `verify` would find other parts under the same names.
            return self.whole.rewrites
        if self.engine and self.engine.small_scores:  # An earlier release would give that output no memory.
            return 7
        if self.signature.stacked:
            return 7
        if self.task == "panoptic" or (decoding and decoding.form == "oneformer-queries"):
            return 7
        new_padding = settings.resize == "square" or (settings.fill and settings.resize in ("border", "thumbnail"))
        if new_padding or settings.background or settings.bgr or settings.trimap or settings.bands:
            return 7
        if self.samples_from_graph or (self.whole and self.whole.made_up_inputs):
            return 6
        if self.task == "regions" or settings.round_down or settings.masks_padding:
            return 6
        if decoding and (decoding.cover or decoding.scale in ("bytes", "signed")):
            return 6
        new_resize = settings.resize in ("edges", "thumbnail", "mirror", "reflect")
        signature = self.signature
        has_step = signature.sizes and signature.sizes.rule
        if self.found_parts or has_step or signature.lengths or signature.looped or signature.takes_volumes:
            return 5
        if self.decoding or (self.whole and self.whole.kept) or new_resize or settings.fill or not settings.antialias:
            return 5
        if self.whole and self.plan is not None:  # Its source's hash covers buffers, which an earlier one's did not.
            return 4
        if self.signature.kinds not in (("logits",), ("features",)):
            return 3
        if self.half and self.fused:  # An earlier `verify` would not look inside the nodes for overflow.
            return 3
        new_pixels = settings.resize in ("squash-crop", "border") or settings.width_fraction or settings.full_scale
        new_head = self.task != "single-label" or self.source.overrides.get("pooling") == "max"
        return 2 if new_pixels or new_head or self.signature.sizes else 1

    @property
    def recipe(self) -> Recipe:
        recipe = recipe_for(self.backend, self.precision)
        if self.whole:
            recipe = replace(recipe, rewrites=self.whole.rewrites)
        return recipe if self.fused_nodes else recipe.unfused

    @property
    def fused(self) -> bool:
        return self.recipe.fused

    @property
    def half(self) -> bool:
        return self.recipe.half

    def to_document(self) -> dict[str, Any]:
        document = {"format": FORMAT, "format_version": self.format_version, **_ADAPTER.dump_python(self, mode="json")}
        ranged = bool(self.signature.sizes)
        document["preprocessing"] = stated_preprocessing(document["preprocessing"], self.preprocessing, ranged)
        if self.decoding:
            document["decoding"] = stated_decoding(document["decoding"], self.decoding, self.task)
        return document | {"checksum": _checksum(document)}

    @staticmethod
    def from_document(document: dict[str, Any]) -> Manifest:
        """Raises ValueError if the document was damaged or edited."""
        if document.get("checksum") != _checksum(document):
            raise ValueError("manifest.json was changed after export")
        try:
            return _ADAPTER.validate_python(upgraded(document))
        except ValidationError as error:
            raise ValueError(f"manifest.json has a bad {'.'.join(map(str, error.errors()[0]['loc']))}") from error


def _checksum(document: dict[str, Any]) -> str:
    """A hash of the content, whatever the key order, spacing or line ends."""

    def number(text: str) -> float | int:  # Tools such as jq rewrite 15.0 as 15.
        return int(value) if (value := float(text)).is_integer() else value

    content = json.loads(json.dumps({k: v for k, v in document.items() if k != "checksum"}), parse_float=number)
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


_ADAPTER = TypeAdapter(Manifest)
