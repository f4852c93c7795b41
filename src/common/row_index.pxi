# Row indices are 32-bit, so that a SIMD vector has one for each float32 bound.
#
# Uses: no other file.

ctypedef int32_t row_t

cdef enum:
    MAX_ROW_COUNT = 0x7fffffff
