"""A strict simulated GPU, beneath our code: it takes the calls of cuda-bindings, pycuda and TensorRT.

It keeps memory on the host, computes with ONNX Runtime on the CPU, and does its work only when a stream is
synchronised. It shows that our calls are in order. It says nothing of a real GPU's results or speed.
"""

import sys

import onnxruntime
from cuda.bindings import runtime

from tests.gpu.simulated.bindings import Bindings
from tests.gpu.simulated.machine import Gpu
from tests.gpu.simulated.provider import cuda_provider
from tests.gpu.simulated.pycuda import pycuda_modules
from tests.gpu.simulated.tensorrt import tensorrt_modules


def install(patch):
    """Put a new simulated GPU under the libraries, with a pytest.MonkeyPatch. Their enums and parser stay real."""
    gpu = Gpu()
    bindings = Bindings(gpu)
    for name in Bindings.functions():
        patch.setattr(runtime, name, getattr(bindings, name))
    for name, module in (pycuda_modules(gpu) | tensorrt_modules(gpu)).items():
        patch.setitem(sys.modules, name, module)
    for name, value in cuda_provider(gpu).items():
        patch.setattr(onnxruntime, name, value)
    return gpu
