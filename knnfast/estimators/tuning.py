"""Neighbour models that select their own k, weights and distance by cross-validation."""

from collections.abc import Mapping
from typing import Any, Literal, overload

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from knnfast._backends.external_metric import MetricOption
from knnfast._core.arrays import FloatArray, TableLike, to_read_only
from knnfast._core.filters import Where
from knnfast._core.voting import Weights
from knnfast._preprocessing.class_weights import ClassWeight
from knnfast._preprocessing.encoding import CategoricalFeatures
from knnfast._preprocessing.feature_space import FeatureWeights
from knnfast._preprocessing.scaling import ScaleOption
from knnfast._preprocessing.targets import ArrayOutput
from knnfast.estimators._grid_search import NeighborsGridSearch, has_model_method
from knnfast.estimators._parameter_grid import Candidates
from knnfast.estimators._parameters import RandomState
from knnfast.estimators._scoring import Scoring
from knnfast.estimators._splits import CrossValidator
from knnfast.estimators.classification import KNeighborsClassifier
from knnfast.estimators.regression import KNeighborsRegressor


class KNeighborsClassifierCV(NeighborsGridSearch[KNeighborsClassifier], ClassifierMixin, BaseEstimator):
    """`KNeighborsClassifier` that selects its parameters by cross-validation.

    A list or tuple gives the candidates for a parameter, and a single value is fixed. Every combination is
    scored, and the best is fitted on all rows and used for prediction. All candidates for `n_neighbors`,
    `weights`, `bandwidth` and `class_weight` share one search per fold. Each combination of `metric`, `p`,
    `scale` and `feature_weights` needs its own.

    Parameters
    ----------
    n_neighbors : int or "sqrt", or list of those, default=None
        The number of neighbours, k. For n training rows, "sqrt" is about √n, and None tries up to 20
        log-spaced values from 1 to 4√n.
    weights : str or callable, or list of those, default=("uniform", "distance")
        The weight of a neighbour at distance d: "uniform", "distance" (1/d), "distance_squared" (1/d²), a
        kernel ("gaussian", "softmax", "triangular" or "epanechnikov"), or a function that maps the distances
        to non-negative weights of the same shape.
    bandwidth : float, or list of those, default=None
        The kernel bandwidth, > 0, if `weights` is a kernel. None is the distance to neighbour k + 1.
    class_weight : "balanced" or dict, or list of those, default=None
        A factor for the votes of each class. "balanced" gives every class the same total weight. A list
        always gives candidates, so put one dict for each output in a nested list.
    metric : str or callable, or list of those, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    p : float, or list of those, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    scale : {"standard", "minmax", "robust"} or dict, or list of those, default=None
        The column scaling to learn in `fit`. A dict maps column names or indices to these methods.
    cv : int, cross-validation splitter or iterable of splits, default=None
        The number of folds, or the splits. The whole model is refitted in each. None scores the pooled
        leave-one-out predictions, or uses 5 shuffled folds if `feature_weights` is learned from `y`. Copies
        of a row and its target are then left out together, if they would otherwise inflate the score.
    scoring : str or callable, default=None
        The name of a scikit-learn scorer, or a function of ``(estimator, X, y)``. None is accuracy, or
        balanced accuracy if `class_weight` is "balanced". Rows are weighted by their class if `cv` is None
        and `class_weight` is a single dict.
    feature_weights : array-like of shape (n_features,), dict or str, or list of those, default=None
        A factor for each column's term in the distance, after scaling. A dict maps column names or indices to
        weights. "nca", "relief" and "mutual_info" learn the weights from `y`. A list of numbers is one set of
        weights, and any other list gives candidates, which can include None.
    categorical_features : array-like of str, int or bool, default=None
        The names, indices or mask of the columns to treat as unordered categories. It requires the metric
        "gower" or "hamming".
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    tie_break : {"lowest", "nearest", "random"}, default="lowest"
        Which of the classes with equal votes is predicted: the one that sorts first, the one with the nearest
        neighbour, or a random one.
    random_state : int or RandomState, default=None
        The seed for ``tie_break="random"``.
    multiclass : {"vote", "ovr", "ovo"}, default="vote"
        One vote among all classes, one-vs-rest or one-vs-one. With "ovo", the model has `decision_function`
        instead of `predict_proba`.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        A hint for the search strategy. It affects only speed.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    progress : bool, default=False
        Whether to show a progress bar.
    tune_thresholds : bool, default=False
        For a multilabel `y`, whether to replace the majority vote by a threshold on each label's probability,
        which maximizes that label's cross-validated F1. The candidates are scored without the thresholds.

    Attributes
    ----------
    best_estimator_ : KNeighborsClassifier
        The best candidate, fitted on all rows. Its fitted attributes are also available on this estimator.
    best_params_ : dict
        The best value of each parameter that had a list of candidates.
    best_score_ : float
        The cross-validated score of the best candidate. It overestimates the score on new data.
    best_index_ : int
        The index of the best candidate in `cv_results_`.
    cv_results_ : dict of sequences of length n_candidates
        The parameters, scores, ranks and times, with the keys of `GridSearchCV`. Candidates that share a
        search divide its time equally.
    n_splits_ : int
        The number of splits, which is 1 for pooled leave-one-out.
    classes_ : ndarray of shape (n_classes,), or list of those
        The sorted classes, with one array for each output. If `y` consists of sets, the sorted labels.
    thresholds_ : ndarray of shape (n_labels,), or None
        The lowest probability at which each label is predicted. It is None without `tune_thresholds`.
    n_neighbors_ : int
        The number of neighbours in use.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from knnfast import KNeighborsClassifierCV
    >>> X, y = load_wine(return_X_y=True)
    >>> model = KNeighborsClassifierCV([1, 5, 15, 99], scale=[None, "standard"]).fit(X, y)
    >>> model.best_params_
    {'n_neighbors': 5, 'scale': 'standard', 'weights': 'uniform'}
    >>> round(model.best_score_, 2)
    0.97
    """

    _model_type = KNeighborsClassifier

    def __init__(
        self,
        n_neighbors: Candidates[int | str] | None = None,
        *,
        weights: Candidates[Weights] = ("uniform", "distance"),
        bandwidth: Candidates[float | None] = None,
        class_weight: Candidates[ClassWeight] = None,
        metric: Candidates[MetricOption] = "minkowski",
        p: Candidates[float | None] = 2,
        scale: Candidates[ScaleOption] = None,
        cv: CrossValidator = None,
        scoring: Scoring = None,
        feature_weights: Candidates[FeatureWeights] = None,
        categorical_features: CategoricalFeatures = None,
        metric_params: Mapping[str, Any] | None = None,
        tie_break: str = "lowest",
        random_state: RandomState = None,
        multiclass: str = "vote",
        algorithm: str = "auto",
        n_jobs: int | None = None,
        progress: bool = False,
        tune_thresholds: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.bandwidth = bandwidth
        self.class_weight = class_weight
        self.metric = metric
        self.p = p
        self.scale = scale
        self.cv = cv
        self.scoring = scoring
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.metric_params = metric_params
        self.tie_break = tie_break
        self.random_state = random_state
        self.multiclass = multiclass
        self.algorithm = algorithm
        self.n_jobs = n_jobs
        self.progress = progress
        self.tune_thresholds = tune_thresholds

    @property
    def thresholds_(self) -> FloatArray | None:
        """The lowest probability at which each label is predicted, if the thresholds were tuned."""
        thresholds = self._get_best_estimator()._get_state().thresholds
        return None if thresholds is None else to_read_only(thresholds)

    def predict(self, X: TableLike | None, *, where: Where | None = None) -> ArrayOutput:
        """Predict the class or the labels of each query with the best estimator.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        predictions : ndarray, sparse matrix or list of sets
            The predicted targets in the format of `y`, of shape (n_queries,) or (n_queries, n_outputs).
        """
        return self._get_best_estimator().predict(X, where=where)

    @available_if(has_model_method("predict_proba"))
    def predict_proba(self, X: TableLike | None, *, where: Where | None = None) -> ArrayOutput:
        """Compute each class's fraction of the best estimator's vote.

        Not available with ``multiclass="ovo"``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes), or list of those
            The probabilities, in the order of `classes_`. For multi-output or multilabel targets, a list with
            one array for each output. The array of a label has two columns: absent and present.
        """
        return self._get_best_estimator().predict_proba(X, where=where)

    def label_proba(self, X: TableLike | None, *, where: Where | None = None) -> FloatArray:
        """Compute each label's fraction of the best estimator's vote, as one array.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_labels)
            The probability that each label is present.

        Raises
        ------
        ValueError
            If `y` was not multilabel. A single column of 0 and 1 counts as one label.

        Examples
        --------
        >>> from knnfast import KNeighborsClassifierCV
        >>> X, Y = [[0], [1], [8], [9]], [[1, 0], [1, 0], [1, 1], [1, 1]]
        >>> KNeighborsClassifierCV([1, 3]).fit(X, Y).label_proba([[2]])
        array([[1., 0.]])
        """
        return self._get_best_estimator().label_proba(X, where=where)

    @available_if(has_model_method("decision_function"))
    def decision_function(self, X: TableLike | None, *, where: Where | None = None) -> FloatArray:
        """Compute the best estimator's one-vs-one scores. Available only with ``multiclass="ovo"``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        scores : ndarray of shape (n_queries, n_classes), or (n_queries,) for two classes
            The number of pairs that each class wins, plus a confidence term of magnitude below 1/3. For two
            classes, only the score of the second, which is predicted if that score is positive.

        Examples
        --------
        >>> from knnfast import KNeighborsClassifierCV
        >>> X, y = [[0], [1], [5], [6], [10], [11]], [0, 0, 1, 1, 2, 2]
        >>> KNeighborsClassifierCV([1, 3], multiclass="ovo").fit(X, y).decision_function([[4]]).round(2)
        array([[0.83, 2.17, 0.  ]])
        """
        return self._get_best_estimator().decision_function(X, where=where)


class KNeighborsRegressorCV(NeighborsGridSearch[KNeighborsRegressor], RegressorMixin, BaseEstimator):
    """`KNeighborsRegressor` that selects its parameters by cross-validation.

    A list or tuple gives the candidates for a parameter, and a single value is fixed. Every combination is
    scored, and the best is fitted on all rows and used for prediction. All candidates for `n_neighbors`,
    `weights` and `bandwidth` share one search per fold. Each combination of `metric`, `p`, `scale` and
    `feature_weights` needs its own.

    Parameters
    ----------
    n_neighbors : int or "sqrt", or list of those, default=None
        The number of neighbours, k. For n training rows, "sqrt" is about √n, and None tries up to 20
        log-spaced values from 1 to 4√n.
    weights : str or callable, or list of those, default=("uniform", "distance")
        The weight of a neighbour at distance d: "uniform", "distance" (1/d), "distance_squared" (1/d²), a
        kernel ("gaussian", "softmax", "triangular" or "epanechnikov"), or a function that maps the distances
        to non-negative weights of the same shape.
    bandwidth : float, or list of those, default=None
        The kernel bandwidth, > 0, if `weights` is a kernel. None is the distance to neighbour k + 1.
    metric : str or callable, or list of those, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    p : float, or list of those, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    scale : {"standard", "minmax", "robust"} or dict, or list of those, default=None
        The column scaling to learn in `fit`. A dict maps column names or indices to these methods.
    cv : int, cross-validation splitter or iterable of splits, default=None
        The number of folds, or the splits. The whole model is refitted in each. None scores the pooled
        leave-one-out predictions, or uses 5 shuffled folds if `feature_weights` is learned from `y`. Copies
        of a row and its target are then left out together, if they would otherwise inflate the score.
    scoring : str or callable, default=None
        The name of a scikit-learn scorer, or a function of ``(estimator, X, y)``. None is R².
    aggregate : {"mean", "median"}, default="mean"
        The weighted statistic of the neighbours' targets. If two targets qualify as the median, it is their
        midpoint.
    feature_weights : array-like of shape (n_features,), dict or str, or list of those, default=None
        A factor for each column's term in the distance, after scaling. A dict maps column names or indices to
        weights. "nca", "relief" and "mutual_info" learn the weights from `y`. A list of numbers is one set of
        weights, and any other list gives candidates, which can include None.
    categorical_features : array-like of str, int or bool, default=None
        The names, indices or mask of the columns to treat as unordered categories. It requires the metric
        "gower" or "hamming".
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        A hint for the search strategy. It affects only speed.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    progress : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    best_estimator_ : KNeighborsRegressor
        The best candidate, fitted on all rows. Its fitted attributes are also available on this estimator.
    best_params_ : dict
        The best value of each parameter that had a list of candidates.
    best_score_ : float
        The cross-validated score of the best candidate. It overestimates the score on new data.
    best_index_ : int
        The index of the best candidate in `cv_results_`.
    cv_results_ : dict of sequences of length n_candidates
        The parameters, scores, ranks and times, with the keys of `GridSearchCV`. Candidates that share a
        search divide its time equally.
    n_splits_ : int
        The number of splits, which is 1 for pooled leave-one-out.
    n_neighbors_ : int
        The number of neighbours in use.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from knnfast import KNeighborsRegressorCV
    >>> model = KNeighborsRegressorCV([1, 5, 20, 100]).fit(*load_diabetes(return_X_y=True))
    >>> model.best_params_
    {'n_neighbors': 20, 'weights': 'distance'}
    >>> round(model.best_score_, 2)
    0.46
    """

    _model_type = KNeighborsRegressor

    def __init__(
        self,
        n_neighbors: Candidates[int | str] | None = None,
        *,
        weights: Candidates[Weights] = ("uniform", "distance"),
        bandwidth: Candidates[float | None] = None,
        metric: Candidates[MetricOption] = "minkowski",
        p: Candidates[float | None] = 2,
        scale: Candidates[ScaleOption] = None,
        cv: CrossValidator = None,
        scoring: Scoring = None,
        aggregate: str = "mean",
        feature_weights: Candidates[FeatureWeights] = None,
        categorical_features: CategoricalFeatures = None,
        metric_params: Mapping[str, Any] | None = None,
        algorithm: str = "auto",
        n_jobs: int | None = None,
        progress: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.bandwidth = bandwidth
        self.metric = metric
        self.p = p
        self.scale = scale
        self.cv = cv
        self.scoring = scoring
        self.aggregate = aggregate
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.n_jobs = n_jobs
        self.progress = progress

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
    def predict(
        self, X: TableLike | None, return_std: bool = False, *, where: Where | None = None
    ) -> FloatArray | tuple[FloatArray, FloatArray]:
        """Predict the target of each query with the best estimator.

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

        Examples
        --------
        >>> from knnfast import KNeighborsRegressorCV
        >>> model = KNeighborsRegressorCV(2, weights=["uniform"]).fit([[0], [1], [9]], [1.0, 2.0, 50.0])
        >>> model.predict([[0.5]], return_std=True)
        (array([1.5]), array([0.5]))
        """
        return self._get_best_estimator().predict(X, return_std, where=where)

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
        >>> from knnfast import KNeighborsRegressorCV
        >>> X, y = [[x] for x in range(20)], range(20)
        >>> KNeighborsRegressorCV(2, weights="uniform").fit(X, y).predict_interval([[9.4]], coverage=0.95)
        (array([8.]), array([11.]))
        """
        return self._get_best_estimator().predict_interval(X, coverage)
