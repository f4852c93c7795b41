# Partitions the rows into the leaves of a k-d tree, in rounds. In each round, every oversized leaf becomes the root
# of a subtree of many levels, built from a sample; its rows then descend that subtree and are sorted by leaf. The
# rows are thus read only two or three times. Any partition is valid, since bounding boxes are computed from the rows.
#
# Uses: common/{parallel,arena}.pxi, input/matrix.pxi, distance/embedding.pxi, tree/{nodes,splitter}.pxi.

cdef enum:
    MAX_ROUNDS = 8
    MAX_TREE_DEPTH = MAX_ROUNDS * MAX_SUBTREE_DEPTH
    MAX_SUBTREE_NODES = 4 * MAX_SUBTREE_LEAVES
    PARTIAL_SUBTREE_LEAVES = 256  # if another round is needed anyway, a larger sample saves no pass over the rows
    MIN_CHUNK_ROWS = 4096  # with smaller chunks, threads write to the same cache lines
    CHUNK_ELEMENTS = 1 << 20

cdef enum BuildPhase:
    BUILD_SUBTREES, ASSIGN_ROWS, COMPUTE_OFFSETS, SCATTER_ROWS


@cython.final
cdef class TreeLayout:
    """`nodes` (NODE_DTYPE) has the root first and children after parents. `row_order` lists the rows by leaf.

    `centers` is None, unless the leaves are k-means cells. It then has a row per node, with NaN where none is given.
    """

    cdef readonly object nodes, row_order, centers

    def __init__(self, nodes, row_order, centers=None):
        self.nodes, self.row_order, self.centers = nodes, row_order, centers


@cython.final
cdef class TreeRoundLoop(ParallelLoop):
    """BUILD_SUBTREES and COMPUTE_OFFSETS have a task per subtree, the other phases one per chunk of a subtree's rows.

    The last three phases are a stable counting sort, so the rows of every leaf stay in index order.
    """

    cdef EmbeddingSpace space
    cdef Matrix rows
    cdef list splitters  # by thread
    cdef BuildPhase phase
    cdef Py_ssize_t leaf_size, rows_per_chunk
    cdef Node[::1] nodes
    cdef row_t[::1] row_order, previous_order
    cdef int32_t[::1] node_indices  # aligned with previous_order
    cdef int32_t[::1] histograms  # by chunk and new node: the row count, and after COMPUTE_OFFSETS the write offset
    cdef const int64_t[::1] roots  # by subtree
    cdef const int64_t[::1] chunk_subtrees
    cdef const int64_t[::1] node_offsets, chunk_offsets, histogram_offsets  # subtree i spans [i] to [i + 1]

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        if self.phase == BUILD_SUBTREES:
            (<Splitter> get_list_item(self.splitters, thread)).build_subtree(
                self.rows, &self.row_order[0], &self.nodes[0], self.roots[task_index], self.node_offsets[task_index],
                self.node_offsets[task_index + 1], self.leaf_size)
        elif self.phase == COMPUTE_OFFSETS:
            self.compute_offsets(&self.nodes[0], task_index)
        else:
            self.process_chunk(<Splitter> get_list_item(self.splitters, thread), task_index)
        return 0

    cdef void process_chunk(self, Splitter splitter, Py_ssize_t chunk_index) noexcept nogil:
        cdef Py_ssize_t subtree = self.chunk_subtrees[chunk_index], chunk = chunk_index - self.chunk_offsets[subtree]
        cdef Py_ssize_t first_node = self.node_offsets[subtree]
        cdef Py_ssize_t node_count = self.node_offsets[subtree + 1] - first_node
        cdef const Node* root = &self.nodes[self.roots[subtree]]
        cdef Py_ssize_t start = root.start + chunk * self.rows_per_chunk
        cdef Py_ssize_t count = min(root.count - chunk * self.rows_per_chunk, self.rows_per_chunk)
        cdef int32_t* histogram = &self.histograms[self.histogram_offsets[subtree] + chunk * node_count]
        cdef int32_t* node_indices = &self.node_indices[start]
        cdef row_t* row_order = &self.row_order[0]
        cdef row_t* previous_order = &self.previous_order[start]
        if self.phase == SCATTER_ROWS:
            scatter_by_node(node_indices, count, histogram - first_node, previous_order, row_order)
            return
        if root.split_value == -INFINITY:
            splitter.assign_duplicates(self.rows, row_order[root.start + root.count // 2], row_order + start, count,
                                       root.child, node_indices)
        else:
            assign_nodes(self.space, self.rows, row_order + start, count, &self.nodes[0], self.roots[subtree],
                         MAX_SUBTREE_DEPTH, splitter.panels, node_indices)
        memcpy(previous_order, row_order + start, count * sizeof(row_t))
        count_by_node(node_indices, count, histogram - first_node)

    cdef void compute_offsets(self, Node* nodes, Py_ssize_t subtree) noexcept nogil:
        """Set the new nodes' `start` and `count`, and convert the histograms to write offsets by prefix sums."""
        cdef int32_t i, node, child, first_node = self.node_offsets[subtree]
        cdef int32_t node_count = self.node_offsets[subtree + 1] - first_node
        cdef Py_ssize_t chunk, chunk_count = self.chunk_offsets[subtree + 1] - self.chunk_offsets[subtree]
        cdef int32_t* histograms = &self.histograms[self.histogram_offsets[subtree]]
        cdef int32_t totals[MAX_SUBTREE_NODES]
        memset(totals, 0, node_count * sizeof(int32_t))
        for chunk in range(chunk_count):
            histogram = histograms + chunk * node_count
            for i in range(node_count):
                histogram[i], totals[i] = totals[i], totals[i] + histogram[i]
        for node in range(first_node + node_count - 1, first_node - 1, -1):
            child = nodes[node].child
            if child == node:
                nodes[node].count = totals[node - first_node]
            else:
                nodes[node].count = nodes[child].count + nodes[child + 1].count
        for i in range(-1, node_count):
            node = self.roots[subtree] if i < 0 else first_node + i
            child = nodes[node].child
            if child != node:
                nodes[child].start = nodes[node].start
                nodes[child + 1].start = nodes[node].start + nodes[child].count
        for i in range(node_count):
            totals[i] = nodes[first_node + i].start
        for chunk in range(chunk_count):
            for i in range(node_count):
                histograms[chunk * node_count + i] += totals[i]


cdef sizes_to_offsets(sizes):
    return np.concatenate([[0], sizes.cumsum()]).astype(np.int64)


def build_flat_layout(row_order):
    """Return the layout of a scan: a single leaf with the rows in `row_order` (int32)."""
    return TreeLayout(np.array([(np.inf, 0, 0, 0, len(row_order), 0, False)], NODE_DTYPE), row_order)


cdef get_nonempty_leaves(nodes):
    """Return their indices, in the order of their rows."""
    leaves = np.flatnonzero((nodes["child"] == np.arange(len(nodes))) & (nodes["count"] > 0))
    return leaves[np.argsort(nodes["start"][leaves])].astype(np.int64)


def build_tree_layout(EmbeddingSpace space, rows, Py_ssize_t leaf_size, int thread_count):
    """Return the layout of a k-d tree whose leaves have about `leaf_size` rows."""
    return split_leaves(space, rows, build_flat_layout(np.arange(len(rows), dtype=np.int32)), leaf_size, thread_count)


cdef TreeLayout split_leaves(EmbeddingSpace space, rows, TreeLayout layout, Py_ssize_t leaf_size, int thread_count):
    """Return `layout` with a subtree in place of each oversized leaf. Its `row_order` is modified."""
    cdef TreeRoundLoop loop = TreeRoundLoop()
    row_count = len(rows)
    loop.space, loop.rows, loop.leaf_size = space, Matrix(rows), leaf_size
    loop.splitters = [Splitter(space, row_count) for _ in range(thread_count)]
    loop.rows_per_chunk = max(min(row_count // (4 * thread_count) + 1, CHUNK_ELEMENTS // (space.dims + 8)),
                              MIN_CHUNK_ROWS)
    loop.row_order = row_order = layout.row_order
    loop.previous_order, loop.node_indices = np.empty((2, row_count), np.int32)
    nodes, first_new_node = layout.nodes, 0
    for _ in range(MAX_ROUNDS):
        new_nodes, indices = nodes[first_new_node:], np.arange(first_new_node, len(nodes))
        is_oversized = (new_nodes["count"] > 1.25 * leaf_size) & (new_nodes["all_duplicates"] == 0)
        roots = indices[(new_nodes["child"] == indices) & is_oversized]
        if len(roots) == 0:
            break
        row_counts, first_new_node = nodes["count"][roots].astype(np.int64), len(nodes)
        node_counts = 2 * (8 * row_counts // (5 * leaf_size))
        node_counts[node_counts > MAX_SUBTREE_NODES] = 3 * PARTIAL_SUBTREE_LEAVES
        chunk_counts = (row_counts - 1) // loop.rows_per_chunk + 1
        loop.roots = roots.astype(np.int64)
        loop.chunk_subtrees = np.arange(len(roots), dtype=np.int64).repeat(chunk_counts)
        loop.node_offsets = first_new_node + sizes_to_offsets(node_counts)
        loop.chunk_offsets = sizes_to_offsets(chunk_counts)
        loop.histogram_offsets = sizes_to_offsets(chunk_counts * node_counts)
        loop.histograms = np.zeros(loop.histogram_offsets[len(roots)], np.int32)
        resized = np.empty(loop.node_offsets[len(roots)], NODE_DTYPE)
        resized.view(np.uint8)[:nodes.nbytes] = nodes.view(np.uint8)
        loop.nodes = nodes = resized
        for loop.phase in (BUILD_SUBTREES, ASSIGN_ROWS, COMPUTE_OFFSETS, SCATTER_ROWS):
            is_per_subtree = loop.phase in (BUILD_SUBTREES, COMPUTE_OFFSETS)
            loop.run(len(roots) if is_per_subtree else len(loop.chunk_subtrees), thread_count)
    return TreeLayout(nodes, row_order)
