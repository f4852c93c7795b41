"""Runs every workload under pytest-benchmark, and checks its results and its exact-distance count."""

import json
import math
from pathlib import Path

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

import knnfast
from benchmarks.measurement import prepare_call
from benchmarks.profiling import profile_implementation
from benchmarks.validation.outputs import extract_query_output
from benchmarks.workloads import ALL_GROUPS, Workload, select_workloads

MAX_DISTANCE_COUNTS_PATH = Path(__file__).with_name("ceilings.json")
# The counts vary slightly with NumPy's random streams and with the BLAS library.
COUNT_MARGIN = 1.1


@pytest.mark.parametrize("workload", select_workloads(ALL_GROUPS), ids=lambda workload: workload.name)
def test_workload(workload: Workload, benchmark: BenchmarkFixture, pytestconfig: pytest.Config) -> None:
    options = pytestconfig.option
    try:
        dataset = workload.dataset_spec.create_dataset(options.data, options.size)
    except FileNotFoundError as error:
        pytest.skip(str(error))
    profile = profile_implementation(workload.knnfast, dataset)
    benchmark.group = workload.name.split("/")[0]
    benchmark.extra_info.update(profile, **knnfast.info(), size=options.size)
    call = prepare_call(workload.knnfast, dataset, workload.include_fit)
    output = benchmark.pedantic(call) if options.size == "tiny" else benchmark(call)

    query_indices = workload.select_validated_queries(dataset)
    for query_index, is_correct in zip(query_indices, workload.create_validators(dataset), strict=True):
        assert is_correct(extract_query_output(output, query_index)), f"Query {query_index} is incorrect."
    if options.size == "tiny":
        max_distance_counts = json.loads(MAX_DISTANCE_COUNTS_PATH.read_text())
        if options.update_ceilings:
            max_distance_counts[workload.name] = math.ceil(COUNT_MARGIN * profile["exact_distances"])
            MAX_DISTANCE_COUNTS_PATH.write_text(
                json.dumps(max_distance_counts, indent=1, sort_keys=True) + "\n"
            )
        assert workload.name in max_distance_counts, "A new workload requires a run with --update-ceilings."
        assert profile["exact_distances"] <= max_distance_counts[workload.name]
