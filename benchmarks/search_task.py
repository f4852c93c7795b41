"""A neighbour search, with its implementation in knnfast and in each baseline library."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Literal

import numpy as np
from joblib import cpu_count
from numpy.typing import ArrayLike
lazy import faiss
lazy import flannrust
lazy import napf
lazy import sparse_dot_topn
lazy from pykdtree import kdtree as pykdtree
lazy from scipy.sparse import csr_matrix
lazy from scipy.spatial import KDTree

from benchmarks.adapters import OutputKind, wrap_search
from benchmarks.datasets import Dataset, Table
from benchmarks.implementations import Implementation, QueryFunction, wrap_estimator
from benchmarks.results import get_library_name
lazy import knnfast

type Strategy = Literal["exact", "scan", "tree", "coded_tree", "cells", "projection"]

# Listed here because the private module that defines them differs between the revisions that are compared.
STRATEGIES: tuple[Strategy, ...] = ("exact", "scan", "tree", "coded_tree", "cells", "projection")
# joblib respects the CPU affinity mask, which some baselines ignore when they choose their own default.
CORE_COUNT = cpu_count()
MAX_TREE_COLUMNS = 64
SQUARED_DISTANCE_LIBRARIES = ("faiss", "flannrust", "napf")
MINKOWSKI_POWERS = frozendict(manhattan=1, euclidean=2, chebyshev=np.inf)
FAISS_METRICS = frozendict(
    euclidean="METRIC_L2",
    manhattan="METRIC_L1",
    chebyshev="METRIC_Linf",
    minkowski="METRIC_Lp",
    cosine="METRIC_INNER_PRODUCT",
    inner_product="METRIC_INNER_PRODUCT",
)


@dataclass(frozen=True)
class SearchTask:
    """A search for the `k` nearest rows or, if `radius` is set, for all rows within `radius`.

    Every `fit_*` method is an `Implementation` once its other arguments are bound.
    """

    k: int = 10
    metric: str = "euclidean"
    p: float = 2
    packed: bool = False
    radius: float | None = None
    # For the baselines that start threads in each call, which is slow for a single query.
    thread_count: int = CORE_COUNT

    def select_baselines(self, column_count: int) -> dict[str, Implementation]:
        """Return the baselines that support this search on dense rows, by name."""
        if self.packed:
            return {"faiss": self.fit_faiss}
        if self.metric == "nan_euclidean":
            return {"scikit-learn": self.fit_sklearn}
        metric, use_trees = self.metric, column_count <= MAX_TREE_COLUMNS
        wrap_intelex = partial(self.wrap_nearest_neighbors, "sklearnex.neighbors")
        use_euclidean_trees = use_trees and metric == "euclidean" and not self.radius
        candidates: list[tuple[str, Implementation, bool]] = [
            # intelex passes radius searches to scikit-learn.
            ("intelex", wrap_intelex(algorithm="brute"), metric != "hamming" and not self.radius),
            ("faiss", self.fit_faiss, metric != "hamming"),
            ("faiss, tuned", self.fit_tuned_faiss, metric in ("euclidean", "cosine")),
            ("scikit-learn", self.fit_sklearn, True),
            ("flannrust", self.fit_flannrust, use_trees and metric in ("euclidean", "manhattan")),
            ("napf", self.fit_napf, use_trees and metric in ("euclidean", "manhattan")),
            ("pykdtree", self.fit_pykdtree, use_euclidean_trees),
            ("SciPy", self.fit_scipy, use_trees and metric in (*MINKOWSKI_POWERS, "minkowski")),
            ("intelex kd_tree", wrap_intelex(algorithm="kd_tree"), use_euclidean_trees),
        ]
        return {name: baseline for name, baseline, is_supported in candidates if is_supported}

    def select_adapted_baselines(self, column_count: int, kind: OutputKind) -> dict[str, Implementation]:
        """Return the baselines of a Euclidean search, each followed by NumPy code for the output `kind`."""
        baselines = self.select_baselines(column_count)
        if self.radius and kind == "graph" and "SciPy" in baselines:
            baselines["SciPy"] = self.fit_scipy_radius_graph  # `fit_scipy` returns no distances
        return {
            name: wrap_search(baseline, kind, get_library_name(name) in SQUARED_DISTANCE_LIBRARIES)
            for name, baseline in baselines.items()
        }

    def fit_knnfast(self, dataset: Dataset, n_jobs: int = -1) -> QueryFunction:
        """Use `NearestNeighbors`, except for packed bits, which only `Index` supports."""
        if self.packed:
            return self.fit_index(dataset, n_jobs=n_jobs)
        return self.wrap_nearest_neighbors("knnfast", n_jobs=n_jobs)(dataset)

    def fit_index(
        self, dataset: Dataset, strategy: Strategy | Literal["auto"] = "auto", n_jobs: int = -1
    ) -> QueryFunction:
        index = knnfast.Index(
            dataset.X, metric=self.metric, p=self.p, packed=self.packed, algorithm=strategy, n_jobs=n_jobs
        )
        return lambda Q: index.query(Q, self.k)

    def fit_self_query(self, dataset: Dataset) -> QueryFunction:
        """Find the nearest other rows of each training row. The query function ignores its argument."""
        index = knnfast.Index(dataset.X, metric=self.metric, p=self.p, n_jobs=-1)
        return lambda Q: index.query(None, self.k)

    def wrap_nearest_neighbors(self, module: str, **params: object) -> Implementation:
        """Use the `NearestNeighbors` class of `module`."""
        params = {"metric": self.metric, "p": self.p, "n_jobs": self.thread_count} | params
        if self.radius:
            return wrap_estimator(
                f"{module}:NearestNeighbors", "radius_neighbors", radius=self.radius, **params
            )
        return wrap_estimator(f"{module}:NearestNeighbors", "kneighbors", n_neighbors=self.k, **params)

    def fit_sklearn(self, dataset: Dataset) -> QueryFunction:
        return self.wrap_nearest_neighbors("sklearn.neighbors")(dataset)

    def fit_graph(self, dataset: Dataset) -> QueryFunction:
        """Build the neighbour graph of the training rows. The query function ignores its argument."""
        build_graph = resolve_name(f"knnfast:{'radius_neighbors' if self.radius else 'kneighbors'}_graph")
        graph = build_graph(dataset.X, self.radius or self.k, mode="distance", include_self=True, n_jobs=-1)
        return lambda Q: graph

    def fit_scipy_radius_graph(self, dataset: Dataset) -> QueryFunction:
        tree, radius = build_scipy_tree(dataset.X), self.radius or 0
        return lambda Q: (
            build_scipy_tree(Q).sparse_distance_matrix(tree, radius, output_type="coo_matrix").tocsr()
        )

    def fit_scipy(self, dataset: Dataset) -> QueryFunction:
        tree, p = build_scipy_tree(dataset.X), self._minkowski_power
        if radius := self.radius:
            return lambda Q: tree.query_ball_point(
                np.asarray(Q), radius, p, workers=self.thread_count, return_sorted=False
            )
        return lambda Q: tree.query(np.asarray(Q), self.k, p=p, workers=self.thread_count)

    def prepare_faiss_rows(self, table: Table) -> np.ndarray:
        """For the cosine distance, normalize the rows so that faiss can rank them by inner product."""
        rows = np.asarray(table)
        if self.metric == "cosine":
            rows = rows.astype(np.float32)
            faiss.normalize_L2(rows)
        return rows

    def fit_faiss(self, dataset: Dataset) -> QueryFunction:
        column_count = dataset.X.shape[1]
        index: faiss.IndexBinaryFlat | faiss.IndexFlat
        if self.packed:
            index = faiss.IndexBinaryFlat(8 * column_count)
        else:
            index = faiss.IndexFlat(column_count, getattr(faiss, FAISS_METRICS[self.metric]))
            index.metric_arg = self.p
        index.add(self.prepare_faiss_rows(dataset.X))
        if not (radius := self.radius):
            return lambda Q: index.search(self.prepare_faiss_rows(Q), self.k)

        def search_radius(Q: Table) -> csr_matrix:
            assert isinstance(index, faiss.IndexFlat)
            offsets, distances, indices = index.range_search(self.prepare_faiss_rows(Q), radius**2)
            return csr_matrix((distances, indices, offsets), (Q.shape[0], index.ntotal))

        return search_radius

    def fit_tuned_faiss(self, dataset: Dataset) -> QueryFunction:
        configure_faiss_blas()
        return self.fit_faiss(dataset)

    def fit_sparse_dot_topn(self, dataset: Dataset) -> QueryFunction:
        """For sparse rows of equal norm, which the inner product ranks. A radius is a cosine distance."""
        columns = csr_matrix(dataset.X).T.tocsr()
        top_n, threshold = (columns.shape[1], 1 - self.radius) if self.radius else (self.k, None)
        return lambda Q: sparse_dot_topn.sp_matmul_topn(
            Q, columns, top_n, threshold, sort=not self.radius, n_threads=self.thread_count
        )

    def fit_flannrust(self, dataset: Dataset) -> QueryFunction:
        power, workers = self._minkowski_power, self.thread_count
        tree = flannrust.KDTree(dataset.X, leaf_size=24, metric=f"l{power}", threads=workers)
        if radius := self.radius:
            return lambda Q: _convert_ragged_lists(
                *tree.query_radius(Q, radius**power, sorted=False, workers=workers)
            )
        return lambda Q: tree.query(Q, self.k, workers=workers)

    def fit_napf(self, dataset: Dataset) -> QueryFunction:
        power = self._minkowski_power
        tree = napf.KDT(dataset.X, metric=power, leaf_size=24, nthread=self.thread_count)
        if radius := self.radius:
            return lambda Q: _convert_ragged_lists(*tree.radius_search(Q, radius**power, return_sorted=False))
        return lambda Q: tree.knn_search(Q, self.k)

    def fit_pykdtree(self, dataset: Dataset) -> QueryFunction:
        tree = pykdtree.KDTree(np.asarray(dataset.X))
        return lambda Q: tree.query(np.asarray(Q), self.k)

    @property
    def _minkowski_power(self) -> float:
        return MINKOWSKI_POWERS.get(self.metric, self.p)


def configure_faiss_blas() -> None:
    """Make faiss use BLAS for small batches too, with cache-sized blocks and AVX-512 if available."""
    # OpenBLAS reads this variable when it is loaded, which happens at the first use of `faiss` below.
    if {"AVX512_SKX", "X86_V4"} & set(np.show_config("dicts")["SIMD Extensions"].get("found", ())):
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    faiss.cvar.distance_compute_blas_threshold = 20
    faiss.cvar.distance_compute_blas_query_bs = 1024
    faiss.cvar.distance_compute_blas_database_bs = 512


def build_scipy_tree(X: Table) -> KDTree:
    return KDTree(np.asarray(X), leafsize=16, balanced_tree=False, compact_nodes=False)


def _convert_ragged_lists(indices: Iterable[ArrayLike], distances: Iterable[ArrayLike]) -> object:
    """Return scikit-learn's format for the result of a radius search, without copying the neighbours."""
    return tuple(np.fromiter(map(np.asarray, lists), object) for lists in (distances, indices))
