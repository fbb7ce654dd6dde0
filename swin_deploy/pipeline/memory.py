"""How much memory an export needs, known before it starts.

A block's position bias and masks grow with the fourth power of the window, so a tiny model can make a huge graph.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from swin_deploy.errors import InputError
from swin_deploy.exporters.graph import check_fits_one_file
from swin_deploy.static.model import checked_windows
from swin_deploy.support.progress import log
from swin_deploy.values.checkpoint import Checkpoint
from swin_deploy.values.spec import Size

# Fitted to measured exports and then rounded down, so that what could succeed is not refused.
_LIBRARIES, _GRAPH_COPIES, _SCORE_COPIES, _STREAM_COPIES = 0.6e9, 5, 3, 30
_NOTABLE = 2e9


def check_memory(checkpoint: Checkpoint, size: Size) -> None:
    """Refuse an export that cannot fit this machine, and announce a large one."""
    spec = checkpoint.spec
    stages = list(zip(spec.stages, (odd for _, odd in checked_windows(spec, checkpoint.weights, size)), strict=True))
    tables = sum(4 * stage.depth * stage.heads * windows.area**2 for stage, windows in stages)
    graph = tables + sum(array.nbytes for array in checkpoint.weights.values())
    check_fits_one_file(graph)
    scores = max(4 * windows.count * stage.heads * windows.area**2 for stage, windows in stages)
    stream = max(4 * windows.count * windows.area * stage.width for stage, windows in stages)
    needed = _LIBRARIES + _GRAPH_COPIES * graph + _SCORE_COPIES * scores + _STREAM_COPIES * stream
    estimate = f"This export needs at least {needed / 1e9:.1f} GB of memory, for a graph of {graph / 1e9:.2f} GB"
    if needed > (limit := _memory_limit()):
        raise InputError(f"{estimate}, and there are {limit / 1e9:.1f} GB. Use a smaller --window or --size.")
    if needed > _NOTABLE:
        log.warning("%s.", estimate)


def _memory_limit() -> float:
    """The least of the machine's memory, the container's and the process's."""
    limits = [float("inf")]
    with suppress(AttributeError, ImportError, ValueError):  # Windows has neither.
        import resource

        limits += [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limit for limit in limits if limit > 0)
