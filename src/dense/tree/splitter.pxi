# Chooses the splits of a k-d subtree from a sample of its rows. Each split is at the mean of the coordinate of
# greatest variance: unlike the median, the mean falls between clusters and between tied values.
#
# Uses: common/arena.pxi, input/{panels,matrix}.pxi, distance/embedding.pxi, tree/nodes.pxi.

cdef enum:
    MAX_SUBTREE_DEPTH = 16
    MAX_SUBTREE_LEAVES = 1024
    SAMPLES_PER_LEAF = 8
    MAX_SAMPLE_ELEMENTS = 1 << 20  # exceeded only for very wide rows
    VARIANCE_SAMPLE_SIZE = 48

# In the sample, a missing value is far below all others, so the first splits separate the patterns of missing values.
# NaN takes the same side of each split, and a box without missing values has a much tighter bound.
cdef double MISSING_COORDINATE = -2.0 ** 52
# Rows are duplicates even if they differ in a column of weight 0. A larger value there can make a term overflow, after
# which the distance is computed in another order.
cdef double MAX_IGNORED_MAGNITUDE = 2.0 ** 400


@cython.final
cdef class Splitter:
    """One thread's state. While it builds a subtree, the new nodes' `start` and `count` refer to the sample."""

    cdef EmbeddingSpace space
    cdef Arena arena
    cdef Py_ssize_t stride, capacity
    cdef double* panels
    cdef double* sample  # embedded vectors, row-major
    cdef double* vector  # scratch memory for one row, or for the variances
    cdef int32_t* sample_order

    def __init__(self, EmbeddingSpace space, Py_ssize_t row_count):
        self.space, self.arena, self.stride = space, Arena(), round_up(space.dims, LANES)
        self.capacity = min(row_count, MAX_SUBTREE_LEAVES * SAMPLES_PER_LEAF,
                            max(MAX_SAMPLE_ELEMENTS // self.stride, 64))
        self.panels = self.arena.allocate_panel(DESCENT_PANELS * space.dims)
        self.sample = <double*> self.arena.allocate_zeros(self.capacity * self.stride * sizeof(double))
        self.vector = <double*> self.arena.allocate(self.stride * sizeof(double))
        self.sample_order = <int32_t*> self.arena.allocate(self.capacity * sizeof(int32_t))

    cdef void build_subtree(self, Matrix rows, const row_t* row_order, Node* nodes, int32_t root, int32_t first_node,
                            int32_t end_node, Py_ssize_t leaf_size) noexcept nogil:
        """Split `root` breadth first into nodes[first_node:end_node]. Unused nodes remain empty leaves."""
        cdef int32_t start = nodes[root].start, count = nodes[root].count
        cdef int sample_size = min(count, self.capacity, SAMPLES_PER_LEAF * (end_node - first_node) * 2 // 3)
        cdef int sample_leaf_size = max(<Py_ssize_t> sample_size * leaf_size // count,
                                        SAMPLES_PER_LEAF if sample_size < count else 1)
        cdef int32_t node, next_free = first_node + 2, level_end = next_free
        cdef int depth = 1
        self.load_sample(rows, row_order + start, count, sample_size)
        for node in range(first_node, end_node):
            init_leaf(nodes, node)
        nodes[root].start, nodes[root].count = 0, sample_size
        if not self.split_node(nodes, root, first_node):
            # All sampled rows are equal. Their duplicates go left; all other rows, and every query, go right.
            nodes[root].split_value, nodes[root].child, nodes[first_node].all_duplicates = -INFINITY, first_node, True
        nodes[root].start, nodes[root].count = start, count
        node = first_node
        while node < next_free < end_node and depth < MAX_SUBTREE_DEPTH:
            if nodes[node].count > sample_leaf_size and self.split_node(nodes, node, next_free):
                next_free += 2
            node += 1
            if node == level_end:
                depth, level_end = depth + 1, next_free

    cdef void load_sample(self, Matrix rows, const row_t* row_indices, Py_ssize_t count, int size) noexcept nogil:
        cdef int i, lane_count
        for i in range(size):
            self.sample_order[i] = row_indices[(2 * i + 1) * count // (2 * size)]
        rows.prefetch_rows(self.sample_order, size)
        for i from 0 <= i < size by LANES:
            lane_count = min(size - i, LANES)
            self.space.load_embedded(rows, self.sample_order + i, lane_count, self.panels)
            if self.space.keeps_nan:
                replace_nan(self.panels, self.space.dims, MISSING_COORDINATE)
            unpack_panel(self.panels, lane_count, self.space.dims, self.sample + i * self.stride, self.stride)
        for i in range(size):
            self.sample_order[i] = i

    cdef bint split_node(self, Node* nodes, int32_t node, int32_t child) noexcept nogil:
        """Partition the node's sample between `child` and `child + 1`. Return False if its rows are all equal."""
        cdef int32_t* order = self.sample_order + nodes[node].start
        cdef uint64_t left_mask
        cdef Py_ssize_t i, start, left_count = 0, count = nodes[node].count
        cdef int32_t dim = -1
        if count > VARIANCE_SAMPLE_SIZE and not self.space.keeps_nan:  # a subsample would overlook rare missing values
            dim = self.find_split_dim(order, VARIANCE_SAMPLE_SIZE, count // VARIANCE_SAMPLE_SIZE)
        if dim < 0:
            dim = self.find_split_dim(order, count, 1)
        if dim < 0:
            return False
        cdef const double* values = self.sample + dim
        cdef double value, total = 0, minimum = INFINITY, maximum = -INFINITY
        for i in range(count):
            value = values[order[i] * self.stride]
            total, minimum, maximum = total + value, min(minimum, value), max(maximum, value)
        cdef double split_value = total / count if minimum <= total / count < maximum else minimum
        for start from 0 <= start < count by 64:  # compare first, so that no load waits for a store address
            left_mask = 0
            for i in range(start, min(start + 64, count)):
                left_mask |= <uint64_t> (values[order[i] * self.stride] <= split_value) << i - start
            while left_mask:
                i, left_mask = start + find_lowest_bit(left_mask), left_mask & (left_mask - 1)
                order[i], order[left_count] = order[left_count], order[i]
                left_count += 1
        nodes[node].split_value, nodes[node].split_dim, nodes[node].child = split_value, dim, child
        nodes[child].start, nodes[child].count = nodes[node].start, left_count
        nodes[child + 1].start, nodes[child + 1].count = nodes[node].start + left_count, count - left_count
        return True

    cdef int32_t find_split_dim(self, const int32_t* order, int count, int step) noexcept nogil:
        """Return the coordinate of greatest variance among `count` rows `step` apart, or -1 if all are constant."""
        cdef double* variances = self.vector  # times count²
        cdef f64v origin, x, total, squares
        cdef Py_ssize_t j, best = 0
        cdef int i
        for j from 0 <= j < self.stride by LANES:
            origin = d_load(self.sample + order[0] * self.stride + j)
            total = squares = d_set(0)
            for i in range(1, count):
                x = d_sub(d_load(self.sample + order[i * step] * self.stride + j), origin)
                total, squares = d_add(total, x), d_add(squares, d_mul(x, x))
            d_store(variances + j, d_sub(d_mul(squares, d_set(count)), d_mul(total, total)))
        for j in range(self.space.dims):
            best = j if variances[j] > variances[best] else best
        return best if variances[best] > 0 else -1

    cdef void assign_duplicates(self, Matrix rows, row_t reference_row, const row_t* row_indices, Py_ssize_t count,
                                int32_t child, int32_t* node_indices) noexcept nogil:
        """Assign the rows whose scaled vector equals that of `reference_row` to `child`, and others to `child + 1`."""
        cdef Py_ssize_t i, j, width = self.space.distance.width
        cdef uint32_t equal_mask
        cdef int lane, lane_count
        self.load_compared_values(rows, &reference_row, 1)
        unpack_lane(self.panels, 0, width, self.vector)
        for i from 0 <= i < count by LANES:
            lane_count = min(count - i, LANES)
            self.load_compared_values(rows, row_indices + i, lane_count)
            is_equal = d_set(1)
            for j in range(width):
                is_equal = d_select_equal(d_load(self.panels + j * LANES), d_set(self.vector[j]), is_equal, d_set(0))
            equal_mask = d_less(d_set(0), is_equal)
            for lane in range(lane_count):
                node_indices[i + lane] = child + 1 - (equal_mask >> lane & 1)

    cdef void load_compared_values(self, Matrix rows, const row_t* row_indices, int count) noexcept nogil:
        """Load scaled vectors into `panels`, such that equal ones have equal distances from every query."""
        cdef Py_ssize_t j, width = self.space.distance.width
        self.space.distance.load_scaled(rows, row_indices, count, self.panels)
        replace_nan(self.panels, width, INFINITY)  # which no valid value equals
        for j in range(width):
            if self.space.distance.weights[j] == 0 and self.space.p <= 2:
                x = d_load(self.panels + j * LANES)
                clamped = d_max(d_abs(x), d_set(MAX_IGNORED_MAGNITUDE))
                d_store(self.panels + j * LANES, d_select_equal(clamped, d_set(MAX_IGNORED_MAGNITUDE), d_set(0), x))
