"""Reference implementation of weighted voting, and small datasets for the estimator tests."""

import numpy as np

# Each function maps the distances d and the bandwidth h to weights.
WEIGHT_FUNCTIONS = {
    "uniform": lambda d, h: np.ones_like(d),
    "distance": lambda d, h: 1 / d,
    "distance_squared": lambda d, h: 1 / d**2,
    "gaussian": lambda d, h: np.exp(-(d**2) / (2 * h**2)),
    "softmax": lambda d, h: np.exp(-d / h),
    "triangular": lambda d, h: np.maximum(0, 1 - d / h),
    "epanechnikov": lambda d, h: np.maximum(0, 1 - (d / h) ** 2),
}


def find_weighted_neighbors(
    X, query, *, k=None, radius=None, weights="uniform", bandwidth=None, sample_weight=None
):
    """Return the row indices and vote weights of the Euclidean neighbours of `query`."""
    sample_weight = np.ones(len(X)) if sample_weight is None else sample_weight
    distances = np.sqrt(((X - query) ** 2).sum(axis=1))
    ranked = [row for row in np.argsort(distances, kind="stable") if sample_weight[row] > 0]
    # Each neighbour's number of copies. Of k slots, a row takes max(weight, 1) or as many as remain.
    copies, free_slots = {}, k or np.inf
    for row in ranked:
        if free_slots > 0 and (k or distances[row] <= radius):
            slots = min(max(sample_weight[row], 1), free_slots)
            copies[row], free_slots = slots * min(sample_weight[row], 1), free_slots - slots
    indices = np.array(list(copies), dtype=int)
    if not (bandwidth or radius):  # the distance to the row in slot k + 1, or to the last row
        slot_ends = np.cumsum(np.maximum(sample_weight[ranked], 1))
        bandwidth = distances[
            next((row for row, end in zip(ranked, slot_ends, strict=True) if end > k), ranked[-1])
        ]
    bandwidth = radius if bandwidth is None else bandwidth
    with np.errstate(divide="ignore", invalid="ignore"):
        vote_weights = WEIGHT_FUNCTIONS[weights](distances[indices], bandwidth)
    # If the weights cannot be normalized, only the rows at the minimum distance vote.
    if len(indices) and not 0 < vote_weights.sum() < np.inf:
        vote_weights = distances[indices] == distances[indices[0]]
    return indices, vote_weights * np.array(list(copies.values()))


def compute_class_probabilities(X, y, queries, classes, class_weight=1, **options):
    """Return the normalized vote totals, of shape (len(queries), len(classes))."""
    totals = []
    for query in queries:
        indices, weights = find_weighted_neighbors(X, query, **options)
        totals.append([weights[y[indices] == label].sum() for label in classes])
    totals = np.array(totals) * class_weight
    return totals / totals.sum(axis=1, keepdims=True)


def compute_weighted_median(values, weights):
    """Return the midpoint of the values that minimize the weighted absolute error."""
    values, weights = values[weights > 0], weights[weights > 0]
    errors = np.array([weights @ abs(values - value) for value in values])
    minimizers = values[np.isclose(errors, errors.min(), rtol=1e-13, atol=0)]
    return (minimizers.min() + minimizers.max()) / 2


def make_dataset(seed, row_count=60, feature_count=3, class_count=3, query_count=20):
    """Return (X, y, queries), drawn from Gaussians so that no two distances are tied."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(row_count) % class_count)
    X = rng.normal(size=(row_count, feature_count)) + 0.5 * y[:, None] / class_count
    return X, y, rng.normal(size=(query_count, feature_count))


def make_column(*values):
    """Return `values` as a float64 array of shape (len(values), 1)."""
    return np.array(values, dtype=float)[:, None]
