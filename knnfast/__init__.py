"""Exact k-nearest neighbours. The core needs only NumPy; the estimators are imported on first use."""

lazy from sklearn.neighbors import (
    VALID_METRICS,
    VALID_METRICS_SPARSE,
    KernelDensity,
    sort_graph_by_row_values,
)

from knnfast._core.filters import ExclusionFilter, KeyFilter, WindowFilter
from knnfast._core.info import info
from knnfast._core.pairwise import pairwise_distances
from knnfast._core.topk import topk
from knnfast._core.voting import vote
from knnfast._index import Index
lazy import knnfast.bench as bench  # noqa: F401
lazy import knnfast.dask as dask  # noqa: F401
lazy import knnfast.plot as plot  # noqa: F401
lazy from knnfast._diagnose import diagnose
lazy from knnfast._patch.installer import patch_sklearn, unpatch_sklearn
lazy from knnfast.estimators.centroids import NearestCentroid, NearestShrunkenCentroid
lazy from knnfast.estimators.classification import KNeighborsClassifier, RadiusNeighborsClassifier
lazy from knnfast.estimators.components_analysis import NeighborhoodComponentsAnalysis
lazy from knnfast.estimators.elimination import FeatureEliminator
lazy from knnfast.estimators.graphs import kneighbors_graph, radius_neighbors_graph
lazy from knnfast.estimators.imputation import KNNImputer
lazy from knnfast.estimators.local_outlier_factor import LocalOutlierFactor
lazy from knnfast.estimators.multilabel import MLkNN
lazy from knnfast.estimators.regression import KNeighborsRegressor, RadiusNeighborsRegressor
lazy from knnfast.estimators.trees import BallTree, KDTree
lazy from knnfast.estimators.tuning import KNeighborsClassifierCV, KNeighborsRegressorCV
lazy from knnfast.estimators.unsupervised import (
    KNeighborsTransformer,
    NearestNeighbors,
    RadiusNeighborsTransformer,
)

__version__ = "0.2.0"

# The submodules are omitted, since `dask` and `plot` need optional packages.
__all__ = [
    "VALID_METRICS",
    "VALID_METRICS_SPARSE",
    "BallTree",
    "ExclusionFilter",
    "FeatureEliminator",
    "Index",
    "KDTree",
    "KNNImputer",
    "KNeighborsClassifier",
    "KNeighborsClassifierCV",
    "KNeighborsRegressor",
    "KNeighborsRegressorCV",
    "KNeighborsTransformer",
    "KernelDensity",
    "KeyFilter",
    "LocalOutlierFactor",
    "MLkNN",
    "NearestCentroid",
    "NearestNeighbors",
    "NearestShrunkenCentroid",
    "NeighborhoodComponentsAnalysis",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "WindowFilter",
    "diagnose",
    "info",
    "kneighbors_graph",
    "pairwise_distances",
    "patch_sklearn",
    "radius_neighbors_graph",
    "sort_graph_by_row_values",
    "topk",
    "unpatch_sklearn",
    "vote",
]


def __dir__() -> list[str]:
    """List only `__all__`, so that introspection does not import the optional modules."""
    return __all__
