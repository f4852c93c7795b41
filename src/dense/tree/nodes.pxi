# The nodes of the k-d tree, the descent that assigns rows or queries to nodes, and a counting sort by node.
#
# Uses: input/matrix.pxi, distance/embedding.pxi.

cdef struct Node:
    double split_value  # a vector belongs to child + 1 if its coordinate `split_dim` is greater, else to child
    int32_t split_dim
    int32_t child  # a leaf is its own child, with an infinite split_value
    int32_t start  # of its rows in TreeLayout.row_order
    int32_t count
    int32_t first_panel  # of a leaf, in SearchTree
    int32_t all_duplicates  # whether all rows of the leaf are equal

NODE_DTYPE = np.dtype([
    ("split_value", "f8"),
    *((name, "i4") for name in ("split_dim", "child", "start", "count", "first_panel", "all_duplicates")),
])

cdef enum:
    DESCENT_PANELS = 4
    DESCENT_ROWS = DESCENT_PANELS * LANES
    SORT_LOOKAHEAD = 8


cdef inline void init_leaf(Node* nodes, int32_t node_index) noexcept nogil:
    memset(nodes + node_index, 0, sizeof(Node))
    nodes[node_index].split_value, nodes[node_index].child = INFINITY, node_index


cdef void assign_nodes(EmbeddingSpace space, Matrix rows, const row_t* row_indices, Py_ssize_t count, const Node* nodes,
                       int32_t root, int max_depth, double* panels, int32_t* node_indices) noexcept nogil:
    """Find each row's node, at most `max_depth` levels below `root`. Many rows descend together, without branches."""
    cdef Py_ssize_t start, i, p, batch_size, _, panel_size = space.dims * LANES
    cdef volatile Py_ssize_t current[DESCENT_ROWS]  # volatile stops GCC from vectorizing the descent, which is slower
    # Children have larger indices than their parents, so the sum stops growing only when all rows are at leaves.
    cdef Py_ssize_t child, index_sum, previous_sum
    cdef const double* panel
    cdef const Node* node
    for start from 0 <= start < count by DESCENT_ROWS:
        batch_size = min(count - start, DESCENT_ROWS)
        if row_indices[start + batch_size - 1] - row_indices[start] >= batch_size:  # not consecutive rows
            rows.prefetch_rows(row_indices + start + batch_size, min(count - start - batch_size, batch_size))
        for p in range(ceil_div(batch_size, LANES)):
            space.load_embedded(rows, row_indices + start + p * LANES, min(batch_size - p * LANES, LANES),
                                panels + p * panel_size)
        for i in range(DESCENT_ROWS):
            current[i] = root
        index_sum = 0
        for _ in range(max_depth):
            previous_sum, index_sum = index_sum, 0
            for p in range(ceil_div(batch_size, LANES)):
                panel = panels + p * panel_size
                for i in range(LANES):
                    node = nodes + current[p * LANES + i]
                    child = <uint32_t> node.child + (
                        (panel + i)[<size_t> <uint32_t> node.split_dim * LANES] > node.split_value)
                    current[p * LANES + i] = child
                    index_sum += child
            if index_sum == previous_sum:
                break
        for i in range(batch_size):
            node_indices[start + i] = current[i]


# Both passes load several node indices before storing: where speculative store bypass is disabled, a load waits
# until the addresses of all earlier stores are known.
cdef inline void count_by_node(const int32_t* node_indices, Py_ssize_t row_count, int32_t* histogram) noexcept nogil:
    """Histogram pass of a stable counting sort."""
    cdef Py_ssize_t loaded[SORT_LOOKAHEAD]
    cdef Py_ssize_t i, j, unrolled_end = row_count // SORT_LOOKAHEAD * SORT_LOOKAHEAD
    for i from 0 <= i < unrolled_end by SORT_LOOKAHEAD:
        for j in range(SORT_LOOKAHEAD):
            loaded[j] = node_indices[i + j]
        for j in range(SORT_LOOKAHEAD):
            histogram[loaded[j]] += 1
    for i in range(unrolled_end, row_count):
        histogram[node_indices[i]] += 1


cdef void scatter_by_node(const int32_t* node_indices, Py_ssize_t row_count, int32_t* write_offsets,
                          const row_t* row_indices, row_t* output) noexcept nogil:
    """Scatter pass of a stable counting sort."""
    cdef Py_ssize_t loaded[SORT_LOOKAHEAD]  # node indices, then offsets
    cdef Py_ssize_t i, j, unrolled_end = row_count // SORT_LOOKAHEAD * SORT_LOOKAHEAD
    cdef int32_t offset
    for i from 0 <= i < unrolled_end by SORT_LOOKAHEAD:
        for j in range(SORT_LOOKAHEAD):
            loaded[j] = node_indices[i + j]
        for j in range(SORT_LOOKAHEAD):
            offset = write_offsets[loaded[j]]
            write_offsets[loaded[j]], loaded[j] = offset + 1, offset
        for j in range(SORT_LOOKAHEAD):
            output[loaded[j]] = row_indices[i + j]
    for i in range(unrolled_end, row_count):
        output[write_offsets[node_indices[i]]] = row_indices[i]
        write_offsets[node_indices[i]] += 1
