# Releases Python references by a function call instead of inline code. Cython emits thousands of these, none in a
# hot loop. Inlined, they lengthen the build and exhaust GCC's inlining budget, which the kernels need.
#
# Uses: no other file.

cdef extern from *:
    """
    #undef Py_DECREF
    #undef Py_XDECREF
    #define Py_DECREF(object) Py_DecRef((PyObject *)(object))
    #define Py_XDECREF(object) Py_DecRef((PyObject *)(object))
    """
