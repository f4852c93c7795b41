"""The plotting functions of knnfast.plot."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from support.processes import run_python

import knnfast
from knnfast import plot

pytestmark = pytest.mark.filterwarnings("ignore:The best")

X = np.random.default_rng(0).normal(size=(60, 2))
# These names raise if Matplotlib parses them as mathtext. It also hides legend labels that start with "_".
FEATURE_NAMES = ["$a^$", "$_{$"]
Y = np.where(X[:, 0] > 0, "_right", "$left^$")
MIXED_FRAME = pd.DataFrame(X, columns=FEATURE_NAMES).assign(kind=["u", "u", "v"] * 20)


@pytest.fixture
def ax():
    """Yield empty axes, and draw them after the test, since Matplotlib parses text only when it draws."""
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_cv_curve_draws_one_line_per_weights_value(ax):
    model = knnfast.KNeighborsClassifierCV([9, 1, "sqrt"], cv=3).fit(X, Y)
    assert plot.cv_curve(model, ax) is ax
    results = pd.DataFrame(model.cv_results_)
    line = ax.lines[get_legend_labels(ax).index("weights='distance'")]
    assert line.get_xdata().tolist() == [1, 9, 9]
    assert sorted(line.get_ydata()) == sorted(results.mean_test_score[results.param_weights == "distance"])


def test_cv_curve_names_the_default_score_of_balanced_class_weights(ax):
    model = knnfast.KNeighborsClassifierCV([1, 5], class_weight="balanced").fit(X, Y)
    assert plot.cv_curve(model, ax).get_ylabel() == "cross-validated balanced_accuracy"


def test_cv_curve_marks_the_selected_threshold(ax):
    model = knnfast.NearestShrunkenCentroid().fit(X, Y)
    best_marker = plot.cv_curve(model, ax=ax).collections[-1]
    assert best_marker.get_offsets()[0, 0] == model.threshold_
    with pytest.raises(ValueError, match="list of n_neighbors or of thresholds"):
        plot.cv_curve(model.set_params(threshold=1).fit(X, Y))


def test_cv_curve_supports_a_list_of_grids(ax):
    pipeline = Pipeline([("impute", knnfast.KNNImputer()), ("model", knnfast.KNeighborsClassifier(4))])
    grids = [
        {"model__weights": ["distance"]},
        {"impute__n_neighbors": [2], "model__n_neighbors": [3, 9, 1]},
        {"model": [LogisticRegression()]},
    ]
    search = GridSearchCV(pipeline, grids, cv=3).fit(X, Y)
    labels = [label.split(" with ")[-1] for label in get_legend_labels(plot.cv_curve(search, ax))]
    lines = dict(zip(labels, ax.lines, strict=False))
    assert lines["model__weights='distance'"].get_xdata().tolist() == [4]
    assert lines["impute__n_neighbors=2"].get_xdata().tolist() == [1, 3, 9]
    assert lines["model=LogisticRegression()"].get_ydata()[0] == search.cv_results_["mean_test_score"][-1]


@pytest.mark.parametrize(("refit", "expected"), [("f1_macro", "f1_macro"), (False, "roc_auc")])
def test_cv_curve_plots_one_of_several_scorers(refit, expected, ax):
    grid, scoring = {"n_neighbors": [1, 5, 15]}, ["roc_auc", "f1_macro"]
    search = GridSearchCV(knnfast.KNeighborsClassifier(), grid, scoring=scoring, refit=refit, cv=3).fit(X, Y)
    plot.cv_curve(search, ax)
    scores = search.cv_results_[f"mean_test_{expected}"]
    assert ax.get_ylabel() == f"cross-validated {expected}"
    assert_array_equal(ax.lines[0].get_ydata(), scores)
    assert ax.collections[-1].get_offsets()[0, 1] == scores.max()


@pytest.mark.parametrize(("refit", "expected"), [(True, [1, 9, 15]), (False, [1, 15])])
def test_cv_curve_resolves_sqrt_in_a_refitted_pipeline(refit, expected, ax):
    pipeline = Pipeline([("model", knnfast.KNeighborsClassifier())])
    search = GridSearchCV(pipeline, {"model__n_neighbors": [15, "sqrt", 1]}, refit=refit, cv=3).fit(X, Y)
    labels = get_legend_labels(plot.cv_curve(search, ax))
    assert (
        ax.lines[labels.index("mean score" if refit else "default parameters")].get_xdata().tolist()
        == expected
    )
    assert any(label.endswith("model__n_neighbors='sqrt'") for label in labels) is not refit


def test_decision_boundary_shows_the_fixed_values_and_marks_absent_classes(ax):
    frame = MIXED_FRAME.assign(**{"$c^$": [1.25] * 50 + [100] * 10})
    y = np.where(frame["$c^$"] == 100, "far", Y)
    model = knnfast.KNeighborsClassifier(1, metric="gower").fit(frame, y)
    plot.decision_boundary(model, frame, y, ax, features=FEATURE_NAMES, resolution=20)
    assert ax.get_title().endswith("\nkind = u, $c^$ = 1.25")
    assert get_legend_labels(ax) == ["$left^$", "_right", "far (not predicted here)"]


def test_decision_boundary_of_a_mixed_type_frame_shows_names_verbatim(ax):
    model = knnfast.KNeighborsClassifier(metric="gower").fit(MIXED_FRAME, Y)
    plot.decision_boundary(model, MIXED_FRAME, Y, ax, features=FEATURE_NAMES[::-1], resolution=20)
    mesh, last_class_points = ax.collections[0], ax.collections[-1]
    assert [ax.get_ylabel(), ax.get_xlabel()] == FEATURE_NAMES
    assert get_legend_labels(ax) == ["$left^$", "_right"]
    assert mesh.get_array()[[0, -1], 10].tolist() == [0, 1]
    assert_array_equal(last_class_points.get_offsets(), X[X[:, 0] > 0, ::-1])
    with pytest.raises(ValueError, match="two of X's numeric columns"):
        plot.decision_boundary(model, MIXED_FRAME)


def test_decision_boundary_of_a_regressor_shows_the_predicted_values(ax):
    model = knnfast.KNeighborsRegressor().fit(X, X[:, 0])
    predictions = plot.decision_boundary(model, X, ax=ax, resolution=20).collections[0].get_array()
    assert predictions[10, 0] < -1 < 1 < predictions[10, -1]
    with pytest.raises(ValueError, match="one output"):
        plot.decision_boundary(model.fit(X, X), X, resolution=2)


def test_centroid_profiles_shows_only_the_selected_features(ax):
    model = knnfast.NearestShrunkenCentroid(2).fit(MIXED_FRAME[FEATURE_NAMES], Y)
    plot.centroid_profiles(model, ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == FEATURE_NAMES[:1]
    assert ax.collections[-1].get_offsets()[0, 1] == model.deviations_[1, 0]
    with pytest.raises(ValueError, match="Lower the threshold"):
        plot.centroid_profiles(model.set_params(threshold=99).fit(X, Y))


def test_feature_weights_are_sorted_and_named(ax):
    model = knnfast.KNeighborsClassifierCV(metric="gower", feature_weights=[2, 3, 1]).fit(MIXED_FRAME, Y)
    assert plot.feature_weights(model, ax, max_features=2) is ax
    assert [label.get_text() for label in ax.get_yticklabels()] == FEATURE_NAMES[::-1]
    assert [bar.get_width() for bar in ax.patches] == [3, 2]
    assert "2 of 3" in ax.get_ylabel()


def test_feature_weights_default_to_1_and_need_a_neighbor_estimator(ax):
    plot.feature_weights(knnfast.NearestNeighbors().fit(X), ax)
    assert [bar.get_width() for bar in ax.patches] == [1, 1]
    with pytest.raises(TypeError, match="not LogisticRegression"):
        plot.feature_weights(LogisticRegression().fit(X, Y), ax)


def test_plot_module_is_imported_on_first_attribute_access():
    run_python(
        """
        import sys
        import knnfast

        assert not {"knnfast.plot", "matplotlib"} & sys.modules.keys()
        module = knnfast.plot
        assert module is sys.modules["knnfast.plot"]
        """
    )
