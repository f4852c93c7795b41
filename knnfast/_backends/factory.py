"""Selects the backend for a metric."""

import numpy as np

from knnfast._backends.external_metric import ExternalMetric
from knnfast._backends.pairwise import PairwiseBackend
from knnfast._backends.precomputed import PrecomputedBackend
from knnfast._backends.transformed import CorrelationBackend, MahalanobisBackend, factorize_inverse_covariance
from knnfast._core.arrays import Rows, is_sparse
from knnfast._core.metrics import MAX_WEIGHT, Metric
from knnfast._core.native_index import NativeIndex
from knnfast._core.search import SearchBackend


def create_backend(rows: Rows, metric: Metric, algorithm: str, n_jobs: int | None) -> SearchBackend:
    """Validate and index `rows` with the fastest backend that supports the metric and its options."""
    if not isinstance(metric, ExternalMetric):
        return NativeIndex(rows, metric, algorithm, n_jobs)
    if metric.name == "precomputed":
        return PrecomputedBackend(rows, metric)
    if metric.name == "correlation" and (metric.weights is None or not metric.is_format_1):
        return CorrelationBackend(rows, metric)
    if metric.name == "mahalanobis" and (factor := factorize_inverse_covariance(metric)) is not None:
        return MahalanobisBackend(rows, metric, factor)
    if metric.weights is None:
        if metric.name == "jaccard" and metric.divisor is None and not metric.params:
            return NativeIndex(rows, Metric("jaccard"), algorithm, n_jobs)
        if (weighted_euclidean := _convert_seuclidean(metric, rows.shape[1])) is not None:
            return NativeIndex(rows, weighted_euclidean, algorithm, n_jobs)
    if metric.traits.is_boolean and is_sparse(rows):
        raise ValueError(
            f"metric={metric.name!r} supports neither feature_weights nor scale for sparse input. "
            "Remove them, or pass X.toarray()."
        )
    return PairwiseBackend(rows, metric).check_metric(n_jobs)


def _convert_seuclidean(metric: ExternalMetric, column_count: int) -> Metric | None:
    """Return seuclidean as a native metric, if its inverse variances are valid feature weights."""
    if metric.name != "seuclidean" or metric.params.keys() != {"V"}:
        return None
    variances = np.asarray(metric.params["V"], float)
    finite = variances[variances != np.inf]  # an infinite variance is a weight of 0
    if variances.shape != (column_count,) or not finite.size:
        return None
    if not 1 / MAX_WEIGHT <= finite.min() <= finite.max() <= MAX_WEIGHT:
        return None
    return Metric("euclidean", weights=1 / variances, offset=metric.offset, divisor=metric.divisor)
