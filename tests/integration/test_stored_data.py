"""Files that a release saved open in every later release, and give the outputs that were stored with them."""

import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import stored_models
from support.stored_models import (
    compute_estimator_outputs,
    compute_index_outputs,
    to_builtin,
)

from knnfast import Index
from knnfast.bench import run_benchmark

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
FIXTURES = {
    path.parent.name: pickle.loads(path.read_bytes())
    for path in sorted(DATA_DIRECTORY.glob("*/pickles.pickle"))
}
INDEX_CASES, ESTIMATOR_CASES = (
    [(release, name) for release, fixtures in FIXTURES.items() for name in fixtures[kind]]
    for kind in ("indexes", "estimators")
)

# Some fixtures contain scikit-learn's own estimators, which warn under any other version of it.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def assert_same_outputs(actual, expected):
    """Floats may differ in their last bits, since `exp` and `pow` depend on the C library."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_outputs(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_outputs(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-12, abs=1e-15, nan_ok=True)
    else:
        assert actual == expected


def get_estimator_fixture(release, name):
    stored, expected = FIXTURES[release]["estimators"][name]
    if "_ovo" in name:  # explain raises for these, since its stored result could contradict the prediction
        for outputs in (expected, expected.get("after_partial_fit", {})):
            outputs.pop("explain", None)
    return stored, expected


@pytest.mark.parametrize(("release", "name"), INDEX_CASES)
def test_stored_index_reproduces_its_outputs(release, name):
    pickles, expected = FIXTURES[release]["indexes"][name]
    from_file = Index.load((DATA_DIRECTORY / release / name).with_suffix(stored_models.INDEX_FILE_SUFFIX))
    for index in [from_file, *map(pickle.loads, pickles)]:
        assert_same_outputs(compute_index_outputs(index, name), expected)


@pytest.mark.parametrize(("release", "name"), ESTIMATOR_CASES)
def test_stored_estimator_reproduces_its_outputs(release, name):
    stored, expected = get_estimator_fixture(release, name)
    assert_same_outputs(compute_estimator_outputs(pickle.loads(stored), name), expected)


@pytest.mark.parametrize(("release", "name"), ESTIMATOR_CASES)
def test_stored_estimator_can_be_saved_again(release, name):
    stored, expected = get_estimator_fixture(release, name)
    model = pickle.loads(pickle.dumps(pickle.loads(stored)))
    assert_same_outputs(compute_estimator_outputs(model, name), expected)


@pytest.mark.parametrize("release", FIXTURES)
@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_stored_joblib_file_reproduces_its_outputs(release, mmap_mode):
    model = joblib.load(DATA_DIRECTORY / release / "classifier.joblib", mmap_mode=mmap_mode)
    assert_same_outputs(
        compute_estimator_outputs(model, "classifier"), FIXTURES[release]["estimators"]["classifier"][1]
    )


@pytest.mark.parametrize("release", FIXTURES)
def test_stored_results_keep_their_fields(release):
    stored = {name: pickle.loads(result) for name, result in FIXTURES[release]["results"].items()}
    expected = stored_models.create_results()
    assert to_builtin(dict(stored["batch"])) == to_builtin(dict(expected["batch"]))
    assert to_builtin(stored["explanation"]) == to_builtin(expected["explanation"])
    assert stored["diagnosis"] == expected["diagnosis"]
    # The work counters depend on the instruction set.
    assert type(stored["last_search"]) is type(expected["last_search"])
    assert stored["last_search"].strategy == expected["last_search"].strategy
    assert stored["last_search"].exact_distances == (150 if release == "release-0.1" else 144)
    assert stored["unfitted"].get_params() == expected["unfitted"].get_params()


def test_every_case_has_a_stored_file():
    assert {name for _, name in INDEX_CASES} == stored_models.INDEX_CASES.keys()
    assert {name for _, name in ESTIMATOR_CASES} == stored_models.ESTIMATOR_CASES.keys()


@pytest.mark.parametrize("release", list(FIXTURES)[1:])
def test_stored_trees_and_feature_shares_reproduce_their_outputs(release):
    results, expected = FIXTURES[release]["results"], stored_models.create_results()
    assert to_builtin(pickle.loads(results["feature_shares"])) == to_builtin(expected["feature_shares"])
    _, queries = stored_models.TABLES["dense"]
    for tree, expected_tree in zip(pickle.loads(results["trees"]), expected["trees"], strict=True):
        assert to_builtin(tree.query(queries, 3)) == to_builtin(expected_tree.query(queries, 3))


@pytest.mark.parametrize("release", list(FIXTURES)[1:])
def test_stored_benchmark_run_is_a_baseline_with_the_same_digests(release):
    baseline = DATA_DIRECTORY / release / "bench.json"
    result = run_benchmark(*stored_models.TABLES["dense"], k=3, baseline=baseline, time_budget=0.001)
    assert str(result).count(" identical") == 2


def test_stored_list_of_estimators_reproduces_its_predictions():
    models = pickle.loads((DATA_DIRECTORY / "estimators-1.pickle").read_bytes())
    queries = np.cos(np.arange(12.0) ** 2).round(3).reshape(4, 3)
    expected = [
        ["c", "b", "b", "b"],
        [0, 1, 2, 2],
        [[True, False, False], [False, False, True], [True, False, False], [True, False, False]],
        [[0.923, 0.194, -0.757], [-0.93, -0.602, 0.92], [-0.491, 0.194, 0.703], [0.906, -0.106, -0.159]],
        [[0], [0], [0], [0]],
    ]
    assert_same_outputs(to_builtin([model.predict(queries) for model in models]), expected)


def test_stored_column_names_exclude_the_pandas_index_of_an_arrow_table():
    table = pa.Table.from_pandas(pd.DataFrame({"a": [5.0], "b": 5.0, "c": 9.0}, index=["row"]))
    stored = pickle.loads((DATA_DIRECTORY / "frames-1.pickle").read_bytes())
    for index in (Index.load(DATA_DIRECTORY / "arrow-index-1.knnfast"), stored["index"]):
        assert index.columns == ("a", "b", "c")
        assert index.query(table, 1)[1].tolist() == [[2]]
    assert stored["centroid"].predict(table).tolist() == [1]


def test_stored_gower_model_keeps_the_column_rules_of_format_1():
    model = pickle.loads((DATA_DIRECTORY / "frames-1.pickle").read_bytes())["gower"]
    # The training rows have ordered sizes, doors as text, the constant 5, and times in UTC.
    query = pd.DataFrame({"size": ["low"], "doors": 2, "constant": 5.25, "time": pd.Timestamp("2020-01-01")})
    for copy in (model, pickle.loads(pickle.dumps(model))):
        assert (4 * copy.kneighbors(query)[0]).tolist() == [[1.25, 2.75, 3.25]]
