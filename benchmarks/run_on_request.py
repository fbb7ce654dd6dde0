"""Open a bundle, then run it once for each line of standard input and print the milliseconds.

It uses only the public API, so any release can run it. The line "peak" prints the peak MB instead.
"""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import swin_deploy
import swin_deploy.cli

THREADS = 2


def model_run(bundle: str, inputs: str, output: str) -> Callable[[], object]:
    """`inputs` is an .npz file. The model's `output`, or else its first, is saved in the working folder."""
    runner = swin_deploy.load(bundle, threads=THREADS)
    arrays = dict(np.load(inputs))
    run = partial(runner.run, arrays.pop("pixel_values"), **arrays)
    outputs = run()
    np.save("output.npy", outputs[output or next(iter(outputs))])
    return run


def results_run(bundle: str, picture: str) -> Callable[[], object]:
    run = partial(swin_deploy.load(bundle, threads=THREADS).results, np.load(picture))
    run()
    return run


def predict_run(bundle: str, folder: str) -> Callable[[], object]:
    arguments = ["-q", "predict", bundle, folder, "--output", "rows.jsonl", "--threads", str(THREADS)]
    return partial(swin_deploy.cli.main, arguments, standalone_mode=False)


def peak_mb() -> float:
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    assert peak
    return int(peak[1]) * 1024 / 1e6


def main(kind: str, *arguments: str) -> None:
    runs: dict[str, Callable[..., Any]] = {"run": model_run, "results": results_run, "predict": predict_run}
    run = runs[kind](*arguments)
    for line in sys.stdin:
        if line.strip() == "peak":
            print(peak_mb(), flush=True)
            continue
        start = time.perf_counter()
        with redirect_stdout(None):
            run()
        print(1e3 * (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
