# Exact distances between all pairs of rows of two CSR matrices.
#
# A task sorts the entries of a tile of rows by column, as in CSC layout. It then merges them with REGISTER_LANES
# queries at a time, one query per SIMD lane, with a register of sums for each row. Each sum thus receives its terms
# in column order, without a merge for every pair.
#
# Uses: common/{parallel,arena,selection,distance_range}.pxi, sparse/{csr,distance,distance_computer}.pxi.

cdef enum:
    MAX_TILE_ROWS = 256  # a multiple of UNROLLED_ROWS
    MAX_TILE_ENTRIES = 1 << 18
    MAX_TASK_QUERIES = 4096
    MAX_TASK_TERMS = 1 << 27
    UNROLLED_ROWS = 4
    MIN_QUERIES_TO_SORT = 6  # fewer queries do not amortize the sort


cdef struct TileEntry:
    double value
    double term  # for a query that is zero in this column
    Py_ssize_t sum_offset  # its row in the tile, times REGISTER_LANES


cdef inline f64_register compute_terms(f64_register x, f64_register y, f64_register weight,
                                       Formula formula) noexcept nogil:
    if formula == INNER_PRODUCT:
        return r_mul(x, y)
    cdef f64_register differences = r_sub(x, y)
    return r_mul(r_abs(differences) if formula == MANHATTAN else r_mul(differences, differences), weight)


@cython.final
cdef class RowTile:
    """The scratch memory of one thread. Call `load_rows`, then set `queries` and call `accumulate_terms`."""

    cdef Distance distance
    cdef DistanceComputer computer
    cdef SparseVector queries[REGISTER_LANES]
    cdef Py_ssize_t row_count
    cdef Py_ssize_t nonzero_counts[MAX_TILE_ROWS]
    cdef TileEntry* unsorted_entries
    cdef TileEntry* entries  # by column
    cdef Entries sort_keys  # the columns of `entries` followed by inf, and their indices in `unsorted_entries`
    # Indexed [row * REGISTER_LANES + lane].
    cdef double* sums
    cdef double* shared_magnitudes  # positive if the row and the query share a column, otherwise 0
    cdef double* pending_sums  # for the rows that are nonzero in the current column

    def __init__(self, Distance distance, Arena arena, Py_ssize_t max_query_length, Py_ssize_t max_row_length,
                 Py_ssize_t max_row_count):
        cdef Py_ssize_t max_entry_count = max_row_count * max_row_length
        cdef size_t sums_size = MAX_TILE_ROWS * REGISTER_LANES * sizeof(double)
        self.distance, self.computer = distance, DistanceComputer(distance, arena, max_query_length, max_row_length)
        for lane in range(REGISTER_LANES):
            self.queries[lane] = allocate_vector(arena, max_query_length)
        self.unsorted_entries = <TileEntry*> arena.allocate(max_entry_count * sizeof(TileEntry))
        self.entries = <TileEntry*> arena.allocate(max_entry_count * sizeof(TileEntry))
        self.sort_keys.values = <double*> arena.allocate((max_entry_count + LANES) * sizeof(double))
        self.sort_keys.indices = <double*> arena.allocate((max_entry_count + LANES) * sizeof(double))
        self.sums = <double*> arena.allocate(sums_size)
        self.shared_magnitudes = <double*> arena.allocate(sums_size)
        self.pending_sums = <double*> arena.allocate(sums_size)

    cdef void load_rows(self, CsrRows rows, Py_ssize_t first_row, Py_ssize_t row_count) noexcept nogil:
        cdef Py_ssize_t row, i, entry_count = 0
        for row in range(row_count):
            vector = self.distance.load_row(rows, first_row + row, self.computer.row_buffer)
            self.nonzero_counts[row] = vector.count
            for i in range(vector.count):
                column, value = vector.columns[i], vector.values[i]
                term = self.distance.compute_term(value, column)
                self.unsorted_entries[entry_count] = TileEntry(value, term, row * REGISTER_LANES)
                self.sort_keys.values[entry_count], self.sort_keys.indices[entry_count] = column, entry_count
                entry_count += 1
        select_smallest(self.sort_keys, entry_count, entry_count, True)
        for i in range(entry_count):
            self.entries[i] = self.unsorted_entries[<Py_ssize_t> self.sort_keys.indices[i]]
        self.sort_keys.values[entry_count], self.row_count = INFINITY, row_count

    cdef void accumulate_terms(self) noexcept nogil:
        """Compute `sums` and `shared_magnitudes`. Each iteration ends with the next column of any of the queries."""
        cdef Py_ssize_t query_entries[REGISTER_LANES]
        cdef double lane_values[REGISTER_LANES]
        cdef Py_ssize_t i, j, lane, offset, shared_count, entry = 0
        cdef Py_ssize_t unrolled_count = ceil_div(self.row_count, UNROLLED_ROWS)
        cdef int64_t column
        cdef bint has_column
        cdef Formula formula = self.distance.formula
        cdef f64_register query_values, row_value, weight, terms, magnitudes
        columns, entries = self.sort_keys.values, self.entries
        sums, shared_magnitudes, pending_sums = self.sums, self.shared_magnitudes, self.pending_sums
        memset(query_entries, 0, sizeof(query_entries))
        memset(sums, 0, MAX_TILE_ROWS * REGISTER_LANES * sizeof(double))
        memset(shared_magnitudes, 0, self.row_count * REGISTER_LANES * sizeof(double))
        while True:
            column = INT64_MAX
            for lane in range(REGISTER_LANES):
                column = min(column, self.queries[lane].columns[query_entries[lane]])
            while columns[entry] < <double> column:  # columns in which every query is zero
                row_sums = sums + entries[entry].sum_offset
                r_store(row_sums, r_add(r_load(row_sums), r_set(entries[entry].term)))
                entry += 1
            if column == INT64_MAX:
                return

            for lane in range(REGISTER_LANES):
                has_column = self.queries[lane].columns[query_entries[lane]] == column
                lane_values[lane] = self.queries[lane].values[query_entries[lane]] * has_column
                query_entries[lane] += has_column
            query_values, weight = r_load(lane_values), r_set(self.distance.get_term_weight(column))
            shared_count = 0
            while columns[entry + shared_count] == <double> column:
                offset, row_value = entries[entry + shared_count].sum_offset, r_set(entries[entry + shared_count].value)
                terms = compute_terms(row_value, query_values, weight, formula)
                r_store(pending_sums + shared_count * REGISTER_LANES, r_add(r_load(sums + offset), terms))
                magnitudes = r_min(r_abs(row_value), r_abs(query_values))
                r_store(shared_magnitudes + offset, r_max(r_load(shared_magnitudes + offset), magnitudes))
                shared_count += 1

            # Update every row as if it were zero in this column, then overwrite the sums of those that are not.
            terms = compute_terms(query_values, r_set(0), weight, formula)
            for i in range(unrolled_count):
                for j in range(UNROLLED_ROWS):
                    row_sums = sums + (UNROLLED_ROWS * i + j) * REGISTER_LANES
                    r_store(row_sums, r_add(r_load(row_sums), terms))
            for i in range(shared_count):
                r_store(sums + entries[entry + i].sum_offset, r_load(pending_sums + i * REGISTER_LANES))
            entry += shared_count


# The part of the output that one task computes.
cdef struct PairwiseTask:
    Py_ssize_t first_query, stop_query, first_row, row_count


@cython.final
cdef class PairwiseLoop(ParallelLoop):
    cdef Distance distance
    cdef CsrRows queries, rows
    cdef double[:, ::1] output
    cdef list tiles  # by thread
    cdef Py_ssize_t rows_per_task, queries_per_task
    cdef Py_ssize_t unrepresentable_query  # -1 if there is none

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t tile_count = ceil_div(self.rows.row_count, self.rows_per_task)
        cdef PairwiseTask task
        task.first_query = task_index // tile_count * self.queries_per_task
        task.stop_query = min(task.first_query + self.queries_per_task, self.queries.row_count)
        task.first_row = task_index % tile_count * self.rows_per_task
        task.row_count = min(self.rows_per_task, self.rows.row_count - task.first_row)
        # The sort stores columns as float64, which is exact up to 2^53.
        if task.stop_query - task.first_query >= MIN_QUERIES_TO_SORT and self.rows.column_count <= 1ll << 53:
            self.compute_by_column(<RowTile> get_list_item(self.tiles, thread), task)
        else:
            self.compute_by_pair(<RowTile> get_list_item(self.tiles, thread), task)
        return 0

    cdef void compute_by_column(self, RowTile tile, PairwiseTask task) noexcept nogil:
        cdef Py_ssize_t first_query, query_index, lane, i
        tile.load_rows(self.rows, task.first_row, task.row_count)
        for first_query from task.first_query <= first_query < task.stop_query by REGISTER_LANES:
            for lane in range(REGISTER_LANES):  # spare lanes repeat the last query
                query_index = min(first_query + lane, task.stop_query - 1)
                tile.queries[lane] = self.distance.load_row(self.queries, query_index, tile.queries[lane])
            tile.accumulate_terms()
            for lane in range(min(task.stop_query - first_query, REGISTER_LANES)):
                output = &self.output[first_query + lane, task.first_row]
                sums, magnitudes = tile.sums + lane, tile.shared_magnitudes + lane
                for i in range(task.row_count):
                    distance = self.distance.convert_sum(sums[i * REGISTER_LANES], magnitudes[i * REGISTER_LANES] > 0,
                                                         tile.queries[lane].count + tile.nonzero_counts[i])
                    if isnan(distance):
                        distance = tile.computer.recompute_rescaled(tile.queries[lane], self.rows, task.first_row + i)
                    output[i] = distance
                self.check_distances(first_query + lane, output, task.row_count)

    cdef void compute_by_pair(self, RowTile tile, PairwiseTask task) noexcept nogil:
        cdef Py_ssize_t row_indices[MAX_TILE_ROWS]
        cdef Py_ssize_t query_index, i, count
        for i in range(task.row_count):
            row_indices[i] = task.first_row + i
        for query_index in range(task.first_query, task.stop_query):
            query = self.distance.load_row(self.queries, query_index, tile.queries[0])
            tile.computer.set_query(query, self.rows.column_count, task.row_count)
            output = &self.output[query_index, task.first_row]
            for i from 0 <= i < task.row_count by INTERLEAVED_ROWS:
                count = min(task.row_count - i, INTERLEAVED_ROWS)
                tile.computer.compute_distances(self.rows, row_indices + i, count, output + i)
            self.check_distances(query_index, output, task.row_count)

    cdef inline void check_distances(self, Py_ssize_t query_index, double* distances, Py_ssize_t count) noexcept nogil:
        if not write_distances(distances, count, self.distance.may_underflow, distances):
            self.unrepresentable_query = query_index


def compute_pairwise_distances(Distance distance not None, queries, rows, int thread_count):
    """Return the distances between the rows of two CSR matrices, shape (queries, rows)."""
    cdef PairwiseLoop loop = PairwiseLoop()
    cdef Arena arena = Arena()
    loop.distance, loop.queries, loop.rows, loop.unrepresentable_query = distance, CsrRows(queries), CsrRows(rows), -1
    cdef Py_ssize_t query_count = loop.queries.row_count, max_query_length = loop.queries.max_row_length
    cdef Py_ssize_t row_count = loop.rows.row_count, max_row_length = loop.rows.max_row_length
    loop.output = output = np.empty((query_count, row_count))
    if output.size == 0:
        return output
    # Tiles are of equal size. Tasks are short enough for Ctrl-C, and numerous enough to balance the threads.
    cdef Py_ssize_t tile_count = ceil_div(row_count, min(ceil_div(MAX_TILE_ENTRIES, max_row_length + 1), MAX_TILE_ROWS))
    loop.rows_per_task = ceil_div(row_count, tile_count)
    loop.queries_per_task = min(
        ceil_div(MAX_TASK_TERMS, loop.rows_per_task * (max_query_length + max_row_length + 16)),
        ceil_div(query_count, ceil_div(2 * thread_count - 1, tile_count)),
        MAX_TASK_QUERIES,
    )
    loop.tiles = [
        RowTile(distance, arena, max_query_length, max_row_length, loop.rows_per_task) for _ in range(thread_count)
    ]
    loop.run(ceil_div(row_count, loop.rows_per_task) * ceil_div(query_count, loop.queries_per_task), thread_count)
    if loop.unrepresentable_query >= 0:
        raise UnrepresentableDistanceError(loop.unrepresentable_query)
    return output
