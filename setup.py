"""Builds the fused-kernel library. Everything else about the package is in setup.cfg."""

import os
import platform
import runpy
import subprocess
import sys
import tempfile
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
# More flags for the isa_*.cpp files, which take nearly all of the time to compile.
EXTRA = os.environ.get("SWIN_DEPLOY_ISA_FLAGS", "").split()
# Unless this is set, a failed build does not stop the installation, and bundles run in standard operators.
REQUIRED = bool(os.environ.get("SWIN_DEPLOY_REQUIRE_KERNELS"))
AVX512 = ["-mavx512f", "-mavx512bw", "-mfma"]
# The default tuning keeps spare pointers in vector registers, where they wait behind a tile's products, on AMD too.
AVX512 += ["-mtune=icelake-server"]
# GCC 12 reports the deliberately undefined vectors inside its own AVX-512 intrinsics.
AVX512 += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]
ISA_FLAGS = {
    "isa_avx2.cpp": ["-mavx2", "-mfma"],
    "isa_avx_vnni.cpp": ["-mavx2", "-mfma", "-mavxvnni"],
    "isa_avx512.cpp": AVX512,
    "isa_avx512_vnni.cpp": [*AVX512, "-mavx512vnni"],
    "isa_amx.cpp": [*AVX512, "-mavx512vnni"],
    "resample.cpp": ["-mavx2"],
    "blend.cpp": ["-mavx2", "-mfma"],
    "winners.cpp": ["-mavx2", "-mfma"],
}
# Some toolchains that can build the other instruction sets cannot build these. Each probe uses one instruction.
PROBES = {
    "isa_avx_vnni.cpp": "#include <immintrin.h>\n__m256i probe(__m256i x) { return _mm256_dpbusd_epi32(x, x, x); }",
    "isa_amx.cpp": 'void probe() { asm volatile("tdpbusd %tmm2, %tmm1, %tmm0"); }',
}
# With this flag, one of those files compiles to an empty table of kernels, which dispatch.cpp skips.
LEAVE_OUT = "-DSWIN_LEAVE_OUT"


def sources_for(machine: str) -> list[Path]:
    """The files to compile. Those in ISA_FLAGS are for x86-64 only."""
    return sorted(path for path in SOURCES.glob("*.cpp") if machine == "x86_64" or path.name not in ISA_FLAGS)


def can_build(compiler: list[str], name: str) -> bool:
    """Whether both the compiler and its assembler accept the instructions of this source file.

    The two can differ: RHEL 9 pairs a GCC that knows AVX-VNNI with an assembler that does not.
    """
    if name not in PROBES:
        return True
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text(PROBES[name])
        # Link-time optimisation would put off the assembler until the link.
        command = [*compiler, *ISA_FLAGS[name], "-fno-lto", "-c", source, "-o", source.with_suffix(".o")]
        try:
            return subprocess.run(command, capture_output=True).returncode == 0
        except OSError:  # There is no compiler, which the build itself will report.
            return False


class BuildKernels(build_ext):
    """The build step that compiles each instruction set with its own flags, into a library that does not use Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        runpy.run_path(str(CONTRACT))["write_header"](Path(self.build_temp))
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            objects = list(threads.map(self._compile, extension.sources))
        self.compiler.link_shared_object(objects, self.get_ext_fullpath(extension.name), target_lang="c++")

    def _compile(self, source: str) -> str:
        name = Path(source).name
        flags = list(FLAGS)
        if can_build(self.compiler.compiler_so_cxx, name):
            flags += ISA_FLAGS.get(name, [])
        else:
            self.warn(f"The compiler or assembler is too old for {name}, so that instruction set is left out.")
            flags.append(LEAVE_OUT)
        if REQUIRED:
            flags.append("-Werror")
        if name.startswith("isa_"):
            flags += EXTRA
        return self.compiler.compile([source], self.build_temp, include_dirs=[self.build_temp], extra_postargs=flags)[0]


class AnyPythonWheel(bdist_wheel):
    """A wheel for every Python version, which is possible because the library does not use Python."""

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
