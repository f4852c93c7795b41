"""Workloads for sparse matrices, additional metrics, precomputed distances, index files and Dask."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
lazy import dask.array as da
lazy from scipy.sparse import csr_matrix

from benchmarks import synthetic, transforms
from benchmarks.datasets import Dataset, DatasetSpec, Table
from benchmarks.implementations import (
    QueryFunction,
    select_sklearn_pairwise_baselines,
    wrap_estimator,
    wrap_pairwise_function,
)
from benchmarks.search_task import SearchTask
from benchmarks.synthetic import make_gaussian, make_tfidf_documents, make_uniform
from benchmarks.validation.predictions import ReferenceModel
from benchmarks.validation.searches import create_distance_validators, create_precomputed_validators
from benchmarks.workloads.base import Workload, create_drop_in_workload, create_validator_factory
lazy import knnfast
lazy import knnfast.dask as knnfast_dask

DASK_CHUNK_COUNT = 4
PRECOMPUTED_RADIUS = 0.1


def _create_sklearn_workload(
    name: str, spec: DatasetSpec, task: SearchTask, target_speedup: float = 2
) -> Workload:
    """Return a search for which scikit-learn is the only baseline."""
    return Workload(
        name,
        spec,
        task.fit_knnfast,
        {"scikit-learn": task.fit_sklearn},
        target_speedup=target_speedup,
        validator_factory=create_validator_factory(task),
    )


def _create_sparse_workload(
    name: str, spec: DatasetSpec, task: SearchTask, target_speedup: float = 2
) -> Workload:
    workload = _create_sklearn_workload(name, spec, task, target_speedup)
    if task.metric == "manhattan":
        return workload
    return replace(workload, baselines={"sparse-dot-topn": task.fit_sparse_dot_topn, **workload.baselines})


def generate_tfidf_workloads() -> Iterator[Workload]:
    spec = DatasetSpec(make_tfidf_documents, 50_000, 50_000, 5_000, "float64")
    yield _create_sparse_workload("call/tfidf", spec, SearchTask(metric="cosine"), target_speedup=4)


def generate_sparse_workloads() -> Iterator[Workload]:
    documents = DatasetSpec(make_tfidf_documents, 30_000, 50_000, 500, "float64")
    for name, spec, task in [
        ("euclidean", documents, SearchTask()),
        ("manhattan", replace(documents, query_count=100), SearchTask(metric="manhattan")),
        ("k-1000", documents, SearchTask(k=1_000, metric="cosine")),
        ("radius", documents, SearchTask(metric="cosine", radius=0.85)),
        ("one-hot", DatasetSpec(synthetic.make_one_hot, 100_000, 10, 500, "float64"), SearchTask(k=300)),
    ]:
        yield _create_sparse_workload(f"sparse/{name}", spec, task)
    for metric in ("cosine", "manhattan"):
        yield Workload(
            f"sparse/pairwise-{metric}",
            replace(documents, row_count=2_000),
            wrap_pairwise_function("knnfast:pairwise_distances", metric),
            select_sklearn_pairwise_baselines(metric),
            target_speedup=2,
            validator_factory=partial(create_distance_validators, metric),
        )


def generate_metric_workloads() -> Iterator[Workload]:
    """Yield searches with metrics that the estimators support and `Index` does not."""
    continuous = DatasetSpec(make_uniform, 20_000, 40, 500, "float64")
    boolean = replace(continuous, source=synthetic.make_booleans, dtype="bool")
    for metric in ("correlation", "braycurtis", "canberra"):
        yield _create_sklearn_workload(f"metric/{metric}", continuous, SearchTask(metric=metric))
    for metric in ("dice", "yule"):
        yield _create_sklearn_workload(f"metric/{metric}", boolean, SearchTask(metric=metric))
    for metric, name, value in [
        ("seuclidean", "V", np.arange(40) + 1.0),
        ("mahalanobis", "VI", np.eye(40) + 1),
    ]:
        yield create_drop_in_workload(
            f"metric/{metric}",
            continuous,
            "NearestNeighbors",
            "kneighbors",
            create_validator_factory(SearchTask(k=5, metric=metric), {name: value}),
            metric=metric,
            metric_params={name: value},
        )


def generate_precomputed_workloads() -> Iterator[Workload]:
    matrices = DatasetSpec(make_gaussian, 2_000, 8, 4_000, transform=transforms.convert_to_distance_matrices)
    graphs = DatasetSpec(make_gaussian, 50_000, 3, 50_000, transform=transforms.convert_to_neighbor_graphs)
    for name, spec, method, task in [
        ("matrix", matrices, "kneighbors", SearchTask(k=5)),
        ("graph", graphs, "radius_neighbors", SearchTask(radius=PRECOMPUTED_RADIUS)),
    ]:
        yield Workload(
            f"precomputed/{name}",
            spec,
            partial(_fit_precomputed, "knnfast", method),
            {"scikit-learn": partial(_fit_precomputed, "sklearn.neighbors", method)},
            target_speedup=2,
            validator_factory=partial(create_precomputed_validators, task),
        )


def _fit_precomputed(module: str, method: str, dataset: Dataset) -> QueryFunction:
    row_count = dataset.X.shape[0]

    def truncate_columns(distances: Table) -> Table:
        """Keep one column per training row, because the warm-up uses only the first rows."""
        assert isinstance(distances, np.ndarray | csr_matrix)
        return distances if distances.shape[1] == row_count else distances[:, :row_count]

    fit = wrap_estimator(
        f"{module}:NearestNeighbors", method, metric="precomputed", radius=PRECOMPUTED_RADIUS
    )
    query = fit(dataset._replace(X=truncate_columns(dataset.X)))
    return lambda Q: query(truncate_columns(Q))


def generate_file_and_dask_workloads() -> Iterator[Workload]:
    search_validators = create_validator_factory(SearchTask())
    spec = DatasetSpec(make_gaussian, 200_000, 64, 10)
    yield Workload("call/save-and-load", spec, _fit_reloaded_index, validator_factory=search_validators)
    spec = DatasetSpec(make_uniform, 200_000, 3, 100_000, transform=transforms.add_labels)
    yield Workload("dask/sharded", spec, _fit_sharded_index, validator_factory=search_validators)
    yield Workload(
        "dask/predict", spec, _fit_dask_classifier, validator_factory=ReferenceModel().create_class_validators
    )


def _fit_reloaded_index(dataset: Dataset) -> QueryFunction:
    with tempfile.TemporaryDirectory() as directory:
        index_path = Path(directory, "index")
        knnfast.Index(dataset.X).save(index_path)
        return partial(knnfast.Index.load(index_path, mmap=False).query, k=10)


def _convert_to_dask(table: Table) -> da.Array:
    return da.from_array(table, chunks=(table.shape[0] // DASK_CHUNK_COUNT, -1))


def _fit_sharded_index(dataset: Dataset) -> QueryFunction:
    return partial(knnfast_dask.ShardedIndex(_convert_to_dask(dataset.X)).query, k=10)


def _fit_dask_classifier(dataset: Dataset) -> QueryFunction:
    assert dataset.y is not None
    classifier = knnfast.KNeighborsClassifier().fit(dataset.X, dataset.y)
    return lambda Q: knnfast_dask.predict(classifier, _convert_to_dask(Q)).compute()
