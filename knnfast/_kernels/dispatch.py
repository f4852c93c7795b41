"""Runtime dispatch: `dense` is the fastest build of the dense kernels that this CPU supports."""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from knnfast._kernels import runtime

# KNNFAST_ISA allows the builds whose level is at most that of the instruction set it names.
_LEVEL_BY_INSTRUCTION_SET = frozendict(portable=0, neon=1, avx2=1, avx512=2)


def get_instruction_set(build: str) -> str:
    """Return the instruction set of a build name, such as "avx512" for "avx512_popcount"."""
    return build.partition("_")[0]


def get_available_builds() -> list[str]:
    """Return the builds that were compiled and that this CPU supports, slowest first."""
    return [
        build
        for build in runtime.get_supported_builds()
        if importlib.util.find_spec(f"knnfast._kernels.dense_{build}")
    ]


def _select_build() -> str:
    levels, builds = _LEVEL_BY_INSTRUCTION_SET, get_available_builds()
    if limit := os.environ.get("KNNFAST_ISA"):
        if limit not in levels:
            raise ValueError(f"KNNFAST_ISA must be one of {', '.join(levels)}, or unset; got {limit!r}")
        builds = [build for build in builds if levels[get_instruction_set(build)] <= levels[limit]]
    return builds[-1]


build = _select_build()
if TYPE_CHECKING:
    from knnfast._kernels import dense_portable as dense
else:
    dense = importlib.import_module(f"knnfast._kernels.dense_{build}")


@contextlib.contextmanager
def use_build(name: str) -> Iterator[None]:
    """Select another build for the whole process. An index works only under the build that created it."""
    global build, dense
    previous = build, dense
    build, dense = name, importlib.import_module(f"knnfast._kernels.dense_{name}")
    try:
        yield
    finally:
        build, dense = previous


__all__ = ["build", "dense", "get_available_builds", "get_instruction_set", "use_build"]
