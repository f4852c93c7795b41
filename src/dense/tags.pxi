# Tag types, which stand in for C++ template parameters. A function with a fused `Tag*` parameter is compiled once
# per tag, and `if Tag is SomeTag` is resolved at compile time. Callers pass `<SomeTag*> NULL`.
#
# Uses: no other file.

# The term that each column contributes to a distance, where d = x - q.
ctypedef struct SquaredDifference:
    char unused
ctypedef struct SquaredDifference2d:  # of exactly two columns
    char unused
ctypedef struct SquaredDifference3d:
    char unused
ctypedef struct AbsoluteDifference:
    char unused
ctypedef struct MaxDifference:  # |d|, reduced with max
    char unused
ctypedef struct IntegerPower:  # |d|^p
    char unused
ctypedef struct RealPower:
    char unused
ctypedef struct SquaredDifferenceWithNan:  # nan_euclidean
    char unused
ctypedef struct AbsoluteDifferenceWithNan:  # Gower
    char unused
ctypedef struct Product:
    char unused
ctypedef struct Product:  # x q
    char unused
ctypedef struct SquaredValue:  # x²
    char unused
ctypedef struct SquaredChord:  # (x / |x| - q)²
    char unused

# The formats of 8-bit codes: see quantization/encoding.pxi.
ctypedef struct DotCodes:
    char unused
ctypedef struct UniformL1Codes:
    char unused
ctypedef struct UniformMaxCodes:
    char unused
ctypedef struct CategoryCodes:
    char unused
ctypedef struct BitCodes:
    char unused

# The number of queries in a microkernel: 1, or MICROKERNEL_QUERIES.
ctypedef struct SingleQuery:
    char unused
ctypedef struct MultipleQueries:
    char unused
