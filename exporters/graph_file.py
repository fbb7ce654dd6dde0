"""A graph that waits on disk for its turn, so that its weights take no memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from swin_deploy.exporters.probes import add_probes
from swin_deploy.support.scratch import Scratch
from swin_deploy.support.spool import in_temporary_folder

# ONNX Runtime reads a shape or a list of axes only from the graph's own file.
_LEAST_EXTERNAL_BYTES = 2**14


class GraphFile:
    """A graph's file, and edited copies of it. What it writes lasts as long as this object."""

    def __init__(self, graph: ir.Model | Path) -> None:
        self._folder = Scratch()
        self._copies: dict[tuple[tuple[str, ...], bool], Path] = {}
        self._numbers = itertools.count()
        if isinstance(graph, Path):
            self.path = graph
        else:  # The weights get a file of their own, which every copy shares.
            self.path = self._folder.path / "graph.onnx"
            with in_temporary_folder():
                ir.save(graph, self.path, external_data="weights", size_threshold_bytes=_LEAST_EXTERNAL_BYTES)

    def load_model(self) -> onnx.ModelProto:
        """The graph to edit, with no weights from their own file."""
        return onnx.load(self.path, load_external_data=False)

    def edited(self, content: bytes) -> Path:
        """Write an edited copy of `load_model` where it finds the weights."""
        copy = self._folder.path / f"edited-{next(self._numbers)}.onnx"
        with in_temporary_folder():
            copy.write_bytes(content)
        return copy

    def with_probes(self, names: Sequence[str], any_batch: bool) -> Path:
        """A file that holds what `probed` gives."""
        key = (tuple(names), any_batch)
        if key not in self._copies:
            model = self.load_model()
            add_probes(model.graph, names, any_batch)
            self._copies[key] = self.edited(model.SerializeToString())
        return self._copies[key]
