"""The public search methods: `kneighbors`, `radius_neighbors` and their graphs."""

from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from knnfast._core.arrays import Array, FloatArray, IndexArray, TableLike
from knnfast._core.denormals import preserve_denormals
from knnfast._core.filters import Where, get_where_option
from knnfast._core.merging import sort_ragged
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.resource_limits import check_result_size
from knnfast._core.search import validate_radii
from knnfast._core.table_batches import count_rows
from knnfast._core.voting import VoteRule
from knnfast.estimators import _sklearn_internals
from knnfast.estimators._base import NeighborsEstimator
from knnfast.estimators._batches import run_query
from knnfast.estimators._graphs import Graph, check_symmetrize, create_graph, symmetrize_neighbors
from knnfast.estimators._parameters import check_parameter, resolve_k
from knnfast.estimators._queries import NearestQuery, Query, RadiusQuery
from knnfast.estimators._state import Attributes
from knnfast.estimators._training_set import TrainingSet


# scikit-learn's graph functions accept an estimator only if it derives from their mixins.
class KNeighborsMixin(NeighborsEstimator[Any], _sklearn_internals.KNeighborsMixin):
    n_neighbors: int | str

    @property
    def n_neighbors_(self) -> int:
        """The number of neighbours in use, which differs from `n_neighbors` only if that is "sqrt"."""
        return self._resolve_k(self.n_neighbors, self._get_state().training)

    def _resolve_k(self, k: object, training: TrainingSet[Any]) -> int:
        if type(k) is int and k >= 1:  # the usual case, which a one-row query needs to be fast
            return k
        is_binary = is_classifier(self) and all(len(classes) == 2 for classes in training.targets.classes)
        return resolve_k(k, training.slot_total, prefer_odd=is_binary)

    def _create_state(self, training: TrainingSet[Any]) -> tuple[Any, Attributes]:
        if self.n_neighbors is not None:  # as in scikit-learn, k may be left to each call
            self._resolve_k(self.n_neighbors, training)
        return super()._create_state(training)

    @overload
    def kneighbors(
        self,
        X: TableLike | None = None,
        n_neighbors: int | str | None = None,
        return_distance: Literal[True] = True,
        *,
        where: Where | None = None,
    ) -> tuple[FloatArray, IndexArray]: ...
    @overload
    def kneighbors(
        self,
        X: TableLike | None = None,
        n_neighbors: int | str | None = None,
        *,
        return_distance: Literal[False],
        where: Where | None = None,
    ) -> IndexArray: ...
    @overload
    def kneighbors(
        self,
        X: TableLike | None = None,
        n_neighbors: int | str | None = None,
        return_distance: bool = True,
        *,
        where: Where | None = None,
    ) -> tuple[FloatArray, IndexArray] | IndexArray: ...
    @preserve_denormals
    def kneighbors(
        self,
        X: TableLike | None = None,
        n_neighbors: int | str | None = None,
        return_distance: bool = True,
        *,
        where: Where | None = None,
    ) -> tuple[FloatArray, IndexArray] | IndexArray:
        """Find the k nearest training rows of each query.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        n_neighbors : int or "sqrt", default=None
            The number of neighbours, k. None uses the estimator's `n_neighbors`.
        return_distance : bool, default=True
            Whether to return the distances as well as the indices.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        distances : ndarray of shape (n_queries, k), dtype=float64
            The distances, in ascending order. Returned only with ``return_distance=True``.
        indices : ndarray of shape (n_queries, k), dtype=int64
            The training row indices. Rows at the same distance are in ascending order.

        Raises
        ------
        ValueError
            If k exceeds the number of training rows that can be neighbours, or if a query is constant under
            ``metric="correlation"``.

        Examples
        --------
        >>> from knnfast import NearestNeighbors
        >>> model = NearestNeighbors(n_neighbors=2).fit([[0], [1], [5]])
        >>> model.kneighbors([[4]])
        (array([[1., 3.]]), array([[2, 1]]))
        >>> model.kneighbors(n_neighbors=1, return_distance=False).ravel()
        array([1, 0, 1])
        """
        return self._get_snapshot()._find_nearest(X, n_neighbors, return_distance, where)

    def _find_nearest(
        self, X: TableLike | None, n_neighbors: object, return_distance: bool, where: Where | None
    ) -> Any:
        training = self._get_state().training
        table = self._validate_queries(X, training)
        k = self._resolve_k(self.n_neighbors if n_neighbors is None else n_neighbors, training)
        query = NearestQuery(training, VoteRule(k), self.n_jobs, counts_slots=False)
        query.set_filter(where, table)
        query.check_neighbor_count(is_leave_one_out=X is None)
        check_result_size(
            count_rows(table) * k * (16 if return_distance else 8), "use a smaller k or fewer queries"
        )
        is_search_result = return_distance and training.rows.full_index is not None

        def select_output(neighbors: NeighborLists) -> tuple[FloatArray, IndexArray] | IndexArray:
            query.check_neighbors(neighbors)
            return (neighbors.distances, neighbors.indices) if return_distance else neighbors.indices

        get_output_bytes = None if is_search_result else lambda: 0
        return run_query(query, table, select_output, get_output_bytes, self._get_progress_title())

    @preserve_denormals
    def kneighbors_graph(
        self,
        X: TableLike | None = None,
        n_neighbors: int | str | None = None,
        mode: str = "connectivity",
        *,
        symmetrize: str | None = None,
        where: Where | None = None,
    ) -> Graph:
        """Compute the sparse graph from each query to its k nearest training rows.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        n_neighbors : int or "sqrt", default=None
            The number of neighbours, k. None uses the estimator's `n_neighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the graph contains ones or distances. A distance of 0 is stored explicitly.
        symmetrize : {"union", "mutual"}, default=None
            Whether to make the graph symmetric: "union" links two rows if either is a neighbour of the other,
            and "mutual" if both are. It requires ``X=None``.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        graph : sparse matrix of shape (n_queries, n_samples_fit)
            The neighbours in CSR format, with each row sorted by distance. It is a `csr_matrix` or a
            `csr_array`, according to scikit-learn's ``sparse_interface`` setting.

        Raises
        ------
        ValueError
            If k exceeds the number of training rows that can be neighbours, or if a query is constant under
            ``metric="correlation"``.

        Examples
        --------
        >>> from knnfast import NearestNeighbors
        >>> model = NearestNeighbors(n_neighbors=2).fit([[0], [1], [5]])
        >>> model.kneighbors_graph([[4]], mode="distance").toarray()
        array([[0., 3., 1.]])
        """
        check_parameter("mode", mode)
        check_symmetrize(symmetrize)
        if symmetrize and X is not None:
            raise ValueError("symmetrize needs a graph among the training rows: pass X=None.")
        model = self._get_snapshot()
        nearest = NeighborLists(*model.kneighbors(X, n_neighbors, **get_where_option(where)))
        neighbors = symmetrize_neighbors(nearest, symmetrize)
        return create_graph(neighbors, mode, model.n_samples_fit_)

    def _call_overridden_search(
        self, X: TableLike | None, query: Query, where: Where | None
    ) -> NeighborLists | None:
        if getattr(self.kneighbors, "__func__", None) is KNeighborsMixin.kneighbors:
            return None
        if type(query) is not NearestQuery:
            raise ValueError(
                'multiclass="ovo" searches each class itself, so it cannot use an overridden kneighbors.'
            )
        search_k = query.get_search_k(X is None)
        arguments = () if search_k == query.k else (search_k,)
        distances, indices = self.kneighbors(X, *arguments, **get_where_option(where))
        return NeighborLists(np.asarray(distances, np.float64), np.asarray(indices, np.int64))


class RadiusNeighborsMixin(NeighborsEstimator[Any], _sklearn_internals.RadiusNeighborsMixin):
    radius: float

    def _find_within_radius(
        self, X: TableLike | None, radius: ArrayLike | None, where: Where | None
    ) -> NeighborLists:
        training = self._get_state().training
        table = self._validate_queries(X, training)
        radii = validate_radii(
            np.asarray(self.radius if radius is None else radius, np.float64),
            count_rows(table),
            training.space.metric,
        )
        query = RadiusQuery(training, VoteRule(None), self.n_jobs, radii)
        query.set_filter(where, table)
        return run_query(query, table, lambda neighbors: neighbors, None, self._get_progress_title())

    @overload
    def radius_neighbors(
        self,
        X: TableLike | None = None,
        radius: ArrayLike | None = None,
        return_distance: Literal[True] = True,
        sort_results: bool = False,
        *,
        where: Where | None = None,
    ) -> tuple[Array, Array]: ...
    @overload
    def radius_neighbors(
        self,
        X: TableLike | None = None,
        radius: ArrayLike | None = None,
        *,
        return_distance: Literal[False],
        sort_results: bool = False,
        where: Where | None = None,
    ) -> Array: ...
    @overload
    def radius_neighbors(
        self,
        X: TableLike | None = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        where: Where | None = None,
    ) -> tuple[Array, Array] | Array: ...
    @preserve_denormals
    def radius_neighbors(
        self,
        X: TableLike | None = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        where: Where | None = None,
    ) -> tuple[Array, Array] | Array:
        """Find all training rows within a radius of each query, including those on the boundary.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        radius : float or array-like of shape (n_queries,), default=None
            The largest distance, for all queries or for each query. None uses the estimator's `radius`.
        return_distance : bool, default=True
            Whether to return the distances as well as the indices.
        sort_results : bool, default=False
            Accepted for compatibility with scikit-learn. The neighbours are always sorted by distance.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        distances : ndarray of shape (n_queries,), dtype=object
            A float64 array of ascending distances for each query. Returned only with
            ``return_distance=True``.
        indices : ndarray of shape (n_queries,), dtype=object
            An int64 array of the corresponding training row indices for each query.

        Raises
        ------
        ValueError
            If `sort_results` is True and `return_distance` is False, as in scikit-learn.

        Examples
        --------
        >>> from knnfast import NearestNeighbors
        >>> model = NearestNeighbors(radius=1.0).fit([[0], [1], [5]])
        >>> distances, indices = model.radius_neighbors([[1], [4]])
        >>> distances.tolist()
        [array([0., 1.]), array([1.])]
        >>> indices.tolist()
        [array([1, 0]), array([2])]
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        neighbors = self._get_snapshot()._find_within_radius(X, radius, where)
        indices = neighbors.split_by_query(neighbors.indices)
        return (neighbors.split_by_query(neighbors.distances), indices) if return_distance else indices

    @preserve_denormals
    def radius_neighbors_graph(
        self,
        X: TableLike | None = None,
        radius: ArrayLike | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
        *,
        where: Where | None = None,
    ) -> Graph:
        """Compute the sparse graph from each query to the training rows within a radius, inclusive.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        radius : float or array-like of shape (n_queries,), default=None
            The largest distance, for all queries or for each query. None uses the estimator's `radius`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the graph contains ones or distances. A distance of 0 is stored explicitly.
        sort_results : bool, default=False
            Accepted for compatibility with scikit-learn. The neighbours are always sorted by distance.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        graph : sparse matrix of shape (n_queries, n_samples_fit)
            The neighbours in CSR format, with each row sorted by distance. It is a `csr_matrix` or a
            `csr_array`, according to scikit-learn's ``sparse_interface`` setting.

        Examples
        --------
        >>> from knnfast import NearestNeighbors
        >>> model = NearestNeighbors(radius=1.0).fit([[0], [1], [5]])
        >>> model.radius_neighbors_graph([[1], [4]]).toarray()
        array([[1., 1., 0.],
               [0., 0., 1.]])
        """
        check_parameter("mode", mode)
        model = self._get_snapshot()
        return create_graph(model._find_within_radius(X, radius, where), mode, model.n_samples_fit_)

    def _call_overridden_search(
        self, X: TableLike | None, query: Query, where: Where | None
    ) -> NeighborLists | None:
        if getattr(self.radius_neighbors, "__func__", None) is RadiusNeighborsMixin.radius_neighbors:
            return None
        distances, indices = self.radius_neighbors(X, **get_where_option(where))
        offsets = np.cumsum([0, *map(len, indices)])
        flat_indices = np.concatenate([[], *indices]).astype(np.int64)
        return sort_ragged(NeighborLists(np.concatenate([[], *distances]), flat_indices, offsets))
