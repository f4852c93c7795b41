# Lower bounds on the distance from a query to the rows in a bounding box.
#
# A box is rows of `stride` elements: the minima, the maxima and, if the metric allows missing values, the *limits*.
# The extrema then cover only the observed values. A column's limit is the least that it can contribute if it is far
# from the query: the cost of a missing value if the box contains one, or of a mismatch of categories.
#
# Uses: distance/embedding.pxi.

cdef enum BoxRow:
    BOX_MINIMA, BOX_MAXIMA, BOX_LIMITS


cdef inline f64_register subtract_box(const double* vector, const double* box, Py_ssize_t stride) noexcept nogil:
    cdef f64_register x = r_load(vector)
    return r_sub(x, r_min(r_max(x, r_load(box)), r_load(box + stride)))


cdef inline double compute_box_distance(const double* vector, const double* box, Py_ssize_t stride,
                                        double p) noexcept nogil:
    """Return a lower bound on the p-norm distance to a box: L1 if p <= 1, squared L2 if p <= 2, else L-infinity."""
    cdef double lanes[LANES]
    cdef f64_register terms, totals = r_set(0)
    cdef Py_ssize_t j
    for j from 0 <= j < stride by REGISTER_LANES:
        terms = subtract_box(vector + j, box + j, stride)
        terms = r_mul(terms, terms) if 1 < p <= 2 else r_abs(terms)
        totals = terms if j == 0 else (r_add(totals, terms) if p <= 2 else r_max(totals, terms))
    if p <= 2:
        return r_reduce_add(totals)
    r_store(lanes, totals)
    for j in range(1, REGISTER_LANES):
        lanes[0] = max(lanes[0], lanes[j])
    return lanes[0]


cdef inline double compute_max_box_distance(const double* vector, const double* box, Py_ssize_t stride,
                                            double p) noexcept nogil:
    """Return the distance to the farthest corner of a box, for p of 1 or 2."""
    cdef f64_register x, terms, totals = r_set(0)
    cdef Py_ssize_t j
    for j from 0 <= j < stride by REGISTER_LANES:
        x = r_load(vector + j)
        terms = r_max(r_sub(x, r_load(box + j)), r_sub(r_load(box + stride + j), x))
        totals = r_add(totals, terms if p == 1 else r_mul(terms, terms))
    return r_reduce_add(totals) if p == 1 else sqrt(r_reduce_add(totals))


cdef inline double compute_masked_box_distance(const double* vector, double missing_term, const double* box,
                                               Py_ssize_t stride, double p) noexcept nogil:
    """compute_box_distance with missing values, for p of 1 or 2. `missing_term` is from compute_missing_term."""
    cdef f64_register terms, totals = r_set(0)
    cdef Py_ssize_t j
    for j from 0 <= j < stride by REGISTER_LANES:
        terms = r_max(r_abs(subtract_box(vector + j, box + j, stride)), r_set(0))  # NaN becomes 0
        terms = r_min(terms, r_load(box + BOX_LIMITS * stride + j))
        totals = r_add(totals, terms if p == 1 else r_mul(terms, terms))
    return r_reduce_add(totals) + missing_term if p == 1 else r_reduce_add(totals) * missing_term


cdef double compute_missing_term(EmbeddingSpace space, const double* vector) noexcept nogil:
    """Return the cost of a query's own missing values under Gower, or nan_euclidean's least factor for it."""
    cdef double total = 0
    cdef Py_ssize_t j
    for j in range(space.dims):
        if space.norm == L1_WITH_NAN:
            total += space.missing_costs[j] if isnan(vector[j]) else 0
        else:
            total += 0 if isnan(vector[j]) else space.weight_fractions[j]
    return total if space.norm == L1_WITH_NAN or total == 0 else 1 / total


cdef void update_box_limits(EmbeddingSpace space, const double* panel, bint is_first, double* limits) noexcept nogil:
    """Account for a full panel of embedded rows."""
    cdef bint is_gower = space.norm == L1_WITH_NAN
    cdef Py_ssize_t j
    for j in range(space.dims):
        if is_first:
            limits[j] = space.max_differences[j] if is_gower else INFINITY
        x = d_load(panel + j * LANES)
        if d_less_equal(x, x) != mask_first_lanes(LANES):
            limits[j] = min(limits[j], space.missing_costs[j] if is_gower else 0)
