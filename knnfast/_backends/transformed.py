"""The backends for metrics that equal a native metric between transformed rows."""

from collections.abc import Callable
from typing import Self

import numpy as np

from knnfast._backends.external_metric import ExternalMetric
from knnfast._backends.pairwise import PairwiseBackend, select_neighbors
from knnfast._core.arrays import Array, BoolArray, FloatArray, Rows
from knnfast._core.batching import iter_slices
from knnfast._core.exceptions import InputError
from knnfast._core.metrics import Metric
from knnfast._core.native_index import NativeIndex
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.pairwise import pairwise_distances
from knnfast._core.search import SearchRequest, SearchResult
from knnfast._core.sparse_input import to_dense

# The kernels always return the same bits, so these limits affect only speed.
_MAX_PAIRWISE_QUERIES = 8  # so few queries do not amortize an index
_MAX_SCAN_QUERIES = 200  # so few do not amortize a tree
# With this many rows for each neighbour in the result, indexing a block costs more than searching it.
_BLOCK_ROWS_PER_NEIGHBOR = 8
_MIN_COST_K = 8  # a smaller k does not make a search much cheaper

# Ctrl-C is handled between NumPy calls, so each call transforms at most this many elements, or multiplies
# this many pairs of numbers.
_CHUNK_ELEMENTS = 2**15
_CHUNK_PRODUCTS = 2**24

_MAX_SUMMAND = 2.0**960  # a row of smaller values can be summed without overflow
_STRIP_COLUMNS = 8
_ORIGIN_SAMPLE_ROWS = 33
_MAX_ORIGIN_DEVIATIONS = 1e4


class TransformedBackend(PairwiseBackend):
    """Transforms and indexes one block of rows at a time in each call, so it stores no second copy of them.

    A row is transformed to the same bits in any batch and memory order.
    """

    _native_metric: Metric

    def _transform_chunk(self, rows: FloatArray, out: FloatArray) -> None:
        """Write the transformation of the scaled `rows` to `out`."""
        raise NotImplementedError

    def _transform(self, rows: Rows) -> FloatArray:
        transformed, column_count = np.empty(rows.shape), rows.shape[1]
        for chunk in iter_slices(len(transformed), self._get_chunk_size(column_count)):
            scaled = self.metric.scale_rows(to_dense(rows[chunk]))
            self._transform_chunk(scaled, transformed[chunk])
        return transformed

    def _get_chunk_size(self, column_count: int) -> int:
        return _CHUNK_ELEMENTS // column_count

    def _creates_float64_rows(self) -> bool:
        return True

    def _get_block_size(self, query_count: int, k: int) -> int:
        amortized_size = _BLOCK_ROWS_PER_NEIGHBOR * query_count * max(k, _MIN_COST_K)
        return max(super()._get_block_size(query_count, k), amortized_size)

    def _prepare_search(
        self, rows: FloatArray, queries: Rows, request: SearchRequest
    ) -> Callable[[], NeighborLists]:
        """Return a function that searches the transformed `rows`, which can be freed before it is called."""
        query_count = queries.shape[0]
        if 0 < query_count <= _MAX_PAIRWISE_QUERIES:
            distances = pairwise_distances(queries, rows, self._native_metric, n_jobs=request.n_jobs)
            return lambda: select_neighbors([(slice(None), distances)], query_count, request)
        algorithm = "brute" if query_count <= _MAX_SCAN_QUERIES else "auto"
        index = NativeIndex(rows, self._native_metric, algorithm, request.n_jobs)
        return lambda: index.search(request._replace(queries=queries)).neighbors


class MahalanobisBackend(TransformedBackend):
    """The Mahalanobis distance is Euclidean after multiplication by a factor F, where F @ F.T is VI."""

    _native_metric = Metric("euclidean")

    def __init__(self, rows: Rows, metric: ExternalMetric, factor: FloatArray) -> None:
        super().__init__(rows, metric)
        self._factor = factor
        self._origin = _select_origin(metric.scale_rows(self.rows[:_ORIGIN_SAMPLE_ROWS]))

    def append_rows(self, rows: Rows, n_jobs: int | None) -> Self:
        extended = super().append_rows(rows, n_jobs)
        extended._origin = _select_origin(self.metric.scale_rows(extended.rows[:_ORIGIN_SAMPLE_ROWS]))
        return extended

    def _get_chunk_size(self, column_count: int) -> int:
        return min(super()._get_chunk_size(column_count), _CHUNK_PRODUCTS // column_count**2)

    def _transform_chunk(self, rows: FloatArray, out: FloatArray) -> None:
        # Unlike BLAS, einsum maps equal rows to bit-identical results. With transposed operands, its inner
        # loop runs over the rows. Each strip of columns skips the zeros above the factor's diagonal.
        products = np.empty(rows.shape[::-1])
        with np.errstate(over="ignore", invalid="ignore"):
            differences = np.subtract(rows.T, self._origin[:, None], order="C")
            for strip in iter_slices(len(products), _STRIP_COLUMNS):
                factor = self._factor[strip.start :, strip]
                np.einsum("jk,ji->ki", factor, differences[strip.start :], out=products[strip])
        out[:] = products.T

    def _search_validated(self, queries: Rows, request: SearchRequest) -> SearchResult:
        try:
            return super()._search_validated(self._transform(queries), request)
        except InputError:  # its location would refer to a block of transformed rows
            raise ValueError("A mahalanobis distance cannot be represented in float64: rescale X.") from None

    def _search_block(self, block: slice, queries: Rows, request: SearchRequest) -> NeighborLists:
        search = self._prepare_search(self._transform(self.rows[block]), queries, request)
        return search()


class CorrelationBackend(TransformedBackend):
    """The correlation distance is the cosine distance between centered rows, or NaN if one is constant."""

    def __init__(self, rows: Rows, metric: ExternalMetric) -> None:
        super().__init__(rows, metric)
        self._native_metric = Metric("cosine", weights=metric.weights)

    def _transform_chunk(self, rows: FloatArray, out: FloatArray) -> None:
        """Center each row. A constant row becomes exactly 0, although its mean can have a rounding error."""
        rows = np.ascontiguousarray(rows)  # NumPy's order of summation depends on the memory order
        try:
            with np.errstate(over="raise"):
                self._center(rows, out)
        except FloatingPointError:  # a power of two changes neither the correlation nor its rounding
            is_large = np.abs(rows).max(axis=1, keepdims=True) > _MAX_SUMMAND
            self._center(np.where(is_large, rows * 2.0**-64, rows), out)

    def _center(self, rows: FloatArray, out: FloatArray) -> None:
        if (weights := self.metric.weights) is None:
            np.subtract(rows, rows.mean(axis=1, keepdims=True), out=out)
            out[_find_constant_rows(rows)] = 0
        else:
            np.subtract(rows, (rows * (weights / weights.sum())).sum(axis=1, keepdims=True), out=out)
            out[_find_constant_rows(rows[:, weights > 0])] = 0

    def _search_validated(self, queries: Rows, request: SearchRequest) -> SearchResult:
        centered = self._transform(queries)
        neighbors = super()._search_validated(centered, request).neighbors
        if not (is_constant := _find_constant_rows(centered)).any():
            return SearchResult(neighbors)
        if request.k is None:
            return SearchResult(neighbors.filter_entries(~is_constant[neighbors.get_query_indices()]))
        neighbors.distances[is_constant], neighbors.indices[is_constant] = np.nan, np.arange(request.k)
        return SearchResult(neighbors)

    def _search_block(self, block: slice, queries: Rows, request: SearchRequest) -> NeighborLists:
        rows = self._transform(self.rows[block])
        if not (is_constant := _find_constant_rows(rows)).any():
            search = self._prepare_search(rows, queries, request)
            del rows  # the index has its own copy
            return search()
        query_count, varying_rows = queries.shape[0], np.flatnonzero(~is_constant)
        if len(varying_rows):
            varying_request = request._replace(k=request.k and min(request.k, len(varying_rows)))
            neighbors = self._prepare_search(rows[varying_rows], queries, varying_request)()
            neighbors = neighbors._replace(indices=varying_rows[neighbors.indices])
        elif request.k is None:
            neighbors = NeighborLists(np.empty(0), varying_rows, np.zeros(query_count + 1, np.int64))
        else:
            neighbors = NeighborLists(np.empty((query_count, 0)), np.empty((query_count, 0), np.int64))
        if request.k is None:
            return neighbors
        constant_rows = np.tile(
            np.flatnonzero(is_constant)[: request.k - neighbors.indices.shape[1]], (query_count, 1)
        )
        return NeighborLists(
            np.hstack([neighbors.distances, np.full(constant_rows.shape, np.nan)]),
            np.hstack([neighbors.indices, constant_rows]),
        )


def factorize_inverse_covariance(metric: ExternalMetric) -> FloatArray | None:
    """Return a lower triangular F for which F @ F.T is VI, or None if SciPy must compute the distances."""
    matrix = np.asarray(metric.params["VI"], float)
    matrix = (matrix + matrix.T) / 2  # only the symmetric part affects a distance
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        if metric.is_format_1:  # its VI can be indefinite
            return None
    # Equilibration makes the accuracy independent of the columns' units. The floor keeps it from amplifying
    # a diagonal element that is only a rounding error.
    diagonal = matrix.diagonal()
    scales = np.sqrt(np.maximum(diagonal, np.finfo(float).eps * diagonal.max() or 1))
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scales, scales))
    upper = np.linalg.qr((eigenvectors * np.sqrt(eigenvalues.clip(0))).T, mode="r")
    return np.ascontiguousarray(scales[:, None] * upper.T)


def _select_origin(rows: FloatArray) -> FloatArray:
    """Return a point near most rows. Subtracting it limits the rounding error of their products."""
    middle = len(rows) // 2
    median = np.sort(rows, axis=0)[middle]
    with np.errstate(over="ignore"):
        deviations = np.abs(rows - median).max(axis=1)
    is_outlier = deviations[0] / _MAX_ORIGIN_DEVIATIONS > np.sort(deviations)[middle] > 0
    return median if is_outlier else rows[0].copy()


def _find_constant_rows(rows: Array) -> BoolArray:
    is_constant = rows[:, 0] == rows[:, -1]
    if is_constant.any():
        candidates = rows[is_constant]
        is_constant[is_constant] = (candidates == candidates[:, :1]).all(axis=1)
    return is_constant
