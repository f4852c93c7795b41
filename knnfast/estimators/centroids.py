"""Classifiers that store one centroid per class."""

import numbers
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import norm

from knnfast._core.arrays import BoolArray, FloatArray, TableLike
from knnfast._core.dataframes import get_column_names
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import ParameterError
from knnfast.estimators._centroid_classifier import (
    CentroidClassifier,
    ClassData,
    resolve_priors,
    summarize_classes,
)
from knnfast.estimators._centroid_rule import CentroidRule
from knnfast.estimators._shrinkage_path import (
    compute_log_priors,
    create_round_robin_split,
    cross_validate_thresholds,
)
from knnfast.estimators._splits import CrossValidator, GroupRoutingMixin, check_groups, list_splits

_DEFAULT_THRESHOLD_COUNT = 30


class NearestCentroid(CentroidClassifier):
    """Classifier that predicts the class with the nearest centroid.

    With equal priors, the unscaled distance decides. With unequal priors, each feature is divided by its
    within-class standard deviation, and the score of a class is 2 log(prior) minus the squared distance.
    Sparse input is not converted to a dense array.

    Parameters
    ----------
    metric : {"euclidean", "manhattan"}, default="euclidean"
        The distance. A centroid is the class mean for "euclidean", and the class median for "manhattan",
        which has neither probabilities nor `decision_function`.
    shrink_threshold : float, default=None
        The number of standard errors, > 0, by which each feature of a centroid moves towards the overall
        mean. None applies no shrinkage.
    priors : {"uniform", "empirical"} or array-like of shape (n_classes,), default="uniform"
        The prior probability of each class. "empirical" uses the class frequencies in `y`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted classes.
    class_prior_ : ndarray of shape (n_classes,)
        The prior probability of each class.
    centroids_ : ndarray of shape (n_classes, n_features)
        The centroid of each class, after any shrinkage.
    deviations_ : ndarray of shape (n_classes, n_features)
        The difference between each centroid and the overall mean, in standard errors.
    within_class_std_dev_ : ndarray of shape (n_features,)
        The pooled within-class standard deviation of each feature.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> from knnfast import NearestCentroid
    >>> model = NearestCentroid().fit([[0, 0], [2, 2], [8, 4], [10, 6]], [0, 0, 1, 1])
    >>> model.centroids_
    array([[1., 1.],
           [9., 5.]])
    >>> model.predict([[3, 3]])
    array([0])
    """

    within_class_std_dev_: FloatArray

    def __init__(
        self,
        metric: str = "euclidean",
        *,
        shrink_threshold: float | None = None,
        priors: str | ArrayLike = "uniform",
    ) -> None:
        self.metric = metric
        self.shrink_threshold = shrink_threshold
        self.priors = priors

    @preserve_denormals
    def fit(self, X: TableLike, y: ArrayLike) -> Self:
        """Compute the centroid of each class.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows. All values must be finite.
        y : array-like of shape (n_samples,)
            The class of each row. There must be at least two classes.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        ValueError
            If every feature is constant.

        Warns
        -----
        UserWarning
            If `priors` does not sum to 1. It is then normalized.
        """
        if self.metric not in ("euclidean", "manhattan"):
            raise ParameterError(f'metric must be "euclidean" or "manhattan", got {self.metric!r}')
        self._check_parameters()
        _, classes, _, statistics = summarize_classes(X, y, use_median=self.metric == "manhattan")
        std = statistics.pooled_std
        if not std.any() and (statistics.centroids == statistics.mean).all():
            raise ValueError("All features have zero variance, so nothing distinguishes the classes.")
        priors = resolve_priors(self.priors, statistics.counts)
        deviations, centroids = statistics.shrink(self.shrink_threshold or 0)
        if np.allclose(priors, 1 / len(classes)):
            # All features have the same unit, so that the probabilities rank as the distances do.
            unit = norm(std) / np.sqrt(len(std)) or np.ptp(centroids, axis=0).max() or 1
            units, bias = np.full_like(std, unit), np.zeros(len(classes))
        else:
            units, bias = np.where(std > 0, std, 1), 2 * compute_log_priors(priors)
        p = 1 if self.metric == "manhattan" else 2
        attributes = {
            "classes_": classes,
            "class_prior_": priors,
            "centroids_": centroids,
            "deviations_": deviations,
            "within_class_std_dev_": std,
        }
        rule = CentroidRule.create(get_column_names(X), classes, centroids, units, bias, p)
        self._set_state(rule, self._describe_input(X) | attributes)
        return self


class NearestShrunkenCentroid(GroupRoutingMixin, CentroidClassifier):
    """Tibshirani's nearest shrunken centroid classifier, which also selects features.

    Each centroid moves towards the overall mean by soft thresholding, and a feature is eliminated when all
    centroids reach that mean. The method suits data with many features in comparable units and few rows.
    Sparse input is not converted to a dense array.

    Parameters
    ----------
    threshold : "cv", float or array-like of float, default="cv"
        The shrinkage in standard errors, >= 0, or its candidates. "cv" tries 30 evenly spaced values from 0
        to the value that eliminates all features. Of the candidates with the best cross-validated accuracy,
        the largest is selected.
    priors : {"uniform", "empirical"} or array-like of shape (n_classes,), default="empirical"
        The prior probability of each class. "empirical" uses the class frequencies in `y`.
    cv : int, cross-validation splitter or iterable of splits, default=None
        The number of folds, or the splits, for selecting the threshold. None assigns the rows of each class
        to 5 folds in round-robin order.

    Attributes
    ----------
    threshold_ : float
        The threshold in use.
    support_ : ndarray of shape (n_features,), dtype=bool
        The mask of the features in which some centroid differs from the overall mean.
    cv_results_ : dict of sequences of length n_candidates, or None
        The results with the keys of `GridSearchCV`, and the number of selected features as "n_features". It
        is None if `threshold` is a number.
    classes_ : ndarray of shape (n_classes,)
        The sorted classes.
    class_prior_ : ndarray of shape (n_classes,)
        The prior probability of each class.
    centroids_ : ndarray of shape (n_classes, n_features)
        The shrunken centroid of each class.
    deviations_ : ndarray of shape (n_classes, n_features)
        The difference between each centroid and the overall mean, in standard errors.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> from knnfast import NearestShrunkenCentroid
    >>> X, y = [[0, 1], [1, 3], [8, 2], [9, 3]], [0, 0, 1, 1]
    >>> model = NearestShrunkenCentroid(threshold=1.0).fit(X, y)
    >>> model.support_
    array([ True, False])
    >>> model.predict([[7, 0]])
    array([1])
    """

    threshold_: float
    support_: BoolArray
    cv_results_: dict[str, Any] | None

    def __init__(
        self,
        threshold: str | ArrayLike = "cv",
        priors: str | ArrayLike = "empirical",
        *,
        cv: CrossValidator = None,
    ) -> None:
        self.threshold = threshold
        self.priors = priors
        self.cv = cv

    @preserve_denormals
    def fit(self, X: TableLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Compute the shrunken centroids, and select the threshold unless it is a single number.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows. All values must be finite.
        y : array-like of shape (n_samples,)
            The class of each row. There must be at least two classes.
        groups : array-like of shape (n_samples,), default=None
            The group of each row, for a `cv` splitter such as `GroupKFold`.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        ValueError
            If `cv` or `groups` is given although `threshold` is a single number.

        Warns
        -----
        UserWarning
            If `priors` does not sum to 1. It is then normalized.
        """
        data = summarize_classes(X, y)
        priors = resolve_priors(self.priors, data.statistics.counts)
        max_deviations = np.abs(data.statistics.shrink(0).deviations).max(axis=0)
        thresholds, results = self._list_thresholds(max_deviations.max()), None
        threshold = float(thresholds[0])
        if not isinstance(self.threshold, numbers.Real):
            results = self._cross_validate(data, groups, thresholds, priors)
            results["n_features"] = (max_deviations > thresholds[:, None]).sum(axis=1)
            threshold = float(thresholds[results["rank_test_score"] == 1][-1])
        elif self.cv is not None or groups is not None:
            raise ValueError('cv and groups select the threshold: omit them, or pass threshold="cv".')
        support = max_deviations > threshold
        deviations, centroids = data.statistics.shrink(threshold)
        # An eliminated feature adds the same term to every score, and a huge term would cause rounding.
        units = np.where(~support & support.any(), np.inf, data.statistics.feature_scales * np.sqrt(2))
        attributes = {
            "classes_": data.classes,
            "class_prior_": priors,
            "centroids_": centroids,
            "deviations_": deviations,
            "threshold_": threshold,
            "support_": support,
            "cv_results_": results,
        }
        rule = CentroidRule.create(
            get_column_names(X), data.classes, centroids, units, compute_log_priors(priors)
        )
        self._set_state(rule, self._describe_input(X) | attributes)
        return self

    def _list_thresholds(self, max_deviation: float) -> FloatArray:
        if isinstance(self.threshold, str) and self.threshold == "cv":
            return np.linspace(0, max_deviation, _DEFAULT_THRESHOLD_COUNT)
        values = np.ravel(self.threshold)
        if (
            values.dtype.kind not in "iuf"
            or not values.size
            or not (np.isfinite(values) & (values >= 0)).all()
        ):
            raise ValueError(
                f'threshold must be "cv", a number >= 0 or a list of those, got {self.threshold!r}'
            )
        return np.unique(values).astype(np.float64)

    def _cross_validate(
        self, data: ClassData, groups: ArrayLike | None, thresholds: FloatArray, priors: FloatArray
    ) -> dict[str, Any]:
        check_groups(self.cv, groups)
        cv = create_round_robin_split(data.codes) if self.cv is None else self.cv
        splits = list_splits(self, data.rows, data.codes, cv, groups)
        is_empirical = isinstance(self.priors, str) and self.priors == "empirical"
        fixed_priors = None if is_empirical else priors
        return cross_validate_thresholds(data.rows, data.codes, splits, thresholds, fixed_priors).to_dict()
