"""Times libraries that search for neighbours, with and without knnfast: `python -m benchmarks.clients`."""

import argparse
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
from sklearn import cluster, manifold, neighbors, semi_supervised
from sklearn.datasets import load_iris
from sklearn.preprocessing import scale
lazy import anndata
lazy import scanpy
lazy import umap

import knnfast
from benchmarks import synthetic
from benchmarks.datasets import load_real_dataset
from knnfast.bench._timing import iter_runs, time_call

TIME_BUDGET_SECONDS = 4
GRAPH_K = 15


class Client(NamedTuple):
    name: str
    shape: tuple[int, ...]
    run_alone: Callable[[], object]
    run_with_knnfast: Callable[[], object] | None = None  # None is the same code under `patch_sklearn`


def iter_clients(data_directory: Path) -> Iterator[Client]:
    rng = np.random.default_rng(0)
    diamonds = scale(np.asarray(load_real_dataset("diamonds", data_directory)[0], float))[:43_000]
    covtype, classes = map(np.asarray, load_real_dataset("covtype", data_directory))
    sample = rng.permutation(len(covtype))[:60_000]
    X, y = scale(covtype[sample, :7].astype(float)), classes[sample].astype(int)
    wide = synthetic.make_low_rank(rng, 30_000, 50).astype(np.float32)
    iris, species = load_iris(return_X_y=True)
    known = np.where(np.arange(len(y)) % 10, -1, y)

    def call(path: str, method: str, *arguments: np.ndarray, **options: object) -> Callable[[], object]:
        return lambda: getattr(resolve_name(path)(**options), method)(*arguments)

    yield Client("LocalOutlierFactor", diamonds.shape, lambda: neighbors.LocalOutlierFactor().fit(diamonds))
    yield Client("DBSCAN", X.shape, lambda: cluster.DBSCAN(0.3).fit(X))
    yield Client("LabelSpreading", X.shape, lambda: semi_supervised.LabelSpreading("knn").fit(X, known))
    yield Client("Isomap", X[:2000].shape, lambda: manifold.Isomap(n_neighbors=10).fit(X[:2000]))
    yield Client(
        "KNeighborsClassifier",
        iris.shape,
        lambda: neighbors.KNeighborsClassifier().fit(iris, species).predict(iris),
    )
    yield Client("TomekLinks", X.shape, call("imblearn.under_sampling:TomekLinks", "fit_resample", X, y))
    yield Client("SMOTE", X.shape, call("imblearn.over_sampling:SMOTE", "fit_resample", X, y))
    yield Client("pyod KNN", diamonds.shape, call("pyod.models.knn:KNN", "fit", diamonds))
    yield Client(
        "HDBSCAN",
        X[:20_000].shape,
        lambda: cluster.HDBSCAN(GRAPH_K, copy=True).fit(X[:20_000]),
        partial(_cluster_graph, X[:20_000]),
    )
    yield Client("UMAP", wide.shape, lambda: umap.UMAP(GRAPH_K).fit(wide), partial(_embed_graph, wide))
    yield Client(
        "scanpy.pp.neighbors",
        wide.shape,
        partial(_compute_scanpy_neighbors, wide, None),
        partial(_compute_scanpy_neighbors, wide, knnfast.KNeighborsTransformer(n_neighbors=GRAPH_K)),
    )


def _cluster_graph(X: np.ndarray) -> object:
    graph = knnfast.kneighbors_graph(X, 2 * GRAPH_K, mode="distance", symmetrize="union")
    return cluster.HDBSCAN(GRAPH_K, metric="precomputed", copy=False).fit(graph)


def _embed_graph(X: np.ndarray) -> object:
    distances, indices = knnfast.Index(X).query(None, GRAPH_K, include_self=True)
    return umap.UMAP(GRAPH_K, precomputed_knn=(indices, distances)).fit(X)


def _compute_scanpy_neighbors(X: np.ndarray, transformer: Any) -> None:
    scanpy.pp.neighbors(anndata.AnnData(X), GRAPH_K, n_pcs=0, transformer=transformer)


def _run_patched(function: Callable[[], object]) -> None:
    with knnfast.patch_sklearn():
        function()


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the fastest of at least two runs, since the first may compile code."""
    return min(time_call(function)[0] for _ in iter_runs(TIME_BUDGET_SECONDS, 2))


def print_table() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of the real datasets")
    parser.add_argument("--only", default="", help="a regular expression for the names of the clients")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Client | Rows × columns | Alone (s) | With knnfast (s) | Speedup |\n|---|--:|--:|--:|--:|")
    for name, (row_count, column_count), run_alone, run_with_knnfast in iter_clients(arguments.data):
        if not re.search(arguments.only, name):
            continue
        try:
            baseline = measure_seconds(run_alone)
        except ImportError:
            print(f"| {name} | is not installed | | | |")
            continue
        seconds = measure_seconds(run_with_knnfast or partial(_run_patched, run_alone))
        times = f"{baseline:.2g} | {seconds:.2g} | {baseline / seconds:.1f}"
        print(f"| {name} | {row_count:,} × {column_count} | {times} |", flush=True)


if __name__ == "__main__":
    print_table()
