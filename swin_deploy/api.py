"""The public functions. Each imports its steps only when it is called. A keyword left at None takes its default."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Never, TypeVar, cast

from swin_deploy.errors import require

if TYPE_CHECKING:
    from swin_deploy.bundle.builds import RangeMethod
    from swin_deploy.bundle.decoding import OutputScale, TaskName
    from swin_deploy.bundle.parity_report import ParityReport
    from swin_deploy.bundle.preprocessing import ChannelOrder, CropOffset, Interpolation, ResizeMode
    from swin_deploy.bundle.recipes import Backend, Lowering, Precision
    from swin_deploy.bundle.signature import InputType
    from swin_deploy.bundle.store import Bundle
    from swin_deploy.making.options import Outputs
    from swin_deploy.making.swin.spec import Activation, Pooling
    from swin_deploy.serving.runners.base import Runner

_Path = str | os.PathLike[str]
_Module = TypeVar("_Module")
_Size = int | str | tuple[int, int]


def export(
    model: object = None,
    output: _Path = "bundle",
    *,
    size: int | str | tuple[int, int] | tuple[_Size, _Size, _Size] | None = None,
    size_multiple: int | None = None,
    precision: Precision | None = None,
    backend: Backend | None = None,
    batch: int | str | tuple[int, int, int] | None = None,
    outputs: Outputs | None = None,
    example_inputs: _Path | Mapping[str, Any] | None = None,
    per_image_inputs: str | Sequence[str] | None = None,
    fixed_inputs: str | Sequence[str] | None = None,
    input_lengths: str | Mapping[str, str | tuple[int, int]] | None = None,
    keep: str | Sequence[str] | None = None,
    output_scale: OutputScale | None = None,
    stuff: str | Collection[int | str] | None = None,
    prompt: str | None = None,
    prompt_length: int | None = None,
    tokenizer: _Path | None = None,
    mixes_images: bool = False,
    input_type: InputType | None = None,
    opset: Literal[17, 19] | None = None,
    lowering: Lowering | None = None,
    transform: Callable[[Any], Any] | None = None,
    min_accuracy: float | None = None,
    max_drop: float | None = None,
    check_data: _Path | None = None,
    truth: _Path | None = None,
    tile: bool = False,
    reduce_labels: bool = False,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    min_psnr: float | None = None,
    max_error: float | None = None,
    calibration_data: _Path | None = None,
    calibration_cache: _Path | None = None,
    calibration_method: RangeMethod | None = None,
    calibration_sqnr: float | None = None,
    engine: Literal["auto", "tensorrt", "tensorrt-rtx", "none"] | None = None,
    compute_capability: str | None = None,
    workspace_mib: int | None = None,
    timing_cache: _Path | None = None,
    revision: str | None = None,
    base: _Path | None = None,
    config: _Path | None = None,
    dialect: str | None = None,
    weights: Literal["ema", "raw"] | None = None,
    head: str | None = None,
    pooling: Pooling | None = None,
    unused: str | Sequence[str] | None = None,
    task: TaskName | None = None,
    window: int | str | Sequence[int] | None = None,
    pretrained_window: int | str | Sequence[int] | None = None,
    built_for: int | str | tuple[int, int] | None = None,
    qk_scale: float | None = None,
    norm_eps: float | None = None,
    activation: Activation | None = None,
    labels: _Path | Sequence[str] | None = None,
    resize: ResizeMode | None = None,
    crop_fraction: float | None = None,
    shortest_edge: int | None = None,
    longest_edge: int | None = None,
    crop_offset: CropOffset | None = None,
    full_scale: float | None = None,
    bands: str | Sequence[int] | None = None,
    interpolation: Interpolation | None = None,
    pad_colour: float | str | Sequence[float] | None = None,
    background: float | str | Sequence[float] | None = None,
    channel_order: ChannelOrder | None = None,
    mean: float | str | Sequence[float] | None = None,
    std: float | str | Sequence[float] | None = None,
    **unknown: Never,
) -> Bundle:
    """Export a source string, path or `nn.Module`. Every flag of `swin-deploy export` is a keyword.

    `transform` is your evaluation transform, from a PIL image to a tensor. With it the gate judges the whole way
    from the image file.

    Raises GateError, and publishes nothing, if the result does not match eager PyTorch, or if on labelled
    `check_data` it is near chance or clearly worse than the bundle that it would replace.
    """
    options = _keywords(locals(), "model", "output")
    for package in ("torch", "onnx", "onnx_ir", "onnxsim"):
        require(package, "Export")
    from swin_deploy.making.pipeline.export import export_bundle

    return export_bundle(model, output, options)


def accelerate(module: _Module, output: _Path | None = None, *, threads: int | None = None, **options: Any) -> _Module:
    """A copy of an `nn.Module` whose forward pass runs a bundle, to put in the module's place in a larger model.

    `options` are the keywords of `export`. A bundle in `output` is opened again for as long as the weights, the
    module's settings and the options are the same. `threads` defaults to PyTorch's own number.
    """
    require("torch", "accelerate")
    from swin_deploy.making.accelerating.preparing import accelerated

    return cast(_Module, accelerated(module, output, threads, options))


def build(
    bundle: _Path,
    *,
    engine: Literal["auto", "tensorrt", "tensorrt-rtx", "none"] | None = None,
    compute_capability: str | None = None,
    workspace_mib: int | None = None,
    timing_cache: _Path | None = None,
    **unknown: Never,
) -> Bundle:
    """Build a TensorRT bundle's engine on this machine. Every flag of `swin-deploy build` is a keyword."""
    options = _keywords(locals(), "bundle")
    from swin_deploy.making.pipeline.rebuild import rebuild

    return rebuild(bundle, options)


def load(
    bundle: _Path, *, threads: int | None = None, provider: str | None = None, kernels: bool = True, spin: bool = True
) -> Runner:
    """Open a bundle for inference, without importing torch.

    `provider` is `cpu`, `cuda` or `tensorrt`; the default follows the bundle's backend, and a missing one is
    an error. `kernels=False` runs the standard operators. `runner.path` says what runs.
    `spin=False` lets idle threads sleep, for a server that shares its cores.
    """
    from swin_deploy.bundle.store import open_bundle
    from swin_deploy.serving.runners import open_runner

    return open_runner(open_bundle(bundle), threads=threads, provider=provider, kernels=kernels, spin=spin)


def verify(
    bundle: _Path,
    data: _Path | None = None,
    *,
    model: object = None,
    transform: Callable[[Any], Any] | None = None,
    truth: _Path | None = None,
    tile: bool = False,
    reduce_labels: bool = False,
    layers: bool = False,
    full_scale: float | None = None,
    bands: str | Sequence[int] | None = None,
    min_accuracy: float | None = None,
    provider: str | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    min_psnr: float | None = None,
    max_error: float | None = None,
    **unknown: Never,
) -> ParityReport:
    """Check a bundle against its stored outputs and, with `data`, against eager PyTorch on those images.

    `truth` is a folder of true masks or original pictures, or a COCO file, against which both are then scored.
    """
    options = _keywords(locals(), "bundle", "data")
    from swin_deploy.bundle.store import open_bundle
    from swin_deploy.making.parity.verify import verify_bundle

    return verify_bundle(open_bundle(bundle), data, **options)


def _keywords(arguments: dict[str, Any], *positional: str) -> dict[str, Any]:
    """A call's keywords, with the unknown ones, which the option groups then refuse by name."""
    return {name: value for name, value in arguments.items() if name not in (*positional, "unknown")} | arguments[
        "unknown"
    ]
