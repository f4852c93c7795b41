/* The OpenMP functions that runtime.pyx calls, with single-threaded fallbacks for builds without OpenMP. */
#pragma once

#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#define omp_get_thread_limit() 1
#endif

#if !defined(_OPENMP)
#define OPENMP_RUNTIME ""
#elif defined(KMP_VERSION_MAJOR)
#define OPENMP_RUNTIME "libomp"
#elif defined(_MSC_VER)
#define OPENMP_RUNTIME "vcomp"
#define omp_get_thread_limit() INT_MAX /* vcomp implements OpenMP 2.0 */
#else
#define OPENMP_RUNTIME "libgomp"
#define NEEDS_PAUSE_BEFORE_FORK
#endif

/* Run an empty team, which makes OpenMP start its threads. Cython's parallel blocks would release the GIL. */
static void grow_thread_pool(int thread_count) {
#ifdef _OPENMP
#pragma omp parallel num_threads(thread_count)
    {
        volatile int prevents_elision = 0;
        (void)prevents_elision;
    }
#endif
}

/* Set in a forked child that would hang if it started a team, because it lacks its parent's threads. */
static int has_stale_thread_pool;

#if defined(NEEDS_PAUSE_BEFORE_FORK) && !defined(_WIN32)
#include <dlfcn.h>
#include <pthread.h>

static int (*pause_resources)(int kind);
static _Thread_local int is_pool_released;

static void release_thread_pool(void) {
    const int soft_pause = 1;
    is_pool_released = !has_stale_thread_pool && pause_resources && pause_resources(soft_pause) == 0;
}

static void check_thread_pool(void) { has_stale_thread_pool = !is_pool_released; }

/* Another package can load a libgomp that predates omp_pause_resource_all, and this module then binds to that one.
   So the function is looked up at run time, in the library that provides the other OpenMP functions. */
static void make_fork_safe(void) {
    Dl_info symbol;
    void *library = dladdr((void *)omp_get_num_procs, &symbol) ? dlopen(symbol.dli_fname, RTLD_LAZY) : NULL;
    pause_resources = library ? (int (*)(int))dlsym(library, "omp_pause_resource_all") : NULL;
    pthread_atfork(release_thread_pool, NULL, check_thread_pool);
}
#else
static void make_fork_safe(void) {}
#endif
