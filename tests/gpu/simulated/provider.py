"""ONNX Runtime's CUDA provider, as a session on the CPU whose outputs pass through the simulated GPU."""

import onnxruntime

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
RealSession = onnxruntime.InferenceSession


def cuda_provider(gpu):
    """The members of the onnxruntime module to replace."""

    class CudaSession(RealSession):
        def get_providers(self):
            # Where CUDA's libraries do not load, ONNX Runtime goes on with the CPU.
            return [CPU] if "CUDA provider" in gpu.refused else [CUDA, CPU]

        def run(self, *arguments):
            gpu.counts["provider runs"] += 1
            return list(map(gpu.distort, super().run(*arguments)))

    def open_session(model, sess_options=None, providers=(CPU,), **keywords):
        if CUDA not in str(providers):
            return RealSession(model, sess_options, providers, **keywords)
        if not gpu.present:
            raise RuntimeError("CUDA failure 100: no CUDA-capable device is detected")
        gpu.require(dict(providers)[CUDA] == {"use_tf32": "0"}, "TF32 is on")
        return CudaSession(model, sess_options, [CPU], **keywords)

    return {"InferenceSession": open_session, "get_available_providers": lambda: [CUDA, CPU], "preload_dlls": tuple}
