"""Measures the outputs, the work, the memory and the times of a job."""

from collections.abc import Callable
from functools import partial

from knnfast._core.native_index import NativeIndex
from knnfast._core.search import SearchReport
from knnfast._core.threads import limit_threads
from knnfast._kernels import dispatch
from knnfast.bench._environment import describe_environment
from knnfast.bench._job import Job
from knnfast.bench._profiling import format_strategies, measure_memory, record_reports
from knnfast.bench._record import Record, Work
from knnfast.bench._result import is_slowdown_suspected
from knnfast.bench._sampling import Sampler
from knnfast.bench._timing import iter_runs

_MIN_ROUND_COUNT = 5
# While a slowdown is suspected, the time budget is spent up to this many more times.
_MAX_RETEST_COUNT = 2
_UNTIMED_PERCENT = 20  # of the progress bar
# A pass fills this fraction of the remaining bar, since it is probably the last.
_PASS_FRACTION = 0.9


def measure_job(
    job: Job,
    description: dict[str, str],
    concurrency: int,
    time_budget: float,
    baseline: Record | None,
    advance: Callable[[int], object],
) -> Record:
    """`advance` receives each increase of the progress, in percent."""
    environment = describe_environment()
    digests = job.compute_digests()  # this run also loads the modules, which must not count as memory
    work, peak_mb = _profile_job(job, environment.thread_count)
    with dispatch.use_build("portable"), limit_threads(1):
        portable_work, _ = _profile_job(job.create_sample(), 1)
    advance(percent := _UNTIMED_PERCENT)

    sampler = Sampler(job, concurrency, environment.core_count)
    for _ in range(1 + _MAX_RETEST_COUNT):
        first_percent = percent
        for fraction in iter_runs(time_budget, _MIN_ROUND_COUNT):
            step = int(first_percent + _PASS_FRACTION * (100 - first_percent) * fraction) - percent
            advance(step)
            percent += step
            sampler.run_round()
        timings = sampler.compute_timings()
        record = Record(description, environment, timings, peak_mb, work, portable_work, digests)
        if baseline is None or not is_slowdown_suspected(record, baseline):
            break
    advance(100 - percent)
    return record


def _profile_job(job: Job, thread_count: int) -> tuple[Work, float]:
    """Return the work and the peak MB. With the default `n_jobs`, both would depend on the machine's load."""
    with record_reports(NativeIndex, "search") as reports:
        memory_use = measure_memory(partial(job.build_model, thread_count), job.query_batch)
    counters = {name: sum(getattr(report, name) for report in reports) for name in SearchReport._fields[1:]}
    return Work(format_strategies(reports), counters), memory_use["peak_mb"]
