"""Approximate baselines that find the nearest other rows of each training row, and their tuning.

Every implementation here returns k + 1 indices per row, since the libraries include the row itself.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import faiss
lazy import pynndescent

from benchmarks.datasets import Dataset, read_dataset
from benchmarks.implementations import Implementation, QueryFunction
from benchmarks.measurement import warm_up
from benchmarks.results import MIN_RECALL, Result
from benchmarks.search_task import CORE_COUNT, FAISS_METRICS, SearchTask, configure_faiss_blas
from benchmarks.validation.recall import RecallReference
from knnfast.bench._timing import time_call

# Each tuple is in order of increasing build time.
PYNNDESCENT_K_FACTORS = (1, 2, 3)
IVF_LIST_FACTORS = (0.5, 1, 2, 4)  # nlist / sqrt(row count)
HNSW_LINK_COUNTS = (16, 32)
# Numba compiles some of pynndescent's code paths only for inputs of this size.
PYNNDESCENT_WARM_UP_ROW_COUNT = 20_000
# With faiss's default of 256, k-means dominates the build time.
IVF_TRAINING_ROWS_PER_LIST = 64
BUILD_BATCH_COUNT = 16
SEARCH_WIDTH_GROWTH = 1.1


class Trial(NamedTuple):
    """One build of a baseline, with the lowest search setting that reaches `MIN_RECALL`, if any does."""

    implementation: Implementation
    result: Result
    build_seconds: float


# Takes a dataset path, the reference and a limit in seconds on the projected time. Runs in a worker process.
type Tuner = Callable[[Path, RecallReference, float], Trial]


def select_approximate_baselines(task: SearchTask) -> dict[str, Sequence[Tuner]]:
    """Return the tuners of each baseline, in order of increasing build time."""
    return {
        "pynndescent": [partial(_tune_pynndescent, task, factor) for factor in PYNNDESCENT_K_FACTORS],
        "faiss IVF": [FaissIVF(task, factor).tune for factor in IVF_LIST_FACTORS],
        "faiss HNSW": [FaissHNSW(task, link_count).tune for link_count in HNSW_LINK_COUNTS],
    }


def _fit_pynndescent(task: SearchTask, n_neighbors: int, dataset: Dataset) -> QueryFunction:
    index = pynndescent.NNDescent(
        dataset.X, task.metric, n_neighbors=n_neighbors, random_state=0, n_jobs=CORE_COUNT
    )
    return lambda Q: index.neighbor_graph[0][:, : task.k + 1]


def _tune_pynndescent(
    task: SearchTask, k_factor: int, dataset_path: Path, reference: RecallReference, max_seconds: float
) -> Trial:
    """Time a complete run, whatever `max_seconds` is, because the build itself produces the neighbours."""
    dataset, n_neighbors = read_dataset(dataset_path), k_factor * task.k + 1
    implementation = partial(_fit_pynndescent, task, n_neighbors)
    warm_up(implementation, dataset, PYNNDESCENT_WARM_UP_ROW_COUNT)
    seconds, neighbors = time_call(lambda: np.asarray(implementation(dataset)(dataset.Q)))
    recall = reference.compute_recall(np.asarray(dataset.X), neighbors[reference.row_indices])
    result = Result(seconds=seconds, run_count=1, recall=recall, setting=f"n_neighbors={n_neighbors}")
    return Trial(implementation, result, seconds)


@dataclass(frozen=True)
class FaissBaseline:
    """A faiss index with fixed build parameters. Its search width is `nprobe` or `efSearch`."""

    task: SearchTask

    def create_index(self, rows: np.ndarray, metric: int) -> faiss.Index:
        """Return an empty index that is trained on `rows`."""
        raise NotImplementedError

    def set_search_width(self, index: faiss.Index, search_width: int) -> str:
        """Configure `index`, and return a description of all its parameters."""
        raise NotImplementedError

    def fit(self, search_width: int, dataset: Dataset) -> QueryFunction:
        rows, index = self._prepare_index(dataset)
        # An HNSW graph depends on the batches, so they must be the same as in `tune`.
        _time_insertion(index, rows, max_seconds=math.inf)
        self.set_search_width(index, search_width)
        return lambda Q: index.search(rows, self.task.k + 1)[1]

    def tune(self, dataset_path: Path, reference: RecallReference, max_seconds: float) -> Trial:
        """Build once, and widen the search of the sampled rows until it reaches `MIN_RECALL`.

        Stop as soon as the projected time for the build and all rows exceeds `max_seconds`.
        """
        dataset, search_width = read_dataset(dataset_path), 1
        warm_up(partial(self.fit, search_width), dataset)
        training_seconds, (rows, index) = time_call(self._prepare_index, dataset)
        build_seconds = training_seconds + _time_insertion(index, rows, max_seconds - training_seconds)
        result = Result(seconds=build_seconds)
        while result["seconds"] <= max_seconds:
            setting = self.set_search_width(index, search_width)
            seconds, (_, neighbors) = time_call(index.search, rows[reference.row_indices], self.task.k + 1)
            result = Result(
                seconds=build_seconds + seconds * len(rows) / len(neighbors),
                recall=reference.compute_recall(np.asarray(dataset.X), neighbors),
                setting=setting,
            )
            if result["recall"] >= MIN_RECALL or search_width >= len(rows):
                break
            search_width = math.ceil(SEARCH_WIDTH_GROWTH * search_width)
        return Trial(partial(self.fit, search_width), result, build_seconds)

    def _prepare_index(self, dataset: Dataset) -> tuple[np.ndarray, faiss.Index]:
        configure_faiss_blas()
        rows = self.task.prepare_faiss_rows(dataset.X)
        return rows, self.create_index(rows, getattr(faiss, FAISS_METRICS[self.task.metric]))


def _time_insertion(index: faiss.Index, rows: np.ndarray, max_seconds: float) -> float:
    """Add `rows` in batches, and return the time. Return a projection instead if it exceeds `max_seconds`."""
    batch_times = (time_call(index.add, batch)[0] for batch in np.array_split(rows, BUILD_BATCH_COUNT))
    for seconds in itertools.accumulate(batch_times):
        if (projected_seconds := seconds * len(rows) / index.ntotal) > max_seconds:
            break
    return projected_seconds


@dataclass(frozen=True)
class FaissIVF(FaissBaseline):
    list_factor: float

    def create_index(self, rows: np.ndarray, metric: int) -> faiss.Index:
        list_count = math.ceil(self.list_factor * math.sqrt(len(rows)))
        index = faiss.IndexIVFFlat(faiss.IndexFlat(rows.shape[1], metric), rows.shape[1], list_count, metric)
        index.cp.max_points_per_centroid = IVF_TRAINING_ROWS_PER_LIST
        index.cp.min_points_per_centroid = 1  # suppresses a warning on small inputs
        index.train(rows)
        return index

    def set_search_width(self, index: faiss.Index, search_width: int) -> str:
        assert isinstance(index, faiss.IndexIVFFlat)
        index.nprobe = search_width
        return f"nlist={index.nlist}, nprobe={search_width}"


@dataclass(frozen=True)
class FaissHNSW(FaissBaseline):
    link_count: int

    def create_index(self, rows: np.ndarray, metric: int) -> faiss.Index:
        return faiss.IndexHNSWFlat(rows.shape[1], self.link_count, metric)

    def set_search_width(self, index: faiss.Index, search_width: int) -> str:
        assert isinstance(index, faiss.IndexHNSWFlat)
        index.hnsw.efSearch = search_width
        return f"M={self.link_count}, efSearch={search_width}"
