"""Conformance to the scikit-learn estimator API, and use inside scikit-learn's meta-estimators."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.cluster import DBSCAN, SpectralClustering
from sklearn.manifold import TSNE, Isomap
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks
from support.reference_votes import make_dataset

import knnfast

X, Y, QUERIES = make_dataset(0)


def get_expected_failed_checks(estimator):
    if isinstance(estimator, knnfast.RadiusNeighborsClassifier) and estimator.outlier_label is None:
        weight_checks = [
            f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")
        ]
        reason = "A query has no neighbour within the radius."
        return dict.fromkeys([*weight_checks, "check_class_weight_classifiers"], reason)
    return {}


@parametrize_with_checks(
    [
        knnfast.KNeighborsClassifier(),
        knnfast.KNeighborsRegressor(),
        knnfast.RadiusNeighborsClassifier(),
        knnfast.RadiusNeighborsRegressor(),
        knnfast.NearestNeighbors(),
        knnfast.KNeighborsTransformer(),
        knnfast.RadiusNeighborsTransformer(),
        knnfast.MLkNN(),
        knnfast.LocalOutlierFactor(5),
        knnfast.LocalOutlierFactor(5, novelty=True),
        knnfast.KNeighborsClassifier(multiclass="ovo"),
        knnfast.KNeighborsClassifier(metric="precomputed"),
        knnfast.KNeighborsRegressor(metric="precomputed"),
        knnfast.NearestNeighbors(metric="precomputed"),
        knnfast.KNeighborsTransformer(metric="precomputed"),
        knnfast.KNeighborsRegressor(weights="gaussian", scale="standard"),
    ],
    expected_failed_checks=get_expected_failed_checks,
)
@pytest.mark.filterwarnings("ignore:One or more samples have no neighbors", "ignore:Duplicate values")
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "name", ["KNeighborsClassifier", "KNNImputer", "NearestCentroid", "NearestShrunkenCentroid"]
)
def test_sklearn_column_name_check(name):
    check_dataframe_column_names_consistency(name, getattr(knnfast, name)())


@pytest.mark.parametrize(
    ("transformer_name", "params", "consumer", "method"),
    [
        pytest.param(
            "KNeighborsTransformer",
            {"n_neighbors": 16},
            TSNE(perplexity=5, init="random", max_iter=250, random_state=0, metric="precomputed"),
            "fit_transform",
            id="TSNE",
        ),
        pytest.param(
            "KNeighborsTransformer",
            {"n_neighbors": 8},
            Isomap(n_neighbors=8, metric="precomputed"),
            "fit_transform",
            id="Isomap",
        ),
        pytest.param(
            "KNeighborsTransformer",
            {"n_neighbors": 8},
            neighbors.LocalOutlierFactor(8, metric="precomputed"),
            "fit_predict",
            id="LocalOutlierFactor",
        ),
        pytest.param(
            "RadiusNeighborsTransformer",
            {"radius": 0.9},
            DBSCAN(0.9, metric="precomputed"),
            "fit_predict",
            id="DBSCAN",
        ),
        pytest.param(
            "KNeighborsTransformer",
            {"n_neighbors": 10},
            SpectralClustering(3, random_state=0, affinity="precomputed_nearest_neighbors"),
            "fit_predict",
            id="SpectralClustering",
        ),
    ],
)
def test_sklearn_estimators_accept_transformer_output(transformer_name, params, consumer, method):
    def run_pipeline(module):
        pipeline = make_pipeline(getattr(module, transformer_name)(**params), consumer)
        return getattr(pipeline, method)(X)

    assert_allclose(run_pipeline(knnfast), run_pipeline(neighbors), atol=1e-6)


def test_grid_search_slices_precomputed_distances():
    grid = {"n_neighbors": [1, 4], "weights": ["uniform", "distance"]}
    actual = GridSearchCV(knnfast.KNeighborsClassifier(metric="precomputed"), grid).fit(cdist(X, X), Y)
    expected = GridSearchCV(neighbors.KNeighborsClassifier(), grid).fit(X, Y)
    assert_array_equal(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


def test_metadata_routing_passes_sample_weight():
    # The accuracy is 1 only if both fit and score ignore the other classes.
    params = {"sample_weight": (Y == 0).astype(float)}
    with sklearn.config_context(enable_metadata_routing=True):
        model = knnfast.KNeighborsClassifier().set_fit_request(sample_weight=True)
        scores = cross_validate(model.set_score_request(sample_weight=True), X, Y, params=params)
    assert_array_equal(scores["test_score"], 1)


def test_transformer_feature_names_match_sklearn():
    actual = knnfast.KNeighborsTransformer().set_output(transform="default").fit(X)
    expected = neighbors.KNeighborsTransformer().fit(X)
    assert_array_equal(actual.get_feature_names_out(), expected.get_feature_names_out())


def test_every_name_of_sklearn_neighbors_is_exported():
    assert set(neighbors.__all__) <= set(knnfast.__all__)


@pytest.mark.parametrize("name", ["KNeighborsClassifier", "KNeighborsRegressor"])
@pytest.mark.parametrize("y", [Y, np.c_[Y, Y + 1], np.c_[Y > 0, Y > 1].astype(int)])
def test_private_training_data_is_that_of_sklearn_and_read_only(name, y):
    actual, expected = (getattr(module, name)().fit(X, y) for module in (knnfast, neighbors))
    for attribute in ("_fit_X", "_y"):
        assert_array_equal(getattr(actual, attribute), getattr(expected, attribute))
        assert not getattr(actual, attribute).flags.writeable
    assert_allclose(
        neighbors.NearestNeighbors().fit(actual).kneighbors()[0], actual.kneighbors()[0], atol=1e-7
    )


@pytest.mark.parametrize(
    "option", [{"scale": "standard"}, {"feature_weights": "relief"}, {"metric": "gower"}]
)
@pytest.mark.parametrize("attribute", ["_fit_X", "_y"])
def test_private_training_data_is_hidden_if_sklearn_would_ignore_an_option(option, attribute):
    with pytest.raises(AttributeError, match=f"would ignore .*{next(iter(option))}"):
        getattr(knnfast.KNeighborsClassifier(**option).fit(X, Y), attribute)
