"""Data distributions that stress the bounds, and a Hypothesis strategy that draws a search from them."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from knnfast._core.metrics import Metric


def _sample_clusters(rng, shape, noise_scale):
    centers = rng.standard_normal((4, shape[1]))
    return centers[rng.integers(4, size=shape[0])] + noise_scale * rng.standard_normal(shape)


def _sample_with_outliers(rng, shape, outliers):
    return np.where(rng.random(shape) < 0.03, outliers, rng.standard_normal(shape))


# Each maps (rng, shape) to a float64 matrix. The ordinary ones stay within the range of float32.
ORDINARY_DISTRIBUTIONS = {
    "gauss": lambda rng, shape: rng.standard_normal(shape),
    "lattice": lambda rng, shape: rng.integers(3, size=shape) * 1.0,
    "signs": lambda rng, shape: rng.choice([-1.0, 1.0], shape),  # maximizes the integer sums of 8-bit codes
    "collinear": lambda rng, shape: rng.standard_normal((shape[0], 1)) * np.ones(shape),
    "one-hot": lambda rng, shape: np.eye(shape[1])[rng.integers(shape[1], size=shape[0])],
    "mostly zero": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.1),
    "zero rows": lambda rng, shape: rng.random(shape) * (rng.random((shape[0], 1)) < 0.8),
    "duplicates": lambda rng, shape: _sample_clusters(rng, shape, rng.random((shape[0], 1)) < 0.2),
    "near duplicates": lambda rng, shape: _sample_clusters(rng, shape, 1e-13),
    "far clusters": lambda rng, shape: _sample_clusters(rng, shape, 1e-6),
    "low rank": lambda rng, shape: rng.standard_normal((shape[0], 2)) @ rng.standard_normal((2, shape[1])),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "sentinels": lambda rng, shape: _sample_with_outliers(rng, shape, -9999),
    "offset": lambda rng, shape: 1.7e9 + rng.integers(1000, size=shape) / 8,
    "uneven columns": lambda rng, shape: rng.standard_normal(shape) * 10.0 ** rng.integers(-6, 6, shape[1]),
}
EXTREME_DISTRIBUTIONS = {
    "huge": lambda rng, shape: 1e200 * rng.standard_normal(shape),
    "tiny": lambda rng, shape: 1e-200 * rng.standard_normal(shape),
    "subnormal": lambda rng, shape: 5e-324 * rng.integers(-50, 50, shape),
    "huge outliers": lambda rng, shape: _sample_with_outliers(
        rng, shape, rng.choice([1e14, -1e30, 1e250], shape)
    ),
    "fill values": lambda rng, shape: np.where(
        rng.random(shape) < 0.4 * (np.arange(shape[1]) == 0), 9.97e36, rng.standard_normal(shape)
    ),
    "uneven rows": lambda rng, shape: (
        rng.standard_normal(shape) * 10.0 ** rng.integers(-60, 60, (shape[0], 1))
    ),
}
ALL_DISTRIBUTIONS = ORDINARY_DISTRIBUTIONS | EXTREME_DISTRIBUTIONS

MINKOWSKI_POWERS = [0.05, 0.3, 1.5, 3, 4.5, 7, 11.5, 12]
# A repeated name is drawn more often.
METRIC_NAMES = [
    *["euclidean"] * 3,
    *["minkowski", "cosine", "manhattan", "inner_product"] * 2,
    "sqeuclidean",
    "chebyshev",
    "hamming",
    "haversine",
    "nan_euclidean",
    "gower",
    "jaccard",
    "packed hamming",
    "packed jaccard",
]
SMALL_DTYPES = ["f4", "f2", "u1", "i1", "u2", "i2"]


def cast_rows(rows, dtype):
    """Convert to one of `SMALL_DTYPES`. float16 is clipped, and integers are scaled and wrap around."""
    if dtype[0] == "f":
        return rows.astype(dtype) if dtype == "f4" else rows.clip(-6e4, 6e4).astype(dtype)
    return (rows * 40 % 2**16).astype(int).astype(dtype)


class SearchCase(NamedTuple):
    X: np.ndarray
    Q: np.ndarray
    metric: Metric
    distribution: str

    def __repr__(self):
        return f"<{self.distribution}, {self.X.shape} {self.X.dtype}, {len(self.Q)} queries, {self.metric}>"


@st.composite
def search_cases(draw, allow_extreme=True, max_rows=700):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    name, p = rng.choice(METRIC_NAMES), rng.choice(MINKOWSKI_POWERS)
    distributions = ALL_DISTRIBUTIONS if allow_extreme else ORDINARY_DISTRIBUTIONS
    distribution = rng.choice(list(distributions))
    row_count = rng.choice([rng.integers(1, 40), max_rows, rng.integers(1, max_rows)])
    query_count = rng.integers(1, 40)
    width = 2 if name == "haversine" else rng.choice([1, 2, 3, 4, 6, 8, 9, 15, 33, 64, 70, 130])
    data = distributions[distribution](rng, (row_count + query_count, width))
    is_training_row = rng.random(query_count) < 0.3
    data[row_count:][is_training_row] = data[rng.integers(row_count, size=is_training_row.sum())]
    if rng.random() < 0.2:  # a query far from all rows
        data[-1] = rng.choice([1, 1000]) * data[-1] + 50
    if name.startswith("packed"):
        data = np.packbits(np.tile(data > 0, 9), axis=1)
        metric = Metric(name.split()[1], packed=True)
        return SearchCase(data[:row_count], data[row_count:], metric, distribution)
    if name == "haversine":
        data = np.sin(data) * [np.pi / 2, np.pi]
    if name in ("nan_euclidean", "gower"):
        data[rng.random(data.shape) < rng.choice([0.05, 0.6])] = np.nan
    fits_float32 = distribution in ORDINARY_DISTRIBUTIONS
    if fits_float32 and rng.random() < 0.5:
        data = data.astype(np.float32)
    X, Q = data[:row_count], data[row_count:]
    if fits_float32 and name in ("euclidean", "manhattan", "cosine", "inner_product") and rng.random() < 0.3:
        X = cast_rows(X, rng.choice(SMALL_DTYPES))
    return SearchCase(X, Q, _sample_metric(rng, name, p, width), distribution)


def _sample_metric(rng, name, p, width):
    weights = None
    if name not in ("haversine", "inner_product", "jaccard") and rng.random() < 0.3:
        weights = rng.choice([0, 1e-3, 1, 7.5], width)
        weights[0] = 2
    if name == "gower":
        return Metric(
            name, weights=weights, categorical=rng.random(width) < 0.3, missing_costs=rng.random(width)
        )
    return Metric.from_options(name, p, weights, False, width)
