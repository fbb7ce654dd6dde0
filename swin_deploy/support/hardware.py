"""Describes this machine's CPU and memory."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

from swin_deploy.support.cores import usable_cores as usable_cores

_FEATURES = ("avx2", "fma", "avx512f", "avx512bw", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "asimddp")


def describe_cpu() -> dict[str, Any]:
    """The CPU's model, its usable cores, and those of its instruction sets that affect the speed."""
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    return {
        "model": facts.get("model name") or platform.processor() or platform.machine(),
        "cores": usable_cores(),
        "features": [feature for feature in _FEATURES if feature in flags],
        "system": f"{platform.system()} {platform.machine()}",
    }


def memory_limit() -> float:
    """The least of the machine's memory, the container's and the process's."""
    limits = [float("inf")]
    with suppress(AttributeError, ImportError, ValueError):  # Windows has neither.
        import resource

        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limit for limit in limits if limit > 0)
