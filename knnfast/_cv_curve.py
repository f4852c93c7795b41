"""Arranges the candidates in a model's `cv_results_` into the lines that `plot.cv_curve` draws."""

import contextlib
import numbers
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import NotFittedError

from knnfast._core.arrays import Array, FloatArray
from knnfast.estimators._grid_search import NeighborsGridSearch
from knnfast.estimators.classification import KNeighborsClassifier
from knnfast.estimators.regression import KNeighborsRegressor


def select_parameter(candidates: list[dict[str, Any]]) -> str:
    """Return the k or threshold parameter that has most values. A pipeline can have several."""
    values_by_name: dict[str, set[str]] = {}
    for candidate in candidates:
        for name, value in candidate.items():
            if name.endswith(("n_neighbors", "threshold")):
                values_by_name.setdefault(name, set()).add(repr(value))
    if not values_by_name:
        raise ValueError("cv_curve needs a model that tried a list of n_neighbors or of thresholds.")
    return max(values_by_name, key=lambda name: len(values_by_name[name]))


def select_scorer(model: BaseEstimator, results: dict[str, Any]) -> tuple[str, str]:
    """Return the suffix of the scores' keys in `results`, and the name of the score."""
    keys = [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]
    if keys != ["score"]:
        key = model.refit if model.refit in keys else keys[0]
        return key, key
    scoring = getattr(model, "scoring", None)
    if isinstance(model, NeighborsGridSearch):  # its default score depends on the class weights
        selection_scoring = model._get_selection_scoring(model.best_estimator_._get_state().training.targets)
        scoring = selection_scoring if isinstance(selection_scoring, str) else scoring
    scoring = scoring or ("accuracy" if is_classifier(model) else "R²")
    return "score", scoring if isinstance(scoring, str) else "score"


def get_x_value(model: BaseEstimator, candidate: dict[str, Any], parameter: str) -> float:
    """Return the candidate's k or threshold as a number, or NaN if it has none."""
    if parameter not in candidate:  # one of several grids leaves it at the estimator's value
        candidate = clone(model.estimator).set_params(**clone(candidate, safe=False)).get_params()
    value = candidate.get(parameter)
    if isinstance(value, numbers.Real):
        return float(value)
    # "sqrt" depends on the training rows, which only a refitted estimator knows.
    estimator = getattr(model, "best_estimator_", None)
    if estimator is not None and (step_name := parameter.rpartition("__")[0]):
        estimator = estimator.get_params().get(step_name)
    if isinstance(value, str) and isinstance(estimator, KNeighborsClassifier | KNeighborsRegressor):
        with contextlib.suppress(NotFittedError):  # a meta-estimator fits a clone
            return estimator._resolve_k(value, estimator._get_state().training)
    return np.nan


def group_candidates(
    candidates: list[dict[str, Any]], parameter: str, x: FloatArray, ranks: Array
) -> dict[str, list[int]]:
    """Return the indices of the candidates on each line, by label, starting with the best line."""
    # The parameter on the x axis is part of a label only where it has no numeric value.
    settings = [
        {name: repr(value) for name, value in candidate.items() if name != parameter or np.isnan(x_value)}
        for candidate, x_value in zip(candidates, x, strict=True)
    ]
    shared_items = set.intersection(*(set(setting.items()) for setting in settings))
    groups: dict[str, list[int]] = {}
    for index in np.argsort(ranks, kind="stable"):
        label = ", ".join("=".join(item) for item in settings[index].items() if item not in shared_items)
        groups.setdefault(label, []).append(index)
    return groups
