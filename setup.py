"""Compile the kernels. The dense and sparse kernels are each one Cython source, built per instruction set.

docs/development.md describes the two environment variables, KNNFAST_BUILDS and KNNFAST_CFLAGS.
"""

import os
import platform
import shlex
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

MSVC = sys.platform == "win32"
GNU_FLAGS = [
    "-O3",
    "-g0",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    # Contraction into fused multiply-adds would make distances depend on the instruction set.
    "-ffp-contract=off",
    # Otherwise GCC inlines the microkernels into their callers and spills registers. Clang ignores this flag.
    "-fno-inline-functions-called-once",
]
FLAGS = ["/O2", "/fp:precise"] if MSVC else GNU_FLAGS
EXTRA_FLAGS = shlex.split(os.environ.get("KNNFAST_CFLAGS", ""))
SANITIZED = any(flag.startswith("-fsanitize") for flag in EXTRA_FLAGS)
DIRECTIVES = {
    "boundscheck": SANITIZED,
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
    "cpow": True,
    "autotestdict": False,
    "auto_pickle": False,
}

if sys.platform == "darwin":  # a universal Python would compile each instruction set for both architectures
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")

# src/cpu.h checks for each of these features before a build is loaded.
AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mpopcnt"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
X86_BUILDS = {"avx2": AVX2, "avx512": AVX512, "avx512_popcount": [*AVX512, "-mavx512bitalg"]}


def get_build_flags() -> dict[str, list[str]]:
    """Return the compiler flags of each build for the target platform, by build name."""
    target = os.environ.get("ARCHFLAGS") or sysconfig.get_platform()
    builds: dict[str, list[str]] = {"portable": []}
    if target.endswith(("x86_64", "amd64")):
        for name, flags in X86_BUILDS.items():
            builds[name] = [f"/arch:{name.split('_')[0].upper()}"] if MSVC else flags
    elif target.endswith(("aarch64", "arm64")) and not MSVC:
        builds["neon"] = ["-march=armv8.2-a+dotprod"]
    return builds


def create_extension(source: Path, flags: list[str]) -> Extension:
    return Extension(
        f"knnfast._kernels.{source.stem}",
        [source.as_posix()],
        include_dirs=["src"],
        depends=[path.as_posix() for path in Path("src").rglob("*.*")],
        extra_compile_args=flags,
    )


def translate_to_c(source: Path) -> Path:
    build_directory = "build/checked" if SANITIZED else "build/cython"
    [extension] = cythonize(
        create_extension(source, []), build_dir=build_directory, compiler_directives=DIRECTIVES
    )
    return Path(extension.sources[0])


def write_build_wrapper(source: Path, build: str) -> Path:
    """Write a C file that compiles `source` for one instruction set, as the module `{source}_{build}`."""
    wrapper = source.with_stem(f"{source.stem}_{build}")
    if not wrapper.exists():
        wrapper.write_text(
            f"#define KNNFAST_{build.upper()}\n"
            f"#define PyInit_{source.stem} PyInit_{wrapper.stem}\n"
            f'#include "{source.name}"\n'
        )
    return wrapper


def create_extensions() -> Iterator[Extension]:
    flags = get_build_flags()
    dense_builds = os.environ.get("KNNFAST_BUILDS", "").split() or list(flags)
    sparse_builds = sorted({"avx2" if build.startswith("avx") else "portable" for build in dense_builds})
    for source in map(translate_to_c, sorted(Path("src").glob("*.pyx"))):
        if builds := {"dense": dense_builds, "sparse": sparse_builds}.get(source.stem):
            yield from (create_extension(write_build_wrapper(source, name), flags[name]) for name in builds)
        else:
            yield create_extension(source, [])


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.process_cpu_count()

    def can_link_openmp(self, compile_flags: list[str], link_flags: list[str]) -> bool:
        """Return True if a library that calls OpenMP compiles and links with the commands of the build."""
        with tempfile.TemporaryDirectory() as directory:
            source = Path(directory, "check.c")
            source.write_text("#include <omp.h>\nint count_threads(void) { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], directory, extra_postargs=compile_flags)
                # Unlike link_executable, this uses LDFLAGS.
                self.compiler.link_shared_lib(objects, "check", directory, extra_postargs=link_flags)
            except CompileError, LinkError:
                return False
        return True

    def detect_openmp_flags(self) -> tuple[list[str], list[str]]:
        """Return the compile flags and the link flags."""
        gnu, apple = (["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])
        for compile_flags, link_flags in [(["/openmp"], [])] if MSVC else [gnu, apple]:
            if self.can_link_openmp(compile_flags, link_flags):
                return compile_flags, link_flags
        warnings.warn("The compiler does not support OpenMP: knnfast will run on one thread.", stacklevel=1)
        return [], []

    def build_extensions(self) -> None:
        openmp_flags = self.detect_openmp_flags()
        for extension in self.extensions:
            # The other modules run their tasks through the runtime module.
            compile_flags, link_flags = openmp_flags if extension.name.endswith(".runtime") else ([], [])
            extension.extra_compile_args = [
                *FLAGS,
                *extension.extra_compile_args,
                *compile_flags,
                *EXTRA_FLAGS,
            ]
            extension.extra_link_args = [*link_flags, *EXTRA_FLAGS]
            if link_flags and sys.platform == "linux":
                extension.libraries = ["dl"]  # a separate library before glibc 2.34
        super().build_extensions()


setup(ext_modules=list(create_extensions()), cmdclass={"build_ext": BuildKernels})
