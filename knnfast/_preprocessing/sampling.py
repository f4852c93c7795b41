"""Reproducible subsamples of the training rows."""

import numpy as np

from knnfast._core.arrays import IndexArray


def sample_rows(row_indices: IndexArray, max_count: int) -> IndexArray:
    """Return at most `max_count` of the ascending `row_indices`, in order. The seed is fixed."""
    if len(row_indices) <= max_count:
        return row_indices
    return np.sort(np.random.default_rng(0).choice(row_indices, max_count, replace=False))
