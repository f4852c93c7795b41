"""An exception at any line of a mutating method leaves the old model or the new one."""

import copy
import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support.reference_votes import make_dataset

import knnfast

PACKAGE_DIRECTORY = str(Path(knnfast.__file__).parent)
OLD_X, OLD_Y, _ = make_dataset(0, row_count=12)
NEW_X, NEW_Y, _ = make_dataset(1, row_count=16, class_count=4)
NEW_FRAME = pd.DataFrame(NEW_X, columns=list("abc"))


class InjectedError(BaseException):
    """Like KeyboardInterrupt, it passes through handlers of ordinary errors."""


def call_with_failure_at(function, failing_line):
    """Raise at the first execution of `failing_line`, if it is not None. Return all executed lines."""
    lines = {}

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            return None
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            if line == failing_line:
                raise InjectedError
            lines[line] = None
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return list(lines)


def describe_model(model):
    """Return the model's saved state, less the timings of a cross-validation."""
    model = copy.copy(model)
    vars(model).pop("cv_results_", None)
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # without a memo, the bytes do not depend on which equal strings are one object
    pickler.dump(pickle.loads(pickle.dumps(model)))
    return file.getvalue()


def fit_old(model):
    return model.fit(OLD_X, OLD_Y)


CASES = {
    "classifier_fit": (
        lambda: fit_old(knnfast.KNeighborsClassifier(scale="standard")),
        "fit",
        NEW_FRAME,
        NEW_Y,
    ),
    "classifier_partial_fit": (lambda: fit_old(knnfast.KNeighborsClassifier()), "partial_fit", NEW_X, NEW_Y),
    "ovo_partial_fit": (
        lambda: fit_old(knnfast.KNeighborsClassifier(multiclass="ovo")),
        "partial_fit",
        NEW_X,
        NEW_Y,
    ),
    "gower_partial_fit": (
        lambda: fit_old(knnfast.KNeighborsRegressor(metric="gower")),
        "partial_fit",
        NEW_X,
        NEW_Y,
    ),
    "mlknn_fit": (lambda: fit_old(knnfast.MLkNN(3)), "fit", NEW_X, NEW_Y),
    "transformer": (lambda: fit_old(knnfast.KNeighborsTransformer()), "fit_transform", NEW_FRAME),
    "radius_transformer": (lambda: fit_old(knnfast.RadiusNeighborsTransformer()), "fit_transform", NEW_X),
    "imputer": (lambda: fit_old(knnfast.KNNImputer()), "fit_transform", np.where(NEW_X > 1, np.nan, NEW_X)),
    "eliminator": (
        lambda: fit_old(knnfast.FeatureEliminator(knnfast.KNeighborsRegressor())),
        "fit_transform",
        NEW_X,
        NEW_Y,
    ),
    "centroid": (lambda: fit_old(knnfast.NearestCentroid()), "fit", NEW_FRAME, NEW_Y),
    "shrunken_centroid": (lambda: fit_old(knnfast.NearestShrunkenCentroid([0, 1])), "fit", NEW_FRAME, NEW_Y),
    "cv": (lambda: fit_old(knnfast.KNeighborsRegressorCV(3)), "fit", NEW_X, NEW_Y),
    "index_add": (lambda: knnfast.Index(OLD_X), "add", NEW_X),
    "sparse_index_add": (lambda: knnfast.Index(sparse.csr_array(OLD_X)), "add", NEW_X),
}


@pytest.mark.parametrize("name", CASES)
def test_exception_at_any_line_leaves_the_old_model_or_the_new_one(name):
    create_model, method, *arguments = CASES[name]
    original = create_model()

    def update_copy(failing_line):
        model = copy.copy(original)
        try:
            return model, call_with_failure_at(lambda: getattr(model, method)(*arguments), failing_line)
        except InjectedError:
            return model, None

    old_description = describe_model(original)
    update_copy(None)  # imports and caches make the first call run other lines
    new_model, lines = update_copy(None)
    outcomes = {describe_model(update_copy(line)[0]) for line in lines}
    assert old_description in outcomes
    assert outcomes <= {old_description, describe_model(new_model)}
    assert describe_model(original) == old_description != describe_model(new_model)


def test_failed_fit_transform_keeps_the_old_model():
    model = knnfast.KNeighborsTransformer(n_neighbors=5).fit(OLD_X)
    with pytest.raises(ValueError, match="n_samples_fit = 3"):
        model.fit_transform(NEW_X[:3])
    assert model.n_samples_fit_ == len(OLD_X)


def test_set_params_with_an_unknown_name_sets_nothing():
    model = knnfast.KNeighborsClassifier()
    with pytest.raises(ValueError, match="Invalid parameter 'wieghts'"):
        model.set_params(n_neighbors=9, wieghts="distance")
    assert model.n_neighbors == 5
