"""Functions that preprocess a dataset or add targets to it, for `DatasetSpec.transform`."""

import numpy as np
lazy import pandas as pd
lazy from scipy.sparse import csr_matrix
lazy from scipy.spatial.distance import cdist
lazy from sklearn.decomposition import PCA
lazy from sklearn.neighbors import KNeighborsTransformer
lazy from sklearn.preprocessing import StandardScaler

from benchmarks.datasets import Dataset, Table


def standardize_columns(dataset: Dataset) -> Dataset:
    scaler = StandardScaler().fit(dataset.X)
    return Dataset(scaler.transform(dataset.X), scaler.transform(dataset.Q), dataset.y)


def project_on_principal_components(dataset: Dataset, component_count: int) -> Dataset:
    pca = PCA(component_count, svd_solver="covariance_eigh").fit(dataset.X)
    return Dataset(pca.transform(dataset.X), pca.transform(dataset.Q), dataset.y)


def sort_by_decreasing_norm(dataset: Dataset) -> Dataset:
    """Put the rows in the worst order for a linear scan, in which it keeps finding nearer rows."""
    X = np.asarray(dataset.X)
    return dataset._replace(X=X[np.argsort(-np.linalg.norm(X, axis=1))])


def use_training_rows_as_queries(dataset: Dataset) -> Dataset:
    return dataset._replace(Q=dataset.X)


def add_missing_values(dataset: Dataset) -> Dataset:
    """Standardize the training rows, set 10% of their elements to NaN, and use them as the queries."""
    X = np.asarray(standardize_columns(dataset).X)
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    return Dataset(X, X)


def _compute_labels(X: Table, class_count: int = 10) -> np.ndarray:
    """Return classes of equal size, which are quantiles of the sum of columns 1 and 2."""
    columns = np.asarray(X.iloc[:, 1:3] if isinstance(X, pd.DataFrame) else X[:, 1:3])
    ranks = columns.sum(axis=1).argsort(kind="stable").argsort()
    return ranks * class_count // len(ranks)


def _compute_string_labels(X: Table) -> np.ndarray:
    return np.strings.add("class ", _compute_labels(X).astype(str))


def add_labels(dataset: Dataset, class_count: int = 10) -> Dataset:
    return dataset._replace(y=_compute_labels(dataset.X, class_count))


def add_high_cardinality_labels(dataset: Dataset) -> Dataset:
    return add_labels(dataset, min(10_000, dataset.X.shape[0] // 4))


def add_string_labels(dataset: Dataset) -> Dataset:
    return dataset._replace(y=_compute_string_labels(dataset.X))


def add_multilabel_targets(dataset: Dataset) -> Dataset:
    """Add a sparse indicator matrix with two of 1,000 labels in each row."""
    first_labels = _compute_labels(dataset.X, 999)
    labels = np.column_stack([first_labels, first_labels + 1]).ravel()
    return dataset._replace(y=csr_matrix((np.ones_like(labels), labels, np.arange(0, len(labels) + 1, 2))))


def add_regression_targets(dataset: Dataset) -> Dataset:
    return dataset._replace(y=np.asarray(dataset.X).sum(axis=1))


def convert_to_frames(dataset: Dataset) -> Dataset:
    """Return data frames with boolean, integer and float columns, and a series of string labels."""
    X, Q = (
        pd.DataFrame(np.asarray(table)).astype({0: bool, 3: int}).add_prefix("column")
        for table in (dataset.X, dataset.Q)
    )
    return Dataset(X, Q, pd.Series(_compute_string_labels(dataset.X)))


def convert_to_distance_matrices(dataset: Dataset) -> Dataset:
    X, Q = np.asarray(dataset.X), np.asarray(dataset.Q)
    return Dataset(cdist(X, X), cdist(Q, X))


def convert_to_neighbor_graphs(dataset: Dataset) -> Dataset:
    transformer = KNeighborsTransformer(n_neighbors=30).fit(dataset.X)
    return Dataset(transformer.transform(dataset.X), transformer.transform(dataset.Q))
