"""What surrounds the submodules of a user's module: all the rest of its forward pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch import Tensor

from swin_deploy.bundle.signature import INPUT_NAME
from swin_deploy.making.model.model import ComputeSubmodule, Frame, Surroundings
from swin_deploy.making.parts.from_module.sites import Site, as_map, first_tensor, grid_of
from swin_deploy.making.parts.from_module.submodule import Submodule
from swin_deploy.making.whole.eager.forward import ForwardPass, Stop, SubmoduleCall, intercept
from swin_deploy.making.whole.tracing.framing import input_name
from swin_deploy.making.whole.tracing.sharing import sharing_weights


class TracedSurroundings(Surroundings):
    """A module and the trace of it. `make_frame` is called only when that is needed."""

    traced = True

    def __init__(
        self,
        forward: ForwardPass,
        submodules: dict[str, Submodule],
        sites: dict[str, Site],
        make_frame: Callable[[], Frame],
    ) -> None:
        self._forward = forward
        self._submodules = submodules
        self._sites = sites
        self._make_frame = make_frame

    @cached_property
    def frame(self) -> Frame:
        frame = self._make_frame()
        del self._make_frame  # It holds the tensors of the traced run.
        with self._forward.borrowed.lent() as module:
            return sharing_weights(frame, module)

    def value_names(self, submodule: Submodule) -> tuple[str | None, str]:
        return input_name(submodule.name), f"{submodule.name}/output"

    def run(self, image: Tensor, compute: ComputeSubmodule) -> dict[str, Tensor]:
        def stand_in(call: SubmoduleCall) -> Any:
            x = first_tensor(call.arguments)
            if call.name not in self._submodules or x is None:
                return call.run()
            submodule = self._submodules[call.name]
            site = self._sites[call.name]
            y = compute(submodule, as_map(x, site.takes, grid_of(x, site.takes, call.module, call.arguments)))
            # The model may write into the result, which `compute` may have kept.
            return site.result(y.flatten(1, 2).clone(), tuple(y.shape[1:3]), submodule.widths[1])

        with self._forward.borrowed.lent() as module:
            intercept(module, {self._sites[name].path for name in self._submodules}, stand_in)
            inputs = self._forward.inputs(image.detach().numpy()) | {INPUT_NAME: image.clone()}
            outputs = self._forward.call(module, inputs)
            return {name: outputs[name] for name in self._forward.signature.outputs}

    def run_for_tuning(self, image: Tensor, compute: ComputeSubmodule) -> dict[str, Tensor]:
        """The last map of each shape that the submodules make, which is what a neck or a decoder usually reads.

        The model's own outputs would cost a run of the rest for each trial, and may jump where a near tie tips.
        """
        maps = {}

        def compute_and_keep(submodule: Submodule, x: Tensor) -> Tensor:
            y = compute(submodule, x)
            maps[str(tuple(y.shape))] = y
            return y

        # An input that the batch shares may fit only the batch that the model was exported for.
        rows = self._forward.signature.least_rows if self._forward.examples else 1
        self.run_submodules(image.expand(rows, *image.shape[1:]), compute_and_keep)
        return maps

    def run_submodules(self, image: Tensor, compute: ComputeSubmodule) -> None:
        last = next(reversed(self._submodules.values()))

        def compute_or_stop(submodule: Submodule, x: Tensor) -> Tensor:
            y = compute(submodule, x)
            if submodule is last:
                raise Stop
            return y

        with suppress(Stop):
            self.run(image, compute_or_stop)
