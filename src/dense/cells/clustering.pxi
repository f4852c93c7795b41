# Partitions rows into k-means cells. A search is correct for any centroids and any assignment, so float32 rounding
# here affects only speed.
#
# Uses: common/{parallel,arena}.pxi, input/{panels,matrix}.pxi, distance/embedding.pxi,
# quantization/linear_algebra.pxi, tree/{nodes,layout}.pxi.

cdef enum:
    ASSIGNMENT_TASK_PRODUCTS = 1 << 23  # multiply-adds


@cython.final
cdef class CellAssignmentLoop(ParallelLoop):
    """Finds each row's nearest centroid c, which minimizes the score |c|² / 2 - c·x."""

    cdef EmbeddingSpace space
    cdef Matrix rows
    cdef Arena arena
    cdef const float[:, ::1] negated_centroids  # padded with zeros to a multiple of GEMM_ROWS
    cdef const float[::1] half_squared_norms  # infinite for the padding
    cdef double[:, ::1] panels  # [thread, :]: embedded vectors, then the same in float32
    cdef double[:, ::1] scores  # [thread, :]: a float32 SIMD vector per centroid
    cdef int32_t[::1] cell_indices
    cdef Py_ssize_t rows_per_task

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t i, j, dims = self.space.dims, first = task_index * self.rows_per_task
        cdef Py_ssize_t stop = min(first + self.rows_per_task, self.rows.count)
        cdef double* panel = &self.panels[thread, 0]
        cdef float* float32_panel = <float*> (panel + dims * LANES)
        cdef row_t row_indices[LANES]
        for i from first <= i < stop by LANES:
            self.space.load_embedded(self.rows, fill_consecutive(i, row_indices), min(stop - i, LANES), panel)
            for j in range(dims):
                f_store(float32_panel + j * LANES, d_to_float32(d_load(panel + j * LANES)))
            self.assign_panel(float32_panel, <float*> &self.scores[thread, 0], mask_first_lanes(stop - i),
                              &self.cell_indices[i])
        return 0

    cdef void assign_panel(self, const float* panel, float* scores, uint32_t unassigned_mask,
                           int32_t* cell_indices) noexcept nogil:
        cdef Py_ssize_t first, cell, dims = self.space.dims, cell_count = self.half_squared_norms.shape[0]
        cdef f32v minima = f_set(FLT_MAX)
        cdef uint32_t mask
        for cell in range(cell_count):
            f_store(scores + cell * LANES, f_set(self.half_squared_norms[cell]))
        for first from 0 <= first < cell_count by GEMM_ROWS:
            accumulate_product(&self.negated_centroids[first, 0], dims, 1, dims, panel, LANES, scores + first * LANES)
            for cell in range(GEMM_ROWS):
                minima = f_min(f_load(scores + (first + cell) * LANES), minima)
        for cell in range(cell_count):
            mask = f_less_equal(f_load(scores + cell * LANES), minima) & unassigned_mask
            unassigned_mask ^= mask
            while mask:
                cell_indices[find_lowest_bit(mask)] = cell
                mask &= mask - 1


cdef assign_cells(EmbeddingSpace space, Matrix rows, centroids, int thread_count):
    """Return the index of the nearest of `centroids`, which are embedded vectors, for each row."""
    cdef CellAssignmentLoop loop = CellAssignmentLoop()
    cdef Py_ssize_t cell_count = len(centroids), padded_count = round_up(cell_count, GEMM_ROWS)
    negated, half_squared_norms = np.zeros((padded_count, space.dims), np.float32), np.full(padded_count, np.inf, "f4")
    negated[:cell_count] = -centroids
    half_squared_norms[:cell_count] = np.einsum("ij,ij->i", centroids, centroids) / 2
    loop.space, loop.rows, loop.arena = space, rows, Arena()
    loop.negated_centroids, loop.half_squared_norms = negated, half_squared_norms
    loop.rows_per_task = round_up(ceil_div(ASSIGNMENT_TASK_PRODUCTS, (padded_count + 64) * space.dims), LANES)
    cdef Py_ssize_t task_count = ceil_div(rows.count, loop.rows_per_task)
    thread_count = max(min(thread_count, task_count), 1)
    loop.panels = loop.arena.allocate_per_thread(thread_count, 2 * LANES * space.dims)
    loop.scores = loop.arena.allocate_per_thread(thread_count, padded_count * LANES // 2)
    loop.cell_indices = cell_indices = np.zeros(rows.count, np.int32)
    loop.run(task_count, thread_count)
    return cell_indices


cdef tuple sort_by_cell(const int32_t[::1] cell_indices, Py_ssize_t cell_count):
    """Return the positions in `cell_indices` in a stable order by cell, and the number of them in each cell."""
    cdef Py_ssize_t count = cell_indices.shape[0]
    counts, order = np.zeros(cell_count, np.int32), np.empty(count, np.int32)
    cdef int32_t[::1] histogram = counts
    cdef row_t[::1] positions = np.arange(count, dtype=np.int32), output = order
    count_by_node(&cell_indices[0], count, &histogram[0])
    cdef int32_t[::1] write_offsets = counts.cumsum(dtype=np.int32) - counts
    scatter_by_node(&cell_indices[0], count, &write_offsets[0], &positions[0], &output[0])
    return order, counts


@cython.final
cdef class CentroidUpdateLoop(ParallelLoop):
    """Moves each centroid to the mean of its vectors. A task is a cell."""

    cdef const float[:, ::1] vectors
    cdef const row_t[::1] order
    cdef const int64_t[::1] offsets  # into `order`, by cell
    cdef double[:, ::1] centroids

    cdef int run_task(self, Py_ssize_t cell, int thread) noexcept nogil:
        cdef Py_ssize_t i, j, dims = self.vectors.shape[1], count = self.offsets[cell + 1] - self.offsets[cell]
        cdef double* centroid = &self.centroids[cell, 0]
        cdef const float* vector
        if count == 0:
            return 0
        memset(centroid, 0, dims * sizeof(double))
        for i in range(self.offsets[cell], self.offsets[cell + 1]):
            vector = &self.vectors[self.order[i], 0]
            for j in range(dims):
                centroid[j] += vector[j]
        for j in range(dims):
            centroid[j] /= count
        return 0


def fit_centroids(EmbeddingSpace space, vectors, Py_ssize_t cell_count, int iteration_count, int thread_count):
    """Run Lloyd's algorithm on float32 `vectors`, starting from evenly spaced ones. `space` is the identity."""
    cdef CentroidUpdateLoop loop = CentroidUpdateLoop()
    loop.vectors = vectors
    loop.centroids = centroids = vectors[np.arange(cell_count) * len(vectors) // cell_count].astype(np.float64)
    for _ in range(iteration_count):
        loop.order, counts = sort_by_cell(assign_cells(space, Matrix(vectors), centroids, thread_count), cell_count)
        loop.offsets = sizes_to_offsets(counts)
        loop.run(cell_count, thread_count)
    return centroids


def build_cell_layout(EmbeddingSpace space, rows, centroids, Py_ssize_t max_cell_size, int thread_count):
    """Return a layout of depth one: a root, and then a leaf for each cell that has rows.

    A cell with more than about `max_cell_size` rows is split as a k-d tree, which also isolates duplicates. Each part
    becomes a cell, whose center is left to the encoder.
    """
    row_order, counts = sort_by_cell(assign_cells(space, space.distance.view_rows(rows), centroids, thread_count),
                                     len(centroids))
    nodes = np.zeros(len(centroids), NODE_DTYPE)
    nodes["split_value"], nodes["child"] = np.inf, np.arange(len(nodes))
    nodes["start"], nodes["count"] = counts.cumsum() - counts, counts
    nodes = split_leaves(space, rows, TreeLayout(nodes, row_order), max_cell_size, thread_count).nodes
    leaves = get_nonempty_leaves(nodes)
    nodes = np.concatenate([build_flat_layout(row_order).nodes, nodes[leaves]])
    nodes["child"] = np.maximum(np.arange(len(nodes)), 1)
    centers, is_unsplit = np.full((len(nodes), space.dims), np.nan), leaves < len(centroids)
    centers[1:][is_unsplit] = centroids[leaves[is_unsplit]]
    return TreeLayout(nodes, row_order, centers)
