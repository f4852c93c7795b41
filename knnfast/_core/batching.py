"""Splits work into batches."""

from collections.abc import Iterator

import numpy as np

from knnfast._core.arrays import Array, is_read_only_memmap

# The working memory that one batch of queries may use.
BATCH_BYTES = 64 * 2**20
# Ctrl-C is handled between NumPy calls, so a long copy is made in parts of this size.
_COPY_BYTES = 1 << 24


def iter_slices(stop: int, size: float, start: int = 0) -> Iterator[slice[int, int, None]]:
    """Yield consecutive slices that cover `range(start, stop)`. Each has at most `max(size, 1)` items."""
    step = max(int(size), 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def iter_copy_slices(array: Array) -> Iterator[slice[int, int, None]]:
    """Yield slices of the rows of `array` that each take milliseconds to copy."""
    return iter_slices(len(array), _COPY_BYTES // (array[:1].nbytes or 1))


def copy_rows(source: Array, target: Array) -> Array:
    """Copy `source` to the first rows of `target`, interruptibly, and return `target`."""
    for rows in iter_copy_slices(source):
        target[rows] = source[rows]
    return target


def copy_unless_mapped(array: Array) -> Array:
    """Return a C-contiguous copy, or `array` itself if it is a read-only memory map."""
    return array if is_read_only_memmap(array) else copy_rows(array, np.empty(array.shape, array.dtype))


class _Storage(np.ndarray):
    """An array with spare capacity. Only a view of its first `used_count` rows may be extended in place."""

    used_count: int


def append_amortized(rows: Array, new_rows: Array) -> Array:
    """Concatenate without copying `rows`, if they come from this function and were not extended before."""
    storage, old_count, new_count = rows.base, len(rows), len(rows) + len(new_rows)
    dtype = np.result_type(rows, new_rows)
    if not (
        isinstance(storage, _Storage)
        and storage.used_count == old_count
        and new_count <= len(storage)
        and dtype == storage.dtype
    ):
        storage = _Storage((new_count + old_count // 16, *rows.shape[1:]), dtype)
        copy_rows(rows, np.asarray(storage)[:old_count])
    storage.used_count = new_count
    extended = np.ndarray((new_count, *rows.shape[1:]), dtype, storage)
    copy_rows(new_rows, extended[old_count:])
    return extended
