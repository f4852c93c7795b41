# A view of a NumPy matrix of any real dtype and any strides, from which rows are gathered into float64 panels.
#
# Uses: input/panels.pxi.

ctypedef struct float16:
    uint16_t bits

ctypedef fused element_t:
    uint8_t
    int8_t
    uint16_t
    int16_t
    uint32_t
    int32_t
    uint64_t
    int64_t
    float16
    float
    double

cdef enum:
    MAX_PREFETCH_BYTES = 512  # the hardware prefetcher fetches the rest of a longer row
    MIN_STAGED_WIDTH = 16
    STAGED_COLUMNS = 256

cdef enum ReadMode:
    READ_SCALAR  # one element at a time; the other modes need contiguous rows
    READ_FLOAT32
    READ_FLOAT64
    READ_STAGED  # 8- and 16-bit types go through a float32 buffer, which represents them exactly


cdef inline float decode_float16(int32_t bits) noexcept nogil:
    """Convert with masks instead of branches, so that the compiler can vectorize the calling loop."""
    cdef int32_t magnitude = bits & 0x7fff, is_subnormal = -(magnitude < 0x400), subnormal_bits
    cdef float value = magnitude * <float> 2.0 ** -24
    memcpy(&subnormal_bits, &value, 4)
    # The exponent biases differ by 112. An exponent of all ones, for inf and NaN, stays all ones.
    magnitude = (magnitude << 13) + (112 << 23) | -(magnitude >= 0x7c00) & 0x7f800000
    bits = subnormal_bits & is_subnormal | magnitude & ~is_subnormal | -(bits >> 15) & ~0x7fffffff
    memcpy(&value, &bits, 4)
    return value


cdef inline double read_as_float64(const element_t* value) noexcept nogil:
    if element_t is float16:
        return decode_float16(value.bits)
    else:
        return <double> value[0]


cdef inline void convert_to_float32(const element_t* values, Py_ssize_t count, float* output) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(count):
        if element_t is float16:
            output[j] = decode_float16(values[j].bits)
        else:
            output[j] = <float> <int32_t> values[j]


cdef void gather_elements(const Py_buffer* view, const row_t* row_indices, int count, double* panel,
                          const element_t* data) noexcept nogil:
    cdef Py_ssize_t row_stride = view.strides[0] // <Py_ssize_t> sizeof(element_t)
    cdef Py_ssize_t column_stride = view.strides[1] // <Py_ssize_t> sizeof(element_t)
    cdef const element_t* rows[LANES]
    cdef Py_ssize_t j, width = view.shape[1]
    cdef int lane
    for lane in range(LANES):
        rows[lane] = data + row_indices[min(lane, count - 1)] * row_stride
    for j in range(width):
        for lane in range(LANES):
            panel[j * LANES + lane] = read_as_float64(rows[lane] + j * column_stride)


@cython.final
cdef class Matrix:
    cdef Py_buffer view
    cdef Py_ssize_t count, width  # of rows and of columns
    cdef char dtype_kind  # NumPy's letter, with "u" for bool
    cdef ReadMode read_mode

    def __cinit__(self, array):
        PyObject_GetBuffer(array, &self.view, PyBUF_STRIDES)
        if self.view.ndim != 2:
            raise ValueError(f"array must have 2 dimensions, got {self.view.ndim}")
        self.count, self.width = self.view.shape[0], self.view.shape[1]
        dtype = array.dtype
        self.dtype_kind = ord(dtype.kind)
        cdef bint is_misaligned = False
        cdef int axis
        for axis in range(2):
            is_misaligned |= self.view.shape[axis] > 1 and self.view.strides[axis] & (self.view.itemsize - 1) != 0
        if self.dtype_kind not in b"biuf" or self.view.itemsize > 8 or is_misaligned or not dtype.isnative:
            raise TypeError(f"array must be aligned, and have a native real dtype of at most 8 bytes, got {dtype}")
        if self.dtype_kind == c"b":
            self.dtype_kind = c"u"
        if self.view.strides[1] != self.view.itemsize or self.width < REGISTER_LANES:
            self.read_mode = READ_SCALAR
        elif self.view.itemsize <= 2:
            self.read_mode = READ_STAGED if self.width >= MIN_STAGED_WIDTH else READ_SCALAR
        elif self.dtype_kind == c"f":
            self.read_mode = READ_FLOAT32 if self.view.itemsize == 4 else READ_FLOAT64

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef void gather_panel(self, const row_t* row_indices, int count, double* panel) noexcept nogil:
        """Fill the first `count` lanes of `panel`. The other lanes are unspecified."""
        cdef float staging[LANES * STAGED_COLUMNS]
        cdef const void* row_pointers[LANES]
        cdef Py_ssize_t first_column, end_column = 0
        cdef Py_ssize_t column_count = min(self.width, STAGED_COLUMNS) if self.read_mode == READ_STAGED else self.width
        if self.read_mode == READ_SCALAR:
            self.gather_scalar(row_indices, count, panel)
            return
        while end_column < self.width:
            first_column = min(end_column, self.width - REGISTER_LANES)
            column_count = min(column_count, self.width - first_column)
            self.get_row_pointers(row_indices, count, first_column, column_count, staging, row_pointers)
            if self.read_mode == READ_FLOAT64:
                pack_panel(<const double**> row_pointers, count, column_count, panel)
            else:
                pack_panel(<const float**> row_pointers, count, column_count, panel + first_column * LANES)
            end_column = first_column + column_count

    cdef inline void get_row_pointers(self, const row_t* row_indices, int count, Py_ssize_t first_column,
                                      Py_ssize_t column_count, float* staging, const void** pointers) noexcept nogil:
        """Write LANES pointers to float32 or float64 values, in place or in `staging`. Padding repeats the last row."""
        cdef int lane
        for lane in range(LANES):
            pointers[lane] = self.get_row_address(row_indices[min(lane, count - 1)]) + first_column * self.view.itemsize
        if self.read_mode == READ_STAGED:
            for lane in range(LANES):
                if lane < count:
                    self.stage_row(pointers[lane], column_count, staging + lane * column_count)
                pointers[lane] = staging + min(lane, count - 1) * column_count

    cdef void stage_row(self, const void* values, Py_ssize_t count, float* output) noexcept nogil:
        if self.dtype_kind == c"f":
            convert_to_float32(<const float16*> values, count, output)
        elif self.view.itemsize == 1 and self.dtype_kind == c"u":
            convert_to_float32(<const uint8_t*> values, count, output)
        elif self.view.itemsize == 1:
            convert_to_float32(<const int8_t*> values, count, output)
        elif self.dtype_kind == c"u":
            convert_to_float32(<const uint16_t*> values, count, output)
        else:
            convert_to_float32(<const int16_t*> values, count, output)

    cdef void gather_scalar(self, const row_t* row_indices, int count, double* panel) noexcept nogil:
        cdef const void* data = self.view.buf
        cdef Py_ssize_t itemsize = self.view.itemsize
        if self.dtype_kind == c"f":
            if itemsize == 4:
                gather_elements(&self.view, row_indices, count, panel, <const float*> data)
            elif itemsize == 8:
                gather_elements(&self.view, row_indices, count, panel, <const double*> data)
            else:
                gather_elements(&self.view, row_indices, count, panel, <const float16*> data)
        elif self.dtype_kind == c"u":
            if itemsize == 1:
                gather_elements(&self.view, row_indices, count, panel, <const uint8_t*> data)
            elif itemsize == 2:
                gather_elements(&self.view, row_indices, count, panel, <const uint16_t*> data)
            elif itemsize == 4:
                gather_elements(&self.view, row_indices, count, panel, <const uint32_t*> data)
            else:
                gather_elements(&self.view, row_indices, count, panel, <const uint64_t*> data)
        elif itemsize == 1:
            gather_elements(&self.view, row_indices, count, panel, <const int8_t*> data)
        elif itemsize == 2:
            gather_elements(&self.view, row_indices, count, panel, <const int16_t*> data)
        elif itemsize == 4:
            gather_elements(&self.view, row_indices, count, panel, <const int32_t*> data)
        else:
            gather_elements(&self.view, row_indices, count, panel, <const int64_t*> data)

    cdef inline const char* get_row_address(self, Py_ssize_t row_index) noexcept nogil:
        return <const char*> self.view.buf + row_index * self.view.strides[0]

    cdef inline void prefetch_rows(self, const row_t* row_indices, Py_ssize_t count) noexcept nogil:
        """Do nothing if `count` is not positive."""
        cdef Py_ssize_t i, size = min(self.width * self.view.itemsize, <Py_ssize_t> MAX_PREFETCH_BYTES)
        for i in range(count):
            prefetch_bytes(self.get_row_address(row_indices[i]), size)
