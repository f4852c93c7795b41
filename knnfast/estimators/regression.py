"""Regression by the mean or median target of the k nearest rows, or of the rows within a radius."""

from collections.abc import Mapping
from typing import Any, Literal, Self, overload

from numpy.typing import ArrayLike
from sklearn import neighbors
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from knnfast._backends.external_metric import MetricOption
from knnfast._core.arrays import FloatArray, TableLike
from knnfast._core.denormals import preserve_denormals
from knnfast._core.filters import Where, get_where_option
from knnfast._core.voting import VoteRule, Weights
from knnfast._preprocessing.encoding import CategoricalFeatures
from knnfast._preprocessing.feature_space import FeatureSpace, FeatureWeights
from knnfast._preprocessing.scaling import ScaleOption
from knnfast._preprocessing.targets import ClassList, RegressionTargets, TargetLike, encode_regression_targets
from knnfast.estimators._base import check_can_add_rows
from knnfast.estimators._intervals import get_calibration
from knnfast.estimators._parameters import check_parameter
from knnfast.estimators._predictors import RegressionPredictor
from knnfast.estimators._queries import NearestQuery, RadiusQuery
from knnfast.estimators._search_mixins import KNeighborsMixin, RadiusNeighborsMixin
from knnfast.estimators._supervised import SupervisedNeighborsEstimator
from knnfast.estimators._training_set import NeighborsState

type _RegressorState = NeighborsState[RegressionTargets]


class _Regressor(RegressorMixin, SupervisedNeighborsEstimator[_RegressorState]):
    @preserve_denormals
    def fit(self, X: TableLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> Self:
        """Store and index the training rows.

        The scaling and the feature weights are learned here. If the call fails, the estimator is unchanged.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows. With ``metric="precomputed"``, their distances, of shape (n_samples,
            n_samples), and each query is then a row of distances to the training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The numeric targets.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight w counts as w copies: it takes max(w, 1) of the k neighbour slots, or those that
            remain, and votes with that share of w. A row of weight 0 is never a neighbour.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight)

    @available_if(check_can_add_rows)
    @preserve_denormals
    def partial_fit(self, X: TableLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add training rows, with the same result as one `fit` on all rows.

        The first call is equivalent to `fit`. Later calls extend the index, or rebuild it if the distance
        depends on the training data, as it does with `scale`.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The rows to add. They receive the next row indices.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The numeric targets.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight w counts as w copies: it takes max(w, 1) of the k neighbour slots, or those that
            remain, and votes with that share of w. A row of weight 0 is never a neighbour.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter that defines the distance has changed since the first fit.

        Examples
        --------
        >>> from knnfast import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).partial_fit([[0], [8]], [1.0, 4.0])
        >>> model.partial_fit([[9]], [6.0]).predict([[8]])
        array([5.])
        """
        return self._partial_fit(X, y, sample_weight)

    @overload
    def predict(
        self, X: TableLike | None, return_std: Literal[False] = False, *, where: Where | None = None
    ) -> FloatArray: ...
    @overload
    def predict(
        self, X: TableLike | None, return_std: Literal[True], *, where: Where | None = None
    ) -> tuple[FloatArray, FloatArray]: ...
    @overload
    def predict(
        self, X: TableLike | None, return_std: bool, *, where: Where | None = None
    ) -> FloatArray | tuple[FloatArray, FloatArray]: ...
    @preserve_denormals
    def predict(
        self, X: TableLike | None, return_std: bool = False, *, where: Where | None = None
    ) -> FloatArray | tuple[FloatArray, FloatArray]:
        """Predict the target of each query.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        return_std : bool, default=False
            Whether to also return the standard deviation of the neighbours' targets.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        predictions : ndarray of shape (n_queries,) or (n_queries, n_outputs), dtype=float64
            The weighted mean or median of the neighbours' targets.
        std : ndarray of the same shape
            The weighted standard deviation of the neighbours' targets around their weighted mean, which is
            not the standard error of the prediction. Returned only with ``return_std=True``.

        Raises
        ------
        ValueError
            If k exceeds the number of rows that can be neighbours, or if `X` is None and the feature weights
            were learned from `y`.

        Warns
        -----
        UserWarning
            If a query has no training row within `radius`. Its prediction is NaN.

        Examples
        --------
        >>> from knnfast import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit([[0], [1], [9]], [1.0, 2.0, 50.0])
        >>> model.predict([[0.5]], return_std=True)
        (array([1.5]), array([0.5]))
        """
        return self._call_predictor("predict_with_std" if return_std else "predict", X, where)

    @preserve_denormals
    def score(
        self,
        X: TableLike | None,
        y: TargetLike,
        sample_weight: ArrayLike | None = None,
        *,
        where: Where | None = None,
    ) -> float:
        """Compute the coefficient of determination, R², of the predictions for `X`.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None scores the leave-one-out predictions of the training rows.
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true targets.
        sample_weight : array-like of shape (n_queries,), default=None
            The weight of each query in the score.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        score : float
            R², averaged over the outputs. It is 1 for exact predictions, and 0 for the mean of `y`.
        """
        return float(r2_score(y, self.predict(X, **get_where_option(where)), sample_weight=sample_weight))

    def _encode_targets(
        self, y: TargetLike, classes: ClassList | None, space: FeatureSpace
    ) -> RegressionTargets:
        return encode_regression_targets(y)


@neighbors.KNeighborsRegressor.register
class KNeighborsRegressor(KNeighborsMixin, _Regressor):
    """Regressor that predicts the weighted mean or median target of the k nearest training rows.

    The search is exact, and rows at the same distance are selected in order of row index. If `y` has several
    columns, each is aggregated separately.

    Parameters
    ----------
    n_neighbors : int or "sqrt", default=5
        The number of neighbours, k. "sqrt" is round(√n) for n training rows.
    weights : str or callable, default="uniform"
        The weight of a neighbour at distance d: "uniform", "distance" (1/d), "distance_squared" (1/d²), a
        kernel ("gaussian", "softmax", "triangular" or "epanechnikov"), or a function that maps the distances
        to non-negative weights of the same shape.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        A hint for the search strategy. It affects only speed.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn, and ignored.
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    metric : str or callable, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    bandwidth : float, default=None
        The kernel bandwidth, > 0, if `weights` is a kernel. None is the distance to neighbour k + 1.
    aggregate : {"mean", "median"}, default="mean"
        The weighted statistic of the neighbours' targets. If two targets qualify as the median, it is their
        midpoint.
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
    >>> from knnfast import KNeighborsRegressor
    >>> X, y = [[0], [1], [2], [10]], [1.0, 2.0, 9.0, 50.0]
    >>> KNeighborsRegressor(3).fit(X, y).predict([[1]])
    array([4.])
    >>> KNeighborsRegressor(3, aggregate="median").fit(X, y).predict([[1]])
    array([2.])
    """

    def __init__(
        self,
        n_neighbors: int | str = 5,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricOption = "minkowski",
        metric_params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        bandwidth: float | None = None,
        aggregate: str = "mean",
        scale: ScaleOption = None,
        feature_weights: FeatureWeights = None,
        categorical_features: CategoricalFeatures = None,
        progress: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.bandwidth = bandwidth
        self.aggregate = aggregate
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.progress = progress

    @preserve_denormals
    def predict_interval(self, X: TableLike, coverage: float = 0.9) -> tuple[FloatArray, FloatArray]:
        """Predict an interval that contains the target of a new row with the probability `coverage`.

        It is a conformal interval around the prediction, calibrated on leave-one-out residuals, and wider
        where the neighbours' targets disagree. The probability is an average over queries that are
        distributed like the training rows, and holds for each output separately. The first call computes the
        residuals of up to 20,000 rows. Learned feature weights are then fitted again, up to five times.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.
        coverage : float, default=0.9
            The probability, > 0 and < 1. It needs at least ``coverage / (1 - coverage)`` training rows.

        Returns
        -------
        lower : ndarray of shape (n_queries,) or (n_queries, n_outputs), dtype=float64
            The lower bounds.
        upper : ndarray of the same shape
            The upper bounds.

        Examples
        --------
        >>> from knnfast import KNeighborsRegressor
        >>> X, y = [[x] for x in range(20)], range(20)
        >>> KNeighborsRegressor(2).fit(X, y).predict_interval([[9.4]], coverage=0.95)
        (array([8.]), array([11.]))
        """
        check_parameter("coverage", coverage)
        model = self._get_snapshot()
        predictions, std = model.predict(X, return_std=True)
        calibration = get_calibration(model._create_predictor(model._get_state()))
        half_widths = calibration.compute_half_widths(std, coverage)
        return predictions - half_widths, predictions + half_widths

    def _create_predictor(self, state: _RegressorState, rule: VoteRule | None = None) -> RegressionPredictor:
        """Cross-validation passes a `rule` in place of `n_neighbors`, `weights` and `bandwidth`."""
        rule = rule or VoteRule(
            self._resolve_k(self.n_neighbors, state.training), self.weights, self.bandwidth
        )
        return RegressionPredictor(NearestQuery(state.training, rule, self.n_jobs), self.aggregate)


@neighbors.RadiusNeighborsRegressor.register
class RadiusNeighborsRegressor(RadiusNeighborsMixin, _Regressor):
    """Regressor that predicts the weighted mean or median target of the training rows within a radius.

    The search is exact. If `y` has several columns, each is aggregated separately. For a query that has no
    training row within the radius, `predict` returns NaN and issues a warning.

    Parameters
    ----------
    radius : float, default=1.0
        The largest distance of a neighbour, inclusive, in the units that result from `scale`.
    weights : str or callable, default="uniform"
        The weight of a neighbour at distance d: "uniform", "distance" (1/d), "distance_squared" (1/d²), a
        kernel ("gaussian", "softmax", "triangular" or "epanechnikov"), or a function that maps the distances
        to non-negative weights of the same shape.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        A hint for the search strategy. It affects only speed.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn, and ignored.
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    metric : str or callable, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    bandwidth : float, default=None
        The kernel bandwidth, > 0, if `weights` is a kernel. None is `radius`.
    aggregate : {"mean", "median"}, default="mean"
        The weighted statistic of the neighbours' targets. If two targets qualify as the median, it is their
        midpoint.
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
    >>> from knnfast import RadiusNeighborsRegressor
    >>> model = RadiusNeighborsRegressor(1.0).fit([[0], [1], [2], [10]], [1.0, 2.0, 9.0, 50.0])
    >>> model.predict([[0], [9.5]])
    array([ 1.5, 50. ])
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricOption = "minkowski",
        metric_params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        bandwidth: float | None = None,
        aggregate: str = "mean",
        scale: ScaleOption = None,
        feature_weights: FeatureWeights = None,
        categorical_features: CategoricalFeatures = None,
        progress: bool = False,
    ) -> None:
        self.radius = radius
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.bandwidth = bandwidth
        self.aggregate = aggregate
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.progress = progress

    def _create_predictor(self, state: _RegressorState) -> RegressionPredictor:
        rule = VoteRule(None, self.weights, self.bandwidth or self.radius)
        return RegressionPredictor(
            RadiusQuery(state.training, rule, self.n_jobs, self.radius), self.aggregate
        )
