"""Compare the working tree with a git revision. Exit with status 1 on a regression or a changed output."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal
from unittest import mock

from benchmarks.datasets import SIZE_LIMITS, write_dataset
from benchmarks.fingerprints import Fingerprint, find_first_difference, fingerprint_implementation
from benchmarks.measurement import sample_times
from benchmarks.profiling import get_package_directory, profile_from_file
from benchmarks.results import Profile
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import ALL_GROUPS, Workload, select_workloads
from knnfast.bench._comparison import Change, compare_counts, compare_times, estimate_median, needs_retest

REPOSITORY_ROOT = Path(__file__).parents[1]
# CPU time is insensitive to other processes. Wall time reveals blocking and lost parallelism.
CLOCKS = ("wall_time", "cpu_time")
COUNTERS: tuple[Literal["exact_distances", "peak_mb"], ...] = ("exact_distances", "peak_mb")
MAX_TIME_RATIO = 1.1
PAIRS_PER_ROUND = 10
MAX_ROUND_COUNT = 5
# Idle threads that spin would count as CPU time.
WORKER_ENVIRONMENT = frozendict(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")


def run_git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=REPOSITORY_ROOT, text=True)


def build_revision(revision: str | None, build_directory: Path) -> Path:
    """Build a clean copy of `revision`, or of the working tree if it is None. Return the import directory."""
    source_directory, import_directory = build_directory / "source", build_directory / "site"
    source_directory.mkdir(parents=True)
    if revision:
        archive_path = build_directory / "source.tar"
        run_git("archive", f"--output={archive_path}", revision)
        shutil.unpack_archive(archive_path, source_directory)
    else:
        for name in run_git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
            if (REPOSITORY_ROOT / name).is_file():
                (source_directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(REPOSITORY_ROOT / name, source_directory / name)
    print(f"Building {revision or 'the working tree'}", flush=True)
    pip_install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip_install, "--target", import_directory, source_directory], check=True)
    return import_directory


def compare_paired_times(ratios: Sequence[float]) -> Change:
    return compare_times(*estimate_median(ratios), MAX_TIME_RATIO)


def measure_time_changes(
    workload: Workload, dataset_path: Path, old: Worker, new: Worker
) -> dict[str, Change]:
    """Return, for each clock, the median new/old time ratio of pairs of consecutive samples.

    While a slowdown is suspected but not significant, further rounds run in new processes, because the memory
    layout of one process can make it consistently slower.
    """
    arguments = (workload.knnfast, dataset_path, workload.include_fit)
    ratios: dict[str, list[float]] = {clock: [] for clock in CLOCKS}
    for round_index in range(MAX_ROUND_COUNT):
        for order in [(old, new), (new, old)] * (PAIRS_PER_ROUND // 2):
            times = {worker: worker.call(sample_times, *arguments) for worker in order}
            for clock in CLOCKS:
                ratios[clock].append(times[new][clock] / times[old][clock])
        changes = {clock: compare_paired_times(ratios[clock]) for clock in CLOCKS}
        is_suspected = any(needs_retest(change, MAX_TIME_RATIO) for change in changes.values())
        is_confirmed = round_index > 0 and any(change.is_regression for change in changes.values())
        if is_confirmed or not is_suspected:
            break
        old.close()
        new.close()
    return changes


def inspect_build(workload: Workload, dataset_path: Path, worker: Worker) -> tuple[Profile, Fingerprint]:
    return (
        worker.call(profile_from_file, workload.knnfast, dataset_path),
        worker.call(fingerprint_implementation, workload.knnfast, dataset_path),
    )


def compare_workload(workload: Workload, dataset_path: Path, old: Worker, new: Worker, timing: bool) -> bool:
    """Print the table row of one workload, and return True if the new build passes."""
    try:
        new_profile, new_fingerprint = inspect_build(workload, dataset_path, new)
    except WorkerError as error:
        print_row(workload.name, [], f"FAILED in the new build: {error}")
        return False
    try:
        old_profile, old_fingerprint = inspect_build(workload, dataset_path, old)
    except WorkerError as error:
        # The workload may use a feature that the old build lacks.
        print_row(workload.name, [], f"skipped, fails in the old build: {error}")
        return True

    changes = measure_time_changes(workload, dataset_path, old, new) if timing else {}
    changes |= {key: compare_counts(old_profile[key], new_profile[key]) for key in COUNTERS}
    regressions = [name for name, change in changes.items() if change.is_regression]
    difference = find_first_difference(old_fingerprint, new_fingerprint)

    cells = [f"{change.ratio:.2f}" for change in changes.values()]
    cells.append("CHANGED" if difference else "identical")
    print_row(workload.name, cells, f"REGRESSION: {', '.join(regressions)}" if regressions else "")
    if difference:
        print(f"    {difference}", flush=True)
    return not (regressions or difference)


def print_row(name: str, cells: Sequence[str], note: str = "") -> None:
    print(" ".join([f"{name:40}", *(f"{cell:>15}" for cell in cells), note]).rstrip(), flush=True)


def compare_builds(
    old_directory: Path,
    new_directory: Path,
    *,
    pattern: str = "",
    size: str = "small",
    data_directory: Path | None = None,
    timing: bool = True,
) -> list[str]:
    """Print a comparison of two builds, and return the names of the workloads that the new build fails.

    `old_directory` and `new_directory` each contain a compiled `knnfast` package. The workloads whose names
    match the regular expression `pattern` are run. `timing=False` compares only outputs and counters.
    """
    workloads = select_workloads(ALL_GROUPS, pattern)
    failed_names = []
    with (
        mock.patch.dict(os.environ, WORKER_ENVIRONMENT),
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(Worker(old_directory)) as old,
        closing(Worker(new_directory)) as new,
    ):
        # If both workers fell back on an installed knnfast, every comparison would pass.
        for worker, directory in [(old, old_directory), (new, new_directory)]:
            if not (actual := worker.call(get_package_directory)).parent.samefile(directory):
                raise ValueError(f"knnfast was imported from {actual}, not from {directory}.")
        dataset_path = Path(temporary_directory, "dataset.pickle")
        print_row("Workload (ratios are new / old)", [*(CLOCKS if timing else ()), *COUNTERS, "output"])
        for workload in workloads:
            try:
                write_dataset(workload.dataset_spec.create_dataset(data_directory, size), dataset_path)
            except FileNotFoundError as error:
                print_row(workload.name, [], f"skipped: {error}")
                continue
            if not compare_workload(workload, dataset_path, old, new, timing):
                failed_names.append(workload.name)
    print(f"Failed workloads: {len(failed_names)}", *failed_names, sep="\n    ")
    return failed_names


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="HEAD", help="the old build (default: HEAD)")
    parser.add_argument("--data", type=Path, help="directory of real datasets")
    parser.add_argument("--only", default="", help="regular expression that selects workloads by name")
    parser.add_argument("--size", choices=SIZE_LIMITS, default="small", help="limit on the dataset sizes")
    parser.add_argument(
        "--no-timing", action="store_true", help="compare only outputs, exact-distance counts and memory"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as build_directory:
        failed_names = compare_builds(
            build_revision(options.revision, Path(build_directory, "old")),
            build_revision(None, Path(build_directory, "new")),
            pattern=options.only,
            size=options.size,
            data_directory=options.data,
            timing=not options.no_timing,
        )
    return 1 if failed_names else 0


if __name__ == "__main__":
    sys.exit(main())
