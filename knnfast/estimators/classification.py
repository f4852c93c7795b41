"""Classification by a vote among the k nearest rows, or among the rows within a radius."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn import neighbors
from sklearn.utils.metaestimators import available_if

from knnfast._backends.external_metric import MetricOption
from knnfast._core.arrays import Array, FloatArray, TableLike
from knnfast._core.denormals import preserve_denormals
from knnfast._core.filters import Where
from knnfast._core.voting import TieBreak, VoteRule, Weights
from knnfast._preprocessing.class_weights import ClassWeight
from knnfast._preprocessing.encoding import CategoricalFeatures
from knnfast._preprocessing.feature_space import FeatureWeights
from knnfast._preprocessing.scaling import ScaleOption
from knnfast._preprocessing.targets import LabelTargets
from knnfast.estimators._classifier import ClassifierState, VotingClassifier
from knnfast.estimators._one_vs_one import OneVsOnePredictor, get_class_codes
from knnfast.estimators._outliers import RadiusVotePredictor, resolve_outlier_labels
from knnfast.estimators._parameters import RandomState
from knnfast.estimators._predictors import VotePredictor
from knnfast.estimators._queries import NearestQuery, PartitionedQuery, RadiusQuery
from knnfast.estimators._search_mixins import KNeighborsMixin, RadiusNeighborsMixin
from knnfast.estimators._state import Attributes
from knnfast.estimators._training_set import TrainingSet


# Libraries such as imbalanced-learn check isinstance before they accept a neighbour estimator.
@neighbors.KNeighborsClassifier.register
class KNeighborsClassifier(KNeighborsMixin, VotingClassifier):
    """Classifier that predicts by a weighted vote among the k nearest training rows.

    The search is exact, and rows at the same distance are selected in order of row index. The targets can be
    multiclass, multilabel or multi-output.

    Parameters
    ----------
    n_neighbors : int or "sqrt", default=5
        The number of neighbours, k. "sqrt" is round(√n) for n training rows, increased to an odd number if
        every output has two classes.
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
    class_weight : "balanced", dict or list of dict, default=None
        A factor for the votes of each class, or one dict for each output. "balanced" gives every class the
        same total weight.
    tie_break : {"lowest", "nearest", "random"}, default="lowest"
        Which of the classes with equal votes is predicted: the one that sorts first, the one with the nearest
        neighbour, or a random one.
    random_state : int or RandomState, default=None
        The seed for ``tie_break="random"``.
    multiclass : {"vote", "ovr", "ovo"}, default="vote"
        One vote among all classes, one-vs-rest or one-vs-one. With "ovo", the model has `decision_function`
        instead of `predict_proba`.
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
    classes_ : ndarray of shape (n_classes,), or list of those
        The sorted classes, with one array for each output. If `y` consists of sets, the sorted labels.
    outputs_2d_ : bool
        Whether the targets are multilabel or multi-output.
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
    >>> from knnfast import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
    >>> model.predict([[1.1]])
    array(['a'], dtype='<U1')
    >>> model.predict_proba([[1.1]]).round(2)
    array([[0.67, 0.33]])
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
        class_weight: ClassWeight = None,
        tie_break: str = "lowest",
        random_state: RandomState = None,
        multiclass: str = "vote",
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
        self.class_weight = class_weight
        self.tie_break = tie_break
        self.random_state = random_state
        self.multiclass = multiclass
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.progress = progress

    predict_proba = available_if(lambda self: self.multiclass != "ovo")(VotingClassifier.predict_proba)

    @available_if(lambda self: self.multiclass == "ovo")
    @preserve_denormals
    def decision_function(self, X: TableLike | None, *, where: Where | None = None) -> FloatArray:
        """Compute the one-vs-one score of each class. Available only with ``multiclass="ovo"``.

        Each pair of classes votes among the k nearest rows of those two classes.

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
        >>> from knnfast import KNeighborsClassifier
        >>> model = KNeighborsClassifier(1, multiclass="ovo").fit([[0], [5], [9]], [0, 1, 2])
        >>> model.decision_function([[4]]).round(2)
        array([[0.83, 2.17, 0.  ]])
        """
        return self._call_predictor("decision_function", X, where, with_probabilities=True)

    def _get_partition_keys(self, targets: LabelTargets) -> Array | None:
        return get_class_codes(targets) if self.multiclass == "ovo" else None

    def _create_state(self, training: TrainingSet[LabelTargets]) -> tuple[ClassifierState, Attributes]:
        state, attributes = super()._create_state(training)
        if self.multiclass == "ovo":
            first_rows = [partition.get_first_row() for partition in training.rows.partitions]
            classes = get_class_codes(training.targets)[first_rows].astype(np.int64)
            state = dataclasses.replace(state, partition_classes=classes)
        return state, attributes

    def _set_thresholds(self, thresholds: FloatArray) -> None:
        """Predict each label from its probability, until the next fit."""
        self._set_state(dataclasses.replace(self._get_state(), thresholds=thresholds), {})

    def _create_predictor(self, state: ClassifierState, rule: VoteRule | None = None) -> VotePredictor:
        """Cross-validation passes a candidate's own `state` and `rule`, which override the parameters."""
        if rule is None:
            state = self._apply_current_parameters(state)
            rule = VoteRule(self._resolve_k(self.n_neighbors, state.training), self.weights, self.bandwidth)
        tie_break = TieBreak(self.tie_break, state.seed)
        if self.multiclass != "ovo" or state.partition_classes is None:
            return VotePredictor(
                NearestQuery(state.training, rule, self.n_jobs),
                state.vote_labels,
                tie_break,
                state.thresholds,
            )
        query = PartitionedQuery(state.training, rule, self.n_jobs)
        return OneVsOnePredictor(query, state.vote_labels, tie_break, state.partition_classes)


@neighbors.RadiusNeighborsClassifier.register
class RadiusNeighborsClassifier(RadiusNeighborsMixin, VotingClassifier):
    """Classifier that predicts by a weighted vote among the training rows within a radius.

    The search is exact. The targets can be multiclass, multilabel or multi-output. A query that has no
    training row within the radius is an outlier.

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
    outlier_label : label, list of labels or "most_frequent", default=None
        The prediction for an outlier, or one for each output. With None, an outlier raises `ValueError`.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    bandwidth : float, default=None
        The kernel bandwidth, > 0, if `weights` is a kernel. None is `radius`.
    class_weight : "balanced", dict or list of dict, default=None
        A factor for the votes of each class, or one dict for each output. "balanced" gives every class the
        same total weight.
    tie_break : {"lowest", "nearest", "random"}, default="lowest"
        Which of the classes with equal votes is predicted: the one that sorts first, the one with the nearest
        neighbour, or a random one.
    random_state : int or RandomState, default=None
        The seed for ``tie_break="random"``.
    multiclass : {"vote", "ovr"}, default="vote"
        One vote among all classes, or one-vs-rest. They differ only with ``class_weight="balanced"``.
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
    classes_ : ndarray of shape (n_classes,), or list of those
        The sorted classes, with one array for each output. If `y` consists of sets, the sorted labels.
    outputs_2d_ : bool
        Whether the targets are multilabel or multi-output.
    outlier_label_ : list of length n_outputs, or None
        The prediction for an outlier, for each output.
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
    >>> from knnfast import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(1.0, outlier_label=-1).fit([[0], [1], [5]], [0, 0, 1])
    >>> model.predict([[0.5], [4], [20]])
    array([ 0,  1, -1])
    """

    outlier_label_: list[Any] | None

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricOption = "minkowski",
        outlier_label: object = None,
        metric_params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        bandwidth: float | None = None,
        class_weight: ClassWeight = None,
        tie_break: str = "lowest",
        random_state: RandomState = None,
        multiclass: str = "vote",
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
        self.outlier_label = outlier_label
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.bandwidth = bandwidth
        self.class_weight = class_weight
        self.tie_break = tie_break
        self.random_state = random_state
        self.multiclass = multiclass
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.progress = progress

    def _create_state(self, training: TrainingSet[LabelTargets]) -> tuple[ClassifierState, Attributes]:
        if self.multiclass == "ovo":
            raise ValueError(
                'Within a radius, one-vs-one predicts the same as one vote: use multiclass="vote".'
            )
        state, attributes = super()._create_state(training)
        labels = None
        if self.outlier_label is not None:
            labels = resolve_outlier_labels(self.outlier_label, training.targets, training.sample_weight)
        return dataclasses.replace(state, outlier_labels=labels), {**attributes, "outlier_label_": labels}

    def _create_predictor(self, state: ClassifierState) -> RadiusVotePredictor:
        state = self._apply_current_parameters(state)
        rule = VoteRule(None, self.weights, self.bandwidth or self.radius)
        query = RadiusQuery(state.training, rule, self.n_jobs, self.radius)
        return RadiusVotePredictor(
            query, state.vote_labels, TieBreak(self.tie_break, state.seed), state.outlier_labels
        )
