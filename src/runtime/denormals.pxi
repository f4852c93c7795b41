# Gradual underflow. Other libraries can make a thread flush denormal numbers to zero, as torch.set_flush_denormal
# does, and new threads inherit that mode. The kernels' error bounds and results require IEEE 754 arithmetic.
#
# Uses: cpu.h.

cdef extern from "cpu.h" nogil:
    const unsigned int FLUSH_BITS
    unsigned int get_float_control()
    void set_float_control(unsigned int bits)


cdef inline unsigned int exchange_flush_bits(unsigned int bits) noexcept nogil:
    """Set the calling thread's flush bits to `bits`, and return their previous value."""
    cdef unsigned int control = get_float_control()
    if control & FLUSH_BITS != bits:
        set_float_control(control & ~FLUSH_BITS | bits & FLUSH_BITS)
    return control & FLUSH_BITS


def get_flush_bits():
    """Return the calling thread's flush bits, which are 0 under gradual underflow."""
    return get_float_control() & FLUSH_BITS


def set_flush_bits(unsigned int bits):
    """Set the calling thread's flush bits. The other bits of `bits` are ignored."""
    exchange_flush_bits(bits)
