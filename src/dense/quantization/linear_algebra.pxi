# Matrix multiplication and Gram-Schmidt, for PCA. BLAS is avoided because its threads ignore n_jobs, and busy-wait
# after a call on cores that the search needs.
#
# Uses: common/{parallel,distance_range}.pxi.

cdef enum:
    GEMM_ROWS = 8  # rows of the left factor in the microkernel
    GEMM_CHUNK = 64  # terms in a partial sum, which limits the rounding error


cdef inline void accumulate_product(const float* left, Py_ssize_t row_stride, Py_ssize_t term_stride,
                                    Py_ssize_t term_count, const float* right, Py_ssize_t width,
                                    float* output) noexcept nogil:
    """Add GEMM_ROWS rows of `left` times LANES columns of `right` to `output`. Both have row stride `width`."""
    cdef f32v sums[GEMM_ROWS]
    cdef Py_ssize_t j, start
    cdef int i
    for start from 0 <= start < term_count by GEMM_CHUNK:
        for i in range(GEMM_ROWS):
            sums[i] = f_set(0)
        for j in range(start, min(start + GEMM_CHUNK, term_count)):
            for i in range(GEMM_ROWS):
                sums[i] = f_fma(f_load(right + j * width), f_set(left[i * row_stride + j * term_stride]), sums[i])
        for i in range(GEMM_ROWS):
            f_store(output + i * width, f_add(sums[i], f_load(output + i * width)))


@cython.final
cdef class GemmLoop(ParallelLoop):
    cdef const float[:, :] left
    cdef const float[:, ::1] right
    cdef float[:, ::1] output

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t column, start, row = task_index * GEMM_ROWS, width = self.right.shape[1]
        for start from 0 <= start < self.right.shape[0] by GEMM_CHUNK:
            for column from 0 <= column < width by LANES:
                accumulate_product(&self.left[row, start], self.left.strides[0] // 4, self.left.strides[1] // 4,
                                   min(self.right.shape[0] - start, GEMM_CHUNK), &self.right[start, column], width,
                                   &self.output[row, column])
        return 0


def multiply_matrices(left, right, int thread_count):
    """Return left @ right, computed in float32."""
    cdef GemmLoop loop = GemmLoop()
    left, right = np.asarray(left, np.float32), np.asarray(right, np.float32)
    row_count, column_count = len(left), right.shape[1]
    loop.left = np.pad(left, ((0, -row_count % GEMM_ROWS), (0, 0))) if row_count % GEMM_ROWS else left
    loop.right = np.ascontiguousarray(np.pad(right, ((0, 0), (0, -column_count % LANES))))
    loop.output = output = np.zeros((loop.left.shape[0], loop.right.shape[1]), np.float32)
    loop.run(loop.left.shape[0] // GEMM_ROWS, thread_count)
    return output[:row_count, :column_count]


cdef inline double compute_dot_product(const double* x, const double* y, Py_ssize_t width) noexcept nogil:
    cdef f64v total = d_set(0)
    cdef Py_ssize_t j
    for j from 0 <= j < width by LANES:
        total = d_add(total, d_mul(d_load(x + j), d_load(y + j)))
    return d_reduce_add(total)


cdef inline double compute_squared_distance(const double* x, const double* y, Py_ssize_t dims) noexcept nogil:
    cdef Py_ssize_t j, vector_end = dims // LANES * LANES
    cdef f64v difference, squares = d_set(0)
    for j from 0 <= j < vector_end by LANES:
        difference = d_sub(d_load(x + j), d_load(y + j))
        squares = d_add(squares, d_mul(difference, difference))
    cdef double total = d_reduce_add(squares)
    for j in range(vector_end, dims):
        total += (x[j] - y[j]) ** 2
    return total


def orthonormalize_columns(columns, int pass_count):
    """Modified Gram-Schmidt in float64. Two passes reach rounding accuracy. A dependent column becomes zero."""
    padded = np.zeros((columns.shape[1], round_up(len(columns), LANES)))
    padded[:, :len(columns)] = columns.T
    cdef double[:, ::1] vectors = padded
    cdef Py_ssize_t i, previous, j, _, width = vectors.shape[1]
    cdef double* vector
    cdef double coefficient, inverse_norm, initial_square, final_square
    with nogil:
        for i in range(vectors.shape[0]):
            vector = &vectors[i, 0]
            initial_square = compute_dot_product(vector, vector, width)
            for _ in range(pass_count):
                for previous in range(i):
                    coefficient = compute_dot_product(vector, &vectors[previous, 0], width)
                    for j in range(width):
                        vector[j] -= coefficient * vectors[previous, j]
            final_square = compute_dot_product(vector, vector, width)
            inverse_norm = 1 / sqrt(final_square) if final_square > max(1e-12 * initial_square, MIN_SAFE_SUM) else 0
            for j in range(width):
                vector[j] = vector[j] * inverse_norm if inverse_norm else 0
    return padded[:, :len(columns)].T
