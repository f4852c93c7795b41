"""Builds graphs and predictions from a baseline's search with NumPy, as a user of that library would."""

__lazy_modules__ = ["scipy.sparse"]

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from benchmarks.datasets import Dataset
from benchmarks.implementations import Implementation, QueryFunction

type OutputKind = Literal["graph", "classes", "proba", "mean", "distance_weighted_mean"]


class Neighbors(NamedTuple):
    """The neighbour lists of all queries, concatenated."""

    counts: np.ndarray
    indices: np.ndarray
    distances: np.ndarray

    def get_query_indices(self) -> np.ndarray:
        return np.arange(len(self.counts)).repeat(self.counts)


def wrap_search(search: Implementation, kind: OutputKind, has_squared_distances: bool) -> Implementation:
    """Return an implementation that converts the neighbours that `search` finds to the output `kind`."""
    return partial(_fit_adapter, search, kind, has_squared_distances)


def _fit_adapter(
    search: Implementation, kind: OutputKind, has_squared_distances: bool, dataset: Dataset
) -> QueryFunction:
    dtype = None if isinstance(dataset.X, np.ndarray) else np.float32  # a frame has mixed dtypes
    query = search(Dataset(np.asarray(dataset.X, dtype, order="C"), dataset.Q))
    convert = _create_converter(kind, dataset)

    def compute_output(Q: Any) -> object:
        neighbors = _concatenate_neighbors(query(np.asarray(Q, dtype, order="C")))
        if has_squared_distances and kind in ("graph", "distance_weighted_mean"):
            neighbors = neighbors._replace(distances=np.sqrt(np.abs(neighbors.distances)))
        return convert(neighbors)

    return compute_output


def _concatenate_neighbors(output: Any) -> Neighbors:
    """Accept `(distances, indices)` with lists of equal or unequal length, a CSR graph, or indices alone."""
    if isinstance(output, tuple):
        distances, indices = output
        if indices.dtype != object:
            return Neighbors(np.full(len(indices), indices.shape[1]), indices.ravel(), distances.ravel())
        return _concatenate_neighbors(indices)._replace(distances=np.concatenate(distances))
    if isinstance(output, np.ndarray):
        counts = np.fromiter(map(len, output), np.intp, len(output))
        return Neighbors(counts, np.concatenate(output, dtype=np.intp, casting="unsafe"), np.empty(0))
    return Neighbors(np.diff(output.indptr), output.indices, output.data)


def _create_converter(kind: OutputKind, dataset: Dataset) -> Callable[[Neighbors], object]:
    if kind == "graph":
        return partial(_build_graph, dataset.X.shape[0])
    y = np.asarray(dataset.y)
    if kind in ("mean", "distance_weighted_mean"):
        return partial(_compute_means, y, kind == "distance_weighted_mean")
    classes, codes = np.unique(y.astype(str) if y.dtype == object else y, return_inverse=True)
    count_votes = partial(_count_votes, codes, len(classes))
    if kind == "proba":
        return lambda neighbors: count_votes(neighbors) / neighbors.counts[:, None]
    return lambda neighbors: classes[count_votes(neighbors).argmax(axis=1)]


def _build_graph(row_count: int, neighbors: Neighbors) -> csr_matrix:
    offsets = np.append(0, neighbors.counts.cumsum())
    return csr_matrix((neighbors.distances, neighbors.indices, offsets), (len(neighbors.counts), row_count))


def _count_votes(codes: np.ndarray, class_count: int, neighbors: Neighbors) -> np.ndarray:
    bins = class_count * neighbors.get_query_indices() + codes[neighbors.indices]
    return np.bincount(bins, minlength=class_count * len(neighbors.counts)).reshape(-1, class_count)


def _compute_means(y: np.ndarray, is_weighted: bool, neighbors: Neighbors) -> np.ndarray:
    sum_by_query = partial(np.bincount, neighbors.get_query_indices(), minlength=len(neighbors.counts))
    if not is_weighted:
        return sum_by_query(y[neighbors.indices]) / np.maximum(neighbors.counts, 1)
    weights = 1 / np.maximum(neighbors.distances, 1e-30)
    return sum_by_query(weights * y[neighbors.indices]) / sum_by_query(weights)
