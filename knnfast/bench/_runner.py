"""`run_benchmark`: validates the options, measures a job, and compares it with a baseline."""

import dataclasses
import math
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from knnfast._core.exceptions import label_error_columns
from knnfast._core.progress import show_progress
from knnfast._core.validation import is_positive_integer
from knnfast.bench._input import Source, read_tables
from knnfast.bench._job import Job
from knnfast.bench._measurement import measure_job
from knnfast.bench._record import read_record, write_record
from knnfast.bench._result import BenchmarkResult

MAX_CONCURRENCY = 1024


def run_benchmark(
    rows: Source,
    queries: Source | None = None,
    k: int = 10,
    metric: str = "euclidean",
    target: str | int | None = None,
    concurrency: int = 1,
    save: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    ignore: Sequence[str | int] = (),
    time_budget: float = 5,
    progress: bool = False,
    benchmark: Any = None,
) -> BenchmarkResult:
    """Measure knnfast on your own data and, optionally, compare it with a saved run.

    No other thread may use knnfast during the call, because it briefly selects the portable kernels.

    Parameters
    ----------
    rows : path, array-like, data frame or sparse matrix of shape (n_rows, n_columns)
        The training rows, or a ``.npy``, sparse ``.npz`` or Parquet path. Nothing is unpickled.
    queries : path, array-like, data frame or sparse matrix of shape (n_queries, n_columns), default=None
        The queries, with or without the `target` and `ignore` columns. None searches each row among the
        other rows.
    k : int, default=10
        The number of neighbours.
    metric : str, default="euclidean"
        The name of a metric of `Index` or of the estimators, other than "precomputed".
    target : str or int, default=None
        The name or index of a column of `rows` to predict, which times a prediction instead of a search.
    concurrency : int, default=1
        The number of threads, at most 1,024, that send single queries at once to measure the latency.
    save : path, default=None
        The JSON file to write this run to. A failed comparison does not overwrite its own baseline.
    baseline : path, default=None
        A saved run of the same data and options to compare with.
    task : {"classification", "regression"}, default=None
        The kind of prediction for `target`. None selects a regression for numbers of which any is fractional
        or many are distinct, unless the column is categorical.
    ignore : sequence of str or int, default=()
        The names or indices of columns that are not features, such as identifiers.
    time_budget : float, default=5
        The seconds to spend on timing. There are at least five rounds, each of which builds a model and
        processes all queries. A suspected slowdown triples the time.
    progress : bool, default=False
        Whether to show a progress bar.
    benchmark : pytest_benchmark.fixture.BenchmarkFixture, default=None
        pytest-benchmark's fixture. It also times the build and the queries, and its `extra_info` receives
        this run's measurements.

    Returns
    -------
    result : BenchmarkResult
        The measurements. `result.failures` lists the regressions and the changed outputs.

    Raises
    ------
    ValueError
        If a file is damaged or not numeric, or if `baseline` has other data or options.
    OSError
        If a file cannot be opened.

    Examples
    --------
    >>> import numpy as np
    >>> from knnfast.bench import run_benchmark
    >>> X = np.random.default_rng(0).random((1000, 3))
    >>> result = run_benchmark(X, k=5, time_budget=0.1)
    >>> result.counters["exact_distances"] >= 5 * len(X)
    True
    """
    _validate_options(k, metric, concurrency, time_budget)
    if task is not None and (target is None or task not in ("classification", "regression")):
        raise ValueError(f"task must be 'classification' or 'regression', and needs a target; got {task!r}")
    if save is not None:
        _check_output_path(Path(save), [rows, queries])
    baseline_record = None if baseline is None else read_record(Path(baseline))
    ignored = [ignore] if isinstance(ignore, str) else ignore
    tables = read_tables(rows, queries, target, ignored, keeps_frames=metric == "gower")
    job = Job(tables.rows, tables.queries, tables.targets, int(k), metric, task or tables.task)
    description = job.describe_input() | {"concurrency": str(concurrency)}
    if baseline_record:
        _check_same_input(description, baseline_record.input)

    title = "Benchmark" if progress else None
    with label_error_columns(tables.column_names), show_progress(title, 100, "%") as advance:
        record = measure_job(job, description, int(concurrency), time_budget, baseline_record, advance)
    result = BenchmarkResult(record, baseline_record, tables.column_names)
    if save is not None and not (result.failures and _is_same_file(save, baseline)):
        write_record(record, Path(save))
    if benchmark is not None:
        benchmark.extra_info.update(dataclasses.asdict(record))
        benchmark(lambda: job.query_batch(job.build_model()))
    return result


def _validate_options(k: object, metric: object, concurrency: Any, time_budget: Any) -> None:
    if not is_positive_integer(k):
        raise ValueError(f"k must be an integer >= 1; got {k!r}")
    if not isinstance(metric, str) or metric == "precomputed":
        raise ValueError(f"metric must be the name of a metric other than 'precomputed'; got {metric!r}")
    if not is_positive_integer(concurrency) or concurrency > MAX_CONCURRENCY:
        raise ValueError(f"concurrency must be an integer from 1 to {MAX_CONCURRENCY}; got {concurrency!r}")
    if not isinstance(time_budget, numbers.Real) or not 0 < float(time_budget) < math.inf:
        raise ValueError(f"time_budget must be a finite number of seconds > 0; got {time_budget!r}")


def _is_same_file(path: str | os.PathLike[str], other: object) -> bool:
    return isinstance(other, str | os.PathLike) and os.path.exists(path) and os.path.samefile(path, other)


def _check_output_path(path: Path, sources: Sequence[object]) -> None:
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"save must be a file in a writable directory; got {str(path)!r}")
    if any(_is_same_file(path, source) for source in sources):
        raise ValueError(f"save must not overwrite the input file {str(path)!r}")


def _check_same_input(new: dict[str, str], old: dict[str, str]) -> None:
    differences = [
        f"{name} is {old.get(name)!r} there and {value!r} here"
        for name, value in new.items()
        if old.get(name) != value
    ]
    if differences:
        raise ValueError(f"the baseline has other data or options: {'; '.join(differences)}")
