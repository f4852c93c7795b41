"""Reports the failed candidates of a grid search, and a best model that needs a different grid or score."""

import numpy as np
from sklearn.exceptions import FitFailedWarning

from knnfast._core.exceptions import format_items, warn_caller
from knnfast._core.table_batches import iter_batches
from knnfast._preprocessing.targets import ClassTargets
from knnfast.estimators._cv_results import CVResults
from knnfast.estimators._folds import KNeighborsModel

_CLASS_CHECK_BATCH_SIZE = 1024


def report_failed_candidates(results: CVResults, error_messages: list[str]) -> None:
    has_failed = np.isnan(results.scores.mean(axis=1))
    cause = next(
        iter(error_messages), "the scorer returned NaN, as R² and AUC do for too few rows. Try cv=None."
    )
    if has_failed.all():
        raise ValueError(f"Every candidate's score is NaN: {cause}")
    if has_failed.any():
        message = (
            f"{has_failed.sum()} of {len(has_failed)} candidates score NaN, and are ranked last: {cause}"
        )
        warn_caller(message, FitFailedWarning)


def warn_if_k_is_largest(model: KNeighborsModel, candidates: list[int | str]) -> None:
    k_values = {model._resolve_k(k, model._get_state().training) for k in candidates}
    if len(k_values) > 1 and model.n_neighbors_ == max(k_values):
        warn_caller(
            f"The best n_neighbors, {max(k_values)}, is the largest tried: a larger one may score better."
        )


def warn_if_class_is_never_predicted(model: KNeighborsModel) -> None:
    state = model._get_state()
    targets, row_count = state.training.targets, state.training.rows.row_count
    if not (isinstance(targets, ClassTargets) and targets.is_1d and model.n_neighbors_ < row_count):
        return
    predictor, unpredicted = model._create_predictor(state), set(targets.classes[0].tolist())
    for rows in iter_batches(range(row_count), _CLASS_CHECK_BATCH_SIZE):
        unpredicted -= set(predictor.predict(predictor.query.search(rows)).tolist())
        if not unpredicted:
            return
    classes = format_items([label for label in targets.classes[0].tolist() if label in unpredicted])
    warn_caller(
        f"The best model never predicts the class(es) {classes} for a row that is left out. "
        'Try scoring="balanced_accuracy" and class_weight=[None, "balanced"].'
    )
