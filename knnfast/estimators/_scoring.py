"""The classifiers' own score, and the `scoring` parameter."""

import copy
import functools
import operator
from collections.abc import Callable, Set
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import check_scoring
from sklearn.utils import check_consistent_length

from knnfast._core.arrays import Array, BoolArray, FloatArray, TableLike, is_sparse
from knnfast._core.denormals import preserve_denormals
from knnfast._core.filters import Where, get_where_option
from knnfast._preprocessing.labels import find_class_indices, to_label_array
from knnfast._preprocessing.targets import (
    ArrayOutput,
    MultilabelTargets,
    TargetLike,
    check_output_count,
    encode_label_targets,
)
from knnfast.estimators._parameters import validate_sample_weight

type Scorer = Callable[..., float]  # a function of (estimator, X, y)
type Scoring = str | Scorer | None  # the `scoring` parameter

# For these, scikit-learn takes longer to validate the labels than a fold takes to search and vote.
CODE_SCORINGS = (None, "accuracy", "balanced_accuracy", "f1_macro", "f1_weighted")
PREDICTION_METHODS = ("predict", "predict_proba", "label_proba", "decision_function")  # that a scorer calls


class SubsetAccuracyMixin(ClassifierMixin):
    @preserve_denormals
    def score(self, X: TableLike | None, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of the predictions for `X`.

        For multilabel and multi-output targets, a row is correct only if all of its outputs are correct.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.
        y : array-like or sparse matrix of shape (n_queries,) or (n_queries, n_outputs)
            The true targets, in the format that `fit` accepts.
        sample_weight : array-like of shape (n_queries,), default=None
            The weight of each query in the score.

        Returns
        -------
        accuracy : float
            The weighted fraction of queries that are predicted correctly.
        """
        return _compute_accuracy(self.predict(X), y, sample_weight)


class NeighborAccuracyMixin(SubsetAccuracyMixin):
    @preserve_denormals
    def score(
        self,
        X: TableLike | None,
        y: TargetLike,
        sample_weight: ArrayLike | None = None,
        *,
        where: Where | None = None,
    ) -> float:
        """Compute the accuracy of the predictions for `X`.

        For multilabel and multi-output targets, a row is correct only if all of its outputs are correct.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None scores the leave-one-out predictions of the training rows.
        y : array-like or sparse matrix of shape (n_queries,) or (n_queries, n_outputs)
            The true targets, in the format that `fit` accepts.
        sample_weight : array-like of shape (n_queries,), default=None
            The weight of each query in the score.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        accuracy : float
            The weighted fraction of queries that are predicted correctly.
        """
        return _compute_accuracy(self.predict(X, **get_where_option(where)), y, sample_weight)


def _compute_accuracy(predictions: Any, y: TargetLike, sample_weight: ArrayLike | None) -> float:
    targets = encode_label_targets(y, warn=False)
    check_consistent_length(predictions, y)
    weights = validate_sample_weight(sample_weight, len(targets))
    if len(targets) == 0 or (weights is not None and not weights.any()):
        raise ValueError("There is nothing to score: X has no rows, or sample_weight is all 0.")
    return float(np.average(_compare_rows(predictions, targets.take(slice(None))), weights=weights))


def _compare_rows(predicted: Any, expected: Any) -> BoolArray:
    """Return whether each row is equal. Each argument is an array, a sparse matrix or a list of sets."""
    if isinstance(predicted, list) != isinstance(expected, list):
        raise ValueError("y must contain sets of labels if, and only if, the training targets did.")
    if isinstance(predicted, list):
        return np.array(list(map(operator.eq, predicted, expected, strict=True)))
    predicted, expected = (
        labels.reshape(-1, 1) if labels.ndim == 1 else labels for labels in (predicted, expected)
    )
    check_output_count(predicted.shape[1], expected.shape[1])
    if is_sparse(predicted) or is_sparse(expected):
        differences: Any = sparse.csr_array(predicted) != sparse.csr_array(expected)
        return np.diff(differences.indptr) == 0
    for actual, label in zip(predicted[0], expected[0], strict=True):
        if isinstance(actual, str) != isinstance(label, str):
            raise ValueError(
                f"y contains labels such as {label!r}, but the model predicts labels such as {actual!r}."
            )
    return (predicted == expected).all(axis=1)


def score_codes(
    scoring: Scoring, expected: Array, predicted: Array, class_count: int, weights: FloatArray | None
) -> float:
    """Compute one of `CODE_SCORINGS` from class codes, with the same rounding as scikit-learn."""
    if weights is not None and not weights.any():
        raise ValueError("There is nothing to score: sample_weight is 0 for all test rows.")
    is_correct = expected == predicted
    if scoring in (None, "accuracy"):
        return np.average(is_correct, weights=weights)
    true_positives = np.bincount(
        expected, is_correct if weights is None else is_correct * weights, class_count
    )
    supports, predicted_counts = (np.bincount(codes, weights, class_count) for codes in (expected, predicted))
    if scoring == "balanced_accuracy":
        return np.mean(true_positives[supports > 0] / supports[supports > 0])
    is_present = supports + predicted_counts > 0
    f1 = 2 * true_positives[is_present] / (supports + predicted_counts)[is_present]
    return np.average(f1, weights=supports[is_present] if scoring == "f1_weighted" else None)


def create_scorer(estimator: BaseEstimator, scoring: Scoring) -> Scorer:
    if isinstance(scoring, list | tuple | set | dict):
        raise ValueError(
            f"scoring must be one scorer, by which the best candidate is selected; got {scoring!r}."
        )
    if scoring == "accuracy" and isinstance(estimator, SubsetAccuracyMixin):
        scoring = None  # its own score, which accepts every kind of target
    scorer = check_scoring(estimator, scoring)
    return functools.partial(_call_named_scorer, scorer) if isinstance(scoring, str) else scorer


def bind_filter[T: BaseEstimator](model: T, where: Where | None) -> T:
    """Return a model whose prediction methods apply `where`, since a scorer cannot pass it."""
    if where is None:
        return model
    bound = copy.copy(model)
    for name in PREDICTION_METHODS:
        if method := getattr(model, name, None):
            setattr(bound, name, functools.wraps(method)(functools.partial(method, where=where)))
    return bound


def _call_named_scorer(
    scorer: Scorer, model: BaseEstimator, X: TableLike, y: TargetLike, **options: object
) -> float:
    """Convert `y` first, since scikit-learn's scorers accept neither sets nor numbers of dtype object."""
    labels = y if is_sparse(y) else to_label_array(y)
    if labels.ndim == 1 and isinstance(next(iter(labels), None), Set):
        targets = _encode_sets(labels).add_names(model.classes_)
        return scorer(_IndicatorAdapter(model, targets), X, targets.matrix.toarray(), **options)
    return scorer(model, X, labels, **options)


def _encode_sets(label_sets: TargetLike) -> MultilabelTargets:
    targets = encode_label_targets(label_sets)
    assert isinstance(targets, MultilabelTargets)
    return targets


class _IndicatorAdapter(ClassifierMixin, BaseEstimator):
    """Presents a model that predicts sets as one that predicts a column for each label of `targets`."""

    def __init__(self, model: BaseEstimator, targets: MultilabelTargets) -> None:
        self.model, self.targets, self.classes_ = model, targets, targets.classes

    def predict(self, X: TableLike) -> ArrayOutput:
        return _encode_sets(self.model.predict(X)).add_names(self.targets.names).matrix.toarray()

    def predict_proba(self, X: TableLike) -> FloatArray:
        model_probabilities = self.model.label_proba(X)
        probabilities = np.zeros((len(model_probabilities), self.targets.output_count))
        probabilities[:, find_class_indices(self.model.classes_, self.targets.public_classes)] = (
            model_probabilities
        )
        return probabilities
