# Runs the tasks of every kernel on an OpenMP team, and handles signals meanwhile. This is the only parallel region,
# so all kernels use the same OpenMP library even if another package loads a second one between their imports.
#
# Uses: atomic.h, threading.h, runtime/{denormals,contention,team_size}.pxi.

cdef extern from "atomic.h" nogil:
    int64_t fetch_and_add(int64_t* counter, int64_t increment)

cdef extern from "threading.h" nogil:
    int64_t get_thread_nanoseconds()
    void sleep_briefly()

cdef extern from "Python.h" nogil:
    ctypedef struct Py_tss_t
    Py_tss_t* PyThread_tss_alloc()
    int PyThread_tss_create(Py_tss_t* key)
    void* PyThread_tss_get(Py_tss_t* key)
    int PyThread_tss_set(Py_tss_t* key, void* value)
    unsigned long PyThread_get_thread_native_id()

# Acquiring the GIL can cost a 5 ms switch interval when other Python threads are busy.
cdef double SIGNAL_CHECK_SECONDS = 0.05


# The state that a team shares.
cdef struct Job:
    TaskFunction function
    void* context
    int64_t task_count, next_task, active_threads
    int64_t task_nanoseconds  # the CPU time of a team's tasks
    bint* stopped
    void* exceptions  # a list, for the exception of a signal handler

cdef struct Worker:
    Job* job
    double next_signal_check  # 0 until the first check, and infinite on a thread that receives no signals


cdef unsigned long main_thread_id = threading.main_thread().native_id
# Unlike a C thread-local variable, a key cannot abort the process when a new thread has no memory for it.
cdef Py_tss_t* current_worker = PyThread_tss_alloc()
if current_worker == NULL or PyThread_tss_create(current_worker) != 0:
    raise MemoryError("knnfast could not allocate a thread-local storage key")


cdef int run_tasks(TaskFunction function, void* context, Py_ssize_t task_count, int thread_count,
                   bint* stopped) except -1:
    """Call function(context, task_index, thread) for each task, without the GIL. The calling thread is thread 0.

    If a task returns -1 or a signal handler raises, set `stopped`, skip the remaining tasks, and raise.
    """
    cdef list exceptions = []
    cdef Job job = Job(function, context, task_count, 0, 0, 0, stopped, <void*> exceptions)
    cdef double start_time, end_time
    thread_count = reserve_team(min(thread_count, task_count)) if thread_count > 1 and task_count > 1 else 1
    if thread_count == 1:
        with nogil:
            run_worker(&job, 0, False)
    else:
        with nogil:
            start_time = monotonic()
            with parallel(num_threads=thread_count):
                run_worker(&job, threadid(), True)
            end_time = monotonic()
        record_team_timing(end_time, end_time - start_time, 1e-9 * job.task_nanoseconds)
    if stopped[0]:
        raise exceptions.pop() if exceptions else MemoryError("knnfast ran out of memory; pass fewer rows at a time")
    return 0


cdef void run_worker(Job* job, int thread, bint is_in_team) noexcept nogil:
    """Run tasks until none is left, or the job is stopped."""
    cdef Worker worker = Worker(job, 0 if thread == 0 else INFINITY)
    cdef void* outer_worker = PyThread_tss_get(current_worker)  # a signal handler can call a kernel
    cdef unsigned int flush_bits = exchange_flush_bits(0)
    cdef double start_time = 0
    cdef int64_t start_nanoseconds = 0
    PyThread_tss_set(current_worker, &worker)
    if is_in_team:
        start_time, start_nanoseconds = monotonic(), get_thread_nanoseconds()
    fetch_and_add(&job.active_threads, 1)
    cdef int64_t task_index = fetch_and_add(&job.next_task, 1)
    while task_index < job.task_count and not (task_index > 0 and should_worker_stop(&worker)):
        if job.function(job.context, task_index, thread) < 0:
            job.stopped[0] = True
        task_index = fetch_and_add(&job.next_task, 1)
    fetch_and_add(&job.active_threads, -1)
    if is_in_team:
        fetch_and_add(&job.task_nanoseconds, get_thread_nanoseconds() - start_nanoseconds)
        if worker.next_signal_check != INFINITY and monotonic() - start_time > SIGNAL_CHECK_SECONDS:
            # OpenMP's barrier would ignore signals until the other threads have finished their long tasks.
            while fetch_and_add(&job.active_threads, 0) > 0 and not should_worker_stop(&worker):
                sleep_briefly()
    PyThread_tss_set(current_worker, outer_worker)
    exchange_flush_bits(flush_bits)


cdef bint should_stop() noexcept nogil:
    """Return True if the job of the calling task has been stopped. Outside a task, return False."""
    cdef Worker* worker = <Worker*> PyThread_tss_get(current_worker)
    return worker != NULL and should_worker_stop(worker)


cdef bint should_worker_stop(Worker* worker) noexcept nogil:
    """Run Python's signal handlers if that is due, and return True if the job has been stopped.

    Cython acquires the GIL at every exit of a function that contains `with gil`, so this one must not contain it.
    """
    if worker.next_signal_check == INFINITY or worker.job.stopped[0]:
        return worker.job.stopped[0]
    cdef double now = monotonic()
    if worker.next_signal_check == 0:
        worker.next_signal_check = now + SIGNAL_CHECK_SECONDS
    elif now >= worker.next_signal_check:
        if PyThread_get_thread_native_id() == main_thread_id:
            run_signal_handlers(worker.job)
            worker.next_signal_check = monotonic() + SIGNAL_CHECK_SECONDS
        else:
            worker.next_signal_check = INFINITY
    return worker.job.stopped[0]


cdef void run_signal_handlers(Job* job) noexcept with gil:
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        job.stopped[0] = True
        (<list> job.exceptions).append(error)


def _reset_main_thread():
    global main_thread_id
    main_thread_id = PyThread_get_thread_native_id()
