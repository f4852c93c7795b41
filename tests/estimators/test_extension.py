"""Subclasses, parameters that are set after fit, and other estimators or trees as the input of fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from support.reference_votes import make_column, make_dataset

import knnfast
from knnfast import KNeighborsClassifier, NearestNeighbors, RadiusNeighborsClassifier

X, Y, QUERIES = make_dataset(0)


def create_shifted_subclass(base, method):
    def search(self, X=None, *args, **kwargs):
        return getattr(base, method)(self, X + 1, *args, **kwargs)

    return type("Shifted", (base,), {method: search})


@pytest.mark.parametrize(
    ("name", "method", "params"),
    [
        ("KNeighborsClassifier", "kneighbors", {"weights": "distance"}),
        ("KNeighborsRegressor", "kneighbors", {"weights": "gaussian"}),
        ("MLkNN", "kneighbors", {}),
        ("RadiusNeighborsClassifier", "radius_neighbors", {"radius": 2, "outlier_label": 0}),
        ("RadiusNeighborsRegressor", "radius_neighbors", {"radius": 5}),
    ],
)
def test_predict_uses_an_overridden_search(name, method, params):
    base = getattr(knnfast, name)
    actual = create_shifted_subclass(base, method)(**params).fit(X, Y).predict(QUERIES)
    assert_array_equal(actual, base(**params).fit(X, Y).predict(QUERIES + 1))


def test_subclass_can_define_a_parameter_that_another_estimator_has():
    class WithMode(KNeighborsClassifier):
        def __init__(self, mode="fast", radius="wide"):
            super().__init__()
            self.mode, self.radius = mode, radius

    assert_array_equal(
        WithMode().fit(X, Y).predict(QUERIES), KNeighborsClassifier().fit(X, Y).predict(QUERIES)
    )


@pytest.mark.parametrize(
    ("estimator_type", "params"),
    [
        (KNeighborsClassifier, {"class_weight": {0: 9}}),
        (KNeighborsClassifier, {"class_weight": "balanced", "multiclass": "ovr"}),
        (lambda: KNeighborsClassifier(multiclass="ovo"), {"class_weight": {0: 9}}),
        (lambda: KNeighborsClassifier(2, random_state=5), {"tie_break": "random"}),
        (
            lambda: RadiusNeighborsClassifier(0.5, outlier_label=7),
            {"outlier_label": 8, "class_weight": {1: 9}},
        ),
    ],
)
def test_vote_parameters_that_are_set_after_fit_are_followed(estimator_type, params):
    y = np.where(np.arange(len(Y)) % 2, 2, Y)
    model = estimator_type().fit(X, y)
    before, expected = (
        model.predict(QUERIES),
        estimator_type().set_params(**params).fit(X, y).predict(QUERIES),
    )
    assert_array_equal(model.set_params(**params).predict(QUERIES), expected)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(QUERIES), expected)
    assert (before != expected).any()


def test_fit_on_a_gower_model_keeps_its_categories():
    frame = pd.DataFrame({"size": X[:, 0], "kind": np.array(list("abc"))[Y]})
    source = NearestNeighbors(metric="gower").fit(frame)
    assert_array_equal(
        NearestNeighbors(metric="gower").fit(source).kneighbors(frame), source.kneighbors(frame)
    )


def test_fit_on_a_tree_with_the_same_metric_gives_its_distances():
    tree = neighbors.BallTree(X, metric="manhattan")
    assert_allclose(NearestNeighbors(p=1).fit(tree).kneighbors(QUERIES), tree.query(QUERIES, 5))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (NearestNeighbors(p=1).fit(X), "fitted with p=1, but this one has p=2"),
        (NearestNeighbors(metric="gower").fit(X), "fitted with metric='gower'"),
        (neighbors.BallTree(X, metric="manhattan"), "BallTree with another metric"),
        (neighbors.NearestNeighbors().fit(X), "Pass the rows that it was fitted on"),
    ],
)
def test_fit_on_a_source_with_another_distance_raises(source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NearestNeighbors().fit(source)


@pytest.mark.parametrize(("function", "size"), [("kneighbors_graph", 3), ("radius_neighbors_graph", 1.0)])
@pytest.mark.parametrize("include_self", [False, True])
def test_sklearn_graph_functions_accept_a_fitted_estimator(function, size, include_self):
    actual, expected = (
        getattr(neighbors, function)(source, size, include_self=include_self).toarray()
        for source in (NearestNeighbors().fit(X), X)
    )
    assert_array_equal(actual, expected)


def test_unused_neighborhood_attribute_is_none():
    assert KNeighborsClassifier().radius is None
    assert RadiusNeighborsClassifier().n_neighbors is None


def test_balanced_one_vs_one_tie_is_broken_as_in_a_plain_vote():
    for count in range(2, 30):
        model = KNeighborsClassifier(count + 1, multiclass="ovo", class_weight="balanced")
        assert model.fit(np.zeros((count + 1, 1)), [0] + [1] * count).predict([[0]]) == [0]


def test_explain_raises_for_a_separately_weighted_vote_for_each_class():
    with pytest.raises(ValueError, match="weights one for each class"):
        KNeighborsClassifier(multiclass="ovr", class_weight="balanced").fit(X, Y).explain(QUERIES)


def test_explain_raises_for_a_vote_among_several_pairs():
    with pytest.raises(ValueError, match="Use decision_function"):
        KNeighborsClassifier(multiclass="ovo").fit(X, Y).explain(QUERIES)


@pytest.mark.parametrize(("dtype", "outlier_label"), [(np.uint64, -1), (np.int64, np.nan)])
def test_outlier_label_does_not_round_large_classes(dtype, outlier_label):
    y = np.array([2**60 + 1, 2**60 + 2], dtype)
    model = RadiusNeighborsClassifier(0.5, outlier_label=outlier_label).fit(make_column(0, 1), y)
    *classes, outlier = model.predict(make_column(0, 1, 9)).tolist()
    assert classes == y.tolist()
    assert_array_equal(outlier, outlier_label)
