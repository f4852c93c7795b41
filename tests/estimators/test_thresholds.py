"""`KNeighborsClassifierCV(tune_thresholds=True)`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import f1_score
from sklearn.model_selection import KFold

from knnfast import KNeighborsClassifier, KNeighborsClassifierCV

RNG = np.random.default_rng(0)
X, Q = RNG.normal(size=(2, 300, 3))
Y = (X + RNG.normal(size=X.shape) > [0, 1.5, 2]).astype(int)


def fit_model(y=Y, sample_weight=None, **parameters):
    model = KNeighborsClassifierCV(15, weights="uniform", tune_thresholds=True, **parameters)
    return model.fit(X, y, sample_weight=sample_weight)


@pytest.mark.parametrize("weights", [None, RNG.uniform(0.1, 1, 300)], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("cv", [None, KFold(3)], ids=str)
def test_thresholds_maximize_the_cross_validated_f1(cv, weights):
    def fit_rows(rows):
        return KNeighborsClassifier(15).fit(X[rows], Y[rows], None if weights is None else weights[rows])

    if cv is None:
        probabilities = fit_rows(slice(None)).label_proba(None)
    else:
        probabilities = np.vstack([fit_rows(train).label_proba(X[test]) for train, test in cv.split(X)])

    def compute_f1(thresholds):
        return f1_score(Y, probabilities >= thresholds, average=None, sample_weight=weights, zero_division=0)

    actual = compute_f1(fit_model(cv=cv, sample_weight=weights).thresholds_)
    assert (actual >= np.max([compute_f1(value) for value in np.linspace(0, 1, 31)], axis=0) - 1e-12).all()
    assert actual[2] > compute_f1(0.5)[2] + 0.1


def test_every_prediction_uses_the_thresholds():
    model = fit_model()
    expected = model.label_proba(Q) >= model.thresholds_
    for fitted in (model, model.best_estimator_, pickle.loads(pickle.dumps(model))):
        assert_array_equal(fitted.predict(Q), expected)
    assert_array_equal(np.concatenate(list(model.predict_batches(Q, 70))), expected)
    assert model.score(Q, expected) == 1
    assert model.set_params(tune_thresholds=False).fit(X, Y).thresholds_ is None


def test_sparse_targets_and_sets_give_the_same_result():
    y = np.column_stack([np.arange(300) == 0, Y])  # the training rows of one fold lack the first label
    expected = fit_model(y, cv=KFold(3))
    assert_array_equal(fit_model(sparse.csr_array(y), cv=KFold(3)).predict(Q).toarray(), expected.predict(Q))
    model = fit_model([set(np.flatnonzero(row)) for row in y], cv=KFold(3))
    assert_allclose(model.thresholds_, expected.thresholds_)
    assert model.predict(Q) == [set(np.flatnonzero(row)) for row in expected.predict(Q)]


def test_label_that_never_occurs_is_never_predicted():
    assert not fit_model(Y * [1, 1, 0]).predict(Q)[:, 2].any()


def test_classes_raise():
    with pytest.raises(ValueError, match="needs a multilabel y"):
        fit_model(Y.sum(axis=1))
