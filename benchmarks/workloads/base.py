"""The definition of a workload."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.approximate import Tuner
from benchmarks.datasets import Dataset, DatasetSpec
from benchmarks.implementations import Implementation, wrap_estimator
from benchmarks.search_task import SearchTask
from benchmarks.validation.outputs import Validator, ValidatorFactory
from benchmarks.validation.recall import RecallReference
from benchmarks.validation.searches import MetricParams, create_search_validators

# The approximate number of arithmetic operations to spend on a workload's reference distances.
VALIDATION_OPERATION_BUDGET = 10**9


class ApproximateBaselines(NamedTuple):
    """The tuners of each approximate baseline, and the function that computes their reference from `X`."""

    tuners: Mapping[str, Sequence[Tuner]]
    create_reference: Callable[[np.ndarray], RecallReference]


@dataclass(frozen=True)
class Workload:
    """A dataset, with the knnfast implementation of a task and the baseline implementations by name."""

    name: str
    dataset_spec: DatasetSpec
    knnfast: Implementation
    baselines: Mapping[str, Implementation] = frozendict()
    _: KW_ONLY
    validator_factory: ValidatorFactory
    # Baselines that are tuned to a recall before they are timed. They replace `baselines`.
    approximate_baselines: ApproximateBaselines | None = None
    # Whether the validators also apply to the baselines.
    validate_baselines: bool = True
    # The goal for (time of the fastest baseline) / (time of knnfast).
    target_speedup: float | None = None
    # Whether the measured time includes the fit.
    include_fit: bool = True
    # Whether `race` checks the memory use against its limits.
    check_memory: bool = False
    # The name of an earlier workload with the same dataset and baselines, whose baseline times are reused.
    shares_baselines_with: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.validator_factory):
            raise TypeError(
                f"Workload {self.name!r} needs a validator_factory, got {self.validator_factory!r}."
            )

    @property
    def has_knnfast_baseline(self) -> bool:
        """Whether the baseline is another configuration of knnfast."""
        return any(name.startswith("knnfast") for name in self.baselines)

    def select_validated_queries(self, dataset: Dataset) -> np.ndarray:
        """Return up to 64 query indices, spaced geometrically so that every prefix of `Q` contains some."""
        operations_per_query = dataset.X.size + 8 * dataset.X.shape[0]
        query_count = np.clip(VALIDATION_OPERATION_BUDGET // operations_per_query, 16, 64)
        return np.unique(np.geomspace(1, dataset.Q.shape[0], query_count).round().astype(int)) - 1

    def create_validators(self, dataset: Dataset) -> list[Validator]:
        """Return a validator for each query in `select_validated_queries`."""
        query_indices = self.select_validated_queries(dataset)
        validators = list(self.validator_factory(dataset, query_indices))
        if len(validators) != len(query_indices):
            raise ValueError(
                f"Workload {self.name!r} has {len(validators)} validators for {len(query_indices)} queries."
            )
        return validators


def create_validator_factory(
    task: SearchTask, metric_params: MetricParams = frozendict()
) -> ValidatorFactory:
    return partial(create_search_validators, task, metric_params=metric_params)


# A baseline's predictions may differ legitimately, because it breaks ties differently or fits another model.
create_model_workload = partial(Workload, validate_baselines=False)


def create_search_workload(name: str, spec: DatasetSpec, task: SearchTask, target_speedup: float) -> Workload:
    """Return a dense search against every baseline that supports `task`."""
    return Workload(
        name,
        spec,
        task.fit_knnfast,
        task.select_baselines(spec.column_count),
        target_speedup=target_speedup,
        validator_factory=create_validator_factory(task),
        check_memory=True,
    )


def create_drop_in_workload(
    name: str,
    spec: DatasetSpec,
    class_name: str,
    method: str,
    validator_factory: ValidatorFactory,
    **params: object,
) -> Workload:
    """Compare a knnfast estimator with scikit-learn's estimator of the same name, on all cores."""
    baseline = wrap_estimator(f"sklearn.neighbors:{class_name}", method, n_jobs=-1, **params)
    implementation = wrap_estimator(f"knnfast:{class_name}", method, **params)
    return Workload(
        name,
        spec,
        implementation,
        {"scikit-learn": baseline},
        target_speedup=2,
        validator_factory=validator_factory,
    )
