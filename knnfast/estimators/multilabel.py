"""The ML-kNN classifier for multilabel targets."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from knnfast._backends.external_metric import MetricOption
from knnfast._core.arrays import Array, FloatArray, TableLike
from knnfast._core.denormals import preserve_denormals
from knnfast._core.filters import Where, get_where_option
from knnfast._core.voting import VoteRule
from knnfast._preprocessing.encoding import CategoricalFeatures
from knnfast._preprocessing.feature_space import FeatureSpace, FeatureWeights
from knnfast._preprocessing.scaling import ScaleOption
from knnfast._preprocessing.targets import (
    ArrayOutput,
    ClassList,
    LabelTargets,
    TargetLike,
    encode_label_targets,
)
from knnfast.estimators._base import check_can_add_rows
from knnfast.estimators._mlknn import MLkNNPredictor, MLkNNState
from knnfast.estimators._queries import NearestQuery
from knnfast.estimators._scoring import NeighborAccuracyMixin
from knnfast.estimators._search_mixins import KNeighborsMixin
from knnfast.estimators._state import Attributes
from knnfast.estimators._supervised import SupervisedNeighborsEstimator
from knnfast.estimators._training_set import TrainingSet


class MLkNN(NeighborAccuracyMixin, KNeighborsMixin, SupervisedNeighborsEstimator[MLkNNState]):
    """Multilabel classifier that applies Bayes' rule to the label counts of the k nearest training rows.

    This is ML-kNN, by Zhang and Zhou. It learns how many neighbours typically have a label when the label
    applies, so it can predict a rare label from a minority of neighbours. If `y` is a single column of
    classes, each class is treated as a label, and the most probable one is predicted.

    Parameters
    ----------
    n_neighbors : int or "sqrt", default=10
        The number of neighbours, k. "sqrt" is round(√n) for n training rows, increased to an odd number if
        every output has two classes.
    smoothing : float, default=1.0
        A number > 0 that is added to each count in the priors and likelihoods. 1 is Laplace smoothing.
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
    classes_ : ndarray of shape (n_labels,) or (n_labels, 2)
        The sorted labels or classes. If `y` is a 0/1 matrix, ``[0, 1]`` for each label.
    outputs_2d_ : bool
        Whether the targets are multilabel.
    posteriors_ : ndarray of shape (n_labels, k + 1)
        The probability of each label, given that 0 to k of the neighbours have it.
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
    >>> from knnfast import MLkNN
    >>> X, Y = [[0], [1], [2], [10], [11], [12]], [[1, 0]] * 3 + [[1, 1]] * 3
    >>> model = MLkNN(2).fit(X, Y)
    >>> model.predict([[1], [11]])
    array([[1, 0],
           [1, 1]])
    >>> model.predict_proba([[11]]).round(2)
    array([[0.94, 0.8 ]])
    """

    _state_type = MLkNNState

    classes_: Array
    outputs_2d_: bool
    posteriors_: FloatArray

    def __init__(
        self,
        n_neighbors: int | str = 10,
        smoothing: float = 1.0,
        *,
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricOption = "minkowski",
        metric_params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        scale: ScaleOption = None,
        feature_weights: FeatureWeights = None,
        categorical_features: CategoricalFeatures = None,
        progress: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.smoothing = smoothing
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.progress = progress

    @preserve_denormals
    def fit(self, X: TableLike, y: TargetLike) -> Self:
        """Index the training rows, and estimate the posterior probabilities of the labels.

        The estimates come from the label counts among each training row's k nearest other rows.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows. With ``metric="precomputed"``, their distances, of shape (n_samples,
            n_samples), and each query is then a row of distances to the training rows.
        y : array-like or sparse matrix of shape (n_samples, n_labels) or (n_samples,)
            The targets: a 0/1 matrix of labels, a set of labels per row, or one column of classes.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(X, y)

    @available_if(check_can_add_rows)
    @preserve_denormals
    def partial_fit(self, X: TableLike, y: TargetLike, classes: ClassList | None = None) -> Self:
        """Add training rows, with the same result as one `fit` on all rows.

        The first call is equivalent to `fit`. Every call searches for the neighbours of all training rows
        again.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The rows to add. They receive the next row indices.
        y : array-like or sparse matrix of shape (n_samples, n_labels) or (n_samples,)
            The targets: a 0/1 matrix of labels, a set of labels per row, or one column of classes.
        classes : array-like, default=None
            Classes to include in `classes_` even if they do not occur in `y`. It is never required.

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
        >>> from knnfast import MLkNN
        >>> model = MLkNN(2).partial_fit([[0], [1], [2]], [{"low"}] * 3)
        >>> model.partial_fit([[10], [11], [12]], [{"high"}] * 3).predict([[11]])
        [{'high'}]
        """
        return self._partial_fit(X, y, None, classes)

    @preserve_denormals
    def predict(self, X: TableLike | None, *, where: Where | None = None) -> ArrayOutput:
        """Predict the labels whose posterior probability exceeds 0.5.

        If `y` was a single column of classes, the most probable class is predicted.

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
            The predicted targets in the format of `y`, of shape (n_queries, n_labels) or (n_queries,).
        """
        return self._call_predictor("predict", X, where)

    @preserve_denormals
    def predict_proba(self, X: TableLike | None, *, where: Where | None = None) -> FloatArray:
        """Compute the posterior probability of each label.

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
            The probability that each label is present. If `y` was a single column of classes, each row is
            normalized to sum to 1.
        """
        return self._call_predictor("predict_proba", X, where, with_probabilities=True)

    @preserve_denormals
    def label_proba(self, X: TableLike | None, *, where: Where | None = None) -> FloatArray:
        """Compute the posterior probability of each label. This is equivalent to `predict_proba`.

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

        Examples
        --------
        >>> from knnfast import MLkNN
        >>> model = MLkNN(2).fit([[0], [1], [2], [10], [11], [12]], [{"low"}] * 3 + [{"high"}] * 3)
        >>> model.classes_.tolist()
        ['high', 'low']
        >>> model.label_proba([[1]]).round(2)
        array([[0.2, 0.8]])
        """
        return self.predict_proba(X, **get_where_option(where))

    def _encode_targets(self, y: TargetLike, classes: ClassList | None, space: FeatureSpace) -> LabelTargets:
        return encode_label_targets(y, allow_single_label=True).add_classes(classes)

    def _create_state(self, training: TrainingSet[LabelTargets]) -> tuple[MLkNNState, Attributes]:
        k = self._resolve_k(self.n_neighbors, training)
        state = MLkNNState.fit(training, k, self.smoothing, self.n_jobs, self._get_progress_title())
        return state, {
            # With a list of classes, scikit-learn would expect a list from predict_proba.
            "classes_": np.asarray(training.targets.public_classes),
            "outputs_2d_": not training.targets.is_1d,
            "posteriors_": state.posteriors,
        }

    def _create_predictor(self, state: MLkNNState) -> MLkNNPredictor:
        rule = VoteRule(self._resolve_k(self.n_neighbors, state.training))
        return MLkNNPredictor(NearestQuery(state.training, rule, self.n_jobs), state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
