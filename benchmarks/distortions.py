"""Transforms that give a table of floats the defects of real data, on which bounds tend to prune little."""

from collections.abc import Callable

import numpy as np
lazy from scipy.sparse import csr_matrix

from benchmarks.datasets import Dataset, Transform
from benchmarks.transforms import sort_by_decreasing_norm

SENTINEL = -9999
FILL_VALUE = 9.97e36  # of netCDF files


def _transform_both(
    dataset: Dataset, function: Callable[[np.ndarray, np.random.Generator], np.ndarray]
) -> Dataset:
    """Apply `function` to a copy of the rows and the queries, as one table."""
    row_count = dataset.X.shape[0]
    table = function(np.concatenate([np.asarray(dataset.X), np.asarray(dataset.Q)]), np.random.default_rng(0))
    return dataset._replace(X=table[:row_count], Q=table[row_count:])


def _replace_elements(dataset: Dataset, fraction: float, value: float) -> Dataset:
    """The first column is unchanged, so that every pair of rows has one in common."""

    def replace(table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        table[:, 1:][rng.random(table[:, 1:].shape, np.float32) < fraction] = value
        return table

    return _transform_both(dataset, replace)


def add_sentinels(dataset: Dataset) -> Dataset:
    return _replace_elements(dataset, 0.01, SENTINEL)


def add_missing_values(dataset: Dataset) -> Dataset:
    return _replace_elements(dataset, 0.05, np.nan)


def add_fill_values(dataset: Dataset) -> Dataset:
    """Fill a third of the last column of the training rows."""
    X = np.array(dataset.X)
    X[::3, -1] = FILL_VALUE
    return dataset._replace(X=X)


def add_query_sentinels(dataset: Dataset) -> Dataset:
    Q = np.array(dataset.Q)
    Q[:, -1] = SENTINEL
    return dataset._replace(Q=Q)


def shift_queries(dataset: Dataset) -> Dataset:
    """Move the queries by 20 standard deviations in each column."""
    return dataset._replace(Q=dataset.Q + 20 * np.asarray(dataset.X[:1000]).std(axis=0))


def zero_queries(dataset: Dataset) -> Dataset:
    return dataset._replace(Q=np.zeros_like(dataset.Q))


def add_zero_rows(dataset: Dataset) -> Dataset:
    return _transform_both(dataset, lambda table, rng: table * (rng.random((len(table), 1)) < 0.8))


def repeat_rows(dataset: Dataset) -> Dataset:
    """Give the rows the frequencies of Zipf's law."""
    return _transform_both(dataset, lambda table, rng: table[rng.zipf(1.3, len(table)) % len(table)])


def add_constant_columns(dataset: Dataset) -> Dataset:
    return _transform_both(dataset, lambda table, rng: np.where(np.arange(table.shape[1]) % 2, 2024, table))


def duplicate_columns(dataset: Dataset) -> Dataset:
    return _transform_both(dataset, lambda table, rng: table.take(np.arange(table.shape[1]) // 3, axis=1))


def add_one_hot_block(dataset: Dataset) -> Dataset:
    """Replace the last three quarters of the columns by the encoding of one category."""

    def encode(table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        start = table.shape[1] // 4
        table[:, start:] = 0
        table[np.arange(len(table)), rng.integers(start, table.shape[1], size=len(table))] = 1
        return table

    return _transform_both(dataset, encode)


def round_values(dataset: Dataset) -> Dataset:
    """Leave about five levels in each column, as in a survey."""
    return _transform_both(dataset, lambda table, rng: (table / (table[:1000].std(axis=0) + 1e-9)).round())


def zero_most_elements(dataset: Dataset) -> Dataset:
    """Keep up to five elements of each row."""

    def mask(table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        is_kept = np.zeros(table.shape, bool)
        np.put_along_axis(is_kept, rng.integers(table.shape[1], size=(len(table), 5)), True, axis=1)
        return (np.abs(table) + 1) * is_kept

    return _transform_both(dataset, mask)


def convert_to_sparse(dataset: Dataset) -> Dataset:
    X, Q, y = zero_most_elements(dataset)
    return Dataset(csr_matrix(np.asarray(X, float)), csr_matrix(np.asarray(Q, float)), y)


DISTORTIONS: frozendict[str, Transform] = frozendict(
    sentinels=add_sentinels,
    query_sentinels=add_query_sentinels,
    fill_values=add_fill_values,
    missing_values=add_missing_values,
    shifted_queries=shift_queries,
    zero_rows=add_zero_rows,
    repeated_rows=repeat_rows,
    sorted_rows=sort_by_decreasing_norm,
    constant_columns=add_constant_columns,
    duplicated_columns=duplicate_columns,
    one_hot_block=add_one_hot_block,
    rounded=round_values,
    mostly_zero=zero_most_elements,
    sparse=convert_to_sparse,
)
