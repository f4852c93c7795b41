"""Partitions rows into k-means cells, and measures on a sample how well such cells prune."""

from typing import NamedTuple

from knnfast._core.arrays import Array
from knnfast._core.planner.dataset import Dataset
from knnfast._core.planner.sampling import sample_rows
from knnfast._core.planner.trees import create_euclidean_space, get_spare_bytes
from knnfast._core.search import SearchRequest
from knnfast._core.threads import get_thread_count
from knnfast._kernels import dispatch
lazy from knnfast._kernels.dense_portable import EmbeddingSpace, TreeLayout

# A larger sample or more iterations reduce the scanned rows by only a few percent.
KMEANS_ROWS_PER_CELL = 32
KMEANS_ITERATIONS = 4
_KMEANS_SEED = 4
# A cell is split if it is this many times larger than the average.
_MAX_CELL_SIZE_RATIO = 2.5
_CELL_BYTES_PER_DIMENSION = 16  # a centroid in float64, and the padding of the last panel
_GAP_BYTES = 4

_TRIAL_SEED = 5
_TRIAL_ROWS_PER_CELL = 64
_MAX_TRIAL_ROWS = 2048
_MIN_TRIAL_ROWS = 1024
_MAX_TRIAL_ELEMENTS = 1 << 18
_MAX_TRIAL_K = 128
# A trial fails if a query has more candidates than this, in addition to twice its neighbours.
_TOLERATED_CANDIDATES = 12


class CellWork(NamedTuple):
    """The fraction of the rows that a query scans, given the number of cells and of neighbours."""

    scanned_fraction: float
    cell_count: int
    k: float


def build_cell_layout(space: EmbeddingSpace, rows: Array, cell_count: int, thread_count: int) -> TreeLayout:
    """Assign `rows` to about `cell_count` cells, or to fewer if those would exceed the memory limit."""
    kernels = dispatch.dense
    while True:
        vectors = kernels.embed_rows(
            space, sample_rows(rows, KMEANS_ROWS_PER_CELL * cell_count, _KMEANS_SEED)
        )
        centroids = kernels.fit_centroids(
            create_euclidean_space(space.dims), vectors, cell_count, KMEANS_ITERATIONS, thread_count
        )
        max_cell_size = int(_MAX_CELL_SIZE_RATIO * len(rows) / cell_count)
        layout = kernels.build_cell_layout(space, rows, centroids, max_cell_size, thread_count)
        leaf_count = len(layout.nodes) - 1
        cell_bytes = _CELL_BYTES_PER_DIMENSION * space.dims + _GAP_BYTES * leaf_count
        if cell_count == 1 or leaf_count * cell_bytes <= get_spare_bytes(rows):
            return layout
        cell_count //= 2


def get_trial_sample_size(dataset: Dataset) -> int:
    size = min(max(_MAX_TRIAL_ELEMENTS // dataset.space.dims, _MIN_TRIAL_ROWS), _MAX_TRIAL_ROWS)
    return min(size, dataset.row_count)


def measure_cell_work(dataset: Dataset, k: int, n_jobs: int | None) -> CellWork | None:
    """Search a sample for its own neighbours. Return None if the quantized cells leave many candidates.

    That happens if a cell contains several tight clusters, which a k-d tree separates more reliably.
    """
    kernels, space = dispatch.dense, dataset.space
    sample = sample_rows(dataset.rows, get_trial_sample_size(dataset), _TRIAL_SEED)
    subsampling_factor, cell_count = dataset.row_count / len(sample), len(sample) // _TRIAL_ROWS_PER_CELL
    sample_k = min(max(round(k / subsampling_factor), 1), _MAX_TRIAL_K)
    thread_count = get_thread_count(n_jobs, sample.size)
    layout = build_cell_layout(space, sample, cell_count, thread_count)
    tree = kernels.encode_tree(space, sample, layout, False, None, thread_count)
    # The queries of a cell must stay in one block, so that the counters do not depend on the thread count.
    thread_count = min(get_thread_count(n_jobs, len(sample) ** 2), cell_count // 16)
    try:
        result = kernels.search(SearchRequest(None, sample_k), space, sample, tree, thread_count)
    except kernels.UnrepresentableDistanceError:  # this is an error only in a real query
        return None
    if result.refined_rows + result.exact_distances > (2 * sample_k + _TOLERATED_CANDIDATES) * len(sample):
        return None
    return CellWork(result.scanned_rows / len(sample) ** 2, cell_count, sample_k * subsampling_factor)
