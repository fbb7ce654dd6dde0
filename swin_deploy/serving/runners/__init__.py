"""Running a bundle. Nothing here imports torch."""

from __future__ import annotations

from swin_deploy.bundle.store import Bundle, read_tokenizer
from swin_deploy.errors import InputError
from swin_deploy.kernels import warn_if_missing
from swin_deploy.serving.runners.base import Runner
from swin_deploy.serving.runners.routes import choose_route

MAX_THREADS = 1024


def open_runner(
    bundle: Bundle, threads: int | None = None, provider: str | None = None, kernels: bool = True, spin: bool = True
) -> Runner:
    """Open a runner on `provider`, by default the one that the bundle was built for.

    No export has checked this machine's GPU, so a runner on it must first reproduce the bundle's stored samples.
    """
    route = choose_route(bundle.manifest.recipe, provider, kernels)
    runner = open_unchecked(bundle, threads, provider, kernels, spin)
    if route.on_gpu:
        from swin_deploy.serving.runners.checks.first_load import check_once  # The CLI starts without ONNX Runtime.

        try:
            check_once(bundle, route, runner)
        except BaseException:
            runner.close()
            raise
    return runner


def open_unchecked(
    bundle: Bundle, threads: int | None = None, provider: str | None = None, kernels: bool = True, spin: bool = True
) -> Runner:
    """As `open_runner`, for a caller that judges the outputs itself."""
    route = choose_route(bundle.manifest.recipe, provider, kernels)
    check_threads(threads)
    if route.fused:
        warn_if_missing()
    runner = route.open(bundle, threads=threads, spin=spin)
    runner.tokenizer = read_tokenizer(bundle)
    return runner


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise InputError(f"threads is {threads!r}. Give a whole number from 1 to {MAX_THREADS}.")
