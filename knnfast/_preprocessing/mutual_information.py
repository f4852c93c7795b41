"""Feature scores by nearest-neighbour estimates of mutual information (Kraskov et al. 2004; Ross 2014).

scikit-learn implements the same estimators, but builds several trees per column and is several times slower.
"""

import numpy as np
from scipy.special import digamma, entr, gammaln

from knnfast._core.arrays import Array, FloatArray, IndexArray, Rows
from knnfast._core.metrics import Metric
from knnfast._core.native_index import NativeIndex
from knnfast._core.search import SearchRequest
from knnfast._preprocessing.sampling import sample_rows
from knnfast._preprocessing.scaling import iter_dense_columns
from knnfast._preprocessing.targets import MultilabelTargets, RegressionTargets, Targets

_NEIGHBOR_COUNT = 3
_MAX_ROWS = 5000
_MAX_LABELS = 16
_ROUNDING_ERROR = 1e-9  # in nats, of a difference of entropies
_NOISE_SEED = 2_718_281_828  # with a popular seed, the noise could be correlated with simulated data


def compute_mutual_info_scores(
    rows: Rows, active_rows: IndexArray, targets: Targets, metric: Metric, n_jobs: int | None
) -> FloatArray:
    """Return each column's mutual information, summed over the outputs, times its observed fraction."""
    sample = sample_rows(active_rows, _MAX_ROWS)
    outputs = _get_outputs(targets, sample)
    scores = np.zeros(rows.shape[1])
    for index, column in enumerate(iter_dense_columns(rows[sample])):
        is_observed = ~np.isnan(column)
        values = column[is_observed].astype(np.float64)
        unique_values, codes = np.unique(values, return_inverse=True)
        if len(unique_values) < 2 or len(values) <= _NEIGHBOR_COUNT:
            continue
        is_categorical = metric.traits.compares_equality or (
            metric.categorical is not None and metric.categorical[index]
        )
        feature = codes if is_categorical or len(unique_values) == 2 else values
        for output in outputs[:, is_observed]:
            if isinstance(targets, RegressionTargets) or np.bincount(output).max() > 1:
                scores[index] += _score_feature(feature, output, n_jobs) * is_observed.mean()
    return scores


def _score_feature(feature: Array, output: Array, n_jobs: int | None) -> float:
    """Return the mutual information, without the part that a categorical feature has by chance."""
    information = estimate_mutual_information(feature, output, n_jobs)
    if feature.dtype.kind == "f":
        return information
    category_sizes = np.bincount(feature)
    if output.dtype.kind == "f":
        # The estimate has no bias, but it omits the rows that are alone in their category.
        return information * (category_sizes[feature] > 1).mean()
    excess = information - compute_chance_information(category_sizes, np.bincount(output))
    return excess if excess > _ROUNDING_ERROR else 0


def compute_chance_information(first_sizes: IndexArray, second_sizes: IndexArray) -> float:
    """Return the expected mutual information of two independent partitions with the given class sizes.

    The number of rows that two classes share is hypergeometric (Vinh et al. 2010). Classes of equal size
    contribute equally, so each pair of sizes is evaluated once.
    """
    row_count = int(first_sizes.sum())
    sizes, multiplicities = zip(
        *(np.unique(sizes[sizes > 0], return_counts=True) for sizes in (first_sizes, second_sizes)),
        strict=True,
    )
    first, second = (grid.ravel() for grid in np.meshgrid(*sizes, indexing="ij"))
    min_shared = np.maximum(first + second - row_count, 1)
    term_counts = np.minimum(first, second) - min_shared + 1
    # There is one term for each pair of sizes and each possible number of shared rows.
    pairs = np.repeat(np.arange(len(first)), term_counts)
    shared = np.arange(len(pairs)) + (min_shared - term_counts.cumsum() + term_counts)[pairs]
    first, second = first[pairs], second[pairs]
    log_factorials = gammaln(np.arange(1, row_count + 2))

    def compute_log_binomial(total: IndexArray | int, chosen: IndexArray) -> Array:
        return log_factorials[total] - log_factorials[chosen] - log_factorials[total - chosen]

    probabilities = np.exp(
        compute_log_binomial(first, shared)
        + compute_log_binomial(row_count - first, second - shared)
        - compute_log_binomial(row_count, second)
    )
    terms = probabilities * shared / row_count * np.log(row_count * shared / (first * second))
    return (np.outer(*multiplicities).ravel()[pairs] * terms).sum()


def _get_outputs(targets: Targets, row_indices: IndexArray) -> Array:
    """Return shape (outputs, rows). Of multilabel targets, only the most frequent labels are included."""
    if isinstance(targets, MultilabelTargets):
        matrix = targets.matrix[row_indices]
        most_frequent = np.argsort(-np.bincount(matrix.indices), kind="stable")[:_MAX_LABELS]
        return matrix[:, most_frequent].toarray().T.astype(int)
    return (
        targets.values[row_indices].T
        if isinstance(targets, RegressionTargets)
        else targets.codes[:, row_indices]
    )


def estimate_mutual_information(first: Array, second: Array, n_jobs: int | None) -> float:
    """Return nats. A variable is continuous if its dtype is float, and consists of class codes otherwise."""
    discrete = [variable for variable in (first, second) if variable.dtype.kind != "f"]
    if len(discrete) == 2:
        joint = first.astype(np.int64) * (int(second.max()) + 1) + second
        return _compute_entropy(first) + _compute_entropy(second) - _compute_entropy(joint)
    candidate_counts = (
        np.bincount(discrete[0])[discrete[0]] - 1 if discrete else np.full(len(first), len(first) - 1)
    )
    has_neighbor = candidate_counts > 0  # a row that is alone in its class has none
    first, second = first[has_neighbor], second[has_neighbor]
    k = np.minimum(candidate_counts[has_neighbor], _NEIGHBOR_COUNT)
    if len(k) == 0 or first.min() == first.max() or second.min() == second.max():
        return 0
    generator = np.random.default_rng(_NOISE_SEED)
    coordinates = _to_coordinate(first, generator), _to_coordinate(second, generator)
    index = NativeIndex(np.column_stack(coordinates), Metric("chebyshev", np.inf), "auto", n_jobs)
    distances = index.search(SearchRequest(None, int(k.max()), n_jobs=n_jobs)).neighbors.distances
    radii = distances[np.arange(len(k)), k - 1]
    marginal_terms = sum(digamma(_count_within_radius(values, radii)).mean() for values in coordinates)
    return max(0, digamma(len(k)) + digamma(k).mean() - marginal_terms)


def _compute_entropy(codes: Array) -> float:
    return entr(np.unique(codes, return_counts=True)[1] / len(codes)).sum()


def _to_coordinate(variable: Array, generator: np.random.Generator) -> FloatArray:
    """Standardize continuous values and break their ties with noise. Put classes farther apart than those."""
    if variable.dtype.kind != "f":
        return variable * (4.0 * len(variable))
    values = (variable - variable.min()) / np.ptp(variable)
    return values / values.std() + 1e-10 * generator.standard_normal(len(values))


def _count_within_radius(values: FloatArray, radii: FloatArray) -> IndexArray:
    """Count the values strictly within each value's radius, itself included, in order of value."""
    order = np.argsort(values)
    values, radii = values[order], radii[order]
    open_radii = np.maximum(radii - 4 * np.spacing(abs(values) + radii), 0)
    return np.searchsorted(values, values + open_radii, "right") - np.searchsorted(
        values, values - open_radii
    )
