# Bounds on an inner product from the integer dot product of two DOT_CODES vectors.
#
# An embedded row is x - c, for the center c, so q·x = q·c + q·(x - c). Let q̂ and x̂ be the decoded vectors, e their
# ERROR fields, and n the upper bounds on their norms, whether decoded or not. By the Cauchy-Schwarz inequality,
#
#     |q·(x - c) - q̂·x̂| <= n(q) e(x) + e(q) n(x)   and   q·(x - c) <= n(q) n(x).
#
# The rows are scanned in order of decreasing norm, so the second bound ends a query's scan early.
#
# Uses: common/{parallel,arena}.pxi, input/{panels,matrix}.pxi, distance/embedding.pxi, quantization/encoding.pxi.

cdef enum:
    NORM_TASK_ELEMENTS = 1 << 17


# q·c, and a bound on its error and on the rounding error that c adds to an exact distance.
cdef struct CenterProduct:
    float value, error


cdef CenterProduct compute_center_product(EmbeddingSpace space, const double* query) noexcept nogil:
    cdef double term, total = 0, magnitude = 0
    cdef Py_ssize_t j
    for j in range(space.dims):
        term = query[j] * space.half_center[j] * space.double_gain[j]
        total, magnitude = total + term, magnitude + fabs(term)
    return CenterProduct(total, fabs(total) * 2.0 ** -21 + magnitude * (space.dims + 4) * 2.0 ** -51 + 2.0 ** -100)


cdef void store_norm_bounds(int32_t* encoded_panel, Py_ssize_t word_count) noexcept nogil:
    """Replace the NORM_TERM of encode_dot with -n, and extend ERROR to the float32 rounding of the bounds."""
    cdef f32v error = load_header(encoded_panel, ERROR)
    cdef f32v squares = f_max(f_fma(error, error, load_header(encoded_panel, NORM_TERM)), f_set(0))
    cdef f32v norms = f_fma(f_sqrt(squares), f_set(1 + 2 * get_summation_error(word_count)),
                            f_mul(error, f_set(1 + 2.0 ** -9)))
    store_header(encoded_panel, load_header(encoded_panel, STEP), f_fma(norms, f_set(2.0 ** -20), error),
                 f_sub(f_set(0), norms))


cdef inline void compute_product_bounds(f32v dots, const int32_t* encoded_panel, const EncodedVector* query,
                                        CenterProduct center, f32v* lower, f32v* upper) noexcept nogil:
    cdef f32v distances = f_fma(f_mul(dots, load_header(encoded_panel, STEP)), f_set(-query.header[STEP]),
                                f_set(-center.value))
    cdef f32v error = f_fma(load_header(encoded_panel, ERROR), f_set(-query.header[NORM_TERM]),
                            f_fma(load_header(encoded_panel, NORM_TERM), f_set(-query.header[ERROR]),
                                  f_set(center.error)))
    lower[0] = f_fma(products_to_surrogates(f_sub(distances, error)), f_set(1 - SURROGATE_ERROR), f_set(-2.0 ** -120))
    upper[0] = f_fma(products_to_surrogates(f_add(distances, error)), f_set(1 + SURROGATE_ERROR), f_set(2.0 ** -120))


cdef inline bint can_reach_product(const EncodedVector* query, const int32_t* encoded_panel,
                                   double min_product) noexcept nogil:
    """Return False if q·(x - c) is below `min_product` for every row that is no longer than the panel's first."""
    return <double> query.header[NORM_TERM] * (<const float*> encoded_panel)[NORM_TERM * LANES] >= min_product


@cython.final
cdef class NormLoop(ParallelLoop):
    cdef EmbeddingSpace space
    cdef Matrix rows
    cdef Arena arena
    cdef double[:, ::1] panels  # [thread, :]
    cdef double[::1] squared_norms
    cdef Py_ssize_t rows_per_task

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t i, j, start = task_index * self.rows_per_task
        cdef double* panel = &self.panels[thread, 0]
        cdef row_t row_indices[LANES]
        for i from start <= i < min(start + self.rows_per_task, self.rows.count) by LANES:
            self.space.load_embedded(self.rows, fill_consecutive(i, row_indices), min(self.rows.count - i, LANES),
                                     panel)
            total = d_set(0)
            for j in range(self.space.dims):
                total = d_add(total, d_mul(d_load(panel + j * LANES), d_load(panel + j * LANES)))
            d_store(&self.squared_norms[i], total)
        return 0


def sort_by_norm(EmbeddingSpace space, rows, int thread_count):
    """Return the row indices in order of decreasing embedded norm, which a scan for the inner product requires."""
    cdef NormLoop loop = NormLoop()
    loop.space, loop.rows, loop.arena = space, space.distance.view_rows(rows), Arena()
    loop.panels = loop.arena.allocate_per_thread(thread_count, space.dims * LANES)
    loop.squared_norms = squared_norms = np.empty(round_up(loop.rows.count, LANES))
    loop.rows_per_task = round_up(ceil_div(NORM_TASK_ELEMENTS, space.dims), LANES)
    loop.run(ceil_div(loop.rows.count, loop.rows_per_task), thread_count)
    return np.argsort(-squared_norms[:loop.rows.count]).astype(np.int32)
