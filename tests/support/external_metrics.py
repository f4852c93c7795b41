"""Reference distances for the metrics that only the estimators support."""

import numpy as np
from scipy.spatial.distance import cdist

BOOLEAN_METRICS = ("dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule")


def compute_external_distances(queries, rows, metric, **params):
    """Return SciPy's distances, except for all-zero rows and for Bray-Curtis on negative values."""
    queries, rows = np.asarray(queries, float), np.asarray(rows, float)
    if metric in BOOLEAN_METRICS:
        return np.nan_to_num(cdist(queries != 0, rows != 0, metric, **params))
    if metric == "braycurtis":
        totals = cdist(abs(queries), -abs(rows), "cityblock", **params)
        return cdist(queries, rows, "cityblock", **params) / np.where(totals > 0, totals, 1)
    with np.errstate(invalid="ignore"):
        return cdist(queries, rows, metric, **params)
