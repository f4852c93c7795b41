# Lower bounds from a PCA projection, for wide rows of low effective rank.
#
# If |Px| <= |x| for all x, and t² = |x|² - |Px|² is the squared residual norm, then the *projected vectors* (Px, t)
# are never farther apart than the vectors x. The k-d tree and its codes are built on the projected vectors.
# The bounds of the candidates are then refined with DOT_CODES of the full vectors, stored row-major.
#
# Uses: common/{parallel,arena}.pxi, input/{panels,matrix}.pxi, distance/embedding.pxi,
# quantization/{encoding,dot_bounds,linear_algebra}.pxi.

# t² suffers cancellation. P is shrunk so that t >= MIN_RESIDUAL |x|, which limits the relative error of t.
cdef double MIN_RESIDUAL = 0.1

cdef enum:
    PROJECTION_TASK_ROWS = 256
    CODE_PREFETCH_ROWS = 8
    INTERLEAVED_CODE_ROWS = 4


cdef inline void compute_row_major_dots(const int32_t* query_words, const int32_t** rows, Py_ssize_t word_count,
                                        int32_t* dots) noexcept nogil:
    """Write the dot products of a query with INTERLEAVED_CODE_ROWS rows, each of which is an EncodedVector."""
    cdef i32v sums[INTERLEAVED_CODE_ROWS]
    cdef i32v query
    cdef Py_ssize_t w
    cdef int i
    for i in range(INTERLEAVED_CODE_ROWS):
        sums[i] = i_set(0)
    for w from 0 <= w < word_count by LANES:
        query = i_load(query_words + w)
        for i in range(INTERLEAVED_CODE_ROWS):
            sums[i] = i_add(sums[i], dot_widen(dot_step(i_set(0), i_load(rows[i] + HEADER_SIZE + w), query)))
    # Two rounds of zipping leave a partial sum of row i in lane i of every four lanes.
    cdef i32v first = i_add(i_zip_low(sums[0], sums[2]), i_zip_high(sums[0], sums[2]))
    cdef i32v second = i_add(i_zip_low(sums[1], sums[3]), i_zip_high(sums[1], sums[3]))
    cdef int32_t partial_sums[LANES]
    i_store(partial_sums, i_add(i_zip_low(first, second), i_zip_high(first, second)))
    for w from 0 <= w < LANES by INTERLEAVED_CODE_ROWS:
        for i in range(INTERLEAVED_CODE_ROWS):
            dots[i] += partial_sums[w + i]


@cython.final
cdef class PcaProjection:
    cdef EmbeddingSpace space
    cdef const float[:, :, ::1] basis  # [component // GEMM_ROWS, coordinate, component % GEMM_ROWS]; zero for t
    cdef Py_ssize_t projected_dims, word_count
    cdef float relative_error  # of a projected vector, as a fraction of |x|
    cdef int32_t[:, ::1] full_codes  # an EncodedVector per row

    def __init__(self, EmbeddingSpace space, components):
        """`components` has shape (space.dims, 8 m - 1) for an integer m. It is orthonormalized here."""
        self.space, self.word_count, self.projected_dims = space, ceil_div(space.dims, 4), components.shape[1] + 1
        product_error = (GEMM_CHUNK + space.dims // GEMM_CHUNK + 8) * 2.0 ** -24 * sqrt(self.projected_dims)
        self.relative_error = product_error * (1 + 3 / MIN_RESIDUAL)
        basis = np.pad(orthonormalize_columns(components, 2) * sqrt(1 - MIN_RESIDUAL ** 2), ((0, 0), (0, 1)))
        self.basis = basis.reshape(space.dims, -1, GEMM_ROWS).swapaxes(0, 1).astype(np.float32, order="C")

    def project_training_rows(self, rows, int thread_count):
        """Store the full codes of `rows`, and return their projected vectors."""
        self.full_codes = np.empty((len(rows) + LANES, HEADER_SIZE + self.word_count), np.int32)
        self.full_codes[len(rows):] = 0  # rows are read in whole SIMD vectors
        return self.project_rows(Matrix(rows), True, thread_count)

    cdef project_rows(self, Matrix rows, bint stores_codes, int thread_count):
        cdef ProjectionLoop loop = ProjectionLoop()
        loop.projection, loop.rows, loop.stores_codes = self, rows, stores_codes
        loop.output = projected = np.empty((rows.count, self.projected_dims), np.float32)
        loop.allocate_buffers(thread_count)
        loop.run(ceil_div(rows.count, PROJECTION_TASK_ROWS), thread_count)
        return projected

    cdef f32v convert_panel(self, const double* panel, float* output) noexcept nogil:
        """Convert embedded vectors to float32, and return their squared norms."""
        cdef f64v x, squared_norms = d_set(0)
        cdef Py_ssize_t j
        for j in range(self.space.dims):
            x = d_load(panel + j * LANES)
            squared_norms = d_add(squared_norms, d_mul(x, x))
            f_store(output + j * LANES, d_to_float32(x))
        return d_to_float32(squared_norms)

    cdef void project_panel(self, const float* panel, f32v squared_norms, float* output) noexcept nogil:
        cdef f32v y, projected_squares = f_set(0), shrink = f_set(1 - self.relative_error)
        cdef Py_ssize_t j
        memset(output, 0, self.projected_dims * LANES * sizeof(float))
        for j in range(self.projected_dims // GEMM_ROWS):
            accumulate_product(&self.basis[j, 0, 0], 1, GEMM_ROWS, self.space.dims, panel, LANES,
                               output + j * GEMM_ROWS * LANES)
        for j in range(self.projected_dims):
            y = f_load(output + j * LANES)
            projected_squares = f_fma(y, y, projected_squares)
            f_store(output + j * LANES, f_mul(y, shrink))
        residuals = f_sqrt(f_max(f_sub(squared_norms, projected_squares), f_set(0)))
        f_store(output + (self.projected_dims - 1) * LANES, f_mul(residuals, shrink))

    cdef inline f32v compute_query_errors(self, f32v squared_norms) noexcept nogil:
        """A projected distance has an error of relative_error × (2 |q| + distance). `shrink` covers the last term."""
        return f_mul(f_sqrt(squared_norms), f_set(2 * self.relative_error))

    cdef inline Py_ssize_t get_row_count(self) noexcept nogil:
        return self.full_codes.shape[0] - LANES

    cdef inline void prefetch_codes(self, const row_t* row_indices, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(count):
            prefetch_bytes(&self.full_codes[row_indices[i], 0], 4 * (HEADER_SIZE + self.word_count))

    cdef int32_t compute_offset_correction(self, const EncodedVector* query) noexcept nogil:
        """Return what the DOT_OFFSET in the rows' codes adds to each dot product with `query`."""
        cdef int32_t total = 0
        cdef Py_ssize_t j
        for j in range(4 * self.word_count):
            total += (<const int8_t*> query.words)[j]
        return total * DOT_OFFSET

    cdef void compute_full_bounds(self, const EncodedVector* query, int32_t offset_correction, const row_t* row_indices,
                                  int remaining_count, f32v* lower, f32v* upper) noexcept nogil:
        """Bound the first LANES of `remaining_count` rows. The query's words are zero-padded to whole SIMD vectors."""
        cdef int32_t headers[HEADER_SIZE][LANES]
        cdef int32_t dots[LANES]
        cdef const int32_t* rows[LANES]
        cdef int lane, i, count = min(remaining_count, LANES)
        for lane in range(LANES):
            rows[lane] = &self.full_codes[row_indices[min(lane, count - 1)], 0]
            dots[lane] = 0
        for lane from 0 <= lane < count by INTERLEAVED_CODE_ROWS:
            self.prefetch_codes(row_indices + lane + CODE_PREFETCH_ROWS,
                                min(remaining_count - lane - CODE_PREFETCH_ROWS, INTERLEAVED_CODE_ROWS))
            compute_row_major_dots(<const int32_t*> query + HEADER_SIZE, &rows[lane], self.word_count, dots + lane)
        for i in range(HEADER_SIZE):
            for lane in range(LANES):
                headers[i][lane] = rows[lane][i]
        cdef DotQueryTerms terms = get_near_query_terms(query, get_summation_error(self.word_count))
        compute_dot_bounds(i_to_float(i_sub(i_load(dots), i_set(offset_correction))), &headers[0][0], &terms, lower,
                           upper)


# One thread's panels.
cdef struct ProjectionBuffers:
    double* embedded
    float* embedded_float32
    float* projected
    int32_t* encoded


@cython.final
cdef class ProjectionLoop(ParallelLoop):
    cdef PcaProjection projection
    cdef Matrix rows
    cdef float[:, ::1] output
    cdef Arena arena
    cdef ProjectionBuffers* buffers  # by thread
    cdef bint stores_codes

    cdef int allocate_buffers(self, int thread_count) except -1:
        cdef Py_ssize_t word_count = self.projection.word_count, vector_bytes = 4 * LANES
        cdef int thread
        self.arena = arena = Arena()
        self.buffers = <ProjectionBuffers*> arena.allocate(thread_count * sizeof(ProjectionBuffers))
        for thread in range(thread_count):
            self.buffers[thread] = ProjectionBuffers(
                arena.allocate_panel(self.projection.space.dims),
                <float*> arena.allocate_zeros(4 * word_count * vector_bytes),
                <float*> arena.allocate(self.projection.projected_dims * vector_bytes),
                <int32_t*> arena.allocate((HEADER_SIZE + word_count) * vector_bytes))
        return 0

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t j, start = task_index * PROJECTION_TASK_ROWS, word_count = self.projection.word_count
        cdef Py_ssize_t stop = min(start + PROJECTION_TASK_ROWS, self.rows.count)
        cdef ProjectionBuffers panels = self.buffers[thread]
        cdef row_t row_indices[LANES]
        cdef int lane, count
        while start < stop:
            count = min(stop - start, LANES)
            self.projection.space.load_embedded(self.rows, fill_consecutive(start, row_indices), count, panels.embedded)
            squared_norms = self.projection.convert_panel(panels.embedded, panels.embedded_float32)
            self.projection.project_panel(panels.embedded_float32, squared_norms, panels.projected)
            if self.stores_codes:
                encode_dot(panels.embedded_float32, word_count, f_set(0), DOT_OFFSET, panels.encoded)
            for lane in range(count):
                if self.stores_codes:
                    extract_lane(panels.encoded, lane, word_count,
                                 <EncodedVector*> &self.projection.full_codes[start + lane, 0])
                for j in range(self.projection.projected_dims):
                    self.output[start + lane, j] = panels.projected[j * LANES + lane]
            start += count
        return 0
