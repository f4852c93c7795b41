# Packet traversal, as in ray tracing: the fast path through a float32 k-d tree of few dimensions, for small k.
#
# A *packet* is LANES nearby queries, one per SIMD lane, which traverse the tree in the order of traversal.pxi. Each
# lane keeps its k + EXTRA_RANKS smallest float32 sums in `top_k`, by insertion with min and max, so it needs neither
# branches nor a candidate buffer. The low SLOT_BITS bits of a sum are replaced by its row's index in `row_indices`.
#
# A lane is *resolved* if its last extra rank is beyond its threshold. The others, mostly ties, use the general path.
#
# Uses: tags.pxi, common/{row_filter,result_handlers}.pxi, distance/embedding.pxi, tree/{nodes,search_tree}.pxi.

ctypedef fused PacketTerm:
    SquaredDifference2d
    SquaredDifference3d
    SquaredDifference
    AbsoluteDifference

cdef enum:
    MAX_PACKET_DIMS = 8
    MAX_PACKET_K = 104
    EXTRA_RANKS = 2
    SLOT_BITS = 11
    SLOT_COUNT = 1 << SLOT_BITS
    INSERT_BATCH = 4  # rows inserted together, which share the loads and stores of top_k
    PACKET_BLOCK_ROWS = 64  # rows between two updates of the threshold; one mask bit each
    MAX_UNDIVIDED_ROWS = 160  # in a subtree this small, all lanes descend to the same child first

cdef float EMPTY_SUM = 2.0 ** 110  # exceeds any sum of clamped coordinates
cdef float INITIAL_SUM = 2.0 ** -120  # nonzero, since subnormal sums are slow
cdef float PACKET_ERROR = 2.0 ** (SLOT_BITS - 22)  # relative


cdef struct Packet:
    f64v embedded[MAX_PACKET_DIMS]
    f64v box_threshold
    i32v top_k[MAX_PACKET_K + EXTRA_RANKS]
    i32v lane_bits  # 1 << lane
    f32v query_error
    f32v max_magnitude  # of a coordinate, relative to the center of any scanned leaf
    f32v threshold
    row_t row_indices[SLOT_COUNT + PACKET_BLOCK_ROWS + LANES]  # by slot
    row_t query_indices[LANES]  # in the request; spare lanes repeat the last
    int used_slots  # above SLOT_COUNT, the traversal is abandoned
    int k
    uint32_t extra_rank_mask  # the lanes in which rank k may be among the k nearest
    # Copied from the tree.
    float norm_ratio
    const Node* nodes
    const double* boxes
    const double* centers
    const float* panels
    const row_t* tree_row_indices
    Py_ssize_t stride
    SearchStats* stats


cdef void init_packet(Packet* packet, SearchTree tree, int k, SearchStats* stats) noexcept nogil:
    cdef int32_t lane_bits[LANES]
    cdef int lane
    for lane in range(LANES):
        lane_bits[lane] = 1 << lane
    packet.lane_bits, packet.k, packet.stats = i_load(lane_bits), k, stats
    packet.nodes, packet.boxes = &tree.nodes[0], &tree.boxes[0, 0, 0]
    packet.centers, packet.tree_row_indices = &tree.centers[0, 0], &tree.row_indices[0]
    packet.panels = <const float*> &tree.codes[0]
    packet.stride, packet.norm_ratio = tree.space.stride, tree.space.norm_ratio


cdef inline int get_packet_dims(PacketTerm* _, int dims) noexcept nogil:
    """Return `dims`, as a compile-time constant if the tag fixes it."""
    return 2 if PacketTerm is SquaredDifference2d else (3 if PacketTerm is SquaredDifference3d else dims)


cdef inline f32v get_ranked_surrogates(PacketTerm* _, const Packet* packet, int rank) noexcept nogil:
    cdef f32v sums = i_as_float(packet.top_k[rank])
    return sums if PacketTerm is AbsoluteDifference else f_sqrt(sums)


cdef inline f32v get_absolute_errors(const Packet* packet) noexcept nogil:
    return f_fma(packet.max_magnitude, f_set(packet.norm_ratio * <float> 2.0 ** -22), packet.query_error)


cdef inline void insert_sorted(i32v* top_k, int rank_count, const i32v* sums) noexcept nogil:
    """Insert INSERT_BATCH sums in each lane. They are non-negative floats, so they can be compared as integers."""
    cdef i32v displaced[INSERT_BATCH]
    cdef i32v kept, smaller
    cdef int rank, i
    for i in range(INSERT_BATCH):
        displaced[i] = sums[i]
    for rank in range(rank_count):
        kept = top_k[rank]
        for i in range(INSERT_BATCH):
            smaller = i_min(kept, displaced[i])
            displaced[i] = i_max(kept, displaced[i])
            kept = smaller
        top_k[rank] = kept


cdef inline f32v add_packet_term(PacketTerm* _, f32v x, f32v y, f32v total) noexcept nogil:
    cdef f32v difference = f_sub(x, y)
    return f_add(f_abs(difference), total) if PacketTerm is AbsoluteDifference else f_fma(difference, difference, total)


cdef inline uint64_t mask_candidate_rows(PacketTerm* tag, const Packet* packet, int dims, const f32v* queries,
                                         uint32_t active_mask, const float* panels, int row_count) noexcept nogil:
    """Return the rows within the threshold of any active query. Few are active in most leaves, so lanes are rows."""
    cdef float coordinates[MAX_PACKET_DIMS][LANES]
    cdef float sum_thresholds[LANES]
    cdef f32v total, radius = f_mul(f_add(packet.threshold, get_absolute_errors(packet)), f_set(1 + PACKET_ERROR))
    cdef uint64_t row_mask = 0
    cdef Py_ssize_t i, j, lane
    f_store(sum_thresholds, radius if PacketTerm is AbsoluteDifference else f_mul(radius, radius))
    for j in range(dims):
        f_store(coordinates[j], queries[j])
    while active_mask:
        lane = find_lowest_bit(active_mask)
        active_mask &= active_mask - 1
        if sum_thresholds[lane] == INFINITY:
            return ~0ull
        for i from 0 <= i < row_count by LANES:
            total = f_set(INITIAL_SUM)
            for j in range(dims):
                total = add_packet_term(tag, f_set(coordinates[j][lane]), f_load(panels + i * dims + j * LANES), total)
            row_mask |= <uint64_t> f_less_equal(total, f_set(sum_thresholds[lane])) << i
    return row_mask


cdef inline f32v to_initial_sums(const Packet* packet, uint32_t active_mask) noexcept nogil:
    """Inactive lanes start above EMPTY_SUM, so that their sums never enter top_k."""
    cdef f32v is_inactive = f_min(i_to_float(i_and(i_set(~active_mask), packet.lane_bits)), f_set(1))
    return f_fma(is_inactive, f_set(2 * EMPTY_SUM), f_set(INITIAL_SUM))


cdef Py_ssize_t filter_packet_rows(RowFilter row_filter, Packet* packet, uint32_t active_mask, i32v* sums,
                                   int count) noexcept nogil:
    """Deactivate the lanes that may not match each of the newest rows. Drop those that none may, and return the count.

    A query's own row is filtered like any other: `write_row` then drops the last result in its place.
    """
    cdef uint32_t masks[PACKET_BLOCK_ROWS]
    cdef row_t* row_indices = packet.row_indices + packet.used_slots
    cdef int i, kept = 0
    row_filter.mask_allowed_queries(packet.query_indices, active_mask, row_indices, count, masks)
    for i in range(count):
        row_indices[kept] = row_indices[i]
        sums[kept] = i_max(i_sub(sums[i], i_set(i - kept)), f_bits(to_initial_sums(packet, masks[i])))
        kept += masks[i] != 0
    return kept


cdef Py_ssize_t count_packet_duplicates(ResultHandler handler, const Packet* packet, const row_t* row_indices,
                                        Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t lane, length = 0
    for lane in range(LANES):
        length = max(length, handler.count_needed_duplicates(packet.query_indices[lane], row_indices, count))
    return length


cdef void scan_packet_leaf(PacketTerm* tag, ResultHandler handler, Packet* packet, int dims, int32_t leaf,
                           uint32_t active_mask) noexcept nogil:
    dims = get_packet_dims(tag, dims)
    cdef const Node* node = packet.nodes + leaf
    cdef const float* panels = packet.panels + <Py_ssize_t> node.first_panel * dims * LANES
    cdef const row_t* row_indices = packet.tree_row_indices + <Py_ssize_t> node.first_panel * LANES
    cdef Py_ssize_t row_count = node.count
    if node.all_duplicates:
        row_count = count_packet_duplicates(handler, packet, row_indices, row_count)
    cdef Py_ssize_t j, block_rows, first_slot, added
    cdef size_t i
    cdef f32v queries[MAX_PACKET_DIMS]
    cdef i32v sums[PACKET_BLOCK_ROWS + INSERT_BATCH]
    cdef float radii[LANES]
    cdef uint64_t row_mask
    cdef f32v total, max_magnitude = f_set(0), initial_sums = to_initial_sums(packet, active_mask)
    packet.stats.leaves += count_bits(active_mask)
    packet.stats.scanned_rows += <int64_t> count_bits(active_mask) * row_count
    for j in range(dims):
        queries[j] = d_to_float32(d_sub(packet.embedded[j], d_set(packet.centers[<Py_ssize_t> leaf * dims + j])))
        max_magnitude = f_max(f_abs(queries[j]), max_magnitude)
    packet.max_magnitude = f_max(f_sub(max_magnitude, initial_sums), packet.max_magnitude)
    while row_count > 0 and packet.used_slots <= SLOT_COUNT:
        block_rows, first_slot, added = min(row_count, PACKET_BLOCK_ROWS), packet.used_slots, 0
        row_mask = mask_candidate_rows(tag, packet, dims, queries, active_mask, panels, block_rows)
        row_mask &= ~0ull >> PACKET_BLOCK_ROWS - block_rows
        while row_mask:
            i = find_lowest_bit(row_mask)
            row_mask &= row_mask - 1
            packet.row_indices[first_slot + added] = row_indices[i]
            total = initial_sums
            for j in range(dims):
                total = add_packet_term(tag, queries[j], f_set(panels[(i // LANES * dims + j) * LANES + i % LANES]),
                                        total)
            sums[added] = i_or(i_and(f_bits(total), i_set(-SLOT_COUNT)), i_set(first_slot + added))
            added += 1
        row_count, panels, row_indices = row_count - block_rows, panels + block_rows * dims, row_indices + block_rows
        if unlikely(handler.row_filter is not None) and added:
            added = filter_packet_rows(handler.row_filter, packet, active_mask, sums, added)
        if added == 0:
            continue
        packet.used_slots += added
        for j in range(INSERT_BATCH - 1):
            sums[added + j] = f_bits(f_set(EMPTY_SUM))
        for j from 0 <= j < added by INSERT_BATCH:
            insert_sorted(packet.top_k, packet.k + EXTRA_RANKS, sums + j)
        packet.threshold = f_fma(get_ranked_surrogates(tag, packet, packet.k - 1), f_set(1 + PACKET_ERROR),
                                 get_absolute_errors(packet))
        f_store(radii, f_mul(f_add(packet.threshold, packet.query_error), f_set(1 + 4 * SURROGATE_ERROR)))
        radius = d_load_float32(radii)
        packet.box_threshold = radius if PacketTerm is AbsoluteDifference else d_mul(radius, radius)


cdef inline uint32_t mask_lanes_near_box(PacketTerm* _, const Packet* packet, int dims,
                                         int32_t node_index) noexcept nogil:
    cdef const double* box = packet.boxes + 2 * packet.stride * node_index
    cdef f64v x, term, total = d_set(0)
    cdef int j
    for j in range(dims):
        x = packet.embedded[j]
        term = d_sub(x, d_min(d_max(x, d_set(box[j])), d_set(box[packet.stride + j])))
        term = d_abs(term) if PacketTerm is AbsoluteDifference else d_mul(term, term)
        total = d_add(total, term) if j else term
    return d_less_equal(total, packet.box_threshold)


cdef void traverse_packet_subtree(PacketTerm* tag, ResultHandler handler, Packet* packet, int dims, int32_t node_index,
                                  uint32_t descent_mask, uint32_t backtrack_mask) noexcept nogil:
    """Search a subtree for the lanes of `descent_mask`, and for those of `backtrack_mask` that reach its box."""
    cdef const Node* node
    cdef uint32_t left_mask, leading_mask, first_mask
    cdef int first  # 0 or 1: the child that most of the leading lanes lie in
    dims = get_packet_dims(tag, dims)
    while True:
        node = packet.nodes + node_index
        if backtrack_mask:
            packet.stats.boxes += count_bits(backtrack_mask)
            backtrack_mask &= mask_lanes_near_box(tag, packet, dims, node_index)
        if not descent_mask | backtrack_mask or packet.used_slots > SLOT_COUNT:
            return
        if node.child == node_index:
            scan_packet_leaf(tag, handler, packet, dims, node_index, descent_mask | backtrack_mask)
            return
        left_mask = d_less_equal(packet.embedded[node.split_dim], d_set(node.split_value))
        leading_mask = descent_mask or backtrack_mask
        first = 2 * count_bits(leading_mask & left_mask) < count_bits(leading_mask)
        first_mask = descent_mask
        if node.count > MAX_UNDIVIDED_ROWS:
            first_mask &= ~left_mask if first else left_mask
        traverse_packet_subtree(tag, handler, packet, dims, node.child + first, first_mask, backtrack_mask)
        if first_mask == descent_mask:
            node_index, descent_mask, backtrack_mask = node.child + 1 - first, 0, descent_mask | backtrack_mask
        else:
            traverse_packet_subtree(tag, handler, packet, dims, node.child + 1 - first, descent_mask & ~first_mask,
                                    first_mask | backtrack_mask)
            node_index, descent_mask, backtrack_mask = node.child + first, 0, descent_mask & ~first_mask


cdef inline uint32_t mask_within_threshold(PacketTerm* tag, const Packet* packet, int rank) noexcept nogil:
    cdef f32v surrogates = get_ranked_surrogates(tag, packet, rank)
    cdef f32v lower = f_sub(f_mul(surrogates, f_set(1 - PACKET_ERROR)), get_absolute_errors(packet))
    return f_less_equal(lower, packet.threshold)


cdef inline uint32_t traverse_from_root(PacketTerm* tag, ResultHandler handler, Packet* packet, int dims,
                                        int count) noexcept nogil:
    traverse_packet_subtree(tag, handler, packet, dims, 0, mask_first_lanes(count), 0)
    packet.extra_rank_mask = mask_within_threshold(tag, packet, packet.k)
    if packet.used_slots > SLOT_COUNT:
        return 0
    return ~mask_within_threshold(tag, packet, packet.k + 1) & mask_first_lanes(count)


cdef uint32_t traverse_packet(ResultHandler handler, Packet* packet, EmbeddingSpace space, const double* panel,
                              f32v errors, int count) noexcept nogil:
    """Search for a panel of embedded queries, and return the resolved lanes.

    Their k nearest rows are among the first k ranks of `top_k`, or the first k + 1 for lanes of `extra_rank_mask`.
    """
    cdef int j, dims = space.dims
    cdef uint32_t resolved_mask
    for j in range(dims):
        packet.embedded[j] = d_load(panel + j * LANES)
    packet.query_error, packet.max_magnitude, packet.used_slots = errors, f_set(0), 0
    packet.threshold, packet.box_threshold = f_set(INFINITY), d_set(INFINITY)
    for j in range(packet.k + EXTRA_RANKS):
        packet.top_k[j] = f_bits(f_set(EMPTY_SUM))
    if space.norm == L1:
        resolved_mask = traverse_from_root(<AbsoluteDifference*> NULL, handler, packet, dims, count)
    elif dims == 2:
        resolved_mask = traverse_from_root(<SquaredDifference2d*> NULL, handler, packet, dims, count)
    elif dims == 3:
        resolved_mask = traverse_from_root(<SquaredDifference3d*> NULL, handler, packet, dims, count)
    else:
        resolved_mask = traverse_from_root(<SquaredDifference*> NULL, handler, packet, dims, count)
    return resolved_mask & ~f_less_equal(f_set(space.max_valid_bound), packet.threshold)
