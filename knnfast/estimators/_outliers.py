"""Classification within a radius, where a query that has no neighbour is an outlier."""

from typing import Any

import numpy as np
from scipy import sparse

from knnfast._core.arrays import Array, FloatArray, IndexArray, exceeds_exact_integers, to_object_array
from knnfast._core.exceptions import InputError, warn_caller
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.voting import TieBreak, VoteLabels
from knnfast._preprocessing.targets import ArrayOutput, LabelTargets, MultilabelTargets
from knnfast.estimators._predictors import VotePredictor
from knnfast.estimators._queries import RadiusQuery


def resolve_outlier_labels(
    outlier_label: Any, targets: LabelTargets, sample_weight: FloatArray | None
) -> list[Any]:
    """Validate the `outlier_label` parameter, and return one label for each output."""
    if isinstance(outlier_label, str) and outlier_label == "most_frequent":
        outputs = zip(targets.classes, targets.sum_class_weights(sample_weight), strict=True)
        return [classes[totals.argmax()] for classes, totals in outputs]
    names = targets.names if isinstance(targets, MultilabelTargets) else None
    if names is not None and isinstance(outlier_label, set | frozenset) and outlier_label <= set(names):
        return [int(name in outlier_label) for name in names]
    if targets.is_1d and isinstance(outlier_label, tuple) and isinstance(targets.classes[0][0], tuple):
        return [outlier_label]
    is_sequence = isinstance(outlier_label, list | tuple | np.ndarray)
    labels = list(outlier_label) if is_sequence else [outlier_label] * targets.output_count
    if len(labels) != targets.output_count:
        raise ValueError(
            f"The length of outlier_label: {labels} is inconsistent with {targets.output_count} outputs."
        )
    must_be_binary = isinstance(targets, MultilabelTargets) and targets.format != "dense"
    for label, classes in zip(labels, targets.classes, strict=True):
        if must_be_binary and label not in (0, 1):
            raise ValueError(
                "For sparse labels or sets, outlier_label must be 0, 1 or a set of known labels."
            )
        if np.ndim(label) or isinstance(label, set | frozenset):
            raise TypeError(
                f"The outlier_label of classes {classes} is supposed to be a scalar, got {label}."
            )
        if isinstance(label, str) != isinstance(classes[0], str):
            raise TypeError(f"The dtype of outlier_label {label!r} is inconsistent with classes {classes}.")
    return labels


class RadiusVotePredictor(VotePredictor):
    def __init__(
        self,
        query: RadiusQuery,
        vote_labels: list[VoteLabels],
        tie_break: TieBreak,
        outlier_labels: list[Any] | None,
    ) -> None:
        """`outlier_labels` has one label for each output. If it is None, an outlier is an error."""
        super().__init__(query, vote_labels, tie_break)
        self.outlier_labels = outlier_labels or []

    def predict(self, neighbors: NeighborLists) -> ArrayOutput:
        outliers, predictions = self._find_outliers(neighbors), super().predict(neighbors)
        if not self.outlier_labels:
            return predictions
        if isinstance(predictions, np.ndarray):
            return _assign_labels(
                predictions, outliers, self.outlier_labels, np.concatenate(self.targets.classes)
            )
        # The prediction of an outlier is an empty set or an empty sparse row, to which the labels are added.
        assert isinstance(self.targets, MultilabelTargets)
        is_outlier = np.bincount(outliers, minlength=len(neighbors.get_counts()))
        added = self.targets.decode(
            sparse.csr_array(is_outlier[:, None]) @ sparse.csr_array([self.outlier_labels])
        )
        if isinstance(predictions, list):
            return list(map(set.union, predictions, added, strict=True))
        return predictions + added

    def predict_proba(self, neighbors: NeighborLists) -> ArrayOutput:
        result = super().predict_proba(neighbors)
        if len(outliers := self._find_outliers(neighbors)):
            outputs = [result] if self.targets.is_1d else result
            for probabilities, classes, label in zip(
                outputs, self.targets.classes, self.outlier_labels, strict=True
            ):
                is_label = classes == (to_object_array([label]) if classes.dtype == object else label)
                probabilities[outliers] = is_label
                if not is_label.any():
                    warn_caller(
                        f"Outlier label {label} is not in training classes, so its probabilities are 0."
                    )
        return result

    def label_proba(self, neighbors: NeighborLists) -> FloatArray:
        probabilities = super().label_proba(neighbors)
        if len(outliers := self._find_outliers(neighbors)):
            probabilities[outliers] = np.equal(self.outlier_labels, 1)
        return probabilities

    def _find_outliers(self, neighbors: NeighborLists) -> IndexArray:
        outliers = np.flatnonzero(neighbors.get_counts() == 0)
        if len(outliers) and not self.outlier_labels:
            template = (
                "No neighbors found for test samples, the first at {location}. "
                "Use a larger radius, give such rows a class with outlier_label, or drop them."
            )
            raise InputError(template, "X", int(outliers[0]))
        return outliers


def _assign_labels(predictions: Array, rows: IndexArray, labels: list[Any], classes: Array) -> Array:
    """Assign `labels` to `rows`. The dtype is promoted if it would truncate a string or wrap an integer."""
    values = to_object_array(labels) if predictions.dtype == object else np.array(labels)
    with np.errstate(invalid="ignore"):
        is_representable = np.array_equal(values.astype(predictions.dtype), values)
    if not is_representable:
        dtype = np.result_type(predictions, values)
        if dtype.kind == "f" and exceeds_exact_integers(classes):  # uint64 beside -1, or int64 beside NaN
            dtype = np.dtype(object)
        predictions = predictions.astype(dtype)
    predictions[rows] = values
    return predictions
