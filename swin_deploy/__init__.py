"""Take a Swin Transformer checkpoint to a fast bundle, and prove that it still computes the model."""

import pkgutil

# In a checkout, `exporters` and `calibration` lie beside this folder; the installed copy supplies them.
__path__ = pkgutil.extend_path(__path__, __name__)

from swin_deploy.api import accelerate, build, export, load, verify
from swin_deploy.errors import GateError, InputError, SwinDeployError, UnavailableError
from swin_deploy.kernels import kernel_library_path
from swin_deploy.support import telemetry
from swin_deploy.version import VERSION as __version__

telemetry.turn_off_unless_chosen()

__all__ = [
    "GateError",
    "InputError",
    "SwinDeployError",
    "UnavailableError",
    "__version__",
    "accelerate",
    "build",
    "export",
    "kernel_library_path",
    "load",
    "verify",
]
