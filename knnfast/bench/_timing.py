"""Timers. The project's benchmarks also load this module in Python 3.14, without the rest of knnfast."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor


def time_call[T](function: Callable[..., T], *arguments: object) -> tuple[float, T]:
    """Return the wall time of `function(*arguments)` in seconds, and its output."""
    start = time.perf_counter()
    output = function(*arguments)
    return time.perf_counter() - start, output


def iter_runs(min_seconds: float, min_count: int = 1, max_seconds: float = math.inf) -> Iterator[float]:
    """Iterate until both `min_count` runs and `min_seconds` have passed, and yield the completed fraction.

    There is at least one run, and no other starts after `max_seconds`.
    """
    start, run_count, elapsed = time.perf_counter(), 0, 0.0
    while run_count == 0 or elapsed < (max_seconds if run_count < min_count else min_seconds):
        yield min(run_count / min_count, elapsed / min_seconds)
        run_count, elapsed = run_count + 1, time.perf_counter() - start


def measure_latencies(
    function: Callable[..., object],
    arguments: Sequence[object],
    caller_count: int,
    seconds: float,
    min_count: int = 1,
) -> list[float]:
    """Return the time of each `function(argument)` while `caller_count` threads call it for `seconds`."""
    barrier = threading.Barrier(caller_count)

    def run_caller(caller_index: int) -> list[float]:
        barrier.wait()
        offset = caller_index * len(arguments) // caller_count
        return [
            time_call(function, arguments[index % len(arguments)])[0]
            for index, _ in enumerate(iter_runs(seconds, min_count), offset)
        ]

    with ThreadPoolExecutor(caller_count) as executor:
        try:
            others = executor.map(run_caller, range(1, caller_count))
            return run_caller(0) + [latency for latencies in others for latency in latencies]
        except BaseException:
            barrier.abort()  # a thread that could not start must not block the others
            raise
