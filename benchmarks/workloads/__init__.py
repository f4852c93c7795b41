"""The workload catalogue that `race`, `compare` and the regression suite share."""

import re
from collections.abc import Callable, Iterable, Iterator

from benchmarks.workloads import approximate, dense, estimators, features, hard_cases, internal, other_inputs
from benchmarks.workloads.base import Workload

__all__ = ["ALL_GROUPS", "RACE_GROUPS", "Workload", "select_workloads"]

type WorkloadGroup = Callable[[], Iterator[Workload]]

RACE_GROUPS: tuple[WorkloadGroup, ...] = (
    dense.generate_scan_workloads,
    dense.generate_pruning_workloads,
    approximate.generate_approximate_workloads,
    dense.generate_single_query_workloads,
    dense.generate_function_workloads,
    other_inputs.generate_tfidf_workloads,
    dense.generate_radius_and_graph_workloads,
    estimators.generate_predictor_workloads,
    estimators.generate_tool_workloads,
    other_inputs.generate_sparse_workloads,
    other_inputs.generate_metric_workloads,
    other_inputs.generate_precomputed_workloads,
    estimators.generate_transformer_workloads,
    other_inputs.generate_file_and_dask_workloads,
    hard_cases.generate_hard_search_workloads,
    hard_cases.generate_missing_value_workloads,
    features.generate_feature_workloads,
    internal.generate_thread_scaling_workloads,
    internal.generate_prediction_overhead_workloads,
    internal.generate_streaming_workloads,
)
ALL_GROUPS = (*RACE_GROUPS, internal.generate_regression_only_workloads, approximate.generate_large_workloads)


def select_workloads(groups: Iterable[WorkloadGroup], pattern: str = "") -> list[Workload]:
    """Return the workloads in `groups` whose names contain a match of the regular expression `pattern`."""
    workloads = [workload for group in groups for workload in group() if re.search(pattern, workload.name)]
    if not workloads:
        raise SystemExit(f"No workload name matches {pattern!r}.")
    return workloads
