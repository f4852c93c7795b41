"""Splits a distance into one term for each column, for the metrics that are a weighted sum of such terms."""

import math
from typing import Any

import numpy as np

from knnfast._backends.external_metric import ExternalMetric
from knnfast._core.arrays import FloatArray, IndexArray, Rows, is_sparse
from knnfast._core.metrics import Metric
from knnfast._core.sparse_input import to_dense
from knnfast._kernels import nca

_POWER_BY_METRIC = frozendict(euclidean=2, sqeuclidean=2, nan_euclidean=2, manhattan=1, gower=1, hamming=0)


def get_term_power(metric: Metric, purpose: str) -> float:
    """Return the power of the differences in the sum. 0 stands for a test of equality."""
    power = metric.p if metric.name == "minkowski" else _POWER_BY_METRIC.get(metric.name, math.inf)
    if power == math.inf or isinstance(metric, ExternalMetric):
        raise ValueError(
            f"{purpose} needs a metric that is a sum over the columns, but got {metric.name!r}. "
            f"Use one of {list(_POWER_BY_METRIC)}, or 'minkowski' with a finite p."
        )
    return power


def scale_rows(rows: Rows, metric: Metric) -> Any:
    """Return a float64 copy of the rows in the units of the metric."""
    if is_sparse(rows):
        scaled = rows.astype(np.float64)
        scaled.data /= 1 if metric.divisor is None else metric.divisor[scaled.indices]
        return scaled
    dense = np.array(rows, np.float64, order="C")
    dense -= 0 if metric.offset is None else metric.offset
    dense /= 1 if metric.divisor is None else metric.divisor
    return dense


def compute_column_terms(
    query_rows: Any, rows: Any, queries: IndexArray, neighbors: IndexArray, metric: Metric, power: float
) -> Any:
    """Return the unweighted terms between `query_rows[queries[i]]` and each of `rows[neighbors[i]]`.

    Both tables come from `scale_rows`. The result has one row for each pair, and is sparse if they are.
    """
    if is_sparse(rows):
        differences = query_rows[np.repeat(queries, neighbors.shape[1])] - rows[neighbors.ravel()]
        return abs(differences).power(power)
    caps = missing_terms = None
    if metric.traits.allows_nan:
        is_capped = np.zeros(rows.shape[1], bool) if metric.categorical is None else metric.categorical
        caps = np.where(is_capped, 1, np.inf)
        missing_terms = np.zeros(rows.shape[1]) if metric.missing_costs is None else metric.missing_costs
    return nca.compute_column_terms(query_rows, rows, queries, neighbors, power, caps, missing_terms)


def compute_column_shares(
    query_rows: Rows, neighbor_rows: Rows, queries: IndexArray, metric: Metric, power: float
) -> FloatArray:
    """Return each column's fraction of the sum between `query_rows[queries[i]]` and `neighbor_rows[i]`."""
    first, second = (scale_rows(to_dense(rows), metric) for rows in (query_rows, neighbor_rows))
    terms = compute_column_terms(
        first, second, queries, np.arange(len(queries))[:, None], metric, min(power, 1)
    )
    weights = np.ones(terms.shape[1]) if metric.weights is None else metric.weights
    terms[:, weights == 0] = 0
    if power > 1:  # the powers of the normalized differences cannot overflow
        terms = _divide_rows(terms, terms.max(axis=1)) ** power
    terms *= weights
    return _divide_rows(terms, terms.sum(axis=1))


def _divide_rows(terms: FloatArray, divisors: FloatArray) -> FloatArray:
    return np.divide(terms, divisors[:, None], out=terms, where=divisors[:, None] > 0)
