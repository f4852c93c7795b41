# Operations on panels: LANES rows stored transposed, with column j of lane i at [j * LANES + i].
#
# Uses: no other file.

ctypedef fused real_t:
    float
    double

cdef enum:
    L1_BLOCK_BYTES = 24 << 10  # the part of the L1 cache that a block of panels may fill


cdef inline Py_ssize_t count_rows_in_l1(Py_ssize_t row_bytes) noexcept nogil:
    """Return the number of rows in a block of whole panels that stays in the L1 cache."""
    return max(L1_BLOCK_BYTES // (row_bytes * LANES), 1) * LANES


cdef inline const row_t* fill_consecutive(Py_ssize_t first, row_t* indices) noexcept nogil:
    """Write LANES consecutive indices, and return `indices`."""
    cdef int lane
    for lane in range(LANES):
        indices[lane] = <row_t> (first + lane)
    return indices


cdef inline f64_register load_register(const real_t* values) noexcept nogil:
    if real_t is float:
        return r_load_float32(values)
    else:
        return r_load(values)


cdef void pack_panel(const real_t** row_pointers, int count, Py_ssize_t width, double* panel) noexcept nogil:
    """Transpose rows into a panel. `width` must be >= REGISTER_LANES; the last step overlaps the previous one."""
    cdef const real_t* rows[REGISTER_LANES]
    cdef f64_register square[REGISTER_LANES]
    cdef Py_ssize_t j, column
    cdef int i, lane
    for lane from 0 <= lane < count by REGISTER_LANES:
        for i in range(REGISTER_LANES):
            rows[i] = row_pointers[lane + i]
        for j from 0 <= j < width by REGISTER_LANES:
            column = min(j, width - REGISTER_LANES)
            for i in range(REGISTER_LANES):
                square[i] = load_register(rows[i] + column)
            r_transpose(square)
            for i in range(REGISTER_LANES):
                r_store(panel + (column + i) * LANES + lane, square[i])


cdef inline void unpack_lane(const double* panel, int lane, Py_ssize_t width, double* row) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        row[j] = panel[j * LANES + lane]


cdef void unpack_panel(const double* panel, int count, Py_ssize_t width, double* rows,
                       Py_ssize_t stride) noexcept nogil:
    """Transpose the first `count` lanes into rows that are `stride` elements apart."""
    cdef f64_register square[REGISTER_LANES]
    cdef Py_ssize_t i, j, column, lane
    cdef Py_ssize_t vector_end = count // REGISTER_LANES * REGISTER_LANES if width >= REGISTER_LANES else 0
    for lane from 0 <= lane < vector_end by REGISTER_LANES:
        for j from 0 <= j < width by REGISTER_LANES:
            column = min(j, width - REGISTER_LANES)
            for i in range(REGISTER_LANES):
                square[i] = r_load(panel + (column + i) * LANES + lane)
            r_transpose(square)
            for i in range(REGISTER_LANES):
                r_store(rows + (lane + i) * stride + column, square[i])
    for lane in range(vector_end, count):
        unpack_lane(panel, lane, width, rows + lane * stride)


cdef inline f64v subtract_column(const double* panel, const double* vector, Py_ssize_t j) noexcept nogil:
    """Return column j of `panel`, minus vector[j]."""
    return d_sub(d_load(panel + j * LANES), d_set(vector[j]))


cdef inline void center_to_float32(const double* panel, const double* center, Py_ssize_t width,
                                   float* output) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        f_store(output + j * LANES, d_to_float32(subtract_column(panel, center, j)))


cdef uint32_t mask_zero_rows(const double* panel, Py_ssize_t width) noexcept nogil:
    cdef f64v max_magnitude = d_set(0)
    cdef Py_ssize_t j
    for j in range(width):
        max_magnitude = d_max(max_magnitude, d_abs(d_load(panel + j * LANES)))
    return d_less_equal(max_magnitude, d_set(0))


cdef void replace_nan(double* panel, Py_ssize_t width, double replacement) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        x = d_load(panel + j * LANES)
        d_store(panel + j * LANES, d_select_equal(x, x, x, d_set(replacement)))
