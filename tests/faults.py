"""Faults to plant in a model's parts. Each gives a part that is written wrongly."""

from dataclasses import dataclass, replace

from swin_deploy.making.parts.kinds.block import Block
from swin_deploy.making.pipeline import export, graphs


def _with_windows(block, **changes):
    return replace(block, rules=replace(block.rules, windows=replace(block.rules.windows, **changes)))


def _shifted_further(block):
    down, across = block.rules.windows.shift
    return _with_windows(block, shift=(down, across + 1))


@dataclass(frozen=True, eq=False)
class _TransposedBias(Block):
    def folded_weights(self):
        folded = super().folded_weights()
        return folded | {"position_bias": folded["position_bias"].swapaxes(1, 2)}


def _swapped_merge(merge):
    """The same as joining the tokens in the other order."""
    joined = 4 * merge.widths[0]
    swapped = {
        key: array.reshape(-1, 4, joined // 4)[:, [0, 2, 1, 3]].reshape(array.shape)
        for key, array in merge.weights.items()
        if array.shape[-1] == joined
    }
    return replace(merge, weights=merge.weights | swapped)


FAULTS = {
    "dropped mask": lambda block: _with_windows(block, mask_value=0.0),
    "shift off by one": _shifted_further,
    "transposed bias": lambda block: _TransposedBias(block.name, block.weights, block.grid, block.rules),
    "swapped merge order": _swapped_merge,
}


def targets(fault, model):
    """The name of every part that can have this fault."""
    if "merge" in fault:
        return [part.name for part in model.submodules if part.kind == "merge"]
    blocks = [part for part in model.submodules if part.kind == "block"]
    return [block.name for block in blocks if block.windows_on(block.grid).shifted or "bias" in fault]


def spoiled(model, fault, names):
    return replace(
        model, submodules=tuple(FAULTS[fault](part) if part.name in names else part for part in model.submodules)
    )


def plant_in_every_graph(monkeypatch, fault, names):
    """The next export writes the fault into its FP32 graph and into the one that it ships."""
    monkeypatch.setattr(
        export, "write_graphs", lambda model, *others: graphs.write_graphs(spoiled(model, fault, names), *others)
    )


def plant_in_shipped_graph(monkeypatch, fault, names):
    """The next export's FP32 graph is sound, and the one that it ships is not."""
    write_graph = graphs.write_graph

    def write_graphs(model, request, images):
        sound = graphs.write_graphs(model, request, images).fp32
        with monkeypatch.context() as patch:
            patch.setattr(graphs, "write_graph", lambda model, style: write_graph(spoiled(model, fault, names), style))
            return replace(graphs.write_graphs(model, request, images), fp32=sound)

    monkeypatch.setattr(export, "write_graphs", write_graphs)
