"""Workloads that have no baseline, or whose baseline is another configuration of knnfast."""

import itertools
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks import synthetic, transforms
from benchmarks.datasets import Dataset, DatasetSpec, Table
from benchmarks.implementations import (
    QueryFunction,
    wrap_classifier,
    wrap_estimator,
    wrap_function,
    wrap_row_by_row,
)
from benchmarks.search_task import STRATEGIES, SearchTask
from benchmarks.synthetic import make_gaussian, make_uniform
from benchmarks.transforms import add_labels
from benchmarks.validation.distances import iter_scaled_distances
from benchmarks.validation.outputs import ValidatorFactory
from benchmarks.validation.predictions import ReferenceModel, create_stream_validators, create_vote_validators
from benchmarks.validation.tools import create_imputation_validators, create_leave_one_out_validators
from benchmarks.workloads.base import Workload, create_model_workload, create_validator_factory
lazy import knnfast


def generate_thread_scaling_workloads() -> Iterator[Workload]:
    task = SearchTask()
    for name, spec in [
        ("scan", DatasetSpec(make_gaussian, 100_000, 128, 10_000)),
        ("tree", DatasetSpec(make_uniform, 1_000_000, 3, 500_000, "float64")),
    ]:
        yield Workload(
            f"threads/{name}",
            spec,
            partial(task.fit_knnfast, n_jobs=2),
            {"knnfast, one thread": partial(task.fit_knnfast, n_jobs=1)},
            target_speedup=1.8,
            validator_factory=create_validator_factory(task),
        )


def generate_prediction_overhead_workloads() -> Iterator[Workload]:
    """Yield comparisons of `predict` with `kneighbors`, which measure the cost of voting."""
    spec = DatasetSpec(make_uniform, 200_000, 8, 250_000, transform=add_labels)
    low_dimensional = replace(spec, column_count=3, query_count=3_000_000)
    reference = ReferenceModel(k=10)
    for name, weights, weights_spec in [
        ("3-columns", "distance", low_dimensional),
        *((weights, weights, spec) for weights in ("uniform", "distance", "gaussian")),
    ]:
        validators = replace(reference, weights=weights).create_class_validators
        yield _create_overhead_workload(name, weights_spec, validators, weights=weights)
    balanced = replace(reference, is_balanced=True)
    yield _create_overhead_workload(
        "balanced", spec, balanced.create_class_validators, class_weight="balanced"
    )
    scaled = replace(reference, iter_distances=partial(iter_scaled_distances, "StandardScaler"))
    yield _create_overhead_workload("scaled", spec, scaled.create_class_validators, scale="standard")
    for name, transform, validators in [
        ("string-classes", transforms.add_string_labels, reference.create_class_validators),
        ("many-classes", transforms.add_high_cardinality_labels, reference.create_class_validators),
        ("sparse-labels", transforms.add_multilabel_targets, reference.create_multilabel_validators),
    ]:
        yield _create_overhead_workload(name, replace(spec, transform=transform), validators)


def _create_overhead_workload(
    name: str, spec: DatasetSpec, validator_factory: ValidatorFactory, **params: object
) -> Workload:
    return create_model_workload(
        f"predict/{name}",
        spec,
        wrap_classifier("predict", n_neighbors=10, **params),
        {"knnfast, search only": wrap_classifier("kneighbors", n_neighbors=10, **params)},
        target_speedup=0.8,
        validator_factory=validator_factory,
        include_fit=False,
        check_memory=True,
    )


def generate_streaming_workloads() -> Iterator[Workload]:
    """Yield two stream lengths, which should need the same working memory."""
    spec = DatasetSpec(make_uniform, 5_000_000, 3, 500_000, transform=add_labels)
    for name, batch_count in [("5-million", 10), ("50-million", 100)]:
        implementation = partial(_fit_streaming_classifier, batch_count)
        yield Workload(
            f"stream/{name}",
            spec,
            implementation,
            validator_factory=partial(create_stream_validators, batch_count),
            include_fit=False,
            check_memory=True,
        )


def _fit_streaming_classifier(batch_count: int, dataset: Dataset) -> QueryFunction:
    assert dataset.y is not None
    classifier = knnfast.KNeighborsClassifier().fit(dataset.X, dataset.y)
    # The first batch builds the search structure, which is not a cost of streaming.
    list(classifier.predict_batches([dataset.Q]))

    def predict_stream(Q: Table) -> tuple[int, int]:
        """Return the batch count and a checksum of the last batch, so that no predictions are retained."""
        batches = classifier.predict_batches(itertools.repeat(Q, batch_count))
        [(actual_count, last_batch)] = deque(enumerate(batches, start=1), maxlen=1)
        return actual_count, zlib.crc32(last_batch["prediction"])

    return predict_stream


def generate_regression_only_workloads() -> Iterator[Workload]:
    """Yield workloads for code that the other groups reach only with real datasets, or not at all."""
    low_rank = DatasetSpec(synthetic.make_low_rank, 50_000, 128, 2_000)
    for strategy in STRATEGIES:
        yield Workload(
            f"strategy/{strategy}",
            low_rank,
            partial(SearchTask().fit_index, strategy=strategy),
            validator_factory=create_validator_factory(SearchTask()),
        )

    clustered = DatasetSpec(synthetic.make_clustered, 50_000, 16, 5_000, transform=add_labels)
    coordinates = DatasetSpec(make_uniform, 200_000, 2, 50_000)
    bits = DatasetSpec(synthetic.make_random_bytes, 200_000, 32, 2_000, "uint8")
    for name, spec, task in [
        ("minkowski-0.5", clustered, SearchTask(metric="minkowski", p=0.5)),
        ("haversine", coordinates, SearchTask(metric="haversine")),
        ("jaccard", bits, SearchTask(metric="jaccard", packed=True)),
    ]:
        yield Workload(
            f"metric/{name}", spec, task.fit_index, validator_factory=create_validator_factory(task)
        )

    neighbor_labels = DatasetSpec(synthetic.make_category_codes, 1, 25, 1_000_000, "int64")
    yield Workload(
        "call/vote", neighbor_labels, wrap_function("knnfast:vote"), validator_factory=create_vote_validators
    )

    with_missing, reference = replace(clustered, transform=transforms.add_missing_values), ReferenceModel()
    cross_validation = wrap_estimator("knnfast:KNeighborsClassifierCV")
    imputation = wrap_estimator("knnfast:KNNImputer", "transform")
    for name, spec, implementation, validator_factory in [
        ("KNeighborsClassifierCV", clustered, cross_validation, create_leave_one_out_validators),
        ("KNNImputer", with_missing, imputation, create_imputation_validators),
        ("ovo", clustered, wrap_classifier(multiclass="ovo"), reference.create_one_vs_one_validators),
        ("one-row", clustered, wrap_row_by_row(wrap_classifier()), reference.create_class_validators),
    ]:
        yield Workload(f"estimator/{name}", spec, implementation, validator_factory=validator_factory)
