"""The neighbours and vote shares that explain reports."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from support.reference_votes import make_column, make_dataset

from knnfast import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsRegressor


def test_rows_and_queries_are_labeled_by_their_frame_index():
    model = KNeighborsClassifier(2, weights="distance")
    model.fit(pd.DataFrame({"x": [1, 9]}, index=["ann", "bo"]), ["yes", "no"])
    model.partial_fit(pd.DataFrame({"x": [3]}, index=["cy"]), ["no"])
    explanation = model.explain(pd.DataFrame({"x": [0]}, index=["new"]))
    assert str(explanation).splitlines() == [
        "query  rank  row  distance  target  share",
        "  new     1  ann         1     yes  75.0%",
        "  new     2   cy         3      no  25.0%",
    ]
    assert explanation.to_frame().iloc[1].tolist() == ["new", 2, "cy", 3, "no", 0.25]


def test_datetime_row_labels_are_preserved_when_mixed_with_integer_labels():
    dates = pd.date_range("2020", periods=1, unit="ns")
    model = KNeighborsRegressor(2).fit(pd.DataFrame([0], index=dates), [0]).partial_fit([[1]], [1])
    assert list(model.explain([[0]]).row) == [dates[0], 1]


def test_shares_sum_to_the_class_probabilities():
    X, y, queries = make_dataset(0)
    model = KNeighborsClassifier(weights="softmax", class_weight={0: 3})
    model.fit(X, y, sample_weight=np.arange(len(X)) % 3)
    shares = model.explain(queries).to_frame().pivot_table("share", "query", "target", "sum", fill_value=0)
    assert_allclose(shares, model.predict_proba(queries))


def test_radius_estimator_lists_every_neighbor_within_the_radius():
    model = RadiusNeighborsRegressor().fit(make_column(0, 1, 5), [[1, 2], [3, 4], [5, 6]])
    frame = model.explain(make_column(5, 0)).to_frame()
    assert frame[["query", "row", "target", "share"]].to_numpy().tolist() == [
        [0, 2, (5, 6), 1],
        [1, 0, (1, 2), 0.5],
        [1, 1, (3, 4), 0.5],
    ]
