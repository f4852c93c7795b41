"""Reference distances for the estimators: Euclidean, scaled, weighted and Gower."""

from collections.abc import Callable, Iterator
from pkgutil import resolve_name

import numpy as np
lazy import pandas as pd
lazy from scipy.spatial.distance import cdist
lazy from sklearn.feature_selection import mutual_info_classif

from benchmarks.datasets import Dataset
from benchmarks.validation.searches import find_nearest

# Takes a dataset and query indices, and yields the distances from each of those queries to all training rows.
type DistanceFunction = Callable[[Dataset, np.ndarray], Iterator[np.ndarray]]

RELIEF_NEIGHBOR_COUNT = 10
RELIEF_QUERY_COUNT = 1000


def iter_euclidean_distances(
    dataset: Dataset, query_indices: np.ndarray, column_factors: np.ndarray | float = 1
) -> Iterator[np.ndarray]:
    X = np.asarray(dataset.X, float) * column_factors
    for query in np.asarray(dataset.Q)[query_indices].astype(float) * column_factors:
        yield cdist([query], X)[0]


def iter_scaled_distances(
    scaler_name: str, dataset: Dataset, query_indices: np.ndarray
) -> Iterator[np.ndarray]:
    """Divide the columns as the class `scaler_name` of `sklearn.preprocessing` does."""
    scaler = resolve_name(f"sklearn.preprocessing:{scaler_name}")().fit(np.asarray(dataset.X, float))
    return iter_euclidean_distances(dataset, query_indices, 1 / scaler.scale_)


def iter_weighted_distances(method: str, dataset: Dataset, query_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Standardize the columns, and weight them by the scores of `method`: "relief" or "mutual_info"."""
    X, y = np.asarray(dataset.X, float), np.asarray(dataset.y)
    scores = _compute_relief_scores(X, y) if method == "relief" else mutual_info_classif(X, y, random_state=0)
    return iter_euclidean_distances(dataset, query_indices, np.sqrt(np.maximum(scores, 0)) / X.std(axis=0))


def _compute_relief_scores(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Run ReliefF on the sample of rows that knnfast draws. `y` contains class codes."""
    X, priors = X / np.ptp(X, axis=0), np.bincount(y) / len(y)
    class_rows = [np.flatnonzero(y == code) for code in range(len(priors))]
    scores = np.zeros(X.shape[1])
    for row in np.random.default_rng(0).choice(len(X), RELIEF_QUERY_COUNT, replace=False):
        distances = cdist(X[[row]], X, "cityblock")[0]
        distances[row] = np.inf
        for code, candidates in enumerate(class_rows):
            neighbors = candidates[find_nearest(distances[candidates], RELIEF_NEIGHBOR_COUNT)]
            factor = -1 if code == y[row] else priors[code] / (1 - priors[y[row]])
            scores += factor * abs(X[neighbors] - X[row]).mean(axis=0)
    return scores


def iter_gower_distances(dataset: Dataset, query_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Follow the definition in docs/mixed-data.md, for frames of numbers and unordered categories."""
    assert isinstance(dataset.X, pd.DataFrame)
    assert isinstance(dataset.Q, pd.DataFrame)
    totals = np.zeros((len(query_indices), len(dataset.X)))
    for name, column in dataset.X.items():
        values, queries = _to_floats(column), _to_floats(dataset.Q[name])[query_indices]
        observed = np.sort(values[~np.isnan(values)])
        count, differences = len(observed), abs(queries[:, None] - values)
        if isinstance(column.dtype, pd.CategoricalDtype):
            differences = np.sign(differences)
            pair_total = count**2 - (np.bincount(observed.astype(int)) ** 2).sum()
        else:
            differences /= np.ptp(observed)
            # The value of rank i is the larger one in i pairs, and the smaller one in count - 1 - i pairs.
            pair_total = 2 * (2 * np.arange(count) - count + 1) @ observed / np.ptp(observed)
        totals += np.nan_to_num(differences, nan=pair_total / (count * (count - 1)))
    return iter(totals / dataset.X.shape[1])


def _to_floats(column: pd.Series) -> np.ndarray:
    """Return numbers or category codes, with NaN for a missing value."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return np.where(column.isna(), np.nan, column.cat.codes)
    return column.to_numpy(float)
