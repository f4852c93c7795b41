"""KeyboardInterrupt during a search or a fit."""

import copy
import functools
import sys

import numpy as np
import pytest
from numpy.testing import assert_equal
from scipy import sparse
from support.processes import run_python
from support.runtime_cases import QUERIES, SCRIPT_PRELUDE, X, requires_linux

from knnfast import KNeighborsClassifier

# Each search compares at least 9e10 pairs of rows, so a kernel that does not stop exceeds the timeout.
SLOW_INDEX_SCRIPTS = {
    "dense": """
        rows = np.random.default_rng(0).random((1_000_000, 24), np.float32)
        index = knnfast.Index(rows, p=1.5, algorithm="scan")
        """,
    "sparse": """
        from scipy import sparse

        # The distance bounds overflow at this magnitude, so every pair needs an exact distance.
        rows = sparse.csr_array(np.random.default_rng(0).random((300_000, 4)) * 1e200)
        index = knnfast.Index(rows)
        """,
}


INTERRUPT_PRELUDE = """
import signal
import traceback
import pytest

def assert_kernel_stops(function, *args, **kwargs):
    call_sites = []

    def interrupt_long_call(signal_number, frame):
        # Pending signals coalesce, so the handler runs repeatedly during one call only if that call
        # checks for signals. This prevents an interrupt in the Python code that precedes the kernel.
        call_sites.append((frame, frame.f_lasti))
        if call_sites[-10:].count(call_sites[-1]) == 10:
            signal.setitimer(signal.ITIMER_PROF, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGPROF, interrupt_long_call)
    signal.setitimer(signal.ITIMER_PROF, 0.05, 0.05)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        function(*args, **kwargs)
    stack = traceback.extract_tb(interrupt.tb)
    assert any(entry.filename.endswith((".pyx", ".pxi")) for entry in stack), stack
"""


@requires_linux
@pytest.mark.parametrize("index_script", SLOW_INDEX_SCRIPTS.values(), ids=list(SLOW_INDEX_SCRIPTS))
def test_search_kernel_handles_signals_and_stops(index_script):
    run_python(
        SCRIPT_PRELUDE,
        INTERRUPT_PRELUDE,
        index_script,
        """
        index.query(rows[:1], 1)  # Builds the search structure.
        # The size check searches a sample, which could end just as the interrupt arrives.
        type(index._store.backend)._check_radius_result_size = lambda *arguments: None
        assert_kernel_stops(index.query, None, 1)
        assert_kernel_stops(index.query_radius, None, 1)
        check_parallel_search()
        """,
    )


@requires_linux
def test_kernel_handles_signals_within_a_single_task():
    run_python(
        SCRIPT_PRELUDE,
        INTERRUPT_PRELUDE,
        """
        # Each call is one task with at least 2e8 calls of pow. The second spends them on re-ranking.
        rows = np.random.default_rng(0).random((512, 1000))
        assert_kernel_stops(knnfast.pairwise_distances, rows[:128], np.tile(rows, (4, 1)), p=1.5, n_jobs=1)
        index = knnfast.Index(np.tile(rows.astype(np.float32), (16, 1)), p=1.5, algorithm="scan", n_jobs=1)
        assert_kernel_stops(index.query, rows[:32], len(index))
        """,
    )


def run_and_count_calls(function, interrupt_at=None):
    """Call `function`, and return how many calls it made to Python functions of knnfast.

    Raise KeyboardInterrupt on entry to call number `interrupt_at`, counted from 1.
    """
    call_count = 0

    def count_call(frame, event, _):
        nonlocal call_count
        if event == "call" and frame.f_globals.get("__name__", "").startswith("knnfast"):
            call_count += 1
            if call_count == interrupt_at:
                raise KeyboardInterrupt

    sys.setprofile(count_call)
    try:
        function()
    finally:
        sys.setprofile(None)
    return call_count


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("scale", [None, "minmax"])
def test_interrupted_fit_preserves_the_fitted_state(container, method, scale):
    model = KNeighborsClassifier(scale=scale).fit(container(X[:300]), X[:300, 0] > 0)
    expected = model.predict_proba(QUERIES)
    new_rows, new_labels = container(2 * QUERIES), QUERIES[:, 0] < 0
    call_count = run_and_count_calls(
        functools.partial(getattr(copy.deepcopy(model), method), new_rows, new_labels)
    )
    refit = functools.partial(getattr(model, method), new_rows, new_labels)
    # Sample about 15 interrupt points. The last few calls can follow the assignment of the new state.
    for call_number in range(1, call_count - 3, max(call_count // 15, 1)):
        with pytest.raises(KeyboardInterrupt):
            run_and_count_calls(refit, interrupt_at=call_number)
        assert_equal(model.predict_proba(QUERIES), expected)
