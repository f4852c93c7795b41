"""The backoff to one thread when other processes occupy the cores. The timings are simulated."""

import math
import time

import pytest
from support.processes import run_python
from support.runtime_cases import requires_openmp

from knnfast._core import threads
from knnfast._kernels import runtime


def test_backoff_doubles_while_stalls_recur_and_resets_after_normal_runs():
    run_python(
        """
        from knnfast._kernels import runtime

        def record_stall():
            runtime.record_team_timing(100, elapsed_seconds=1 / 32, task_seconds=1 / 64)
            return runtime.get_backoff_end() - 100

        runtime.record_team_timing(100, elapsed_seconds=0.001, task_seconds=0.002)
        assert runtime.get_backoff_end() == 0
        assert [64 * record_stall() for _ in range(8)] == [1, 2, 4, 8, 16, 32, 64, 64]
        runtime.record_team_timing(100, elapsed_seconds=0.5, task_seconds=1)
        assert 64 * record_stall() == 1
        """
    )


@requires_openmp
@pytest.mark.parametrize(
    ("remaining_seconds", "n_jobs", "cycles", "expected"),
    [
        (math.inf, None, 10**7, 1),
        (math.inf, -1, 10**7, 1),
        (math.inf, 8, 10**7, 8),
        (math.inf, None, 10**9, 64),
        (-1, None, 10**7, 64),
    ],
)
def test_backoff_limits_only_short_jobs_with_an_automatic_thread_count(
    remaining_seconds, n_jobs, cycles, expected, monkeypatch, many_cores
):
    backoff_end = time.monotonic() + remaining_seconds
    monkeypatch.setattr(runtime, "get_backoff_end", lambda: backoff_end)
    assert threads.get_thread_count(n_jobs, cycles) == expected
