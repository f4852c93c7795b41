# Batched k-d tree traversal. A list of nearby queries descends together, so that a leaf is scanned once for all the
# queries that need it. Each query first reaches the leaf that contains it, then backtracks through the siblings.
#
# Uses: tree/{box_bounds,nodes,search_tree}.pxi, search/{candidate_buffer,radius_collectors,scanner}.pxi.

cdef inline int filter_by_box(Query** queries, int count, const double* box, Py_ssize_t stride, double p,
                              bint keeps_nan, Query** output) noexcept nogil:
    """Copy the queries whose threshold reaches the box, and return their number."""
    cdef int start, q, kept = 0
    cdef uint64_t mask
    cdef double distance
    for start from 0 <= start < count by 64:  # compare first, so that no load waits for a store address
        mask = 0
        for q in range(start, min(start + 64, count)):
            if keeps_nan:
                distance = compute_masked_box_distance(queries[q].embedded, queries[q].missing_term, box, stride, p)
            else:
                distance = compute_box_distance(queries[q].embedded, box, stride, p)
            mask |= <uint64_t> (distance <= queries[q].box_threshold) << (q - start)
        while mask:
            output[kept] = queries[start + find_lowest_bit(mask)]
            kept, mask = kept + 1, mask & (mask - 1)
    return kept


cdef void backtrack_subtree(Scanner scanner, int32_t node_index, Query** queries, int count,
                            Query** stack) noexcept nogil:
    """Search a subtree for those of `queries` whose threshold reaches its box. `stack` is scratch memory for lists."""
    cdef const Node* node = &scanner.tree.nodes[node_index]
    cdef const double* box = &scanner.tree.boxes[node_index, 0, 0]
    cdef Py_ssize_t stride = scanner.space.stride
    cdef int q, first_child, right_count = 0
    scanner.collector.stats.boxes += count
    if scanner.space.keeps_nan:  # constant arguments specialize the most common cases
        count = filter_by_box(queries, count, box, stride, scanner.space.p, True, stack)
    elif scanner.space.p == 2 and stride == REGISTER_LANES:
        count = filter_by_box(queries, count, box, REGISTER_LANES, 2, False, stack)
    elif scanner.space.p == 2:
        count = filter_by_box(queries, count, box, stride, 2, False, stack)
    else:
        count = filter_by_box(queries, count, box, stride, scanner.space.p, False, stack)
    if scanner.collector.counts_nodes:
        count = (<CountCollector> scanner.collector).count_enclosed_node(stack, count, box, node.count)
    if count == 0 or node.count == 0 or scanner.loop.stopped:
        return
    if node.child == node_index:
        scanner.scan_leaf(node_index, stack, count)
        return
    for q in range(count):
        right_count += stack[q].embedded[node.split_dim] > node.split_value
    first_child = 2 * right_count > count
    backtrack_subtree(scanner, node.child + first_child, stack, count, stack + count)
    backtrack_subtree(scanner, node.child + 1 - first_child, stack, count, stack + count)


cdef void traverse_subtree(Scanner scanner, int32_t node_index, Query** queries, int count,
                           Query** stack) noexcept nogil:
    """Search a subtree for queries that lie in its cell. `queries` is reordered."""
    cdef const Node* node = &scanner.tree.nodes[node_index]
    cdef Query* query
    cdef int q, left_count = 0
    if node.child == node_index:
        if node.count:
            scanner.scan_leaf(node_index, queries, count)
        return
    for q in range(count):
        query = queries[q]
        queries[q] = queries[left_count]
        queries[left_count] = query
        left_count += not query.embedded[node.split_dim] > node.split_value
    if left_count:
        traverse_subtree(scanner, node.child, queries, left_count, stack)
    if left_count < count:
        traverse_subtree(scanner, node.child + 1, queries + left_count, count - left_count, stack)
        backtrack_subtree(scanner, node.child, queries + left_count, count - left_count, stack)
    if left_count:
        backtrack_subtree(scanner, node.child + 1, queries, left_count, stack)
