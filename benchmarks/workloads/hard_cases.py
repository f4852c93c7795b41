"""Workloads on data that defeats the usual bounds, or on which the fixed costs of a query dominate."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator
lazy import pandas as pd

from benchmarks import distortions, synthetic, transforms
from benchmarks.datasets import Dataset, DatasetSpec, Table
from benchmarks.implementations import Implementation, QueryFunction, wrap_classifier, wrap_estimator
from benchmarks.search_task import SearchTask
from benchmarks.synthetic import make_gaussian, make_low_rank, make_uniform
from benchmarks.validation import tools
from benchmarks.validation.distances import iter_gower_distances
from benchmarks.validation.outputs import Validator
from benchmarks.validation.predictions import ReferenceModel
from benchmarks.validation.searches import create_neighbor_validator, create_search_validators
from benchmarks.workloads.base import Workload, create_model_workload, create_validator_factory

NUMERIC_COLUMN_COUNT = 7  # of covtype


def generate_hard_search_workloads() -> Iterator[Workload]:
    euclidean, cosine = SearchTask(), SearchTask(metric="cosine")
    points = DatasetSpec(make_uniform, 200_000, 3, 10_000, "float64")
    low_rank = DatasetSpec(make_low_rank, 50_000, 256, 2_000)
    zero_queries = DatasetSpec(make_gaussian, 50_000, 64, 1_000, transform=distortions.zero_queries)
    repeated_bits = DatasetSpec(_make_repeated_bytes, 200_000, 32, 1_000, "uint8")
    for name, spec, task, target_speedup in [
        ("fill-value", replace(points, transform=distortions.add_fill_values), euclidean, 1),
        ("far-3", replace(points, transform=distortions.shift_queries), euclidean, 1),
        ("sentinel-3", replace(points, transform=distortions.add_query_sentinels), euclidean, 1),
        ("far-256", replace(low_rank, transform=distortions.shift_queries), euclidean, 1),
        ("sentinel-256", replace(low_rank, transform=distortions.add_query_sentinels), euclidean, 1),
        ("zero-queries", zero_queries, cosine, 1),
        ("dense-one-hot", DatasetSpec(_make_dense_one_hot, 20_000, 1_000, 1_000), cosine, 1),
        ("repeated-bits", repeated_bits, SearchTask(metric="hamming", packed=True), 1),
        ("wide", DatasetSpec(make_gaussian, 2_000, 10_000, 500), euclidean, 0.8),
        ("wide-100-rows", DatasetSpec(make_gaussian, 100, 20_000, 100), euclidean, 0.8),
        ("16-rows", DatasetSpec(make_gaussian, 16, 32, 500_000), SearchTask(k=1), 1),
        ("k-200", DatasetSpec(synthetic.make_unit_embeddings, 5_000, 384, 10_000), SearchTask(k=200), 1.5),
    ]:
        baselines: dict[str, Implementation] = {"faiss, tuned": task.fit_tuned_faiss}
        if spec.column_count == points.column_count:
            baselines = {"SciPy": task.fit_scipy}
        validators = create_validator_factory(task)
        yield Workload(
            f"hard/{name}",
            spec,
            task.fit_index,
            baselines,
            target_speedup=target_speedup,
            validator_factory=validators,
        )
    yield create_model_workload(
        "hard/k-200-vote",
        replace(spec, transform=transforms.add_labels),
        wrap_classifier(n_neighbors=task.k),
        baselines,
        target_speedup=2.5,
        validator_factory=ReferenceModel(k=task.k).create_class_validators,
    )
    yield Workload(
        "hard/short-texts",
        DatasetSpec(synthetic.make_short_documents, 72_000, 40_000, 10_000, "float64"),
        cosine.fit_index,
        {"sparse-dot-topn": cosine.fit_sparse_dot_topn},
        target_speedup=2,
        validator_factory=create_validator_factory(cosine),
        validate_baselines=False,  # it omits the rows that share no word
    )


def generate_missing_value_workloads() -> Iterator[Workload]:
    table = DatasetSpec("covtype", 200_000, NUMERIC_COLUMN_COUNT, 10_000, "float64")
    wrap_search = partial(wrap_estimator, "knnfast:NearestNeighbors", "kneighbors", n_neighbors=10)
    numbers, second_half = slice(NUMERIC_COLUMN_COUNT), slice(NUMERIC_COLUMN_COUNT, None)
    for name, has_categories in [("gower", False), ("gower-categories", True)]:
        yield create_model_workload(
            f"hard/{name}",
            replace(table, transform=partial(_convert_covtype_to_frames, has_categories=has_categories)),
            wrap_search(metric="gower"),
            {
                "knnfast, Manhattan": partial(
                    _fit_columns, wrap_search(metric="manhattan", scale="minmax"), numbers
                )
            },
            target_speedup=0.5,
            validator_factory=_create_gower_validators,
        )
    task = SearchTask(metric="nan_euclidean")
    yield create_model_workload(
        "hard/nan-euclidean",
        replace(table, transform=_append_incomplete_copy),
        partial(_fit_columns, task.fit_index, second_half),
        {"knnfast, complete table": partial(_fit_columns, SearchTask().fit_index, numbers)},
        target_speedup=0.15,
        validator_factory=lambda dataset, query_indices: create_search_validators(
            task, _select_columns(dataset, second_half), query_indices
        ),
    )
    yield create_model_workload(
        "hard/impute-block",
        DatasetSpec(make_gaussian, 2_000, 200, 1, "float64", _remove_block),
        wrap_estimator("knnfast:KNNImputer", "transform"),
        {"scikit-learn": wrap_estimator("sklearn.impute:KNNImputer", "transform")},
        target_speedup=2,
        validator_factory=tools.create_imputation_validators,
    )


def _make_repeated_bytes(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    """Return ten distinct rows, followed by a few random ones for the queries."""
    table = synthetic.make_random_bytes(rng, row_count, column_count)
    table[: -row_count // 200] = table[rng.integers(10, size=len(table[: -row_count // 200]))]
    return table


def _make_dense_one_hot(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    level_count = column_count // 2
    return np.eye(level_count, dtype=bool)[rng.integers(level_count, size=(row_count, 2))].reshape(
        row_count, -1
    )


def _convert_covtype_to_frames(dataset: Dataset, has_categories: bool) -> Dataset:
    def convert(table: np.ndarray) -> pd.DataFrame:
        frame = pd.DataFrame(table[:, :NUMERIC_COLUMN_COUNT]).add_prefix("column")
        if has_categories:
            for name, block in [("wilderness", table[:, 10:14]), ("soil", table[:, 14:])]:
                frame[name] = pd.Categorical(block.argmax(axis=1), range(block.shape[1]))
        return frame

    return Dataset(convert(np.asarray(dataset.X)), convert(np.asarray(dataset.Q)))


def _create_gower_validators(dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
    return (
        create_neighbor_validator(SearchTask(), distances)
        for distances in iter_gower_distances(dataset, query_indices)
    )


def _append_incomplete_copy(dataset: Dataset) -> Dataset:
    """Return the numeric columns, followed by the same columns with missing values."""
    complete = _select_columns(dataset, slice(NUMERIC_COLUMN_COUNT))
    incomplete = distortions.add_missing_values(complete)
    return Dataset(
        *(
            np.hstack([np.asarray(a), np.asarray(b)])
            for a, b in zip(complete[:2], incomplete[:2], strict=True)
        )
    )


def _select_columns(dataset: Dataset, columns: slice) -> Dataset:
    return Dataset(_slice_columns(dataset.X, columns), _slice_columns(dataset.Q, columns))


def _slice_columns(table: Table, columns: slice) -> Table:
    return table.iloc[:, columns] if isinstance(table, pd.DataFrame) else table[:, columns]


def _fit_columns(implementation: Implementation, columns: slice, dataset: Dataset) -> QueryFunction:
    query = implementation(_select_columns(dataset, columns))
    return lambda Q: query(_slice_columns(Q, columns))


def _remove_block(dataset: Dataset) -> Dataset:
    """Half of the rows, which are near each other, lack half of the columns."""
    X = np.array(dataset.X)
    X[::2] += 1
    X[::2, X.shape[1] // 2 :] = np.nan
    return Dataset(X, X)
