"""The interface of the code that a benchmark times, and adapters from estimators and functions to it."""

__lazy_modules__ = ["sklearn.base"]

from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name

from sklearn.base import BaseEstimator

from benchmarks.datasets import Dataset, Table

type QueryFunction = Callable[[Table], object]
# An implementation fits on a dataset and returns the function that processes queries. It is pickled for a
# worker process, so it must be a module-level function, a bound method or a `partial` of one.
type Implementation = Callable[[Dataset], QueryFunction]
# An import path of the form "module:name", or a function that returns an estimator.
type EstimatorFactory = str | Callable[..., BaseEstimator]


def wrap_estimator(factory: EstimatorFactory, method: str = "predict", **params: object) -> Implementation:
    """Return an implementation that fits `factory(**params)` and passes the queries to its `method`."""
    return partial(_fit_estimator, factory, method, params)


def _fit_estimator(
    factory: EstimatorFactory, method: str, params: Mapping[str, object], dataset: Dataset
) -> QueryFunction:
    create_estimator = resolve_name(factory) if isinstance(factory, str) else factory
    return getattr(create_estimator(**params).fit(dataset.X, dataset.y), method)


def wrap_scaled(scaler_name: str, implementation: Implementation) -> Implementation:
    """Return an implementation that first applies the scaler of that name in scikit-learn."""
    return partial(_fit_scaled, scaler_name, implementation)


def _fit_scaled(scaler_name: str, implementation: Implementation, dataset: Dataset) -> QueryFunction:
    scaler = resolve_name(f"sklearn.preprocessing:{scaler_name}")()
    query = implementation(dataset._replace(X=scaler.fit_transform(dataset.X)))
    return lambda Q: query(scaler.transform(Q))


def wrap_classifier(method: str = "predict", **params: object) -> Implementation:
    return wrap_estimator("knnfast:KNeighborsClassifier", method, **params)


def wrap_function(import_path: str, **params: object) -> Implementation:
    """Return an implementation that ignores the training rows and calls `function(Q, **params)`."""
    return partial(_bind_function, import_path, params)


def _bind_function(import_path: str, params: Mapping[str, object], dataset: Dataset) -> QueryFunction:
    return partial(resolve_name(import_path), **params)


def wrap_pairwise_function(import_path: str, metric: str, **params: object) -> Implementation:
    """Return an implementation that calls `function(Q, X, metric=metric, **params)`."""
    return partial(_bind_pairwise_function, import_path, {"metric": metric, **params})


def _bind_pairwise_function(
    import_path: str, params: Mapping[str, object], dataset: Dataset
) -> QueryFunction:
    compute_distances = resolve_name(import_path)
    return lambda Q: compute_distances(Q, dataset.X, **params)


def select_sklearn_pairwise_baselines(metric: str) -> dict[str, Implementation]:
    """joblib's threads help some metrics, and slow down those that use BLAS."""
    wrap = partial(wrap_pairwise_function, "sklearn.metrics:pairwise_distances", metric)
    return {"scikit-learn": wrap(), "scikit-learn, n_jobs": wrap(n_jobs=-1)}


def wrap_row_by_row(implementation: Implementation) -> Implementation:
    """Return an implementation that calls the query function of `implementation` once per query."""
    return partial(_fit_row_by_row, implementation)


def _fit_row_by_row(implementation: Implementation, dataset: Dataset) -> QueryFunction:
    query = implementation(dataset)
    return lambda Q: [query(Q[index : index + 1]) for index in range(Q.shape[0])]
