"""Timing of one implementation. Functions that take a `dataset_path` run in a worker process."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.datasets import Dataset, read_dataset
from benchmarks.implementations import Implementation, QueryFunction
from benchmarks.results import Result
from benchmarks.validation.outputs import QueryOutput, extract_query_output
from knnfast.bench._timing import iter_runs, time_call

WARM_UP_ROW_COUNT = 1000
WARM_UP_QUERY_COUNT = 64
MIN_RUN_COUNT = 3
# An estimate times batches of growing size until one is slow enough to extrapolate from. The first batch has
# a higher threshold, because a single time cannot separate the cost per call from the cost per query.
FIRST_BATCH_SIZE = 64
FIRST_BATCH_STOP_SECONDS = 0.5
BATCH_STOP_SECONDS = 0.15
MIN_SAMPLE_SECONDS = 0.04

# The output for each validated query.
type QueryOutputs = list[QueryOutput]


def warm_up(implementation: Implementation, dataset: Dataset, row_count: int = WARM_UP_ROW_COUNT) -> None:
    """Run on a small subset, so that imports and thread start-up are not measured."""
    y = None if dataset.y is None else dataset.y[:row_count]
    subset = Dataset(dataset.X[:row_count], dataset.Q[:WARM_UP_QUERY_COUNT], y)
    implementation(subset)(subset.Q)


def fit_eagerly(implementation: Implementation, dataset: Dataset) -> QueryFunction:
    """Fit and run one query, which triggers any construction that is deferred until the first query."""
    query = implementation(dataset)
    query(dataset.Q[:1])
    return query


def prepare_call(implementation: Implementation, dataset: Dataset, include_fit: bool) -> Callable[[], object]:
    """Return the call to time: the fit and the queries, or only the queries."""
    if include_fit:
        return lambda: implementation(dataset)(dataset.Q)
    return partial(fit_eagerly(implementation, dataset), dataset.Q)


def measure_best_time(
    implementation: Implementation,
    dataset_path: Path,
    include_fit: bool,
    validated_indices: np.ndarray,
    time_budget: float,
    abort_seconds: float,
) -> tuple[Result, QueryOutputs]:
    """Return the minimum time of repeated runs.

    There are `MIN_RUN_COUNT` runs unless they exceed `time_budget` seconds, and more until an eighth of
    `time_budget` is used. A first run that takes over `abort_seconds` is not repeated.
    """
    dataset = read_dataset(dataset_path)
    warm_up(implementation, dataset)
    call = prepare_call(implementation, dataset, include_fit)
    times: list[float] = []
    for _ in iter_runs(time_budget / 8, MIN_RUN_COUNT, time_budget):
        seconds, output = time_call(call)
        times.append(seconds)
        if min(times) > abort_seconds:
            break
    outputs = [extract_query_output(output, index) for index in validated_indices]
    result: Result = {"seconds": min(times), "run_count": len(times)}
    if not include_fit:
        result["first_seconds"] = times[0]  # it pays for any rebuild that the queries trigger
    return result, outputs


def estimate_time(
    implementation: Implementation, dataset_path: Path, include_fit: bool, validated_indices: np.ndarray
) -> tuple[Result, QueryOutputs]:
    """Extrapolate the time for all queries linearly from the last two of a series of growing batches."""
    dataset = read_dataset(dataset_path)
    warm_up(implementation, dataset)
    fit_seconds, query = time_call(fit_eagerly, implementation, dataset)
    query_count = dataset.Q.shape[0]
    batch_size, seconds = 0, 0.0
    while True:
        previous_size, previous_seconds = batch_size, seconds
        batch_size = min(query_count, max(FIRST_BATCH_SIZE, 4 * batch_size))
        seconds, output = time_call(query, dataset.Q[:batch_size])
        stop_seconds = BATCH_STOP_SECONDS if previous_size else FIRST_BATCH_STOP_SECONDS
        if batch_size == query_count or seconds >= stop_seconds:
            break
    seconds_per_query = max(0, seconds - previous_seconds) / (batch_size - previous_size)
    seconds += seconds_per_query * (query_count - batch_size)
    outputs = [extract_query_output(output, index) for index in validated_indices if index < batch_size]
    return {"seconds": fit_seconds + seconds if include_fit else seconds}, outputs


def sample_times(implementation: Implementation, dataset_path: Path, include_fit: bool) -> dict[str, float]:
    """Return the minimum wall time and the mean CPU time of one or more runs with warm caches."""
    call = prepare_call(implementation, read_dataset(dataset_path), include_fit)
    call()
    cpu_start = time.process_time()
    wall_times = [time_call(call)[0] for _ in iter_runs(MIN_SAMPLE_SECONDS)]
    return {"wall_time": min(wall_times), "cpu_time": (time.process_time() - cpu_start) / len(wall_times)}
