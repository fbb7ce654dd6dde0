"""Running a bundle. Nothing here imports torch."""

from __future__ import annotations

from swin_deploy.bundle.store import Bundle, read_tokenizer
from swin_deploy.errors import InputError
from swin_deploy.kernels import warn_if_missing
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.options import MAX_THREADS, PROVIDERS


def default_provider(bundle: Bundle) -> str:
    return "tensorrt" if bundle.manifest.recipe.has_engine else "cpu"


def open_runner(
    bundle: Bundle, threads: int | None = None, provider: str | None = None, kernels: bool = True, spin: bool = True
) -> Runner:
    """Open a runner on `provider`, by default the one that the bundle was built for.

    No export has checked this machine's GPU, so a runner on it must first reproduce the bundle's stored samples.
    """
    runner = open_unchecked(bundle, threads, provider, kernels, spin)
    if (provider or default_provider(bundle)) != "cpu":
        from swin_deploy.serving.runners.first_load import check_once

        try:
            check_once(bundle, runner)
        except BaseException:
            runner.close()
            raise
    return runner


def open_unchecked(
    bundle: Bundle, threads: int | None = None, provider: str | None = None, kernels: bool = True, spin: bool = True
) -> Runner:
    """As `open_runner`, for a caller that judges the outputs itself."""
    provider = provider or default_provider(bundle)
    if provider not in PROVIDERS:
        raise InputError(f"There is no provider {provider!r}. Choose one of {', '.join(PROVIDERS)}.")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise InputError(f"threads is {threads!r}. Give a whole number from 1 to {MAX_THREADS}.")
    runner = _backend_runner(bundle, threads, provider, kernels, spin)
    runner.tokenizer = read_tokenizer(bundle)
    return runner


def _backend_runner(bundle: Bundle, threads: int | None, provider: str, kernels: bool, spin: bool) -> Runner:
    if provider == "tensorrt":
        from swin_deploy.serving.runners.tensorrt import TensorRTRunner

        return TensorRTRunner(bundle)
    from swin_deploy.serving.runners.onnxruntime import OnnxRuntimeRunner

    if kernels and provider == "cpu" and bundle.manifest.fused:
        warn_if_missing()
    return OnnxRuntimeRunner(bundle, threads=threads, provider=provider, kernels=kernels, spin=spin)
