"""Faults to plant in a static Swin. Each takes the names of the steps to spoil."""

from dataclasses import replace

from swin_deploy.pipeline import export, graphs


def _with_windows(change):
    def plant(static, names):
        def spoil(block):
            return replace(block, windows=replace(block.windows, **change(block.windows)))

        stages = tuple(tuple(spoil(b) if b.name in names else b for b in blocks) for blocks in static.stages)
        return replace(static, stages=stages)

    return plant


def _transposed_bias(static, names):
    keys = [f"{name}.position_bias" for name in names]
    return replace(static, weights=static.weights | {key: static.weights[key].swapaxes(1, 2) for key in keys})


def _swapped_merge(static, names):
    """The same as joining the tokens in the other order."""
    weights = dict(static.weights)
    for name in names:
        joined = weights[f"{name}.reduction.weight"].shape[1]
        for key, array in static.weights.items():
            if key.startswith(name) and array.shape[-1] == joined:
                weights[key] = array.reshape(-1, 4, joined // 4)[:, [0, 2, 1, 3]].reshape(array.shape)
    return replace(static, weights=weights)


FAULTS = {
    "dropped mask": _with_windows(lambda windows: {"mask_value": 0.0}),
    "shift off by one": _with_windows(lambda windows: {"shift": (windows.shift[0], windows.shift[1] + 1)}),
    "transposed bias": _transposed_bias,
    "swapped merge order": _swapped_merge,
}


def targets(fault, static):
    """Every step that can have this fault."""
    if "merge" in fault:
        return [f"stage{i}.merge" for i in range(1, len(static.stages))]
    return [block.name for blocks in static.stages for block in blocks if block.windows.shifted or "bias" in fault]


def plant_in_shipped_graph(monkeypatch, fault, names):
    """The next export's FP32 graph is sound, and the one that it ships is not."""

    def write(job):
        def spoiled(layers):
            return job.write(lambda static: layers(FAULTS[fault](static, names)))

        faulty = graphs.write_graphs(replace(job, write=spoiled))
        return replace(faulty, fp32=graphs.write_graphs(job).fp32)

    monkeypatch.setattr(export, "write_graphs", write)
