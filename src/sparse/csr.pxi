# Sparse float64 vectors, and a reader for the rows of a SciPy CSR matrix of any real dtype.
#
# Uses: common/arena.pxi.

ctypedef fused element_t:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double

ctypedef fused column_t:
    int32_t
    int64_t

cdef enum ValueType:
    INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT32, FLOAT64

# By (dtype.kind, dtype.itemsize).
cdef dict VALUE_TYPES = {
    ("i", 1): INT8, ("i", 2): INT16, ("i", 4): INT32, ("i", 8): INT64,
    ("u", 1): UINT8, ("u", 2): UINT16, ("u", 4): UINT32, ("u", 8): UINT64,
    ("b", 1): UINT8, ("f", 4): FLOAT32, ("f", 8): FLOAT64,
}

cdef enum:
    MAX_PREFETCHED_ENTRIES = 128
    ENTRIES_PER_CACHE_LINE = CACHE_LINE // 8  # for the widest types


# Entries in column order. Both arrays have room for a sentinel after the last entry.
cdef struct SparseVector:
    int64_t* columns
    double* values
    Py_ssize_t count


cdef SparseVector allocate_vector(Arena arena, Py_ssize_t max_count) except *:
    return SparseVector(
        <int64_t*> arena.allocate((max_count + 1) * sizeof(int64_t)),
        <double*> arena.allocate((max_count + 1) * sizeof(double)),
        0,
    )


cdef inline Py_ssize_t remove_zeros(SparseVector vector) noexcept nogil:
    """Remove the entries whose value is 0, and return the new count."""
    cdef Py_ssize_t i, count = 0
    for i in range(vector.count):
        count += vector.values[i] != 0
    if count == vector.count:
        return count
    count = 0
    for i in range(vector.count):
        vector.columns[count], vector.values[count] = vector.columns[i], vector.values[i]
        count += vector.values[i] != 0
    return count


# A branch-free merge of two vectors that end in a sentinel. `left` and `right` start at their next unread entries.
cdef struct VectorMerge:
    SparseVector left, right
    int64_t column
    double left_value, right_value


cdef inline bint advance_merge(VectorMerge* merge) noexcept nogil:
    """Load the next column of either vector, and its two values. Return False if there is none."""
    merge.column = min(merge.left.columns[0], merge.right.columns[0])
    cdef bint in_left = merge.left.columns[0] == merge.column, in_right = merge.right.columns[0] == merge.column
    merge.left_value, merge.right_value = merge.left.values[0] * in_left, merge.right.values[0] * in_right
    merge.left.columns, merge.left.values = merge.left.columns + in_left, merge.left.values + in_left
    merge.right.columns, merge.right.values = merge.right.columns + in_right, merge.right.values + in_right
    return merge.column != INT64_MAX


cdef bint are_columns_valid(const column_t* columns, Py_ssize_t count, int64_t column_count) noexcept nogil:
    """Return True if the columns of a row are in range and strictly ascending."""
    cdef Py_ssize_t i
    cdef int is_unsorted = 0
    for i in range(1, count):
        is_unsorted |= columns[i] <= columns[i - 1]
    return count == 0 or not is_unsorted and columns[0] >= 0 and columns[count - 1] < column_count


cdef void copy_as_float64(const element_t* values, Py_ssize_t count, double* output) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        output[i] = <double> values[i]


@cython.boundscheck(False)  # the array may be empty
cdef const char* get_array_address(array) except? NULL:
    """Return the address of a contiguous 1-D array, which is valid while the array is alive."""
    cdef const uint8_t[::1] array_bytes = array.view(np.uint8)
    return <const char*> &array_bytes[0]


@cython.final
cdef class CsrRows:
    """Reads a CSR matrix in place. Its arrays must not be modified afterwards."""

    cdef object arrays  # keeps `values` and `columns` alive
    cdef const char* values
    cdef const char* columns
    cdef const int64_t[::1] offsets
    cdef Py_ssize_t row_count, column_count, max_row_length
    cdef Py_ssize_t value_size, column_size  # in bytes
    cdef ValueType value_type
    # Each row's norm for cosine, or 0 until it is computed. Threads that race to store one write the same value.
    cdef double[::1] cached_norms

    def __init__(self, matrix):
        self.arrays = values, columns = matrix.data, matrix.indices
        self.values, self.columns = get_array_address(values), get_array_address(columns)
        self.offsets = matrix.indptr.astype(np.int64)
        self.row_count, self.column_count = matrix.shape
        self.value_size, self.column_size = values.itemsize, columns.itemsize
        self.value_type = VALUE_TYPES[values.dtype.kind, values.itemsize]
        self.cached_norms = np.zeros(self.row_count)
        if not (columns.dtype in (np.int32, np.int64) and self.has_canonical_format(min(values.size, columns.size))):
            raise ValueError("matrix must be in CSR format, with valid, sorted and distinct columns in each row")
        cdef Py_ssize_t row
        for row in range(self.row_count):
            self.max_row_length = max(self.max_row_length, self.count_entries(row, row + 1))

    cdef bint has_canonical_format(self, Py_ssize_t entry_count) noexcept:
        cdef Py_ssize_t row, start, stop
        cdef bint is_valid = self.offsets.shape[0] == self.row_count + 1
        for row in range(self.row_count if is_valid else 0):
            start, stop = self.offsets[row], self.offsets[row + 1]
            if not 0 <= start <= stop <= entry_count:
                return False
            if self.column_size == sizeof(int64_t):
                is_valid &= are_columns_valid(<int64_t*> self.columns + start, stop - start, self.column_count)
            else:
                is_valid &= are_columns_valid(<int32_t*> self.columns + start, stop - start, self.column_count)
        return is_valid

    cdef inline Py_ssize_t count_entries(self, Py_ssize_t start_row, Py_ssize_t stop_row) noexcept nogil:
        return self.offsets[stop_row] - self.offsets[start_row]

    cdef Py_ssize_t read_row(self, Py_ssize_t row, int64_t* columns, double* output) noexcept nogil:
        """Copy a row's columns to `columns` and its values to `output`. Return the number of entries."""
        cdef Py_ssize_t i, count = self.count_entries(row, row + 1)
        cdef const char* values = self.values + self.offsets[row] * self.value_size
        cdef const char* stored_columns = self.columns + self.offsets[row] * self.column_size
        if self.column_size == sizeof(int64_t):
            memcpy(columns, stored_columns, count * sizeof(int64_t))
        else:
            for i in range(count):
                columns[i] = (<const int32_t*> stored_columns)[i]
        if self.value_type == FLOAT64:
            copy_as_float64(<double*> values, count, output)
        elif self.value_type == FLOAT32:
            copy_as_float64(<float*> values, count, output)
        elif self.value_type == INT8:
            copy_as_float64(<int8_t*> values, count, output)
        elif self.value_type == INT16:
            copy_as_float64(<int16_t*> values, count, output)
        elif self.value_type == INT32:
            copy_as_float64(<int32_t*> values, count, output)
        elif self.value_type == INT64:
            copy_as_float64(<int64_t*> values, count, output)
        elif self.value_type == UINT8:
            copy_as_float64(<uint8_t*> values, count, output)
        elif self.value_type == UINT16:
            copy_as_float64(<uint16_t*> values, count, output)
        elif self.value_type == UINT32:
            copy_as_float64(<uint32_t*> values, count, output)
        elif self.value_type == UINT64:
            copy_as_float64(<uint64_t*> values, count, output)
        return count

    cdef inline void prefetch_row(self, Py_ssize_t row) noexcept nogil:
        cdef Py_ssize_t entry, start = self.offsets[row]
        cdef Py_ssize_t stop = min(self.offsets[row + 1], start + MAX_PREFETCHED_ENTRIES)
        prefetch(&self.cached_norms[row])
        for entry from start <= entry < stop by ENTRIES_PER_CACHE_LINE:
            prefetch(self.values + entry * self.value_size)
            prefetch(self.columns + entry * self.column_size)
