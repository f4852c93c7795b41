import math

import pytest

from knnfast._core import threads
from knnfast._kernels import runtime


@pytest.fixture
def many_cores(monkeypatch):
    """Simulate a machine with 64 cores and no CPU quota."""
    monkeypatch.setattr(runtime, "get_openmp_thread_limit", lambda: 64)
    monkeypatch.setattr(threads, "CPU_COUNT", 64)
    monkeypatch.setattr(threads, "get_cpu_quota", lambda: math.inf)
