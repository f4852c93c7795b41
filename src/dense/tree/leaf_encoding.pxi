# Builds a SearchTree from a layout: fits each leaf's center and quantizer, encodes its rows, and computes the
# bounding boxes or, for k-means cells, the gaps.
#
# Uses: common/{parallel,arena}.pxi, input/{panels,matrix}.pxi, distance/embedding.pxi,
# quantization/{encoding,inner_product_bounds,pca_projection}.pxi, tree/{box_bounds,nodes,layout,search_tree}.pxi,
# cells/gap_table.pxi.

cdef enum:
    MIN_HADAMARD_DIMS = 32
    HADAMARD_TRIAL_ROWS = 32
    ENCODING_TASK_ELEMENTS = 1 << 17


@cython.final
cdef class PanelEncoder:
    """One thread's state for encoding a panel of rows or queries with a leaf's quantizer."""

    cdef SearchTree tree
    cdef double* panel  # the input: embedded vectors
    cdef float* centered

    cdef int allocate(self, SearchTree tree, Arena arena) except -1:
        cdef Py_ssize_t dims = round_up(tree.space.dims, 8)
        self.tree, self.panel = tree, arena.allocate_panel(dims)
        self.centered = <float*> arena.allocate_zeros(dims * LANES * sizeof(float))
        return 0

    cdef void encode_panel(self, int32_t leaf, int count, f32v input_error, int offset, int32_t* output) noexcept nogil:
        """`input_error` and `offset` apply only to DOT_CODES: see encode_dot."""
        cdef CodeFormat code_format = self.tree.code_format
        cdef Py_ssize_t dims = self.tree.space.dims, word_count = self.tree.word_count
        if code_format == CATEGORY_CODES:
            encode_categories(self.panel, dims, count, output)
        elif code_format == BIT_CODES:
            encode_bits(self.panel, word_count, count, output)
        elif code_format == STORED_FLOAT32:
            center_to_float32(self.panel, &self.tree.centers[leaf, 0], dims, <float*> output)
        elif code_format != COMPUTED_FLOAT32:
            center_to_float32(self.panel, &self.tree.centers[leaf, 0], dims, self.centered)
            if self.tree.uses_hadamard:
                apply_hadamard(self.centered, dims)
            if code_format == DOT_CODES:
                encode_dot(self.centered, word_count, input_error, offset, output)
                if self.tree.space.bounds_inner_product:
                    store_norm_bounds(output, word_count)
            else:
                encode_uniform(self.centered, word_count, self.tree.steps[leaf], code_format == UNIFORM_MAX_CODES,
                               output)


cdef inline void update_lane_extrema(const double* panel, Py_ssize_t dims, bint is_first,
                                     double* extrema) noexcept nogil:
    """`extrema` has a SIMD vector of minima and one of maxima for each coordinate. NaN is ignored."""
    cdef Py_ssize_t j
    for j in range(dims):
        x = d_load(panel + j * LANES)
        minima, maxima = extrema + 2 * j * LANES, extrema + (2 * j + 1) * LANES
        d_store(minima, d_min(x, d_set(INFINITY) if is_first else d_load(minima)))
        d_store(maxima, d_max(x, d_set(-INFINITY) if is_first else d_load(maxima)))


@cython.final
cdef class LeafEncodingLoop(ParallelLoop):
    """A task is a range of leaves or, if the tree has a single leaf, a range of its panels."""

    cdef SearchTree tree
    cdef Matrix rows
    cdef const row_t[::1] row_order
    cdef const int64_t[::1] leaves  # node indices, in storage order
    cdef const int64_t[::1] task_offsets  # into `leaves`
    cdef list encoders  # by thread
    cdef Arena arena
    cdef double[:, ::1] scratch  # [thread, :]: a leaf's sorted sample, and then its extrema
    cdef Py_ssize_t panels_per_task, task_count

    def __init__(self, SearchTree tree, Matrix rows, row_order, leaves, panel_counts, int thread_count):
        self.tree, self.rows, self.row_order, self.leaves, self.arena = tree, rows, row_order, leaves, Arena()
        self.encoders = [PanelEncoder() for _ in range(thread_count)]
        for encoder in self.encoders:
            (<PanelEncoder> encoder).allocate(tree, self.arena)
        needs_scratch = tree.has_splits() or tree.has_uniform_codes()
        scratch_size = max(tree.space.max_sample_size, 2 * LANES) * round_up(tree.space.dims, LANES)
        self.scratch = self.arena.allocate_per_thread(thread_count, scratch_size if needs_scratch else 1)
        self.panels_per_task = ceil_div(ENCODING_TASK_ELEMENTS, (tree.space.dims + 16) * LANES)
        self.task_count = ceil_div(panel_counts.sum(), self.panels_per_task)
        first_panels = np.arange(self.task_count + 1) * self.panels_per_task
        self.task_offsets = np.searchsorted(panel_counts.cumsum() - panel_counts, first_panels).astype(np.int64)

    cdef encode_leaves(self, int thread_count):
        if not self.tree.has_splits():
            self.fit_leaf(self.encoders[0], 0, &self.scratch[0, 0])
            if self.tree.code_format == DOT_CODES and self.tree.space.dims >= MIN_HADAMARD_DIMS:
                self.tree.uses_hadamard = self.measure_error(True) < 0.7 * self.measure_error(False)
        if self.tree.has_splits() or self.tree.code_format != COMPUTED_FLOAT32:
            self.run(self.task_count, thread_count)

    cdef double measure_error(self, bint uses_hadamard) noexcept:
        """Encode the first few rows, and return the geometric mean of their quantization errors."""
        cdef Py_ssize_t i, count = min(self.tree.row_count, HADAMARD_TRIAL_ROWS)
        cdef const float* codes = <const float*> &self.tree.codes[0]
        cdef double log_sum = 0
        self.tree.uses_hadamard = uses_hadamard
        self.encode_leaf(self.encoders[0], 0, 0, HADAMARD_TRIAL_ROWS // LANES, NULL)
        for i in range(count):
            log_sum += log2(codes[i // LANES * self.tree.panel_size + ERROR * LANES + i % LANES])
        return 2 ** (log_sum / count)

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        self.encode_task(<PanelEncoder> get_list_item(self.encoders, thread), task_index, &self.scratch[thread, 0])
        return 0

    cdef inline void encode_task(self, PanelEncoder encoder, Py_ssize_t task_index, double* scratch) noexcept nogil:
        cdef Py_ssize_t i, first_panel = task_index * self.panels_per_task
        if not self.tree.has_splits():
            self.encode_leaf(encoder, 0, first_panel, first_panel + self.panels_per_task, NULL)
            return
        for i in range(self.task_offsets[task_index], self.task_offsets[task_index + 1]):
            self.fit_leaf(encoder, self.leaves[i], scratch)
            self.encode_leaf(encoder, self.leaves[i], 0, self.rows.count, NULL if self.tree.cell_count else scratch)

    cdef void fit_leaf(self, PanelEncoder encoder, int32_t leaf, double* sample) noexcept nogil:
        """Store a leaf's row indices, and fit its center (the median of a sample) and its uniform quantizer."""
        cdef const Node* node = &self.tree.nodes[leaf]
        cdef row_t* row_indices = &self.tree.row_indices[<Py_ssize_t> node.first_panel * LANES]
        cdef double* center = &self.tree.centers[leaf, 0]
        cdef Py_ssize_t i, dims = self.tree.space.dims
        cdef bint is_uniform = self.tree.has_uniform_codes()
        cdef int sample_size = min(node.count, max(min(node.count // 16, self.tree.space.max_sample_size), 15))
        for i in range(round_up(node.count, LANES)):
            row_indices[i] = self.row_order[node.start + min(i, node.count - 1)]
        if not (self.tree.has_splits() or is_uniform):
            return  # the embedding has already centered the rows
        if self.tree.cell_count and not isnan(center[0]):
            return  # the center is a k-means centroid
        if not self.tree.is_quantized:
            sample_size = 1
        self.tree.space.sort_sample(self.rows, row_indices, node.count, sample_size, True, encoder.panel, sample)
        memcpy(center, sample + sample_size // 2 * round_up(dims, LANES), dims * sizeof(double))
        if self.tree.space.keeps_nan:
            for i in range(dims):
                center[i] = 0 if center[i] == INFINITY else center[i]
        if is_uniform:
            self.tree.steps[leaf] = fit_uniform_quantizer(sample, sample_size, dims, center)

    cdef void encode_leaf(self, PanelEncoder encoder, int32_t leaf, Py_ssize_t first_panel, Py_ssize_t end_panel,
                          double* extrema) noexcept nogil:
        """Encode a range of a leaf's panels. Given scratch memory for `extrema`, also compute its bounding box."""
        cdef const Node* node = &self.tree.nodes[leaf]
        cdef Py_ssize_t p, dims = self.tree.space.dims, panel_count = ceil_div(node.count, LANES)
        cdef const row_t* row_indices = &self.tree.row_indices[<Py_ssize_t> node.first_panel * LANES]
        cdef int32_t* output
        self.rows.prefetch_rows(row_indices + first_panel * LANES, min(panel_count - first_panel, 2) * LANES)
        for p in range(first_panel, min(end_panel, panel_count)):
            if p + 2 < panel_count:
                self.rows.prefetch_rows(row_indices + (p + 2) * LANES, LANES)
            self.tree.space.load_embedded(self.rows, row_indices + p * LANES, LANES, encoder.panel)
            if extrema != NULL:
                update_lane_extrema(encoder.panel, dims, p == 0, extrema)
                if self.tree.space.keeps_nan:
                    update_box_limits(self.tree.space, encoder.panel, p == 0, &self.tree.boxes[leaf, 2, 0])
            output = &self.tree.codes[(node.first_panel + p) * self.tree.panel_size]
            encoder.encode_panel(leaf, LANES, f_set(0), DOT_OFFSET, output)
            if self.tree.code_format == DOT_CODES and p == 0:
                self.tree.steps[leaf] = estimate_typical_norm(output)
            if self.tree.code_format == UNIFORM_L1_CODES:
                zip_word_pairs(output, self.tree.word_count)
        if extrema != NULL:
            self.store_box(leaf, extrema)

    cdef inline void store_box(self, int32_t leaf, const double* extrema) noexcept nogil:
        cdef double minimum, maximum
        cdef Py_ssize_t j
        cdef int lane
        for j in range(self.tree.space.dims):
            minimum, maximum = INFINITY, -INFINITY
            for lane in range(LANES):
                minimum = min(minimum, extrema[2 * j * LANES + lane])
                maximum = max(maximum, extrema[(2 * j + 1) * LANES + lane])
            self.tree.boxes[leaf, 0, j], self.tree.boxes[leaf, 1, j] = minimum, maximum


def encode_tree(EmbeddingSpace space, rows, TreeLayout layout, bint store_float32, PcaProjection projection,
                int thread_count, bint quantize=True):
    """Encode `rows` as float32 or, if `quantize` and the metric allow it, as 8-bit codes.

    With a `projection`, `space` and `rows` are the projected ones.
    """
    cdef SearchTree tree = SearchTree()
    nodes = layout.nodes
    tree.space, tree.projection, tree.row_count, tree.nodes = space, projection, len(layout.row_order), nodes
    tree.set_code_format(STORED_FLOAT32 if store_float32 else get_code_format(space) if quantize else COMPUTED_FLOAT32)
    if layout.centers is not None:
        if tree.code_format != DOT_CODES or layout.centers.shape != (len(nodes), space.dims):
            raise ValueError("k-means cells require Euclidean 8-bit codes and one center per node")
        tree.cell_count = len(nodes) - FIRST_CELL_NODE
    leaves = get_nonempty_leaves(nodes)
    panel_counts = (nodes["count"][leaves].astype(np.int64) + LANES - 1) // LANES
    nodes["first_panel"][leaves] = panel_counts.cumsum() - panel_counts
    tree.allocate(panel_counts.sum())
    if tree.cell_count:
        tree.centers = layout.centers
    loop = LeafEncodingLoop(tree, space.distance.view_rows(rows), layout.row_order, leaves, panel_counts, thread_count)
    loop.encode_leaves(thread_count)
    if tree.cell_count:
        compute_gap_table(tree, thread_count)
    else:
        tree.compute_inner_boxes()
    return tree
