"""Describes the build that is in use."""

from typing import TypedDict

import knnfast
from knnfast._core.threads import get_thread_count
from knnfast._kernels import dispatch, runtime


class BuildInfo(TypedDict):
    version: str
    isa: str
    threads: int
    openmp: str | None


def info() -> BuildInfo:
    """Describe the version, instruction set and threading that knnfast uses in this process.

    Returns
    -------
    info : dict
        A dict with these keys:

        - ``"version"``: the version of knnfast.
        - ``"isa"``: the instruction set of the kernels, "portable", "avx2", "avx512" or "neon".
        - ``"threads"``: the number of threads that ``n_jobs=None`` uses for a large job.
        - ``"openmp"``: the name of the OpenMP runtime, or None if knnfast was built without one.

    Examples
    --------
    >>> import knnfast
    >>> sorted(knnfast.info())
    ['isa', 'openmp', 'threads', 'version']
    """
    return {
        "version": knnfast.__version__,
        "isa": dispatch.get_instruction_set(dispatch.build),
        "threads": get_thread_count(None),
        "openmp": runtime.get_openmp_runtime(),
    }
