"""The loader for a whole model: from a user's module to a `Model`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from swin_deploy.bundle.decoding import PROMPT_INPUTS, SPATIAL_TASKS
from swin_deploy.bundle.guesses import Guess, topic_of
from swin_deploy.bundle.manifest import Source
from swin_deploy.bundle.provenance import find_again, portable_name, remember_source
from swin_deploy.bundle.recipes import Recipe
from swin_deploy.bundle.signature import Batch, Signature
from swin_deploy.bundle.sizes import SizeRange, size_text
from swin_deploy.bundle.store import Bundle, read_tokenizer
from swin_deploy.bundle.whole_model import Whole
from swin_deploy.errors import InputError
from swin_deploy.images.feed import Feed
from swin_deploy.making.model.memory import Footprint
from swin_deploy.making.model.model import Frame, Model, Reference, result_names
from swin_deploy.making.options import GraphOptions, Overrides
from swin_deploy.making.parts.kinds.block import Block
from swin_deploy.making.parts.kinds.window_attention import WindowAttention
from swin_deploy.making.parts.placeholders import placeholders
from swin_deploy.making.sources.borrowing import Borrowed
from swin_deploy.making.sources.functions import names_function
from swin_deploy.making.sources.transform_reading import as_in_transform
from swin_deploy.making.swin.size_range import stepped
from swin_deploy.making.whole.eager.forward import ForwardPass
from swin_deploy.making.whole.eager.reference import ModuleReference, TimedModuleReference
from swin_deploy.making.whole.eager.size_arithmetic import CONVERSIONS, sizes_stay_tensors
from swin_deploy.making.whole.opening.loaded_module import LoadedModule
from swin_deploy.making.whole.opening.modules import load_module, starts_with_a_volume, weight_hashes, with_examples
from swin_deploy.making.whole.opening.oneformer import as_oneformer, config_of_oneformer
from swin_deploy.making.whole.opening.prompting import with_prompt
from swin_deploy.making.whole.opening.stuff import with_stuff
from swin_deploy.making.whole.tracing.custom_operators import check_no_custom_operator
from swin_deploy.making.whole.tracing.engine_sizes import check_sizes_survive_float32
from swin_deploy.making.whole.tracing.framing import Framed, framed, input_name
from swin_deploy.making.whole.tracing.surroundings import TracedSurroundings
from swin_deploy.making.whole.tracing.trace import trace
from swin_deploy.making.whole.trials.behaviour import check_images_are_independent, check_repeatable, first_difference
from swin_deploy.making.whole.trials.extra_inputs import check_has_tokens, lengthened, with_input_ports, with_lengths
from swin_deploy.making.whole.trials.made_up_inputs import check_fixed, made_up_inputs
from swin_deploy.making.whole.trials.masked_padding import needs_mask
from swin_deploy.making.whole.trials.normalisation import with_normalisation
from swin_deploy.making.whole.trials.peak_memory import image_bytes, peak_bytes
from swin_deploy.making.whole.trials.roi_scales import settle_roi_scales
from swin_deploy.making.whole.trials.stacks import with_layout
from swin_deploy.making.whole.trials.steps import own_padding, with_needed_step
from swin_deploy.making.whole.trials.survey import NoRowForEachImage, Survey, survey
from swin_deploy.making.whole.trials.swin_inside import accelerate_line, suggesting_accelerate
from swin_deploy.making.whole.trials.task_reading import Unfit, with_decoding
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.support.arrays import Arrays, Size
from swin_deploy.support.progress import log, step

_LAYERS_FOR_VOLUMES = (nn.Conv3d, nn.ConvTranspose3d, nn.MaxPool3d, nn.AvgPool3d, nn.InstanceNorm3d)
_ONE_CANVAS = "Give one --size if your photographs have one shape; the detector would see any other at a wrong scale."


@dataclass(frozen=True)
class Surveyed:
    """A module that has been run, and not yet traced. `forward` is the one to trace, and `original` the user's."""

    loaded: LoadedModule
    forward: ForwardPass
    original: Borrowed
    survey: Survey
    footprint: Footprint


def load_whole_model(
    source: object,
    options: GraphOptions,
    overrides: Overrides,
    recipe: Recipe,
    transform: object,
    photographs: Path | None,
) -> Model:
    loaded = replace(_load(source, options, overrides, transform), photographs=photographs)
    if loaded.sizes and not options.size and recipe.takes_ranges and options.lowering != "slices":
        log.info("The processor keeps each image's shape, so the size is the range %s (--size)", loaded.sizes)
        try:
            return _at_any_batch(loaded, options.model_copy(update={"size": loaded.sizes}), overrides, recipe)
        except InputError as error:
            if loaded.preprocessing.round_down:
                raise InputError(f"The range {loaded.sizes} failed. {_ONE_CANVAS} The cause: {error}") from error
            log.warning("That range failed, so the size is %s. The cause: %s", size_text(loaded.size), error)
    if loaded.sizes and not options.size and loaded.preprocessing.round_down:
        raise InputError(f"This backend, precision or lowering takes no range of sizes. {_ONE_CANVAS}")
    return _at_any_batch(loaded, options, overrides, recipe)


def _at_any_batch(loaded: LoadedModule, options: GraphOptions, overrides: Overrides, recipe: Recipe) -> Model:
    """If each image has its own number of results, the graph takes one image, and a runner loops over a batch."""
    with suggesting_accelerate(loaded.original, loaded.channels, options.size or loaded.size):
        try:
            return _export_model(loaded, options, overrides, recipe)
        except NoRowForEachImage:
            log.info("The outputs have no row for each image, so trying a graph for one image")
            model = _export_model(loaded, options.model_copy(update={"batch": Batch()}), overrides, recipe)
            if not any(map(model.signature.is_ragged, model.signature.outputs)):
                raise
            return replace(model, signature=replace(model.signature, looped=options.batch))


def _export_model(loaded: LoadedModule, options: GraphOptions, overrides: Overrides, recipe: Recipe) -> Model:
    surveyed = _surveyed(loaded, options, overrides)
    loaded = surveyed.loaded
    with step("Tracing the rest"):
        graph = _traced(surveyed, options.opset, recipe)
        model = _model(surveyed, graph, partial(graph.with_parts_found, recipe))
        attentions = sum(isinstance(part, WindowAttention) for part in model.found_parts)
    assert model.whole
    fixed = tuple(dict.fromkeys((*(options.fixed_inputs or ()), *loaded.own_inputs)))
    prompt = PROMPT_INPUTS if loaded.decoding and loaded.decoding.form == "phrase-queries" else ()
    made_up = made_up_inputs(surveyed.forward, (*fixed, *prompt))
    whole = replace(model.whole, attentions=attentions, fixed_inputs=fixed, made_up_inputs=tuple(made_up))
    model = replace(model, whole=whole, made_up_inputs=made_up)
    for line in whole.summary:
        log.info("  %s", line)
    if overrides.weights:
        stated = model.source.overrides | {"weights": overrides.weights}
        model = replace(model, source=replace(model.source, overrides=stated))
    if loaded.kind == "path":
        remember_source(model.source, loaded.name)
    return model


def survey_module(source: object, options: GraphOptions, overrides: Overrides) -> Surveyed:
    """Load a module and run it. One that cannot fit in memory, or that no graph could equal, is refused."""
    return _surveyed(_load(source, options, overrides), options, overrides)


def _load(source: object, options: GraphOptions, overrides: Overrides, transform: object = None) -> LoadedModule:
    with step("Loading the model"):
        ranged = isinstance(options.size, SizeRange)
        volumes = isinstance(options.size, tuple) and len(options.size) > 2
        loaded = load_module(source, overrides, run_code=True, ranged=ranged, transform=transform, volumes=volumes)
        if len(loaded.size) == 3 and not options.size:
            raise InputError(
                f"This model takes videos or volumes. Give their size, such as --size {size_text(loaded.size)}."
            )
        if options.size:  # The user has chosen the tiles.
            loaded = replace(loaded, minds_tiles=False)
        loaded = with_examples(loaded, options.example_inputs)
        if config_of_oneformer(loaded.original):
            loaded = as_oneformer(loaded, options, overrides)
        loaded = with_prompt(loaded, options)
        return replace(loaded, examples=lengthened(loaded.examples, options))


def _forward_pass(loaded: LoadedModule, signature: Signature, keep: tuple[str, ...]) -> ForwardPass:
    settings = loaded.preprocessing
    feed = Feed.of(loaded.photographs, signature, settings) if loaded.photographs else None
    forward = ForwardPass(Borrowed(loaded.original), signature, settings, loaded.examples, loaded.constants, keep, feed)
    settle_roi_scales(forward)
    return forward


def _surveyed(loaded: LoadedModule, options: GraphOptions, overrides: Overrides) -> Surveyed:
    size = options.size or loaded.size
    if isinstance(size, SizeRange):
        size = stepped(size, options.size_multiple or 1)
    signature = Signature.without_outputs(options.input_type, loaded.channels, size, options.batch)
    signature = replace(signature, mixes_images=options.mixes_images and options.batch.max > 1)
    settings = as_in_transform(loaded.preprocessing, loaded.transform, signature, overrides)
    if settings != loaded.preprocessing:
        settled = tuple(guess for guess in loaded.guesses if topic_of(guess) != "pixels")
        loaded = replace(loaded, preprocessing=settings, normalisation="stated", guesses=settled)
    forward = _forward_pass(loaded, signature, options.keep or ())

    with step("Running it, to find the blocks that ours reproduce"):
        _footprint(loaded, image_bytes(signature)).check(signature.batch.min)
        check_has_tokens(loaded)
        _check_takes_pictures(forward)
        forward = with_layout(forward)
        loaded = replace(loaded, preprocessing=forward.preprocessing)
        per_image = options.per_image_inputs
        if (loaded.prompt or loaded.own_inputs) and not options.example_inputs:
            per_image = tuple(loaded.examples)
        forward, guesses = with_input_ports(forward, per_image)
        check_fixed(forward, options.fixed_inputs or ())
        forward = with_lengths(forward, options.input_lengths or ())
        footprint = _measured_footprint(loaded, forward)
        footprint.check(signature.batch.min)
        if signature.sizes:
            forward = with_needed_step(forward, may_refine=not options.size_multiple)
        if loaded.preprocessing.resize == "edges" and not signature.sizes:
            fitting = f"images are scaled to fit {size_text(signature.size)} and padded, not kept at their own shape"
            guesses.append(Guess(f"{fitting} (--size)", "pixels"))
        loaded = with_normalisation(replace(loaded, guesses=(*loaded.guesses, *guesses)), forward, overrides)
        if needs_mask(replace(forward, preprocessing=loaded.preprocessing)):
            loaded = replace(loaded, preprocessing=replace(loaded.preprocessing, masks_padding=True))
        forward = replace(forward, preprocessing=loaded.preprocessing)
        check_repeatable(forward)
        traceable = _with_merged_adapters(loaded, forward)
        found = survey(traceable)
        if signature.sizes and found.unreplaced and not options.size_multiple:
            refined = with_needed_step(traceable, may_refine=True, unreplaced=found.unreplaced)
            if refined.signature != traceable.signature:
                found = survey(refined)
        forward = replace(forward, signature=found.signature)
        loaded = _with_own_padding(loaded, forward, is_stated=bool(options.size_multiple))
        if signature.batch.max > 1 and not signature.mixes_images:
            check_images_are_independent(forward)

    loaded = with_stuff(_with_task(loaded, forward, found, options, overrides), options.stuff)
    return Surveyed(loaded, replace(traceable, signature=found.signature), forward.borrowed, found, footprint)


def _check_takes_pictures(forward: ForwardPass) -> None:
    """A layer for volumes also runs on a batch of pictures, which it takes for the channels of one volume."""

    def check(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments and arguments[0].ndim == 4:
            raise InputError(
                f"This model takes videos or volumes, as it has a {type(layer).__name__}. "
                "Give their size, as --size DEPTHxHEIGHTxWIDTH."
            )

    if forward.signature.takes_volumes:
        return
    pixel_values = forward.images()
    with forward.borrowed.lent() as module, torch.no_grad():
        layers = [layer for layer in module.modules() if isinstance(layer, _LAYERS_FOR_VOLUMES)]
        for layer in layers:
            layer.register_forward_pre_hook(check)
        try:
            if layers:
                forward.call(module, forward.inputs(pixel_values))
        except InputError:
            raise
        except Exception:  # It may have checked the shape by itself. Any other cause is reported later.
            if starts_with_a_volume(module):
                check(layers[0], (pixel_values,))


def _with_own_padding(loaded: LoadedModule, forward: ForwardPass, is_stated: bool) -> LoadedModule:
    sizes = forward.signature.sizes
    if not sizes or not sizes.rule:
        return loaded
    log.info("  The range is %s%s", sizes, sizes.rule)
    # These processors have padded the image before the model could.
    if loaded.preprocessing.resize == "mirror" or loaded.preprocessing.trimap:
        return loaded
    padding = own_padding(forward, sizes, is_stated)
    if not padding:
        guess = Guess(
            "other sizes may be padded, though not as the model itself would pad them (--size-multiple)", "pixels"
        )
        return replace(loaded, guesses=(*loaded.guesses, guess))
    return replace(loaded, preprocessing=replace(loaded.preprocessing, padding=padding))


def _with_task(
    loaded: LoadedModule, forward: ForwardPass, found: Survey, options: GraphOptions, overrides: Overrides
) -> LoadedModule:
    """A task that only the model's class implied is dropped if the outputs do not suit it, as after `--keep`."""
    if loaded.task in SPATIAL_TASKS:
        try:
            return with_decoding(loaded, forward, found, options.output_scale)
        except Unfit as error:
            if overrides.task:
                raise
            log.warning("The bundle gives only tensors, and not the task %s: %s", loaded.task, error)
            loaded = replace(loaded, task="single-label", labels=loaded.labels if overrides.labels else ())
            loaded = replace(loaded, guesses=tuple(each for each in loaded.guesses if not each.endswith("(--task)")))
    if options.output_scale:
        raise InputError(
            "--output-scale is for a matte, a one-class mask, regions or a picture. Add --task, or remove it."
        )
    scores = found.signature.outputs.get("logits") or found.signature.outputs.get("output") or ()
    if overrides.labels and scores[:1] != (len(loaded.labels),):
        raise InputError(
            f"There are {len(loaded.labels)} labels, and no logits or lone output with as many classes. "
            "Give one label for each class, and --task if the model gives masks or boxes."
        )
    return loaded


def reopen_whole_model(bundle: Bundle, source: object, photographs: Path | None) -> Model:
    """The module that a bundle was exported from, with the bundle's example inputs and preprocessing."""
    manifest = bundle.manifest
    assert manifest.whole

    def load(place: object, revision: str | None, base: str | None) -> LoadedModule | None:
        stated = {"mean": 0.5, "std": 0.5, "revision": revision, "weights": manifest.source.overrides.get("weights")}
        if manifest.task == "image":
            stated["task"] = manifest.task
        if not isinstance(place, (str, os.PathLike)) or names_function(place):
            del stated["weights"]
        loaded = load_module(place, Overrides.take(stated), run_code=source is not None, exported=True)
        return loaded if manifest.source.sha256 in weight_hashes(loaded.module) else None

    loaded = replace(
        find_again(manifest.source, source, load),
        preprocessing=manifest.preprocessing,
        channels=manifest.signature.channels,
        examples=read_examples(bundle),
        constants=manifest.whole.constants,
        task=manifest.task,
        labels=manifest.labels,
        decoding=manifest.decoding,
        tokenizer=read_tokenizer(bundle),
        photographs=photographs,
    )
    original = _forward_pass(loaded, manifest.signature, manifest.whole.kept)
    forward = _with_merged_adapters(loaded, original)
    found = survey(forward)
    replaced = {entry.name for entry in manifest.whole.parts if entry.values}
    found = replace(found, submodules={name: each for name, each in found.submodules.items() if name in replaced})
    surveyed = Surveyed(loaded, forward, original.borrowed, found, _measured_footprint(loaded, forward))

    def make_frame() -> Frame:
        with step("Tracing the rest"):
            return _traced(surveyed, manifest.opset, manifest.recipe).with_parts_found(manifest.recipe)

    return _model(surveyed, None, make_frame)


def _with_merged_adapters(loaded: LoadedModule, forward: ForwardPass) -> ForwardPass:
    """The forward pass of the copy whose adapters are merged, if there is one and it gives the same outputs."""
    if loaded.module is loaded.original:
        return forward
    merged = replace(forward, borrowed=Borrowed(loaded.module))
    settle_roi_scales(merged)
    pixel_values = forward.images()
    with suppress(InputError):
        if not first_difference(forward.run(pixel_values), merged.run(pixel_values)):
            return merged
    log.warning("A copy with merged adapters gives other outputs, as it does with some hooks. They stay unmerged.")
    return forward


def _footprint(loaded: LoadedModule, eager_peak: float) -> Footprint:
    return Footprint.of((), sum(4 * parameter.numel() for parameter in loaded.module.parameters()), eager_peak)


def _measured_footprint(loaded: LoadedModule, forward: ForwardPass) -> Footprint:
    most = _footprint(loaded, 0).largest_eager_peak(forward.signature.batch.min)
    return _footprint(loaded, peak_bytes(forward, most))


def _traced(surveyed: Surveyed, opset: int, recipe: Recipe) -> Framed:
    signature = surveyed.survey.signature
    echoes = signature.outputs.keys() & signature.inputs.keys() if recipe.has_engine else set()
    if echoes:
        log.warning("TensorRT cannot return an input under its own name, so %s is left out.", ", ".join(sorted(echoes)))

    def attempt() -> Framed:
        traced = trace(surveyed.forward, surveyed.survey, opset)
        return framed(traced, signature, surveyed.loaded.preprocessing, echoes)

    graph = attempt()
    check_no_custom_operator(graph.model.graph)
    converting = {each.line.file: each.line.namespace for each in graph.guarded if each.call in CONVERSIONS}
    if converting and not signature.one_shape:
        with suppress(InputError), sizes_stay_tensors(converting.values()):  # If that fails, the guards stay.
            graph = attempt()
    if graph.model.opset_imports[""] != opset:
        log.warning("The model has an operator that needs opset %d.", graph.model.opset_imports[""])
    if recipe.has_engine and signature.sizes:
        check_sizes_survive_float32(graph.model.graph, signature.sizes)
    return graph


def _model(surveyed: Surveyed, graph: Framed | None, make_frame: Callable[[], Frame]) -> Model:
    loaded = surveyed.loaded
    found = surveyed.survey
    forward = replace(surveyed.forward, signature=graph.signature) if graph else surveyed.forward
    signature = forward.signature
    submodules = found.submodules
    if graph:  # A submodule that no output needs has no placeholder.
        placed = placeholders(graph.model.graph)
        submodules = {name: each for name, each in submodules.items() if name in placed}
    surroundings = TracedSurroundings(forward, submodules, found.sites, make_frame)
    values = {name: (input_name(name), *result_names(each, surroundings)) for name, each in submodules.items()}
    selections = graph.selections if graph else ()
    sha256, parameters_alone = weight_hashes(loaded.module)

    title = type(loaded.original).__name__
    if loaded.kind in ("live", "function"):
        title = f"the live {title}"
    original = replace(forward, borrowed=surveyed.original)

    def make_reference(size: Size | None, device: str) -> Reference:
        return TimedModuleReference(title, original, device) if size else ModuleReference(title, original)

    def reference_given(inputs: Arrays) -> Reference:
        return ModuleReference(title, replace(original, examples=inputs))

    notes = [f"transformers has no place for {len(loaded.left_out)} of the tensors."] if loaded.left_out else []
    entries = tuple(replace(entry, values=values.get(entry.name, ())) for entry in found.found)
    return Model(
        submodules=tuple(submodules.values()),
        surroundings=surroundings,
        signature=signature,
        make_reference=make_reference,
        source=_describe(loaded, found, sha256),
        preprocessing=loaded.preprocessing,
        labels=loaded.labels,
        task=loaded.task,
        footprint=surveyed.footprint,
        calibration_subject={
            "model": sha256,
            "size": list(signature.size),
            "outputs": list(found.submodules),
            "normalisation": loaded.preprocessing.normalisation,
        },
        mismatch_advice=partial(_mismatch_advice, loaded.original, signature),
        examples=loaded.examples,
        transform=loaded.transform,
        notes=tuple(notes),
        whole=Whole(entries, selections, loaded.constants, kept=forward.keep),
        decoding=loaded.decoding,
        full_size_scores=_full_size_scores(loaded, found),
        tokenizer=loaded.tokenizer if loaded.decoding else None,
        processor=loaded.processor,
        reference_given=reference_given,
        earlier_hashes=(parameters_alone,),
    )


def _full_size_scores(loaded: LoadedModule, found: Survey) -> str | None:
    decoding = loaded.decoding
    if loaded.task != "segmentation" or not decoding or decoding.form != "map" or decoding.cover:
        return None
    name = decoding.outputs["map"]
    is_full_size = all(shapes[name][1:] == (decoding.classes, *size) for size, shapes in found.shapes.items())
    return name if is_full_size and found.signature.port(name).dtype == "float32" else None


def _describe(loaded: LoadedModule, found: Survey, sha256: str) -> Source:
    first_block = next((each for each in found.submodules.values() if isinstance(each, Block)), None)
    return Source(
        name=portable_name(loaded.name, loaded.kind),
        sha256=sha256,
        version=2 if first_block and first_block.rules.cosine else 1,
        overrides={"dialect": "its own code"},
        guesses=loaded.guesses,
        left_out=loaded.left_out,
        kind=loaded.kind,
        revision=loaded.revision,
        topics=tuple(map(topic_of, loaded.guesses)),
    )


def _mismatch_advice(module: nn.Module, signature: Signature, reference: Reference) -> str:
    return (
        "The traced nodes compute something else than your module does. An operator may differ between PyTorch and "
        "ONNX Runtime, or the module may take another path when it is traced or on these images."
    ) + accelerate_line(module, signature.channels, signature.sizes or signature.size)
