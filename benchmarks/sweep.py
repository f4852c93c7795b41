"""Compare algorithm="auto" with each forced strategy and with other libraries on random search problems."""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import results, synthetic
from benchmarks.datasets import Dataset, DatasetSpec, TableGenerator
from benchmarks.distortions import DISTORTIONS
from benchmarks.implementations import wrap_classifier
from benchmarks.machine import describe_machine
from benchmarks.results import Result, SweepRecord, find_fastest, format_result, get_seconds
from benchmarks.runner import BenchmarkRunner
from benchmarks.search_task import STRATEGIES, SearchTask
from benchmarks.validation.predictions import ReferenceModel
from benchmarks.workloads.base import Workload, create_search_workload

GENERATORS: frozendict[str, TableGenerator] = frozendict(
    uniform=synthetic.make_uniform,
    clustered=synthetic.make_clustered,
    low_rank=synthetic.make_low_rank,
    heavy_tails=synthetic.make_heavy_tailed,
)
REAL_DATASETS = ("fashion-mnist", "cities", "covtype", "diamonds", "embeddings", "letter", "lidar", "yeast")
REAL_DATASET_PROBABILITY = 1 / 3
DISTORTION_PROBABILITY = 0.7  # for a float dtype
# The classifier is compared with the baselines' search alone, and only under the Euclidean metric.
INTERFACE_PROBABILITIES = frozendict(index=0.5, estimator=0.3, classifier=0.2)
DTYPE_PROBABILITIES = frozendict(float32=0.45, float64=0.4, uint8=0.1, int16=0.05)
METRIC_PROBABILITIES = frozendict(euclidean=0.6, cosine=0.2, manhattan=0.12, chebyshev=0.04, minkowski=0.04)
# The bounds of the log-uniform distribution of (rows, columns, queries, k).
MIN_SHAPE = (1e3, 1, 1, 1)
MAX_SHAPE = (2e6, 1024, 1e5, 1e3)
# A larger case would use most of the time budget. The scan limit applies above MAX_LOW_DIMENSION columns.
MAX_ELEMENT_COUNT = 6e7
MAX_NEIGHBOR_COUNT = 1.5e7
MAX_SCAN_OPERATIONS = 1e11
MAX_LOW_DIMENSION = 8
MIN_QUERIES_TO_INCLUDE_FIT = 1000
SPARSE_METRICS = ("euclidean", "cosine", "manhattan")
CLASS_COUNT = 7
# The targets for "auto". Regret is its time divided by that of the fastest forced strategy. The speedup
# target applies only if the fastest baseline takes longer than MIN_BASELINE_SECONDS.
MAX_REGRET = 1.25
MIN_SPEEDUP = 2
MIN_BASELINE_SECONDS = 0.01


class SweepCase(NamedTuple):
    workload: Workload
    task: SearchTask
    dataset: Dataset


def sample_key(rng: np.random.Generator, probabilities: Mapping[str, float]) -> str:
    return str(rng.choice(list(probabilities), p=list(probabilities.values())))


def sample_case(seed: int, case_index: int, data_directory: Path | None) -> SweepCase:
    """Sample until a case is feasible. Each (`seed`, `case_index`) has its own stream, so it can be rerun."""
    rng = np.random.default_rng([seed, case_index])
    while True:
        shape = np.exp(rng.uniform(np.log(MIN_SHAPE), np.log(MAX_SHAPE))).round()
        row_count, column_count, query_count, k = map(int, shape)
        if rng.random() < REAL_DATASET_PROBABILITY:
            source_name = str(rng.choice(REAL_DATASETS))
        else:
            source_name = list(GENERATORS)[rng.integers(len(GENERATORS))]
        dtype, metric = sample_key(rng, DTYPE_PROBABILITIES), sample_key(rng, METRIC_PROBABILITIES)
        distortion, interface = sample_distortion(rng, dtype), sample_key(rng, INTERFACE_PROBABILITIES)
        if distortion == "missing_values":
            metric = "nan_euclidean"
        is_degenerate = (metric == "cosine" and column_count == 1) or (
            distortion == "sparse" and metric not in SPARSE_METRICS
        )
        if is_degenerate or row_count * column_count > MAX_ELEMENT_COUNT:
            continue
        source = GENERATORS.get(source_name, source_name)
        spec = DatasetSpec(
            source,
            row_count,
            column_count,
            query_count,
            dtype,
            DISTORTIONS.get(distortion),
            int(rng.integers(2**31)),
        )
        try:
            dataset = spec.create_dataset(data_directory)
        except FileNotFoundError:
            continue
        # A real dataset determines the column count, and can have fewer rows than requested.
        (row_count, column_count), query_count = dataset.X.shape, dataset.Q.shape[0]
        if not is_feasible(row_count, column_count, query_count, k):
            continue
        task = SearchTask(k, metric, p=3 if metric == "minkowski" else 2)
        if interface == "classifier" and (metric != "euclidean" or distortion == "sparse"):
            interface = "estimator"
        name = f"#{case_index} {interface} {source_name} {distortion} {dtype} {metric}"
        name += f" n={row_count} d={column_count} queries={query_count} k={k}"
        workload = create_search_workload(name, replace(spec, column_count=column_count), task, MIN_SPEEDUP)
        workload = replace(workload, include_fit=query_count >= MIN_QUERIES_TO_INCLUDE_FIT)
        if distortion == "sparse":
            workload = replace(workload, baselines={"scikit-learn": task.fit_sklearn})
        return select_interface(SweepCase(workload, task, dataset), interface)


def sample_distortion(rng: np.random.Generator, dtype: str) -> str:
    is_distorted = "float" in dtype and rng.random() < DISTORTION_PROBABILITY
    return str(rng.choice(list(DISTORTIONS))) if is_distorted else "clean"


def select_interface(case: SweepCase, interface: str) -> SweepCase:
    """`case` uses `NearestNeighbors`. Only a search can be compared with the forced strategies."""
    workload, task, dataset = case
    if interface == "index":
        return case._replace(workload=replace(workload, knnfast=task.fit_index))
    if interface == "estimator":
        return case
    workload = replace(
        workload,
        knnfast=wrap_classifier(n_neighbors=task.k),
        validator_factory=ReferenceModel(k=task.k).create_class_validators,
        validate_baselines=False,
    )
    return SweepCase(workload, task, dataset._replace(y=np.arange(dataset.X.shape[0]) % CLASS_COUNT))


def is_feasible(row_count: int, column_count: int, query_count: int, k: int) -> bool:
    return (
        row_count >= MIN_SHAPE[0]
        and query_count * k <= MAX_NEIGHBOR_COUNT
        and (
            column_count <= MAX_LOW_DIMENSION or row_count * column_count * query_count <= MAX_SCAN_OPERATIONS
        )
    )


def benchmark_case(runner: BenchmarkRunner, case: SweepCase, skipped_group: str | None) -> SweepRecord:
    runner.load_workload(case.workload, case.dataset)
    strategies = {str(name): partial(case.task.fit_index, strategy=name) for name in STRATEGIES}
    return {
        "name": case.workload.name,
        "knnfast": runner.measure_knnfast(),
        "strategies": {}
        if skipped_group == "strategies" or not case.workload.validate_baselines
        else runner.measure_baselines(strategies),
        "baselines": {} if skipped_group == "peers" else runner.measure_baselines(case.workload.baselines),
    }


def compute_relative_time(result: Result, alternatives: Mapping[str, Result]) -> float:
    """Return the time of `result` divided by that of the fastest alternative, or NaN if none finished."""
    fastest = find_fastest(alternatives)
    return get_seconds(result) / get_seconds(alternatives[fastest]) if fastest else math.nan


def has_failure(record: SweepRecord) -> bool:
    """Return True if "auto" failed or a forced strategy was incorrect. A forced strategy may time out."""
    return results.has_failed(record["knnfast"]) or any(
        result.get("incorrect_count") for result in record["strategies"].values()
    )


def compute_target_ratio(record: SweepRecord) -> float:
    """Return the time of "auto" divided by the longest time that meets both targets, or inf on a failure."""
    if has_failure(record):
        return math.inf
    regret_ratio = compute_relative_time(record["knnfast"], record["strategies"]) / MAX_REGRET
    if results.get_min_seconds(record["baselines"]) <= MIN_BASELINE_SECONDS:
        return regret_ratio
    return np.fmax(regret_ratio, MIN_SPEEDUP * compute_relative_time(record["knnfast"], record["baselines"]))


def print_record(record: SweepRecord) -> None:
    auto_result, baselines = record["knnfast"], record["baselines"]
    regret = compute_relative_time(auto_result, record["strategies"])
    speedup = 1 / compute_relative_time(auto_result, baselines)
    status = "FAILED" if has_failure(record) else "SLOW" if compute_target_ratio(record) > 1 else "ok"
    print(f"{status:6} regret {regret:5.2f}  speedup {speedup:6.2f}  {record['name']}")
    auto_name = f"auto ({auto_result['profile']['strategy']})" if "profile" in auto_result else "auto"
    printed_results = {auto_name: auto_result, **record["strategies"]}
    if fastest := find_fastest(baselines):
        printed_results[fastest] = baselines[fastest]
    print(f"       {'; '.join(itertools.starmap(format_result, printed_results.items()))}", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of real datasets")
    parser.add_argument("--seed", type=int, default=0, help="seed of the sequence of cases")
    parser.add_argument("--budget", type=float, default=300, help="seconds after which no new case starts")
    parser.add_argument("--draws", type=int, nargs="+", help="run only the cases with these indices")
    parser.add_argument(
        "--skip", choices=["peers", "strategies"], help="omit the other libraries or the forced strategies"
    )
    parser.add_argument("--json", type=Path, help="output file, rewritten after each case")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    machine = describe_machine()
    deadline = time.monotonic() + options.budget

    records = []
    with closing(BenchmarkRunner(time_budget=0.4, timeout=30)) as runner:
        for case_index in options.draws or itertools.count():
            if time.monotonic() > deadline:
                break
            record = benchmark_case(runner, sample_case(options.seed, case_index, options.data), options.skip)
            records.append(record)
            print_record(record)
            if options.json:
                results.write_results(options.json, machine, records)
    slow_records = [record for record in records if compute_target_ratio(record) > 1]
    print(f"\n{len(slow_records)} of {len(records)} cases failed or are below target, worst first:")
    for record in sorted(slow_records, key=compute_target_ratio, reverse=True):
        print_record(record)
    return 1 if any(map(has_failure, records)) else 0


if __name__ == "__main__":
    sys.exit(main())
