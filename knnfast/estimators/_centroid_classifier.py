"""The base class of the centroid classifiers: input validation and prediction."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax, softmax
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import column_or_1d

from knnfast._core.arrays import Array, ColumnNames, FloatArray, IndexArray, Rows, TableLike, is_sparse
from knnfast._core.batching import BATCH_BYTES
from knnfast._core.dataframes import get_column_names, is_small_pandas_frame
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import label_error_columns, warn_caller
from knnfast._core.sparse_input import locate_sparse_errors, to_rows
from knnfast._core.validation import (
    check_column_names,
    check_integers_representable,
    check_not_empty,
    reject_elements,
)
from knnfast._preprocessing.labels import read_targets
from knnfast._preprocessing.targets import ClassTargets, encode_label_targets
from knnfast.estimators._batches import map_batches
from knnfast.estimators._centroid_rule import CentroidRule
from knnfast.estimators._class_statistics import ClassStatistics, iter_row_batches
from knnfast.estimators._scoring import SubsetAccuracyMixin
from knnfast.estimators._state import StatefulEstimator

_NON_FINITE_REMEDY = (
    "Centroids need finite values, not NaN or infinity: impute missing values with KNNImputer."
)


class ClassData(NamedTuple):
    """Validated training data."""

    rows: Rows
    classes: Array
    codes: IndexArray
    statistics: ClassStatistics


def _has_probabilities(estimator: CentroidClassifier) -> bool:
    return getattr(estimator, "metric", "euclidean") == "euclidean"


class CentroidClassifier(SubsetAccuracyMixin, StatefulEstimator[CentroidRule]):
    _state_type = CentroidRule

    classes_: Array
    class_prior_: FloatArray
    centroids_: FloatArray
    deviations_: FloatArray
    feature_names_in_: Array

    @preserve_denormals
    def predict(self, X: TableLike) -> Array:
        """Predict the class with the highest score for each query.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        predictions : ndarray of shape (n_queries,)
            The predicted classes.
        """
        return self._apply_rule(X, CentroidRule.predict)

    @available_if(_has_probabilities)
    @preserve_denormals
    def decision_function(self, X: TableLike) -> FloatArray:
        """Compute the discriminant score of each class.

        A score decreases with the squared standardized distance to the centroid, and increases with the
        prior. Not available with ``metric="manhattan"``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        scores : ndarray of shape (n_queries, n_classes), or (n_queries,) for two classes
            The scores, in the order of `classes_`. For two classes, the second score minus the first, which
            is positive if the second class is predicted.

        Examples
        --------
        >>> from knnfast import NearestCentroid
        >>> model = NearestCentroid().fit([[0], [2], [4], [6]], [0, 0, 1, 1])
        >>> model.decision_function([[2], [5]]).round(2)
        array([-4.,  8.])
        """
        scores = self._apply_rule(X, CentroidRule.compute_scores)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    @available_if(_has_probabilities)
    @preserve_denormals
    def predict_proba(self, X: TableLike) -> FloatArray:
        """Compute the probability of each class, which is proportional to the exponential of its score.

        Not available with ``metric="manhattan"``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            The probabilities, in the order of `classes_`. `predict` returns the most probable class.
        """
        return self._apply_rule(X, lambda rule, rows: softmax(rule.compute_scores(rows), axis=1))

    @available_if(_has_probabilities)
    @preserve_denormals
    def predict_log_proba(self, X: TableLike) -> FloatArray:
        """Compute the natural logarithm of each class's probability.

        Not available with ``metric="manhattan"``.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        log_probabilities : ndarray of shape (n_queries, n_classes)
            The logarithms, in the order of `classes_`. They remain finite where `predict_proba` underflows to
            0.
        """
        return self._apply_rule(X, lambda rule, rows: log_softmax(rule.compute_scores(rows), axis=1))

    def _apply_rule(self, X: TableLike, function: Callable[[CentroidRule, Rows], Array]) -> Array:
        model, names = self._get_snapshot(), get_column_names(X)
        rule = model._get_state()
        if names:
            model._check_input(X)
            check_column_names(rule.column_names, X, "X")
        rows = _validate_rows(X, names)
        if not names:
            model._check_input(rows)
        batches = iter_row_batches(rows, 4 * len(rule.classes), BATCH_BYTES // 8)
        with label_error_columns(names), _report_non_finite(rows):
            return map_batches(lambda batch: function(rule, rows[batch]), batches, rows.shape[0])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def summarize_classes(X: TableLike, y: ArrayLike, use_median: bool = False) -> ClassData:
    labels = y if read_targets(y).ndim == 1 else column_or_1d(y, warn=True)
    names = get_column_names(X)
    rows, targets = _validate_rows(X, names), encode_label_targets(labels)
    if not isinstance(targets, ClassTargets):
        raise ValueError(
            "y contains sets of labels, but a centroid classifier predicts one class. Use MLkNN."
        )
    if len(targets) != rows.shape[0]:
        raise ValueError(f"X has {rows.shape[0]} rows, but y has {len(targets)}.")
    classes, codes = targets.classes[0], targets.codes[0].astype(np.int64)
    if len(classes) < 2:
        raise ValueError("The number of classes has to be greater than one; got 1 class")
    with label_error_columns(names), _report_non_finite(rows):
        return ClassData(rows, classes, codes, ClassStatistics.compute(rows, codes, use_median))


def resolve_priors(priors: str | ArrayLike, class_counts: IndexArray) -> FloatArray:
    """Validate the `priors` parameter, and return one probability per class."""
    class_count = len(class_counts)
    if isinstance(priors, str) and priors in ("empirical", "uniform"):
        return (
            class_counts / class_counts.sum()
            if priors == "empirical"
            else np.full(class_count, 1 / class_count)
        )
    values = np.asarray(priors)
    if values.dtype.kind not in "iuf" or values.shape != (class_count,):
        raise ValueError(
            f'priors must be "empirical", "uniform" or {class_count} numbers, one per class; got {priors!r}'
        )
    if (values < 0).any() or not 0 < values.sum() < np.inf:
        raise ValueError(f"priors must be non-negative, finite and not all 0, got {priors!r}")
    if not np.isclose(values.sum(), 1):
        warn_caller("The priors do not sum to 1, so they are normalized.")
    return values / values.sum()


def _validate_rows(X: TableLike, names: ColumnNames) -> Rows:
    rows = to_rows(X, "X", keep_frame_sparse=not is_small_pandas_frame(X))
    with label_error_columns(names):
        if is_sparse(rows):
            rows = rows.astype(np.float64, copy=False)
            with locate_sparse_errors(rows):
                reject_elements(~np.isfinite(rows.data[:, None]), rows.data[:, None], "X", _NON_FINITE_REMEDY)
        else:
            check_integers_representable(rows, "X")
    check_not_empty(rows)
    return rows


@contextlib.contextmanager
def _report_non_finite(rows: Rows) -> Iterator[None]:
    """Locate NaN or inf in dense rows after a computation has failed on it, which saves a validation pass."""
    try:
        yield
    except ValueError:
        if not is_sparse(rows):
            reject_elements(~np.isfinite(rows), rows, "X", _NON_FINITE_REMEDY)
        raise
