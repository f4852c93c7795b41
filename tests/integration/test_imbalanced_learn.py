"""The samplers of imbalanced-learn accept knnfast estimators.

imbalanced-learn does not allow the newest scikit-learn, so this file needs a separate environment.
"""

import pytest
from numpy.testing import assert_allclose
from sklearn import neighbors
from support.reference_votes import make_dataset

import knnfast

over_sampling = pytest.importorskip("imblearn.over_sampling")
under_sampling = pytest.importorskip("imblearn.under_sampling")


def make_smote(module):
    return over_sampling.SMOTE(k_neighbors=module.NearestNeighbors(n_neighbors=4), random_state=0)


def make_edited_neighbors(module):
    return under_sampling.EditedNearestNeighbours(n_neighbors=module.NearestNeighbors(n_neighbors=4))


def make_condensed_neighbors(module):
    classifier = module.KNeighborsClassifier(1)
    return under_sampling.CondensedNearestNeighbour(n_neighbors=classifier, random_state=0)


@pytest.mark.parametrize("make_sampler", [make_smote, make_edited_neighbors, make_condensed_neighbors])
def test_sampler_returns_the_same_rows_as_with_sklearn(make_sampler):
    X, y, _ = make_dataset(0)
    imbalanced_y = y // 2
    actual, _ = make_sampler(knnfast).fit_resample(X, imbalanced_y)
    expected, _ = make_sampler(neighbors).fit_resample(X, imbalanced_y)
    assert_allclose(actual, expected)
    assert len(actual) != len(X)
