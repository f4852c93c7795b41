# The scans that read the stored rows instead of codes. Each converts a block of rows once for all of its queries: to
# float32 for bounds, or to scaled vectors for exact distances.
#
# Uses: common/{parallel,arena}.pxi, input/{panels,matrix}.pxi, distance/{blocked,embedding}.pxi,
# search/{candidate_buffer,collectors,microkernels_float32,product_scan}.pxi.

cdef void add_exact_candidates(CandidateCollector collector, EmbeddingSpace space, Query* query,
                               const double* distances, const row_t* row_indices, Py_ssize_t row_count) noexcept nogil:
    """Add the rows that precede the query's cutoff, with bounds that are derived from their exact distances."""
    cdef f32v surrogates, lower
    cdef f64v values
    cdef uint32_t mask
    cdef Py_ssize_t i
    if query.exact_scan_rows > 0:
        collector.count_ties(query, distances, row_count)
        query.exact_scan_rows -= row_count
    for i from 0 <= i < row_count by LANES:
        values, mask = d_load(distances + i), mask_first_lanes(row_count - i)
        mask &= d_less(values, d_set(query.cutoff_distance)) | (
            d_less_equal(values, d_set(query.cutoff_distance))
            & mask_up_to(i_load(row_indices + i), query.cutoff_index))
        if not mask:
            continue
        surrogates = space.to_surrogates(values, min(row_count - i, LANES))
        lower = space.to_lower_bounds(surrogates)
        mask &= f_less_equal(lower, f_set(query.threshold))
        if mask:
            add_candidates(collector.handler, query, lower, space.to_upper_bounds(surrogates), row_indices + i, mask)
            if query.count >= query.prune_count + 2 * LANES or query.count >= query.capacity:
                collector.prune_candidates(query, 0)


@cython.final
cdef class RowScanner:
    """One thread's state."""

    cdef CandidateCollector collector
    cdef EmbeddingSpace space
    cdef Matrix rows
    cdef RowBlock block
    cdef row_t* block_row_indices
    cdef float* float32_panels
    cdef Py_ssize_t float32_block_rows
    cdef float* centered_vector
    cdef CenteredQuery* centered_queries  # NULL unless scan_products applies
    cdef float* centered_vectors

    cdef int allocate(self, CandidateCollector collector, Matrix rows, int max_queries, bint has_tree,
                      Arena arena) except -1:
        cdef Py_ssize_t dims = collector.space.dims
        self.collector, self.space, self.rows = collector, collector.space, rows
        self.block = allocate_row_block(arena, rows.width, min(rows.count, 16 * LANES * max_queries))
        self.block_row_indices = <row_t*> arena.allocate(self.block.capacity * sizeof(row_t))
        if not has_tree:
            return 0
        cdef bint has_products = self.space.norm == L2 and dims >= MIN_PRODUCT_DIMS
        self.float32_block_rows = round_up(count_rows_in_l1(4 * dims),
                                           (PRODUCT_PANELS if has_products else FLOAT32_MICROKERNEL_PANELS) * LANES)
        self.float32_panels = <float*> arena.allocate((self.float32_block_rows + 1) * dims * sizeof(float))
        self.centered_vector = self.float32_panels + self.float32_block_rows * dims
        if has_products:
            self.centered_queries = <CenteredQuery*> arena.allocate(max_queries * sizeof(CenteredQuery))
            self.centered_vectors = <float*> arena.allocate(max_queries * dims * sizeof(float))
        return 0

    cdef void scan_exact(self, Query** queries, int query_count, const row_t* row_indices, Py_ssize_t start,
                         Py_ssize_t stop) noexcept nogil:
        """Scan row_indices[start:stop] or, if that is NULL, the rows from `start` up to `stop`. Reorder `queries`."""
        cdef const double* tile[TILE_QUERIES]
        cdef const row_t* block_indices = self.block_row_indices
        cdef Py_ssize_t i
        cdef int q, count, tiled_count = 0
        for q in range(query_count):
            if queries[q].dominant_column < 0:
                queries[q], queries[tiled_count] = queries[tiled_count], queries[q]
                tiled_count += 1
        while start < stop and query_count:
            load_row_block(self.space.distance, self.rows, row_indices, start, stop, &self.block)
            if row_indices == NULL:
                for i in range(round_up(self.block.count, LANES)):
                    self.block_row_indices[i] = start + i
            else:
                block_indices = row_indices + start
            for q in range(tiled_count, query_count):
                self.scan_dominant_column(queries[q], block_indices)
            self.collector.stats.exact_distances += self.block.count * tiled_count
            for q from 0 <= q < tiled_count by TILE_QUERIES:
                count = min(tiled_count - q, TILE_QUERIES)
                for i in range(count):
                    tile[i] = queries[q + i].scaled
                compute_tile(self.space.distance, tile, count, &self.block)
                for i in range(count):
                    add_exact_candidates(self.collector, self.space, queries[q + i],
                                         self.block.distances + i * self.block.capacity, block_indices,
                                         self.block.count)
            start += self.block.count
            if self.collector.reranker.should_stop_after_rows(self.block.count * query_count):
                return

    cdef void scan_dominant_column(self, Query* query, const row_t* row_indices) noexcept nogil:
        """Skip the panels that one column rules out. Unlike the float32 bounds, its difference is not rounded."""
        cdef Py_ssize_t i, column = query.dominant_column
        cdef double distances[LANES]
        cdef int count
        for i from 0 <= i < self.block.count by LANES:
            panel, count = self.block.panels + i * self.rows.width, min(self.block.count - i, LANES)
            if d_less_equal(d_abs(subtract_column(panel, query.scaled, column)), d_set(query.max_dominant_difference)):
                self.collector.stats.exact_distances += count
                d_store(distances, self.space.distance.compute_distances(query.scaled, panel, count))
                add_exact_candidates(self.collector, self.space, query, distances, row_indices + i, count)

    cdef void scan_float32(self, Query** queries, int query_count, Float32Block span,
                           ScanProgress progress) noexcept nogil:
        """Scan the rows of `span`, whose `panels` are not read."""
        cdef Float32Block block = Float32Block(self.float32_panels, span.row_indices, span.center, 0)
        cdef Py_ssize_t i, dims = self.space.dims
        cdef double* panel = self.collector.reranker.panel
        cdef bint uses_products = self.centered_queries != NULL and 2 * query_count >= MICROKERNEL_QUERIES
        if uses_products:
            for i in range(query_count):
                self.centered_queries[i] = create_centered_query(queries[i], span.center, dims,
                                                                 self.centered_vectors + i * dims)
        while span.row_count > 0:
            block.row_count = min(self.float32_block_rows, span.row_count)
            for i from 0 <= i < block.row_count by LANES:
                self.rows.prefetch_rows(block.row_indices + i + LANES, min(span.row_count - i - LANES, LANES))
                self.space.distance.load_scaled(self.rows, block.row_indices + i, LANES, panel)
                self.space.embed_as_float32(panel, block.center, self.float32_panels + i * dims)
            if uses_products:
                self.scan_with_products(query_count, &block, &progress)
            else:
                scan_float32_block(self.collector, queries, query_count, &block, &progress, self.centered_vector)
            block.row_indices += block.row_count
            progress.scanned_rows += block.row_count
            span.row_count -= block.row_count
            if self.collector.reranker.should_stop_after_rows(block.row_count * query_count):
                return

    cdef void scan_with_products(self, int query_count, const Float32Block* block,
                                 const ScanProgress* progress) noexcept nogil:
        cdef CenteredQuery* centered = self.centered_queries
        cdef int q, product_count = 0
        for q in range(query_count):
            if can_use_products(centered + q, self.space.dims):
                centered[q], centered[product_count] = centered[product_count], centered[q]
                product_count += 1
            else:
                scan_float32_block(self.collector, &centered[q].query, 1, block, progress, self.centered_vector)
        if product_count:
            scan_products(self.collector, centered, product_count, block, progress)
