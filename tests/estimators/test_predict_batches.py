"""Streaming prediction with predict_batches."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from support.reference_votes import make_dataset

from knnfast import KNeighborsClassifier, KNeighborsRegressor

X, Y, QUERIES = make_dataset(0)


@pytest.mark.parametrize(
    ("source", "batch_size", "expected_sizes"),
    [
        pytest.param(QUERIES, None, [20], id="array"),
        pytest.param(QUERIES, 8, [8, 8, 4], id="split_array"),
        pytest.param(QUERIES.tolist(), 15, [15, 5], id="nested_list"),
        pytest.param(pd.DataFrame(QUERIES), 15, [15, 5], id="frame"),
        pytest.param([QUERIES[:3], QUERIES[:0], QUERIES[3:]], None, [3, 0, 17], id="list_of_arrays"),
        pytest.param(map(pd.DataFrame, [QUERIES[:3], QUERIES[3:]]), 10, [3, 10, 7], id="iterator_of_frames"),
    ],
)
def test_concatenated_batches_match_single_call(source, batch_size, expected_sizes):
    model = KNeighborsClassifier(weights="gaussian").fit(X, Y)
    distances, indices = model.kneighbors(QUERIES)
    expected_outputs = {
        "prediction": model.predict(QUERIES),
        "proba": model.predict_proba(QUERIES),
        "distances": distances,
        "indices": indices,
    }
    batches = list(model.predict_batches(source, batch_size, tuple(expected_outputs)))
    assert [len(batch.prediction) for batch in batches] == expected_sizes
    for name, expected in expected_outputs.items():
        assert_array_equal(np.concatenate([batch[name] for batch in batches]), expected)


def test_memory_mapped_source_matches_predict_and_reports_progress(tmp_path, capsys):
    np.save(tmp_path / "queries.npy", QUERIES)
    model = KNeighborsRegressor(progress=True).fit(X, Y)
    batches = model.predict_batches(np.load(tmp_path / "queries.npy", mmap_mode="r"), 7)
    actual = np.concatenate([batch.prediction for batch in batches])
    assert "100%" in capsys.readouterr().err
    assert_array_equal(actual, model.predict(QUERIES))


def test_iterator_source_is_consumed_lazily():
    model = KNeighborsRegressor(progress=True).fit(pl.DataFrame(X), Y)
    frames = iter([pl.DataFrame(QUERIES), "not consumed"])
    first_batch = next(model.predict_batches(frames))
    assert_array_equal(first_batch.prediction, KNeighborsRegressor().fit(X, Y).predict(QUERIES))
    assert next(frames) == "not consumed"


def test_batch_with_a_single_output_converts_to_an_array():
    model = KNeighborsClassifier().fit(X, Y)
    assert_array_equal(np.concatenate(list(model.predict_batches(QUERIES, 7))), model.predict(QUERIES))


def test_unpickled_batch_supports_access_by_attribute_key_and_position():
    batches = KNeighborsClassifier().fit(X, Y).predict_batches(QUERIES, output=("proba", "prediction"))
    batch = pickle.loads(pickle.dumps(next(batches)))
    proba, prediction = batch
    assert proba is batch.proba is batch[0]
    assert prediction is batch["prediction"] is dict(batch)["prediction"]
    assert "proba" in batch
    assert "indices" not in batch


def test_one_vs_one_batch_contains_the_nearest_neighbors_over_all_classes():
    model = KNeighborsClassifier(multiclass="ovo").fit(X, Y)
    (batch,) = model.predict_batches(QUERIES, output=["distances", "indices"])
    assert_array_equal([batch.distances, batch.indices], model.kneighbors(QUERIES))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        pytest.param((QUERIES, 0), r"^batch_size must .* got 0", id="zero_batch_size"),
        pytest.param((QUERIES, None, ["proba"]), r"^output must .* got \['proba'\]", id="unsupported_output"),
        pytest.param((QUERIES, None, []), r"^output must .* got \[\]", id="empty_output"),
        pytest.param(("queries.csv",), r"^source must .* got 'queries\.csv'", id="string_source"),
    ],
)
def test_invalid_argument_raises_before_iteration(args, message):
    model = KNeighborsRegressor().fit(X, Y)
    with pytest.raises(TypeError, match=message):
        model.predict_batches(*args)
