"""Builds the fused-kernel library. Everything else about the package is in setup.cfg."""

import os
import platform
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(os.path.relpath(Path(__file__).parent))
SOURCES = ROOT / "swin_deploy/kernels/src"
CONTRACT = SOURCES.with_name("contract.py")
# Contraction is off so that every tile shape rounds alike; the kernels write each FMA themselves.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wall", "-Wextra"]
# More flags for the algorithms, which take nearly all of the time to compile.
EXTRA = os.environ.get("SWIN_DEPLOY_ISA_FLAGS", "").split()
# Normally the installation goes on without a compiler, and the standard operators run.
REQUIRED = bool(os.environ.get("SWIN_DEPLOY_REQUIRE_KERNELS"))
# GCC 12 reports the deliberately undefined vectors inside its own AVX-512 intrinsics.
AVX512 = ["-mavx512f", "-mavx512bw", "-mfma", "-Wno-uninitialized", "-Wno-maybe-uninitialized"]
ISA_FLAGS = {
    "isa_avx2.cpp": ["-mavx2", "-mfma"],
    "isa_avx_vnni.cpp": ["-mavx2", "-mfma", "-mavxvnni"],
    "isa_avx512.cpp": AVX512,
    "isa_avx512_vnni.cpp": [*AVX512, "-mavx512vnni"],
    "isa_amx.cpp": [*AVX512, "-mavx512vnni"],
}


def sources_for(machine: str) -> list[Path]:
    """Every instruction set with flags of its own is one of x86's."""
    return sorted(path for path in SOURCES.glob("*.cpp") if machine == "x86_64" or path.name not in ISA_FLAGS)


class BuildKernels(build_ext):
    """Compiles each instruction set with its own flags, into a library that does not use Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        runpy.run_path(str(CONTRACT))["write_header"](Path(self.build_temp))

        try:  # GCC knows AVX-VNNI from version 11.
            subprocess.run(
                [*self.compiler.compiler_so, "-mavxvnni", "-E", "-xc++", os.devnull], capture_output=True, check=True
            )
            unknown = []
        except (OSError, subprocess.CalledProcessError):
            unknown = ["-mavxvnni"]

        def compile_one(source: str) -> str:
            flags = FLAGS + ISA_FLAGS.get(Path(source).name, []) + ["-Werror"] * REQUIRED
            flags = [flag for flag in flags if flag not in unknown] + EXTRA * Path(source).name.startswith("isa_")
            return self.compiler.compile(
                [source], self.build_temp, include_dirs=[self.build_temp], extra_postargs=flags
            )[0]

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            objects = list(threads.map(compile_one, extension.sources))
        self.compiler.link_shared_object(objects, self.get_ext_fullpath(extension.name), target_lang="c++")


class AnyPythonWheel(bdist_wheel):
    """One wheel serves every Python, since the library does not use it."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


KERNELS = Extension(
    "swin_deploy.kernels.libswin_deploy_kernels",
    list(map(str, sources_for(platform.machine()))),
    depends=sorted(map(str, [CONTRACT, *SOURCES.glob("*.h")])),
    optional=not REQUIRED,
)
SUPPORTED = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")

BUILD = {
    "ext_modules": [KERNELS] if SUPPORTED else [],
    "cmdclass": {"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
}

if __name__ == "__main__":  # server/setup.py and the tests read the names above.
    setup(**BUILD)
