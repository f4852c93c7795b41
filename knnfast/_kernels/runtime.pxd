# The C interface of src/runtime.pyx, for the other kernel modules. src/runtime/tasks.pxi documents it.

ctypedef int (*TaskFunction)(void* context, Py_ssize_t task_index, int thread) noexcept nogil

cdef int run_tasks(TaskFunction function, void* context, Py_ssize_t task_count, int thread_count,
                   bint* stopped) except -1
cdef bint should_stop() noexcept nogil
