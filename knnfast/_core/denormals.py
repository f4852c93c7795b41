"""Makes results independent of the CPU's mode for denormal numbers."""

import functools
from collections.abc import Callable

from knnfast._kernels.runtime import get_flush_bits, set_flush_bits


def preserve_denormals[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` with gradual underflow, and then restore the calling thread's mode.

    Another library can make a thread flush denormal numbers to zero. That changes NumPy's conversions and
    comparisons too, so every public function or method that computes with floats has this decorator.
    """

    @functools.wraps(function)
    def call_with_denormals(*args: P.args, **kwargs: P.kwargs) -> R:
        if not (flush_bits := get_flush_bits()):
            return function(*args, **kwargs)
        try:
            set_flush_bits(0)
            return function(*args, **kwargs)
        finally:
            set_flush_bits(flush_bits)

    return call_with_denormals
