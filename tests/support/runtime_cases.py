"""The dataset, the expected result and the marks that the tests in tests/runtime share."""

import sys

import numpy as np
import pytest
from scipy import sparse

from knnfast import Index
from knnfast._core.planner.strategies import STRATEGY_NAMES
from knnfast._kernels import runtime

X, QUERIES = np.split(np.random.default_rng(0).normal(size=(3200, 32)).round(1), [3000])
EXPECTED_NEIGHBORS = Index(X, n_jobs=1).query(QUERIES, 5)

# Defines the same dataset in a subprocess, and a function that checks a multithreaded search on it.
SCRIPT_PRELUDE = f"""
import numpy as np
import knnfast
from numpy.testing import assert_equal

X, QUERIES = np.split(np.random.default_rng(0).normal(size=(3200, 32)).round(1), [3000])

def check_parallel_search():
    _, indices = knnfast.Index(X, n_jobs=2).query(QUERIES, 5)
    assert indices.tolist() == {EXPECTED_NEIGHBORS[1].tolist()}
"""

parametrize_strategy = pytest.mark.parametrize("strategy", ["auto", *STRATEGY_NAMES, "sparse"])
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals or /proc")
requires_openmp = pytest.mark.skipif(runtime.get_openmp_runtime() is None, reason="built without OpenMP")


def build_index(rows, strategy, n_jobs=None):
    """Return a sparse index if `strategy` is "sparse", and otherwise a dense one with that algorithm."""
    if strategy == "sparse":
        return Index(sparse.csr_array(rows), n_jobs=n_jobs)
    return Index(rows, algorithm=strategy, n_jobs=n_jobs)
