"""`KDTree` and `BallTree` agree with scikit-learn's."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.metrics import DistanceMetric

import knnfast

X, QUERIES = np.random.default_rng(0).random((2, 150, 2))
OPTIONS = [
    ("KDTree", {}),
    ("KDTree", {"p": 3}),
    ("KDTree", {"metric": "infinity", "leaf_size": 3}),
    ("KDTree", {"metric": DistanceMetric.get_metric("manhattan")}),
    ("BallTree", {"p": 1.5, "w": np.array([1, 3.0])}),
    ("BallTree", {"metric": "haversine"}),
    ("BallTree", {"metric": "canberra"}),
    ("BallTree", {"metric": "seuclidean", "V": np.array([1, 3.0])}),
    ("BallTree", {"metric": "mahalanobis", "V": np.cov(X.T) * 9}),
    ("BallTree", {"metric": lambda left, right: np.abs(left - right).sum()}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_searches_equal_sklearn(name, options):
    actual, expected = (getattr(module, name)(X, **options) for module in (knnfast, neighbors))
    Q, radii = QUERIES[:20], np.linspace(0, 0.4, 20)
    assert_allclose(actual.query(Q, 4), expected.query(Q, 4))
    assert_array_equal(actual.query(Q, return_distance=False), expected.query(Q, return_distance=False))
    assert_array_equal(
        actual.query_radius(Q, radii, count_only=True), expected.query_radius(Q, radii, count_only=True)
    )
    results = (tree.query_radius(Q, radii, True, sort_results=True) for tree in (actual, expected))
    for actual_lists, expected_lists in zip(*results, strict=True):
        assert_allclose(np.concatenate(actual_lists), np.concatenate(expected_lists))
    indices = actual.query_radius(Q, 0.3)
    assert list(map(sorted, indices)) == list(map(sorted, expected.query_radius(Q, 0.3)))
    assert_array_equal(np.concatenate(indices), np.concatenate(actual.query_radius(Q, 0.3, True)[0]))
    assert_array_equal(actual.two_point_correlation(Q, radii), expected.two_point_correlation(Q, radii))


def test_pair_counts_of_many_pairs():
    rows, radii = np.random.default_rng(0).random((600, 2)), [0.01, 2, 0.1, 0.5, 0.2]
    expected = np.array([np.count_nonzero(knnfast.pairwise_distances(rows) <= radius) for radius in radii])
    assert_array_equal(knnfast.KDTree(rows).two_point_correlation(rows, radii), expected, strict=True)


def test_data_density_and_pickle():
    weights = np.arange(1.0, 151)
    tree = pickle.loads(pickle.dumps(knnfast.KDTree(X.astype("f4"), 5, sample_weight=weights)))
    expected = neighbors.KDTree(X.astype("f4"), 5, sample_weight=weights)
    assert_array_equal(tree.data, np.asarray(expected.data), strict=True)
    assert not tree.data.flags.writeable
    assert_allclose(tree.kernel_density(QUERIES, 0.1), expected.kernel_density(QUERIES, 0.1))
    assert b"sklearn" not in pickle.dumps(tree)
    assert_array_equal(knnfast.NearestNeighbors().fit(tree).kneighbors(QUERIES), tree.query(QUERIES, 5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: knnfast.KDTree(X, metric="haversine"), "not valid for KDTree"),
        (lambda: knnfast.BallTree(X, metric="cosine"), "not valid for BallTree"),
        (lambda: knnfast.KDTree(X, leaf_size=0), "leaf_size"),
        (lambda: knnfast.KDTree(X, q=1), "key 'q'"),
        (lambda: knnfast.KDTree(X[:0]), "0 sample"),
        (lambda: knnfast.KDTree(X).query(X, 151), "k=151"),
        (lambda: knnfast.BallTree(X, metric="canberra").query(X[:, :1]), "1 columns"),
        (lambda: knnfast.KDTree(X).query_radius(X, [1, 2]), "radius must be"),
        (lambda: knnfast.KDTree(X).query_radius(X, 1, True, True), "cannot both"),
        (lambda: knnfast.KDTree(X).two_point_correlation(X, [np.nan]), "r must be"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
