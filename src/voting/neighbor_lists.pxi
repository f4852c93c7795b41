# The parallel loop over the lists of a knnfast._core.neighbor_lists.NeighborLists, which are either the rows of
# (queries, k) arrays or ragged, in CSR layout. Each voting kernel subclasses NeighborListLoop.
#
# Uses: common/parallel.pxi.

cdef extern from *:
    """
    #ifdef __GNUC__
    #define prefetch __builtin_prefetch
    #else
    #define prefetch(address)
    #endif
    """
    void prefetch(const void* address) nogil

cdef enum:
    ENTRIES_PER_TASK = 16384
    PREFETCH_DISTANCE = 4  # in lists
    THREAD_PADDING = 32  # elements after each thread's scratch row, which prevent false sharing


# One query's neighbours, nearest first.
cdef struct NeighborList:
    Py_ssize_t query_index, count
    const int64_t* indices
    const double* distances  # NULL if there are none
    const double* weights  # NULL if every weight is 1


cdef inline double get_weight(const double* weights, Py_ssize_t rank) noexcept nogil:
    return weights[rank] if weights else 1


cdef inline bint is_out_of_range(int64_t index, Py_ssize_t size) noexcept nogil:
    """Return `not 0 <= index < size` with one comparison."""
    return <uint64_t> index >= <uint64_t> size


cdef class NeighborListLoop(ParallelLoop):
    # Flat arrays are stored as one row. Rows need not be adjacent, so the first k columns of a search need no copy.
    cdef const int64_t[:, :] indices
    cdef const double[:, :] distances, weights
    cdef const int64_t[::1] offsets
    cdef bint is_ragged, has_distances, has_weights
    cdef Py_ssize_t list_count, max_list_length, lists_per_task
    cdef int thread_count
    # The array that `process_list` indexes by row, if its elements should be prefetched; otherwise address 0.
    cdef size_t prefetch_address, prefetch_stride
    cdef const char* error_message

    cdef void process_list(self, const NeighborList* neighbors, int thread) noexcept nogil:
        """Process one list, without its entries at distance NaN. Subclasses override this."""

    cdef inline void set_error(self, const char* message) noexcept nogil:
        """Make `process_lists` raise ValueError(message)."""
        self.error_message = message

    cdef inline void set_row_index_error(self) noexcept nogil:
        self.set_error("neighbors.indices contains a row index that is out of range")

    cdef int load_lists(self, neighbors, int thread_count) except -1:
        distances, indices, offsets, weights = neighbors
        if thread_count < 1:
            raise ValueError(f"thread_count must be >= 1, got {thread_count}")
        self.thread_count, self.is_ragged = thread_count, offsets is not None
        self.has_distances, self.has_weights = distances is not None, weights is not None
        self.indices = indices[None] if self.is_ragged else indices
        if self.indices.strides[1] != sizeof(int64_t):
            self.indices = np.ascontiguousarray(self.indices)
        if self.has_distances:
            self.distances = self.load_entry_values(distances, "distances")
        if self.has_weights:
            self.weights = self.load_entry_values(weights, "weights")
        if self.is_ragged:
            self.load_offsets(offsets)
        else:
            self.list_count, self.max_list_length = self.indices.shape[0], self.indices.shape[1]
        cdef Py_ssize_t entry_count = self.indices.shape[0] * self.indices.shape[1]
        self.lists_per_task = 1 + ENTRIES_PER_TASK * self.list_count // (1 + entry_count)
        return 0

    cdef const double[:, :] load_entry_values(self, array, str name):
        """Return a view of `array` with the shape of `self.indices` and contiguous rows."""
        cdef const double[:, :] values = array[None] if self.is_ragged else array
        if values.shape[0] != self.indices.shape[0] or values.shape[1] != self.indices.shape[1]:
            raise ValueError(f"neighbors.{name} must have the shape of neighbors.indices, got {array.shape}")
        if values.strides[1] != sizeof(double):
            values = np.ascontiguousarray(values)
        return values

    cdef int load_offsets(self, const int64_t[::1] offsets) except -1:
        cdef Py_ssize_t i, entry_count = self.indices.shape[1], max_length = 0
        if offsets.shape[0] == 0 or offsets[0] < 0 or offsets[offsets.shape[0] - 1] > entry_count:
            raise ValueError(f"neighbors.offsets must be one or more values from 0 to {entry_count}")
        for i in range(offsets.shape[0] - 1):
            if offsets[i + 1] < offsets[i]:
                raise ValueError(f"neighbors.offsets must be non-decreasing, but decreases after index {i}")
            max_length = max(max_length, offsets[i + 1] - offsets[i])
        self.offsets, self.list_count, self.max_list_length = offsets, offsets.shape[0] - 1, max_length
        return 0

    cdef int process_lists(self) except -1:
        self.run((self.list_count + self.lists_per_task - 1) // self.lists_per_task, self.thread_count)
        if self.error_message:
            raise ValueError(self.error_message.decode())
        return 0

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        cdef Py_ssize_t query_index, rank, first_query = task_index * self.lists_per_task
        cdef NeighborList neighbors
        cdef size_t address = self.prefetch_address, stride = self.prefetch_stride
        for query_index in range(first_query, min(first_query + self.lists_per_task, self.list_count)):
            if address and query_index + PREFETCH_DISTANCE < self.list_count:
                neighbors = self.get_list(query_index + PREFETCH_DISTANCE)
                for rank in range(neighbors.count):
                    prefetch(<void*> (address + <size_t> neighbors.indices[rank] * stride))
            neighbors = self.get_list(query_index)
            while self.has_distances and neighbors.count > 0 and isnan(neighbors.distances[neighbors.count - 1]):
                neighbors.count -= 1
            self.process_list(&neighbors, thread)
        return 0

    cdef inline NeighborList get_list(self, Py_ssize_t query_index) noexcept nogil:
        cdef Py_ssize_t row = query_index, start = 0, count = self.indices.shape[1]
        if self.is_ragged:
            row, start = 0, self.offsets[query_index]
            count = self.offsets[query_index + 1] - start
        cdef NeighborList neighbors = NeighborList(query_index, count, NULL, NULL, NULL)
        if count > 0:
            neighbors.indices = &self.indices[row, start]
            if self.has_distances:
                neighbors.distances = &self.distances[row, start]
            if self.has_weights:
                neighbors.weights = &self.weights[row, start]
        return neighbors
