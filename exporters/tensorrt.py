"""One builder for TensorRT 10.12 and later, TensorRT 11 and TensorRT for RTX.

Precision is in the graph and the network is strongly typed, so only the target and the cache differ.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Collection
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from swin_deploy.bundle.builds import Engine, Flavour
from swin_deploy.bundle.decoding import Enlargement
from swin_deploy.bundle.exposing import small_scores
from swin_deploy.bundle.recipes import Recipe
from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError, UnavailableError, first_line
from swin_deploy.making.options import EngineOptions
from swin_deploy.serving.gpu.device import describe_gpu, find_gpu
from swin_deploy.serving.gpu.flavours import for_cuda_12, import_flavour, installed_flavours, recording_logger
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.progress import log
from swin_deploy.support.textfiles import write_file

A100 = "8.0"
_TURING = "7.5"
_DRIVER = "one older than 580 needs the -cu12 packages."
_NO_FP32 = f"TensorRT for RTX has no FP32 matrix product at compute capability {_TURING}."
_REGULAR = "regular TensorRT on that GPU (--engine tensorrt)."
# By the names of TensorRT's layers and of ONNX's operators.
_NOT_IN_RTX = {
    **dict.fromkeys(("NMS", "NonMaxSuppression"), "non-maximum suppression"),
    **dict.fromkeys(("NON_ZERO", "NonZero"), "NonZero, which lists the items that pass a test, as a detector does"),
}
_FUSED_ATTENTION = "_gemm_mha"
INSTALL = "pip install tensorrt cuda-bindings (on the GPU machine), or pip install tensorrt-rtx (no GPU needed)"
# The builds of one process share a logger, whose lines tell what was built.
_building = threading.Lock()


@dataclass(frozen=True)
class Target:
    """Which TensorRT builds the engine, and for which GPU architecture."""

    flavour: Flavour
    compute_capability: str


def choose_target(options: EngineOptions, recipe: Recipe | None = None) -> Target:
    """Regular TensorRT where it can build, which is only for the GPU at hand; otherwise RTX."""
    gpu = find_gpu()
    installed = installed_flavours()
    wanted = options.compute_capability or (gpu[1] if gpu else A100)
    local = gpu is not None and gpu[1] == wanted
    flavour: Flavour
    if options.engine == "tensorrt" or options.engine == "tensorrt-rtx":
        flavour = options.engine
    elif installed:
        flavour = installed[0] if local else installed[-1]
    else:
        raise UnavailableError(f"No TensorRT is installed. Run: {INSTALL}; {for_cuda_12('tensorrt')}.")
    trt = import_flavour(flavour)
    if flavour == "tensorrt" and not local:
        raise UnavailableError(
            f"Regular TensorRT builds only on a GPU of its target capability {wanted}, and here {describe_gpu()}. "
            "Build on such a GPU, or export with --engine none and run `swin-deploy build` on the target."
        )
    if flavour == "tensorrt-rtx" and not local and _rtx_name(wanted) not in trt.ComputeCapability.__members__:
        known = [f"{name[2:-1]}.{name[-1]}" for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
        raise InputError(f"TensorRT for RTX has no target {wanted}. Use --compute-capability {' or '.join(known)}.")
    if flavour == "tensorrt-rtx" and wanted == _TURING and recipe and not recipe.half:
        raise InputError(f"{_NO_FP32} Use --precision fp16, or {_REGULAR}")
    return Target(flavour, wanted)


def build_engine(
    model: Path,
    signature: Signature,
    target: Target,
    options: EngineOptions,
    blocks: Collection[str] | None = None,
    examples: Arrays | None = None,
    enlargement: Enlargement | None = None,
) -> tuple[bytes, Engine]:
    """Build an ONNX file into an engine. `blocks` names the Swin blocks that we wrote; None means every softmax.

    `examples` are the inputs besides the image. One that sets a size is fixed at its example's value.
    With an `enlargement`, the scores before it become a further output.
    """
    with _building:
        return _build(model, signature, target, options, blocks, examples or {}, enlargement)


def _build(
    model: Path,
    signature: Signature,
    target: Target,
    options: EngineOptions,
    blocks: Collection[str] | None,
    examples: Arrays,
    enlargement: Enlargement | None,
) -> tuple[bytes, Engine]:
    trt = import_flavour(target.flavour)
    rtx = target.flavour == "tensorrt-rtx"
    logger = recording_logger(trt, keep="LayerType: ")

    def require(succeeded: object, action: str) -> None:
        if not succeeded:
            cause = logger.cause()
            remedy = f"Try another TensorRT version, or {_REGULAR if rtx else 'another --precision.'}"
            if "FP32 GEMM" in cause:
                cause = "a layer had to stay in FP32 for its range"
                remedy = f"{_NO_FP32} Use {_REGULAR}"
            elif re.search("memory|workspace", cause, re.IGNORECASE):
                remedy = "Check --workspace-mib and the GPU's free memory."
            raise UnavailableError(f"{target.flavour} {trt.__version__} could not {action}: {cause}. {remedy}")

    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # This is how the bindings report that CUDA did not start.
        raise UnavailableError(
            f"TensorRT did not start: {logger.cause()}. Check the NVIDIA driver: {_DRIVER}"
        ) from error
    # The flag's bit differs between versions, so it is taken by name.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    trt.init_libnvinfer_plugins(logger, "")  # The parser makes RoiAlign and some scatters into plugins.
    parser = trt.OnnxParser(network, logger)
    parsed = parser.parse(model.read_bytes() + (small_scores(enlargement) if enlargement else b""))
    if not parsed and parser.num_errors:
        logger.errors.insert(0, parser.get_error(0).desc())  # The log's own first line names only the node.
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    if rtx:
        _check_rtx_has(layers, [parser.get_error(index) for index in range(parser.num_errors)])
    require(parsed, "parse the graph")

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)  # What the graph keeps in float32 must really be float32.
    if options.workspace_mib:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib << 20)
    inputs = map(network.get_input, range(network.num_inputs))
    size_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    if not signature.one_shape or size_inputs:
        profile = builder.create_optimization_profile()
        _fill_profile(profile, signature, {name: examples[name] for name in size_inputs})
        require(config.add_optimization_profile(profile) >= 0, "add the profile")
    cache = None
    if rtx:
        config.num_compute_capabilities = 1
        capability = getattr(trt.ComputeCapability, _rtx_name(target.compute_capability), trt.ComputeCapability.CURRENT)
        require(config.set_compute_capability(capability, 0), f"target capability {target.compute_capability}")
        if options.timing_cache:
            log.warning("TensorRT for RTX times no kernels while it builds, so --timing-cache is not used.")
    elif options.timing_cache:
        cache = _attach_cache(config, options.timing_cache)

    serialised = builder.build_serialized_network(network, config)
    require(serialised is not None, "build the engine")
    if cache is not None and options.timing_cache:
        write_file(options.timing_cache, bytes(config.get_timing_cache().serialize()))
    # Loading an engine needs a GPU. Regular TensorRT always has one, and RTX logs the same list as it builds.
    listing = "\n".join(logger.kept) if rtx else _inspected_layers(trt, logger, serialised)
    softmaxes = [layer.name for layer in layers if layer.type == trt.LayerType.SOFTMAX]
    of_blocks = [name for name in softmaxes if blocks is None or name.rpartition("/")[0] in blocks]
    engine = Engine(target.flavour, trt.__version__, target.compute_capability, **_count_layers(listing, of_blocks))
    if enlargement:
        engine = replace(engine, small_scores=tuple(network.get_output(network.num_outputs - 1).shape))
    if signature.sizes:
        _check_still_fused(engine, len(of_blocks))
    return bytes(serialised), engine


def _check_rtx_has(layers: list[Any], parser_errors: list[Any]) -> None:
    """TensorRT for RTX itself refuses these by an assertion, or late in the build and with no name."""
    nodes = [(layer.type.name, layer.name) for layer in layers]
    nodes += [(error.node_operator(), error.node_name()) for error in parser_errors]
    for kind, name in nodes:
        if kind in _NOT_IN_RTX:
            raise UnavailableError(f"TensorRT for RTX has no {_NOT_IN_RTX[kind]} ({name}). Use {_REGULAR}")


def _fill_profile(profile: Any, signature: Signature, size_inputs: Arrays) -> None:
    """State the range of each input's shape. Of an input that sets a size, TensorRT needs the range of its values."""
    sizes = signature.sizes.bounds if signature.sizes else (signature.size,) * 3
    lengths = ((length.min, length.opt, length.max) for length in signature.lengths)
    bounds = zip(astuple(signature.batch), sizes, *lengths, strict=True)
    shapes = [signature.input_shapes((rows, *signature.at(size).input_shape), own) for rows, size, *own in bounds]
    for name in shapes[0].keys() - size_inputs.keys():
        profile.set_shape(name, *(each[name] for each in shapes))
    for name, example in signature.repeated(size_inputs, signature.batch.opt).items():
        values = example.ravel().tolist()
        profile.set_shape_input(name, values, values, values)


def _inspected_layers(trt: Any, logger: Any, serialised: Any) -> str:
    """A line for each layer, or nothing if the engine does not load. The gate reports that."""
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(serialised)
    if engine is None:
        return ""
    return engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.ONELINE)


def _check_still_fused(engine: Engine, blocks: int) -> None:
    """Only RTX's name for a fused attention is known for sure."""
    fused = engine.fused_in_blocks
    if fused is None:
        log.warning("This TensorRT did not list its layers, so `bench` the range beside a bundle of one size.")
    elif fused < blocks and engine.flavour == "tensorrt":
        log.warning("Not every attention is seen to be fused, so `bench` the range beside a bundle of one size.")
    elif fused < blocks:
        raise InputError(
            f"With a range of sizes, {engine.flavour} fuses {fused} of {blocks} attentions, "
            "so the engine would be slow. Export one bundle for each size."
        )


def _rtx_name(compute_capability: str) -> str:
    return "SM" + compute_capability.replace(".", "")


def _attach_cache(config: Any, path: Path) -> Any:
    """The caller must keep the cache alive until the build ends."""
    try:
        cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    except OSError as error:
        raise InputError(f"Cannot read the timing cache: {first_line(error)}. Check --timing-cache.") from error
    if cache is None or not config.set_timing_cache(cache, False):
        raise InputError(f"{path} is not a timing cache for this GPU and TensorRT. Name a new --timing-cache.")
    return cache


def _count_layers(log_text: str, softmaxes: list[str]) -> dict[str, Any]:
    """The counts of `Engine`, given the blocks' softmaxes. A fused attention lists the nodes that it stands for."""
    layers = re.findall(r"^Name: (.*?), LayerType: (\w+), (.*?)Outputs:(.*)", log_text, re.MULTILINE)
    attentions = [nodes for name, _, _, nodes in layers if _FUSED_ATTENTION in name]
    products = (inputs for _, kind, inputs, _ in layers if kind in ("gemm", "runtime_fusion", "correlation"))
    counts = {
        "layers": len(layers),
        "fused_attentions": len(attentions),
        "int8_multiplies": sum(inputs.count("Datatype: Int8") >= 2 for inputs in products),
        "fused_in_blocks": sum(any(f"[ONNX Layer: {name}]" in nodes for nodes in attentions) for name in softmaxes),
    }
    return counts if layers else {}
