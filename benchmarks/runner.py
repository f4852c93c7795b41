"""Runs the implementations of a workload, each in its own process, and validates their outputs."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.approximate import Trial, Tuner
from benchmarks.datasets import Dataset, write_dataset
from benchmarks.implementations import Implementation
from benchmarks.measurement import QueryOutputs, estimate_time, measure_best_time
from benchmarks.profiling import profile_from_file
from benchmarks.results import MIN_RECALL, Result, get_library_name, get_min_seconds, get_seconds
from benchmarks.validation.outputs import drop_distances
from benchmarks.validation.recall import RecallReference
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import Workload
from benchmarks.workloads.base import ApproximateBaselines

# A baseline runs on all queries only if its estimate is below
# SCREENING_FACTOR * (best measured time) + SCREENING_MARGIN_SECONDS.
SCREENING_FACTOR = 1.25
SCREENING_MARGIN_SECONDS = 0.4
# Once another baseline has finished, the timeout is at most
# TIMEOUT_FACTOR * (best time) + TIMEOUT_MARGIN_SECONDS.
TIMEOUT_FACTOR = 4
TIMEOUT_MARGIN_SECONDS = 8
# By default, an approximate baseline is abandoned once its projected time exceeds
# ABANDON_FACTOR * (best time) + SCREENING_MARGIN_SECONDS.
ABANDON_FACTOR = 1.5

type Timer = Callable[..., tuple[Result, QueryOutputs]]


class BenchmarkRunner:
    """Keeps one worker process per implementation name, so that each library is imported only once.

    `time_budget` limits the repeated runs of an implementation and `timeout` aborts them. Both are seconds.
    `interpreters` maps a library to the Python executable that runs it, if that is not this one.
    """

    def __init__(
        self, time_budget: float, timeout: float, interpreters: Mapping[str, Path] = frozendict()
    ) -> None:
        self._time_budget = time_budget
        self._timeout = timeout
        self._interpreters = interpreters
        self._workers: dict[str, Worker] = {}
        self._directory = tempfile.TemporaryDirectory()
        self._dataset_path = Path(self._directory.name, "dataset.pickle")

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._directory.cleanup()

    def load_workload(self, workload: Workload, dataset: Dataset) -> None:
        """Select the workload and dataset that the `measure_*` methods use."""
        self._workload, self._dataset = workload, dataset
        self._validated_indices = workload.select_validated_queries(dataset)
        self._validators = workload.create_validators(dataset)
        write_dataset(dataset, self._dataset_path)

    def measure_knnfast(self) -> Result:
        """Time knnfast, then profile it in a separate run."""
        implementation = self._workload.knnfast
        result = self._measure_time("knnfast", implementation)
        if "error" in result:
            return result
        try:
            result["profile"] = self._get_worker("knnfast").call(
                profile_from_file, implementation, self._dataset_path
            )
        except WorkerError as error:
            return {"error": str(error)}
        return result

    def measure_baselines(self, baselines: Mapping[str, Implementation]) -> dict[str, Result]:
        """Estimate each baseline's time from a subset of the queries, then time the fastest ones in full."""
        if len(baselines) == 1:
            return {name: self._measure_time(name, baseline) for name, baseline in baselines.items()}
        estimates: dict[str, Result] = {}
        for name, baseline in baselines.items():
            estimates[name] = self._run_timer(estimate_time, name, baseline, get_min_seconds(estimates))
        return _measure_fastest(
            estimates, lambda name, best_seconds: self._measure_time(name, baselines[name], best_seconds)
        )

    def measure_approximate_baselines(
        self, baselines: ApproximateBaselines, max_seconds: float | None = None
    ) -> dict[str, Result]:
        """Tune each baseline to `MIN_RECALL`, then time the fastest ones in full.

        A baseline is abandoned if its projected time exceeds `max_seconds`, which by default depends on the
        best time so far.
        """
        reference = baselines.create_reference(np.asarray(self._dataset.X))
        trials: dict[str, Trial] = {}
        failures: dict[str, Result] = {}
        for name, tuners in baselines.tuners.items():
            best_seconds = min((trial.result["seconds"] for trial in trials.values()), default=math.inf)
            limit = max_seconds or ABANDON_FACTOR * best_seconds + SCREENING_MARGIN_SECONDS
            try:
                trial = self._select_trial(name, tuners, reference, min(limit, self._timeout))
            except WorkerError as error:
                failures[name] = {"error": str(error)}
                continue
            if _has_min_recall(trial):
                trials[name] = trial
            else:
                failures[name] = trial.result | {"is_abandoned": True}
                failures[name].pop("run_count", None)
        estimates = {name: trial.result for name, trial in trials.items()}
        return failures | _measure_fastest(
            estimates,
            lambda name, best_seconds: self._measure_trial(name, trials[name], reference, best_seconds),
        )

    def _get_worker(self, name: str) -> Worker:
        interpreter = self._interpreters.get(get_library_name(name))
        return self._workers.setdefault(name, Worker(interpreter=interpreter))

    def _select_trial(
        self, name: str, tuners: Sequence[Tuner], reference: RecallReference, max_seconds: float
    ) -> Trial:
        """Return the fastest trial that reaches `MIN_RECALL`, or else the one with the highest recall."""
        trials: list[Trial] = []
        fastest: Trial | None = None
        for tuner in tuners:
            # The tuner stops itself at `max_seconds`, except for its warm-up and its last step.
            arguments = (self._dataset_path, reference, max_seconds)
            trial = self._get_worker(name).call(tuner, *arguments, timeout=self._timeout + max_seconds)
            trials.append(trial)
            if _has_min_recall(trial) and (fastest is None or trial.result["seconds"] < max_seconds):
                fastest, max_seconds = trial, trial.result["seconds"]
            elif fastest:
                break
            # Each remaining tuner has a slower build.
            if trial.build_seconds >= max_seconds:
                break
        return fastest or max(trials, key=lambda trial: trial.result.get("recall", 0))

    def _measure_trial(
        self, name: str, trial: Trial, reference: RecallReference, best_seconds: float
    ) -> Result:
        """Time the setting of `trial` on all rows, and compute the recall of that run."""
        if "run_count" in trial.result and trial.result["seconds"] >= self._time_budget:
            return trial.result
        arguments = (
            trial.implementation,
            self._dataset_path,
            self._workload.include_fit,
            reference.row_indices,
        )
        try:
            result, outputs = self._get_worker(name).call(
                self._create_timer(best_seconds), *arguments, timeout=self._timeout
            )
        except WorkerError as error:
            return {"error": str(error)}
        neighbors = np.array([output["values"] for output in outputs])
        result["recall"] = reference.compute_recall(np.asarray(self._dataset.X), neighbors)
        return trial.result | result

    def _create_timer(self, best_seconds: float) -> Timer:
        abort_seconds = SCREENING_FACTOR * best_seconds
        return partial(measure_best_time, time_budget=self._time_budget, abort_seconds=abort_seconds)

    def _measure_time(
        self, name: str, implementation: Implementation, best_seconds: float = math.inf
    ) -> Result:
        return self._run_timer(self._create_timer(best_seconds), name, implementation, best_seconds)

    def _run_timer(
        self,
        timer: Timer,
        name: str,
        implementation: Implementation,
        best_seconds: float,
    ) -> Result:
        """Call `timer` in the worker for `name`, and validate the outputs that it returns."""
        is_baseline = name != "knnfast"
        is_validated = self._workload.validate_baselines or not is_baseline
        validated_indices = self._validated_indices if is_validated else self._validated_indices[:0]
        arguments = (implementation, self._dataset_path, self._workload.include_fit, validated_indices)
        timeout = min(self._timeout, TIMEOUT_FACTOR * best_seconds + TIMEOUT_MARGIN_SECONDS)
        try:
            result, outputs = self._get_worker(name).call(timer, *arguments, timeout=timeout)
        except WorkerError as error:
            return {"error": str(error)}
        # An estimate returns outputs for only the first of the validated queries.
        pairs = zip(self._validators, map(drop_distances, outputs) if is_baseline else outputs, strict=False)
        result["validated_count"] = len(outputs)
        result["incorrect_count"] = sum(not is_correct(output) for is_correct, output in pairs)
        return result


def _has_min_recall(trial: Trial) -> bool:
    return trial.result.get("recall", 0) >= MIN_RECALL


def _measure_fastest(
    estimates: dict[str, Result], measure: Callable[[str, float], Result]
) -> dict[str, Result]:
    """Replace each estimate that is close to the best time with `measure(name, best_seconds)`."""
    measurements: dict[str, Result] = {}
    for name in sorted(estimates, key=lambda name: get_seconds(estimates[name])):
        best_seconds = get_min_seconds(measurements)
        if get_seconds(estimates[name]) < SCREENING_FACTOR * best_seconds + SCREENING_MARGIN_SECONDS:
            measurements[name] = measure(name, best_seconds)
    return estimates | measurements
