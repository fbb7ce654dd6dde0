"""Export one model, and print the seconds and the peak GB. It uses only the public API, so any release can run it."""

from __future__ import annotations

import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

import swin_deploy


def whole_model(name: str) -> tuple[object, dict[str, Any]]:
    sys.path.append(str(Path(__file__).parents[1]))  # It comes last, so the installed release stays the one in use.
    from benchmarks.whole_models import MODELS

    described = MODELS[name]
    torch.manual_seed(0)
    options = {"outputs": "model", "example_inputs": described.inputs or None, **described.options}
    return described.build().eval(), options


def main(kind: str, name: str, size: str, batch: str = "1") -> None:
    """`kind` is "whole" for a name in `whole_models.py`, or "checkpoint"."""
    model, options = whole_model(name) if kind == "whole" else (name, {})
    start = time.perf_counter()
    swin_deploy.export(model, "bundle", size=size, precision="int8", batch=batch, **options)
    seconds = time.perf_counter() - start
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    assert peak
    sys.stdout.write(f"\n{seconds} {int(peak[1]) * 1024 / 1e9}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
