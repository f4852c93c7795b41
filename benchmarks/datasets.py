"""Dataset specifications, and the loading of real datasets."""

__lazy_modules__ = ["pandas", "scipy.sparse"]

import gzip
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

type Table = np.ndarray | csr_matrix | pd.DataFrame
type Targets = np.ndarray | csr_matrix | pd.Series
# Takes a random generator, a row count and a column count.
type TableGenerator = Callable[[np.random.Generator, int, int], Table]
type Transform = Callable[[Dataset], Dataset]

# The maximum numbers of training rows and of queries for each value of --size.
SIZE_LIMITS = {"tiny": (4_000, 128), "small": (20_000, 1_000), "full": (10**9, 10**9)}
DEBIAN_FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
IDX_HEADER_BYTES = 16


class Dataset(NamedTuple):
    """Training rows `X`, queries `Q` and, optionally, the training targets `y`."""

    X: Table
    Q: Table
    y: Targets | None = None


@dataclass(frozen=True)
class DatasetSpec:
    """A reproducible description of a workload's dataset.

    `source` is a generator from `benchmarks.synthetic` or the name of a real dataset. A real dataset keeps
    all its columns, whatever `column_count` is. With `dtype=None` the table keeps its own types.
    """

    source: TableGenerator | str
    row_count: int
    column_count: int
    query_count: int
    dtype: str | None = "float32"
    transform: Transform | None = None
    seed: int = 0

    def create_dataset(self, data_directory: Path | None, size: str = "full") -> Dataset:
        """Generate or load the dataset. Raise FileNotFoundError if a real dataset is not available."""
        rng = np.random.default_rng(self.seed)
        max_row_count, max_query_count = SIZE_LIMITS[size]
        row_count, query_count = min(self.row_count, max_row_count), min(self.query_count, max_query_count)
        table: Table
        if isinstance(self.source, str):
            all_rows, y = load_real_dataset(self.source, data_directory)
            query_count = min(query_count, len(all_rows) // 2)
            row_count = min(row_count, len(all_rows) - query_count)
            order = rng.permutation(len(all_rows))[: row_count + query_count]
            table, y = all_rows[order], None if y is None else y[order[:row_count]]
        else:
            table, y = self.source(rng, row_count + query_count, self.column_count), None
        if self.dtype:
            table = _convert_dtype(table, np.dtype(self.dtype))
        dataset = Dataset(table[:row_count], table[row_count:], y)
        return self.transform(dataset) if self.transform else dataset


def _convert_dtype(table: Table, dtype: np.dtype) -> Table:
    """Cast `table` to `dtype`. Floats that become integers are first rescaled to [0, maximum of `dtype`]."""
    if dtype.kind in "iu" and isinstance(table, np.ndarray) and table.dtype.kind == "f":
        table = np.interp(table, [table.min(), table.max()], [0, np.iinfo(dtype).max]).round()
    return table.astype(dtype)


def load_real_dataset(name: str, data_directory: Path | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the training and test rows of a real dataset as one array, and their targets if it has any."""
    if name == "fashion-mnist":
        in_data_directory = data_directory and data_directory / name
        if in_data_directory and in_data_directory.exists():
            return _load_fashion_mnist(in_data_directory), None
        return _load_fashion_mnist(DEBIAN_FASHION_MNIST_DIRECTORY), None
    if data_directory is None:
        raise FileNotFoundError(f"{name}.npz requires --data")
    with np.load(data_directory / f"{name}.npz") as arrays:
        row_splits = [arrays[key] for key in ("X", "X_test") if key in arrays]
        target_splits = [arrays[key] for key in ("y", "y_test") if key in arrays]
    return np.concatenate(row_splits), np.concatenate(target_splits) if target_splits else None


def _load_fashion_mnist(directory: Path) -> np.ndarray:
    paths = [directory / f"{split}-images-idx3-ubyte.gz" for split in ("train", "t10k")]
    pixels = [
        np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=IDX_HEADER_BYTES) for path in paths
    ]
    return np.concatenate(pixels).reshape(-1, 28 * 28)


def write_dataset(dataset: Dataset, path: Path) -> None:
    """Store `dataset` for worker processes, which read a file much faster than a pipe."""
    with path.open("wb") as stream:
        pickle.dump(dataset, stream, protocol=5)


def read_dataset(path: Path) -> Dataset:
    with path.open("rb") as stream:
        return pickle.load(stream)
