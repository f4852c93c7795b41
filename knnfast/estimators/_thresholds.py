"""Selects a probability threshold for each label of a multilabel classifier."""

from collections.abc import Iterable

import numpy as np

from knnfast._core.arrays import BoolArray, FloatArray
from knnfast._preprocessing.labels import find_class_indices
from knnfast._preprocessing.targets import MultilabelTargets
from knnfast.estimators._folds import Fold, VoteParameters

_DEFAULT_THRESHOLD = 0.5


def tune_thresholds(
    folds: Iterable[Fold],
    parameters: VoteParameters,
    targets: MultilabelTargets,
    sample_weight: FloatArray | None,
) -> FloatArray:
    """Maximize each label's F1 over the pooled test rows of the folds."""
    test_rows, probabilities = [], []
    for fold in folds:
        fold_probabilities = fold.get_output(fold.add_candidate(parameters), "label_proba")
        probabilities.append(np.zeros((len(fold_probabilities), targets.output_count), order="F"))
        # With sets, the fold's training rows may lack some labels.
        columns = (
            slice(None) if targets.names is None else find_class_indices(fold.model.classes_, targets.names)
        )
        probabilities[-1][:, columns] = fold_probabilities
        test_rows.append(fold.test_rows)
    rows = np.concatenate(test_rows)
    weights = np.ones(len(rows)) if sample_weight is None else sample_weight[rows]
    by_label = zip(np.vstack(probabilities).T, targets.matrix[rows].toarray().T != 0, strict=True)
    return np.array([select_threshold(*label, weights) for label in by_label])


def select_threshold(probabilities: FloatArray, is_positive: BoolArray, weights: FloatArray) -> float:
    """Return the threshold for `probabilities >= threshold` with the best F1, midway between two values."""
    if not (positive_weights := weights * is_positive).any():
        return _DEFAULT_THRESHOLD
    values, ranks = np.unique(-probabilities[weights > 0], return_inverse=True)
    true_positives, predicted = (
        np.bincount(ranks, part[weights > 0]).cumsum() for part in (positive_weights, weights)
    )
    best = np.argmax(true_positives / (predicted + true_positives[-1]))
    return -values[best : best + 2].mean() if best + 1 < len(values) else 0.0
