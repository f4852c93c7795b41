# An arena allocator for scratch memory, and access to per-thread objects without the GIL.
#
# Uses: simd/operations.pxi.

cdef extern from "Python.h":
    # Returns a borrowed reference. Cython allows neither indexing a list nor an object result without the GIL.
    void* get_list_item "PyList_GET_ITEM"(object items, Py_ssize_t index) nogil

cdef extern from *:
    """
    #ifdef __SANITIZE_ADDRESS__
    #include <sanitizer/asan_interface.h>
    #else
    #define ASAN_POISON_MEMORY_REGION(start, size)
    #endif
    """
    void poison_memory "ASAN_POISON_MEMORY_REGION"(const void* start, size_t size)


cdef enum:
    BLOCK_OVERHEAD = 2 * CACHE_LINE + 8  # alignment, padding and the link


@cython.final
cdef class Arena:
    """Owns every block that it allocates, and frees them all when it is deallocated."""

    cdef void* last_block  # a linked list: each block starts with a pointer to the previous one

    cdef inline void* allocate(self, size_t size) except NULL:
        """Return `size` uninitialized bytes, aligned and padded to cache lines to prevent false sharing."""
        return self.link_block(<void**> malloc(size + BLOCK_OVERHEAD), size)

    cdef inline void* allocate_zeros(self, size_t size) except NULL:
        """Large blocks are zeroed by page faults, and so in the threads that use them."""
        return self.link_block(<void**> calloc(size + BLOCK_OVERHEAD, 1), size)

    cdef void* link_block(self, void** block, size_t size) except NULL:
        if block == NULL:
            raise MemoryError(f"knnfast could not allocate {size} bytes of working memory")
        block[0] = self.last_block
        self.last_block = block
        cdef char* start = <char*> ((<size_t> (block + 1) + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE)
        poison_memory(block + 1, start - <char*> (block + 1))
        poison_memory(start + size, CACHE_LINE)
        return start

    cdef double* allocate_panel(self, Py_ssize_t width) except NULL:
        """Return a zeroed float64 panel of `width` columns."""
        return <double*> self.allocate_zeros(width * LANES * sizeof(double))

    cdef double[:, ::1] allocate_per_thread(self, int thread_count, Py_ssize_t size):
        """Return zeros indexed [thread, :], with at least `size` elements a thread. The arena must outlive them."""
        size = round_up(size, CACHE_LINE // sizeof(double))
        cdef double* memory = <double*> self.allocate_zeros(thread_count * size * sizeof(double))
        return <double[:thread_count, :size]> memory

    def __dealloc__(self):
        cdef void* previous_block
        while self.last_block != NULL:
            previous_block = (<void**> self.last_block)[0]
            free(self.last_block)
            self.last_block = previous_block


cdef allocate_aligned_int32(Py_ssize_t count):
    """Return an uninitialized int32 array that starts on a cache line, so that no vector load spans two."""
    array = np.empty(count + CACHE_LINE // 4, np.int32)
    cdef int32_t[::1] view = array
    offset = -<size_t> &view[0] % CACHE_LINE // 4
    return array[offset:offset + count]
