"""The per-column offsets and divisors of the scale parameter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from knnfast._preprocessing.scaling import fit_scaling

SKLEARN_SCALERS = {"standard": StandardScaler, "minmax": MinMaxScaler, "robust": RobustScaler}
parametrize_scale = pytest.mark.parametrize("scale", SKLEARN_SCALERS)


@parametrize_scale
@pytest.mark.parametrize("missing_rate", [0, 0.2])
def test_scaled_values_match_sklearn(scale, missing_rate):
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(1300, 70))
    X[rng.random(X.shape) < missing_rate] = np.nan
    offset, divisor = fit_scaling(X, scale)
    assert_allclose((X - offset) / divisor, SKLEARN_SCALERS[scale]().fit_transform(X), atol=1e-12)


@parametrize_scale
@pytest.mark.parametrize("dtype", "?bBhHiIqQef")
def test_scaling_is_independent_of_dtype_memory_layout_and_thread_count(scale, dtype):
    X = np.random.default_rng(1).integers(2 if dtype == "?" else 100, size=(1100, 130)).astype(dtype)
    expected = fit_scaling(X.astype(float), scale, n_jobs=1)
    strided = np.repeat(X[::-1], 2, axis=1)[::-1, ::2]
    for rows in (X, np.asfortranarray(X), strided):
        assert_array_equal(fit_scaling(rows, scale, n_jobs=3), expected)


@parametrize_scale
@pytest.mark.parametrize(("factor", "shift"), [(1e200, 0), (1e-200, 0), (1, 2.0**50)])
def test_divisor_is_accurate_at_extreme_magnitudes_and_offsets(scale, factor, shift):
    X = np.random.default_rng(2).integers(1000, size=(2000, 2)).astype(float)
    _, original_divisor = fit_scaling(X, scale)
    _, divisor = fit_scaling(X * factor + shift, scale)
    assert_allclose(divisor, original_divisor * factor, rtol=1e-12)


@parametrize_scale
def test_constant_and_all_missing_columns_have_divisor_one(scale):
    assert_array_equal(fit_scaling(np.full((999, 2), [0.1, np.nan]), scale), [[0.1, 0], [1, 1]])


@parametrize_scale
def test_sparse_input_matches_dense_input(scale):
    X = sparse.random(200, 9, density=0.4, format="csr", random_state=0)
    assert_allclose(fit_scaling(X, scale), fit_scaling(X.toarray(), scale))


def test_robust_scaling_uses_the_standard_deviation_if_the_interquartile_range_is_zero():
    X = np.array([[0.0]] * 9 + [[10]])
    assert_allclose(fit_scaling(X, "robust"), [[0], [3]])


def test_dict_scales_only_the_listed_columns():
    X, feature_names = np.array([[0.0, 0, 0], [4, 4, 4]]), ("a", "b", "c")
    actual = fit_scaling(X, {"a": "standard", 2: "minmax"}, feature_names)
    assert_array_equal(actual, [[2, 0, 0], [2, 1, 4]])
    with pytest.raises(ValueError, match="names the column 'z'"):
        fit_scaling(X, {"z": "minmax"}, feature_names)


@parametrize_scale
def test_column_that_varies_only_by_rounding_is_constant(scale):
    shares = np.random.default_rng(0).dirichlet(np.ones(20), size=500)
    totals = shares.sum(axis=1, keepdims=True) * [1, -1e9]
    assert np.ptp(totals, axis=0).all()
    assert_array_equal(fit_scaling(totals, scale).divisor, [1, 1])
