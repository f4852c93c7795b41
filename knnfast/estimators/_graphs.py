"""Converts neighbour lists to sparse graphs."""

import numpy as np
from scipy import sparse
from sklearn import get_config

from knnfast._core.arrays import CsrMatrix
from knnfast._core.exceptions import ParameterError
from knnfast._core.merging import sort_ragged
from knnfast._core.neighbor_lists import NeighborLists

type Graph = sparse.csr_matrix[np.float64] | CsrMatrix


def create_graph(neighbors: NeighborLists, mode: str, column_count: int) -> Graph:
    data = neighbors.distances.ravel() if mode == "distance" else np.ones(neighbors.indices.size)
    offsets = neighbors.get_offsets()
    graph = sparse.csr_matrix((data, neighbors.indices.ravel(), offsets), (len(offsets) - 1, column_count))
    return sparse.csr_array(graph) if get_config()["sparse_interface"] == "sparray" else graph


def check_symmetrize(symmetrize: object) -> None:
    if symmetrize not in (None, "union", "mutual"):
        raise ParameterError(f'symmetrize must be None, "union" or "mutual"; got {symmetrize!r}.')


def symmetrize_neighbors(neighbors: NeighborLists, symmetrize: str | None) -> NeighborLists:
    """Add or remove each edge that lacks its reverse. `neighbors` has one list for each row."""
    if symmetrize is None:
        return neighbors
    # The graph stores 1 + the index of each entry, since sparse arithmetic would drop a distance of 0.
    edges, shape = neighbors.to_ragged(), (len(neighbors.get_offsets()) - 1,) * 2
    entries = sparse.csr_array(
        (np.arange(1, edges.indices.size + 1), edges.indices.copy(), edges.get_offsets()), shape
    )
    merged = sparse.csr_array(
        entries.maximum(entries.T) if symmetrize == "union" else entries.minimum(entries.T)
    )
    distances = edges.distances[merged.data - 1]
    return sort_ragged(
        NeighborLists(distances, merged.indices.astype(np.int64), merged.indptr.astype(np.int64))
    )
