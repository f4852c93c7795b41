"""The result of a benchmark: a run, its comparison with a baseline, and the table that shows both."""

from collections.abc import Iterator
from typing import NamedTuple

from knnfast._core.arrays import ColumnNames
from knnfast._core.exceptions import format_items
from knnfast.bench._comparison import Change, compare_counts, needs_retest
from knnfast.bench._record import Record, Work
from knnfast.bench._sampling import TIME_RULES, compare_timings

_TIME_LABELS = frozendict(
    build="build time", query="query time", median_latency="median latency", p99_latency="p99 latency"
)
# The other counters measure the structure of one strategy, so they cannot be compared with another's.
_GENERAL_COUNTERS = ("scanned_rows", "exact_distances")


class _Row(NamedTuple):
    label: str
    value: str
    baseline_value: str
    change: Change | None = None  # None if the row is not compared by a ratio
    status: str = ""

    def get_status(self) -> str:
        if self.change is None:
            return self.status
        return "REGRESSION" if self.change.is_regression else "ok"


class BenchmarkResult:
    """The result of `run_benchmark`. It prints as a table.

    Parameters
    ----------
    record : object
        The measurements, which only `run_benchmark` creates.
    baseline : object or None
        The measurements of the baseline, if there is one.
    column_names : tuple or None
        The names of the feature columns, if they have names.

    Attributes
    ----------
    build_seconds, query_seconds : float
        The median time to build the model, and to process all queries with a new model.
    median_latency_seconds, p99_latency_seconds : float
        The median and the 99th percentile of the time of a call with one query.
    peak_mb : float
        The peak memory of the build and the queries, excluding the input.
    strategy : str
        The search strategy, as in `Index.last_search`. It is empty if the metric has no native kernel.
    counters : dict of str to int
        The work counters of `Index.last_search`, summed over all queries.
    failures : list of str
        The labels of the table's rows that regressed or changed. It is empty without a baseline.

    Examples
    --------
    >>> from knnfast.bench import run_benchmark
    >>> run_benchmark([[0], [1], [5]], k=1, time_budget=0.1).failures
    []
    """

    def __init__(self, record: Record, baseline: Record | None, column_names: ColumnNames) -> None:
        self.build_seconds = record.timings["build"].seconds
        self.query_seconds = record.timings["query"].seconds
        self.median_latency_seconds = record.timings["median_latency"].seconds
        self.p99_latency_seconds = record.timings["p99_latency"].seconds
        self.peak_mb = record.peak_mb
        self.strategy, self.counters = record.work.strategy, record.work.counters
        self._record, self._baseline, self._column_names = record, baseline, column_names
        self._rows = list(_iter_rows(record, baseline or record))
        self.failures = [row.label for row in self._rows if row.get_status() in ("REGRESSION", "CHANGED")]

    def __repr__(self) -> str:
        lines = [f"{name + ':':13}{value}" for name, value in self._record.input.items() if value != "none"]
        if self._column_names:
            lines.append(f"{'features:':13}{format_items(self._column_names)}")
        lines.append(f"{'this run:':13}{self._record.environment}")
        if self._baseline is None:
            rows = [[row.label, row.value] for row in self._rows]
            return "\n".join([*lines, "", *_format_table(rows)])
        lines.append(f"{'baseline:':13}{self._baseline.environment}")
        header = ["", "this run", "baseline", "ratio", "limit", ""]
        lines += ["", *_format_table([header, *map(_format_cells, self._rows)]), ""]
        if _is_same_machine(self._record, self._baseline):
            lines.append("The time ratios are corrected for the speed of the machine during each run.")
        else:
            lines.append("The times are not compared, because the baseline has another CPU or core count.")
        lines.append(f"FAILED: {', '.join(self.failures)}" if self.failures else "PASSED")
        return "\n".join(lines)


def is_slowdown_suspected(record: Record, baseline: Record) -> bool:
    changes = _compare_times(record, baseline)
    return any(needs_retest(change, TIME_RULES[name].min_limit) for name, change in changes.items())


def _is_same_machine(record: Record, baseline: Record) -> bool:
    new, old = record.environment, baseline.environment
    return (new.cpu, new.core_count) == (old.cpu, old.core_count)


def _compare_times(record: Record, baseline: Record) -> dict[str, Change]:
    if not _is_same_machine(record, baseline):
        return {}
    changes = {}
    for name, rule in TIME_RULES.items():
        old, new = baseline.timings[name], record.timings[name]
        changes[name] = compare_timings(old, new, rule)
        if record.environment.numpy_version != baseline.environment.numpy_version:
            # The calibration loop itself may have become faster, so the uncorrected time must be slower too.
            changes[name] = min(changes[name], compare_timings(old, new, rule._replace(min_sensitivity=0)))
    return changes


def _iter_rows(record: Record, baseline: Record) -> Iterator[_Row]:
    changes = _compare_times(record, baseline)
    for name, label in _TIME_LABELS.items():
        new_text, old_text = (_format_seconds(run.timings[name].seconds) for run in (record, baseline))
        yield _Row(label, new_text, old_text, changes.get(name), "not compared")
    new, old = record.environment, baseline.environment
    is_comparable = (new.isa, new.thread_count) == (old.isa, old.thread_count)
    change = compare_counts(baseline.peak_mb, record.peak_mb) if is_comparable else None
    yield _Row(
        "peak memory", f"{record.peak_mb:,.1f} MB", f"{baseline.peak_mb:,.1f} MB", change, "not compared"
    )
    yield from _iter_work_rows("", record.work, baseline.work, is_comparable)
    if not is_comparable or _has_more_work(record.portable_work, baseline.portable_work):
        yield from _iter_work_rows("portable ", record.portable_work, baseline.portable_work, True)
    for name, digest in record.digests.items():
        baseline_digest = baseline.digests.get(name, "absent")
        status = "identical" if digest == baseline_digest else "CHANGED"
        yield _Row(f"digest of {name}", digest, baseline_digest, None, status)


def _has_more_work(new: Work, old: Work) -> bool:
    return any(row.change and row.change.is_regression for row in _iter_work_rows("", new, old, True))


def _iter_work_rows(prefix: str, new: Work, old: Work, is_comparable: bool) -> Iterator[_Row]:
    yield _Row(f"{prefix}strategy", new.strategy or "none", old.strategy or "none")
    for name, count in new.counters.items():
        old_count = old.counters.get(name, count)
        is_compared = is_comparable and (new.strategy == old.strategy or name in _GENERAL_COUNTERS)
        change = compare_counts(old_count, count) if is_compared else None
        yield _Row(prefix + name, f"{count:,}", f"{old_count:,}", change, "not compared")


def _format_seconds(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def _format_cells(row: _Row) -> list[str]:
    ratios = [f"{number:.2f}" for number in row.change] if row.change else ["", ""]
    return [row.label, row.value, row.baseline_value, *ratios, row.get_status()]


def _format_table(rows: list[list[str]]) -> list[str]:
    """Align the labels to the left, and all other cells to the right."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths, strict=True)]).rstrip()
        for label, *cells in rows
    ]
