/* A per-thread clock and other thread primitives that differ between operating systems. */
#pragma once

#include <stdint.h>

#ifdef _WIN32
#include <windows.h>

#define sleep_briefly() Sleep(1)

/* The CPU time of a thread advances in steps of 15 ms on Windows, so this returns the wall-clock time. */
static int64_t get_thread_nanoseconds(void) {
    PyTime_t now;
    PyTime_MonotonicRaw(&now);
    return now;
}

static int count_startable_threads(int count, size_t stack_size) { return count; }
#else
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#define sleep_briefly() usleep(200)

static int64_t get_thread_nanoseconds(void) {
    struct timespec time = {0, 0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static void *wait_for_mutex(void *mutex) {
    pthread_mutex_lock(mutex);
    pthread_mutex_unlock(mutex);
    return NULL;
}

/* Start up to `count` simultaneous threads, join them, and return their number. A `stack_size` of 0 is the default. */
static int count_startable_threads(int count, size_t stack_size) {
    const size_t headroom = 1 << 20; /* for the OpenMP runtime's own allocations */
    pthread_t *threads = malloc(count * sizeof(pthread_t) + headroom);
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_attr_t attributes;
    int started = 0;
    if (threads && pthread_attr_init(&attributes) == 0) {
        if (stack_size) pthread_attr_setstacksize(&attributes, stack_size);
        pthread_mutex_lock(&mutex);
        while (started < count && pthread_create(threads + started, &attributes, wait_for_mutex, &mutex) == 0) started++;
        pthread_mutex_unlock(&mutex);
        for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
        pthread_attr_destroy(&attributes);
    }
    free(threads);
    return started;
}
#endif
