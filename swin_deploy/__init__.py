"""Take a Swin Transformer checkpoint to a fast bundle, and prove that it still computes the model."""

from __future__ import annotations

import os
import pkgutil
from typing import TYPE_CHECKING, Any

# In a checkout, `exporters` and `calibration` lie beside this folder; the installed copy supplies them.
__path__ = pkgutil.extend_path(__path__, __name__)

from swin_deploy.errors import GateError, InputError, SwinDeployError, UnavailableError, require
from swin_deploy.kernels import kernel_library_path
from swin_deploy.version import VERSION as __version__

if TYPE_CHECKING:
    from swin_deploy.bundle.store import Bundle
    from swin_deploy.results import ParityReport
    from swin_deploy.runners.base import Runner

__all__ = [
    "GateError",
    "InputError",
    "SwinDeployError",
    "UnavailableError",
    "__version__",
    "build",
    "export",
    "kernel_library_path",
    "load",
    "verify",
]

_Path = str | os.PathLike[str]


def export(model: object = None, output: _Path = "bundle", **options: Any) -> Bundle:
    """Export a source string, path or `nn.Module`. Every flag of `swin-deploy export` is a keyword.

    Raises GateError, and publishes nothing, if the result does not match eager PyTorch.
    """
    for package in ("torch", "onnx", "onnxsim"):
        require(package, "Export")
    from swin_deploy.pipeline import export_bundle

    return export_bundle(model, output, options)


def build(bundle: _Path, **options: Any) -> Bundle:
    """Build a TensorRT bundle's plan on this machine. Every flag of `swin-deploy build` is a keyword."""
    from swin_deploy.rebuild import rebuild

    return rebuild(bundle, options)


def load(bundle: _Path, *, threads: int | None = None, provider: str | None = None, kernels: bool = True) -> Runner:
    """Open a bundle for inference, without importing torch.

    `provider` is `cpu`, `cuda` or `tensorrt`; the default follows the bundle's backend, and a missing one is
    an error. `kernels=False` runs an INT8 bundle's standard operators. `runner.path` says what runs.
    """
    from swin_deploy.bundle.store import open_bundle
    from swin_deploy.runners import open_runner

    return open_runner(open_bundle(bundle), threads=threads, provider=provider, kernels=kernels)


def verify(bundle: _Path, data: _Path | None = None, **options: Any) -> ParityReport:
    """Check a bundle against its stored outputs and, with `data`, against eager PyTorch on those images.

    The other keywords are `model`, `provider`, `layers`, `min_sqnr` and `min_agreement`.
    """
    from swin_deploy.bundle.store import open_bundle
    from swin_deploy.parity.verify import verify_bundle

    return verify_bundle(open_bundle(bundle), data, **options)
