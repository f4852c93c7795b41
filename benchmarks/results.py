"""The result records of a benchmark run, and the JSON file that stores them."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import TypedDict

BASELINE_PACKAGES = (
    "faiss-cpu",
    "flannrust",
    "napf",
    "numpy",
    "pykdtree",
    "pynndescent",
    "scikit-learn",
    "scikit-learn-intelex",
    "sparse-dot-topn",
    "scipy",
)
# The recall that an approximate baseline must reach for its time to count.
MIN_RECALL = 0.99
ROW_SCALING_PREFIX = "row-scaling/"


class Machine(TypedDict):
    version: str
    isa: str
    threads: int
    cpu: str
    baseline_versions: list[str]


class Profile(TypedDict):
    """Memory use and search counters. docs/benchmarking.md defines the keys."""

    fitted_mb: float
    working_mb: float
    peak_mb: float
    strategy: str
    exact_distances: int


class Result(TypedDict, total=False):
    """The measurement of one implementation on one workload."""

    error: str  # if present, the only key
    seconds: float
    first_seconds: float  # of the first run, if all runs share one fitted model
    run_count: int  # absent if `seconds` is an estimate
    validated_count: int
    incorrect_count: int
    profile: Profile  # only for knnfast
    recall: float  # only for an approximate baseline, like the following keys
    setting: str
    is_abandoned: bool  # present if no setting reached MIN_RECALL in time; `seconds` is then a lower bound


class RaceRecord(TypedDict):
    """The results of `benchmarks.race` for one workload."""

    name: str
    row_count: int
    column_count: int
    query_count: int
    knnfast: Result
    baselines: dict[str, Result]
    speedup: float | None
    target_speedup: float | None
    memory_limits: dict[str, float]


class SweepRecord(TypedDict):
    """The results of `benchmarks.sweep` for one case."""

    name: str
    knnfast: Result
    strategies: dict[str, Result]
    baselines: dict[str, Result]


def list_baseline_versions() -> dict[str, str]:
    """Return the version of each baseline package that this interpreter has, by name."""
    return {package.name: package.version for package in distributions() if package.name in BASELINE_PACKAGES}


def format_hardware(machine: Machine) -> str:
    return f"{machine['cpu']}, {machine['isa']}, {machine['threads']} threads"


def write_results(path: Path, machine: Machine, records: Sequence[RaceRecord | SweepRecord]) -> None:
    path.write_text(json.dumps({"machine": machine, "records": records}, indent=1))


def read_machine(path: Path) -> Machine:
    return json.loads(path.read_text())["machine"]


def read_race_records(paths: Iterable[Path]) -> dict[str, RaceRecord]:
    """Return the records by workload name. A record in a later file replaces one in an earlier file."""
    return {record["name"]: record for path in paths for record in json.loads(path.read_text())["records"]}


def get_library_name(baseline_name: str) -> str:
    """Return the first word of a name such as "faiss, tuned"."""
    return baseline_name.split()[0].removesuffix(",")


def get_seconds(result: Result) -> float:
    """Return the measured or estimated time, or infinity if the implementation failed."""
    return result.get("seconds", math.inf)


def get_min_seconds(results: Mapping[str, Result]) -> float:
    return min(map(get_seconds, results.values()), default=math.inf)


def find_fastest(results: Mapping[str, Result]) -> str | None:
    """Return the name with the lowest measured time. Estimates are ignored, but incorrect results count."""
    measured_names = [name for name, result in results.items() if "run_count" in result]
    return min(measured_names, key=lambda name: get_seconds(results[name]), default=None)


def has_failed(result: Result) -> bool:
    return "error" in result or bool(result.get("incorrect_count"))


def format_incorrect_count(result: Result) -> str:
    """Return a parenthesized suffix if any validated query was incorrect, and otherwise an empty string."""
    if not result.get("incorrect_count"):
        return ""
    return f" ({result['incorrect_count']} of {result['validated_count']} queries incorrect)"


def format_recall(result: Result) -> str:
    """Return a parenthesized suffix with the recall and the setting, or an empty string if there are none."""
    return f" (recall {result['recall']:.2%}, {result['setting']})" if "recall" in result else ""


def format_first_run(result: Result) -> str:
    """Return a parenthesized suffix with the time of the first run, if later runs reused its model."""
    return f" (first {result['first_seconds']:.3g})" if "first_seconds" in result else ""


def format_result(name: str, result: Result) -> str:
    if "error" in result:
        return f"{name} ({result['error']})"
    if result.get("is_abandoned"):
        return f"{name} abandoned, >{result['seconds']:.3g} s{format_recall(result)}"
    estimate_marker = "" if "run_count" in result else "~"
    suffix = format_first_run(result) + format_incorrect_count(result) + format_recall(result)
    return f"{name} {estimate_marker}{result['seconds']:.3g} s{suffix}"
