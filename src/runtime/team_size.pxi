# Limits a team to the threads that can be started. An OpenMP runtime terminates the process if it cannot create a
# thread, for example under RLIMIT_AS or a container's limit on processes.
#
# Uses: openmp.h, threading.h.

cdef extern from "openmp.h":
    const bint has_stale_thread_pool
    void grow_thread_pool(int thread_count)

cdef extern from "threading.h":
    int count_startable_threads(int count, size_t stack_size)


cdef size_t parse_stack_size(str text) except? 0:
    """Return a value of OMP_STACKSIZE in bytes, or 0 if it is empty or invalid."""
    text = text.strip().upper()
    digits = text.rstrip("BKMG")
    unit_bytes = {"B": 1, "": 1 << 10, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}.get(text.removeprefix(digits), 0)
    return min(int(digits) * unit_bytes, sys.maxsize) if digits.strip().isdecimal() else 0


cdef size_t stack_size = parse_stack_size(os.environ.get("OMP_STACKSIZE") or os.environ.get("GOMP_STACKSIZE", ""))
# OpenMP keeps the threads of each calling thread's last team, until a fork.
cdef object thread_pool = threading.local()


cdef int reserve_team(int thread_count) except -1:
    """Return the size, from 1 to `thread_count`, of a team that the calling thread can start next."""
    if has_stale_thread_pool:
        return 1
    cdef int pool_size = getattr(thread_pool, "size", 1)
    if thread_count > pool_size:
        # The GIL is held for both steps, so that no other Python thread takes the resources in between.
        thread_count = pool_size + count_startable_threads(thread_count - pool_size, stack_size)
        grow_thread_pool(thread_count)
    if thread_count != pool_size:
        thread_pool.size = thread_count
    return thread_count


def _reset_pool_size():
    thread_pool.size = 1
