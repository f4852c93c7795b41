"""Cross-validates all candidate thresholds of `NearestShrunkenCentroid` in one pass per fold."""

import numpy as np
from sklearn.model_selection import PredefinedSplit

from knnfast._core.arrays import Array, FloatArray, IndexArray, Rows, is_sparse
from knnfast._preprocessing.tables import take_rows
from knnfast.estimators._centroid_rule import argmin_rows
from knnfast.estimators._class_statistics import ClassStatistics, iter_row_batches, soft_threshold
from knnfast.estimators._cv_results import CVResults
from knnfast.estimators._splits import DEFAULT_FOLD_COUNT, Split

_BATCH_ELEMENTS = 2**21


def create_round_robin_split(codes: IndexArray) -> PredefinedSplit:
    """Assign the rows of each class to the folds in turn, which also works for very small classes."""
    folds = np.empty(len(codes), np.int8)
    folds[np.argsort(codes, kind="stable")] = np.arange(len(codes)) % DEFAULT_FOLD_COUNT
    return PredefinedSplit(folds)


def compute_log_priors(priors: Array) -> FloatArray:
    """Return the logarithm, which is -inf for a prior of 0, without a warning."""
    with np.errstate(divide="ignore"):
        return np.log(priors)


def cross_validate_thresholds(
    rows: Rows, codes: IndexArray, splits: list[Split], thresholds: FloatArray, priors: FloatArray | None
) -> CVResults:
    """`priors=None` uses the class frequencies of each fold's training rows."""
    results = CVResults([{"threshold": threshold} for threshold in thresholds.tolist()], len(splits))
    for split_index, (train, test) in enumerate(splits):
        is_present = np.bincount(codes[train], minlength=codes.max() + 1) > 0
        fold_codes = np.where(is_present, is_present.cumsum() - 1, -1)[codes]
        if is_present.sum() == 1:
            results.scores[:, split_index] = np.mean(fold_codes[test] == 0)
            continue
        with results.record_time("fit_time", split_index):
            statistics = ClassStatistics.compute(take_rows(rows, train), fold_codes[train])
        with results.record_time("score_time", split_index):
            bias = compute_log_priors(statistics.counts if priors is None else priors[is_present])
            accuracies = _compute_accuracies(
                statistics, take_rows(rows, test), fold_codes[test], thresholds, bias
            )
            results.scores[:, split_index] = accuracies
    return results


def _compute_accuracies(
    statistics: ClassStatistics, rows: Rows, codes: IndexArray, thresholds: FloatArray, bias: FloatArray
) -> FloatArray:
    """Return the accuracy of the shrunken-centroid rule at each threshold.

    Up to a constant, a class with the standardized centroid c scores z·c − c·c / 2 + bias for a standardized
    row z. Features are sorted by the threshold that eliminates them, so a product can skip a suffix.
    """
    deviations, factors = statistics.shrink(0).deviations, statistics.standard_error_factors
    max_deviations = np.abs(deviations).max(axis=0)
    order = np.argsort(-max_deviations)
    deviations, mean, scales = (
        deviations.take(order, axis=1),
        statistics.mean[order],
        statistics.feature_scales[order],
    )
    # Sparse rows cannot be centered, so their mean is subtracted from the scores instead.
    offset = mean if is_sparse(rows) else np.zeros_like(mean)
    correct_counts = np.zeros(len(thresholds))
    for batch in iter_row_batches(rows, 8 * len(factors), _BATCH_ELEMENTS):
        part = rows[batch]
        columns = part.T.tocsr()[order] if is_sparse(part) else (part.take(order, axis=1) - mean).T
        for index, threshold in enumerate(thresholds):
            active = slice(np.count_nonzero(max_deviations > threshold))
            centroids = factors * soft_threshold(deviations[:, active], threshold)
            slopes = centroids / scales[active]
            costs = -slopes @ columns[active]
            costs += ((centroids**2).sum(axis=1) / 2 + slopes @ offset[active] - bias)[:, None]
            correct_counts[index] += np.count_nonzero(argmin_rows(costs) == codes[batch])
    return correct_counts / len(codes)
