"""An index under any sequence of updates equals a plain list of its rows."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from numpy.testing import assert_array_equal
from scipy import sparse
from support.filters import sample_filter
from support.reference import compute_distances, select_nearest

from knnfast import Index, KeyFilter, _index_file
from knnfast._core.planner.strategies import STRATEGY_NAMES

WIDTH = 5
seeds = st.integers(0, 9999)


class IndexMachine(RuleBasedStateMachine):
    @initialize(
        metric=st.sampled_from(["euclidean", "manhattan", "cosine", "inner_product", "jaccard"]),
        algorithm=st.sampled_from(["auto", *STRATEGY_NAMES]),
        is_sparse=st.booleans(),
        row_count=st.sampled_from([0, 3, 150]),
    )
    def create_index(self, metric, algorithm, is_sparse, row_count):
        rows = self.sample_rows(row_count, 0)
        self.metric, self.rows = metric, list(rows)  # a removed row is None
        self.index = Index(sparse.csr_array(rows) if is_sparse else rows, metric, algorithm=algorithm)

    def sample_rows(self, count, seed):
        return np.random.default_rng(seed).integers(-1, 3, (count, WIDTH)) / 2  # with many ties

    def get_row_indices(self):
        return np.array([index for index, row in enumerate(self.rows) if row is not None], np.int64)

    @rule(count=st.sampled_from([0, 1, 7, 100]), seed=seeds)
    def add_rows(self, count, seed):
        rows = self.sample_rows(count, seed)
        assert_array_equal(self.index.add(rows), len(self.rows) + np.arange(count), strict=True)
        self.rows += list(rows)

    @rule(fraction=st.sampled_from([0, 0.02, 0.1, 0.6, 1]), seed=seeds)
    def remove_rows(self, fraction, seed):
        present = np.random.default_rng(seed).permutation(self.get_row_indices())
        removed = present[: max(int(fraction * len(present)), 1)]
        self.index.remove_rows(removed)
        for index in removed:
            self.rows[index] = None

    @rule(seed=seeds)
    def remove_unknown_row(self, seed):
        present = self.get_row_indices()
        unknown = np.random.default_rng(seed).choice(np.setdiff1d(range(-1, len(self.rows) + 1), present))
        with pytest.raises(ValueError, match=rf"contains \[{unknown}\]"):
            self.index.remove_rows([*present[:2], unknown])

    @rule(seed=seeds)
    def update_a_copy(self, seed):
        duplicate = copy.copy(self.index)
        duplicate.remove_rows(self.get_row_indices()[:1])
        duplicate.remove_rows(duplicate.add(self.sample_rows(2, seed))[0])

    @rule(mmap=st.booleans())
    def save_and_load(self, mmap):
        with tempfile.TemporaryDirectory() as directory:
            self.index.save(Path(directory, "index"))
            self.index = Index.load(Path(directory, "index"), mmap)

    @rule()
    def pickle_and_unpickle(self):
        self.index = pickle.loads(pickle.dumps(self.index))

    @precondition(lambda self: len(self.index))
    @rule(k=st.integers(1, 6), is_self_search=st.booleans(), is_filtered=st.booleans(), seed=seeds)
    def query(self, k, is_self_search, is_filtered, seed):
        present = self.get_row_indices()
        X = np.array([self.rows[index] for index in present])
        Q = None if is_self_search else self.sample_rows(9, seed)
        distances, where = compute_distances(X if Q is None else Q, X, self.metric), None
        if is_filtered and is_self_search:
            keys = np.random.default_rng(seed).integers(4, size=len(self.rows))
            where = KeyFilter(keys, "<=")
            distances[keys[present] > keys[present, None]] = np.inf
        elif is_filtered:
            where, is_allowed = sample_filter(np.random.default_rng(seed), 9, len(self.rows), False)
            distances[~is_allowed[:, present]] = np.inf
        if is_self_search:
            np.fill_diagonal(distances, np.inf)
        expected, positions = select_nearest(distances, k)
        is_found = np.isfinite(expected)
        actual, indices, _ = self.index.query_radius(Q, np.inf, where=where, max_neighbors=k)
        assert_array_equal(indices, present[positions[is_found]])
        assert_array_equal(actual, expected[is_found])
        assert_array_equal(self.index.count_within_radius(Q, 1, where=where), (distances <= 1).sum(axis=1))
        if is_found.all() and k <= len(X):
            assert_array_equal(self.index.query(Q, k, where=where), (expected, present[positions]))
            if Q is not None:
                assert_array_equal(
                    self.index.rerank(Q, present[positions], k), (expected, present[positions])
                )
        else:
            with pytest.raises(ValueError, match="k="):
                self.index.query(Q, k, where=where)

    @invariant()
    def check_row_indices(self):
        assert len(self.index) == len(self.get_row_indices())
        assert_array_equal(self.index.row_indices, self.get_row_indices(), strict=True)


TestIndexMachine = IndexMachine.TestCase
TestIndexMachine.settings = settings(max_examples=40, stateful_step_count=25)


@pytest.mark.parametrize("rows", [np.empty((0, 3)), sparse.csr_array((0, 3))], ids=["dense", "sparse"])
def test_empty_index_validates_queries_and_finds_nothing(rows):
    index = Index(rows)
    assert index.rows.shape == (0, 3)
    assert index.query_radius(np.zeros((2, 3)), np.inf)[2].tolist() == [0, 0, 0]
    assert index.query_radius(None, 1)[2].tolist() == [0]
    assert index.count_within_radius(np.zeros((1, 3)), 1, where=[]).tolist() == [0]
    with pytest.raises(ValueError, match="k=1 and n=0"):
        index.query(np.zeros((1, 3)), 1)
    for call in (index.add, lambda Q: index.query_radius(Q, 1)):
        with pytest.raises(ValueError, match="4 columns"):
            call(np.zeros((1, 4)))
        with pytest.raises(ValueError, match="row 0, column 1"):
            call([[0, np.nan, 0]])
    assert index.add(np.ones((2, 3), np.float32)).tolist() == [0, 1]
    assert index.rows.dtype == np.float32


def test_removed_values_are_absent_from_saved_data(tmp_path):
    rows = np.random.default_rng(0).random((50, 4))
    index = Index(rows)
    index.remove_rows(7)
    index.save(tmp_path / "index")
    for contents in ((tmp_path / "index").read_bytes(), pickle.dumps(index)):
        assert rows[8, 0].tobytes() in contents
        assert rows[7, 0].tobytes() not in contents
    assert_array_equal(index.rows, np.delete(rows, 7, axis=0))
    assert not index.rows.flags.writeable


def test_compaction_frees_the_removed_rows():
    index = Index(np.random.default_rng(0).random((400, 4)))
    for row_index in range(390):
        index.remove_rows(row_index)
    assert len(index._store.backend) <= 13


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.remove_rows([True, False]), "np.flatnonzero"),
        (lambda index: index.remove_rows([1.0]), "must be integers"),
        (lambda index: index.remove_rows(np.array([2**64 - 1], np.uint64)), "no such rows"),
        (lambda index: index.query([[0]], 1, where=np.ones(8, bool)), "9 rows, counting the 1 that were"),
        (lambda index: index.rerank([[0]], [[1, 4]], 1), "row 0, column 1"),
    ],
)
def test_invalid_use_after_removal_raises(call, message):
    index = Index(np.arange(9)[:, None])
    index.remove_rows({4})
    with pytest.raises((TypeError, ValueError), match=message):
        call(index)
    assert len(index) == 8


@pytest.mark.parametrize(("row_indices", "next_index"), [([1, 0], 3), ([0, 3], 3), ([-1, 0], 3), ([0], 3)])
def test_file_with_invalid_row_indices_is_rejected(tmp_path, row_indices, next_index):
    Index(np.eye(2)).save(tmp_path / "valid")
    header, arrays = _index_file.read_file(tmp_path / "valid", True)
    arrays["row_indices"] = np.array(row_indices)
    _index_file.write_file(tmp_path / "invalid", header | {"next_row_index": next_index}, arrays)
    with pytest.raises(ValueError, match="row indices must ascend"):
        Index.load(tmp_path / "invalid")


@pytest.mark.parametrize(
    "create_source",
    [
        np.asarray,
        np.ndarray.tolist,
        sparse.coo_array,
        pd.DataFrame,
        pl.DataFrame,
        lambda Q: iter([Q[:7], Q[7:7], pd.DataFrame(Q[7:])]),
    ],
)
def test_query_batches_equal_one_query(create_source):
    rng = np.random.default_rng(0)
    index, Q = Index(rng.random((90, 3))), rng.random((20, 3))
    where = KeyFilter(np.arange(90) % 3, "==", np.arange(20) % 3)
    batches = list(index.query_batches(create_source(Q), 4, 6, where=where))
    assert max(len(batch.distances) for batch in batches) == 6
    assert_array_equal(np.concatenate([list(batch) for batch in batches], 1), index.query(Q, 4, where=where))


def test_query_batches_locate_errors_in_the_whole_source():
    index, Q = Index(np.eye(3)), np.zeros((5, 3))
    for key_count in (4, 6):
        with pytest.raises(ValueError, match=f"query_keys has {key_count} keys"):
            list(index.query_batches(iter([Q]), 1, 2, where=KeyFilter([0] * 3, "==", [0] * key_count)))
    Q[3, 1] = np.nan
    with pytest.raises(ValueError, match="row 3, column 1"):
        list(index.query_batches(Q, 1, 2))
