"""A filtered search equals a full sort of the distances to the allowed rows."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from support.cases import search_cases
from support.filters import sample_filter

from knnfast import ExclusionFilter, Index, KeyFilter, WindowFilter, pairwise_distances
from knnfast._core.metrics import SPARSE_METRIC_NAMES
from knnfast._core.planner import filter_costs
from knnfast._core.planner.strategies import STRATEGY_NAMES


def check_filtered_searches(index, Q, seed, k):
    rng, X = np.random.default_rng(seed), index.rows
    distances = pairwise_distances(X if Q is None else Q, X, index.metric)
    where, is_allowed = sample_filter(rng, *distances.shape, Q is None)
    if rng.random() < 0.4:
        other, is_also_allowed = sample_filter(rng, *distances.shape, Q is None)
        where, is_allowed = where & other, is_allowed & is_also_allowed
    if Q is None:
        np.fill_diagonal(is_allowed, False)
    orders = [
        row[allowed[row]]
        for row, allowed in zip(np.argsort(distances, kind="stable"), is_allowed, strict=True)
    ]
    min_count = min(map(len, orders))
    if min_count:
        expected = np.array([order[: min(k, min_count)] for order in orders])
        actual_distances, actual_indices = index.query(Q, expected.shape[1], where=where)
        assert_array_equal(actual_indices, expected)
        assert_array_equal(actual_distances, np.take_along_axis(distances, expected, 1))
    if min_count < X.shape[0] - (Q is None):
        with pytest.raises(ValueError, match=r"fewer than k=.*max_neighbors") as error:
            index.query(Q, min_count + 1, where=where)
        assert len(orders[error.value.row]) == min_count
    radii = np.nan_to_num(distances[:, 0], nan=np.inf) if rng.random() < 0.7 else np.full(len(orders), np.inf)
    for radius in (radii, radii * 0.7):
        is_inside = distances <= radius[:, None]
        assert_array_equal(
            index.count_within_radius(Q, radius, where=where),
            (is_inside & is_allowed).sum(axis=1),
            strict=True,
        )
        self_counts = is_inside.diagonal() if Q is None else 0
        assert_array_equal(index.count_within_radius(Q, radius), is_inside.sum(axis=1) - self_counts)
    for max_neighbors in (None, k):
        lists = [
            order[row[order] <= radius][:max_neighbors]
            for order, row, radius in zip(orders, distances, radii, strict=True)
        ]
        _, indices, offsets = index.query_radius(Q, radii, where=where, max_neighbors=max_neighbors)
        assert_array_equal(np.diff(offsets), list(map(len, lists)))
        assert_array_equal(indices, np.concatenate(lists))


@pytest.fixture(params=["mixed", "kernel only"])
def subset_cost(request, monkeypatch):
    """Make subsets and direct distances competitive for a few rows, or never."""
    is_mixed = request.param == "mixed"
    monkeypatch.setattr(filter_costs, "_SUBSET_OVERHEAD_CYCLES", 0 if is_mixed else np.inf)
    monkeypatch.setattr(filter_costs, "_DIRECT_CYCLES", (8 if is_mixed else 1e99, 0))
    monkeypatch.setattr(filter_costs, "_BUILD_CYCLES", (8, 0))


@given(
    case=search_cases(allow_extreme=False, max_rows=300),
    strategy=st.sampled_from(STRATEGY_NAMES),
    k=st.sampled_from([1, 3, 20]),
    is_self_search=st.booleans(),
    seed=st.integers(0, 9999),
)
def test_filtered_dense_search(
    instruction_set, small_leaves, subset_cost, case, strategy, k, is_self_search, seed
):
    index = Index(case.X, case.metric, algorithm=strategy)
    index.add(case.Q[:3])
    check_filtered_searches(index, None if is_self_search else case.Q, seed, k)


@settings(max_examples=40)
@given(metric=st.sampled_from(SPARSE_METRIC_NAMES), is_self_search=st.booleans(), seed=st.integers(0, 9999))
def test_filtered_sparse_search(subset_cost, metric, is_self_search, seed):
    rng = np.random.default_rng(seed)
    rows = (rng.random((330, 200)) < rng.choice([0.01, 0.2])) * (rng.random((330, 200)) if seed % 2 else 1.0)
    Q = None if is_self_search else rows[:30] if seed % 3 else sparse.csr_array(rows[:30])
    check_filtered_searches(Index(sparse.csr_array(rows[20:]), metric), Q, seed, 4)


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize("query_count", [2, 40])
def test_filter_reaches_late_duplicates(strategy, query_count):
    index, Q = Index(np.ones((9000, 8)), algorithm=strategy), np.zeros((query_count, 8))
    assert (index.query(Q, 3, where=np.arange(9000) >= 7000)[1] == [7000, 7001, 7002]).all()
    with pytest.raises(ValueError, match="fewer than k=3"):
        Index(index.rows[:4000], algorithm=strategy).query(Q[:2], 3, where=np.arange(4000) < 2)


def test_equality_filter_reads_only_the_rows_of_its_key():
    rng = np.random.default_rng(0)
    X, tenants = rng.random((40_000, 32)), rng.integers(100, size=40_000)
    index = Index(X)
    _, indices = index.query(X[:400], 5, where=KeyFilter(tenants, "==", tenants[:400]))
    assert (tenants[indices] == tenants[:400, None]).all()
    assert index.last_search.scanned_rows + index.last_search.exact_distances < 400 * 40_000 / 5


DAYS = [dt.datetime(2020, 1, day) for day in (3, 1, 2, 4)]
KEY_COLUMNS = {
    "floats": np.array([0.3, 0.1, 0.2, 0.4], np.float32),
    "large integers": [2**63 + 3, 2**63 + 1, 2**63 + 2, 2**63 + 4],
    "strings": list("cabd"),
    "numpy strings": np.array(list("cabd")),
    "pandas strings": pd.Series(list("cabd")),
    "ordered categories": pd.Series(pd.Categorical(list("bdca"), list("dcba"), ordered=True)),
    "categorical array": pd.Categorical(list("bdca"), list("dcba"), ordered=True),
    "date index": pd.DatetimeIndex(DAYS, tz="Asia/Tokyo"),
    "dates": DAYS,
    "pandas dates": pd.Series(DAYS).dt.tz_localize("Asia/Tokyo"),
    "polars dates": pl.Series(DAYS),
    "arrow integers": pa.array([3, 1, 2, 4]),
}


@pytest.mark.parametrize("keys", KEY_COLUMNS.values(), ids=list(KEY_COLUMNS))
def test_keys_of_any_sortable_type(keys):
    _, indices, _ = Index(np.eye(4)).query_radius(
        np.zeros((1, 4)), np.inf, where=KeyFilter(keys, "<", keys[:1])
    )
    assert indices.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("keys", "query_keys", "separation"),
    [
        (DAYS, DAYS[:1], dt.timedelta(days=2)),
        (pd.Series(DAYS), np.array(DAYS[:1], "M8[D]"), pd.Timedelta(hours=25)),
        (pd.Series(DAYS).dt.as_unit("ns"), [pd.Timestamp(DAYS[0])], dt.timedelta(days=2)),
        (pd.DatetimeIndex(DAYS, tz="UTC"), [DAYS[0].replace(tzinfo=dt.UTC)], dt.timedelta(days=2)),
        (pd.Categorical([30, 10, 20, 40], ordered=True), [30], 15),
        (np.array([3, 1, 2, 4], np.uint8), [3], 1.5),
        (np.array([3, 1, 2, 4]) + 2**60, np.array([2**60 + 3], np.uint64), 2),
    ],
)
def test_window_of_dates_and_integers(keys, query_keys, separation):
    where = WindowFilter(keys, query_keys, min_separation=separation)
    assert Index(np.eye(4)).query_radius(np.zeros((1, 4)), np.inf, where=where)[1].tolist() == [1]


@pytest.mark.parametrize(
    ("create_filter", "message"),
    [
        (lambda: [True, False], "mask in where has 2 elements, but there are 3 rows"),
        (lambda: [0, 1, 1], "boolean mask"),
        (lambda: pd.Series([True, None, False], dtype="boolean"), "missing value at index 1"),
        (lambda: KeyFilter([1, 2], "==", [1]), "row_keys has 2 keys"),
        (lambda: KeyFilter([1, 2, 3], "==", [1, 2]), "query_keys has 2 keys"),
        (lambda: KeyFilter([1, 2, 3], "=="), "no query_keys"),
        (lambda: KeyFilter([1, 2, 3], "=", [1]), "op must be one of"),
        (lambda: KeyFilter([1, np.nan, 3], "<", [1]), "row_keys has a missing value at index 1"),
        (lambda: KeyFilter(list("abc"), "<", [None]), "query_keys has a missing value"),
        (lambda: KeyFilter([1, "a", 3], "==", [1]), "cannot be sorted"),
        (lambda: KeyFilter(list("123"), "==", [1]), "cannot be compared"),
        (lambda: KeyFilter(np.array(list("123")), "==", [1]), "cannot be compared"),
        (lambda: KeyFilter(pd.Series(DAYS[:3]).dt.tz_localize("UTC"), "<", DAYS[:1]), "time zone"),
        (lambda: WindowFilter(DAYS[:3], DAYS[:1], min_separation=2), "must be a duration"),
        (lambda: WindowFilter(list("abc"), ["a"], min_separation=2), "cannot compare"),
        (lambda: WindowFilter([1, 2, 3], [1], min_separation=-1), "min_separation"),
        (lambda: WindowFilter([1, 2, 3], [1], min_separation=dt.timedelta(1)), "number in their unit"),
        (lambda: KeyFilter([frozenset(), frozenset("a"), frozenset("b")], "=="), "no total order"),
        (lambda: KeyFilter(KEY_COLUMNS["categorical array"][:3], "<", ["z"]), "not one of the ordered"),
        (lambda: ExclusionFilter(np.eye(3)), "sparse matrix"),
        (lambda: ExclusionFilter(sparse.eye_array(3)), r"shape \(3, 3\)"),
        (lambda: KeyFilter([1, 2, 3], "<", [2]) and [True] * 3, "with &"),
    ],
)
def test_invalid_filter_raises(create_filter, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Index(np.eye(3)).query(np.zeros((1, 3)), 1, where=create_filter())


def test_equality_accepts_an_unknown_category():
    where = KeyFilter(KEY_COLUMNS["ordered categories"], "!=", ["z"])
    assert Index(np.eye(4)).count_within_radius(np.zeros((1, 4)), 9, where=where).tolist() == [4]


def test_mask_combines_from_either_side_and_a_stored_zero_excludes():
    stored_zero = ExclusionFilter(sparse.csr_array(([0.0], ([0], [1])), (1, 3)))
    for mask in (np.array([False, True, True]), pd.Series([False, True, True]), [False, True, True]):
        for where in (mask & stored_zero, stored_zero & mask):
            assert Index([[0], [1], [2]]).query([[0]], 1, where=where)[1].tolist() == [[2]]


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_max_neighbors_counts_the_row_itself_only_if_it_is_included(strategy):
    index = Index(np.zeros((5, 8)), algorithm=strategy)
    assert index.query_radius(None, 0, max_neighbors=2)[1].tolist() == [1, 2, 0, 2, 0, 1, 0, 1, 0, 1]
    assert index.query_radius(None, 0, True, max_neighbors=2)[1].tolist() == [0, 1, 1, 0, 2, 0, 3, 0, 4, 0]
    assert index.add(np.ones((2, 8))).tolist() == [5, 6]
