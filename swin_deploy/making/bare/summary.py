"""What `inspect` shows of a checkpoint."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from swin_deploy.bundle.sizes import SizeRange
from swin_deploy.making.swin.checkpoint import Checkpoint
from swin_deploy.making.swin.runnable_sizes import checked_windows
from swin_deploy.making.swin.size_range import check_range, needed_multiple, stepped, trial_sizes
from swin_deploy.making.swin.spec import stage_name
from swin_deploy.support.arrays import Size


def summarise(checkpoint: Checkpoint, size: Size | SizeRange) -> dict[str, Any]:
    """Architecture, cost and guesses. MACs count the multiplies of convolution and matrix products."""
    spec = checkpoint.spec
    if isinstance(size, SizeRange):
        size = stepped(size, needed_multiple(spec))
        check_range(spec, checkpoint.weights, size)
        return summarise(checkpoint, size.opt) | {"sizes": {"range": str(size), "trials": trial_sizes(spec, size)}}
    macs = spec.classes * spec.stages[-1].width
    stages = []
    for i, (_, windows) in enumerate(checked_windows(spec, checkpoint.weights, size)):
        stage = spec.stages[i]
        tokens = windows.grid[0] * windows.grid[1]
        slots = windows.count * windows.area
        macs += tokens * stage.width * (2 * stage.width if i else spec.channels * spec.patch**2)
        attention = slots * stage.width * (4 * stage.width + 2 * windows.area)
        macs += stage.depth * (attention + 2 * tokens * stage.width * stage.hidden)
        stages.append(
            {
                "name": stage_name(i),
                "shape": [stage.width, *windows.grid],
                "depth": stage.depth,
                "heads": stage.heads,
                "window": list(windows.window),
                "shift": list(windows.shift),
                "padded": list(windows.padded_grid),
                "pretrained_window": stage.pretrained_window,
                "output_norm": f"{stage_name(i)}.norm.weight" in checkpoint.weights,
            }
        )
    # OpenMMLab's last norm appears under two names.
    distinct = {id(array): array.size for array in checkpoint.weights.values()}
    return {
        "source": checkpoint.name,
        "version": spec.version,
        "dialect": spec.dialect.name,
        "size": list(size),
        "channels": spec.channels,
        "patch": spec.patch,
        "classes": spec.classes,
        "parameters": sum(distinct.values()),
        "macs": macs,
        "absolute_position": "position" in checkpoint.weights,
        "preprocessing": asdict(spec.preprocessing),
        "stages": stages,
        "guesses": list(checkpoint.guesses),
        "left_out": list(checkpoint.left_out),
        "task": spec.task,
        "pooling": spec.pooling,
        "neck": spec.neck,
        "no_logits": checkpoint.head_problem and str(checkpoint.head_problem),
    }
