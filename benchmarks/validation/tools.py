"""Validators of model selection, imputation and `diagnose`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
lazy import pandas as pd
lazy from scipy.spatial.distance import cdist
lazy from sklearn.metrics import accuracy_score, r2_score
lazy from sklearn.model_selection import check_cv, cross_val_score
lazy from sklearn.neighbors import KNeighborsClassifier

from benchmarks.datasets import Dataset
from benchmarks.validation.distances import iter_euclidean_distances
from benchmarks.validation.outputs import (
    ABSOLUTE_TOLERANCE,
    RELATIVE_TOLERANCE,
    QueryOutput,
    Validator,
    create_value_validator,
)
from benchmarks.validation.predictions import ReferenceModel, compute_weights
from benchmarks.validation.searches import find_nearest

FOLD_COUNT = 5
WEIGHT_CANDIDATES = ("uniform", "distance")
DEFAULT_K_COUNT = 20
THRESHOLD_COUNT = 30
DONOR_COUNT = 5


def create_grid_search_validators(
    dataset: Dataset, query_indices: np.ndarray, *, k_candidates: Sequence[int], is_classifier: bool
) -> Iterator[Validator]:
    """Expect the predictions of the k and the weights with the best mean score over the folds."""
    X, y = np.asarray(dataset.X, float), np.asarray(dataset.y)
    splits = check_cv(FOLD_COUNT, y, classifier=is_classifier).split(X, y)
    model = _select_model(X, y, list(splits), k_candidates, is_classifier)
    create_validators = model.create_class_validators if is_classifier else model.create_mean_validators
    return create_validators(dataset, query_indices)


def create_leave_one_out_validators(dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
    """Expect the predictions of the best default candidate of `KNeighborsClassifierCV`."""
    X, y = np.asarray(dataset.X, float), np.asarray(dataset.y)
    k_candidates = sorted({round(k) for k in np.geomspace(1, int(4 * math.sqrt(len(X))), DEFAULT_K_COUNT)})
    model = _select_model(X, y, [(np.arange(len(X)),) * 2], k_candidates, is_classifier=True)
    return model.create_class_validators(dataset, query_indices)


def _select_model(
    X: np.ndarray,
    y: np.ndarray,
    splits: Sequence[tuple[np.ndarray, ...]],
    k_candidates: Sequence[int],
    is_classifier: bool,
) -> ReferenceModel:
    """Return the first of the best candidates. A row on both sides of a split is not its own neighbour."""
    candidates = list(itertools.product(k_candidates, WEIGHT_CANDIDATES))
    targets = np.unique(y, return_inverse=True)[1] if is_classifier else y
    compute_score = accuracy_score if is_classifier else r2_score
    scores = np.zeros(len(candidates))
    for train, test in splits:
        predictions = np.empty((len(candidates), len(test)))
        for index, distances in enumerate(iter_euclidean_distances(Dataset(X[train], X), test)):
            distances[train == test[index]] = np.inf
            nearest = find_nearest(distances, max(k_candidates))
            votes = targets[train[nearest]]
            weights = {name: compute_weights(distances[nearest], name) for name in WEIGHT_CANDIDATES}
            predictions[:, index] = [
                np.bincount(votes[:k], weights[name][:k]).argmax()
                if is_classifier
                else np.average(votes[:k], weights=weights[name][:k])
                for k, name in candidates
            ]
        scores += [compute_score(targets[test], predicted) for predicted in predictions]
    return ReferenceModel(*candidates[scores.argmax()])


def create_elimination_validators(dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
    """Expect the columns that remain once every removal would lower the cross-validated accuracy."""
    X, columns = np.asarray(dataset.X, float), list(range(dataset.X.shape[1]))

    def score_columns(selected: list[int]) -> float:
        return cross_val_score(KNeighborsClassifier(), X[:, selected], dataset.y, cv=FOLD_COUNT).mean()

    while len(columns) > 1:
        subsets = ([column for column in columns if column != removed] for removed in columns)
        best_subset = max(subsets, key=score_columns)
        if score_columns(best_subset) < score_columns(columns):
            break
        columns = best_subset
    for query in np.asarray(dataset.Q)[query_indices]:
        yield create_value_validator(values=query[columns])


def create_shrunken_centroid_validators(dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
    """Follow docs/centroids.md, with the default thresholds and folds. `y` contains class codes."""
    X, y = np.asarray(dataset.X, float), np.asarray(dataset.y)
    thresholds = np.linspace(0, abs(_compute_deviations(X, y)[0]).max(), THRESHOLD_COUNT)
    folds = np.argsort(y, kind="stable").argsort() % FOLD_COUNT
    correct_counts = np.zeros(THRESHOLD_COUNT)
    for fold in range(FOLD_COUNT):
        is_test = folds == fold
        predictions = _predict_shrunken(X[~is_test], y[~is_test], X[is_test], thresholds)
        correct_counts += (predictions == y[is_test]).sum(axis=1)
    threshold = thresholds[correct_counts == correct_counts.max()][-1:]
    for prediction in _predict_shrunken(X, y, np.asarray(dataset.Q)[query_indices], threshold)[0]:
        yield create_value_validator(values=prediction)


def _compute_deviations(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return d, m and s + s₀, in the notation of docs/centroids.md."""
    class_sizes = np.bincount(y)
    means = np.array([X[y == code].mean(axis=0) for code in range(len(class_sizes))])
    stds = np.sqrt(((X - means[y]) ** 2).sum(axis=0) / (len(X) - len(means)))
    factors, scales = np.sqrt(1 / class_sizes - 1 / len(X))[:, None], stds + np.median(stds)
    return (means - X.mean(axis=0)) / (factors * scales), factors, scales


def _predict_shrunken(X: np.ndarray, y: np.ndarray, Q: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return class codes of shape (thresholds, queries)."""
    deviations, factors, scales = _compute_deviations(X, y)
    queries, predictions = (Q - X.mean(axis=0)) / scales, []
    for threshold in thresholds:
        centroids = factors * np.sign(deviations) * np.maximum(abs(deviations) - threshold, 0)
        scores = np.log(np.bincount(y) / len(y)) - 0.5 * cdist(queries, centroids, "sqeuclidean")
        predictions.append(scores.argmax(axis=1))
    return np.array(predictions)


def create_imputation_validators(dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
    """Expect the mean of the nearest donors. Real data has ties, so each element has a range."""
    X, Q = np.asarray(dataset.X), np.asarray(dataset.Q)
    for query in Q[query_indices]:
        differences = X.astype(float) - query
        shared_counts = (~np.isnan(differences)).sum(axis=1)
        distances = np.nansum(differences**2, axis=1) / np.where(shared_counts, shared_counts, np.nan)
        bounds = np.array([query, query], float)
        for column in np.flatnonzero(np.isnan(query)):
            is_donor = ~np.isnan(X[:, column] + distances)
            bounds[:, column] = _compute_mean_range(X[is_donor, column].astype(float), distances[is_donor])
        # The output has the dtype of the queries.
        margin = np.finfo(Q.dtype).eps * abs(bounds).max(axis=0) + ABSOLUTE_TOLERANCE
        yield partial(_is_within_bounds, bounds[0] - margin, bounds[1] + margin)


def _compute_mean_range(values: np.ndarray, distances: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest mean of the nearest `values`, over all ways to break ties."""
    last_distance = np.partition(distances, DONOR_COUNT - 1)[DONOR_COUNT - 1]
    is_tied = np.isclose(distances, last_distance, RELATIVE_TOLERANCE, 0)
    nearer, tied = values[(distances < last_distance) & ~is_tied], np.sort(values[is_tied])
    tied_count = DONOR_COUNT - len(nearer)
    return np.append(nearer, tied[:tied_count]).mean(), np.append(nearer, tied[-tied_count:]).mean()


def _is_within_bounds(lower: np.ndarray, upper: np.ndarray, output: QueryOutput) -> bool:
    values = output["values"]
    return values.shape == lower.shape and bool(np.all((lower <= values) & (values <= upper)))


def create_diagnosis_validators(dataset: Dataset, query_indices: np.ndarray) -> list[Validator]:
    """Validate the fields of a frame's `Diagnosis` that do not depend on its sample."""
    assert isinstance(dataset.X, pd.DataFrame)
    missing_counts = dataset.X.isna().sum()
    validator = create_value_validator(
        n_rows=len(dataset.X),
        n_features=dataset.X.shape[1],
        non_numeric_features=list(dataset.X.select_dtypes(exclude="number").columns),
        identifier_features=[],
        text_features={},
        is_scaling_harmful=False,
        missing_targets=0,
        duplicates=dataset.X.duplicated().sum(),
        missing_values=missing_counts[missing_counts > 0].to_dict(),
    )
    return [validator] * len(query_indices)
