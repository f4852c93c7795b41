"""Memory use and exact-distance counts of a knnfast implementation."""

from contextlib import AbstractContextManager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchmarks.datasets import Dataset, read_dataset
from benchmarks.implementations import Implementation
from benchmarks.measurement import warm_up
from benchmarks.results import Profile
from knnfast.bench._profiling import format_strategies, measure_memory, record_reports
lazy import knnfast


def get_package_directory() -> Path:
    """Return the directory from which this process imports knnfast."""
    return Path(knnfast.__file__).parent


def record_searches() -> AbstractContextManager[list[Any]]:
    """Collect the report of every native search, whether it comes from `Index` or from an estimator."""
    # Test for the file: an editable install would supply the module to a revision that lacks it.
    if (get_package_directory() / "_core" / "native_index.py").exists():
        return record_reports(resolve_name("knnfast._core.native_index:NativeIndex"), "search")
    # In revisions without NativeIndex, the estimators search through the public Index.
    return record_reports(
        knnfast.Index, "query", "query_radius", get_report=lambda index, _: index.last_search
    )


def profile_implementation(implementation: Implementation, dataset: Dataset) -> Profile:
    """Fit and query once, and return the memory use and the search counters."""
    warm_up(implementation, dataset)
    with record_searches() as reports:
        memory_use = measure_memory(lambda: implementation(dataset), lambda query: query(dataset.Q))
    return {
        **memory_use,
        "strategy": format_strategies(reports),
        "exact_distances": sum(report.exact_distances for report in reports),
    }


def profile_from_file(implementation: Implementation, dataset_path: Path) -> Profile:
    return profile_implementation(implementation, read_dataset(dataset_path))
