"""Random filters, with the mask of what each allows."""

import operator

import numpy as np
from scipy import sparse

from knnfast import ExclusionFilter, KeyFilter, WindowFilter

OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def sample_filter(rng, query_count, row_count, is_self_search):
    """Return one filter, and the (queries, rows) mask of what it allows."""
    kind, key_count = rng.choice(["mask", "key", "equal", "window", "exclusion"]), rng.choice([2, 12, 300])
    row_keys = rng.integers(key_count, size=row_count)
    query_keys = row_keys if is_self_search else rng.choice(row_keys, query_count) + (rng.random() < 0.1)
    passed_keys = None if is_self_search else query_keys
    if kind == "mask":
        mask = rng.random(row_count) < rng.choice([0.05, 0.5, 0.95])
        return mask, np.tile(mask, (query_count, 1))
    if kind == "exclusion":
        excluded = rng.random((query_count, row_count)) < rng.choice([0.01, 0.7])
        return ExclusionFilter(sparse.csc_array(excluded)), ~excluded
    if kind == "window":
        separation = rng.integers(4)
        return WindowFilter(row_keys, passed_keys, min_separation=separation), abs(
            row_keys - query_keys[:, None]
        ) >= separation
    op = "==" if kind == "equal" else str(rng.choice(list(OPERATORS)))
    return KeyFilter(row_keys, op, passed_keys), OPERATORS[op](row_keys, query_keys[:, None])
