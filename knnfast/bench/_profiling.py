"""Memory use and search counters. The project's benchmarks also apply these to earlier revisions."""

import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict
from unittest import mock


class MemoryUse(TypedDict):
    fitted_mb: float  # what the model retains after the queries
    working_mb: float  # the peak during the queries, excluding the model and the output
    peak_mb: float  # the peak during the build and the queries


def measure_memory[T](build: Callable[[], T], query: Callable[[T], object]) -> MemoryUse:
    """Run `query(build())` under `tracemalloc`, which also sees the kernels' allocations."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        initial_bytes, _ = tracemalloc.get_traced_memory()
        model = build()
        _, build_peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        output = query(model)
        model_and_output_bytes, query_peak_bytes = tracemalloc.get_traced_memory()
        del output
        model_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    return {
        "fitted_mb": (model_bytes - initial_bytes) / 1e6,
        "working_mb": (query_peak_bytes - model_and_output_bytes) / 1e6,
        "peak_mb": (max(build_peak_bytes, query_peak_bytes) - initial_bytes) / 1e6,
    }


@contextmanager
def record_reports(
    owner: type, *method_names: str, get_report: Callable[[Any, Any], Any] = lambda _, result: result.report
) -> Iterator[list[Any]]:
    """Collect `get_report(instance, output)` after each call of the named methods, unless it is None."""
    reports = []

    def wrap_method(method: Callable[..., object]) -> Callable[..., object]:
        def record_report(instance: object, *arguments: object, **options: object) -> object:
            output = method(instance, *arguments, **options)
            if (report := get_report(instance, output)) is not None:
                reports.append(report)
            return output

        return record_report

    wrappers: dict[str, Any] = {name: wrap_method(getattr(owner, name)) for name in method_names}
    with mock.patch.multiple(owner, **wrappers):
        yield reports


def format_strategies(reports: list[Any]) -> str:
    return "+".join(sorted({report.strategy for report in reports}))
