# The rows to which a request restricts each query. The layout is that of knnfast._core.candidates.CandidateLists.
#
# Uses: common/row_index.pxi.

@cython.final
cdef class CandidateLists:
    cdef const row_t[::1] row_indices
    cdef const int64_t[::1] starts, stops
    cdef Py_ssize_t max_count, total_count

    def __init__(self, source, Py_ssize_t query_count, Py_ssize_t row_count):
        cdef Py_ssize_t q, i
        cdef uint32_t max_index = 0  # unsigned, so that a negative index is too large
        self.row_indices, self.starts, self.stops = source
        if not self.starts.shape[0] == self.stops.shape[0] == query_count:
            raise ValueError(f"candidates has {self.starts.shape[0]} lists, but there are {query_count} queries")
        for q in range(query_count):
            if not 0 <= self.starts[q] <= self.stops[q] <= self.row_indices.shape[0]:
                raise ValueError(f"the candidates of query {q} are outside row_indices")
            for i in range(self.starts[q], self.stops[q]):
                max_index = max(max_index, <uint32_t> self.row_indices[i])
            self.max_count = max(self.max_count, self.get_count(q))
            self.total_count += self.get_count(q)
        if max_index >= row_count:
            raise ValueError(f"candidates must be below the number of rows, {row_count}")

    cdef inline const row_t* get_rows(self, Py_ssize_t query_index) noexcept nogil:
        return &self.row_indices[0] + self.starts[query_index]

    cdef inline Py_ssize_t get_count(self, Py_ssize_t query_index) noexcept nogil:
        return self.stops[query_index] - self.starts[query_index]
