"""Workloads in which exact search competes with approximate libraries, and related tasks on the same data."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks import synthetic, transforms
from benchmarks.approximate import select_approximate_baselines
from benchmarks.datasets import Dataset, DatasetSpec, TableGenerator, Transform
from benchmarks.implementations import QueryFunction, wrap_classifier, wrap_estimator
from benchmarks.search_task import SearchTask
from benchmarks.validation.predictions import ReferenceModel
from benchmarks.validation.recall import RecallReference
from benchmarks.validation.searches import create_self_query_validators
from benchmarks.validation.tools import FOLD_COUNT, WEIGHT_CANDIDATES, create_grid_search_validators
from benchmarks.workloads.base import ApproximateBaselines, Workload

TOP_15 = SearchTask(k=15)


def create_self_query_spec(
    source: TableGenerator | str, row_count: int, column_count: int, transform: Transform | None = None
) -> DatasetSpec:
    """Describe a dataset whose queries are its training rows."""
    return DatasetSpec(source, row_count, column_count, 0, transform=partial(_prepare_self_query, transform))


def _prepare_self_query(transform: Transform | None, dataset: Dataset) -> Dataset:
    dataset = transforms.use_training_rows_as_queries(dataset)
    return transforms.use_training_rows_as_queries(transform(dataset)) if transform else dataset


def create_single_cell_spec(row_count: int) -> DatasetSpec:
    return create_self_query_spec(synthetic.make_single_cells, row_count, 50)


def _create_self_query_workload(name: str, spec: DatasetSpec, task: SearchTask) -> Workload:
    validator_factory = partial(create_self_query_validators, task)
    return Workload(name, spec, task.fit_self_query, validator_factory=validator_factory)


def create_approximate_workload(
    name: str, spec: DatasetSpec, task: SearchTask = TOP_15, target_speedup: float | None = None
) -> Workload:
    """Return a search for the nearest other rows of each row, against the approximate baselines."""
    baselines = ApproximateBaselines(
        select_approximate_baselines(task), partial(RecallReference.from_rows, task)
    )
    workload = _create_self_query_workload(name, spec, task)
    return replace(workload, approximate_baselines=baselines, target_speedup=target_speedup)


def generate_approximate_workloads() -> Iterator[Workload]:
    cosine = replace(TOP_15, metric="cosine")
    project = partial(transforms.project_on_principal_components, component_count=50)
    fashion_pca = create_self_query_spec("fashion-mnist", 70_000, 784, project)
    covtype = create_self_query_spec("covtype", 581_012, 54, transforms.standardize_columns)
    for name, spec, task, target_speedup in [
        ("cells-100k", create_single_cell_spec(100_000), TOP_15, 5),
        ("cells-400k", create_single_cell_spec(400_000), TOP_15, 3),
        ("cells-1m", create_single_cell_spec(1_000_000), TOP_15, 2),
        ("fashion-pca", fashion_pca, TOP_15, 4),
        ("fashion-pca-k-90", fashion_pca, SearchTask(k=90), 8),
        ("fashion", create_self_query_spec("fashion-mnist", 70_000, 784), TOP_15, 2.5),
        ("covtype", covtype, TOP_15, 4),
        ("embeddings", create_self_query_spec("embeddings", 55_000, 384), cosine, 2.5),
        ("image-patches", create_self_query_spec(synthetic.make_image_patches, 300_000, 108), TOP_15, 2),
        ("image-embeddings", create_self_query_spec("image-embeddings", 70_000, 512), cosine, 2),
    ]:
        yield create_approximate_workload(f"approximate/{name}", spec, task, target_speedup)


def generate_large_workloads() -> Iterator[Workload]:
    """Yield workloads without a baseline, in which the number of queries is near the number of rows."""
    cells = DatasetSpec(synthetic.make_single_cells, 400_000, 50, 100_000, transform=transforms.add_labels)
    yield Workload(
        "large/predict-cells",
        cells,
        wrap_classifier(n_neighbors=TOP_15.k),
        validator_factory=ReferenceModel(k=TOP_15.k).create_class_validators,
    )
    noise = create_self_query_spec(synthetic.make_gaussian, 100_000, 64)
    yield _create_self_query_workload("large/self-query-noise", noise, TOP_15)
    k_candidates = [1, 2, 3, 5, 7, 10, 15, 20, 30]
    yield Workload(
        "large/grid-search-cells",
        replace(cells, row_count=100_000, query_count=100),
        partial(_fit_grid_search, k_candidates),
        validator_factory=partial(
            create_grid_search_validators, k_candidates=k_candidates, is_classifier=True
        ),
    )


def _fit_grid_search(k_candidates: list[int], dataset: Dataset) -> QueryFunction:
    fit = wrap_estimator(
        "knnfast:KNeighborsClassifierCV",
        cv=FOLD_COUNT,
        n_neighbors=k_candidates,
        weights=list(WEIGHT_CANDIDATES),
    )
    with warnings.catch_warnings():
        # At some dataset sizes the largest candidate is the best, which does not affect the timing.
        warnings.filterwarnings("ignore", "The best n_neighbors")
        return fit(dataset)
