"""`Index`, the public handle on a `RowStore`. Pickles name this module, so it cannot move."""

import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from knnfast._core import serialization
from knnfast._core.array_input import expand_empty_vectors
from knnfast._core.arrays import Array, FloatArray, IndexArray, Rows, TableLike, may_contain_masked_values
from knnfast._core.candidates import validate_candidates
from knnfast._core.columns import align_by_column
from knnfast._core.dataframes import get_column_names, is_dataframe, is_pandas_frame, normalize_frame
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import InputError, label_error_columns, offset_error_rows
from knnfast._core.filters import Filter, Where, read_where
from knnfast._core.metrics import Metric, has_sparse_kernel
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.planner.planner import defer_builds
from knnfast._core.row_filter import RowFilter
from knnfast._core.row_store import RowStore
from knnfast._core.search import SearchReport, SearchRequest, validate_radii
from knnfast._core.sparse_input import to_rows
from knnfast._core.table_batches import Table, count_rows, split_source
from knnfast._core.threads import validate_n_jobs
from knnfast._core.validation import check_column_names, validate_k
from knnfast._results import Batch
lazy from knnfast import _index_file, _migration


class Index:
    """Exact nearest-neighbour search over the rows of `X`.

    Every distance is computed in float64 from the coordinates. Neighbours are sorted by distance, and rows
    at the same distance by row index. The result does not depend on `algorithm`, `n_jobs` or the CPU.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
        The rows to index, of any real dtype. They are copied, unless `X` is a read-only memory map.
        There may be none.
    metric : str, default="minkowski"
        One of "minkowski", "euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "hamming",
        "haversine", "nan_euclidean", "jaccard" and "inner_product", whose distance is minus the product.
        Sparse rows support "euclidean", "sqeuclidean", "manhattan", "cosine", "jaccard" and "inner_product".
        With ``packed=True``, the metric is "hamming" or "jaccard".
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    feature_weights : array-like of shape (n_features,), Series or dict, default=None
        A factor from 0 to 1e100 for each column's term in the distance.
        A Series or a dict is matched to the columns by label, and a column that it omits has weight 1.
    packed : bool, default=False
        Whether each row is a bit string, as returned by ``np.packbits(bits, axis=1)``.
    algorithm : str, default="auto"
        A hint that affects only speed. With "auto", "kd_tree" and "ball_tree", a cost model selects the
        strategy. "brute" scans all rows, unless duplicates or tight clusters would make a scan slow. The
        strategy names "exact", "scan", "tree", "coded_tree", "cells" and "projection" force that strategy,
        or the most similar one that the metric supports.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.

    Attributes
    ----------
    rows : ndarray or csr_array of shape (n_rows, n_features)
        The rows that are not removed, read-only. They are booleans for "jaccard" without `packed`.
    row_indices : ndarray of shape (n_rows,), dtype=int64
        The index of each of `rows`. With ``Q=None``, the results are in this order.
    last_search : SearchReport or None
        The strategy and the work counters of the latest search.

    Examples
    --------
    >>> from knnfast import Index
    >>> index = Index([[0, 0], [3, 4], [6, 8]])
    >>> distances, indices = index.query([[3, 3]], k=2)
    >>> indices
    array([[1, 0]])
    """

    @preserve_denormals
    def __init__(
        self,
        X: TableLike,
        metric: str | Metric = "minkowski",
        p: float = 2,
        feature_weights: ArrayLike | Mapping[Any, float] | None = None,
        packed: bool = False,
        algorithm: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        rows = to_rows(X, "X", keep_frame_sparse=is_pandas_frame(X) and has_sparse_kernel(metric, p))
        self.columns = get_column_names(X)
        if not isinstance(metric, Metric):
            if feature_weights is not None:
                feature_weights = align_by_column(
                    feature_weights, self.columns, rows.shape[1], "feature_weights", 1
                )
            metric = Metric.from_options(metric, p, feature_weights, packed, rows.shape[1])
        self.n_jobs = validate_n_jobs(n_jobs)
        with label_error_columns(self.columns):
            self._store = RowStore.create(rows, metric, algorithm, self.n_jobs)
        self._update_lock = threading.RLock()  # queries need none, since the store is immutable
        self._last_search: SearchReport | None = None

    def __len__(self) -> int:
        return self._store.row_count

    def __repr__(self) -> str:
        row_count, column_count = len(self), self._store.backend.column_count
        return f"<knnfast.Index of {row_count} rows and {column_count} columns, {self.metric.name}>"

    @property
    def metric(self) -> Metric:
        """The validated metric and its options. Another `Index` accepts it as `metric`."""
        return self._store.backend.metric

    @property
    def algorithm(self) -> str:
        """The `algorithm` argument. `last_search` reports the strategy that was used."""
        return self._store.backend.algorithm

    @property
    @preserve_denormals
    def rows(self) -> Rows:
        """The rows that are not removed: a read-only ndarray or `csr_array` of shape (n_rows, n_features)."""
        return self._compact_store().get_rows()

    @property
    def row_indices(self) -> IndexArray:
        """The ascending index of each of `rows`. It differs from its position once a row is removed."""
        return self._store.get_row_indices()

    @property
    def last_search(self) -> SearchReport | None:
        """The strategy and the work counters of the latest search, or None before the first search.

        Its fields are `strategy`, `boxes`, `leaves`, `scanned_rows`, `refined_rows` and `exact_distances`.
        """
        return self._last_search

    @preserve_denormals
    def query(
        self, Q: TableLike | None, k: int, include_self: bool = False, *, where: Where | None = None
    ) -> tuple[FloatArray, IndexArray]:
        """Find the `k` nearest rows of each query.

        Parameters
        ----------
        Q : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each indexed row a query, and excludes it from its own neighbours.
        k : int
            The number of neighbours, from 1 to the number of rows that can be neighbours.
        include_self : bool, default=False
            With ``Q=None``, whether to list each row as its own first neighbour, at distance 0. Under
            "inner_product" it is ranked by its distance instead, like any other row.
        where : boolean mask of shape (n_rows,), or filter, default=None
            The rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an `ExclusionFilter`,
            or several joined by ``&``. The result is as if only those rows were indexed, with their indices.

        Returns
        -------
        distances : ndarray of shape (n_queries, k), dtype=float64
            The distances, in ascending order.
        indices : ndarray of shape (n_queries, k), dtype=int64
            The row indices. Rows at the same distance are in ascending order.

        Raises
        ------
        ValueError
            If `where` allows fewer than `k` rows for a query. `query_radius` has no such limit.

        Examples
        --------
        >>> from knnfast import Index
        >>> Index([[0], [1], [5]]).query(None, k=1)
        (array([[1.],
               [1.],
               [4.]]), array([[1],
               [0],
               [1]]))
        """
        store, queries = self._validate_queries(Q, include_self)
        if Q is None and not include_self:
            k = validate_k(k, max(store.row_count - 1, 0), "other training rows")
        else:
            k = validate_k(k, store.row_count)
        neighbors = self._search(store, SearchRequest(queries, k, None, include_self, self.n_jobs), where)
        return neighbors.distances, neighbors.indices

    def query_batches(
        self,
        source: TableLike | Iterable[TableLike],
        k: int,
        batch_size: int | None = None,
        *,
        where: Where | None = None,
    ) -> Iterator[Batch]:
        """Find the `k` nearest rows for one batch of queries at a time, if they do not all fit in memory.

        All batches search the rows that the index has at the time of this call.

        Parameters
        ----------
        source : table or iterable of tables
            The queries: an array, memory map, sparse matrix or data frame, or an iterable of those, which is
            read one item at a time.
        k : int
            The number of neighbours, from 1 to the number of rows.
        batch_size : int, default=None
            The largest number of rows in a batch. None splits a single table into batches of 65,536 rows, and
            does not split the items of an iterable.
        where : boolean mask of shape (n_rows,), or filter, default=None
            The rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an `ExclusionFilter`,
            or several joined by ``&``. A filter covers the queries of all batches.

        Yields
        ------
        batch : Batch
            A tuple of the distances and the indices, as `query` returns them for the queries of the batch.
            They are also available as ``batch.distances`` and ``batch.indices``.

        Examples
        --------
        >>> from knnfast import Index
        >>> for distances, indices in Index([[0], [9]]).query_batches([[1], [7], [9]], k=1, batch_size=2):
        ...     print(indices.ravel(), distances.ravel())
        [0 1] [1. 2.]
        [1] [0.]
        """
        store = self._store
        k = validate_k(k, store.row_count)
        batches, query_count = split_source(source, batch_size, self._to_table)
        row_filter = None
        if where is not None:
            row_filter = read_where(where, None, store.next_index, store.next_index - store.row_count)
            if query_count is not None:
                row_filter.check_query_count(query_count)
        return self._iter_results(self.__copy__(), batches, k, row_filter)

    def _to_table(self, Q: Any) -> Table:
        """Return a table whose rows can be sliced. A frame is converted one batch at a time."""
        if is_dataframe(Q) and get_column_names(Q):
            return normalize_frame(Q)
        return self._convert_queries(Q)

    def _iter_results(
        self, snapshot: Index, batches: Iterable[Table], k: int, row_filter: RowFilter | None
    ) -> Iterator[Batch]:
        start = 0
        for batch in batches:
            stop = start + count_rows(batch)
            where = None
            if row_filter is not None:
                row_filter.check_query_count(stop, allows_more=True)
                where = Filter(row_filter.select_queries(slice(start, stop)))
            with offset_error_rows(start):
                result = snapshot.query(batch, k, where=where)
            start, self._last_search = stop, snapshot.last_search
            yield Batch(result, ("distances", "indices"))
        if row_filter is not None:
            row_filter.check_query_count(start)

    @preserve_denormals
    def query_radius(
        self,
        Q: TableLike | None,
        radius: ArrayLike,
        include_self: bool = False,
        *,
        where: Where | None = None,
        max_neighbors: int | None = None,
    ) -> tuple[FloatArray, IndexArray, IndexArray]:
        """Find all rows within `radius` of each query, including those on the boundary.

        Parameters
        ----------
        Q : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each indexed row a query, and excludes it from its own neighbours.
        radius : float or array-like of shape (n_queries,)
            The largest distance, for all queries or for each query. It is >= 0, except under "inner_product".
        include_self : bool, default=False
            With ``Q=None``, whether to list each row as its own first neighbour, at distance 0. Under
            "inner_product" it is ranked by its distance instead, like any other row.
        where : boolean mask of shape (n_rows,), or filter, default=None
            The rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an `ExclusionFilter`,
            or several joined by ``&``. The result is as if only those rows were indexed, with their indices.
        max_neighbors : int, default=None
            The most neighbours to return for a query, which are the nearest ones. `radius` may be infinite.

        Returns
        -------
        distances : ndarray of shape (n_neighbors_total,), dtype=float64
            The distances of all queries' neighbours, concatenated. Each query's are in ascending order.
        indices : ndarray of shape (n_neighbors_total,), dtype=int64
            The corresponding row indices.
        offsets : ndarray of shape (n_queries + 1,), dtype=int64
            The neighbours of query ``i`` are the elements ``offsets[i]:offsets[i + 1]`` of both arrays.

        Examples
        --------
        >>> from knnfast import Index
        >>> Index([[0], [1], [5]]).query_radius([[0], [4]], radius=1)
        (array([0., 1., 1.]), array([0, 1, 2]), array([0, 2, 3]))
        """
        store, queries = self._validate_queries(Q, include_self)
        radii = validate_radii(radius, store.row_count if queries is None else queries.shape[0], self.metric)
        if max_neighbors is not None:
            max_neighbors = _validate_max_neighbors(max_neighbors)
        request = SearchRequest(queries, None, radii, include_self, self.n_jobs, max_neighbors=max_neighbors)
        neighbors = self._search(store, request, where)
        return neighbors.distances, neighbors.indices, neighbors.get_offsets()

    @preserve_denormals
    def count_within_radius(
        self, Q: TableLike | None, radius: ArrayLike, *, where: Where | None = None
    ) -> IndexArray:
        """Count the rows that `query_radius` would return, in memory that does not depend on the counts.

        Parameters
        ----------
        Q : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each indexed row a query, and omits it from its own count.
        radius : float or array-like of shape (n_queries,)
            The largest distance, for all queries or for each query. It is >= 0, except under "inner_product".
        where : boolean mask of shape (n_rows,), or filter, default=None
            The rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an `ExclusionFilter`,
            or several joined by ``&``.

        Returns
        -------
        counts : ndarray of shape (n_queries,), dtype=int64
            The number of rows within `radius` of each query, including those on the boundary.

        Examples
        --------
        >>> from knnfast import Index
        >>> Index([[0], [1], [5]]).count_within_radius([[0], [4]], radius=1)
        array([2, 1])
        """
        store, queries = self._validate_queries(Q, False)
        radii = validate_radii(radius, store.row_count if queries is None else queries.shape[0], self.metric)
        request = SearchRequest(queries, radii=radii, n_jobs=self.n_jobs, counts_only=True)
        return self._search(store, request, where).get_counts()

    @preserve_denormals
    def rerank(self, Q: TableLike, candidate_indices: ArrayLike, k: int) -> tuple[FloatArray, IndexArray]:
        """Find the `k` nearest among each query's candidates, such as the results of an approximate search.

        Parameters
        ----------
        Q : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.
        candidate_indices : array-like of int of shape (n_queries, n_candidates)
            The row indices to consider for each query. -1 is skipped, and a repeated index counts once.
        k : int
            The number of neighbours. Each query needs at least this many distinct candidates.

        Returns
        -------
        distances : ndarray of shape (n_queries, k), dtype=float64
            The distances, in ascending order.
        indices : ndarray of shape (n_queries, k), dtype=int64
            The row indices. Rows at the same distance are in ascending order.

        Examples
        --------
        >>> from knnfast import Index
        >>> Index([[0], [1], [5]]).rerank([[0]], [[2, -1, 1]], k=1)
        (array([[1.]]), array([[1]]))
        """
        store, queries = self._validate_queries(Q, False)
        if queries is None:
            raise TypeError("rerank needs the queries as Q. For the indexed rows, pass index.rows.")
        k = validate_k(k, store.row_count)
        candidates = validate_candidates(candidate_indices, k, queries.shape[0], store.find_positions)
        neighbors = self._search(
            store, SearchRequest(queries, k, n_jobs=self.n_jobs, candidates=candidates), None
        )
        return neighbors.distances, neighbors.indices

    @preserve_denormals
    def add(self, X: TableLike) -> IndexArray:
        """Append rows, which receive the next row indices.

        New rows are scanned exactly until the queries have cost as much as rebuilding the search structure.
        A query in another thread sees all of the new rows or none of them.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_new_rows, n_features)
            The rows to append. They are copied.

        Returns
        -------
        row_indices : ndarray of shape (n_new_rows,), dtype=int64
            The indices of the new rows.

        Examples
        --------
        >>> from knnfast import Index
        >>> index = Index([[0], [1]])
        >>> index.add([[5]])
        array([2])
        >>> len(index)
        3
        """
        check_column_names(self.columns, X, "X")
        with self._update_lock, label_error_columns(self.columns):
            store = self._store
            extended = store.append_rows(to_rows(X, "X", store.backend.is_sparse), self.n_jobs)
            row_indices = np.arange(store.next_index, extended.next_index, dtype=np.int64)
            self._store = extended
        return row_indices

    @preserve_denormals
    def remove_rows(self, row_indices: ArrayLike | Set[int]) -> None:
        """Remove rows. The other rows keep their indices, and an index is never reused.

        A removed row is never returned, and is absent from any file or pickle that is saved afterwards. Its
        memory is freed once a quarter of the stored rows are removed. A filter still has an element for it.
        A query in another thread sees all of the removals or none of them.

        Parameters
        ----------
        row_indices : int or array-like of int of shape (n_removed_rows,)
            The indices of the rows to remove. A repeated index counts once.

        Raises
        ------
        ValueError
            If an index is not that of a row, or its row was removed already. No row is removed then.

        Examples
        --------
        >>> from knnfast import Index
        >>> index = Index([[0], [1], [5]])
        >>> index.remove_rows([0, 1])
        >>> index.query([[0]], k=1)
        (array([[5.]]), array([[2]]))
        """
        indices = _validate_row_indices(row_indices)
        with self._update_lock:
            self._store = self._store.remove_rows(indices, self.n_jobs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows, the options and the column names to one file, without pickle.

        The file is replaced atomically: if the call fails, an existing file at `path` is unchanged.

        Parameters
        ----------
        path : str or path-like
            The file to write.

        Examples
        --------
        >>> from knnfast import Index
        >>> Index([[0], [1]]).save("rows.knnfast")
        """
        _index_file.save_index(path, self._store, self.n_jobs, self.columns)

    @classmethod
    @preserve_denormals
    def load(cls, path: str | os.PathLike[str], mmap: bool = False) -> Self:
        """Open a file that `save` wrote, and rebuild its search structure.

        Parameters
        ----------
        path : str or path-like
            The file to read.
        mmap : bool, default=False
            Whether to map the rows into memory instead of copying them, so that processes share them.
            A mapped file must not be overwritten in place, for example by ``cp``. `save` replaces it safely.

        Returns
        -------
        index : Index
            The loaded index.

        Raises
        ------
        ValueError
            If the file is truncated, damaged or inconsistent, or has a newer format.

        Examples
        --------
        >>> from knnfast import Index
        >>> Index([[0], [1]]).save("rows.knnfast")
        >>> len(Index.load("rows.knnfast"))
        2
        """
        try:
            rows, options, columns, numbering = _index_file.load_index(path, mmap)
            index = cls(rows, **options)
            if numbering:
                index._store = index._store.assign_indices(*numbering)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            reason = f"its header lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{os.fspath(path)} is not an index that can be opened: {reason}") from None
        index.columns = columns
        return index

    def _search(self, store: RowStore, request: SearchRequest, where: Where | None) -> NeighborLists:
        try:  # a context manager would slow down one-row queries
            result = store.search(request, where)
        except InputError as error:
            if request.queries is None and error.row is not None:
                error = error.relocate(int(store.get_row_indices()[error.row]), error.column)
            raise error.with_column_label(self.columns) from None
        self._last_search = result.report
        return result.neighbors

    def _compact_store(self) -> RowStore:
        if (store := self._store).removals is not None:
            with self._update_lock:
                self._store = store = self._store.compact(self.n_jobs)
        return store

    def _validate_queries(self, Q: TableLike | None, include_self: bool) -> tuple[RowStore, Rows | None]:
        if Q is None:
            with defer_builds():
                return self._compact_store(), None
        if include_self:
            raise ValueError("include_self=True needs the training rows as the queries: pass Q=None")
        return self._store, self._convert_queries(Q)

    def _convert_queries(self, Q: TableLike) -> Rows:
        backend = self._store.backend
        if self.columns is not None:
            check_column_names(self.columns, Q, "Q")
        elif type(Q) is not np.ndarray or Q.ndim != 2:
            Q = expand_empty_vectors(Q, backend.column_count)
        return to_rows(Q, "Q", backend.is_sparse)

    def __copy__(self) -> Self:
        """Share the immutable store and its lock. The default would rebuild it from the pickled state."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __getstate__(self) -> serialization.State:
        """Return the rows and the options. The search structure depends on the CPU, so it is rebuilt."""
        store = self._store
        backend, has_removed_rows = store.backend, store.row_count < store.next_index
        return {
            "version": serialization.PICKLE_FORMAT,
            "rows": serialization.dump_rows(store.get_rows()),
            "numbering": (store.get_row_indices(), store.next_index) if has_removed_rows else None,
            "metric": serialization.dump_metric(backend.metric),
            "algorithm": backend.algorithm,
            "n_jobs": self.n_jobs,
            "columns": _index_file.dump_column_names(self.columns),
        }

    @preserve_denormals
    def __setstate__(self, state: serialization.State) -> None:
        serialization.check_pickle_format(state["version"], type(self))
        if state["version"] == 1:
            state = _migration.migrate_index(state)
        rows, metric = serialization.load_rows(state["rows"]), serialization.load_metric(state["metric"])
        Index.__init__(self, rows, metric, algorithm=state["algorithm"], n_jobs=state["n_jobs"])
        self.columns = _index_file.load_column_names(state["columns"])
        if state["numbering"]:
            self._store = self._store.assign_indices(*state["numbering"])


def _validate_row_indices(row_indices: Any) -> Array:
    """Return the distinct indices."""
    indices = np.asarray(list(row_indices) if isinstance(row_indices, Set | Iterator) else row_indices)
    if indices.dtype == object:
        indices = np.array(indices.tolist())
    if indices.size and (indices.dtype.kind not in "iu" or may_contain_masked_values(row_indices)):
        remedy = " Convert a mask with np.flatnonzero." if indices.dtype == np.bool_ else ""
        raise TypeError(f"row_indices must be integers, got {indices.dtype} values.{remedy}")
    return indices.ravel() if indices.size < 2 else np.unique(indices)


def _validate_max_neighbors(max_neighbors: Any) -> int:
    if isinstance(max_neighbors, bool) or not hasattr(max_neighbors, "__index__") or max_neighbors < 1:
        raise ValueError(f"max_neighbors must be None or an integer >= 1, got {max_neighbors!r}")
    return operator.index(max_neighbors)
