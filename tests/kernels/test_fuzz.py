"""A differential fuzzer over the whole float64 range. KNNFAST_FUZZ_SEEDS=START:STOP selects other seeds.

For each query, a search either returns a result in which

- every distance is in the `Interval` of its row, which support/exact_reference.py defines,
- the rows are distinct, and sorted by (distance, row index), and
- no omitted row is certain to be nearer than the last one, or to be within the radius,

or raises the documented ValueError. It may raise only if a row that can be among the results has a distance
that can be out of range, as docs/metrics.md defines that. Every strategy, instruction set, thread count and
format must have the same outcome, bit for bit.
"""

import dataclasses
import importlib
import os
import sys
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from support.cases import ORDINARY_DISTRIBUTIONS, SMALL_DTYPES, SearchCase, cast_rows
from support.exact_reference import INFINITY, compute_intervals
from support.outcomes import assert_same_outcome, call_or_none

from knnfast import Index, pairwise_distances
from knnfast._core import sparse_index
from knnfast._core.metrics import SPARSE_METRIC_NAMES, Metric
from knnfast._core.planner.strategies import STRATEGY_NAMES
from knnfast._kernels import dispatch

SEEDS = range(*map(int, os.environ.get("KNNFAST_FUZZ_SEEDS", "0:120").split(":")))
METRIC_NAMES = [*SPARSE_METRIC_NAMES * 2, "minkowski", "minkowski"]
METRIC_NAMES += ["chebyshev", "hamming", "haversine", "nan_euclidean", "gower"]
POWERS = [0.01, 0.1, 0.5, 1.5, 3, 11.5, 12, 200, 1e5]
# Binary exponents at which a value, its square, or a constant of the kernels reaches a limit.
BOUNDARY_EXPONENTS = [
    -1074,
    -1060,
    -1022,
    -900,
    -537,
    -511,
    -465,
    -250,
    -149,
    0,
    128,
    465,
    512,
    1000,
    1021,
    1023,
]
REFERENCE_TERMS = 2500  # the budget of one case for exact arithmetic; at least one query is always checked
MAX_FLOAT, MIN_NORMAL = sys.float_info.max, sys.float_info.min


def sample_exponents(rng, shape):
    """Return binary exponents that are constant, or vary by row, by column or by element."""
    center, other = (
        rng.choice(BOUNDARY_EXPONENTS) + rng.integers(-3, 4)
        if rng.random() < 0.6
        else rng.integers(-1074, 1024)
        for _ in range(2)
    )
    size = [(1, 1), (shape[0], 1), (1, shape[1]), shape][rng.integers(4)]
    if rng.random() < 0.3:
        return np.where(rng.random(size) < rng.choice([0.02, 0.5]), other, center)
    spread = rng.choice([0, 3, 50, 1000])
    return center + rng.integers(-spread, spread + 1, size)


def sample_factors(rng, width, max_value):
    if rng.random() < 0.3:
        return rng.uniform(0.1, 4, width)
    return np.ldexp(rng.uniform(1, 2, width), sample_exponents(rng, (1, width))[0]).clip(5e-324, max_value)


def sample_metric(rng, name, data):
    width, weights = data.shape[1], None
    if name not in ("haversine", "inner_product", "jaccard") and rng.random() < 0.5:
        weights = sample_factors(rng, width, 1e100)
        weights[1:] *= rng.random(width - 1) < 0.8
    if name == "gower":
        metric = Metric(
            name, 2.0, weights, categorical=rng.random(width) < 0.3, missing_costs=rng.random(width)
        )
    else:
        metric = Metric.from_options(name, rng.choice(POWERS), weights, False, width)
    offset = np.nan_to_num(data[0]).astype(float) if rng.random() < 0.5 else None
    divisor = sample_factors(rng, width, MAX_FLOAT)
    if name == "gower":  # any other divisor marks a categorical column as constant
        divisor[metric.categorical] = 1
    overflows = np.isinf((data.astype(float) - (0 if offset is None else offset)) / divisor).any()
    if name not in ("haversine", "jaccard") and not overflows and rng.random() < 0.3:
        return dataclasses.replace(metric, offset=offset, divisor=divisor)
    return metric


@np.errstate(over="ignore", under="ignore")
def sample_case(rng):
    name, distribution = str(rng.choice(METRIC_NAMES)), str(rng.choice(list(ORDINARY_DISTRIBUTIONS)))
    row_count = rng.choice([rng.integers(1, 20), rng.integers(20, 300), 2100], p=[0.3, 0.5, 0.2])
    max_width = (
        2 if name == "haversine" else 4 * REFERENCE_TERMS // row_count // (4 if name == "minkowski" else 1)
    )
    width = (
        2
        if name == "haversine"
        else rng.choice([w for w in [1, 2, 3, 4, 8, 9, 17, 33, 70] if w <= max_width])
    )
    shape = row_count + rng.choice([1, 4, 19]), width
    data = ORDINARY_DISTRIBUTIONS[distribution](rng, shape)
    dtype = rng.choice(["f8", "f4", rng.choice([*SMALL_DTYPES, "i8"])], p=[0.8, 0.1, 0.1])
    if name == "haversine":
        limits = np.array([1.5, 4]) * [np.pi / 3, np.pi]
        data = (np.ldexp(np.sin(data), -np.abs(sample_exponents(rng, shape))) * limits).clip(-limits, limits)
    elif dtype in ("f8", "f4"):
        exponents, limit = sample_exponents(rng, shape) // (1 if dtype == "f8" else 7), np.finfo(dtype).max
        data = np.ldexp(data, exponents).clip(-limit, limit).astype(dtype)
    else:
        data = cast_rows(data, dtype)
    if name in ("nan_euclidean", "gower") and data.dtype.kind == "f":
        data[rng.random(shape) < rng.choice([0.05, 0.6])] = np.nan
    X, Q = data[:row_count], data[row_count:]
    is_training_row = rng.random(len(Q)) < 0.3
    Q[is_training_row] = X[rng.integers(row_count, size=is_training_row.sum())]
    return SearchCase(X, Q, sample_metric(rng, name, data), distribution)


def assert_error_is_justified(intervals, max_distance, metric):
    if metric.name == "inner_product":  # any overflow may be the largest product
        assert any(
            max(-low, high) >= MAX_FLOAT or (low <= max_distance and low < high and low < MIN_NORMAL > -high)
            for low, high in intervals
        )
        return
    weights = metric.weights
    has_small_weight = (
        weights is not None and metric.name != "chebyshev" and ((weights > 0) & (weights < 1)).any()
    )
    min_distance = MIN_NORMAL if has_small_weight or metric.name in ("sqeuclidean", "cosine", "gower") else 0
    assert any(
        low <= max_distance and (MAX_FLOAT <= high < INFINITY or (low < min_distance and high > 0))
        for low, high in intervals
    )


def assert_neighbors_are_true(result, intervals, min_omitted_distance=None):
    distances = [INFINITY if np.isnan(distance) else Decimal(distance) for distance in result[0].ravel()]
    indices = result[1].ravel().tolist()
    neighbors = list(zip(distances, indices, strict=True))
    assert neighbors == sorted(neighbors)
    assert len(set(indices)) == len(indices)
    assert set(indices) <= set(range(len(intervals)))
    for distance, index in neighbors:
        assert intervals[index].low <= distance <= intervals[index].high
    if min_omitted_distance is None:
        min_omitted_distance = distances[-1]
    for index in set(range(len(intervals))) - set(indices):
        assert intervals[index].high >= min_omitted_distance


def check_against_reference(case, query, k, radius, index):
    intervals = compute_intervals(query, case.X, case.metric)
    if (result := call_or_none(index.query, query[None], k)) is None:
        assert_error_is_justified(intervals, sorted(high for _, high in intervals)[k - 1], case.metric)
    else:
        assert result[1].shape == (1, k)
        assert_neighbors_are_true(result, intervals)
    if (result := call_or_none(index.query_radius, query[None], radius)) is None:
        assert_error_is_justified(intervals, radius and max(radius, MIN_NORMAL), case.metric)
    else:
        assert (result[0] <= radius).all()
        assert_neighbors_are_true(result, intervals, Decimal(np.nextafter(radius, np.inf)))
    if (distances := call_or_none(pairwise_distances, query[None], case.X, case.metric)) is None:
        assert_error_is_justified(intervals, INFINITY, case.metric)
    else:
        order = np.argsort(distances[0], kind="stable")
        assert_neighbors_are_true((distances[0, order], order), intervals)


def sample_radius(rng, index, query, k):
    """Return the distance of the k-th neighbour, which tests the boundary, or else an extreme radius."""
    result = call_or_none(index.query, query[None], k)
    if result is None or np.isnan(result[0][0, -1]) or rng.random() < 0.2:
        return float(rng.choice([0, 5e-324, 1e-300, 1, 1e300, np.inf]))
    return float(result[0][0, -1])


def list_searches(index, Q, k, radii):
    """Return (method name, arguments) for the queries that succeed, together, and for some that raise."""
    searches = [("query", (None, min(k, len(index) - 1)))] if 1 < len(index) < 300 else []
    for method in ("query", "query_radius"):
        arguments = [(Q[[i]], k if method == "query" else radii[[i]]) for i in range(len(Q))]
        succeeds = np.array([call_or_none(getattr(index, method), *pair) is not None for pair in arguments])
        searches.append((method, (Q[succeeds], k if method == "query" else radii[succeeds])))
        searches += [(method, arguments[i]) for i in np.flatnonzero(~succeeds)[:2]]
    return searches


@pytest.mark.parametrize("seed", SEEDS)
def test_search_matches_exact_arithmetic(seed, small_leaves, monkeypatch):
    rng = np.random.default_rng(seed)
    X, Q, metric, _ = case = sample_case(rng)
    k = min(int(rng.choice([1, 2, 2, 7, 30, 200])), len(X))  # for k <= 2, threads partition 2100 rows
    reference = Index(X, metric, algorithm="exact", n_jobs=1)
    radii = np.array([sample_radius(rng, reference, query, k) for query in Q])
    for i in range(min(REFERENCE_TERMS // X.size + 1, len(Q), 4)):
        check_against_reference(case, Q[i], k, radii[i], reference)

    searches = list_searches(reference, Q, k, radii)
    expected = [call_or_none(getattr(reference, method), *arguments) for method, arguments in searches]
    expected_matrix = call_or_none(pairwise_distances, Q, X, metric)
    formats = [(X, algorithm) for algorithm in ("auto", *STRATEGY_NAMES)]
    if metric.traits.supports_sparse and metric.offset is None:
        formats.append((sparse.csr_array(X.astype("f4") if X.dtype == "f2" else X), "auto"))
    for build in dispatch.get_available_builds():
        sparse_build = "avx2" if build.startswith("avx") else "portable"
        monkeypatch.setattr(dispatch, "dense", importlib.import_module(f"knnfast._kernels.dense_{build}"))
        monkeypatch.setattr(
            sparse_index, "kernels", importlib.import_module(f"knnfast._kernels.sparse_{sparse_build}")
        )
        for rows, algorithm in formats:
            index = Index(rows, metric, algorithm=algorithm, n_jobs=int(rng.choice([1, 2, 3])))
            for (method, arguments), outcome in zip(searches, expected, strict=True):
                assert_same_outcome(call_or_none(getattr(index, method), *arguments), outcome)
            if algorithm == "auto":
                assert_array_equal(call_or_none(pairwise_distances, Q, rows, metric), expected_matrix)
