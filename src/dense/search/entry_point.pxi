# The entry point of a dense search.
#
# Uses: common/result_handlers.pxi, input/matrix.pxi, distance/embedding.pxi, tree/search_tree.pxi,
# search/{driver,symmetric_scan,all_pairs}.pxi.

def search(request, EmbeddingSpace space, rows, SearchTree tree, int thread_count, Py_ssize_t batch_size=MAX_ROW_COUNT,
           bint prefers_symmetric_scan=False):
    """Run a knnfast._core.search.SearchRequest over `rows`, and return a KernelResult.

    `tree` covers a prefix of `rows`, or is None; the remaining rows are compared by exact distance. The queries are
    processed `batch_size` at a time, unless they are the rows and need no sorting.

    Raise InvalidValueError, TooFewRowsError or UnrepresentableDistanceError.
    """
    queries = rows if request.queries is None else request.queries
    cdef Py_ssize_t start, query_count = len(queries)
    cdef Matrix batch, row_matrix = space.distance.view_rows(rows)
    if tree is not None and tree.row_count > row_matrix.count:
        raise ValueError(f"rows has {row_matrix.count} rows, but the tree has {tree.row_count}")
    cdef ResultHandler handler = create_result_handler(request, query_count, row_matrix.count,
                                                       space.distance.may_underflow, space.distance.min_distance,
                                                       thread_count)
    if (tree is None and handler.has_fixed_length and handler.row_filter is None
            and prefers_all_pairs(row_matrix.count, row_matrix.width, handler.max_results)):
        search_all_pairs(space.distance, space.distance.view_rows(queries), row_matrix, <KnnResultHandler> handler,
                         thread_count)
        return handler.finalize_results()
    cdef bint is_symmetric = (prefers_symmetric_scan and queries is rows
                              and supports_symmetric_scan(tree, row_matrix, handler))
    cdef SearchLoop loop
    if is_symmetric or has_known_home_cells(tree, row_matrix, handler):
        batch_size = query_count
    for start from 0 <= start < query_count by batch_size:
        batch = space.distance.view_rows(queries[start:start + batch_size] if query_count > batch_size else queries)
        loop = SymmetricScanLoop.__new__(SymmetricScanLoop) if is_symmetric else SearchLoop.__new__(SearchLoop)
        loop.init_search(space, row_matrix, tree, handler, batch, start, thread_count)
        loop.search_batch(thread_count)
        loop = None  # frees its buffers before the next allocation
    return handler.finalize_results()
