"""Export one model, and print the seconds and the peak GB. It uses only the public API, so any release can run it."""

from __future__ import annotations

import re
import sys
import time
from pathlib import Path

import torch

import swin_deploy


def main(job: Path, output: Path) -> None:
    """`job` is the model and the options, as `exports.py` has just pickled them."""
    model, options = torch.load(job, weights_only=False)
    start = time.perf_counter()
    swin_deploy.export(model, output, **options)
    seconds = time.perf_counter() - start
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    assert peak
    sys.stdout.write(f"\n{seconds} {int(peak[1]) * 1024 / 1e9}\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
