"""Validators of neighbours and distances."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
lazy from scipy import sparse
lazy from scipy.spatial import distance
lazy from sklearn.metrics import pairwise_distances

from benchmarks.datasets import Dataset
from benchmarks.search_task import SearchTask
from benchmarks.validation.outputs import QueryOutput, Validator, create_value_validator, is_close

type MetricParams = Mapping[str, object]


def create_neighbor_validator(task: SearchTask, distances: np.ndarray) -> Validator:
    """Return a validator of one query's neighbours, given its `distances` to all training rows.

    It compares the distances of the neighbours, not their indices, so it accepts any tie-breaking rule. An
    output with a single component consists of indices in any order.
    """
    if task.radius:
        expected = np.sort(distances[distances <= task.radius])
    else:
        expected = np.sort(np.partition(distances, task.k - 1)[: task.k])

    def is_correct(output: QueryOutput) -> bool:
        indices = np.ravel(output.get("indices", output["values"])).astype(int)  # trees squeeze k = 1
        if len(np.unique(indices)) < len(indices) or np.any((indices < 0) | (indices >= len(distances))):
            return False
        if not is_close(np.sort(distances[indices]), expected):
            return False
        if "indices" not in output:
            return True
        is_sorted = bool(np.all(np.diff(output["values"]) >= 0))
        return is_close(output["values"], distances[indices]) and (is_sorted or bool(task.radius))

    return is_correct


def create_search_validators(
    task: SearchTask, dataset: Dataset, query_indices: np.ndarray, metric_params: MetricParams = frozendict()
) -> Iterator[Validator]:
    for distances in compute_reference_distances(task, dataset, query_indices, metric_params):
        yield create_neighbor_validator(task, distances)


def create_self_query_validators(
    task: SearchTask, dataset: Dataset, query_indices: np.ndarray
) -> Iterator[Validator]:
    """Validate a search in which `Q` is `X`, and a row is not its own neighbour."""
    distances = compute_reference_distances(task, dataset, query_indices)
    distances[np.arange(len(query_indices)), query_indices] = np.inf
    return (create_neighbor_validator(task, row_distances) for row_distances in distances)


def create_precomputed_validators(
    task: SearchTask, dataset: Dataset, query_indices: np.ndarray
) -> Iterator[Validator]:
    """Validate a search in which `Q` contains the distances. In a graph, an absent entry is infinite."""
    for query_index in query_indices:
        if isinstance(dataset.Q, sparse.csr_matrix):
            edges, distances = dataset.Q[query_index], np.full(dataset.Q.shape[1], np.inf)
            distances[edges.indices] = edges.data
        else:
            distances = np.asarray(dataset.Q)[query_index]
        yield create_neighbor_validator(task, distances)


def create_distance_validators(
    metric: str, dataset: Dataset, query_indices: np.ndarray
) -> Iterator[Validator]:
    for distances in compute_reference_distances(SearchTask(metric=metric), dataset, query_indices):
        yield create_value_validator(values=distances)


def compute_reference_distances(
    task: SearchTask, dataset: Dataset, query_indices: np.ndarray, metric_params: MetricParams = frozendict()
) -> np.ndarray:
    """Return the float64 distances from the selected queries to all training rows."""
    if sparse.issparse(dataset.X):
        return pairwise_distances(dataset.Q[query_indices], dataset.X, task.metric)
    X, queries = np.asarray(dataset.X), np.asarray(dataset.Q)[query_indices]
    if task.packed:
        return np.array([_compute_packed_distances(task.metric, X, query) for query in queries])
    if task.metric == "inner_product":
        return -queries.astype(float) @ X.astype(float).T
    if task.metric == "haversine":
        return pairwise_distances(queries.astype(float), X.astype(float), task.metric)
    if task.metric == "nan_euclidean":
        return np.sqrt(
            [X.shape[1] * np.nanmean(np.square(X - query.astype(float)), axis=1) for query in queries]
        )
    params = {"p": task.p} if task.metric == "minkowski" else metric_params
    scipy_metric = task.metric.replace("manhattan", "cityblock")
    # SciPy's stubs accept only literal metric names.
    cdist: Callable[..., np.ndarray] = distance.cdist
    distances = cdist(queries.astype(float), X.astype(float), scipy_metric, **params)
    if task.metric == "cosine":  # a zero row is at distance 0 from another, and at 1 from all other rows
        is_zero_query, is_zero_row = ~queries.any(axis=1, keepdims=True), ~X.any(axis=1)
        return np.where(is_zero_query | is_zero_row, is_zero_query != is_zero_row, distances)
    return distances


def _compute_packed_distances(metric: str, X: np.ndarray, query: np.ndarray) -> np.ndarray:
    different_counts = np.bitwise_count(X ^ query).sum(axis=1, dtype=float)
    if metric == "hamming":
        return different_counts
    return different_counts / np.bitwise_count(X | query).sum(axis=1)


def find_nearest(distances: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the `k` smallest `distances`, in order of (distance, index)."""
    candidates = np.flatnonzero(distances <= np.partition(distances, k - 1)[k - 1])
    return candidates[np.argsort(distances[candidates], kind="stable")[:k]]
