"""Times a job in rounds, each beside a calibration loop that measures the current speed of the machine.

A shared machine can run nearly twice as slowly for minutes, for example while another tenant uses the other
hardware thread of a core. Repetition cannot remove that, but dividing by the calibration time does.
"""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from statistics import fmean, median, median_low
from typing import NamedTuple

import numpy as np

from knnfast._kernels import runtime
from knnfast.bench._comparison import Change, compare_times, estimate_median
from knnfast.bench._job import Job
from knnfast.bench._timing import iter_runs, measure_latencies, time_call

_BATCH_SECONDS = 0.05
_LATENCY_SECONDS = 0.04
_MIN_LATENCY_CALLS = 3
_CALIBRATION_SECONDS = 0.01
_CALIBRATION_ELEMENTS = 1 << 16
_MAX_CALIBRATION_THREADS = 8
# The threads of OpenMP and BLAS spin after a job, and would compete with the calibration.
_IDLE_POLL_SECONDS = 0.005
_MAX_SPIN_SECONDS = 0.25


class TimeRule(NamedTuple):
    min_limit: float  # the smallest ratio that can be a regression
    # On a machine that runs c times as fast, the time falls by a factor of at least c ** min_sensitivity.
    min_sensitivity: float


# A single query can be bound by memory, whose speed varies less than that of the cores.
TIME_RULES = frozendict(
    build=TimeRule(1.2, 0.7),
    query=TimeRule(1.15, 0.9),
    median_latency=TimeRule(1.15, 0.4),
    p99_latency=TimeRule(1.5, 0.4),
)


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: float
    relative_time: float  # the median over the rounds of time / calibration time
    noise: float  # the relative standard error of `relative_time`
    calibration_seconds: float


def compare_timings(old: Timing, new: Timing, rule: TimeRule) -> Change:
    """Return the ratio of the times, corrected for the speed of the machine."""
    speedup = max(1, old.calibration_seconds / new.calibration_seconds)
    ratio = new.relative_time / old.relative_time / speedup ** (1 - rule.min_sensitivity)
    return compare_times(ratio, math.hypot(old.noise, new.noise), rule.min_limit)


class _Sample(NamedTuple):
    seconds: float
    parallel_fraction: float  # of the time, during which the speed of every core matters


class Sampler:
    def __init__(self, job: Job, concurrency: int, core_count: int) -> None:
        self._job, self._concurrency = job, concurrency
        self._calibration_thread_count = min(core_count, _MAX_CALIBRATION_THREADS)
        self._calibration_values = np.random.default_rng(0).random(_CALIBRATION_ELEMENTS)
        # A server's model receives only single queries, for which it may select another strategy.
        self._query_single = partial(job.query_model, job.build_model())
        self._single_queries = job.list_single_queries()
        for query in self._single_queries:
            self._query_single(query)
        self._calibration = self._calibrate()
        self._samples: Mapping[str, list[tuple[float, float]]] = defaultdict(list)  # (time, calibration)
        self._latencies: list[float] = []

    def run_round(self) -> None:
        batch_samples = [self._time_batch() for _ in iter_runs(_BATCH_SECONDS)]
        build_samples, query_samples = zip(*batch_samples, strict=True)
        arguments = (self._single_queries, self._concurrency, _LATENCY_SECONDS, _MIN_LATENCY_CALLS)
        latency_sample, latencies = _take_sample(measure_latencies, self._query_single, *arguments)
        self._latencies += latencies
        parallel_fraction = latency_sample.parallel_fraction if self._concurrency == 1 else 1
        samples = {"build": median_low(build_samples), "query": median_low(query_samples)}
        samples |= {
            name: _Sample(seconds, parallel_fraction)
            for name, seconds in _summarize_latencies(latencies).items()
        }

        previous, self._calibration = self._calibration, self._calibrate()
        serial_seconds, parallel_seconds = map(fmean, zip(previous, self._calibration, strict=True))
        for name, (seconds, fraction) in samples.items():
            calibration_seconds = (1 - fraction) * serial_seconds + fraction * parallel_seconds
            self._samples[name].append((seconds, calibration_seconds))

    def compute_timings(self) -> dict[str, Timing]:
        # A round can have too few calls for the 99th percentile, so the reported one is that of all calls.
        pooled_seconds, timings = _summarize_latencies(self._latencies), {}
        for name, samples in self._samples.items():
            times, calibration_times = np.transpose(samples)
            relative_time, noise = estimate_median(times / calibration_times)
            seconds = pooled_seconds.get(name, float(np.median(times)))
            timings[name] = Timing(seconds, relative_time, noise, float(np.median(calibration_times)))
        return timings

    def _time_batch(self) -> tuple[_Sample, _Sample]:
        """Each batch gets a new model, so that its time includes any structure that it causes to be built."""
        build_sample, model = _take_sample(self._job.build_model)
        return build_sample, _take_sample(self._job.query_batch, model)[0]

    def _calibrate(self) -> tuple[float, float]:
        """Return the time of a sort on this thread alone, and on all cores at once."""
        measure = partial(
            measure_latencies, np.sort, [self._calibration_values], seconds=_CALIBRATION_SECONDS
        )
        _wait_until_idle()
        return median(measure(1)), fmean(measure(self._calibration_thread_count))


def _summarize_latencies(latencies: list[float]) -> dict[str, float]:
    return {"median_latency": median(latencies), "p99_latency": float(np.quantile(latencies, 0.99))}


def _take_sample[T](function: Callable[..., T], *arguments: object) -> tuple[_Sample, T]:
    initial_team_seconds = runtime.get_team_seconds()
    seconds, output = time_call(function, *arguments)
    return _Sample(seconds, min(1, (runtime.get_team_seconds() - initial_team_seconds) / seconds)), output


def _wait_until_idle() -> None:
    for _ in iter_runs(_MAX_SPIN_SECONDS):
        initial_cpu_seconds = time.process_time()
        time.sleep(_IDLE_POLL_SECONDS)
        if time.process_time() - initial_cpu_seconds < _IDLE_POLL_SECONDS / 10:
            return
