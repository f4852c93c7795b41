# k-nearest search in packets: traverses the tree for LANES queries at a time, re-ranks each lane's top k by exact
# distance, and writes the results.
#
# Uses: common/{selection,result_handlers}.pxi, input/{panels,matrix,validation}.pxi, distance/{exact,row_major}.pxi,
# tree/search_tree.pxi, search/{rerank,packet_traversal}.pxi.

cdef enum:
    MAX_DISJOINT_PACKET_K = 32  # the limit on k if the queries of a packet share few neighbors


# The storage of an Entries for each lane.
cdef struct PacketEntries:
    double values[LANES][MAX_PACKET_K + 1 + LANES]
    double indices[LANES][MAX_PACKET_K + 1 + LANES]


cdef bint can_use_packets(SearchTree tree, Matrix rows, Matrix queries, ResultHandler handler) noexcept:
    if not handler.has_fixed_length or tree is None:
        return False
    if tree.code_format != STORED_FLOAT32 or tree.row_count < rows.count:
        return False
    cdef bint share_neighbors = handler.max_results * queries.count > LANES * rows.count
    return (tree.space.dims <= MAX_PACKET_DIMS and (tree.space.norm == L2 or tree.space.norm == L1)
            and handler.max_results <= (MAX_PACKET_K if share_neighbors else MAX_DISJOINT_PACKET_K))


cdef void rerank_packet(const Packet* packet, Reranker reranker, const double* query_panel, int lane_count,
                        uint32_t resolved_mask, PacketEntries* output) noexcept nogil:
    """Write each resolved lane's candidates, sorted by (exact distance, row index). The queries are scaled vectors."""
    cdef Py_ssize_t j, lane, rank, count, rank_count = packet.k + (packet.extra_rank_mask & resolved_mask != 0)
    cdef Py_ssize_t width = reranker.distance.width
    cdef row_t row_indices[MAX_PACKET_K + 1][LANES]
    cdef row_t lane_rows[MAX_PACKET_K + 1]
    cdef double distances[MAX_PACKET_K + 1][LANES]
    cdef double query[MAX_PACKET_DIMS]
    cdef double* panel = reranker.panel
    cdef uint32_t unsorted_mask = packet.extra_rank_mask
    # A p-norm depends only on x - q, so one call, against the origin, can compute a different pair in each lane.
    cdef bint across_lanes = reranker.distance.embedding == P_NORM and count_bits(resolved_mask) > 2
    for rank in range(rank_count):
        i_store(row_indices[rank], i_and(packet.top_k[rank], i_set(SLOT_COUNT - 1)))
    for rank in range(rank_count):
        for lane in range(LANES):
            row_indices[rank][lane] = packet.row_indices[row_indices[rank][lane]]
            prefetch(reranker.rows.get_row_address(row_indices[rank][lane]))
    if across_lanes:
        memset(query, 0, sizeof(query))
        for rank in range(rank_count):
            reranker.distance.load_scaled(reranker.rows, row_indices[rank], lane_count, panel)
            for j in range(width):
                d_store(panel + j * LANES, d_sub(d_load(panel + j * LANES), d_load(query_panel + j * LANES)))
            d_store(distances[rank], reranker.distance.compute_distances(query, panel, lane_count))
            if rank:
                unsorted_mask |= d_less_equal(d_load(distances[rank]), d_load(distances[rank - 1]))
        if reranker.distance.may_underflow:  # x - q can overflow although its product with a weight does not
            for rank in range(rank_count):
                across_lanes &= not d_less_equal(d_set(DBL_MAX), d_load(distances[rank])) & resolved_mask
    while resolved_mask:
        lane = find_lowest_bit(resolved_mask)
        resolved_mask &= resolved_mask - 1
        count = packet.k + (packet.extra_rank_mask >> lane & 1)
        reranker.stats.exact_distances += count
        for rank in range(count):
            output.indices[lane][rank] = lane_rows[rank] = row_indices[rank][lane]
        if across_lanes:
            for rank in range(count):
                output.values[lane][rank] = distances[rank][lane]
        else:
            unpack_lane(query_panel, lane, width, query)
            for rank from 0 <= rank < count by LANES:
                compute_row_distances(reranker.distance, reranker.rows, query, lane_rows + rank,
                                      min(count - rank, LANES), NULL, panel, &output.values[lane][rank])
        if unsorted_mask >> lane & 1 or not across_lanes:  # nearly sorted, so faster than handler.select_results
            try_insertion_sort(Entries(&output.values[lane][0], &output.indices[lane][0]), count, count * count)


cdef int search_in_packets(SearchTree tree, KnnResultHandler handler, Reranker reranker, Matrix queries,
                           Py_ssize_t first_query, row_t* query_indices, int count, int thread) noexcept nogil:
    """Move the unresolved queries to the front of `query_indices`, and return their number.

    Query i of `queries` is query first_query + i of the request. Invalid queries remain unresolved.
    """
    cdef Packet packet
    cdef PacketEntries entries
    cdef double query_panel[MAX_PACKET_DIMS * LANES]
    cdef float errors[LANES]
    cdef double* panel = reranker.panel
    cdef int start, lane, lane_count, unresolved_count = 0
    cdef uint32_t resolved_mask
    cdef bint mostly_ties
    cdef row_t query_index
    init_packet(&packet, tree, handler.max_results, reranker.stats)
    for start from 0 <= start < count by LANES:
        lane_count, resolved_mask = min(count - start, LANES), 0
        mostly_ties = unresolved_count > LANES and 4 * unresolved_count > 3 * start
        if not mostly_ties and load_and_validate(reranker.distance, queries, query_indices + start, lane_count, panel):
            for lane in range(lane_count):
                handler.prefetch_output(first_query + query_indices[start + lane])
            for lane in range(LANES):
                packet.query_indices[lane] = first_query + query_indices[start + min(lane, lane_count - 1)]
            memcpy(query_panel, panel, queries.width * LANES * sizeof(double))
            resolved_mask = ~tree.space.embed_queries(panel, lane_count, errors)
            resolved_mask &= traverse_packet(handler, &packet, tree.space, panel, f_load(errors), lane_count)
        if resolved_mask:
            rerank_packet(&packet, reranker, query_panel, lane_count, resolved_mask, &entries)
        for lane in range(lane_count):
            query_index = query_indices[start + lane]
            if resolved_mask >> lane & 1:
                handler.write_row(Entries(&entries.values[lane][0], &entries.indices[lane][0]),
                                  first_query + query_index, thread)
            else:
                query_indices[unresolved_count] = query_index
                unresolved_count += 1
    return unresolved_count
