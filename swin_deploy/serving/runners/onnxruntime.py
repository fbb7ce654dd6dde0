"""ONNX Runtime, on the CPU or on its CUDA provider."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from swin_deploy.bundle.exposing import small_scores
from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.errors import InputError, UnavailableError, first_line
from swin_deploy.kernels import cutting_work_for, instruction_set, kernel_library_path, watched
from swin_deploy.kernels.contract import FLOAT, HALF
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.forks import spare_in_forks
from swin_deploy.serving.runners.samples import read_examples
from swin_deploy.serving.runners.shared_weights import SharedWeights, shared_weights
from swin_deploy.serving.runners.tensors import GraphFailure
from swin_deploy.support.arrays import Array, Arrays

# TF32 would silently cost an FP32 graph half of its digits.
_CUDA = ("CUDAExecutionProvider", {"use_tf32": "0"})
# A failure inside a subgraph names the outer node first.
_FAILED_NODE = re.compile(r"Name:'(.*?)' Status Message: ", re.DOTALL)
_OUT_OF_MEMORY = re.compile(r"Failed to allocate memory|bad[_ ]alloc|out of memory|ALLOC_FAILED|Available memory of")
# The two builds install the same files, and swin-deploy requires the one for CPUs. If that were uninstalled, the next
# install of swin-deploy would bring it back over the GPU build. So it stays, and the GPU build is written last.
_RELEASE = onnxruntime.__version__.rpartition(".")[0]
INSTALL_CUDA_PROVIDER = (
    f"pip install 'onnxruntime=={_RELEASE}.*' 'onnxruntime-gpu[cuda,cudnn]=={_RELEASE}.*' cuda-bindings && "
    f"pip install --force-reinstall --no-deps 'onnxruntime-gpu=={_RELEASE}.*'"
)


def open_session(
    model: Path | bytes,
    *,
    threads: int | None = None,
    cuda: bool = False,
    fused: bool = False,
    spin: bool = False,
    ranged: bool = False,
    optimise: bool = True,
    profile: Path | None = None,
    keeps_memory: bool = True,
    weights: SharedWeights | None = None,
) -> Any:
    """Open a session on the CPU or on the `cuda` provider, never falling back to the other.

    `fused` registers our kernels, and `ranged` says that the input's size varies. With `spin`, idle threads busy-wait,
    which lowers latency but takes the cores from other sessions. `profile` starts the name of a file for each
    node's times. Without `keeps_memory`, a session holds its tensors' memory only while it runs, which is slower.
    Any `weights` are those that `shared_weights` gave with this graph.
    """
    name, settings = _CUDA if cuda else ("CPUExecutionProvider", {})
    missing = f"ONNX Runtime cannot use its {name} here. On a machine with an NVIDIA GPU, run: {INSTALL_CUDA_PROVIDER}"
    if name not in onnxruntime.get_available_providers():
        raise UnavailableError(missing)
    if cuda:
        onnxruntime.preload_dlls()  # CUDA and cuDNN from pip are not on the loader's path.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    # Q/DQ nodes are meant for TensorRT. Fusing them would run other arithmetic than the graph describes.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.enable_cpu_mem_arena = keeps_memory
    # A pattern is a second block, beside the arena that the first run filled. One is kept for every size that was seen.
    options.enable_mem_pattern = cuda and keeps_memory and not ranged
    if not keeps_memory:  # A large window's mask and bias, once added up for every window, outweigh the weights.
        options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(2**26))
    if not optimise:  # For only a few runs, optimising takes longer than it saves.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The default order leaves the nodes that only measure a tensor until the end, and so keeps every tensor alive.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_reuse = False  # A tensor's memory would wait for the next one of its shape.
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile)
    if fused:
        options.register_custom_ops_library(str(kernel_library_path()))
    if weights:
        weights.add_to(options)
    try:
        with cutting_work_for(threads if fused else None):
            session = onnxruntime.InferenceSession(model, options, [(name, settings)], enable_fallback=0)
    except Exception as error:
        if not cuda:
            raise InputError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load the graph ({first_line(error)}). "
                "Upgrade onnxruntime, or export again."
            ) from error
        raise UnavailableError(f"{missing} ({first_line(error)})") from error
    session.shared_weights = weights
    spare_in_forks(session)
    session.disable_fallback()
    session._model_bytes = None  # Only the fallback reads this second copy of the weights.
    if session.get_providers()[0] != name:
        raise UnavailableError(missing)
    return session


def explain_failure(error: Exception, shape: tuple[int, ...]) -> GraphFailure:
    """Describe an error that a session raised for an input of this shape."""
    *names, reason = _FAILED_NODE.split(str(error))
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(reason):
        return GraphFailure(
            f"The graph ran out of memory on an input of shape {shape}. Use a smaller batch or size, or more memory."
        )
    node = names[-1] if names else ""
    reason = first_line(Exception(reason))
    if not node:
        cause = f" ({reason})"
    elif " " in node:  # A guard: its name is a sentence that says what is wrong, and how it fails is beside the point.
        cause = f": {node.rstrip('.')}"
    else:
        cause = f", in the node {node} ({reason})"
    return GraphFailure(f"The graph fails on an input of shape {shape}{cause}.")


class OnnxRuntimeRunner(Runner):
    """Runs a bundle in an ONNX Runtime session. `model` replaces its graph with another of the same signature."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        threads: int | None = None,
        cuda: bool = False,
        kernels: bool = True,
        spin: bool = True,
        keeps_memory: bool = True,
        model: Path | bytes | None = None,
    ) -> None:
        manifest = bundle.manifest
        self.model = model or bundle.path / MODEL
        fused = manifest.fused and kernels and not cuda and instruction_set()
        sharing = shared_weights(bundle.path / MODEL) if fused and not model else nullcontext((self.model, None))
        with sharing as (graph, weights):
            if manifest.enlargement and not model:
                self.enlargement = manifest.enlargement
                graph = (graph.read_bytes() if isinstance(graph, Path) else graph) + small_scores(manifest.enlargement)
            start = partial(
                open_session,
                graph,
                threads=threads,
                cuda=cuda,
                spin=spin,
                ranged=not manifest.signature.one_size,
                keeps_memory=keeps_memory,
            )
            if fused:
                self._session, self.kernels, kinds = watched(partial(start, fused=True, weights=weights))
            else:
                self._session = start()
                kinds = set()
        operators = f"fused kernels ({self.kernels})" if kinds else "standard operators"
        has_blocks = any(kind.removeprefix(FLOAT).removeprefix(HALF) == "Attention" for kind in kinds)
        if has_blocks and not any(kind.endswith("Mlp") for kind in kinds):
            operators += " but for the MLPs"
        super().__init__(manifest, f"ONNX Runtime {'CUDA' if cuda else 'CPU'}, {operators}", read_examples(bundle))
        self._frees_arena = keeps_memory and bool(manifest.signature.sizes) and not cuda
        self._largest_input = 0
        self._names = [output.name for output in self._session.get_outputs()]
        if self.enlargement:
            self._names.remove(self.enlargement.scores)

    def _run(self, /, pixel_values: Array, **inputs: Array) -> Arrays:
        return self._fetch(self._names, {INPUT_NAME: pixel_values, **inputs})

    def _fetch(self, names: Sequence[str], feeds: Arrays) -> Arrays:
        pixel_values = feeds[INPUT_NAME]
        if self.enlargement and self.enlargement.switch and self.enlargement.scores in names:
            feeds = feeds | {self.enlargement.switch: np.array(False)}
        if self._session is None:
            raise InputError("The runner is closed. Call swin_deploy.load again.")
        if self._frees_arena and pixel_values.size > self._largest_input:
            has_run = self._largest_input > 0
            self._largest_input = pixel_values.size
            if has_run:
                self._free_arena()
        try:
            outputs = self._session.run(names, feeds)
        except Exception as error:
            raise explain_failure(error, pixel_values.shape) from error
        return dict(zip(names, outputs, strict=True))

    def _free_arena(self) -> None:
        """Release the memory arena before the largest input so far.

        The arena never merges its blocks, so the old ones would lie idle beside the new, larger ones. ONNX Runtime
        shrinks it only at the end of a run, so this runs the smallest input.
        """
        signature = self.manifest.signature
        assert signature.sizes
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        shape = (signature.batch.min, *signature.at(signature.sizes.min).input_shape)
        inputs = {INPUT_NAME: np.zeros(shape, signature.input_type), **signature.repeated(self.examples, shape[0])}
        with suppress(Exception):  # A traced model may fail on a blank image, and the result is not needed.
            self._session.run(None, inputs, options)

    def close(self) -> None:
        self._session = None
