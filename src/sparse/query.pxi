# A query prepared for one block of the inverted index: its terms, grouped by the format of their columns, and the
# error bound of its float32 surrogate distances. With `estimate` from the expansion in inverted_index.pxi,
#
#     |surrogate - estimate| <= norm_error (norm(q) + norm(x)) + 2 product_error inner_product + absolute_error
#
# Uses: common/arena.pxi, sparse/{csr,distance,column_directory,inverted_index}.pxi.

cdef struct ListTerm:
    float value  # embedded
    int32_t cursor, end  # the offsets of the postings that are not yet read
    int32_t strip_start  # the cursor before the current strip

cdef struct ColumnTerm:
    float value  # embedded
    int32_t offset  # the first word within a chunk for a dense column, or the slot of a float32 column


@cython.final
cdef class Query:
    cdef SparseVector vector
    cdef ValueRange value_range
    # The remaining fields are for the block of the last `prepare_for_block`.
    cdef ListTerm* list_terms
    cdef ColumnTerm* dense_terms
    cdef ColumnTerm* float32_terms
    cdef Py_ssize_t list_count, dense_count, float32_count
    cdef float norm, norm_error, product_error, absolute_error
    cdef bint has_bounds  # False if the values are too extreme for float32
    # The surrogate distances are integers, the bounds determine them, and equal ones imply equal exact distances.
    cdef bint has_integer_surrogates

    def __init__(self, Arena arena, Py_ssize_t max_length):
        self.vector = allocate_vector(arena, max_length)
        self.list_terms = <ListTerm*> arena.allocate(max_length * sizeof(ListTerm))
        self.dense_terms = <ColumnTerm*> arena.allocate(max_length * sizeof(ColumnTerm))
        self.float32_terms = <ColumnTerm*> arena.allocate(max_length * sizeof(ColumnTerm))

    cdef void load_vector(self, Distance distance, CsrRows queries, Py_ssize_t query_index) noexcept nogil:
        self.vector = distance.load_row(queries, query_index, self.vector)
        self.value_range = ValueRange(INFINITY, -INFINITY, True)
        extend_range(&self.value_range, self.vector)

    cdef void prepare_for_block(self, IndexBlock block) noexcept nogil:
        cdef double norm = 0, float32_norm = 0
        cdef Py_ssize_t i, slot
        cdef int64_t column
        cdef float value
        cdef int32_t start, stop
        self.list_count = self.dense_count = self.float32_count = 0
        for i in range(self.vector.count):
            column, value = self.vector.columns[i], block.embed_value(self.vector, i)
            slot = find_slot(block.float32_columns, column)
            if slot >= 0:
                self.float32_terms[self.float32_count] = ColumnTerm(value, slot)
                self.float32_count += 1
                float32_norm += block.compute_norm_term(value)
                continue
            norm += block.compute_norm_term(value)
            slot = find_slot(block.dense_columns, column)
            if slot >= 0:
                self.dense_terms[self.dense_count] = ColumnTerm(value, slot * CHUNK_WORDS)
                self.dense_count += 1
                continue
            if block.directory.find_list(column, &start, &stop):
                self.list_terms[self.list_count] = ListTerm(value, start, stop, start)
                self.list_count += 1
        self.set_error_bound(block, norm, float32_norm)

    cdef void set_error_bound(self, IndexBlock block, double norm, double float32_norm) noexcept nogil:
        """`float32_norm` is the part of the query's norm in the block's float32 columns, and `norm` is the rest."""
        cdef Py_ssize_t term_count = self.vector.count + block.float32_columns.shape[0]
        cdef bint is_manhattan = block.distance.formula == MANHATTAN
        self.has_bounds = block.scale != 0 and term_count < 1 << 20 and norm + float32_norm < 2.0 ** 80
        if block.distance.formula == JACCARD:  # float32 must represent the counts, and separate 1 - 1 / count from 1
            self.has_bounds &= norm + block.max_norm < 1 << 22
        # Each term, and each later operation, adds a float32 rounding error of at most 2^-24 of the norms.
        self.norm, self.norm_error, self.product_error = norm, (term_count + 16) * 2.0 ** -23, 0
        # Any entry of the query or of the row may have been rounded up to MIN_EMBEDDED_MAGNITUDE.
        self.absolute_error = (
            (term_count + block.rows.max_row_length + 1) * (2.0 ** -48 if is_manhattan else 2.0 ** -72)
        )
        # In a float32 column, the error of a difference is 2^-23 of itself plus 2^-23 of the query's value.
        if block.float32_columns.shape[0]:
            self.norm_error += 2.0 ** -12
            self.absolute_error += float32_norm * (2.0 ** -22 if is_manhattan else 2.0 ** -30)
        if not block.has_exact_codes():
            if is_manhattan or min(block.value_range.minimum, self.value_range.minimum) > 0:
                self.product_error = CODE_ERROR
            else:  # products of both signs may cancel, but twice the sum of their magnitudes is at most the norms
                self.norm_error += CODE_ERROR
        self.has_integer_surrogates = (
            self.has_bounds and self.norm_error * (norm + block.max_norm) < 0.2 and self.has_integer_embedding(block)
            and block.distance.formula != JACCARD
        )

    cdef inline float get_lower_bound_offset(self) noexcept nogil:
        """Return the query's own part of a lower bound."""
        return self.norm * (1 - self.norm_error) - self.absolute_error

    cdef inline float compute_upper_bound(self, float row_norm, float product) noexcept nogil:
        return ((self.norm + row_norm) * (1 + self.norm_error) + self.absolute_error
                - 2 * (1 - self.product_error) * product)

    cdef inline bint has_integer_embedding(self, IndexBlock block) noexcept nogil:
        """Return True if the embedded values of both the query and the block are integers."""
        if block.value_range.are_small_integers and self.value_range.are_small_integers:
            return True
        return (block.has_single_value()
                and self.value_range.minimum == self.value_range.maximum == block.value_range.minimum)
