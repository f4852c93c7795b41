"""Detects copies of rows that would inflate a cross-validated score.

Equal rows with equal targets have two causes. In a table of discrete values they occur by chance: new
data has them too, and they should predict each other. Otherwise they are copies of one observation, from a
join or oversampling, and each would predict the others perfectly. Chance ties are estimated from nearly
equal rows: where many rows are equal by chance, many others differ in exactly one column.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnfast._core.arrays import Array, IndexArray, Rows, is_sparse
from knnfast._core.batching import iter_slices
from knnfast._preprocessing.sampling import sample_rows
from knnfast._preprocessing.scaling import iter_dense_columns
from knnfast._preprocessing.targets import ClassTargets, RegressionTargets, Targets

type _Hashes = NDArray[np.uint64]

_MIN_COPIED_FRACTION = 0.02  # fewer copies cannot change a score by much
_MAX_MEAN_COPIES = 8  # a table with so few distinct rows is discrete
_CHANCE_FACTOR = 3  # by how much the copies must exceed the estimate of chance ties
_MAX_TESTED_COLUMNS = 64
_BATCH_ELEMENTS = 2**16


def find_copies(rows: Rows, targets: Targets) -> IndexArray | None:
    """Return a group index for each row, equal for copies, or None if copies would not inflate a score.

    The groups are numbered in order of their first row.
    """
    target_hashes = _hash_rows(_to_matrix(targets), first_column=rows.shape[1])
    hashes = _hash_rows(rows) + target_hashes
    sorted_hashes = np.sort(hashes)
    if np.count_nonzero(sorted_hashes[1:] == sorted_hashes[:-1]) < _MIN_COPIED_FRACTION * len(hashes):
        return None
    _, first_rows, groups, counts = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if len(hashes) > _MAX_MEAN_COPIES * len(counts):
        return None
    expected_ties = _estimate_chance_ties(rows[first_rows], hashes[first_rows], target_hashes[first_rows])
    if np.count_nonzero(counts > 1) <= _CHANCE_FACTOR * (expected_ties + 1):
        return None
    return np.argsort(np.argsort(first_rows))[groups]


def _estimate_chance_ties(rows: Rows, hashes: _Hashes, target_hashes: _Hashes) -> float:
    """Estimate how many pairs of these distinct rows would be equal if one column were drawn again."""
    columns = sample_rows(np.arange(rows.shape[1]), _MAX_TESTED_COLUMNS)
    column_ties = sum(
        _estimate_column_ties(hashes, _hash_elements(values, column))
        for column, values in zip(columns, iter_dense_columns(rows[:, columns]), strict=True)
    )
    return column_ties * rows.shape[1] / len(columns) + _estimate_column_ties(hashes, target_hashes)


def _estimate_column_ties(row_hashes: _Hashes, column_hashes: _Hashes) -> float:
    """Multiply the pairs that differ only in this column by the odds that two of its values are equal."""
    pair_count, equal_pair_count = (
        len(row_hashes) * (len(row_hashes) - 1) / 2,
        _count_equal_pairs(column_hashes),
    )
    return (
        _count_equal_pairs(row_hashes - column_hashes)
        * equal_pair_count
        / max(pair_count - equal_pair_count, 1)
    )


def _count_equal_pairs(hashes: _Hashes) -> float:
    _, counts = np.unique(hashes, return_counts=True)
    return float((counts * (counts - 1.0)).sum() / 2)


def _to_matrix(targets: Targets) -> Rows:
    if isinstance(targets, RegressionTargets):
        return targets.values
    return targets.codes.T if isinstance(targets, ClassTargets) else targets.matrix


def _hash_rows(rows: Rows, first_column: int = 0) -> _Hashes:
    """Return the sum of the hashes of each row's elements, so that a column can be subtracted from it."""
    if is_sparse(rows):
        sums = np.cumsum(_hash_elements(rows.data, first_column + rows.indices), dtype=np.uint64)
        return np.diff(np.concatenate([np.zeros(1, np.uint64), sums])[rows.indptr])
    columns, hashes = first_column + np.arange(rows.shape[1]), np.empty(len(rows), np.uint64)
    for batch in iter_slices(len(rows), _BATCH_ELEMENTS // rows.shape[1]):
        hashes[batch] = _hash_elements(rows[batch], columns).sum(axis=1)
    return hashes


def _hash_elements(values: Array, columns: Any) -> _Hashes:
    """Hash values with their column indices. Zero hashes to 0, as an implicit zero of a sparse row does."""
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # the addition turns -0.0 into 0.0
    bits ^= bits >> np.uint64(32)
    bits *= (2 * np.atleast_1d(columns).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(29)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    return bits
