"""Prediction and search over Dask arrays and data frames, on the current Dask client or scheduler."""

import copy
import itertools
import math
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from knnfast._core.arrays import Array, TableLike, is_sparse
from knnfast._core.dataframes import is_dataframe
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import InputError, offset_error_rows
from knnfast._core.filters import Filter, Where, validate_where
from knnfast._core.merging import merge_neighbors
from knnfast._core.neighbor_lists import PADDING_INDEX, NeighborLists
from knnfast._core.search import SearchRequest
from knnfast._core.sparse_input import to_rows
from knnfast._core.table_batches import Table, count_rows, iter_batches, slice_rows
from knnfast._core.threads import count_usable_cores, limit_threads
from knnfast._core.validation import validate_k
from knnfast._index import Index
from knnfast._preprocessing.tables import count_columns

try:
    import cloudpickle
    import dask
    import dask.array as da
    from dask.delayed import Delayed
    from dask.sizeof import sizeof
    from dask.typing import DaskCollection
    from distributed import get_worker
except ImportError as error:
    raise ImportError('knnfast.dask needs Dask: pip install "dask[array,distributed]"') from error

__all__ = ["ShardedIndex", "predict", "predict_proba"]

_PARTITION_ELEMENTS = 1 << 22  # for a table that is not yet a Dask collection
_MERGE_FAN_IN = 8


class _Partition(NamedTuple):
    rows: Delayed
    position: int  # its index among the partitions
    # Both are NaN where Dask does not know them.
    row_count: float
    first_row: float


def _list_partitions(table: Any, argument: str, outputs_per_row: int = 1) -> list[_Partition]:
    row_counts: Sequence[float]
    if isinstance(table, da.Array):
        if table.ndim != 2:
            raise ValueError(f"The Dask array must be 2-D, (rows, columns), but has shape {table.shape}.")
        table = table.rechunk({1: -1}) if table.numblocks[1] > 1 else table
        # Optimization would drop the futures of a persisted array, and the cluster would release its data.
        parts, row_counts = table.to_delayed(optimize_graph=False).ravel(), table.chunks[0]
    elif dask.is_dask_collection(table):
        parts = table.to_delayed()  # Dask can fuse partitions here, so `npartitions` may be larger
        row_counts = [math.nan] * len(parts)
    else:
        table = table if is_dataframe(table) else to_rows(table, argument)
        batches = list(
            iter_batches(table, _PARTITION_ELEMENTS // max(count_columns(table), outputs_per_row))
        ) or [table]
        parts, row_counts = (
            [dask.delayed(batch, traverse=False) for batch in batches],
            list(map(count_rows, batches)),
        )
    first_rows = itertools.accumulate(row_counts, initial=0.0)
    return list(map(_Partition, parts, itertools.count(), row_counts, first_rows, strict=False))


def _measure_partitions(partitions: list[_Partition]) -> list[_Partition]:
    """Compute the row counts that Dask does not know."""
    if not any(math.isnan(part.row_count) for part in partitions):
        return partitions
    row_counts = dask.compute(*(dask.delayed(count_rows)(part.rows) for part in partitions))
    first_rows = itertools.accumulate(row_counts, initial=0)
    parts = (part.rows for part in partitions)
    return list(map(_Partition, parts, itertools.count(), row_counts, first_rows, strict=False))


def _count_task_cores() -> int:
    """Return one task's share of the cores. Each thread of a worker or local scheduler runs a task."""
    try:
        return max(count_usable_cores() // get_worker().state.nthreads, 1)
    except ValueError:  # not on a worker
        return count_usable_cores() if threading.current_thread() is threading.main_thread() else 1


def _run_task[T](position: int, first_row: float, function: Callable[..., T], *arguments: object) -> T:
    """Call a function of one partition on the task's cores, and locate any error in the whole table."""
    with limit_threads(_count_task_cores()):
        if not math.isnan(first_row):
            with offset_error_rows(int(first_row)):
                return function(*arguments)
        try:
            return function(*arguments)
        except InputError as error:
            raise error.relocate(error.row, error.column, partition=position) from None


def _create_task(partition: _Partition, function: Callable[..., object], *arguments: object) -> Delayed:
    key = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"  # Dask groups timings by this prefix
    return dask.delayed(_run_task)(
        partition.position, partition.first_row, function, partition.rows, *arguments, dask_key_name=key
    )


def _concatenate_results(results: list[Delayed], partitions: list[_Partition], meta: Array) -> da.Array:
    """Join one result per partition. `meta` is an array of no rows with their dtype and trailing shape."""
    return da.concatenate(
        [
            da.from_delayed(result, (partition.row_count, *meta.shape[1:]), meta=meta)
            for result, partition in zip(results, partitions, strict=True)
        ]
    )


def predict(model: BaseEstimator, X: DaskCollection | TableLike) -> da.Array:
    """Apply ``model.predict`` to each partition of a Dask collection.

    Parameters
    ----------
    model : estimator
        A fitted estimator or pipeline. It is sent to each worker once.
    X : Dask array or data frame of shape (n_queries, n_features)
        The rows to predict. A table in memory is split into partitions.

    Returns
    -------
    predictions : dask.array.Array of shape (n_queries,) or (n_queries, n_outputs)
        A lazy array with one chunk for each partition of `X`.

    Examples
    --------
    >>> import dask.array as da
    >>> import knnfast.dask
    >>> model = knnfast.KNeighborsClassifier(1).fit([[0], [9]], [0, 1])
    >>> knnfast.dask.predict(model, da.from_array([[1], [8], [7]], chunks=2)).compute()
    array([0, 1, 1])
    """
    return _map_method(model, "predict", X)


def predict_proba(model: BaseEstimator, X: DaskCollection | TableLike) -> da.Array | list[da.Array]:
    """Apply ``model.predict_proba`` to each partition of a Dask collection.

    Parameters
    ----------
    model : estimator
        A fitted classifier or pipeline. It is sent to each worker once.
    X : Dask array or data frame of shape (n_queries, n_features)
        The rows to predict. A table in memory is split into partitions.

    Returns
    -------
    probabilities : dask.array.Array of shape (n_queries, n_classes), or a list of those
        A lazy array with one chunk for each partition of `X`. Several outputs give one array each.

    Examples
    --------
    >>> import dask.array as da
    >>> import knnfast.dask
    >>> model = knnfast.KNeighborsClassifier(2).fit([[0], [1], [9]], [0, 0, 1])
    >>> knnfast.dask.predict_proba(model, da.from_array([[0], [8]], chunks=1)).compute()
    array([[1. , 0. ],
           [0.5, 0.5]])
    """
    return _map_method(model, "predict_proba", X)


def _map_method(model: BaseEstimator, method: str, X: object) -> Any:
    partitions, example = _list_partitions(X, "X"), _compute_example(getattr(model, method), X)
    # All tasks depend on this one. The scheduler stores only the bytes, and reruns it if a worker is lost.
    shared_model = dask.delayed(pickle.loads)(dask.delayed(cloudpickle.dumps(model), traverse=False))
    meta = [output[:0] for output in example] if isinstance(example, list) else example[:0]
    results: list[Any] = [
        _create_task(partition, _predict, shared_model, method, meta) for partition in partitions
    ]
    if not isinstance(meta, list):
        return _concatenate_results(results, partitions, meta)
    return [
        _concatenate_results([result[index] for result in results], partitions, output_meta)
        for index, output_meta in enumerate(meta)
    ]


def _compute_example(method: Callable[[object], object], X: Any) -> Any:
    """Return a small result, for its dtype and shape. Dask computes only if the model rejects zero rows."""
    if not dask.is_dask_collection(X):
        return _convert_sets(method(slice_rows(X, slice(1))))
    try:
        return _convert_sets(
            method(np.empty((0, X.shape[1]), X.dtype) if isinstance(X, da.Array) else X._meta)
        )
    except ValueError:
        get_first_row = dask.delayed(lambda rows: slice_rows(rows, slice(1)))
        first_rows = (get_first_row(partition.rows).compute() for partition in _list_partitions(X, "X"))
        if (row := next(filter(count_rows, first_rows), None)) is None:
            raise
    return _convert_sets(method(row))


def _predict(rows: Table, model: BaseEstimator, method: str, meta: object) -> object:
    return _convert_sets(getattr(model, method)(rows)) if count_rows(rows) else meta


def _convert_sets(result: object) -> object:
    """Convert a list of label sets to an object array, and return any other result unchanged."""
    is_sets = isinstance(result, list) and all(isinstance(labels, set) for labels in result[:1])
    return np.array(result, object) if is_sets else result


@sizeof.register(Index)
def _estimate_index_bytes(index: Index) -> int:
    """Report an index's size, so that the scheduler moves queries to shards, not shards to queries."""
    rows = index.rows
    return 3 * (rows.data.nbytes + rows.indices.nbytes if is_sparse(rows) else rows.nbytes) // 2


class ShardedIndex:
    """An `Index` whose rows are distributed over Dask workers, with bit-identical results.

    Each partition of `X` becomes a shard, which is built immediately and stays in its worker's memory. Dask
    builds a shard again if its worker is lost.

    Parameters
    ----------
    X : Dask array or data frame of shape (n_rows, n_features)
        The rows to index. A table in memory is split into partitions.
    metric : str, default="minkowski"
        One of "minkowski", "euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "hamming",
        "haversine", "nan_euclidean", "jaccard" and "inner_product", whose distance is minus the product.
        With ``packed=True``, it is "hamming" or "jaccard".
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    feature_weights : array-like of shape (n_features,), Series or dict, default=None
        A factor from 0 to 1e100 for each column's term in the distance.
        A Series or a dict is matched to the columns by label, and a column that it omits has weight 1.
    packed : bool, default=False
        Whether each row is a bit string, as returned by ``np.packbits(bits, axis=1)``.
    algorithm : str, default="auto"
        A hint that affects only speed: "auto", "brute", "kd_tree", "ball_tree" or a strategy's name.
    n_jobs : int, default=None
        The number of threads for each task. It is limited to the task's share of its worker's cores.

    Examples
    --------
    >>> import dask.array as da
    >>> from knnfast.dask import ShardedIndex
    >>> index = ShardedIndex(da.from_array([[0], [1], [5], [6]], chunks=2))
    >>> len(index)
    4
    """

    def __init__(
        self,
        X: DaskCollection | TableLike,
        metric: str = "minkowski",
        p: float = 2,
        feature_weights: ArrayLike | Mapping[Any, float] | None = None,
        packed: bool = False,
        algorithm: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        # Each shard matches a Series or a dict to its columns. Dask must not look for task keys in them.
        weights = dask.delayed(copy.deepcopy(feature_weights), traverse=False)
        options = (metric, p, weights, packed, algorithm, n_jobs)
        shards = dask.persist(
            *(_create_task(part, _build_shard, options) for part in _list_partitions(X, "X"))
        )
        row_counts = dask.compute(*map(dask.delayed(len), shards))
        first_rows = itertools.accumulate(row_counts, initial=0)
        self._shards = [
            (shard, range(first_row, first_row + count))
            for shard, count, first_row in zip(shards, row_counts, first_rows, strict=False)
            if count
        ]
        self._row_count: int = sum(row_counts)
        if not self._row_count:
            raise ValueError("X must have at least one row, but has none (n_samples=0)")

    def __len__(self) -> int:
        return self._row_count

    def query(
        self, Q: DaskCollection | TableLike, k: int, *, where: Where | None = None
    ) -> tuple[da.Array | Array, da.Array | Array]:
        """Find the `k` nearest rows of each query, over all shards.

        Parameters
        ----------
        Q : array-like, data frame or Dask collection of shape (n_queries, n_features)
            The queries.
        k : int
            The number of neighbours, from 1 to the number of indexed rows.
        where : boolean mask of shape (n_rows,), or filter, default=None
            The rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an `ExclusionFilter`,
            or several joined by ``&``. Its arrays are in memory, and cover all shards and all queries.

        Returns
        -------
        distances : array of shape (n_queries, k), dtype=float64
            The distances, in ascending order. Both arrays are lazy Dask arrays if `Q` is a Dask collection.
        indices : array of shape (n_queries, k), dtype=int64
            The row indices in `X`. Rows at the same distance are in ascending order.

        Examples
        --------
        >>> import dask.array as da
        >>> from knnfast.dask import ShardedIndex
        >>> ShardedIndex(da.from_array([[0], [1], [5], [6]], chunks=2)).query([[3]], k=2)
        (array([[2., 2.]]), array([[1, 2]]))
        """
        if Q is None:
            raise TypeError(
                "ShardedIndex does not support Q=None. Pass the rows as Q, and exclude them in where."
            )
        k = validate_k(k, len(self))
        partitions, results = _list_partitions(Q, "Q", k * min(len(self._shards), _MERGE_FAN_IN)), []
        filters: Iterator[list[Delayed | None]] = itertools.repeat([None] * len(self._shards))
        if where is not None:
            partitions = _measure_partitions(partitions)
            filters = self._split_filter(where, partitions)
        for partition, shard_filters in zip(partitions, filters, strict=False):
            tasks = [
                _create_task(partition, _search_shard, shard, rows.start, k, row_filter)
                for (shard, rows), row_filter in zip(self._shards, shard_filters, strict=True)
            ]
            while len(tasks) > 1:
                groups = itertools.batched(tasks, _MERGE_FAN_IN, strict=False)
                # Dask optimizes the tasks in a list argument, which drops the futures of the shards. As
                # separate arguments they keep the shards alive for as long as the result exists.
                tasks = [dask.delayed(_merge_shard_results)(k, *group) for group in groups]
            if where is not None:
                tasks = [dask.delayed(_check_padding)(tasks[0], int(partition.first_row), k)]
            results += tasks
        distances = _concatenate_results(
            [result.distances for result in results], partitions, np.empty((0, k))
        )
        indices = _concatenate_results(
            [result.indices for result in results], partitions, np.empty((0, k), np.int64)
        )
        return (distances, indices) if dask.is_dask_collection(Q) else dask.compute(distances, indices)

    def _split_filter(self, where: Where, partitions: list[_Partition]) -> Iterator[list[Delayed | None]]:
        """Yield the filter of each shard, for each partition of the queries."""
        row_filter = validate_where(where, sum(int(part.row_count) for part in partitions), len(self))
        shard_filters = [row_filter.select_rows(np.arange(rows.start, rows.stop)) for _, rows in self._shards]
        for part in partitions:
            queries = slice(int(part.first_row), int(part.first_row + part.row_count))
            yield [
                dask.delayed(Filter(shard_filter.select_queries(queries)), traverse=False)
                for shard_filter in shard_filters
            ]


def _build_shard(rows: Table, options: tuple[Any, ...]) -> Index | tuple[()]:
    return Index(rows, *options) if count_rows(rows) else ()


@preserve_denormals
def _search_shard(
    queries: Table, shard: Index, first_row: int, k: int, where: Filter | None
) -> NeighborLists:
    """A shard may have fewer than k allowed rows, so its lists are padded."""
    store, rows = shard._validate_queries(queries, False)
    request = SearchRequest(rows, min(k, len(shard)), n_jobs=shard.n_jobs, pads_results=True)
    neighbors = shard._search(store, request, where)
    np.add(neighbors.indices, first_row, out=neighbors.indices, where=neighbors.indices != PADDING_INDEX)
    return neighbors


def _check_padding(neighbors: NeighborLists, first_row: int, k: int) -> NeighborLists:
    if (is_short := neighbors.indices[:, -1] == PADDING_INDEX).any():
        template = "where allows fewer than k={k} rows for {location} of {argument}. Use a smaller k."
        raise InputError(template, "Q", first_row + int(is_short.argmax()), k=str(k))
    return neighbors


@preserve_denormals
def _merge_shard_results(k: int, *parts: NeighborLists) -> NeighborLists:
    # Padding must follow the rows of later shards that are at the distance NaN too.
    has_padding = any((part.indices[:, -1] == PADDING_INDEX).any() for part in parts)
    return merge_neighbors(list(parts), k, _count_task_cores(), is_row_ordered=not has_padding)
