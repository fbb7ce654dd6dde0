"""The stages that compare a bundle with its model, in order. The gate and `verify --data` both run these."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import onnx_ir as ir

from swin_deploy.bundle.guesses import basis_of
from swin_deploy.bundle.limits import Limits
from swin_deploy.bundle.parity_report import ParityReport, pixels_passed
from swin_deploy.bundle.recipes import FP32
from swin_deploy.bundle.store import Bundle
from swin_deploy.calibration.cache import LAYERS_JSON
from swin_deploy.calibration.scales import LayerScales
from swin_deploy.exporters.graph_file import GraphFile
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.assembly import write_graph
from swin_deploy.making.model.model import Model
from swin_deploy.making.parity.fp16_range import check_fp16_range
from swin_deploy.making.parity.images import compare_on_images
from swin_deploy.making.parity.parts.check import check_parts
from swin_deploy.making.parity.routes import Candidate, probed_runner
from swin_deploy.making.parts.writing import Style
from swin_deploy.making.swin.onednn import faster_linear_layers
from swin_deploy.serving.runners.routes import STANDARD
from swin_deploy.serving.runners.samples import read_scales
from swin_deploy.support.heap import return_freed_memory
from swin_deploy.support.progress import step


@dataclass(frozen=True)
class Subject:
    """A bundle, and all that it is compared with.

    fp32: the FP32 graph that a lossy one came from, or why there is none.
    scales: those of its calibrated layers.
    tiles: those of the feed's images, which are judged in their place.
    """

    bundle: Bundle
    model: Model
    fp32: GraphFile | str | None
    scales: dict[str, LayerScales] | None
    feed: Feed
    tiles: Feed | None = None

    @property
    def scales_json(self) -> bytes | None:
        return None if self.scales is None else LAYERS_JSON.dump_json(self.scales)


def reopened_subject(bundle: Bundle, model: Model, feed: Feed, tiles: Feed | None) -> Subject:
    """That of a published bundle. Its FP32 graph is written again."""
    fp32: GraphFile | str | None = None
    if not bundle.manifest.recipe.exact:
        with step("Writing the FP32 graph"):
            graph = write_graph(model, Style())
        fp32 = "the model's trace is not the one of the export, as with another version of PyTorch"
        if ir.convenience.create_value_mapping(graph.graph).keys() >= set(bundle.manifest.selections):
            fp32 = GraphFile(graph)
    return Subject(bundle, model, fp32, stored_scales(bundle), feed, tiles)


def stored_scales(bundle: Bundle) -> dict[str, LayerScales] | None:
    stored = read_scales(bundle)
    return LAYERS_JSON.validate_json(stored) if stored else None


@faster_linear_layers()
def compare_with_model(
    subject: Subject, routes: list[Candidate], limits: Limits, release_routes: Callable[[], object]
) -> ParityReport:
    """`release_routes` is called once they have run on the images, as the later stages need their memory."""
    bundle = subject.bundle
    model = subject.model
    feed = subject.tiles or subject.feed
    with step(f"Comparing with {model.reference.name} on {feed.description}"), ExitStack() as stack:
        candidates = list(routes)
        if fp32 := subject.fp32:
            runner = fp32 if isinstance(fp32, str) else stack.enter_context(probed_runner(bundle, STANDARD, fp32))
            candidates.insert(0, Candidate("FP32 graph, ONNX Runtime CPU", runner, FP32.outputs, check="model"))
        on_images, notes = compare_on_images(
            bundle, model, candidates, subject.feed, limits.min_accuracy, limits, subject.tiles
        )
    release_routes()
    return_freed_memory()
    with step("Comparing each block, window by window"):
        # The report starts with the FP32 graph, and the parts come next.
        stages = [on_images[0], *check_parts(bundle, model, subject.scales, feed), *on_images[1:]]
    if bundle.manifest.half:
        stages.append(check_fp16_range(bundle, feed, model.examples))
    own_pixels = bool(model.transform) or pixels_passed(stages)
    basis = basis_of(bundle.manifest.source.topical_guesses, model.reference.own, own_pixels)
    return ParityReport(model.reference.name, feed.description, tuple(stages), notes=tuple(notes), basis=basis)
