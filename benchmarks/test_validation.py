"""Tests that the validators reject incorrect outputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.search_task import SearchTask
from benchmarks.validation.outputs import QueryOutput, extract_query_output
from benchmarks.validation.searches import create_neighbor_validator
from benchmarks.workloads import ALL_GROUPS, Workload, select_workloads

ROW_COUNT = 1000
# The validators do not read these components: the first selects the query, and the others depend on a sample.
UNVALIDATED_COMPONENTS = (
    "query",
    "n_sampled",
    "distance_ratio",
    "dominant_features",
    "weak_features",
    "class_imbalance",
    "contradicted_rows",
    "contradicted_share",
)


def select_one_workload_per_validator() -> list[Workload]:
    """Return the first synthetic workload for each function that creates validators."""
    workloads: dict[str, Workload] = {}
    for workload in select_workloads(ALL_GROUPS):
        if not isinstance(workload.dataset_spec.source, str):
            factory = workload.validator_factory
            workloads.setdefault(
                (factory.func if isinstance(factory, partial) else factory).__name__, workload
            )
    return list(workloads.values())


def iter_corrupted_outputs(output: QueryOutput) -> Iterator[QueryOutput]:
    """Yield copies of `output` in which one element of one component is changed, or is missing."""
    for name, component in output.items():
        if name in UNVALIDATED_COMPONENTS:
            continue
        if component.size:
            changed = component.copy()
            if component.dtype.kind == "f":
                changed.flat[0] += 1e-5 * (1 + abs(changed.flat[0]))
            else:
                changed.flat[0] = changed.flat[0] + 1 if component.dtype.kind in "iu" else "x"
            yield {**output, name: changed}
        yield {**output, name: component.ravel()[1:] if component.size else np.zeros(1, component.dtype)}


@pytest.mark.parametrize("workload", select_one_workload_per_validator(), ids=lambda workload: workload.name)
def test_validators_reject_corrupted_outputs(workload: Workload) -> None:
    spec = workload.dataset_spec
    dataset = replace(spec, row_count=min(spec.row_count, ROW_COUNT)).create_dataset(None, "tiny")
    output = workload.knnfast(dataset)(dataset.Q)
    query_indices = workload.select_validated_queries(dataset)
    for query_index, is_correct in zip(query_indices, workload.create_validators(dataset), strict=True):
        query_output = extract_query_output(output, query_index)
        assert is_correct(query_output)
        assert set(map(is_correct, iter_corrupted_outputs(query_output))) == {False}


@pytest.mark.parametrize(
    ("indices", "expected"),
    [([0, 1], True), ([2, 0], True), ([0, 3], False), ([0, 0], False), ([0, -2], False), ([0], False)],
)
def test_validator_accepts_only_nearest_rows_in_any_tie_order(indices: list[int], expected: bool) -> None:
    is_correct = create_neighbor_validator(SearchTask(k=2), np.array([1.0, 2.0, 2.0, 2.001]))
    assert is_correct({"values": np.array(indices)}) is expected


def test_validator_rejects_unsorted_nearest_neighbors() -> None:
    distances, output = (
        np.array([1.0, 2.0, 3.0]),
        {"indices": np.array([1, 0]), "values": np.array([2.0, 1.0])},
    )
    assert not create_neighbor_validator(SearchTask(k=2), distances)(output)
    assert create_neighbor_validator(SearchTask(radius=2), distances)(output)


def test_workload_without_validators_raises() -> None:
    [workload] = select_workloads(ALL_GROUPS, "call/vote")
    with pytest.raises(TypeError, match="required keyword-only argument: 'validator_factory'"):
        Workload(workload.name, workload.dataset_spec, workload.knnfast)  # type: ignore[call-arg]
    with pytest.raises(TypeError, match="'call/vote' needs a validator_factory"):
        replace(workload, validator_factory=None)  # type: ignore[arg-type]
    workload = replace(workload, validator_factory=lambda dataset, query_indices: [])
    with pytest.raises(ValueError, match="'call/vote' has 0 validators"):
        workload.create_validators(workload.dataset_spec.create_dataset(None, "tiny"))
