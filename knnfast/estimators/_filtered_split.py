"""Leave-one-out validation in which each row is predicted only from the rows that a filter allows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from knnfast._backends.precomputed import PrecomputedBackend
from knnfast._core.arrays import IndexArray
from knnfast._core.batching import BATCH_BYTES, iter_slices
from knnfast._core.exceptions import warn_caller
from knnfast._core.filter_keys import rank_keys
from knnfast._core.filters import Filter, KeyFilter, Where, validate_where
from knnfast._core.row_filter import RowFilter
from knnfast._core.voting import VoteRule
from knnfast._kernels import dispatch
from knnfast.estimators._queries import NearestQuery
from knnfast.estimators._search_mixins import KNeighborsMixin
from knnfast.estimators._training_set import TrainingSet

_MAX_UNSCORED_FRACTION = 0.5
_MIN_DEFAULT_MAX_K = 10
_DEFAULT_UNSCORED_FRACTION = 0.25  # the default candidates for k stop where more rows would be unscored


class FilteredSplit(NamedTuple):
    """Predicts each test row from the other rows that it may match, and pools the predictions."""

    row_filter: RowFilter  # with all rows as the queries
    test_rows: IndexArray | None = None  # None is all rows
    available_count: int = 0  # of allowed rows for each test row, as far as `select_scored_rows` counted them

    def get_test_filter(self, row_count: int) -> Filter:
        """Return the filter for the queries None or, if there are `test_rows`, for a table of those."""
        if self.test_rows is None:
            return Filter(self.row_filter)
        return Filter(self.row_filter.select_queries(self.test_rows).exclude_self(self.test_rows, row_count))


def validate_groups(groups: ArrayLike, row_count: int) -> IndexArray:
    """Return a code for the group of each row."""
    codes = rank_keys(groups, None, "groups")[1].astype(np.int64)
    if len(codes) != row_count:
        raise ValueError(f"groups has {len(codes)} elements, but X has {row_count} rows.")
    return codes


def create_filtered_split(
    where: Where | None, groups: IndexArray | None, copy_groups: IndexArray | None, row_count: int
) -> FilteredSplit:
    """A row is left out together with its group and with its copies."""
    filters: list[Where] = [KeyFilter(codes, "!=") for codes in (groups, copy_groups) if codes is not None]
    row_filter = RowFilter()
    for part in filters if where is None else [where, *filters]:
        row_filter = row_filter.intersect(validate_where(part, None, row_count))
    return FilteredSplit(row_filter)


def select_scored_rows(
    split: FilteredSplit, model: KNeighborsMixin, candidates: Sequence[Any] | None, default_max_k: int
) -> FilteredSplit:
    """Omit the rows with too few allowed rows, if they would leave few candidates for k or none."""
    training = model._get_state().training
    k_values = [model._resolve_k(k, training) for k in candidates or (1, default_max_k)]
    counts = _count_allowed_rows(training, split.row_filter, max(k_values), model.n_jobs)
    if candidates is None:  # a few rows must not limit the default candidates by much
        required_count = max(min(int(np.quantile(counts, _DEFAULT_UNSCORED_FRACTION)), default_max_k), 1)
        if counts.min() >= min(required_count, _MIN_DEFAULT_MAX_K):
            return split._replace(available_count=int(counts.min()))
    elif counts.min() >= min(k_values):
        return split._replace(available_count=int(counts.min()))
    else:  # a larger k than this fails on its own
        max_count = np.quantile(counts, _MAX_UNSCORED_FRACTION, method="lower")
        required_count = max((k for k in k_values if k <= max_count), default=min(k_values))
    has_too_few_rows = counts < required_count
    description = (
        f"{has_too_few_rows.sum()} of {len(counts)} rows, the first being row {has_too_few_rows.argmax()}, "
        f"have fewer than n_neighbors={required_count} allowed rows"
    )
    if has_too_few_rows.mean() > _MAX_UNSCORED_FRACTION:
        raise ValueError(f"With these groups or where, {description}. Lower n_neighbors, or allow more rows.")
    warn_caller(f"{description}, and are not scored.")
    return FilteredSplit(split.row_filter, np.flatnonzero(~has_too_few_rows), required_count)


def _count_allowed_rows(
    training: TrainingSet[Any], row_filter: RowFilter, max_count: int, n_jobs: int | None
) -> IndexArray:
    """Return how many other rows each row may match. A count above `max_count` may be reduced to it."""
    row_count = training.rows.row_count
    is_one_condition = (
        len(row_filter.conditions) == 1 and row_filter.mask is None and row_filter.excluded is None
    )
    if is_one_condition and not isinstance(training.rows.full_index, PrecomputedBackend):
        ((keys, starts, stops, allows_inside),) = row_filter.conditions
        counts, rows = keys.find_rows(starts, stops).get_counts(), np.arange(row_count, dtype=np.int64)
        allows_self = dispatch.dense.mask_allowed_pairs(row_filter, rows, rows, row_count, row_count)
        return (counts if allows_inside else row_count - counts) - allows_self
    query = NearestQuery(training, VoteRule(max(min(max_count, row_count - 1), 1)), n_jobs)
    query.row_filter = row_filter
    batches = iter_slices(row_count, BATCH_BYTES // query.get_bytes_per_query())
    return np.concatenate([query.count_allowed_rows(range(row_count), batch) for batch in batches])
