"""Feature weights fitted to the targets. They have mean 1, and do not depend on the columns' units."""

import numpy as np

from knnfast._core.arrays import FloatArray, IndexArray, Rows
from knnfast._core.metrics import Metric
from knnfast._preprocessing.mutual_information import compute_mutual_info_scores
from knnfast._preprocessing.relief import compute_relief_scores
from knnfast._preprocessing.targets import Targets

_SCORE_FUNCTIONS = frozendict(relief=compute_relief_scores, mutual_info=compute_mutual_info_scores)
WEIGHT_METHODS = (*_SCORE_FUNCTIONS, "nca")  # `fit_nca_metric` implements the last


def fit_feature_weights(
    method: str, rows: Rows, active_rows: IndexArray, targets: Targets, metric: Metric, n_jobs: int | None
) -> FloatArray:
    """Fit weights to the rows with the indices `active_rows`. They are equal if no column is informative."""
    scores = np.maximum(_SCORE_FUNCTIONS[method](rows, active_rows, targets, metric, n_jobs), 0)
    return scores / scores.mean() if scores.any() else np.ones(len(scores))
