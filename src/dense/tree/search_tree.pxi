# The structure that a search reads: a partition of the rows into leaves, each stored as encoded panels. It is a k-d
# tree with bounding boxes, or a root whose children are k-means cells, or the single leaf of a scan. `encode_tree`, in
# leaf_encoding.pxi, creates it.
#
# Uses: common/arena.pxi, distance/embedding.pxi, quantization/{encoding,pca_projection}.pxi, cells/axis_bounds.pxi,
# tree/{box_bounds,nodes}.pxi.

cdef enum:
    FIRST_CELL_NODE = 1  # k-means cell i is node FIRST_CELL_NODE + i


@cython.final
cdef class SearchTree:
    cdef EmbeddingSpace space  # with a projection, that of the projected vectors
    cdef PcaProjection projection  # or None
    cdef CodeFormat code_format
    cdef bint is_quantized, uses_hadamard
    cdef Py_ssize_t word_count  # of 8-bit codes, per row
    cdef Py_ssize_t panel_size  # in `codes`
    cdef Py_ssize_t row_count  # rows appended after the build are not in the tree
    cdef Node[::1] nodes
    cdef row_t[::1] row_indices  # by panel and lane; a leaf's last row is repeated to fill its last panel
    cdef int32_t[::1] codes
    cdef double[:, :, ::1] boxes  # [node, BoxRow, coordinate]
    cdef double[:, ::1] centers  # by node: a leaf's codes are relative to its center
    cdef float[::1] steps  # by node: the step of a leaf's uniform quantizer or, for DOT_CODES, a typical row norm
    cdef Py_ssize_t cell_count  # 0 unless the leaves are k-means cells, which have `gaps` in place of `boxes`
    cdef float[:, ::1] gaps  # see cells/gap_table.pxi

    cdef int set_code_format(self, CodeFormat code_format) except -1:
        self.code_format = code_format
        self.is_quantized = code_format != STORED_FLOAT32 and code_format != COMPUTED_FLOAT32
        self.word_count = self.space.dims if code_format == BIT_CODES else ceil_div(self.space.dims, 4)
        if code_format == UNIFORM_L1_CODES:
            self.word_count = round_up(self.word_count, 2)
        if self.is_quantized:
            self.panel_size = LANES * (HEADER_SIZE + self.word_count)
        elif code_format == STORED_FLOAT32:
            self.panel_size = LANES * self.space.dims
        return 0

    cdef int allocate(self, Py_ssize_t panel_count) except -1:
        cdef Py_ssize_t node_count = self.nodes.shape[0]
        # A microkernel may read a few panels past the last leaf.
        self.row_indices = np.empty((panel_count + MICROKERNEL_VECTORS) * LANES, np.int32)
        self.codes = allocate_aligned_int32((panel_count + MICROKERNEL_VECTORS) * self.panel_size + 1)
        self.row_indices[panel_count * LANES:] = 0
        self.codes[panel_count * self.panel_size:] = 0
        self.boxes = np.zeros((0 if self.cell_count else node_count, 2 + self.space.keeps_nan, self.space.stride))
        self.centers, self.steps = np.zeros((node_count, self.space.dims)), np.ones(node_count, np.float32)
        return 0

    cdef inline bint has_splits(self) noexcept nogil:
        return self.nodes[0].child != 0

    cdef inline bint has_uniform_codes(self) noexcept nogil:
        return self.code_format == UNIFORM_L1_CODES or self.code_format == UNIFORM_MAX_CODES

    cdef inline float compute_cell_axis(self, int32_t origin, int32_t target, float* direction) noexcept nogil:
        return compute_axis(&self.centers[FIRST_CELL_NODE + origin, 0], &self.centers[FIRST_CELL_NODE + target, 0],
                            self.space.dims, direction)

    cdef void compute_inner_boxes(self) noexcept:
        """Derive the bounding boxes of inner nodes from those of the leaves. An empty leaf gets an empty box."""
        cdef Py_ssize_t node, child, j
        for node in range(self.nodes.shape[0] - 1, -1, -1):
            child = self.nodes[node].child
            for j in range(self.space.dims):
                if child != node:
                    self.boxes[node, 0, j] = min(self.boxes[child, 0, j], self.boxes[child + 1, 0, j])
                    self.boxes[node, 1, j] = max(self.boxes[child, 1, j], self.boxes[child + 1, 1, j])
                elif self.nodes[node].count == 0:
                    self.boxes[node, 0, j], self.boxes[node, 1, j] = INFINITY, -INFINITY
                if self.space.keeps_nan and (child != node or self.nodes[node].count == 0):
                    self.boxes[node, 2, j] = INFINITY if child == node else min(self.boxes[child, 2, j],
                                                                                self.boxes[child + 1, 2, j])
