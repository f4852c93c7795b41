"""Print the share of each workload's time that knnfast spends outside its parallel loops."""

import argparse
import time
from pathlib import Path

from benchmarks.datasets import SIZE_LIMITS, Dataset
from benchmarks.implementations import Implementation
from benchmarks.measurement import warm_up
from benchmarks.workloads import ALL_GROUPS, select_workloads
from knnfast._core.threads import limit_threads
from knnfast._kernels import runtime


def measure_serial_seconds(implementation: Implementation, dataset: Dataset) -> float:
    """Fit and query once, and return the time during which no team of threads was running."""
    start_time, start_team_seconds = time.perf_counter(), runtime.get_team_seconds()
    output = implementation(dataset)(dataset.Q)
    elapsed_seconds = time.perf_counter() - start_time
    del output  # freeing it is not part of the call
    return elapsed_seconds - (runtime.get_team_seconds() - start_team_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of real datasets")
    parser.add_argument("--size", choices=SIZE_LIMITS, default="full", help="limit on the dataset sizes")
    parser.add_argument(
        "--only", default="^(approximate|large)/", help="regular expression that selects workloads by name"
    )
    options = parser.parse_args()
    for workload in select_workloads(ALL_GROUPS, options.only):
        try:
            dataset = workload.dataset_spec.create_dataset(options.data, options.size)
        except FileNotFoundError as error:
            print(f"{workload.name:38} skipped: {error}")
            continue
        warm_up(workload.knnfast, dataset)
        with limit_threads(1):
            one_thread_seconds = measure_serial_seconds(workload.knnfast, dataset)
        serial_seconds = measure_serial_seconds(workload.knnfast, dataset)
        print(
            f"{workload.name:38} one thread {one_thread_seconds:7.2f} s, serial part {serial_seconds:6.3f} s "
            f"({serial_seconds / one_thread_seconds:.1%})"
        )


if __name__ == "__main__":
    main()
