# Two-way merges of sorted neighbour lists, for one-vs-one voting. The k nearest rows of a pair of classes are
# among the k nearest of each class, so one search per class serves every pair.
#
# Uses: common/parallel.pxi.


@cython.final
cdef class PairMergeLoop(ParallelLoop):
    cdef const double[:, :, ::1] distances
    cdef const int64_t[:, :, ::1] indices
    cdef double[:, ::1] merged_distances
    cdef int64_t[:, ::1] merged_indices, pair_codes

    cdef int run_task(self, Py_ssize_t pair, int thread) noexcept nogil:
        """Merge class 0 with class `pair + 1`. The comparisons are unpredictable, so the loop is branch-free."""
        cdef Py_ssize_t query_count = self.distances.shape[1], k = self.distances.shape[2]
        cdef const double* distances = &self.distances[0, 0, 0]
        cdef const int64_t* indices = &self.indices[0, 0, 0]
        cdef Py_ssize_t query_index, rank, left, right, selected, output_row
        cdef bint is_right
        for query_index in range(query_count):
            left, right = query_index * k, ((pair + 1) * query_count + query_index) * k
            output_row = pair * query_count + query_index
            for rank in range(k):
                is_right = (
                    (distances[right] < distances[left])
                    | ((distances[right] == distances[left]) & (indices[right] < indices[left]))
                    | (isnan(distances[left]) != 0)
                )
                selected = right if is_right else left
                self.merged_distances[output_row, rank] = distances[selected]
                self.merged_indices[output_row, rank] = indices[selected]
                self.pair_codes[output_row, rank] = is_right
                left, right = left + 1 - is_right, right + is_right
        return 0


def merge_class_pairs(distances, indices, output, int thread_count):
    """Merge the first class's neighbour lists with each other class's, and keep the k nearest rows.

    `distances` and `indices` have shape (classes, queries, k). `output` is three arrays with shape
    ((classes - 1) * queries, k). They receive the distances, the row indices, and 0 for a row of the first class
    or 1 for a row of the other class.
    """
    cdef PairMergeLoop loop = PairMergeLoop()
    loop.distances, loop.indices = distances, indices
    loop.merged_distances, loop.merged_indices, loop.pair_codes = output
    shape = class_count, query_count, k = distances.shape
    if indices.shape != shape:
        raise ValueError(f"indices must have the shape of distances, {shape}")
    pair_count = max(class_count - 1, 0)
    for array in output:
        if array.shape != (pair_count * query_count, k):
            raise ValueError(f"each array of output must have shape {(pair_count * query_count, k)}")
    if query_count > 0 and k > 0:
        loop.run(pair_count, thread_count)
