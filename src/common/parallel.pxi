# The base class of every parallel kernel. A kernel subclasses ParallelLoop and splits its work into tasks of at most
# about 50 ms, so that the load stays balanced and Ctrl-C is handled promptly. Code that can run for longer calls
# `should_stop` at intervals, and returns early if that is true: the loop then raises, and its output is discarded.
#
# Uses: runtime/tasks.pxi, through the runtime module.

from knnfast._kernels.runtime cimport run_tasks, should_stop

cdef enum:
    STOP_CHECK_ELEMENTS = 1 << 18  # work between two calls of should_stop, which reads the clock


cdef class ParallelLoop:
    cdef bint stopped  # set by a signal or an allocation failure; the remaining tasks are skipped

    cdef int run_task(self, Py_ssize_t task_index, int thread) noexcept nogil:
        """Run one task. Return -1 if an allocation failed, else 0. Subclasses override this."""
        return 0

    cdef int run(self, Py_ssize_t task_count, int thread_count) except -1:
        """Run tasks 0 to task_count - 1 without the GIL, on at most `thread_count` threads."""
        return run_tasks(run_loop_task, <void*> self, task_count, thread_count, &self.stopped)


cdef int run_loop_task(void* loop, Py_ssize_t task_index, int thread) noexcept nogil:
    return (<ParallelLoop> loop).run_task(task_index, thread)


cdef inline bint should_stop_after(Py_ssize_t element_count, Py_ssize_t* unchecked_elements) noexcept nogil:
    """Add `element_count` to a thread's counter, and call should_stop if that is due. A true result persists."""
    unchecked_elements[0] += element_count
    if unchecked_elements[0] < STOP_CHECK_ELEMENTS:
        return False
    if should_stop():
        return True
    unchecked_elements[0] = 0
    return False
