"""Workloads for filters, removal, counts, the inner product and Jaccard."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
lazy import faiss

from benchmarks import synthetic
from benchmarks.datasets import Dataset, DatasetSpec
from benchmarks.implementations import QueryFunction
from benchmarks.search_task import CORE_COUNT, SearchTask, build_scipy_tree
from benchmarks.validation.outputs import Validator, create_value_validator
from benchmarks.validation.searches import compute_reference_distances, create_neighbor_validator
from benchmarks.workloads.base import Workload, create_model_workload, create_validator_factory
lazy import knnfast

TASK = SearchTask()
GROUP_SIZE = 40
ROWS_PER_TENANT = 200
MASK_FRACTION = 0.3
REMOVAL_STRIDE = 10
COUNT_RADIUS = 25  # metres, which contain a few thousand points of `lidar`


def generate_feature_workloads() -> Iterator[Workload]:
    yield create_model_workload(
        "feature/new-mask",
        DatasetSpec(synthetic.make_unit_embeddings, 55_000, 384, 100),
        _fit_masked_search,
        {"faiss": _fit_masked_faiss},
        target_speedup=2,
        include_fit=False,
        validator_factory=partial(_create_filter_validators, _create_mask),
    )
    yield create_model_workload(
        "feature/other-groups",
        DatasetSpec(synthetic.make_low_rank, 50_000, 64, 1, transform=_use_rows_as_queries),
        _fit_group_search,
        {"knnfast, no filter": TASK.fit_self_query},
        target_speedup=0.6,
        validator_factory=partial(_create_filter_validators, _mask_other_groups),
    )
    yield create_model_workload(
        "feature/tenants",
        DatasetSpec(synthetic.make_gaussian, 200_000, 64, 10_000),
        _fit_tenant_search,
        {"knnfast, an index for each": _fit_tenant_indexes},
        target_speedup=0.5,
        validator_factory=partial(_create_filter_validators, _mask_tenant),
    )
    yield create_model_workload(
        "feature/after-removal",
        DatasetSpec(synthetic.make_uniform, 200_000, 3, 100_000, "float64"),
        _fit_and_remove_rows,
        {"knnfast, a new index": _fit_remaining_rows},
        target_speedup=0.7,
        include_fit=False,
        validator_factory=partial(_create_filter_validators, _mask_remaining_rows),
    )
    yield Workload(
        "feature/counts",
        DatasetSpec("lidar", 500_000, 3, 20_000, "float64"),
        _fit_counts,
        {"SciPy": _fit_scipy_counts},
        target_speedup=2,
        validator_factory=_create_count_validators,
    )
    products, jaccard = SearchTask(metric="inner_product"), SearchTask(metric="jaccard", packed=True)
    yield Workload(
        "feature/inner-product",
        DatasetSpec(_make_embeddings_of_unequal_norms, 50_000, 384, 5_000),
        products.fit_index,
        {"faiss, tuned": products.fit_tuned_faiss},
        target_speedup=3,
        validator_factory=create_validator_factory(products),
    )
    yield create_model_workload(
        "feature/jaccard",
        DatasetSpec(synthetic.make_random_bytes, 200_000, 128, 1_000, "uint8"),
        jaccard.fit_index,
        {"knnfast, Hamming": replace(jaccard, metric="hamming").fit_index},
        target_speedup=0.6,
        validator_factory=create_validator_factory(jaccard),
    )


def _make_embeddings_of_unequal_norms(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    return synthetic.make_unit_embeddings(rng, row_count, column_count) * rng.uniform(0.5, 2, (row_count, 1))


def _use_rows_as_queries(dataset: Dataset) -> Dataset:
    return Dataset(dataset.X, dataset.X)


def _create_filter_validators(
    create_mask: Callable[[int, int], np.ndarray], dataset: Dataset, query_indices: np.ndarray
) -> Iterator[Validator]:
    """`create_mask(query_index, row_count)` marks the rows that a query may match."""
    all_distances = compute_reference_distances(TASK, dataset, query_indices)
    for query_index, distances in zip(query_indices, all_distances, strict=True):
        is_allowed = create_mask(query_index, len(distances))
        yield create_neighbor_validator(TASK, np.where(is_allowed, distances, np.inf))


def _create_mask(query_index: int, row_count: int) -> np.ndarray:
    return np.random.default_rng(query_index).random(row_count) < MASK_FRACTION


def _search_under_masks(
    search: Callable[[np.ndarray, np.ndarray], object], dataset: Dataset
) -> QueryFunction:
    masks = [_create_mask(index, dataset.X.shape[0]) for index in range(dataset.Q.shape[0])]
    return lambda Q: [search(np.asarray(Q[i : i + 1]), masks[i]) for i in range(Q.shape[0])]


def _fit_masked_search(dataset: Dataset) -> QueryFunction:
    index = knnfast.Index(dataset.X)
    return _search_under_masks(lambda query, mask: index.query(query, TASK.k, where=mask), dataset)


def _fit_masked_faiss(dataset: Dataset) -> QueryFunction:
    index = faiss.IndexFlatL2(dataset.X.shape[1])
    index.add(np.asarray(dataset.X))

    def search(query: np.ndarray, mask: np.ndarray) -> object:
        library: Any = faiss  # its stubs lack the signatures of the Python wrappers
        selector = library.IDSelectorBitmap(np.packbits(mask, bitorder="little"))
        return index.search(query, TASK.k, params=library.SearchParameters(sel=selector))

    return _search_under_masks(search, dataset)


def _mask_other_groups(query_index: int, row_count: int) -> np.ndarray:
    return np.arange(row_count) // GROUP_SIZE != query_index // GROUP_SIZE


def _fit_group_search(dataset: Dataset) -> QueryFunction:
    index, groups = knnfast.Index(dataset.X), np.arange(dataset.X.shape[0]) // GROUP_SIZE
    return lambda Q: index.query(None, TASK.k, where=knnfast.KeyFilter(groups, "!="))


def _mask_tenant(query_index: int, row_count: int) -> np.ndarray:
    """Rows and queries are assigned to the tenants in turn."""
    return (np.arange(row_count) - query_index) % (row_count // ROWS_PER_TENANT) == 0


def _fit_tenant_search(dataset: Dataset) -> QueryFunction:
    index, tenant_count = knnfast.Index(dataset.X), dataset.X.shape[0] // ROWS_PER_TENANT
    tenants = np.arange(len(index)) % tenant_count
    return lambda Q: index.query(
        Q, TASK.k, where=knnfast.KeyFilter(tenants, "==", np.arange(Q.shape[0]) % tenant_count)
    )


def _fit_tenant_indexes(dataset: Dataset) -> QueryFunction:
    tenant_count = dataset.X.shape[0] // ROWS_PER_TENANT
    indexes = [knnfast.Index(dataset.X[tenant::tenant_count]) for tenant in range(tenant_count)]
    return lambda Q: [index.query(Q[tenant::tenant_count], TASK.k) for tenant, index in enumerate(indexes)]


def _mask_remaining_rows(query_index: int, row_count: int) -> np.ndarray:
    return np.arange(row_count) % REMOVAL_STRIDE != 0


def _fit_and_remove_rows(dataset: Dataset) -> QueryFunction:
    index = knnfast.Index(dataset.X)
    for row_index in range(0, len(index), REMOVAL_STRIDE):
        index.remove_rows(row_index)
    return lambda Q: index.query(Q, TASK.k)


def _fit_remaining_rows(dataset: Dataset) -> QueryFunction:
    return TASK.fit_index(dataset._replace(X=dataset.X[_mask_remaining_rows(0, dataset.X.shape[0])]))


def _fit_counts(dataset: Dataset) -> QueryFunction:
    return partial(knnfast.Index(dataset.X).count_within_radius, radius=COUNT_RADIUS)


def _fit_scipy_counts(dataset: Dataset) -> QueryFunction:
    tree = build_scipy_tree(dataset.X)
    return lambda Q: tree.query_ball_point(
        np.asarray(Q), COUNT_RADIUS, workers=CORE_COUNT, return_length=True
    )


def _create_count_validators(dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
    for distances in compute_reference_distances(TASK, dataset, query_indices):
        yield create_value_validator(values=np.count_nonzero(distances <= COUNT_RADIUS))
