"""Builds the native kernels, once for each set of vector instructions. The rest is in pyproject.toml.

On Windows they are built by Zig's Clang, since Microsoft's compiler lacks portable vectors. `CAPSBENCH_TARGET`, such
as `aarch64-macos`, has Zig build them for another system.
"""

import hashlib
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = sorted(Path("capsbench/kernels/c").glob("*.[ch]"))
MACHINE = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine().lower())
TARGET = os.environ.get("CAPSBENCH_TARGET") or (f"{MACHINE}-windows" if sys.platform == "win32" else None)
X86 = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mfma"]}
ZIG_CPUS = {"baseline": "baseline", "avx2": "x86_64_v3", "avx512": "x86_64_v4"}
INSTRUCTIONS: dict[str, list[str]] = {"baseline": [], **(X86 if (TARGET or MACHINE).startswith("x86_64") else {})}
FLAGS = ["-O2", "-g0", "-std=gnu11", "-ffp-contract=fast", "-Wno-unused-function"]
# A library is named for its sources, so that one left from an earlier checkout is never loaded.
VERSION = hashlib.sha256(b"".join(file.read_bytes() for file in SOURCES)).hexdigest()[:8]


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if TARGET:
            return self.build_with_zig(extension, TARGET)
        flags = extension.extra_compile_args
        # On Linux, OpenMP's threads are PyTorch's own. On a Mac, a second OpenMP would load beside PyTorch's.
        with suppress(CCompilerError):
            if sys.platform == "linux":
                extension.extra_compile_args, extension.extra_link_args = [*flags, "-fopenmp"], ["-fopenmp"]
                return super().build_extension(extension)
        extension.extra_compile_args, extension.extra_link_args = flags, ["-pthread"]
        return super().build_extension(extension)

    def build_with_zig(self, extension: Extension, target: str) -> None:
        """All are linked for the plainest processor, since Zig builds its C library anew for each."""
        library, zig = (
            Path(self.get_ext_fullpath(extension.name)),
            [sys.executable, "-m", "ziglang", "cc", "-target", target],
        )
        objects = {str(source): str(Path(self.build_temp, f"{Path(source).stem}.o")) for source in extension.sources}
        for folder in (library.parent, Path(self.build_temp)):
            folder.mkdir(parents=True, exist_ok=True)
        for source, built in objects.items():
            self.spawn([*zig, f"-mcpu={ZIG_CPUS[library.name.partition('_')[0]]}", *FLAGS, "-c", source, "-o", built])
        self.spawn([*zig, "-O2", "-s", "-shared", *objects.values(), "-o", str(library)])
        for import_library in library.parent.glob("*.lib"):
            import_library.unlink()


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"capsbench.kernels.c.{name}_{VERSION}",
            sources=[file.as_posix() for file in SOURCES if file.suffix == ".c"],
            depends=[file.as_posix() for file in SOURCES],
            extra_compile_args=[*FLAGS, *flags],
            optional=True,  # without a compiler, PyTorch serves
        )
        for name, flags in INSTRUCTIONS.items()
    ],
)
