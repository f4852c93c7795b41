"""Class centroids, their pooled standard deviation, and their shrinkage, for dense and CSR rows."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from knnfast._core.arrays import Array, CsrMatrix, FloatArray, IndexArray, Rows, is_sparse
from knnfast._core.batching import iter_slices
from knnfast._core.sparse_input import to_dense
from knnfast._preprocessing.tables import take_rows

# The square of a smaller value could underflow. Dividing by a power of two rescales such values exactly.
MIN_SAFE_MAGNITUDE = 2.0**-400

_CACHE_ELEMENTS = 2**16  # temporaries of this size stay in the CPU's cache
_MIN_BATCH_ROWS = 32


class Shrinkage(NamedTuple):
    """Both arrays have shape (classes, features)."""

    deviations: FloatArray  # from the overall mean, in standard errors, after soft thresholding
    centroids: FloatArray


@dataclasses.dataclass(frozen=True)
class ClassStatistics:
    counts: IndexArray  # the number of rows in each class
    centroids: FloatArray  # shape (classes, features)
    mean: FloatArray  # of all rows
    pooled_std: FloatArray  # of the rows around their class's centroid

    @classmethod
    def compute(cls, rows: Rows, codes: IndexArray, use_median: bool = False) -> Self:
        """Every class code from 0 to `codes.max()` must occur."""
        counts = np.bincount(codes)
        # Measuring from one row of each class avoids cancellation, and keeps a constant column exact.
        representatives = np.empty(len(counts), np.intp)
        representatives[codes] = np.arange(len(codes))
        origins = to_dense(rows[representatives].astype(np.float64))
        with np.errstate(over="ignore", invalid="ignore"):
            if is_sparse(rows):
                sums, squares = _compute_sparse_moments(rows, codes, counts, origins)
            else:
                sums, squares = _compute_dense_moments(rows, codes, origins)
        if not (is_finite := np.isfinite(squares)).all():
            raise ValueError(
                f"The variance of column {is_finite.argmin()} of X is too large for float64: rescale it."
            )
        if squares.max() < MIN_SAFE_MAGNITUDE**2 and sums.any():
            scaled = cls.compute(rows / MIN_SAFE_MAGNITUDE, codes, use_median)
            arrays = scaled.centroids, scaled.mean, scaled.pooled_std
            return cls(counts, *(array * MIN_SAFE_MAGNITUDE for array in arrays))
        shifts = sums / counts[:, None]
        centroids = means = origins + shifts
        squares -= (sums * shifts).sum(axis=0)
        if use_median:
            if is_sparse(rows):
                centroids = _compute_sparse_medians(rows, codes, counts)
            else:
                centroids = _compute_dense_medians(rows, codes, counts)
            squares += counts @ (means - centroids) ** 2
        pooled_std = np.sqrt(np.maximum(squares, 0) / max(len(codes) - len(counts), 1))
        return cls(counts, centroids, means[0] + counts @ (means - means[0]) / len(codes), pooled_std)

    @property
    def feature_scales(self) -> FloatArray:
        """Tibshirani's s + s0. Where that is 0, the median over the other features replaces it."""
        scales = self.pooled_std + np.median(self.pooled_std)
        if not scales.all():
            scales[scales == 0] = np.median(scales[scales > 0]) if scales.any() else 1
        return scales

    @property
    def standard_error_factors(self) -> FloatArray:
        """Tibshirani's m, shape (classes, 1)."""
        return np.sqrt(1 / self.counts - 1 / self.counts.sum())[:, None]

    def shrink(self, threshold: float) -> Shrinkage:
        standard_errors = self.standard_error_factors * self.feature_scales
        deviations = (self.centroids - self.mean) / standard_errors
        if not threshold:
            return Shrinkage(deviations, self.centroids)
        deviations = soft_threshold(deviations, threshold)
        return Shrinkage(deviations, self.mean + standard_errors * deviations)


def soft_threshold(values: FloatArray, threshold: float) -> FloatArray:
    return values - values.clip(-threshold, threshold)


def iter_row_batches(rows: Rows, outputs_per_row: int, max_elements: int) -> Iterator[slice[int, int, None]]:
    """Yield batches whose stored values and outputs amount to about `max_elements`."""
    elements_per_row = 1 + outputs_per_row + rows.size // max(rows.shape[0], 1)
    return iter_slices(rows.shape[0], max(_MIN_BATCH_ROWS, max_elements // elements_per_row))


def _compute_dense_moments(
    rows: Array, codes: IndexArray, origins: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the sums by class, and the overall sums of squares, of each row minus its class's origin."""
    sums, squares = np.zeros(origins.shape), np.zeros(rows.shape[1])
    for batch in iter_row_batches(rows, 0, max(_CACHE_ELEMENTS, 4 * origins.size)):
        shifted = origins.take(codes[batch], axis=0)
        np.subtract(rows[batch], shifted, out=shifted)
        size = len(shifted)
        membership = sparse.csc_array(
            (np.ones(size), codes[batch], np.arange(size + 1)), (len(origins), size)
        )
        sums += membership @ shifted
        squares += np.einsum("ij,ij->j", shifted, shifted)
    return sums, squares


def _compute_sparse_moments(
    rows: CsrMatrix, codes: IndexArray, counts: IndexArray, origins: FloatArray
) -> tuple[FloatArray, FloatArray]:
    bins = _get_entry_bins(rows, codes)
    shifted = rows.data - origins.ravel()[bins]
    zero_counts = counts[:, None] - np.bincount(bins, minlength=origins.size).reshape(origins.shape)
    sums = np.bincount(bins, shifted, origins.size).reshape(origins.shape) - zero_counts * origins
    return sums, np.bincount(rows.indices, shifted**2, rows.shape[1]) + (zero_counts * origins**2).sum(axis=0)


def _compute_dense_medians(rows: Array, codes: IndexArray, counts: IndexArray) -> FloatArray:
    medians = np.empty((len(counts), rows.shape[1]))
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")  # a radix sort
    for code, members in enumerate(np.split(order, counts.cumsum()[:-1])):
        # NumPy's vectorized sort of contiguous floats is several times faster than its median.
        columns = take_rows(rows, members).T.astype(np.result_type(rows, np.float32), order="C")
        columns.sort()
        medians[code] = columns[:, [(len(members) - 1) // 2, len(members) // 2]].mean(
            axis=1, dtype=np.float64
        )
    return medians


def _compute_sparse_medians(rows: CsrMatrix, codes: IndexArray, counts: IndexArray) -> FloatArray:
    order = np.argsort(rows.data)
    bins = _get_entry_bins(rows, codes)[order]
    values = np.append(rows.data[order][np.argsort(bins, kind="stable")], 0)  # index -1 is an implicit zero
    sizes = counts.repeat(rows.shape[1])
    stored_counts = np.bincount(bins, minlength=len(sizes))
    negative_counts = np.bincount(bins[rows.data[order] < 0], minlength=len(sizes))
    starts, zero_counts = stored_counts.cumsum() - stored_counts, sizes - stored_counts
    # In sorted order, a bin has its negative values, then its implicit zeros, then the rest.
    middle_entries = [
        np.select(
            [rank < negative_counts, rank < negative_counts + zero_counts],
            [starts + rank, -1],
            starts + rank - zero_counts,
        )
        for rank in ((sizes - 1) // 2, sizes // 2)
    ]
    return values[np.array(middle_entries)].mean(axis=0).reshape(len(counts), -1)


def _get_entry_bins(rows: CsrMatrix, codes: IndexArray) -> IndexArray:
    """Return each stored value's flat index in a matrix of shape (classes, features)."""
    return (codes * rows.shape[1]).repeat(np.diff(rows.indptr)) + rows.indices
