"""The scripts in examples/ run and produce correct results."""

import re
import runpy
from pathlib import Path

import joblib
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.reference_votes import make_dataset

from knnfast import KNeighborsClassifier, KNeighborsRegressor

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_example(file_name):
    """Run a script, and return its global variables."""
    return runpy.run_path(str(EXAMPLES_DIRECTORY / file_name))


def test_quickstart_reports_high_accuracy(capsys):
    run_example("quickstart.py")
    assert float(re.search(r"knnfast: accuracy (\S+)", capsys.readouterr().out)[1]) > 0.97


@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, KNeighborsRegressor])
def test_batch_predict_selects_the_training_columns_by_name(estimator_class, tmp_path):
    X, y, queries = make_dataset(0)
    query_frame = pd.DataFrame(queries, columns=list("abc"))
    model = estimator_class().fit(pd.DataFrame(X, columns=list("abc")), y)
    joblib.dump(model, tmp_path / "model")
    query_frame.assign(note="text")[["note", *"cba"]].to_parquet(tmp_path / "queries")
    predict_file = run_example("batch_predict.py")["predict_file"]
    predict_file(tmp_path / "model", tmp_path / "queries", tmp_path / "predictions")
    assert_array_equal(pd.read_parquet(tmp_path / "predictions")["prediction"], model.predict(query_frame))


def run_batch_predict(model, query_frame, directory, id_columns=()):
    """Return the frame that batch_predict.py writes."""
    joblib.dump(model, directory / "model")
    query_frame.to_parquet(directory / "queries")
    predict_file = run_example("batch_predict.py")["predict_file"]
    predict_file(directory / "model", directory / "queries", directory / "predictions", id_columns)
    return pd.read_parquet(directory / "predictions")


@pytest.mark.parametrize("training_columns", [list("abc"), ["id", *"abc"]], ids=["without_id", "with_id"])
def test_batch_predict_supports_pipelines_and_keeps_identifiers(training_columns, tmp_path):
    X, y, _ = make_dataset(0)
    frame = pd.DataFrame(X, columns=list("abc")).assign(id=lambda frame: 2**60 + frame.index)
    scaler = make_column_transformer((StandardScaler(), list("abc")))
    model = make_pipeline(scaler, KNeighborsClassifier(progress=True)).fit(frame[training_columns], y)
    queries = frame.sample(20, random_state=0)
    expected = queries.assign(prediction=model.predict(queries[training_columns]))
    pd.testing.assert_frame_equal(run_batch_predict(model, queries, tmp_path), expected)


def test_batch_predict_separates_the_id_column_from_unnamed_features(tmp_path):
    X, y, queries = make_dataset(0)
    model = make_pipeline(StandardScaler(), KNeighborsRegressor()).fit(X, y)
    frame = pd.DataFrame(queries, columns=list("abc")).assign(id=lambda frame: frame.index.astype(str))
    with pytest.raises(ValueError, match="Pass --id-column"):
        run_batch_predict(model, frame, tmp_path)
    expected = frame[["id"]].assign(prediction=model.predict(queries))
    pd.testing.assert_frame_equal(run_batch_predict(model, frame, tmp_path, ["id"]), expected)


def test_failed_batch_predict_keeps_the_previous_output(tmp_path):
    X, y, queries = make_dataset(0)
    (tmp_path / "predictions").write_text("previous")
    frame = pd.DataFrame(queries, columns=list("abc")).assign(b=float("nan"))
    with pytest.raises(ValueError, match="NaN at row 0"):
        run_batch_predict(KNeighborsClassifier().fit(X, y), frame, tmp_path)
    assert (tmp_path / "predictions").read_text() == "previous"
    assert {path.name for path in tmp_path.iterdir()} == {"model", "queries", "predictions"}


def test_penguins_tunes_imputes_and_saves_a_figure(tmp_path, monkeypatch):
    figure_path = tmp_path / "figure.png"
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr("sys.argv", ["penguins.py", str(figure_path)])
    variables = run_example("penguins.py")
    assert variables["model"].score(variables["X_test"], variables["y_test"]) > 0.85
    assert not variables["filled"].isna().any(axis=None)
    assert figure_path.exists()
