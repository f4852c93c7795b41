# Builds the blocks of the inverted index with a counting sort by column: a histogram pass, a choice of format for
# each column, and a scatter pass. A hash table keeps the memory independent of the number of columns.
#
# Uses: common/{parallel,arena,threshold}.pxi, sparse/{csr,distance,column_directory,inverted_index}.pxi.

# A posting list is faster than a dense column if fewer than one row in this many is nonzero.
cdef int DENSE_COLUMN_SPARSITY = 2 * LANES


@cython.final
cdef class BlockBuilder:
    cdef IndexBlock block
    cdef SparseVector row_buffer
    # An open-addressing hash table keyed by column; an empty bucket has the key -1. In the histogram pass, a value is
    # the column's count. In the scatter pass, it is the offset of the next posting or, if negative, the complement
    # of the column's index among the float32 columns followed by the dense columns.
    cdef int64_t[::1] table_keys
    cdef int32_t[::1] table_values
    cdef int table_bits
    cdef bint is_direct_table  # there is a bucket for every column, so no keys are needed

    def __init__(self, Distance distance, CsrRows rows, Py_ssize_t start_row, Py_ssize_t stop_row,
                 Py_ssize_t index_offset, Arena arena):
        cdef IndexBlock block = IndexBlock()
        block.distance, block.rows, block.index_offset = distance, rows, index_offset
        block.first_row, block.row_count = start_row, stop_row - start_row
        block.min_norm = INFINITY
        block.value_range = ValueRange(INFINITY, -INFINITY, not distance.has_term_weights)
        block.norms = np.full(round_up(block.row_count, CHUNK_ROWS), np.nan, np.float32)
        block.origin_distances = np.full(block.norms.shape[0], np.nan)
        self.block, self.row_buffer = block, allocate_vector(arena, rows.max_row_length)
        self.table_bits = int(min(rows.column_count - 1, 2 * rows.count_entries(start_row, stop_row))).bit_length()
        size = 1ll << self.table_bits
        self.is_direct_table = rows.column_count <= size
        self.table_keys = np.full(0 if self.is_direct_table else size, -1, np.int64)
        self.table_values = np.zeros(size, np.int32)

    cdef inline int32_t* find_or_insert(self, int64_t column) noexcept nogil:
        """Return the address of a column's value in the hash table."""
        if self.is_direct_table:
            return &self.table_values[column]
        # Only the high bits are hashed, so that nearby columns stay in nearby buckets.
        cdef uint64_t mask = (1ull << self.table_bits) - 1
        cdef uint64_t high_bits_hash = <uint64_t> (column >> self.table_bits) * 0x9e3779b97f4a7c15ull >> 32
        cdef uint64_t bucket = (column + high_bits_hash) & mask
        while self.table_keys[bucket] != column:
            if self.table_keys[bucket] < 0:
                self.table_keys[bucket] = column
            else:
                bucket = (bucket + 0x9e3779b1u) & mask
        return &self.table_values[bucket]

    cdef void count_columns(self, IndexBlock block) noexcept nogil:
        """The histogram pass. It also sets the block's `value_range`, `origin_distances` and `scale`."""
        cdef SparseVector vector = self.row_buffer
        cdef double max_magnitude = 0
        cdef Py_ssize_t row, i
        for row in range(block.row_count):
            vector = block.distance.load_row(block.rows, block.first_row + row, vector)
            block.origin_distances[row] = block.distance.compute_origin_distance(vector)
            extend_range(&block.value_range, vector)
            for i in range(vector.count):
                max_magnitude = max(max_magnitude, fabs(get_weighted_value(block.distance, vector, i)))
                self.find_or_insert(vector.columns[i])[0] += 1
        if block.value_range.are_small_integers:
            block.scale = 1
        elif not 1e-140 < max_magnitude < 1e140:
            block.scale = 0
        elif block.has_single_value():
            block.scale = 1 / max_magnitude
        else:  # a power of 16, so that most blocks have the same scale and can share candidates
            block.scale = 16.0 ** -ceil(log2(max_magnitude) / 4)

    cdef int allocate_columns(self, double spare_bytes) except -1:
        """Choose each column's format, and allocate the block's arrays.

        The most frequent columns become dense, while their size in excess of posting lists fits in `spare_bytes`.
        """
        cdef IndexBlock block = self.block
        cdef Py_ssize_t padded_row_count = block.norms.shape[0]
        table_keys, table_values = np.asarray(self.table_keys), np.asarray(self.table_values)
        columns = buckets = np.flatnonzero(table_values != 0)
        if not self.is_direct_table:
            buckets = buckets[table_keys[buckets].argsort(kind="stable")]
            columns = table_keys[buckets]
        counts = table_values[buckets]

        is_float32 = (8 * counts >= 7 * block.row_count) & (
            not block.has_exact_codes() and block.distance.formula != INNER_PRODUCT)
        min_dense_count = max(block.row_count // DENSE_COLUMN_SPARSITY, CHUNK_ROWS // 4)
        frequent = np.flatnonzero(~is_float32 & (counts >= min_dense_count))
        frequent = frequent[np.argsort(-counts[frequent])]
        # A code takes 2 bytes, and a posting 4.
        extra_bytes = np.cumsum(2 * padded_row_count - 4 * counts[frequent])
        is_dense = np.zeros(len(columns), bool)
        spare_bytes -= UNCOMPRESSED_BYTES_PER_LIST * len(columns)
        is_dense[frequent[extra_bytes <= max(spare_bytes, 0)]] = True
        is_list = ~(is_float32 | is_dense)

        block.dense_columns, block.float32_columns = columns[is_dense], columns[is_float32]
        list_offsets = np.append(np.int32(0), counts[is_list].cumsum(dtype=np.int32))
        block.directory = ColumnDirectory(columns[is_list], list_offsets, block.rows.column_count, spare_bytes < 0)
        cdef Py_ssize_t list_count = len(list_offsets) - 1
        table_values[buckets[is_list]] = list_offsets[:list_count]
        table_values[np.append(buckets[is_float32], buckets[is_dense])] = ~np.arange(len(columns) - list_count)
        block.float32_values = np.zeros((block.float32_columns.shape[0], padded_row_count), np.float32)
        # One spare word each, so that element 0 always has an address.
        block.postings = np.empty(list_offsets[list_count] + 1, np.uint32)
        block.dense_codes = allocate_aligned_int32(block.dense_columns.shape[0] * padded_row_count // 2 + 1)
        return 0

    cdef void scatter_entries(self, IndexBlock block) noexcept nogil:
        """The scatter pass. It also sets the block's `norms` and their extrema."""
        cdef SparseVector vector = self.row_buffer
        cdef Py_ssize_t i, row, float32_count = block.float32_columns.shape[0]
        cdef double norm
        cdef float value
        cdef uint32_t code, shift
        cdef uint32_t* words
        cdef int32_t* destination
        if block.scale == 0:
            return
        for row in range(block.row_count):
            vector = block.distance.load_row(block.rows, block.first_row + row, vector)
            # Under cosine, a zero row is as far as a unit vector that shares no column, so it gets that norm.
            norm = block.compute_norm_term(block.scale) if block.distance.normalizes_rows and vector.count == 0 else 0
            words = <uint32_t*> block.get_chunk(row)
            if row % CHUNK_ROWS == 0:
                for i in range(block.dense_columns.shape[0] * CHUNK_WORDS):
                    words[i] = <uint32_t> ABSENT_CODE << 16 | ABSENT_CODE
            words += row % CHUNK_ROWS // (2 * LANES) * LANES + row % LANES
            shift = row // LANES % 2 * 16
            for i in range(vector.count):
                value, destination = block.embed_value(vector, i), self.find_or_insert(vector.columns[i])
                code = (<uint32_t> float_to_bits(value) + 0x8000u) >> 16  # rounds to nearest
                if destination[0] >= 0:
                    block.postings[destination[0]] = code << 16 | row
                    destination[0] += 1
                elif ~destination[0] >= float32_count:
                    words[(~destination[0] - float32_count) * CHUNK_WORDS] ^= (code ^ ABSENT_CODE) << shift
                else:
                    block.float32_values[~destination[0], row] = value
                    continue
                norm += block.compute_norm_term(value)
            block.norms[row], block.max_norm = norm, max(block.max_norm, norm)
            block.min_norm = min(block.min_norm, block.norms[row])
        if block.distance.formula == INNER_PRODUCT:
            block.min_norm = block.max_norm = <float> block.max_norm
            for row in range(block.row_count):
                block.norms[row] = block.max_norm

    cdef void run_pass(self, bint is_scatter_pass) noexcept nogil:
        if is_scatter_pass:
            self.scatter_entries(self.block)
        else:
            self.count_columns(self.block)


@cython.final
cdef class BuildLoop(ParallelLoop):
    cdef list builders
    cdef bint is_scatter_pass

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        (<BlockBuilder> get_list_item(self.builders, task_index)).run_pass(self.is_scatter_pass)
        return 0


def build_blocks(Distance distance not None, CsrRows rows not None, row_ranges, Py_ssize_t index_offset,
                 double spare_bytes_per_row, double spare_bytes_per_entry):
    """Return an IndexBlock for each (start, stop) in `row_ranges`, built with one thread each.

    Row i of `rows` gets the row index `index_offset + i`. Dense columns may use the spare bytes.
    """
    cdef BuildLoop loop = BuildLoop()
    cdef Arena arena = Arena()
    cdef BlockBuilder builder
    loop.builders = [BlockBuilder(distance, rows, start, stop, index_offset, arena) for start, stop in row_ranges]
    cdef Py_ssize_t block_count = len(loop.builders)
    loop.run(block_count, block_count)
    for builder, (start, stop) in zip(loop.builders, row_ranges):
        builder.allocate_columns(
            spare_bytes_per_row * builder.block.row_count + spare_bytes_per_entry * rows.count_entries(start, stop)
        )
    loop.is_scatter_pass = True
    loop.run(block_count, block_count)
    return [builder.block for builder in loop.builders]
