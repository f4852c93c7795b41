"""Benchmark knnfast against other libraries, validate all results, and print each speedup and its target."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
lazy from scipy import sparse

from benchmarks import results
from benchmarks.datasets import SIZE_LIMITS, Dataset
from benchmarks.machine import describe_machine
from benchmarks.results import Machine, RaceRecord, find_fastest, format_result, get_seconds, has_failed
from benchmarks.runner import BenchmarkRunner
from benchmarks.workloads import RACE_GROUPS, Workload, select_workloads

TIMEOUT_SECONDS = 300


def get_target_speedup(workload: Workload, isa: str) -> float | None:
    """Scale the workload's target to the instruction set `isa`.

    Most targets assume AVX-512 VNNI, which has twice the throughput of AVX2 and NEON.
    """
    target = workload.target_speedup
    if target is None or isa == "avx512" or workload.has_knnfast_baseline:
        return target
    if isa == "portable":
        return None
    return (
        target
        if workload.name.startswith(("approximate/", "hard/", "feature/"))
        else max(target / 2, min(target, 1.5))
    )


def compute_memory_limits(dataset: Dataset, thread_count: int) -> dict[str, float]:
    """Return the limits in MB that docs/benchmarking.md states for a dense dataset."""
    X, y = np.asarray(dataset.X), dataset.y
    index_bytes = X.nbytes * (1.5 if X.itemsize >= 4 else 2.25) + 64 * len(X)
    target_bytes = 0 if y is None else np.asarray(y.data if isinstance(y, sparse.csr_matrix) else y).nbytes
    return {"fitted_mb": (index_bytes + target_bytes) / 1e6 + 8, "working_mb": 64 + 16 * thread_count}


def get_shape(record: RaceRecord) -> tuple[int, int, int]:
    return record["row_count"], record["column_count"], record["query_count"]


def benchmark_workload(
    runner: BenchmarkRunner,
    workload: Workload,
    dataset: Dataset,
    machine: Machine,
    previous_records: Mapping[str, RaceRecord],
    max_approximate_seconds: float | None = None,
) -> RaceRecord:
    """Measure one workload. Baseline times are reused from `previous_records` where the shapes match."""
    (row_count, column_count), query_count = dataset.X.shape, dataset.Q.shape[0]
    runner.load_workload(workload, dataset)
    knnfast_result = runner.measure_knnfast()
    previous = previous_records.get(workload.shares_baselines_with or workload.name)
    shape = (row_count, column_count, query_count)
    if previous and get_shape(previous) == shape and not workload.has_knnfast_baseline:
        baselines = previous["baselines"]
    elif workload.approximate_baselines:
        baselines = runner.measure_approximate_baselines(
            workload.approximate_baselines, max_approximate_seconds
        )
    else:
        baselines = runner.measure_baselines(workload.baselines)
    speedup = None
    if (fastest := find_fastest(baselines)) and "seconds" in knnfast_result:
        speedup = get_seconds(baselines[fastest]) / get_seconds(knnfast_result)
    return {
        "name": workload.name,
        "row_count": row_count,
        "column_count": column_count,
        "query_count": query_count,
        "knnfast": knnfast_result,
        "baselines": baselines,
        "speedup": speedup,
        "target_speedup": get_target_speedup(workload, machine["isa"]),
        "memory_limits": compute_memory_limits(dataset, machine["threads"]) if workload.check_memory else {},
    }


def list_problems(record: RaceRecord) -> list[str]:
    """Describe a failure, or else each exceeded memory limit and a speedup below the target."""
    if has_failed(record["knnfast"]):
        return ["FAILED"]
    profile = record["knnfast"]["profile"]
    usage = {"fitted_mb": profile["fitted_mb"], "working_mb": profile["working_mb"]}
    limits = record["memory_limits"]
    problems = [f"{key} above {limit:.0f}" for key, limit in limits.items() if usage[key] > limit]
    if record["target_speedup"] and (record["speedup"] or 0) < record["target_speedup"]:
        problems.append("below target")
    return problems


def print_record(record: RaceRecord) -> None:
    speedup = f"{record['speedup']:.2f}×" if record["speedup"] else "–"
    target = f"target {record['target_speedup']:g}" if record["target_speedup"] else "no target"
    status = ", ".join(list_problems(record)) or "ok"
    shape = "{:,} × {:,}, {:,} queries".format(*get_shape(record))
    print(f"{record['name']:38} {speedup:>8}  {target:11} {status:13} {shape}")

    details = [format_result("knnfast", record["knnfast"])]
    if profile := record["knnfast"].get("profile"):
        if profile["strategy"]:
            details.append(f"{profile['strategy']}, {profile['exact_distances']:,} exact distances")
        details.append(f"{profile['fitted_mb']:.0f} MB fitted, {profile['working_mb']:.0f} MB working")
    print(f"    {'; '.join(details)}", flush=True)
    if baselines := record["baselines"]:
        names = sorted(baselines, key=lambda name: get_seconds(baselines[name]))
        print(f"    {'; '.join(format_result(name, baselines[name]) for name in names)}", flush=True)


def parse_interpreter(argument: str) -> tuple[str, Path]:
    name, _, path = argument.partition("=")
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"expected NAME=PATH, where PATH is a file, got {argument!r}")
    return name, Path(path)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that `run_workloads` reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="directory of real datasets")
    parser.add_argument("--json", type=Path, help="output file, rewritten after each workload")
    parser.add_argument(
        "--peers-from", type=Path, nargs="+", default=[], help="reuse the baseline times in these JSON files"
    )
    parser.add_argument("--size", choices=SIZE_LIMITS, default="full", help="limit on the dataset sizes")
    parser.add_argument(
        "--effort", type=float, default=3, help="time budget in seconds for repeating each measurement"
    )
    parser.add_argument(
        "--peer-python",
        type=parse_interpreter,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="run the baselines of the library NAME with the Python executable PATH; can be repeated",
    )
    return parser


def run_workloads(
    workloads: Iterable[Workload], options: argparse.Namespace, max_approximate_seconds: float | None = None
) -> int:
    """Measure, print and save each workload, and return the exit status."""
    interpreters = dict(options.peer_python)
    machine = describe_machine(interpreters.values())
    previous_records = results.read_race_records(options.peers_from)
    print(f"{results.format_hardware(machine)}. ~ marks a time extrapolated from a subset of the queries.")

    records = []
    with closing(BenchmarkRunner(options.effort, TIMEOUT_SECONDS, interpreters)) as runner:
        for workload in workloads:
            try:
                dataset = workload.dataset_spec.create_dataset(options.data, options.size)
            except FileNotFoundError as error:
                print(f"{workload.name:38} skipped: {error}")
                continue
            record = benchmark_workload(
                runner, workload, dataset, machine, previous_records, max_approximate_seconds
            )
            previous_records[workload.name] = record
            records.append(record)
            print_record(record)
            if options.json:
                results.write_results(options.json, machine, records)
    problems = {record["name"]: list_problems(record) for record in records}
    lines = [f"{name}: {', '.join(descriptions)}" for name, descriptions in problems.items() if descriptions]
    print(
        f"{len(records) - len(lines)} of {len(records)} workloads meet their targets.", *lines, sep="\n    "
    )
    return 1 if any(has_failed(record["knnfast"]) for record in records) else 0


def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("--only", default="", help="regular expression that selects workloads by name")
    options = parser.parse_args()
    return run_workloads(select_workloads(RACE_GROUPS, options.only), options)


if __name__ == "__main__":
    sys.exit(main())
