"""What this machine can run, and how to add what it lacks."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from importlib import metadata

from swin_deploy import kernels
from swin_deploy.errors import UnavailableError
from swin_deploy.gpu.device import describe_gpu, find_gpu
from swin_deploy.timing.hardware import describe_cpu

# The distribution, its module, and what it is for.
_PACKAGES = (
    ("onnxruntime", "onnxruntime", "running bundles"),
    ("torch", "torch", "export"),
    ("onnx", "onnx", "export"),
    ("onnxsim", "onnxsim", "export"),
    ("transformers", "transformers", "its own model as the reference"),
    ("timm", "timm", "its own model as the reference"),
    ("torchvision", "torchvision", "its own model as the reference"),
    ("tensorrt", "tensorrt", "engines for data-centre GPUs and Triton"),
    ("tensorrt-rtx", "tensorrt_rtx", "engines built without a GPU"),
    ("cuda-bindings", "cuda", "running engines"),
)


@dataclass(frozen=True)
class Finding:
    name: str
    found: str
    remedy: str | None = None


def examine() -> list[Finding]:
    cpu, gpu = describe_cpu(), find_gpu()
    findings = [
        Finding("CPU", f"{cpu['model']}, {cpu['cores']} cores"),
        Finding("CPU features", " ".join(cpu["features"]) or "none that INT8 uses"),
        _kernels(),
        Finding("GPU", describe_gpu()),
    ]
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        from swin_deploy.runners.onnxruntime import INSTALL_CUDA_PROVIDER

        providers = onnxruntime.get_available_providers()
        wanted = gpu and "CUDAExecutionProvider" not in providers
        findings.append(Finding("Providers", ", ".join(providers), INSTALL_CUDA_PROVIDER if wanted else None))
    owners = metadata.packages_distributions()
    for package, module, purpose in _PACKAGES:
        versions = [
            metadata.version(owner) for owner in owners.get(module, ()) if owner.replace("_", "-").startswith(package)
        ]
        findings.append(
            Finding(package, versions[0])
            if versions
            else Finding(package, f"missing ({purpose})", f"pip install {package}")
        )
    return findings


def _kernels() -> Finding:
    try:
        path = kernels.kernel_library_path()
    except UnavailableError:
        return Finding("INT8 kernels", "not built, so standard operators run", kernels.REBUILD)
    isa = kernels.instruction_set()
    return Finding(
        "INT8 kernels", f"{isa}, from {path}" if isa else "they need AVX2 and FMA, so standard operators run"
    )
