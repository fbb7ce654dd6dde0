"""What this machine can run, and how to add what it lacks."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from importlib import metadata

from swin_deploy import kernels
from swin_deploy.errors import UnavailableError
from swin_deploy.serving.gpu.device import describe_gpu, find_gpu, identify_gpu
from swin_deploy.support.hardware import describe_cpu

# The distribution, its module, and what it is for.
_PACKAGES = (
    ("onnxruntime", "onnxruntime", "running bundles"),
    ("torch", "torch", "export"),
    ("onnx", "onnx", "export"),
    ("onnxsim", "onnxsim", "export"),
    ("transformers", "transformers", "checking an export against this library's model"),
    ("timm", "timm", "checking an export against this library's model"),
    ("torchvision", "torchvision", "checking an export against this library's model"),
    ("tensorrt", "tensorrt", "engines for data-centre GPUs and Triton"),
    ("tensorrt-rtx", "tensorrt_rtx", "engines built without a GPU"),
    ("cuda-bindings", "cuda", "running engines"),
)
_EXPORT_ONLY = ("torch", "onnx", "onnxsim", "transformers", "timm", "torchvision")
# Our two distributions install the same files, and pip does not notice the conflict.
_FULL = "swin-deploy"
_SERVER = "swin-deploy-server"


@dataclass(frozen=True)
class Finding:
    """One row of `doctor`'s report: what was looked for, what was found, and what to do if that is a problem."""

    name: str
    found: str
    remedy: str | None = None


def examine() -> list[Finding]:
    """Look at the hardware and the installed packages."""
    cpu = describe_cpu()
    findings = [
        Finding("CPU", f"{cpu['model']}, {cpu['cores']} cores"),
        Finding("CPU features", " ".join(cpu["features"]) or "none that INT8 uses"),
        _kernels(),
        Finding("GPU", identify_gpu() or describe_gpu()),
    ]
    if importlib.util.find_spec("onnxruntime"):
        findings.append(_providers())
    ours = {name: found.version for name in (_FULL, _SERVER) for found in metadata.distributions(name=name)}
    findings += _packages(server_only=list(ours) == [_SERVER])
    findings.append(_installation(ours))
    return findings


def _kernels() -> Finding:
    try:
        path = kernels.kernel_library_path()
    except UnavailableError:
        return Finding("INT8 kernels", "not built, so standard operators run", kernels.REBUILD)
    if isa := kernels.instruction_set():
        return Finding("INT8 kernels", f"{isa}, from {path}")
    return Finding("INT8 kernels", "they need AVX2 and FMA, so standard operators run")


def _providers() -> Finding:
    import onnxruntime

    from swin_deploy.serving.runners.onnxruntime import INSTALL_CUDA_PROVIDER

    providers = onnxruntime.get_available_providers()
    found = ", ".join(providers)
    gpu_build = _is_installed("onnxruntime-gpu")
    if "CUDAExecutionProvider" not in providers:
        if gpu_build:
            found += "; onnxruntime has overwritten the files of onnxruntime-gpu"
        return Finding("Providers", found, INSTALL_CUDA_PROVIDER if gpu_build or find_gpu() else None)
    if gpu_build and not _is_installed("onnxruntime"):
        found += "; the next install of swin-deploy would put onnxruntime over onnxruntime-gpu"
        return Finding("Providers", found, INSTALL_CUDA_PROVIDER)
    return Finding("Providers", found)


def _is_installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def _packages(server_only: bool) -> list[Finding]:
    owners = metadata.packages_distributions()
    findings = []
    for package, module, purpose in _PACKAGES:
        # A variant such as onnxruntime-gpu or tensorrt-cu12 counts too.
        installed = [owner for owner in owners.get(module, ()) if owner.replace("_", "-").startswith(package)]
        if installed:
            findings.append(Finding(package, metadata.version(installed[0])))
        elif server_only and package in _EXPORT_ONLY:
            findings.append(Finding(package, f"missing ({purpose})", f"To export, use {_FULL} in another environment."))
        else:
            findings.append(Finding(package, f"missing ({purpose})", f"pip install {package}"))
    return findings


def _installation(versions: dict[str, str]) -> Finding:
    found = " and ".join(f"{name} {version}" for name, version in versions.items())
    if len(versions) > 1:
        return Finding(
            "Installation",
            f"{found}, which overwrite each other's files",
            f"Run `pip uninstall {_FULL} {_SERVER}`, then install only one of them.",
        )
    return Finding("Installation", found or "not installed; running from a source folder")
