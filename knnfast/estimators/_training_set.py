"""The immutable training data of a neighbour estimator, and how `fit` and `partial_fit` build it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from knnfast._core.arrays import Array, FloatArray, IndexArray, Rows, to_object_array
from knnfast._core.sample_weights import SampleWeights
from knnfast._core.serialization import State
from knnfast._core.table_batches import Table, count_rows
from knnfast._preprocessing.feature_space import DistanceOptions, FeatureSpace
from knnfast._preprocessing.targets import ClassList, TargetLike, Targets, dump_targets, load_targets
from knnfast.estimators._parameters import validate_sample_weight
from knnfast.estimators._state import FittedState
from knnfast.estimators._training_rows import TrainingRows, split_by_key


class IndexOptions(NamedTuple):
    """How to index the training rows."""

    algorithm: str
    n_jobs: int | None
    # Maps the targets to each row's partition, or to None if all active rows are in one.
    get_partition_keys: Callable[[Any], Array | None]
    progress_title: str | None

    def partition_rows(
        self, targets: Targets | None, active_rows: IndexArray | None
    ) -> list[IndexArray] | None:
        """For both `active_rows` and the result, None stands for all rows."""
        if (keys := self.get_partition_keys(targets)) is None:
            return None if active_rows is None else [active_rows]
        return split_by_key(np.arange(len(keys)) if active_rows is None else active_rows, keys)


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSet[TargetsT: Targets | None]:
    options: DistanceOptions  # as they were in `fit`, since `partial_fit` rejects a change
    space: FeatureSpace
    rows: TrainingRows
    targets: TargetsT
    weights: SampleWeights | None
    row_labels: Array | None  # the index of a pandas frame

    @classmethod
    def create(
        cls,
        options: DistanceOptions,
        space: FeatureSpace,
        rows: Rows,
        targets: TargetsT,
        weights: SampleWeights | None,
        row_labels: Array | None,
        indexing: IndexOptions,
    ) -> Self:
        """Fit `space` to the encoded `rows`, and index them."""
        active_rows = _get_active_rows(rows.shape[0], targets, weights)
        space = space.fit(
            rows,
            targets,
            active_rows,
            weights and weights.slot_counts,
            indexing.n_jobs,
            indexing.progress_title,
        )
        partitions = indexing.partition_rows(targets, active_rows)
        indexed = TrainingRows.create(rows, space.metric, partitions, indexing.algorithm, indexing.n_jobs)
        return cls(options, space, indexed, targets, weights, row_labels)

    def append(
        self,
        table: Table,
        y: TargetLike | None,
        classes: ClassList | None,
        sample_weight: ArrayLike | None,
        row_labels: Array | None,
        indexing: IndexOptions,
    ) -> Self:
        """Return the training set that `create` would build from the present rows followed by `table`."""
        old_count, new_count = self.rows.row_count, count_rows(table)
        space = self.space.add_categories(table)
        rows = space.encode(table)
        targets: Any = None if self.targets is None else self.targets.append(y, classes)  # type: ignore[arg-type]
        _check_target_count(old_count + new_count, targets)
        weights = create_sample_weights(sample_weight, new_count)
        if self.weights or weights:
            old_weights = self.weights or SampleWeights.create(np.ones(old_count), None)
            weights = old_weights.concatenate(weights or SampleWeights.create(np.ones(new_count), None))
        labels = _concatenate_row_labels(self.row_labels, old_count, row_labels, new_count)
        keys = indexing.get_partition_keys(targets)
        if new_count and not space.depends_on_rows and self.rows.is_partitioned_by(keys):
            is_active = np.ones(new_count, bool) if weights is None else weights.values[old_count:] > 0
            indexed = self.rows.append_to_partitions(rows, keys, is_active, indexing.n_jobs)
            return type(self)(self.options, space, indexed, targets, weights, labels)
        full_index = self.rows.append_rows(rows, indexing.algorithm, indexing.n_jobs)
        if space.depends_on_rows:
            return self.create(self.options, space, full_index.rows, targets, weights, labels, indexing)
        partitions = indexing.partition_rows(targets, _get_active_rows(len(full_index), targets, weights))
        indexed = TrainingRows.from_backend(full_index, partitions, indexing.algorithm, indexing.n_jobs)
        return type(self)(self.options, space, indexed, targets, weights, labels)

    @property
    def sample_weight(self) -> FloatArray | None:
        return None if self.weights is None else self.weights.values

    @property
    def slot_total(self) -> float:
        """The number of neighbour slots that all rows can fill, which is the largest valid k."""
        return self.rows.active_count if self.weights is None else self.weights.slot_total

    def to_dict(self) -> State:
        return {
            "options": self.options._asdict(),
            "space": self.space.to_dict(),
            "rows": self.rows.to_dict(),
            "targets": None if self.targets is None else dump_targets(self.targets),
            "sample_weight": self.sample_weight,
            "slot_counts": None if self.weights is None else self.weights.slot_counts,
            "row_labels": self.row_labels,
        }

    @classmethod
    def from_dict(cls, state: State) -> Self:
        space = FeatureSpace.from_dict(state["space"])
        rows = TrainingRows.from_dict(state["rows"], space.metric)
        targets: Any = state["targets"] and load_targets(state["targets"])
        values = state["sample_weight"]
        weights = None if values is None else SampleWeights.create(values, state["slot_counts"])
        return cls(DistanceOptions(**state["options"]), space, rows, targets, weights, state["row_labels"])


@dataclasses.dataclass(frozen=True, eq=False)
class NeighborsState[TargetsT: Targets | None](FittedState):
    """The fitted state of a neighbour estimator. Classifiers extend it."""

    training: TrainingSet[TargetsT]

    def to_dict(self) -> State:
        return {"training": self.training.to_dict()}

    @classmethod
    def from_dict(cls, state: State) -> Self:
        return cls(TrainingSet.from_dict(state["training"]))


def create_sample_weights(sample_weight: ArrayLike | None, row_count: int) -> SampleWeights | None:
    values = validate_sample_weight(sample_weight, row_count)
    return None if values is None else SampleWeights.from_values(values)


def _check_target_count(row_count: int, targets: Targets | None) -> None:
    if targets is not None and len(targets) != row_count:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {row_count} rows in total, "
            f"and y has {len(targets)}."
        )


def _get_active_rows(
    row_count: int, targets: Targets | None, weights: SampleWeights | None
) -> IndexArray | None:
    """Return the indices of the rows whose weight is positive, or None if that is all rows."""
    _check_target_count(row_count, targets)
    if weights is None or weights.values.all():
        return None
    if not weights.values.any():
        raise ValueError(
            "Sample weights must contain at least one non-zero number, but sample_weight is all 0."
        )
    return np.flatnonzero(weights.values)


def _concatenate_row_labels(
    old: Array | None, old_count: int, new: Array | None, new_count: int
) -> Array | None:
    """Label rows by their index where only the other part has labels."""
    if old is None and new is None:
        return None
    old = np.arange(old_count) if old is None else old
    new = np.arange(old_count, old_count + new_count) if new is None else new
    if old.dtype == new.dtype:
        return np.concatenate([old, new])
    return to_object_array([*old, *new])  # a common dtype would convert dates to numbers
