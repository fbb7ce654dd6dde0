"""ONNX Runtime, on the CPU or on its CUDA provider."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from swin_deploy.bundle.samples import read_examples
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.errors import InputError, UnavailableError, first_line
from swin_deploy.kernels import instruction_set, kernel_library_path, watched
from swin_deploy.runners.base import GraphFailure, Runner
from swin_deploy.runners.forks import spare_in_forks
from swin_deploy.values.recipes import PROVIDER_ROUTES
from swin_deploy.values.spec import INPUT_NAME, Array, Arrays

_PROVIDERS: dict[str, tuple[str, dict[str, str]]] = {
    "cpu": ("CPUExecutionProvider", {}),
    # TF32 would silently cost an FP32 graph half of its digits.
    "cuda": ("CUDAExecutionProvider", {"use_tf32": "0"}),
}
INSTALL_CUDA_PROVIDER = "pip uninstall -y onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"


def open_session(
    model: Path | bytes,
    *,
    threads: int | None = None,
    provider: str = "cpu",
    fused: bool = False,
    spin: bool = False,
    ranged: bool = False,
    optimise: bool = True,
) -> Any:
    """A session on exactly this provider. Idle threads that `spin` answer sooner, but starve other sessions."""
    name, settings = _PROVIDERS[provider]
    missing = f"ONNX Runtime cannot use its {name} here. On a machine with an NVIDIA GPU, run: {INSTALL_CUDA_PROVIDER}"
    if name not in onnxruntime.get_available_providers():
        raise UnavailableError(missing)
    if provider == "cuda":
        onnxruntime.preload_dlls()  # CUDA and cuDNN from pip are not on the loader's path.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    # Q/DQ nodes are meant for TensorRT. Fusing them would test other arithmetic than the graph states.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.enable_mem_pattern = not ranged  # It would keep a plan for every size that it has seen.
    if not optimise:  # For a few runs, it takes longer than it saves.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if fused:
        options.register_custom_ops_library(str(kernel_library_path()))
    try:
        session = onnxruntime.InferenceSession(model, options, [(name, settings)], enable_fallback=0)
    except Exception as error:
        if provider == "cpu":
            raise InputError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load the graph ({first_line(error)}). "
                "Upgrade onnxruntime, or export again."
            ) from error
        raise UnavailableError(f"{missing} ({first_line(error)})") from error
    spare_in_forks(session)
    session.disable_fallback()
    if session.get_providers()[0] != name:
        raise UnavailableError(missing)
    return session


class OnnxRuntimeRunner(Runner):
    """`model` replaces the bundle's own graph with one of the same signature. `kernels` names those that run."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        threads: int | None = None,
        provider: str = "cpu",
        kernels: bool = True,
        spin: bool = True,
        model: bytes | None = None,
    ) -> None:
        manifest, self.model, self.provider = bundle.manifest, model, provider
        if PROVIDER_ROUTES[provider] not in manifest.recipe.paths:
            raise InputError(
                "This INT8 graph is for CPUs, and the CUDA provider would hand most of it back to them. "
                "Export with --precision fp16, or with --backend tensorrt."
            )
        start = partial(
            open_session,
            model or bundle.path / MODEL,
            threads=threads,
            provider=provider,
            spin=spin,
            ranged=bool(manifest.signature.sizes),
        )
        if manifest.fused and kernels and provider == "cpu" and instruction_set():
            self._session, self.kernels, kinds = watched(partial(start, fused=True))
        else:
            self._session, self.kernels, kinds = start(), None, set()
        operators = f"fused kernels ({self.kernels})" if kinds else "standard operators"
        if kinds and not any(kind.endswith("Mlp") for kind in kinds):
            operators += " but for the MLPs"
        super().__init__(manifest, f"ONNX Runtime {provider.upper()}, {operators}", read_examples(bundle))
        self._regrows, self._largest = bool(manifest.signature.sizes) and provider == "cpu", 0
        self._names = [output.name for output in self._session.get_outputs()]

    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        if self._session is None:
            raise InputError("The runner is closed. Call swin_deploy.load again.")
        if self._regrows and pixel_values.size > self._largest:
            self._make_room(pixel_values.size)
        try:
            return dict(zip(self._names, self._session.run(None, {INPUT_NAME: pixel_values, **inputs}), strict=True))
        except Exception as error:
            if not self.manifest.whole:  # Its inputs have passed every check that matters.
                raise
            node = re.search(r"Name:'([^']*)'", str(error))
            cause = f"in {node[1]}" if node else f"({first_line(error)})"
            raise GraphFailure(f"The graph fails on an input of shape {pixel_values.shape}, {cause}.") from error

    def _make_room(self, size: int) -> None:
        """Free the arena before the largest input yet. Its blocks never merge, so they would lie idle beside new ones.

        ONNX Runtime frees it only at the end of a run, so this makes the smallest one.
        """
        earlier, self._largest, signature = self._largest, size, self.manifest.signature
        if earlier and signature.sizes:
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
            shape = (signature.batch.min, *signature.at(signature.sizes.min).input_shape)
            inputs = {INPUT_NAME: np.zeros(shape, signature.input_type), **signature.repeated(self.examples, shape[0])}
            with suppress(Exception):  # A traced model may fail on a blank image, and this run only tidies.
                self._session.run(None, inputs, options)

    def close(self) -> None:
        self._session = None
