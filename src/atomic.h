/* Adds to a 64-bit counter atomically, and returns its previous value. It orders no other memory access. */
#pragma once

#ifdef _MSC_VER
#include <intrin.h>
#define fetch_and_add(counter, increment) _InterlockedExchangeAdd64(counter, increment)
#else
#define fetch_and_add(counter, increment) __atomic_fetch_add(counter, increment, __ATOMIC_RELAXED)
#endif
