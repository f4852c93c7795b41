# The map from a column to the offsets of its posting list.
#
# With millions of distinct columns, as from feature hashing, 12 bytes for each would exceed the postings themselves.
# The arrays then describe only the first list of each *group*, and the lists of a group are delta-coded in LEB128
# varints: (the difference from the previous column << 1 | whether the length exceeds 1), and then such a length.
#
# Uses: no other file.

cdef enum:
    LISTS_PER_GROUP = 32
    UNCOMPRESSED_BYTES_PER_LIST = 12


cdef inline Py_ssize_t find_preceding_slot(const int64_t[::1] columns, int64_t column) noexcept nogil:
    """Return the index of the last of the sorted `columns` that is <= `column`, or 0, by branch-free binary search."""
    cdef Py_ssize_t slot = 0, count = columns.shape[0]
    while count > 1:
        slot += count // 2 * (columns[slot + count // 2] <= column)
        count -= count // 2
    return slot


cdef inline Py_ssize_t find_slot(const int64_t[::1] columns, int64_t column) noexcept nogil:
    """Return the index of `column` in the sorted `columns`, or -1."""
    cdef Py_ssize_t slot = find_preceding_slot(columns, column)
    return slot if columns.shape[0] and columns[slot] == column else -1


cdef inline Py_ssize_t write_varint(uint64_t value, uint8_t* output, Py_ssize_t size) noexcept nogil:
    """Append `value` to the `size` bytes of `output`, unless that is NULL. Return the new size."""
    while True:
        if output != NULL:
            output[size] = value & 0x7f | (value > 0x7f) << 7
        size, value = size + 1, value >> 7
        if value == 0:
            return size


cdef inline uint64_t read_varint(const uint8_t** cursor) noexcept nogil:
    cdef uint64_t value = 0, byte = 0x80
    cdef int shift = 0
    while byte & 0x80:
        byte = cursor[0][0]
        value |= (byte & 0x7f) << shift
        cursor[0], shift = cursor[0] + 1, shift + 7
    return value


@cython.final
cdef class ColumnDirectory:
    cdef const int64_t[::1] columns  # the first of each group, in ascending order
    cdef const int32_t[::1] list_offsets  # of each group's first posting, followed by the number of postings
    cdef bint is_compressed  # if False, each list is a group
    cdef bint is_direct  # most columns have a list, so `list_offsets` is indexed by column
    cdef int32_t[::1] varint_offsets  # by group
    cdef uint8_t[::1] varints

    def __init__(self, columns, list_offsets, Py_ssize_t column_count, bint is_compressed):
        """The list of `columns[i]` is postings[list_offsets[i]:list_offsets[i + 1]], which is not empty."""
        self.columns, self.list_offsets, self.is_compressed = columns, list_offsets, is_compressed and len(columns)
        self.is_direct = column_count <= UNCOMPRESSED_BYTES_PER_LIST // 4 * len(columns) and not self.is_compressed
        if self.is_direct:
            lengths = np.zeros(column_count + 1, np.int32)
            lengths[columns + 1] = np.diff(list_offsets)
            self.columns, self.list_offsets = columns[:1].copy(), lengths.cumsum(dtype=np.int32)
        elif self.is_compressed:
            self.varint_offsets = np.empty(ceil_div(len(columns), LISTS_PER_GROUP), np.int32)
            self.varints = np.empty(self.encode_lists(NULL), np.uint8)
            self.encode_lists(&self.varints[0])
            self.columns = columns[::LISTS_PER_GROUP].copy()
            self.list_offsets = np.append(list_offsets[:len(columns):LISTS_PER_GROUP], list_offsets[len(columns)])

    cdef Py_ssize_t encode_lists(self, uint8_t* output) noexcept:
        """Return the size of the varints, and write them unless `output` is NULL."""
        cdef Py_ssize_t i, size = 0
        cdef uint64_t length, difference
        for i in range(self.columns.shape[0]):
            if i % LISTS_PER_GROUP == 0:
                self.varint_offsets[i // LISTS_PER_GROUP] = size
            difference = self.columns[i] - self.columns[i - 1] if i % LISTS_PER_GROUP else 0
            length = self.list_offsets[i + 1] - self.list_offsets[i]
            size = write_varint(difference << 1 | (length > 1), output, size)
            if length > 1:
                size = write_varint(length, output, size)
        return size

    cdef inline bint find_list(self, int64_t column, int32_t* start, int32_t* stop) noexcept nogil:
        """Write the offsets of a column's postings. Return False if it has none."""
        if self.is_direct:
            start[0], stop[0] = self.list_offsets[column], self.list_offsets[column + 1]
            return start[0] < stop[0]
        if self.columns.shape[0] == 0:
            return False
        cdef Py_ssize_t group = find_preceding_slot(self.columns, column)
        cdef int64_t current = self.columns[group]
        start[0], stop[0] = self.list_offsets[group], self.list_offsets[group + 1]
        if not self.is_compressed:
            return current == column
        cdef const uint8_t* cursor = &self.varints[self.varint_offsets[group]]
        cdef int32_t length, offset = start[0], group_end = stop[0]
        cdef uint64_t code
        while offset < group_end:
            code = read_varint(&cursor)
            current += code >> 1
            length = read_varint(&cursor) if code & 1 else 1
            if current >= column:
                start[0], stop[0] = offset, offset + length
                break
            offset += length
        return current == column
