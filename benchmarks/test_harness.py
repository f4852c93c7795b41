"""Tests of the benchmark tools: targets, workers, profiling and reports."""

import io
import os
import pickle
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import knnfast
from benchmarks import report, serial_time
from benchmarks.datasets import Dataset
from benchmarks.implementations import QueryFunction, wrap_classifier, wrap_function
from benchmarks.profiling import profile_implementation, record_searches
from benchmarks.race import benchmark_workload, get_target_speedup, list_problems
from benchmarks.results import Machine
from benchmarks.runner import BenchmarkRunner
from benchmarks.search_task import STRATEGIES, SearchTask
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import ALL_GROUPS, RACE_GROUPS, select_workloads
from knnfast._core.planner.strategies import STRATEGY_NAMES
from knnfast._kernels import runtime


@pytest.mark.parametrize(
    ("name", "isa", "expected"),
    [
        ("scan/gauss", "avx512", 4),
        ("scan/gauss", "avx2", 2),
        ("scan/gauss", "portable", None),
        ("prune/cities", "neon", 1.5),
        ("approximate/cells-100k", "avx2", 5),
        ("approximate/cells-100k", "portable", None),
        ("call/topk-kmin", "avx2", 1),
        ("threads/scan", "portable", 1.8),
    ],
)
def test_target_speedup_depends_on_instruction_set(name: str, isa: str, expected: float | None) -> None:
    assert get_target_speedup(select_workloads(RACE_GROUPS, name)[0], isa) == expected


def test_worker_restarts_after_crash_and_timeout() -> None:
    with closing(Worker()) as worker:
        with pytest.raises(WorkerError, match="exited with status 1"):
            worker.call(os._exit, 1)
        with pytest.raises(WorkerError, match="timed out"):
            worker.call(time.sleep, 60, timeout=0.1)
        assert worker.call(abs, -1) == 1


def test_implementations_can_be_sent_to_workers() -> None:
    for workload in select_workloads(ALL_GROUPS):
        for implementation in (workload.knnfast, *workload.baselines.values()):
            assert callable(pickle.loads(pickle.dumps(implementation))), workload.name


def test_intelex_baselines_need_only_modules_that_python_3_14_can_load() -> None:
    module_names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            module_names.add(module)
            return super().find_class(module, name)

    for workload in select_workloads(ALL_GROUPS):
        baselines = [item for name, item in workload.baselines.items() if name.startswith("intelex")]
        RecordingUnpickler(io.BytesIO(pickle.dumps(baselines))).load()
    assert module_names == {"functools", "benchmarks.adapters", "benchmarks.implementations"}


@pytest.mark.parametrize(
    "name", ["probabilities", "frames", "regressor", "radius-classifier", "radius-regressor", "scale-robust"]
)
def test_adapted_baselines_compute_the_same_model(name: str) -> None:
    [workload] = select_workloads(RACE_GROUPS, f"model/{name}")
    dataset = workload.dataset_spec.create_dataset(None, "tiny")
    expected = np.asarray(workload.knnfast(dataset)(dataset.Q))
    for baseline_name in ("faiss", "SciPy"):
        actual = np.asarray(workload.baselines[baseline_name](dataset)(dataset.Q))
        is_equal = (
            np.isclose(actual, expected, atol=1e-3) if expected.dtype.kind == "f" else actual == expected
        )
        assert is_equal.mean() > 0.95


def test_strategy_list_matches_package() -> None:
    assert set(STRATEGIES) == set(STRATEGY_NAMES)


def test_profile_separates_model_working_and_output_memory() -> None:
    def fit_model(dataset: Dataset) -> QueryFunction:
        model = np.ones(10_000_000, np.uint8)
        return lambda Q: np.tile(model, 3)[:5_000_000].copy()

    profile = profile_implementation(fit_model, Dataset(np.ones((1, 1)), np.ones((1, 1))))
    megabytes = [profile["fitted_mb"], profile["working_mb"], profile["peak_mb"]]
    assert list(map(round, megabytes)) == [10, 30, 45]


def test_each_index_search_is_recorded_once() -> None:
    rng = np.random.default_rng(0)
    index, Q = knnfast.Index(rng.random((50, 4)), algorithm="exact"), rng.random((7, 4))
    with record_searches() as reports:
        index.query(Q, 3)
        nearest_report = index.last_search
        index.query_radius(Q, 0.5)
    assert reports == [nearest_report, index.last_search]


def test_profile_counts_estimator_searches() -> None:
    rng = np.random.default_rng(0)
    dataset, task = Dataset(rng.random((50, 4)), rng.random((7, 4))), SearchTask()
    expected = profile_implementation(task.fit_index, dataset)["exact_distances"]
    assert profile_implementation(task.fit_knnfast, dataset)["exact_distances"] == expected > 0


def test_race_and_report_flag_incorrect_baseline(tmp_path: Path) -> None:
    machine = Machine(version="1", isa="portable", threads=1, cpu="CPU", baseline_versions=[])
    [workload] = select_workloads(RACE_GROUPS, "call/topk$")
    workload = replace(workload, baselines={"largest": wrap_function("knnfast:topk", k=10, largest=True)})
    dataset = Dataset(np.ones((1, 20)), np.random.default_rng(0).random((3, 20)))
    with closing(BenchmarkRunner(time_budget=0.01, timeout=300)) as runner:
        record = benchmark_workload(runner, workload, dataset, machine, {})
    assert (record["knnfast"]["validated_count"], record["knnfast"]["incorrect_count"]) == (3, 0)
    assert list_problems(record) == []

    page_path = tmp_path / "page.md"
    page_path.write_text(f"before\n{report.START_MARKER}\nstale\n{report.END_MARKER}\nafter\n")
    report.write_report(page_path, machine, [record])
    page = page_path.read_text("utf-8")
    assert page.startswith("before\n")
    assert page.endswith("\nafter\n")
    assert "stale" not in page
    assert "| largest (3 of 3 queries incorrect) |" in page
    assert page_path.with_suffix(".png").exists()


def test_race_fails_if_knnfast_predicts_incorrectly() -> None:
    machine = Machine(version="1", isa="portable", threads=1, cpu="CPU", baseline_versions=[])
    [workload] = select_workloads(RACE_GROUPS, "model/probabilities")
    workload = replace(workload, knnfast=wrap_classifier("predict_proba", n_neighbors=4), baselines={})
    dataset = workload.dataset_spec.create_dataset(None, "tiny")
    with closing(BenchmarkRunner(time_budget=0.01, timeout=300)) as runner:
        record = benchmark_workload(runner, workload, dataset, machine, {})
    assert record["knnfast"]["incorrect_count"] > 0
    assert list_problems(record) == ["FAILED"]


@pytest.mark.parametrize(("team_seconds", "expected_seconds"), [(0, 10), (7.5, 2.5)])
def test_serial_time_excludes_the_time_of_teams(
    team_seconds: float, expected_seconds: float, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(serial_time, "time", SimpleNamespace(perf_counter=iter([100, 110]).__next__))
    monkeypatch.setattr(runtime, "get_team_seconds", iter([3, 3 + team_seconds]).__next__)
    dataset = Dataset(np.empty((0, 1)), np.empty((0, 1)))
    assert serial_time.measure_serial_seconds(lambda dataset: np.shape, dataset) == expected_seconds
