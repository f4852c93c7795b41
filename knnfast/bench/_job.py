"""The work that a benchmark measures: building a model on the rows, and querying it."""

import dataclasses
from typing import Any, Self

import numpy as np

from knnfast._core.arrays import Array, is_sparse
from knnfast._core.dataframes import is_dataframe, wrap_frame
from knnfast._core.metrics import NATIVE_METRIC_NAMES
from knnfast._core.table_batches import Table, count_rows, slice_rows
from knnfast._index import Index
from knnfast.bench._digests import hash_arrays
from knnfast.bench._input import convert_column
lazy from knnfast.estimators.classification import KNeighborsClassifier
lazy from knnfast.estimators.regression import KNeighborsRegressor
lazy from knnfast.estimators.unsupervised import NearestNeighbors

# The limits of the sample that runs on the portable kernels, which are about ten times slower.
_SAMPLE_ROWS = 20_000
_SAMPLE_ELEMENTS = 2_000_000
_SAMPLE_QUERIES = 200
_SINGLE_QUERY_COUNT = 256


@dataclasses.dataclass(frozen=True)
class Job:
    rows: Table
    queries: Table | None  # None searches each row among the others
    targets: Array | None
    k: int
    metric: str
    task: str  # "search", "classification" or "regression"

    def build_model(self, n_jobs: int | None = None) -> Any:
        if self.targets is not None:
            estimator = KNeighborsRegressor if self.task == "regression" else KNeighborsClassifier
            return estimator(self.k, metric=self.metric, n_jobs=n_jobs).fit(self.rows, self.targets)
        if self.metric in NATIVE_METRIC_NAMES:
            return Index(self.rows, self.metric, n_jobs=n_jobs)
        return NearestNeighbors(metric=self.metric, n_jobs=n_jobs).fit(self.rows)

    def find_neighbors(self, model: Any, queries: Table | None) -> tuple[Array, Array]:
        return model.query(queries, self.k) if isinstance(model, Index) else model.kneighbors(queries, self.k)

    def query_model(self, model: Any, queries: Table | None) -> object:
        return self.find_neighbors(model, queries) if self.task == "search" else model.predict(queries)

    def query_batch(self, model: Any) -> object:
        return self.query_model(model, self.queries)

    def compute_digests(self) -> dict[str, str]:
        """Include the neighbours of a prediction, which can change while the prediction does not."""
        model = self.build_model()
        distances, indices = self.find_neighbors(model, self.queries)
        digests = {"indices": hash_arrays(indices), "distances": hash_arrays(distances)}
        if self.task != "search":
            digests["predictions"] = hash_arrays(model.predict(self.queries))
        return digests

    def list_single_queries(self) -> list[Table]:
        """Return evenly spaced queries, each as a table of one row."""
        table = self.rows if self.queries is None else self.queries
        indices = np.unique(np.linspace(0, count_rows(table) - 1, _SINGLE_QUERY_COUNT, dtype=int))
        return [slice_rows(table, slice(index, index + 1)) for index in indices.tolist()]

    def create_sample(self) -> Self:
        """Return a search for the first queries among the first rows."""
        rows: Any = self.rows
        elements_per_row = (rows.nnz / rows.shape[0] if is_sparse(rows) else rows.shape[1]) + 1
        row_count = max(2 * self.k, min(_SAMPLE_ROWS, int(_SAMPLE_ELEMENTS / elements_per_row)))
        queries = slice_rows(rows if self.queries is None else self.queries, slice(_SAMPLE_QUERIES))
        rows = slice_rows(rows, slice(row_count))
        return dataclasses.replace(self, rows=rows, queries=queries, targets=None, task="search")

    def describe_input(self) -> dict[str, str]:
        """Return everything that must be equal for two runs to be comparable."""
        description = {"task": self.task, "k": str(self.k), "metric": self.metric}
        tables = {"rows": self.rows, "queries": self.queries, "target": self.targets}
        return description | {name: _describe_table(table) for name, table in tables.items()}


def _describe_table(table: Any) -> str:
    if table is None:
        return "none"
    if is_dataframe(table):
        kind, arrays = "frame", list(map(convert_column, wrap_frame(table).iter_columns()))
    elif is_sparse(table):
        # SciPy selects the dtype of the indices.
        kind, arrays = (
            f"sparse {table.dtype}",
            [table.data, table.indices.astype(int), table.indptr.astype(int)],
        )
    else:
        kind, arrays = table.dtype.name, [table]
    return f"{' x '.join(f'{length:,}' for length in table.shape)} {kind}, digest {hash_arrays(*arrays)}"
