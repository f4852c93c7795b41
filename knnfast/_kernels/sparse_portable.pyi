# The interface of every build of src/sparse.pyx.

from collections.abc import Sequence
from typing import final

from knnfast._core.arrays import CsrMatrix, FloatArray
from knnfast._core.metrics import Metric
from knnfast._core.search import SearchRequest
from knnfast._kernels.dense_portable import KernelResult

MAX_BLOCK_ROWS: int

class TooFewRowsError(Exception): ...
class UnrepresentableDistanceError(Exception): ...

@final
class Distance:
    def __init__(self, metric: Metric) -> None: ...

@final
class CsrRows:
    def __init__(self, matrix: CsrMatrix) -> None: ...

@final
class IndexBlock: ...

def build_blocks(
    distance: Distance,
    rows: CsrRows,
    row_ranges: Sequence[tuple[int, int]],
    index_offset: int,
    spare_bytes_per_row: float,
    spare_bytes_per_entry: float,
) -> list[IndexBlock]: ...
def search(
    request: SearchRequest, queries: CsrMatrix, blocks: list[IndexBlock], thread_count: int
) -> KernelResult: ...
def compute_pairwise_distances(
    distance: Distance, queries: CsrMatrix, rows: CsrMatrix, thread_count: int
) -> FloatArray: ...
