"""`NeighborhoodComponentsAnalysis`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neighbors
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnfast import KNeighborsClassifier, KNeighborsRegressor, NeighborhoodComponentsAnalysis

X = np.random.default_rng(0).normal(size=(1000, 8))
SIGNAL = np.sin(2 * (X[:, 0] - X[:, 1]))
CLASSES = np.where(SIGNAL > 0, "high", "low")


def fit_map(rows, y, **parameters):
    return NeighborhoodComponentsAnalysis(random_state=0, **parameters).fit(rows, y).components_


@parametrize_with_checks([NeighborhoodComponentsAnalysis(max_iter=5)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_defaults_are_those_of_scikit_learn():
    expected = neighbors.NeighborhoodComponentsAnalysis().get_params()
    assert expected.items() <= NeighborhoodComponentsAnalysis().get_params().items()


@pytest.mark.parametrize("n_components", [None, 3])
@pytest.mark.parametrize(
    ("target", "model", "y"),
    [("classes", KNeighborsClassifier(), CLASSES), ("continuous", KNeighborsRegressor(), SIGNAL)],
)
def test_map_finds_an_oblique_direction(target, model, y, n_components):
    nca = NeighborhoodComponentsAnalysis(n_components, target=target, random_state=0)
    assert model.fit(X[:700], y[:700]).score(X[700:], y[700:]) < 0.7
    assert make_pipeline(nca, model).fit(X[:700], y[:700]).score(X[700:], y[700:]) > 0.9
    assert_allclose(nca.transform(X), X @ nca.components_.T)
    assert len(nca.get_feature_names_out()) == (n_components or 8)


def test_map_does_not_depend_on_format_or_threads():
    y = X[:300, 0] > 0
    expected = fit_map(X[:300], y)
    assert not np.allclose(expected, np.eye(8))
    assert_array_equal(fit_map(X[:300], y, n_jobs=1), expected)
    for convert in (pd.DataFrame, pl.DataFrame, sparse.coo_matrix):
        assert_allclose(fit_map(convert(X[:300]), y), expected, atol=1e-6)


def test_initial_map_is_kept_without_a_gain():
    init = np.random.default_rng(1).normal(size=(2, 8))
    assert_array_equal(fit_map(X, np.random.default_rng(2).integers(2, size=1000), init=init), init)


def test_table_too_small_for_validation_is_learned():
    rows, y = np.array([[0, 0], [0, 1], [2, 0], [2, 1]]), np.array([1, 0, 1, 0])
    mapped = rows @ fit_map(rows, y, init="identity").T
    assert KNeighborsClassifier(1).fit(mapped, y).score(None, y) == 1


@pytest.mark.parametrize("init", ["auto", "pca", "lda", "identity", "random"])
def test_constant_column_and_class_of_one_row(init):
    rows, y = np.column_stack([X[:80], np.ones(80)]), np.append(CLASSES[:79], "rare")
    components = fit_map(rows, y, n_components=2, init=init)
    assert components.shape == (2, 9)
    assert np.isfinite(components).all()


@pytest.mark.parametrize("n_components", [1, 2, 3])
@pytest.mark.parametrize(
    ("rows", "init"),
    [
        (np.ones((40, 3)), "auto"),
        (np.tile(np.eye(2, 3), (20, 1)), "auto"),
        (sparse.csr_array(X[:40, :3]), "pca"),
    ],
    ids=["constant", "constant within classes", "sparse"],
)
def test_initial_map_with_fewer_directions_than_components(rows, init, n_components):
    assert (
        np.linalg.norm(fit_map(rows, np.arange(40) % 2, n_components=n_components, init=init), axis=1).min()
        > 0
    )


def test_reordered_columns_raise():
    frame = pd.DataFrame(X[:40])
    with pytest.raises(ValueError, match="column"):
        NeighborhoodComponentsAnalysis().fit(frame, CLASSES[:40]).transform(frame.iloc[:, ::-1])


def test_iterations_are_reported(capsys):
    calls = []
    nca = NeighborhoodComponentsAnalysis(
        max_iter=7, verbose=1, progress=True, callback=lambda flat, count: calls.append((flat.shape, count))
    ).fit(X, CLASSES)
    assert calls == [((64,), count) for count in range(1, 8)]
    assert nca.n_iter_ == 7
    output = capsys.readouterr()
    assert "iteration 7: loss" in output.out
    assert "7/7" in output.err
    assert nca.set_params(tol=1e9).fit(X, CLASSES).n_iter_ == 1


def test_warm_start_continues_and_a_failed_fit_changes_nothing():
    nca = NeighborhoodComponentsAnalysis(warm_start=True, random_state=0).fit(X, CLASSES)
    previous = nca.components_
    with pytest.raises(ValueError, match="previous fit"):
        nca.fit(X[:, :3], CLASSES)
    assert nca.n_features_in_ == 8
    assert_array_equal(nca.fit(X, np.zeros(1000)).components_, previous)


@pytest.mark.parametrize(
    ("parameters", "rows", "y", "message"),
    [
        ({"n_components": 9}, X, CLASSES, "exceeds n_features=8"),
        ({"init": np.eye(3)}, X, CLASSES, r"init must have the shape .* \(3, 8\)"),
        ({"init": "lda", "target": "continuous"}, X, SIGNAL, "one column of classes"),
        ({"target": "numbers"}, X, SIGNAL, "'target' parameter"),
        ({}, X, SIGNAL, 'target="continuous"'),
        ({}, X[:1], CLASSES[:1], "1 sample"),
        ({}, X, CLASSES[:9], "inconsistent numbers of samples"),
        ({}, np.where(X > 3, np.nan, X), CLASSES, "NaN"),
        ({}, sparse.eye_array(1000, 10_000), CLASSES, "Lower n_components"),
    ],
)
def test_invalid_input_raises(parameters, rows, y, message):
    with pytest.raises(ValueError, match=message):
        fit_map(rows, y, **parameters)
