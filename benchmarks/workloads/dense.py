"""Workloads for dense searches, neighbour graphs, `topk` and `pairwise_distances`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import synthetic, transforms
from benchmarks.datasets import Dataset, DatasetSpec
from benchmarks.implementations import (
    Implementation,
    QueryFunction,
    select_sklearn_pairwise_baselines,
    wrap_classifier,
    wrap_function,
    wrap_pairwise_function,
    wrap_row_by_row,
)
from benchmarks.search_task import SearchTask
from benchmarks.synthetic import make_gaussian, make_uniform
from benchmarks.validation.predictions import ReferenceModel
from benchmarks.validation.searches import create_distance_validators, create_precomputed_validators
from benchmarks.workloads.base import (
    Workload,
    create_model_workload,
    create_search_workload,
    create_validator_factory,
)

LETTER = DatasetSpec("letter", 16_000, 16, 4_000, "float64")


def generate_scan_workloads() -> Iterator[Workload]:
    """Yield searches on data for which a spatial index is of little use, including adversarial data."""
    euclidean, cosine, manhattan = SearchTask(), SearchTask(metric="cosine"), SearchTask(metric="manhattan")
    gaussian = DatasetSpec(make_gaussian, 100_000, 64, 5_000)
    bits = DatasetSpec(synthetic.make_random_bytes, 500_000, 32, 5_000, "uint8")
    categories = DatasetSpec(synthetic.make_category_codes, 50_000, 64, 1_000, "uint8")
    for name, spec, task, target_speedup in [
        ("gauss", DatasetSpec(make_gaussian, 100_000, 128, 10_000), euclidean, 4),
        ("float64", DatasetSpec(make_gaussian, 200_000, 32, 10_000, "float64"), euclidean, 6),
        ("cosine", DatasetSpec(make_gaussian, 50_000, 768, 5_000), cosine, 4),
        ("k-316", gaussian, SearchTask(k=316), 3),
        ("manhattan", replace(gaussian, query_count=2_000), manhattan, 8),
        ("fashion-manhattan", DatasetSpec("fashion-mnist", 60_000, 784, 1_000), replace(manhattan, k=5), 7),
        ("minkowski-3", DatasetSpec(make_gaussian, 50_000, 32, 500), SearchTask(metric="minkowski", p=3), 30),
        ("chebyshev", DatasetSpec(make_gaussian, 100_000, 32, 2_000), SearchTask(metric="chebyshev"), 20),
        ("packed-bits", bits, SearchTask(metric="hamming", packed=True), 3),
        ("categories", categories, SearchTask(metric="hamming"), 50),
        ("heavy-tails", replace(gaussian, source=synthetic.make_heavy_tailed), euclidean, 3),
        ("sentinels", replace(gaussian, source=synthetic.make_gaussian_with_sentinels), euclidean, 3),
        ("tight-far-clusters", replace(gaussian, source=synthetic.make_tight_far_clusters), euclidean, 3),
        ("sorted-rows", replace(gaussian, transform=transforms.sort_by_decreasing_norm), euclidean, 3),
        ("embeddings", DatasetSpec("embeddings", 50_000, 384, 5_000), cosine, 3),
    ]:
        yield create_search_workload(f"scan/{name}", spec, task, target_speedup)


def generate_pruning_workloads() -> Iterator[Workload]:
    """Yield searches in which a k-d tree or a PCA projection can exclude most rows."""
    top_5, top_10 = SearchTask(k=5), SearchTask(k=10)
    for name, transform in [("fashion", None), ("fashion-standardised", transforms.standardize_columns)]:
        spec = DatasetSpec("fashion-mnist", 60_000, 784, 10_000, transform=transform)
        workload = create_search_workload(f"prune/{name}", spec, top_5, target_speedup=8)
        yield workload
        yield replace(
            workload,
            name=f"scan/{name}",
            knnfast=partial(top_5.fit_index, strategy="scan"),
            target_speedup=4,
            shares_baselines_with=workload.name,
        )
    covtype = DatasetSpec("covtype", 571_000, 54, 10_000)
    for name, spec, task, target_speedup in [
        ("uniform-3", DatasetSpec(make_uniform, 1_000_000, 3, 500_000, "float64"), top_10, 5),
        ("uniform-8", DatasetSpec(make_uniform, 200_000, 8, 50_000, "float64"), top_10, 4),
        ("lidar", DatasetSpec("lidar", 323_000, 3, 200_000, "float64"), top_10, 3),
        ("cities", DatasetSpec("cities", 135_000, 2, 100_000, "float64"), top_5, 2),
        ("letter", LETTER, top_5, 3),
        ("covtype", covtype, top_5, 2),
        ("covtype-standardised", replace(covtype, transform=transforms.standardize_columns), top_5, 3),
    ]:
        yield create_search_workload(f"prune/{name}", spec, task, target_speedup)


def generate_single_query_workloads() -> Iterator[Workload]:
    """Yield workloads that measure latency, with one query per call."""
    task = SearchTask(thread_count=1)
    yield create_model_workload(
        "one-row/predict",
        replace(LETTER, query_count=1_000),
        wrap_row_by_row(wrap_classifier()),
        _wrap_row_by_row(replace(task, k=5).select_adapted_baselines(LETTER.column_count, "classes")),
        target_speedup=15,
        validator_factory=ReferenceModel().create_class_validators,
        include_fit=False,
    )
    for spec, target_speedup in [
        (DatasetSpec(make_uniform, 200_000, 3, 1_000, "float64"), 1),
        (DatasetSpec(make_gaussian, 16_000, 16, 1_000), 3),
        (DatasetSpec(make_gaussian, 100_000, 128, 100), 3),
    ]:
        yield Workload(
            f"one-row/query-{spec.column_count}",
            spec,
            wrap_row_by_row(task.fit_index),
            _wrap_row_by_row(task.select_baselines(spec.column_count)),
            target_speedup=target_speedup,
            validator_factory=create_validator_factory(task),
            include_fit=False,
        )


def _wrap_row_by_row(baselines: Mapping[str, Implementation]) -> dict[str, Implementation]:
    return {name: wrap_row_by_row(baseline) for name, baseline in baselines.items()}


def generate_function_workloads() -> Iterator[Workload]:
    """Yield workloads for `topk`, whose score matrix is `Q`, and for `pairwise_distances`."""
    k = 10
    topk = Workload(
        "call/topk",
        DatasetSpec(make_gaussian, 1, 50_000, 2_000),
        wrap_function("knnfast:topk", k=k),
        {"NumPy top_k": partial(_fit_top_k, k), "NumPy argpartition": partial(_fit_argpartition, k)},
        target_speedup=20,
        validator_factory=partial(create_precomputed_validators, SearchTask(k)),
    )
    yield topk
    yield replace(
        topk, name="call/topk-kmin", baselines={"faiss": wrap_function("faiss:kmin", k=k)}, target_speedup=1
    )
    for metric, scipy_metric in [("euclidean", "euclidean"), ("manhattan", "cityblock")]:
        yield Workload(
            f"call/pairwise-{metric}",
            DatasetSpec(make_gaussian, 4_000, 64, 4_000, "float64"),
            wrap_pairwise_function("knnfast:pairwise_distances", metric),
            {
                "SciPy": wrap_pairwise_function("scipy.spatial.distance:cdist", scipy_metric),
                **select_sklearn_pairwise_baselines(metric),
            },
            target_speedup=4,
            validator_factory=partial(create_distance_validators, metric),
        )


def _fit_top_k(k: int, dataset: Dataset) -> QueryFunction:
    return lambda scores: np.top_k(np.asarray(scores), k, mode="smallest")


def _fit_argpartition(k: int, dataset: Dataset) -> QueryFunction:
    return lambda scores: np.argpartition(np.asarray(scores), k)[:, :k]


def generate_radius_and_graph_workloads() -> Iterator[Workload]:
    # Each radius gives about 30 neighbours per query.
    for spec, radius in [
        (DatasetSpec(make_uniform, 200_000, 3, 100_000, "float64"), 0.033),
        (DatasetSpec(make_gaussian, 20_000, 64, 10_000, "float64"), 8.4),
    ]:
        radius_task = SearchTask(radius=radius)
        yield Workload(
            f"radius/search-{spec.column_count}",
            spec,
            radius_task.fit_knnfast,
            radius_task.select_baselines(spec.column_count),
            target_speedup=3,
            validator_factory=create_validator_factory(radius_task),
        )
        for name, task in [("radius", radius_task), ("nearest", SearchTask())]:
            yield Workload(
                f"graph/{name}-{spec.column_count}",
                replace(spec, transform=transforms.use_training_rows_as_queries),
                task.fit_graph,
                task.select_adapted_baselines(spec.column_count, "graph"),
                target_speedup=3,
                validator_factory=create_validator_factory(task),
            )
