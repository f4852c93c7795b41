"""The sizes and the construction of `SearchTree`, the structure that the kernels search.

A `SearchTree` contains the nodes, their bounding boxes, and the encoded rows of each leaf.
"""

import math

import numpy as np
from numpy.typing import NDArray

from knnfast._core.arrays import Array
from knnfast._core.metrics import Metric
from knnfast._kernels import dispatch
lazy from knnfast._kernels.dense_portable import EmbeddingSpace, SearchTree, TreeLayout

FLOAT32_LEAF_SIZE = 96
# The size of a quantized leaf is proportional to the cube root of the row count.
_QUANTIZED_LEAF_SIZE_FACTOR = 10
_MIN_QUANTIZED_LEAF_SIZE = 160

# A structure may use a fraction of the size of the rows, plus these allowances.
_ALLOWED_BYTES_PER_ROW = 48
_ALLOWED_BYTES_PER_INDEX = 6e6
_FLOAT32_TREE_BYTES_PER_ELEMENT = 5  # 4 for the value, and about 1 for bounding boxes and padding
_BYTES_PER_COLUMN = 128  # the metric, the embedding, the root node, and the padding of the last panels
_NODE_BYTES_PER_DIMENSION = 28  # a bounding box and a centre in float64, and the padding of a leaf
_MIN_COMPACTED_NODE_BYTES = 1e6


def get_quantized_leaf_size(row_count: int) -> int:
    return max(int(_QUANTIZED_LEAF_SIZE_FACTOR * row_count ** (1 / 3)), _MIN_QUANTIZED_LEAF_SIZE)


def is_float32_tree_within_memory_limit(space: EmbeddingSpace, rows: Array) -> bool:
    allowed_bytes_per_row = (
        rows[0].nbytes // 2 + _ALLOWED_BYTES_PER_ROW + _ALLOWED_BYTES_PER_INDEX / len(rows)
    )
    return _FLOAT32_TREE_BYTES_PER_ELEMENT * space.dims <= allowed_bytes_per_row


def is_scan_within_memory_limit(rows: Array) -> bool:
    """Return False if the rows are so few and so wide that the memory per column exceeds the limit."""
    return get_spare_bytes(rows) >= 0


def get_spare_bytes(rows: Array) -> float:
    """Return the memory that the limit leaves beside 8-bit codes and the spare capacity of `Index.add`."""
    size_ratio = (0.5 if rows.itemsize >= 4 else 1.25) - 1 / 16
    allowed_bytes = size_ratio * rows.nbytes + _ALLOWED_BYTES_PER_ROW * len(rows) + _ALLOWED_BYTES_PER_INDEX
    return allowed_bytes - rows.size - _BYTES_PER_COLUMN * rows.shape[1]


def create_euclidean_space(dimension_count: int) -> EmbeddingSpace:
    """Return the identity embedding, for vectors that are already centred and scaled."""
    distance = dispatch.dense.Distance(Metric("euclidean"), dimension_count)
    return dispatch.dense.EmbeddingSpace(distance, None, False)


def compute_scan_order(row_count: int) -> NDArray[np.int32]:
    """Return a permutation of which every prefix is a uniform sample of the rows, even if they are sorted.

    A scan derives its speculative threshold from a prefix. Multiples of the golden ratio form a
    low-discrepancy sequence, and a stride that is coprime with `row_count` visits each row once.
    """
    stride = round(row_count * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, row_count) != 1:
        stride += 1
    return (np.arange(row_count, dtype=np.int64) * stride % row_count).astype(np.int32)


def build_flat_tree(
    space: EmbeddingSpace, rows: Array, thread_count: int, quantize: bool = True
) -> SearchTree:
    """Build the tree of a scan, whose only leaf contains all rows."""
    if space.bounds_inner_product:
        row_order = dispatch.dense.sort_by_norm(space, rows, thread_count)
    else:
        row_order = compute_scan_order(len(rows))
    layout = dispatch.dense.build_flat_layout(row_order)
    return dispatch.dense.encode_tree(space, rows, layout, False, None, thread_count, quantize)


def build_kd_layout(
    space: EmbeddingSpace, rows: Array, leaf_size: int, thread_count: int, *, use_float32: bool
) -> TreeLayout:
    """Lay out a k-d tree. Quantized leaves exceed `leaf_size` if the nodes would exceed the memory limit."""
    node_bytes = _NODE_BYTES_PER_DIMENSION * space.dims
    while True:
        layout = dispatch.dense.build_tree_layout(space, rows, leaf_size, thread_count)
        if len(layout.nodes) * node_bytes > _MIN_COMPACTED_NODE_BYTES:
            layout = _remove_unused_nodes(layout)
        if use_float32 or (len(layout.nodes) - 1) * node_bytes <= max(get_spare_bytes(rows), 0):
            return layout
        leaf_size *= 2


def _remove_unused_nodes(layout: TreeLayout) -> TreeLayout:
    """Remove the nodes without a parent. They are numerous if splits are uneven, as for one-hot rows."""
    children = layout.nodes["child"]
    first_children = children[children != np.arange(len(children))]
    is_used = np.zeros(len(children), bool)
    is_used[0] = is_used[first_children] = is_used[first_children + 1] = True
    nodes = layout.nodes[is_used]
    nodes["child"] = (is_used.cumsum() - 1)[nodes["child"]]
    return dispatch.dense.TreeLayout(nodes, layout.row_order)
