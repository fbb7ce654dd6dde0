"""A bundle's source model as a contender."""

from __future__ import annotations

from swin_deploy.bundle.store import Bundle
from swin_deploy.errors import UnavailableError
from swin_deploy.making.parity.verify import reopened
from swin_deploy.measuring.timing.interleave import Timed, wall_clock
from swin_deploy.support.arrays import Array, Size


class EagerContender:
    """The eager model in FP32, on the GPU if the bundles are. Like them, it starts from and ends with host arrays."""

    def __init__(self, bundle: Bundle, on_gpu: bool, size: Size | None = None, source: str | None = None) -> None:
        model = reopened(bundle, source)
        import torch

        if on_gpu and not torch.cuda.is_available():
            raise UnavailableError("this build of torch cannot use the GPU")
        device = "cuda" if on_gpu else "cpu"
        self._reference = model.make_reference(size or bundle.manifest.signature.size, device)
        self._set_threads = torch.set_num_threads
        self._callers_threads = torch.get_num_threads()
        self.name = f"{self._reference.name}, {device.upper()}"

    def timed(self, pixel_values: Array, threads: int) -> Timed:
        self._set_threads(threads)
        return wall_clock(lambda: self._reference(pixel_values))

    def restore_threads(self) -> None:
        """PyTorch has one count for the whole process."""
        self._set_threads(self._callers_threads)
