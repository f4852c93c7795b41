"""Tests of the approximate baselines: recall, tuning, other interpreters and the row-scaling chart."""

import importlib
import math
import sysconfig
import venv
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

from benchmarks import report
from benchmarks.approximate import FaissHNSW, FaissIVF, Trial
from benchmarks.datasets import write_dataset
from benchmarks.race import benchmark_workload
from benchmarks.results import MIN_RECALL, ROW_SCALING_PREFIX, Machine, Result, format_result
from benchmarks.runner import BenchmarkRunner
from benchmarks.search_task import SearchTask
from benchmarks.validation.recall import RecallReference
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads.approximate import TOP_15, create_approximate_workload, create_single_cell_spec
from benchmarks.workloads.base import ApproximateBaselines

MACHINE = Machine(version="1", isa="avx2", threads=1, cpu="CPU", baseline_versions=[])
WORKLOAD = create_approximate_workload(f"{ROW_SCALING_PREFIX}1000", create_single_cell_spec(1000))


@pytest.mark.parametrize(
    ("indices", "expected"),
    [([0, 1, 2], 1), ([3, 1, 0], 1), ([1, 2, 3], 1), ([0, 1, 4], 0.5), ([1, 1, 1], 0.5), ([0, -1, -1], 0)],
)
def test_recall_accepts_ties_and_ignores_self_repeats_and_padding(
    indices: list[int], expected: float
) -> None:
    X = np.array([[0.0], [1], [2], [-2], [2.001], [0.5e3]])
    reference = RecallReference.from_rows(SearchTask(k=2), X)
    reference = replace(reference, row_indices=np.array([0]), kth_distances=reference.kth_distances[:1])
    assert reference.compute_recall(X, np.array([indices])) == expected


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_faiss_tuning_reaches_min_recall_or_stops_at_max_seconds(metric: str, tmp_path: Path) -> None:
    pytest.importorskip("faiss")
    task, dataset_path = replace(TOP_15, metric=metric), tmp_path / "dataset.pickle"
    dataset = WORKLOAD.dataset_spec.create_dataset(None)
    write_dataset(dataset, dataset_path)
    X = np.asarray(dataset.X)
    reference = RecallReference.from_rows(task, X)
    for baseline in (FaissIVF(task, list_factor=1), FaissHNSW(task, link_count=16)):
        trial = baseline.tune(dataset_path, reference, max_seconds=math.inf)
        assert MIN_RECALL <= trial.result["recall"] < 1
        neighbors = np.asarray(trial.implementation(dataset)(X))
        assert reference.compute_recall(X, neighbors) == pytest.approx(trial.result["recall"], abs=0.01)
        assert "recall" not in baseline.tune(dataset_path, reference, max_seconds=0).result


def return_trial(seconds: float, recall: float, *tuner_arguments: object) -> Trial:
    """Imitate a tuner whose build is a complete run."""
    result = Result(seconds=seconds, run_count=1, recall=recall, setting=f"cost={seconds}")
    return Trial(WORKLOAD.knnfast, result, seconds)


def test_only_baselines_with_min_recall_count_and_are_plotted(tmp_path: Path) -> None:
    trials = {
        "pynndescent": [(10, 0.9), (20, 0.995), (30, 1)],
        "faiss HNSW": [(1, 0.98), (40, 0.985), (50, 1)],
    }
    tuners = {name: [partial(return_trial, *trial) for trial in trials[name]] for name in trials}
    baselines = ApproximateBaselines(tuners, partial(RecallReference.from_rows, TOP_15))
    workload = replace(WORKLOAD, approximate_baselines=baselines)
    with closing(BenchmarkRunner(time_budget=0.01, timeout=300)) as runner:
        record = benchmark_workload(runner, workload, workload.dataset_spec.create_dataset(None), MACHINE, {})
    assert {format_result(name, result) for name, result in record["baselines"].items()} == {
        "pynndescent 20 s (recall 99.50%, cost=20)",
        "faiss HNSW abandoned, >40 s (recall 98.50%, cost=40)",
    }
    assert record["speedup"] == 20 / record["knnfast"]["seconds"]

    [axes] = report.draw_row_scaling_chart(MACHINE, [record]).axes
    assert [line.get_label() for line in axes.lines] == ["knnfast, exact", "pynndescent, 99% recall"]
    report.write_report(tmp_path / "page.md", MACHINE, [record])
    assert [path.name for path in tmp_path.iterdir()] == [report.ROW_SCALING_CHART_NAME]


def test_worker_imports_packages_of_its_interpreter(tmp_path: Path) -> None:
    venv.create(tmp_path, symlinks=True)
    paths = sysconfig.get_paths("venv", vars={"base": str(tmp_path)})
    Path(paths["purelib"], "peer_package.py").write_text("VERSION = 7")
    with closing(Worker(interpreter=Path(paths["scripts"], "python"))) as worker:
        assert worker.call(resolve_name, "peer_package:VERSION") == 7
    with closing(Worker()) as worker, pytest.raises(WorkerError, match="ModuleNotFoundError"):
        worker.call(importlib.import_module, "peer_package")
