"""Slow NumPy definitions of every distance and search, with the kernels' order of operations."""

import math

import numpy as np

_libm_pow = np.vectorize(math.pow, otypes=[float])  # np.power may round differently from the C library


def _sum_in_order(terms):
    """Sum the last axis from left to right. np.sum uses pairwise summation."""
    return np.cumsum(terms, axis=-1)[..., -1]


def _normalize_rows(rows, weights):
    rows = rows * np.sqrt(weights / weights.max())
    norms = np.sqrt(_sum_in_order(rows * rows))
    return rows / np.where(norms == 0, 1, norms)[:, None]


def _compute_haversine(q, x):
    sin_latitude, sin_longitude = math.sin(0.5 * (x[0] - q[0])), math.sin(0.5 * (x[1] - q[1]))
    square = sin_latitude * sin_latitude + math.cos(x[0]) * math.cos(q[0]) * (sin_longitude * sin_longitude)
    return 2 * math.asin(math.sqrt(min(square, 1)))


def compute_distances(Q, X, metric="minkowski", p=2, feature_weights=None, packed=False):
    """Return the (queries, rows) matrix, bit-identical to knnfast's unless a sum overflows or underflows."""
    if packed:
        Q, X = np.unpackbits(Q, axis=1)[:, None], np.unpackbits(X, axis=1)[None]
        unequal_bits = (Q ^ X).sum(axis=2, dtype=float)
        return unequal_bits if metric == "hamming" else unequal_bits / np.maximum((Q | X).sum(axis=2), 1)
    Q, X = np.asarray(Q, dtype=float), np.asarray(X, dtype=float)
    weights = np.ones(X.shape[1]) if feature_weights is None else np.asarray(feature_weights, dtype=float)
    if metric == "inner_product":
        return 0 - _sum_in_order(Q[:, None] * X[None])
    if metric == "jaccard":
        return compute_distances(
            np.packbits(Q != 0, axis=1), np.packbits(X != 0, axis=1), metric, packed=True
        )
    if metric == "haversine":
        return np.array([[_compute_haversine(q, x) for x in X] for q in Q])
    if metric == "cosine":
        Q, X = _normalize_rows(Q, weights)[:, None], _normalize_rows(X, weights)[None]
        distances = np.minimum(0.5 * _sum_in_order((Q - X) * (Q - X)), 2)
        return np.where(((Q != 0) & (X != 0)).any(axis=2) | (distances == 0), distances, 1)
    differences = np.abs(Q[:, None] - X[None])
    if metric == "hamming":
        return _sum_in_order((differences != 0) * weights) / _sum_in_order(weights)
    if metric == "nan_euclidean":
        with np.errstate(all="ignore"):
            correction = _sum_in_order(weights) / _sum_in_order(~np.isnan(differences) * weights)
            return np.sqrt(_sum_in_order(np.nan_to_num(differences * differences) * weights) * correction)
    p = {"euclidean": 2, "sqeuclidean": 2, "manhattan": 1, "chebyshev": np.inf}.get(metric, p)
    if p == np.inf:
        return (differences * (weights > 0)).max(axis=2)
    is_small_integer = p == int(p) and p <= 16
    powers = math.prod([differences] * int(p)) if is_small_integer else _libm_pow(differences, p)
    total = _sum_in_order(powers * weights)
    if p == 1 or metric == "sqeuclidean":
        return total
    return np.sqrt(total) if p == 2 else _libm_pow(total, 1 / p)


def compute_gower_distances(Q, X, categorical, missing_costs, weights=None):
    differences = np.abs(np.asarray(Q, dtype=float)[:, None] - np.asarray(X, dtype=float)[None])
    capped = np.where(categorical, np.minimum(differences, 1), differences)
    terms = np.where(np.isnan(differences), missing_costs, capped)
    weights = np.ones(len(missing_costs)) if weights is None else weights
    return _sum_in_order(terms * weights) / _sum_in_order(weights)


def select_nearest(distances, k):
    """Return the k smallest entries of each row of `distances`, by (value, column), and the columns."""
    columns = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, columns, axis=1), columns


def select_within_radius(distances, radius):
    """Return the sorted entries that are <= `radius`, their columns, and CSR offsets."""
    sorted_distances, columns = select_nearest(distances, distances.shape[1])
    is_within = sorted_distances <= np.reshape(radius, (-1, 1))
    return sorted_distances[is_within], columns[is_within], np.append(0, is_within.sum(axis=1).cumsum())
