"""A query that runs during an update sees the model before it or after it."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse
from support.reference_votes import make_dataset
from support.stored_models import to_builtin

import knnfast

SMALL_X, SMALL_Y, QUERIES = make_dataset(0, row_count=30)
LARGE_X, LARGE_Y, _ = make_dataset(1, row_count=400, class_count=7)
UPDATE_COUNT = 40


@pytest.fixture(autouse=True)
def short_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def refit(model, step):
    model.fit(*[(LARGE_X, LARGE_Y), (SMALL_X, SMALL_Y)][step % 2])


def add_class(model, step):
    model.partial_fit(QUERIES[step % 20, None] + 0.01 / (step + 1), [-step - 1])  # it sorts before all others


def add_row(index, step):
    index.add(QUERIES[step % 20, None] + 0.01 / (step + 1))


def set_parameters(model, step):
    model.set_params(**[{"n_neighbors": 9, "weights": "gaussian", "bandwidth": 0.1}, DEFAULT_VOTE][step % 2])


DEFAULT_VOTE = {"n_neighbors": 5, "weights": "uniform", "bandwidth": None}
CASES = {
    "predict_fit": (knnfast.KNeighborsClassifier(scale="standard"), "predict", refit),
    "predict_partial_fit": (knnfast.KNeighborsClassifier(1), "predict", add_class),
    "predict_proba_partial_fit": (knnfast.KNeighborsClassifier(), "predict_proba", add_class),
    "ovo_fit": (knnfast.KNeighborsClassifier(multiclass="ovo"), "decision_function", refit),
    "explain_fit": (knnfast.KNeighborsRegressor("sqrt"), "explain", refit),
    "predict_set_params": (knnfast.KNeighborsRegressor(), "predict", set_parameters),
    "radius_fit": (knnfast.RadiusNeighborsClassifier(outlier_label=0), "predict", refit),
    "mlknn_fit": (knnfast.MLkNN("sqrt"), "predict", refit),
    "transform_fit": (knnfast.KNeighborsTransformer(n_neighbors="sqrt"), "transform", refit),
    "radius_graph_fit": (knnfast.RadiusNeighborsTransformer(), "transform", refit),
    "centroid_fit": (knnfast.NearestCentroid(), "predict", refit),
    "cv_fit": (knnfast.KNeighborsRegressorCV(3), "predict", refit),
    "imputer_fit": (knnfast.KNNImputer(), "transform", refit),
    "index_add": (knnfast.Index(SMALL_X), "query", add_row),
    "sparse_index_add": (knnfast.Index(sparse.csr_array(SMALL_X)), "query", add_row),
}


def run_query(model, method):
    queries = np.where(QUERIES > 1, np.nan, QUERIES) if isinstance(model, knnfast.KNNImputer) else QUERIES
    return model.query(queries, 3) if method == "query" else getattr(model, method)(queries)


@pytest.mark.parametrize("name", CASES)
def test_query_during_updates_returns_the_result_of_one_version(name):
    model, method, update = CASES[name]
    model = copy.copy(model) if isinstance(model, knnfast.Index) else copy.copy(model).fit(SMALL_X, SMALL_Y)
    sequential_model = copy.deepcopy(model)
    expected = {repr(to_builtin(run_query(sequential_model, method)))}
    for step in range(UPDATE_COUNT):
        update(sequential_model, step)
        expected.add(repr(to_builtin(run_query(sequential_model, method))))
    is_finished, has_started = threading.Event(), threading.Barrier(3)

    def read_until_finished():
        has_started.wait()
        results = [run_query(model, method)]
        while not is_finished.is_set() and len(results) < 300:
            results.append(run_query(model, method))
        return results

    with ThreadPoolExecutor(2) as executor:
        readers = [executor.submit(read_until_finished) for _ in range(2)]
        has_started.wait()
        try:
            for step in range(UPDATE_COUNT):
                update(model, step)
        finally:
            is_finished.set()
    assert {repr(to_builtin(result)) for reader in readers for result in reader.result()} <= expected
