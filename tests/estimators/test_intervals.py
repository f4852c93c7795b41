"""`predict_interval`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from knnfast import KNeighborsRegressor, KNeighborsRegressorCV

RNG = np.random.default_rng(0)
ROWS = RNG.uniform(size=(8000, 2))
TARGETS = 5 * ROWS[:, 0] + RNG.normal(size=8000) * ROWS[:, 1]
X, y, Q, EXPECTED = ROWS[:3000], TARGETS[:3000], ROWS[3000:], TARGETS[3000:]


def compute_coverage(interval, expected=EXPECTED):
    return np.mean((interval[0] <= expected) & (expected <= interval[1]), axis=0)


def test_interval_matches_the_definition():
    def compute_neighbor_statistics(distances):
        values = y[:50][np.argsort(distances)[:, :4]]
        return values.mean(axis=1), values.std(axis=1)

    means, stds = compute_neighbor_statistics(cdist(X[:50], X[:50]) + np.diag(np.full(50, np.inf)))
    residuals = abs(y[:50] - means)
    floor = residuals.mean() / 2
    quantile = np.sort(residuals / (stds + floor))[45]  # the rank is ceil(51 * 0.9) = 46
    means, stds = compute_neighbor_statistics(cdist(Q[:9], X[:50]))
    expected = means - quantile * (stds + floor), means + quantile * (stds + floor)
    assert_allclose(KNeighborsRegressor(4).fit(X[:50], y[:50]).predict_interval(Q[:9]), expected)


@pytest.mark.parametrize(
    "model",
    [
        KNeighborsRegressor(1),
        KNeighborsRegressor(3, weights="distance"),
        KNeighborsRegressor(40, aggregate="median", metric="gower"),
        KNeighborsRegressorCV(weights="gaussian"),
    ],
    ids=repr,
)
def test_coverage_is_calibrated(model):
    model.fit(X, y)
    for coverage in (0.5, 0.9, 0.99):
        assert compute_coverage(model.predict_interval(Q, coverage)) == pytest.approx(coverage, abs=0.025)


def test_interval_is_wider_where_the_noise_is_larger():
    widths = np.ptp(KNeighborsRegressor(20).fit(X, y).predict_interval(Q), axis=0)
    assert widths[Q[:, 1] > 0.8].mean() > 2 * widths[Q[:, 1] < 0.2].mean()


def test_each_output_is_calibrated():
    model = KNeighborsRegressor().fit(X, np.column_stack([y, -1000 * y, np.ones(3000)]))
    expected = np.column_stack([EXPECTED, -1000 * EXPECTED, np.ones(5000)])
    assert_allclose(compute_coverage(model.predict_interval(Q), expected), [0.9, 0.9, 1], atol=0.02)


def test_copies_and_rows_of_weight_0_do_not_change_the_coverage():
    copied = KNeighborsRegressor(2, weights="distance").fit(np.tile(X, (2, 1)), np.tile(y, 2))
    assert compute_coverage(copied.predict_interval(Q)) == pytest.approx(0.9, abs=0.02)
    is_active = np.arange(3000) % 3 > 0
    weighted = KNeighborsRegressor().fit(X, np.where(is_active, y, 1e6), is_active)
    expected = KNeighborsRegressor().fit(X[is_active], y[is_active]).predict_interval(Q)
    assert_allclose(weighted.predict_interval(Q), expected)


@pytest.mark.parametrize("method", ["relief", "nca"])
def test_learned_weights_do_not_lower_the_coverage(method):
    coverages = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        rows = rng.normal(size=(1200, 60))
        targets = rows[:, 0] + rng.normal(size=1200)
        model = KNeighborsRegressor(3, feature_weights=method).fit(rows[:200], targets[:200])
        coverages.append(compute_coverage(model.predict_interval(rows[200:], 0.8), targets[200:]))
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.035)


def test_calibration_follows_new_parameters_and_rows():
    model = KNeighborsRegressor(1).fit(X[:500], y[:500])
    model.predict_interval(Q)
    expected = KNeighborsRegressor(9).fit(X[:500], y[:500]).predict_interval(Q)
    assert_array_equal(model.set_params(n_neighbors=9).predict_interval(Q), expected)
    expected = KNeighborsRegressor(9).fit(X, y).predict_interval(Q)
    assert_array_equal(model.partial_fit(X[500:], y[500:]).predict_interval(Q), expected)


@pytest.mark.parametrize(
    ("coverage", "message"),
    [(90, "> 0 and < 1"), (np.nan, "> 0 and < 1"), (0.99, "at least 99 .* there are 20")],
)
def test_invalid_coverage_raises(coverage, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsRegressor().fit(X[:20], y[:20]).predict_interval(Q, coverage)
