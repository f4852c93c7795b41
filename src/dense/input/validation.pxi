# Checks that rows lie in a metric's domain and, in the same parallel pass, optionally copies them.
#
# Uses: common/{parallel,arena}.pxi, input/{panels,matrix}.pxi, distance/exact.pxi.

cdef enum:
    VALIDATION_TASK_ELEMENTS = 1 << 16

ctypedef fused unsigned_t:
    uint8_t
    uint16_t
    uint32_t
    uint64_t


class InvalidValueError(Exception):
    """An input value is outside the domain. The Python caller locates the element and reports it."""


cdef bint is_in_domain(Distance distance, const double* panel, int count) noexcept nogil:
    cdef uint32_t valid_mask = mask_first_lanes(count)
    cdef f64v magnitude, limit = d_set(DBL_MAX)
    cdef Py_ssize_t j
    for j in range(distance.width):
        magnitude = d_abs(d_load(panel + j * LANES))
        if distance.has_max_magnitudes:
            limit = d_set(distance.max_magnitudes[j])
        valid_mask &= ~d_less(limit, magnitude) if distance.allows_nan else d_less_equal(magnitude, limit)
    return valid_mask == mask_first_lanes(count)


cdef inline bint load_and_validate(Distance distance, Matrix rows, const row_t* row_indices, int count,
                                   double* panel) noexcept nogil:
    """Distance.load_scaled for unvalidated rows. Return False if a value is outside the metric's domain."""
    distance.load_unnormalized(rows, row_indices, count, panel)
    if not is_in_domain(distance, panel, count):
        return False
    if distance.normalizes_rows:
        distance.normalize_panel(panel, count)
    return True


cdef void copy_strided(Matrix rows, Py_ssize_t start, Py_ssize_t stop, unsigned_t* output) noexcept nogil:
    """Copy 16 columns at a time, so that a column-major matrix is read sequentially."""
    cdef Py_ssize_t i, j, first_column, width = rows.width, column_stride = rows.view.strides[1]
    cdef const char* row
    for first_column from 0 <= first_column < width by 16:
        for i in range(start, stop):
            row = rows.get_row_address(i)
            for j in range(first_column, min(first_column + 16, width)):
                output[i * width + j] = (<const unsigned_t*> (row + j * column_stride))[0]


@cython.final
cdef class ValidationLoop(ParallelLoop):
    cdef Distance distance
    cdef Matrix source, target
    cdef Arena arena
    cdef double[:, ::1] panels  # [thread, :]
    cdef Py_ssize_t rows_per_task
    cdef bint needs_check, has_invalid_value, has_zero_row

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t start = task_index * self.rows_per_task
        cdef Py_ssize_t stop = min(start + self.rows_per_task, self.source.count)
        if self.target is not self.source:
            self.copy_rows(start, stop)
        if self.needs_check:
            self.check_rows(start, stop, &self.panels[thread, 0])
        return 0

    cdef void check_rows(self, Py_ssize_t start, Py_ssize_t stop, double* panel) noexcept nogil:
        cdef row_t row_indices[LANES]
        cdef int count
        while start < stop and not self.has_invalid_value:
            count = min(stop - start, <Py_ssize_t> LANES)
            self.distance.load_unnormalized(self.target, fill_consecutive(start, row_indices), count, panel)
            if not is_in_domain(self.distance, panel, count):
                self.has_invalid_value = True
            if self.distance.normalizes_rows:
                if self.distance.is_weighted:
                    self.distance.normalize_panel(panel, count)
                if mask_zero_rows(panel, self.source.width) & mask_first_lanes(count):
                    self.has_zero_row = True
            start += count

    cdef void copy_rows(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        cdef Py_ssize_t itemsize = self.source.view.itemsize, row_bytes = itemsize * self.source.width
        cdef char* output = <char*> self.target.view.buf
        if self.source.view.strides[0] == row_bytes and self.source.view.strides[1] == itemsize:
            memcpy(output + start * row_bytes, self.source.get_row_address(start), (stop - start) * row_bytes)
        elif itemsize == 1:
            copy_strided(self.source, start, stop, <uint8_t*> output)
        elif itemsize == 2:
            copy_strided(self.source, start, stop, <uint16_t*> output)
        elif itemsize == 4:
            copy_strided(self.source, start, stop, <uint32_t*> output)
        else:
            copy_strided(self.source, start, stop, <uint64_t*> output)


def validate_rows(Distance distance, rows, copy_to, int thread_count):
    """Validate `rows`, and copy them to `copy_to` (C order, the same shape and dtype) unless it is None.

    Return True if the metric normalizes rows and one of them is zero.
    """
    cdef ValidationLoop loop = ValidationLoop()
    loop.distance, loop.source, loop.arena = distance, distance.view_rows(rows), Arena()
    loop.target = loop.source if copy_to is None else Matrix(copy_to)
    loop.rows_per_task = round_up(ceil_div(VALIDATION_TASK_ELEMENTS, distance.width), LANES)
    loop.needs_check = (loop.source.dtype_kind == c"f" or distance.is_scaled or distance.normalizes_rows
                        or distance.has_max_magnitudes)
    if loop.needs_check:
        loop.panels = loop.arena.allocate_per_thread(thread_count, distance.width * LANES)
    loop.run(ceil_div(loop.source.count, loop.rows_per_task), thread_count)
    if loop.has_invalid_value:
        raise InvalidValueError
    return loop.has_zero_row
