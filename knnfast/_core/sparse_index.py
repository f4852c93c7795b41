"""Search over sparse rows with the inverted index of src/sparse.pyx, and their pairwise distances."""

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np

from knnfast._core.arrays import CsrMatrix, FloatArray, Rows, to_read_only
from knnfast._core.batching import copy_unless_mapped, iter_slices
from knnfast._core.kernel_input import cast_if_exact, create_unrepresentable_error, raise_invalid_value
from knnfast._core.metrics import SPARSE_METRIC_NAMES, Metric
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.row_filter import create_too_few_rows_error
from knnfast._core.search import SearchReport, SearchRequest, SearchResult
from knnfast._core.sparse_input import CSR_ARRAY_NAMES, locate_sparse_errors, stack_rows, to_sparse
from knnfast._core.threads import get_thread_count
from knnfast._core.validation import check_integers_representable
from knnfast._kernels import dispatch

# The AVX2 build also serves CPUs with AVX-512, and the portable build serves all others.
if not TYPE_CHECKING and dispatch.build.startswith("avx"):
    lazy from knnfast._kernels import sparse_avx2 as kernels
else:
    lazy from knnfast._kernels import sparse_portable as kernels

type _Blocks = list[kernels.IndexBlock]

_MAX_BLOCK_ENTRIES = 1 << 22  # Ctrl-C cannot interrupt the building of a block
# Each block costs every query a few exact distances, so rows are not split among threads below this size.
_MIN_BLOCK_ROWS = 8192
_VALIDATION_BATCH_ENTRIES = 1 << 20

_BUILD_CYCLES_PER_ENTRY = 10
_SEARCH_CYCLES_PER_QUERY = 10_000  # in addition to one cycle per indexed row
_PAIRWISE_CYCLES_PER_TERM = 2

_POSTING_BYTES = 4
# Dense columns may use this much memory, in addition to a fraction of the size of the matrix.
_SPARE_BYTES = 6e6
_SPARE_BYTES_PER_ROW = 28


class _Segment(NamedTuple):
    """Consecutive rows and their inverted index."""

    matrix: CsrMatrix
    blocks: _Blocks


class SparseIndex:
    """A `SearchBackend` for CSR rows and CSR queries.

    Appended rows form a new segment. As in a log-structured merge tree, a segment is merged into the previous
    one when it reaches half of that one's size, so there are O(log n) segments.
    """

    def __init__(
        self, matrix: CsrMatrix, metric: Metric, n_jobs: int | None, borrows_rows: bool = False
    ) -> None:
        self.metric = metric
        self._distance = _create_distance(metric, matrix.shape[1], "X")
        self._segments: tuple[_Segment, ...] = ()
        self._segments = self._extend_segments(matrix, n_jobs, borrows_rows)

    def __len__(self) -> int:
        return sum(segment.matrix.shape[0] for segment in self._segments)

    @property
    def rows(self) -> CsrMatrix:
        rows = _concatenate_matrices([segment.matrix for segment in self._segments])
        for name in CSR_ARRAY_NAMES:
            setattr(rows, name, to_read_only(getattr(rows, name)))
        return rows

    def append_rows(self, matrix: CsrMatrix, n_jobs: int | None) -> Self:
        extended = copy.copy(self)
        extended._segments = self._extend_segments(matrix, n_jobs)
        return extended

    def search(self, request: SearchRequest) -> SearchResult:
        if request.queries is None:
            queries = self.rows
        else:
            queries = to_sparse(request.queries)
            _validate_values(queries, self.metric, request.argument)
        blocks = [block for segment in self._segments for block in segment.blocks]
        cycles = queries.shape[0] * (len(self) + _SEARCH_CYCLES_PER_QUERY)
        try:
            result = kernels.search(request, queries, blocks, get_thread_count(request.n_jobs, cycles))
        except kernels.TooFewRowsError as error:
            raise create_too_few_rows_error(request.argument, error.args[0], request.k) from None
        except kernels.UnrepresentableDistanceError as error:
            raise create_unrepresentable_error(self.metric, request.argument, error.args[0]) from None
        report = SearchReport("inverted_index", 0, 0, result.scanned_rows, 0, result.exact_distances)
        return SearchResult(NeighborLists(result.distances, result.indices, result.offsets), report)

    def _extend_segments(
        self, matrix: CsrMatrix, n_jobs: int | None, borrows_rows: bool = False
    ) -> tuple[_Segment, ...]:
        """Return the segments of the present rows followed by those of `matrix`."""
        _validate_values(matrix, self.metric, "X")
        if self._segments:
            matrix = copy.copy(matrix)
            matrix.data = cast_if_exact(matrix.data, self._segments[0].matrix.dtype)
        segments, matrices, merged_count = list(self._segments), [matrix], matrix.shape[0]
        total_count = len(self) + merged_count
        while segments and segments[-1].matrix.shape[0] <= 2 * merged_count:
            matrices.insert(0, segments.pop().matrix)
            merged_count += matrices[0].shape[0]
        merged = _concatenate_matrices(matrices)
        if len(matrices) == 1 and not borrows_rows:  # the arrays still belong to the caller
            for name in CSR_ARRAY_NAMES:
                setattr(merged, name, copy_unless_mapped(getattr(merged, name)))
        blocks = _build_blocks(self._distance, merged, total_count - merged_count, n_jobs)
        return (*segments, _Segment(merged, blocks))


def compute_sparse_distances(
    left: Rows, right: Rows, metric: Metric, sparse_argument: str, n_jobs: int | None
) -> FloatArray:
    """Return the distances from the rows of A (`left`) to those of B (`right`).

    `sparse_argument` is "A" or "B": an argument that is sparse, for the error about an unsupported metric.
    """
    distance = _create_distance(metric, left.shape[1], sparse_argument)
    left, right = to_sparse(left), to_sparse(right)
    _validate_values(left, metric, "A")
    _validate_values(right, metric, "B")
    term_count = left.nnz * right.shape[0] + right.nnz * left.shape[0]
    thread_count = get_thread_count(n_jobs, _PAIRWISE_CYCLES_PER_TERM * term_count)
    if right.shape[0] == 1:  # the kernel's setup for each query is amortized over the rows, so swap them
        with contextlib.suppress(kernels.UnrepresentableDistanceError):  # the call below finds the row of A
            return kernels.compute_pairwise_distances(distance, right, left, thread_count).reshape(-1, 1)
    try:
        return kernels.compute_pairwise_distances(distance, left, right, thread_count)
    except kernels.UnrepresentableDistanceError as error:
        raise create_unrepresentable_error(metric, "A", error.args[0]) from None


def _create_distance(metric: Metric, column_count: int, argument: str) -> kernels.Distance:
    is_supported = metric.traits.is_native and metric.traits.supports_sparse
    if not is_supported or metric.offset is not None:
        option = "an offset" if is_supported else f"metric={metric.name!r}"
        raise ValueError(
            f"{argument} is sparse, and sparse input does not support {option}. "
            f"Use a metric in {SPARSE_METRIC_NAMES}, or pass {argument}.toarray()."
        )
    for array in (metric.weights, metric.divisor):
        if array is not None and len(array) != column_count:
            raise ValueError(f"{argument} has {column_count} columns, but the metric is for {len(array)}")
    return kernels.Distance(metric)


def _validate_values(matrix: CsrMatrix, metric: Metric, argument: str) -> None:
    """Raise an `InputError` for a value that float64 would round, or that is not finite after scaling."""
    if not metric.traits.is_boolean:
        with locate_sparse_errors(matrix):
            check_integers_representable(matrix.data[:, None], argument)
    for batch in iter_slices(matrix.nnz, _VALIDATION_BATCH_ENTRIES):
        values = matrix.data[batch]
        divisors = None if metric.divisor is None else metric.divisor[matrix.indices[batch]]
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(values if divisors is None else values / divisors)
        if not is_finite.all():  # report the first invalid value as a dense matrix with one element
            entry = int(is_finite.argmin())
            column_metric = dataclasses.replace(
                metric, divisor=None if divisors is None else divisors[[entry]]
            )
            with locate_sparse_errors(matrix, batch.start + entry):
                raise_invalid_value(column_metric, values[[entry], None], argument)


def _concatenate_matrices(matrices: list[CsrMatrix]) -> CsrMatrix:
    """Return a new matrix. It shares its arrays with the input if there is only one."""
    return copy.copy(matrices[0]) if len(matrices) == 1 else cast("CsrMatrix", stack_rows(matrices))


def _build_blocks(
    distance: kernels.Distance, matrix: CsrMatrix, index_offset: int, n_jobs: int | None
) -> _Blocks:
    """Return the inverted index of `matrix`, whose first row has the row index `index_offset`."""
    thread_count = get_thread_count(n_jobs, _BUILD_CYCLES_PER_ENTRY * matrix.nnz)
    # The index may be half as large as the matrix, or larger if the values have fewer than 32 bits.
    size_ratio = 0.5 if matrix.data.itemsize >= 4 else 1.25
    spare_per_entry = size_ratio * (matrix.data.itemsize + matrix.indices.itemsize) - _POSTING_BYTES
    spare_per_row = _SPARE_BYTES_PER_ROW + _SPARE_BYTES / (index_offset + matrix.shape[0])
    rows, blocks = kernels.CsrRows(matrix), []
    for ranges in itertools.batched(_iter_block_ranges(matrix, thread_count), thread_count, strict=False):
        blocks += kernels.build_blocks(distance, rows, ranges, index_offset, spare_per_row, spare_per_entry)
    return blocks


def _iter_block_ranges(matrix: CsrMatrix, thread_count: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) rows of each block."""
    start, row_count = 0, matrix.shape[0]
    min_block_count = max(
        math.ceil(row_count / kernels.MAX_BLOCK_ROWS), min(thread_count, row_count // _MIN_BLOCK_ROWS)
    )
    max_block_rows = math.ceil(row_count / min_block_count)
    while start < row_count:
        offsets = matrix.indptr[start : min(start + max_block_rows, row_count)]
        stop = start + int(np.searchsorted(offsets - offsets[0], _MAX_BLOCK_ENTRIES))
        yield start, stop
        start = stop
