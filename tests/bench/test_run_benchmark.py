"""`run_benchmark` on the forms that data takes, and the rules by which it compares times."""

import json
import threading
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from knnfast import Index, KNeighborsClassifier
from knnfast._kernels import runtime
from knnfast.bench import run_benchmark
from knnfast.bench._comparison import estimate_median
from knnfast.bench._digests import hash_arrays
from knnfast.bench._sampling import TIME_RULES, Timing, compare_timings
from knnfast.bench._timing import measure_latencies

X = np.random.default_rng(0).random((200, 3))
Q = X[:30] + 0.01
CLASSES = (X[:, 0] > 0.5).astype(int)
COLUMNS, QUERY_COLUMNS = dict(zip("abc", X.T, strict=True)), dict(zip("abc", Q.T, strict=True))


@pytest.fixture
def save_run(tmp_path):
    def run_and_read(*arguments, **options):
        run_benchmark(*arguments, **options, save=tmp_path / "run.json", time_budget=0.001)
        return json.loads((tmp_path / "run.json").read_text())

    return run_and_read


@pytest.mark.parametrize("queries", [None, Q])
def test_counters_and_digests_are_those_of_the_index(queries, save_run):
    index, run = Index(X, "manhattan"), save_run(X, queries, k=4, metric="manhattan")
    distances, indices = index.query(queries, 4)
    assert run["digests"] == {"indices": hash_arrays(indices), "distances": hash_arrays(distances)}
    assert {"strategy": run["work"]["strategy"], **run["work"]["counters"]} == index.last_search._asdict()


@pytest.mark.parametrize(
    ("rows", "queries", "options"),
    [
        (np.asfortranarray(X), Q.tolist(), {}),
        (X.astype(">f8"), Q, {}),
        (pd.DataFrame(COLUMNS).to_records(), pd.DataFrame(QUERY_COLUMNS), {"ignore": ["index"]}),
        (pd.DataFrame(COLUMNS, index=np.arange(200) + 9), pd.DataFrame(QUERY_COLUMNS)[["c", "a", "b"]], {}),
        (pd.DataFrame(X).assign(id="text"), pd.DataFrame(Q), {"ignore": ["id"]}),
        (pl.DataFrame({"id": np.arange(200), **COLUMNS}), pl.DataFrame(QUERY_COLUMNS), {"ignore": "id"}),
        (pa.table({"id": np.arange(200), "vector": list(X)}), pa.table({"vector": list(Q)}), {"ignore": [0]}),
    ],
)
def test_every_container_gives_the_same_run(rows, queries, options, save_run):
    actual, expected = save_run(rows, queries, **options), save_run(X, Q)
    assert (actual["input"], actual["digests"]) == (expected["input"], expected["digests"])


@pytest.mark.parametrize(
    ("rows", "queries", "target"),
    [
        (pd.DataFrame({"y": CLASSES, **COLUMNS}), pd.DataFrame(QUERY_COLUMNS), "y"),
        (pa.table({"y": CLASSES, **COLUMNS}), pa.table({**QUERY_COLUMNS, "y": CLASSES[:30]}), "y"),
        (np.column_stack([CLASSES, X]), np.column_stack([CLASSES[:30], Q]), 0),
        (sparse.csr_array(np.column_stack([X, CLASSES])), Q, -1),
    ],
)
def test_target_column_is_predicted_from_the_others(rows, queries, target, save_run):
    run = save_run(rows, queries, target=target)
    expected = KNeighborsClassifier(10).fit(X, CLASSES).predict(Q)
    assert run["input"]["task"] == "classification"
    assert run["digests"]["predictions"] in (hash_arrays(expected), hash_arrays(expected.astype(float)))


@pytest.mark.parametrize("values", [X[:, 0], np.arange(200)])
def test_fractional_or_mostly_distinct_target_is_a_regression(values, save_run):
    assert save_run(pd.DataFrame({**COLUMNS, "y": values}), target="y")["input"]["task"] == "regression"


def test_categorical_target_or_explicit_task_is_a_classification(save_run):
    frame = pd.DataFrame({**COLUMNS, "y": np.arange(200) // 4})
    assert save_run(frame, target="y")["input"]["task"] == "regression"
    assert save_run(frame, target="y", task="classification")["input"]["task"] == "classification"
    assert save_run(frame.astype({"y": "category"}), target="y")["input"]["task"] == "classification"


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pl.from_pandas])
def test_null_category_is_not_read_as_a_category(convert, save_run):
    complete = pd.DataFrame({**COLUMNS, "y": pd.Categorical(np.array(["u", "v"])[CLASSES])})
    incomplete = complete.assign(y=complete.y.mask(complete.index == 7))
    with pytest.raises(ValueError, match="target column 'y' has a missing value at row 7"):
        run_benchmark(convert(incomplete), target="y")
    frames = [incomplete, incomplete.fillna({"y": "u"}), incomplete.fillna({"y": "v"})]
    assert len({save_run(convert(frame), metric="gower")["input"]["rows"] for frame in frames}) == 3


def test_partitioned_directory_is_read_as_parquet(tmp_path):
    pd.DataFrame({**COLUMNS, "y": CLASSES}).to_parquet(tmp_path, partition_cols=["y"])
    assert "features:    ['a', 'b', 'c']" in str(run_benchmark(tmp_path, target="y", time_budget=0.001))


def test_peak_memory_does_not_depend_on_the_backoff(monkeypatch):
    rows, peaks = np.random.default_rng(0).random((3000, 8)), []
    for backoff_end in (0, np.inf):
        monkeypatch.setattr(runtime, "get_backoff_end", lambda backoff_end=backoff_end: backoff_end)
        peaks.append(run_benchmark(rows, time_budget=0.001).peak_mb)
    assert peaks[0] == pytest.approx(peaks[1], abs=0.1)


def test_queries_must_have_every_feature():
    with pytest.raises(ValueError, match=r"queries lacks the columns \['c'\]"):
        run_benchmark(pd.DataFrame(COLUMNS), pd.DataFrame(QUERY_COLUMNS)[["a", "b"]])


@pytest.mark.benchmark(max_time=0.001, min_rounds=1)
def test_pytest_benchmark_fixture_times_the_job(benchmark):
    result = run_benchmark(X, Q, time_budget=0.001, benchmark=benchmark)
    assert benchmark.extra_info["work"]["counters"] == result.counters
    assert benchmark.stats.stats.rounds >= 1


def test_peak_memory_excludes_what_the_caller_traces():
    expected = run_benchmark(X, time_budget=0.001).peak_mb
    tracemalloc.start()
    try:
        caller_memory = bytearray(10**8)
        assert run_benchmark(X, time_budget=0.001).peak_mb == pytest.approx(expected, abs=1)
        assert tracemalloc.get_traced_memory()[0] > len(caller_memory)
    finally:
        tracemalloc.stop()


def test_callers_run_concurrently():
    barrier = threading.Barrier(4)
    assert len(measure_latencies(barrier.wait, [60], caller_count=4, seconds=1e-9, min_count=2)) == 8


@pytest.mark.parametrize(
    ("name", "seconds", "calibration_seconds", "noise", "expected"),
    [
        ("query", 1.3, 1, 0.01, True),
        ("query", 1.1, 1, 0, False),
        ("query", 1.3, 1, 0.1, False),  # within the noise
        ("query", 1.8, 1.8, 0, False),  # a slower machine
        ("query", 1.3 * 1.8, 1.8, 0, True),
        ("query", 1.3 / 1.8, 1 / 1.8, 0, True),  # a faster machine does not hide a slowdown
        ("median_latency", 1 / 1.3, 1 / 1.8, 0, False),  # bound by memory
    ],
)
def test_slowdown_must_exceed_noise_and_machine_speed(name, seconds, calibration_seconds, noise, expected):
    new = Timing(seconds, seconds / calibration_seconds, noise, calibration_seconds)
    assert compare_timings(Timing(1, 1, 0, 1), new, TIME_RULES[name]).is_regression == expected


def test_noise_is_the_standard_error_of_the_median():
    samples = np.random.default_rng(0).lognormal(0, 0.1, (300, 40))
    medians, errors = np.transpose([estimate_median(row) for row in samples])
    assert errors.mean() == pytest.approx(np.log(medians).std(), rel=0.15)
