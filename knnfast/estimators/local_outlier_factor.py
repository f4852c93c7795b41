"""Outlier detection by local density."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn import neighbors
from sklearn.base import OutlierMixin
from sklearn.utils.metaestimators import available_if

from knnfast._backends.external_metric import MetricOption
from knnfast._core.arrays import FloatArray, IndexArray, TableLike
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import InputError, ParameterError, warn_caller
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.planner.planner import defer_builds
from knnfast._core.serialization import State
from knnfast._core.voting import VoteRule
from knnfast._preprocessing.encoding import CategoricalFeatures
from knnfast._preprocessing.feature_space import FeatureWeights
from knnfast._preprocessing.scaling import ScaleOption
from knnfast._preprocessing.targets import TargetLike
from knnfast.estimators._batches import run_query
from knnfast.estimators._queries import NearestQuery
from knnfast.estimators._search_mixins import KNeighborsMixin
from knnfast.estimators._state import Attributes
from knnfast.estimators._training_set import NeighborsState, TrainingSet

# These have scikit-learn's values.
_AUTO_OFFSET = -1.5
_DISTANCE_OFFSET = 1e-10  # keeps the density of duplicates finite
_DUPLICATE_SCORE = -1e7


@dataclasses.dataclass(frozen=True, eq=False)
class OutlierState(NeighborsState[Any]):
    k: int
    k_distances: FloatArray  # from each training row to its k-th neighbour
    densities: FloatArray

    def to_dict(self) -> State:
        return super().to_dict() | {"k": self.k, "k_distances": self.k_distances, "densities": self.densities}

    @classmethod
    def from_dict(cls, state: State) -> Self:
        return cls(
            TrainingSet.from_dict(state["training"]), state["k"], state["k_distances"], state["densities"]
        )


def _check_distances_defined(nearest: NeighborLists) -> NeighborLists:
    if (is_undefined := np.isnan(nearest.distances[:, -1])).any():
        template = (
            "{argument} at {location} has a defined distance to fewer than n_neighbors training rows. "
            "Drop or impute that row, or use another metric."
        )
        raise InputError(template, "X", int(is_undefined.argmax()))
    return nearest


def _compute_densities(nearest: NeighborLists, k_distances: FloatArray) -> FloatArray:
    reach_distances = k_distances.take(nearest.indices)
    np.maximum(reach_distances, nearest.distances, out=reach_distances)
    return 1 / (reach_distances.mean(axis=1) + _DISTANCE_OFFSET)


def _compute_scores(
    nearest: NeighborLists, densities: FloatArray, training_densities: FloatArray
) -> FloatArray:
    return -training_densities.take(nearest.indices).mean(axis=1) / densities


def _check_novelty(model: LocalOutlierFactor) -> bool:
    if not model.novelty:
        raise AttributeError(
            "Scoring new rows is not available when novelty=False. For the training rows, use fit_predict "
            "or negative_outlier_factor_."
        )
    return True


def _check_no_novelty(model: LocalOutlierFactor) -> bool:
    if model.novelty:
        raise AttributeError("fit_predict is not available when novelty=True. Use novelty=False.")
    return True


@neighbors.LocalOutlierFactor.register
class LocalOutlierFactor(OutlierMixin, KNeighborsMixin):
    """Outlier detector that compares the density around each row with that around its neighbours.

    This is the local outlier factor of Breunig et al. It is about 1 for a typical row, and larger for an
    outlier. The scores are its negative, as in scikit-learn, and are always float64.

    Parameters
    ----------
    n_neighbors : int or "sqrt", default=20
        The number of neighbours, k. For n training rows, "sqrt" is round(√n), and k is at most n - 1.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        A hint for the search strategy. It affects only speed.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn, and ignored.
    metric : str or callable, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    contamination : "auto" or float, default="auto"
        The fraction of the training rows that are outliers, > 0 and <= 0.5. "auto" marks the factors
        above 1.5.
    novelty : bool, default=False
        Whether to score new rows with `predict`, `decision_function` and `score_samples`, instead of the
        training rows with `fit_predict`.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    scale : {"standard", "minmax", "robust"} or dict, default=None
        The column scaling to learn in `fit`. A dict maps column names or indices to these methods.
    feature_weights : array-like of shape (n_features,), dict or str, default=None
        A factor for each column's term in the distance, after scaling. A dict maps column names or indices to
        weights. "nca", "relief" and "mutual_info" learn the weights from `y`.
    categorical_features : array-like of str, int or bool, default=None
        The names, indices or mask of the columns to treat as unordered categories. It requires the metric
        "gower" or "hamming".
    progress : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    negative_outlier_factor_ : ndarray of shape (n_samples,)
        The score of each training row. Lower is more abnormal.
    offset_ : float
        The score below which a row is an outlier.
    n_neighbors_ : int
        The number of neighbours in use.
    effective_metric_ : str or callable
        The metric in use, such as "euclidean" for "minkowski" with ``p=2``.
    effective_metric_params_ : dict
        The keyword arguments of that metric.
    feature_weights_ : ndarray of shape (n_features,) or None
        The feature weights in use, or None if the columns are not weighted.
    n_samples_fit_ : int
        The number of training rows.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> from knnfast import LocalOutlierFactor
    >>> LocalOutlierFactor(2).fit_predict([[-1.1], [0.2], [101.1], [0.3]])
    array([ 1,  1, -1,  1])
    """

    _state_type = OutlierState

    negative_outlier_factor_: FloatArray
    offset_: float

    def __init__(
        self,
        n_neighbors: int | str = 20,
        *,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricOption = "minkowski",
        p: float | None = 2,
        metric_params: Mapping[str, Any] | None = None,
        contamination: float | str = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
        scale: ScaleOption = None,
        feature_weights: FeatureWeights = None,
        categorical_features: CategoricalFeatures = None,
        progress: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.contamination = contamination
        self.novelty = novelty
        self.n_jobs = n_jobs
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.progress = progress

    @property
    def n_neighbors_(self) -> int:
        """The number of neighbours in use, which is less than the number of training rows."""
        return self._get_state().k

    @preserve_denormals
    def fit(self, X: TableLike, y: TargetLike | None = None) -> Self:
        """Index the training rows, and compute their scores.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows. With ``metric="precomputed"``, their distances, of shape (n_samples,
            n_samples), and each query is then a row of distances to the training rows.
        y : array-like of shape (n_samples,), default=None
            The targets. They are used only if `feature_weights` is learned.

        Returns
        -------
        self : object
            The fitted estimator.

        Warns
        -----
        UserWarning
            If `n_neighbors` exceeds the number of rows, or if duplicate rows make some scores meaningless.
        """
        with defer_builds():
            return self._fit(X, y)

    @available_if(_check_no_novelty)
    def fit_predict(self, X: TableLike, y: TargetLike | None = None) -> IndexArray:
        """Fit to `X`, and mark its outliers. It requires ``novelty=False``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows. With ``metric="precomputed"``, their distances, of shape (n_samples,
            n_samples), and each query is then a row of distances to the training rows.
        y : array-like of shape (n_samples,), default=None
            The targets. They are used only if `feature_weights` is learned.

        Returns
        -------
        labels : ndarray of shape (n_samples,), dtype=int64
            -1 for an outlier, and 1 for any other row.
        """
        model = self.fit(X, y)._get_snapshot()
        return np.where(model.negative_outlier_factor_ < model.offset_, -1, 1)

    @available_if(_check_novelty)
    def predict(self, X: TableLike | None = None) -> IndexArray:
        """Mark the outliers among new rows.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), default=None
            New rows. None marks the training rows. It requires ``novelty=True``.

        Returns
        -------
        labels : ndarray of shape (n_queries,), dtype=int64
            -1 for an outlier, and 1 for any other row.
        """
        model = self._get_snapshot()
        model._get_state()
        is_outlier = (
            model.negative_outlier_factor_ < model.offset_ if X is None else model.decision_function(X) < 0
        )
        return np.where(is_outlier, -1, 1)

    @available_if(_check_novelty)
    def decision_function(self, X: TableLike) -> FloatArray:
        """Compute the scores of new rows, shifted so that those of outliers are negative.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            New rows. It requires ``novelty=True``.

        Returns
        -------
        scores : ndarray of shape (n_queries,), dtype=float64
            ``score_samples(X) - offset_``.
        """
        model = self._get_snapshot()
        return model.score_samples(X) - model.offset_

    @available_if(_check_novelty)
    @preserve_denormals
    def score_samples(self, X: TableLike) -> FloatArray:
        """Compute the negative local outlier factor of new rows.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            New rows. It requires ``novelty=True``.

        Returns
        -------
        scores : ndarray of shape (n_queries,), dtype=float64
            The scores. Lower is more abnormal.
        """
        model = self._get_snapshot()
        state: OutlierState = model._get_state()

        def score_batch(nearest: NeighborLists) -> FloatArray:
            densities = _compute_densities(_check_distances_defined(nearest), state.k_distances)
            return _compute_scores(nearest, densities, state.densities)

        query = NearestQuery(state.training, VoteRule(state.k), model.n_jobs)
        table = model._validate_table(X, state.training)
        return run_query(query, table, score_batch, lambda: 0, model._get_progress_title())

    def _create_state(self, training: TrainingSet[Any]) -> tuple[OutlierState, Attributes]:
        if training.space.metric.traits.min_distance < 0:
            raise ParameterError(
                f"A density needs distances >= 0, which metric={self.metric!r} does not give."
            )
        k, row_count = self._resolve_k(self.n_neighbors, training), training.rows.row_count
        if row_count == 1:
            raise ValueError("LocalOutlierFactor needs at least 2 rows, but n_samples=1.")
        if k > row_count:
            warn_caller(
                f"n_neighbors ({k}) is greater than the total number of samples ({row_count}), so "
                f"{row_count - 1} neighbors are used."
            )
        k = min(k, row_count - 1)
        distances, indices = run_query(
            NearestQuery(training, VoteRule(k), self.n_jobs),
            range(row_count),
            lambda nearest: _check_distances_defined(nearest)[:2],
            None,
            self._get_progress_title(),
        )
        nearest, k_distances = NeighborLists(distances, indices), distances[:, -1].copy()
        densities = _compute_densities(nearest, k_distances)
        scores = _compute_scores(nearest, densities, densities)
        if scores.min() < _DUPLICATE_SCORE and not self.novelty:
            warn_caller(
                "Duplicate values make some scores meaningless, since more than n_neighbors rows are equal. "
                "Increase n_neighbors, or drop the duplicates."
            )
        offset = _AUTO_OFFSET
        if not isinstance(self.contamination, str):
            offset = float(np.percentile(scores, 100 * self.contamination))
        attributes = {"negative_outlier_factor_": scores, "offset_": offset}
        return OutlierState(training, k, k_distances, densities), attributes
