"""A bundle's load time and peak memory, measured in a process of its own."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.api import load
from swin_deploy.errors import UnavailableError
from swin_deploy.support.arrays import Size


def memory_mb(field: str = "VmHWM") -> float | None:
    """This process's peak resident memory in MB, or None outside Linux. getrusage would include the parent's peak."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s+(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 / 1e6 if found else None


def measure_footprint(
    bundle: Path, batch: int, size: Size | None = None, **load_options: object
) -> tuple[float, float | None]:
    """Return the seconds that `load` takes with its imports, and the peak host memory in MB after a few runs."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps([str(bundle), batch, size, load_options])]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        cause = lines[-1] if lines else f"signal {-done.returncode}"
        raise UnavailableError(f"Loading {bundle} in a fresh process failed ({cause}). Check the free memory.")
    seconds, peak = json.loads(done.stdout)
    return seconds, peak


def _main(bundle: str, batch: int, sides: list[int] | None, load_options: dict[str, Any]) -> None:
    """The fresh process's side of `measure_footprint`."""
    start = time.perf_counter()
    runner = load(bundle, **load_options)
    seconds = time.perf_counter() - start
    signature = runner.manifest.signature.at(tuple(sides) if sides else None)
    for _ in range(3):
        runner.run_some(np.ones((batch, *signature.input_shape), signature.input_type))
    print(json.dumps([seconds, memory_mb()]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
