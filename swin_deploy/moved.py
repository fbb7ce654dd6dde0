"""The earlier import paths of modules that have moved. Each gives the very same module, and only when asked for."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each earlier path and the module that it gives now, both under `swin_deploy`.
_MOVES = {
    "bundle.source": "bundle.provenance",
    "calibration.fallback": "calibration.search",
    "calibration.network": "calibration.calibrate",
    "calibration.ranges": "calibration.clipping",
    "checkpoint": "values.checkpoint",
    "cuts": "parts",
    "cuts.cut": "parts.base",
    "cuts.match": "parts.matching",
    "cuts.structure": "parts.block_reading",
    "cuts.survey": "tracing.survey",
    "dialects": "values.dialects",
    "doctor": "serving.doctor",
    "eager.network": "eager.module",
    "exporters.halves": "exporters.fp16_fused",
    "exporters.indices": "exporters.geometry.indices",
    "exporters.ranged": "exporters.geometry.dynamic",
    "exporters.rewrites": "tracing.rewrites",
    "exporters.splice": "model.assembly",
    "exporters.trace": "tracing.trace",
    "exporters.windows": "exporters.geometry.lowerings",
    "images.pixels": "images.inputs",
    "options": "values.options",
    "parity.admission": "parity.gate",
    "parity.blocks": "parity.layer_report",
    "parity.measures": "values.measures",
    "parity.network": "parity.compare",
    "parity.parts": "parity.block_check",
    "parity.pixels": "parity.transform_check",
    "parity.probes": "exporters.probes",
    "parity.rounding": "calibration.rounding",
    "parity.scoring": "parity.window_scores",
    "parity.source": "bundle.provenance",
    "parity.truth": "parity.class_folders",
    "parity.windows": "parity.block_check",
    "pipeline.memory": "model.memory",
    "pipeline.network": "loaders.module",
    "pipeline.widening": "calibration.search",
    "predict": "serving.predict",
    "progress": "support.progress",
    "rebuild": "pipeline.rebuild",
    "request": "pipeline.request",
    "results": "values.results",
    "runners.device": "gpu.device",
    "runners.flavours": "gpu.flavours",
    "runners.probes": "exporters.probes",
    "signature": "values.signature",
    "sources.network": "sources.modules",
    "sources.pixels": "sources.preprocessing",
    "spec": "values.spec",
    "static.ranges": "static.size_range",
    "textfiles": "support.textfiles",
    "triton": "serving.triton",
    "values.network": "values.whole_model",
}
_MODULES = {f"swin_deploy.{old}": f"swin_deploy.{new}" for old, new in _MOVES.items()}


class _Aliases(MetaPathFinder, Loader):
    """An import hook that answers for the earlier paths."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])


def forwarded(owner: str, **homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for its submodules that have moved and for the names that now live in `homes`."""

    def find(name: str) -> Any:
        if name in homes:
            return getattr(importlib.import_module(f"swin_deploy.{homes[name]}"), name)
        if f"{owner}.{name}" in _MODULES:
            return importlib.import_module(f"{owner}.{name}")
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")

    return find


sys.meta_path.insert(0, _Aliases())
