"""Estimates the work of a search from trial searches on a small, seeded sample of the rows.

A k-d tree over one in s rows, with leaves that are s times smaller, has about the same cells as the tree
over all rows. The (k / s)-th nearest sampled row is about as far from a query as the k-th nearest of all
rows. A search of the sample for k / s neighbours therefore visits about as many leaves, and scans about
the same fraction of the rows, as the real search. Here s is the subsampling factor.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from knnfast._core.arrays import Array, FloatArray
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.pca import (
    compute_principal_components,
    compute_squared_norms,
    estimate_effective_rank,
)
from knnfast._core.planner.trees import (
    build_flat_tree,
    build_kd_layout,
    create_euclidean_space,
    get_quantized_leaf_size,
)
from knnfast._core.search import SearchRequest
from knnfast._core.threads import get_thread_count
from knnfast._kernels import dispatch
lazy from knnfast._kernels.dense_portable import EmbeddingSpace, SearchTree

# The sample for trial searches. The limit on its elements applies only above `_UNLIMITED_SAMPLE_ROWS`.
_TRIAL_SEED = 1
_DEFAULT_SAMPLE_QUERIES = 16
_MAX_SAMPLE_ELEMENTS = 1 << 20
_UNLIMITED_SAMPLE_ROWS = 1024
# The bounding box of a few rows in many dimensions is much smaller than their cell, which overstates
# pruning. The sample's leaf size therefore grows with the dimension count, as long as enough leaves remain.
_SAMPLE_LEAF_SIZE = 16
_DIMENSIONS_PER_SAMPLE_LEAF_ROW = 3
_MIN_SAMPLE_LEAF_COUNT = 8

# The sample of a batch of real queries.
_QUERIES_PER_PROBE = 256
_MIN_PROBES = 4
_MAX_PROBES = 32

# The sample for PCA.
_PCA_SEED = 2
_PCA_ROWS_PER_COMPONENT = 10
_MIN_PCA_ROWS = 512

# The sample for the effective rank.
_RANK_SEED = 3
_RANK_SAMPLE_ROWS = 80

# A scan has a low pruning rate if, at k=1, a query has more candidates than this count plus one per
# `_ROWS_PER_TOLERATED_CANDIDATE` rows.
_TOLERATED_CANDIDATES = 4
_ROWS_PER_TOLERATED_CANDIDATE = 50

# The remaining constants are empirical corrections for the differences between a trial and a real search.
# The real tree scans more than the sample tree, by up to this factor.
_SCANNED_FRACTION_FACTOR = 1.6
# Above both thresholds, the larger sample leaves still overstate pruning, and the exponent is applied.
_HIGH_DIMENSION_THRESHOLD = 32
_HIGH_DIMENSION_FRACTION_THRESHOLD = 0.1
_HIGH_DIMENSION_FRACTION_EXPONENT = 0.7
# The error of a projected distance, relative to that distance and to the norm of the query. The second
# term dominates for tight clusters far from the centre.
_PROJECTION_RADIUS_FACTOR = 1.01
_PROJECTION_ERROR_PER_NORM = 0.005
# The real search refines more rows than the trial, because its bounds are quantized and its threshold
# is initially loose.
_REFINED_ROWS_FACTOR = 2.1
_WINSORIZED_QUANTILE = 0.85
_REFINED_ROWS_PER_QUERY = 30
_REFINED_ROWS_PER_NEIGHBOR = 3
# The effect of k on the refined rows decays with this power of the pruned fraction.
_REFINED_ROWS_SATURATION_EXPONENT = 4


class TreeWork(NamedTuple):
    """The expected work of one query on a k-d tree."""

    visited_leaves: float
    scanned_fraction: float


class ProjectionWork(NamedTuple):
    """The expected work of one query on a k-d tree over projected vectors."""

    component_count: int
    scanned_fraction: float
    refined_rows: float


class _MeanSearchStats(NamedTuple):
    """The work counters of the kernels, divided by the number of queries."""

    leaves: float
    scanned_rows: float
    refined_rows: float
    exact_distances: float


def get_sample_size(dataset: Dataset) -> int:
    """Return the number of sampled rows that gives the sample tree as many leaves as the real tree."""
    proportional_size = dataset.row_count * _SAMPLE_LEAF_SIZE // get_quantized_leaf_size(dataset.row_count)
    return min(proportional_size, max(_MAX_SAMPLE_ELEMENTS // dataset.space.dims, _UNLIMITED_SAMPLE_ROWS))


def estimate_rank_fraction(dataset: Dataset) -> float:
    """Return the effective rank of the rows over their dimension count. This is much cheaper than PCA."""
    vectors = _sample_embedded_vectors(dataset, _RANK_SAMPLE_ROWS, _RANK_SEED)
    return estimate_effective_rank(vectors) / dataset.space.dims


def fit_components(dataset: Dataset, component_count: int, n_jobs: int | None) -> Array:
    """Return the leading principal components of a sample of the rows, as columns."""
    sample_size = max(_PCA_ROWS_PER_COMPONENT * component_count, _MIN_PCA_ROWS)
    vectors = _sample_embedded_vectors(dataset, sample_size, _PCA_SEED)
    cycles = vectors.size * component_count / dataset.costs.pca_multiply_adds_per_cycle
    return compute_principal_components(vectors, component_count, get_thread_count(n_jobs, cycles))


def measure_unpruned_rows(dataset: Dataset, sample_size: int, query_count: int) -> float:
    """Return the mean number of sampled rows whose 8-bit lower bound is within the nearest one's distance."""
    rows = sample_rows(dataset.rows, sample_size + query_count, _TRIAL_SEED)
    is_query = np.arange(len(rows)) * query_count % len(rows) < query_count
    sample, queries = rows[~is_query], rows[is_query]
    tree = build_flat_tree(dataset.space, sample, 1)
    table = dispatch.dense.compute_bounds_table(dataset.space, sample, tree, queries, is_refined=False)
    lower, upper = table.lower_bounds[0], table.upper_bounds[0]
    nearest = ((lower + upper) / 2).min(axis=1, keepdims=True)
    return max(np.count_nonzero(lower <= nearest) / len(queries), 1)


def measure_refined_rows(
    space: EmbeddingSpace, rows: Array, tree: SearchTree, queries: Array, k: int
) -> float:
    """Search the real structure for a few of `queries`, and return the mean number of refined rows."""
    sample_size = min(max(len(queries) // _QUERIES_PER_PROBE, _MIN_PROBES), _MAX_PROBES)
    request = SearchRequest(sample_rows(queries, sample_size, _TRIAL_SEED), min(k, len(rows)))
    try:
        return dispatch.dense.search(request, space, rows, tree, 1).refined_rows / sample_size
    except dispatch.dense.InvalidValueError, dispatch.dense.UnrepresentableDistanceError:
        return 0  # the search itself reports the error


class SampleCostEstimator:
    """Runs trial searches on a sample, and extrapolates their work counters to all rows and to `k`.

    The sample queries are training rows that are held out of the sample, so the estimates assume that
    real queries have the same distribution as the rows.
    """

    def __init__(self, dataset: Dataset, k: int, max_query_count: int = _DEFAULT_SAMPLE_QUERIES) -> None:
        self._space, self._costs, self._k = dataset.space, dataset.costs, k
        rows = sample_rows(dataset.rows, get_sample_size(dataset) + max_query_count, _TRIAL_SEED)
        query_slice = slice(None, None, len(rows) // max_query_count + 2)
        self._sample_queries = rows[query_slice]
        self._sample = np.delete(rows, query_slice, axis=0) if len(rows) > 1 else rows
        self._subsampling_factor = dataset.row_count / len(self._sample)
        self._sample_k = min(max(round(k / self._subsampling_factor), 1), len(self._sample))
        # The requested k, relative to the k that the trial represents. A trial cannot represent a k below
        # the subsampling factor, so its work is extrapolated with this ratio.
        self._k_ratio = k / (self._sample_k * self._subsampling_factor)

    def estimate_tree_work(self) -> TreeWork:
        stats = self._search_sample(_build_sample_tree(self._space, self._sample), self._sample_k)
        fraction = stats.scanned_rows / len(self._sample)
        if self._space.dims > _HIGH_DIMENSION_THRESHOLD and fraction > _HIGH_DIMENSION_FRACTION_THRESHOLD:
            fraction **= _HIGH_DIMENSION_FRACTION_EXPONENT
        return TreeWork(stats.leaves, self._extrapolate_scanned_fraction(fraction))

    def has_low_pruning_rate(self) -> bool:
        """Return True if a scan needs an exact distance for more than about 2% of the sample.

        A scan quantizes all rows around one centre, so its bounds cannot separate duplicates, or the rows
        of a tight cluster far from that centre. A tree has one centre per leaf.
        """
        stats = self._search_sample(build_flat_tree(self._space, self._sample, 1), 1)
        max_candidates = _TOLERATED_CANDIDATES + len(self._sample) / _ROWS_PER_TOLERATED_CANDIDATE
        return stats.refined_rows + stats.exact_distances > max_candidates

    def estimate_projection_work(self, components: Array, widths: list[int]) -> Iterator[ProjectionWork]:
        """Yield the expected work for each of `widths`, the dimension counts of the projected vectors.

        A row must be refined if its projected distance is at most the true distance of the k-th
        neighbour. A radius search over the projected sample counts those rows.
        """
        kernels = dispatch.dense
        query_count = len(self._sample_queries)
        pair_count = query_count * len(self._sample)
        vectors = kernels.embed_rows(self._space, np.concatenate([self._sample_queries, self._sample]))
        squared_norms = compute_squared_norms(vectors)
        scores = kernels.multiply_matrices(vectors, components, 1)
        radii = self._compute_search_radii(vectors, squared_norms)
        for width in widths:
            component_count = width - 1  # the last coordinate is the residual norm
            leading_scores = scores[:, :component_count]
            residual_norms = np.sqrt(np.maximum(squared_norms - compute_squared_norms(leading_scores), 0))
            queries, rows = np.split(np.column_stack([leading_scores, residual_norms]), [query_count])
            space = create_euclidean_space(width)
            tree = _build_sample_tree(space, rows)
            result = kernels.search(SearchRequest(queries, radii=radii), space, rows, tree, 1)
            assert result.offsets is not None
            yield ProjectionWork(
                component_count,
                self._extrapolate_scanned_fraction(result.scanned_rows / pair_count),
                self._extrapolate_refined_rows(_winsorize(np.diff(result.offsets)).sum() / pair_count),
            )

    def _compute_search_radii(self, vectors: Array, squared_norms: Array) -> FloatArray:
        """Return the distance from each sample query to its k-th neighbour, plus the projection error.

        `vectors` contains the embedded sample queries, followed by the embedded sample.
        """
        query_count, kth_index = len(self._sample_queries), self._sample_k - 1
        query_terms, row_terms = np.split(squared_norms, [query_count])
        inner_products = dispatch.dense.multiply_matrices(vectors[query_count:], vectors[:query_count].T, 1).T
        # |q - x|² = |x|² - 2 q·x + |q|², and the last term does not affect the order of the rows.
        kth_squared = np.partition(row_terms - 2 * inner_products, kth_index)[:, kth_index] + query_terms
        kth_distances = np.sqrt(np.maximum(kth_squared, 0), dtype=np.float64)
        return _PROJECTION_RADIUS_FACTOR * kth_distances + _PROJECTION_ERROR_PER_NORM * np.sqrt(query_terms)

    def _extrapolate_scanned_fraction(self, sample_fraction: float) -> float:
        """Correct for the real tree and for `k`. The correction vanishes as the fraction approaches 1."""
        correction = _SCANNED_FRACTION_FACTOR * self._k_ratio**self._costs.scanned_fraction_k_exponent
        return min(sample_fraction * correction ** (1 - sample_fraction), 1)

    def _extrapolate_refined_rows(self, sample_fraction: float) -> float:
        """Convert the refined fraction of the sample to the refined rows of one real query."""
        saturation = (1 - sample_fraction) ** _REFINED_ROWS_SATURATION_EXPONENT
        k_correction = self._k_ratio ** (self._costs.refined_rows_k_exponent * saturation)
        sample_rows = _REFINED_ROWS_FACTOR * sample_fraction * len(self._sample)
        refined_rows = sample_rows * self._subsampling_factor * k_correction
        return refined_rows + _REFINED_ROWS_PER_QUERY + _REFINED_ROWS_PER_NEIGHBOR * self._k

    def _search_sample(self, tree: SearchTree, k: int) -> _MeanSearchStats:
        query_count, request = len(self._sample_queries), SearchRequest(self._sample_queries, k)
        try:
            result = dispatch.dense.search(request, self._space, self._sample, tree, 1)
        except dispatch.dense.UnrepresentableDistanceError:
            # An overflow or underflow is an error only in a real query. Assume that nothing is pruned.
            return _MeanSearchStats._make(len(self._sample) for _ in _MeanSearchStats._fields)
        totals = result.leaves, result.scanned_rows, result.refined_rows, result.exact_distances
        return _MeanSearchStats._make(total / query_count for total in totals)


def _winsorize(counts: Array) -> Array:
    """Limit the largest counts. They belong to queries whose cluster happens to have no row in the sample."""
    return np.minimum(counts, np.sort(counts)[int(_WINSORIZED_QUANTILE * len(counts))])


def sample_rows(rows: Array, sample_size: int, seed: int) -> Array:
    """Return a stratified sample: one random row from each of `sample_size` equal ranges of `rows`."""
    sample_size = min(sample_size, len(rows))
    offsets = np.random.default_rng(seed).integers(len(rows) // sample_size, size=sample_size)
    return rows[np.arange(sample_size) * len(rows) // sample_size + offsets]


def _sample_embedded_vectors(dataset: Dataset, sample_size: int, seed: int) -> Array:
    return dispatch.dense.embed_rows(dataset.space, sample_rows(dataset.rows, sample_size, seed))


def _build_sample_tree(space: EmbeddingSpace, sample: Array) -> SearchTree:
    leaf_size = min(space.dims // _DIMENSIONS_PER_SAMPLE_LEAF_ROW, len(sample) // _MIN_SAMPLE_LEAF_COUNT)
    layout = build_kd_layout(space, sample, max(leaf_size, _SAMPLE_LEAF_SIZE), 1, use_float32=True)
    return dispatch.dense.encode_tree(space, sample, layout, True, None, 1)
