# The definition of each distance over sparse vectors. It gives the same bits as dense/distance/exact.pxi: a column
# that is zero in both rows adds exactly 0 there, so it suffices to add the other terms in column order.
#
# Distances are computed between *scaled vectors*: rows after value / divisor and, for cosine, normalization. Cosine
# distance is half the squared Euclidean distance between them. For Jaccard, each nonzero value is 1, so the sum of
# the squared differences counts the unequal columns.
#
# Uses: common/{extended_float,distance_range}.pxi, sparse/csr.pxi.

# The values of MetricTraits.formula for the native metrics with `supports_sparse`.
cdef enum Formula:
    EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, COSINE, JACCARD, INNER_PRODUCT

cdef dict FORMULAS = {
    "euclidean": EUCLIDEAN, "sqeuclidean": SQEUCLIDEAN, "manhattan": MANHATTAN, "cosine": COSINE, "jaccard": JACCARD,
    "inner_product": INNER_PRODUCT,
}


cdef inline double get_value_weight(SparseVector vector, Py_ssize_t entry, const double* weights) noexcept nogil:
    return 1 if weights == NULL else weights[vector.columns[entry]]


cdef double compute_squared_norm(SparseVector vector, const double* weights) noexcept nogil:
    cdef double value, total = 0
    cdef Py_ssize_t i
    for i in range(vector.count):
        value = vector.values[i] if weights == NULL else vector.values[i] * weights[vector.columns[i]]
        total += value * value
    return total


cdef double rescale_vector(SparseVector vector, const double* weights) noexcept nogil:
    """Scale by a power of two, to a weighted magnitude near 1. Return the squared norm, or 1 if it is 0."""
    cdef Py_ssize_t i
    cdef int exponent = MIN_PRODUCT_EXPONENT
    for i in range(vector.count):
        exponent = max(exponent, get_product_exponent(vector.values[i], get_value_weight(vector, i, weights)))
    if exponent == MIN_PRODUCT_EXPONENT:
        return 1
    for i in range(vector.count):
        vector.values[i] = ldexp(vector.values[i], -exponent) if get_value_weight(vector, i, weights) > 0 else 0
    return compute_squared_norm(vector, weights)


cdef void normalize_vector(SparseVector vector, const double* weights, double* cached_norm) noexcept nogil:
    """Multiply by `weights`, unless it is NULL, and divide by the L2 norm.

    `cached_norm` is 0 if the norm is unknown, and stays 0 if it needs rescaling.
    """
    cdef double squared_norm, norm = cached_norm[0]
    cdef Py_ssize_t i
    if norm == 0:
        squared_norm = compute_squared_norm(vector, weights)
        if MIN_SAFE_SUM <= squared_norm <= DBL_MAX:
            cached_norm[0] = norm = sqrt(squared_norm)
        else:
            norm = sqrt(rescale_vector(vector, weights))
    if weights != NULL:
        for i in range(vector.count):
            vector.values[i] *= weights[vector.columns[i]]
    for i in range(vector.count):
        vector.values[i] /= norm


cdef double resolve_cosine_underflow(SparseVector left, SparseVector right) noexcept nogil:
    """Return the result for a distance below DBL_MIN: 0 if the rows are parallel, and UNDERFLOW_SENTINEL otherwise."""
    cdef VectorMerge merge = VectorMerge(left, right, 0, 0, 0)
    cdef double error
    while advance_merge(&merge):
        error = max(fabs(merge.left_value), fabs(merge.right_value)) * NORMALIZATION_ERROR
        if fabs(merge.left_value - merge.right_value) > error:
            return UNDERFLOW_SENTINEL
    return 0


cdef double compute_unsafe_product(SparseVector left, SparseVector right) noexcept nogil:
    cdef VectorMerge merge = VectorMerge(left, right, 0, 0, 0)
    cdef double total = 0
    cdef bint has_underflowed_term = False
    while advance_merge(&merge):
        if merge.left_value != 0 and merge.right_value != 0:
            total += merge.left_value * merge.right_value
            has_underflowed_term |= fabs(merge.left_value * merge.right_value) < DBL_MIN
    return negate_product(total, has_underflowed_term)


cdef inline double compute_jaccard(double unequal_count, double nonzero_count) noexcept nogil:
    """`nonzero_count` is the total of both rows."""
    return unequal_count / max((nonzero_count + unequal_count) / 2, 1.0)


@cython.final
cdef class Distance:
    """A knnfast._core.metrics.Metric. It has no offset, since subtracting one would make the rows dense."""

    cdef Formula formula
    cdef bint is_squared, normalizes_rows, has_divisor
    cdef bint has_small_weight, may_underflow  # see distance_range.pxi
    # Feature weights multiply the terms, unless rows are normalized: then their square roots multiply the values.
    cdef bint has_term_weights, has_value_weights
    cdef const double[::1] divisor, weights
    cdef double min_distance
    cdef double disjoint_distance  # between nonzero rows that share no column, or NaN if it depends on the rows

    def __init__(self, metric):
        traits = metric.traits
        self.formula = FORMULAS[traits.formula]
        self.is_squared, self.normalizes_rows = traits.is_squared, traits.normalizes_rows
        self.has_small_weight = contains_small_weight(metric.weights)
        self.may_underflow = self.has_small_weight or (
            self.is_squared or self.normalizes_rows or self.formula == INNER_PRODUCT)
        self.min_distance = traits.min_distance
        self.disjoint_distance = {COSINE: 1, JACCARD: 1, INNER_PRODUCT: 0}.get(self.formula, NAN)
        if metric.divisor is not None:
            self.has_divisor, self.divisor = True, np.array(metric.divisor, np.float64)
        if metric.weights is not None:
            weights = np.array(metric.weights, np.float64)
            if self.normalizes_rows:
                self.has_value_weights, self.weights = True, compute_value_weights(weights)
            else:
                self.has_term_weights, self.weights = True, weights

    cdef SparseVector load_row(self, CsrRows rows, Py_ssize_t row, SparseVector vector) noexcept nogil:
        """Return the scaled vector of a row in the memory of `vector`, without zeros and ending in a sentinel."""
        cdef Py_ssize_t i
        vector.count = rows.read_row(row, vector.columns, vector.values)
        if self.has_divisor:
            for i in range(vector.count):
                vector.values[i] /= self.divisor[vector.columns[i]]
        if self.normalizes_rows:
            normalize_vector(vector, &self.weights[0] if self.has_value_weights else NULL, &rows.cached_norms[row])
        vector.count = remove_zeros(vector)
        if self.formula == JACCARD:
            for i in range(vector.count):
                vector.values[i] = 1
        vector.columns[vector.count], vector.values[vector.count] = INT64_MAX, 0
        return vector

    cdef inline double get_term_weight(self, int64_t column) noexcept nogil:
        return self.weights[column] if self.has_term_weights else 1

    cdef inline double compute_term(self, double value, int64_t column) noexcept nogil:
        """Return the term of a column in which only one of the rows is nonzero."""
        cdef double term = fabs(value) if self.formula == MANHATTAN else value * value
        return 0 if self.formula == INNER_PRODUCT else term * self.get_term_weight(column)

    cdef inline double convert_sum(self, double term_sum, bint has_shared_column,
                                   Py_ssize_t nonzero_count) noexcept nogil:
        """Return the distance for a sum of terms, or NaN if the sum may have overflowed or underflowed."""
        if self.formula == JACCARD:
            return compute_jaccard(term_sum, nonzero_count)
        if self.formula == INNER_PRODUCT:
            return 0 - term_sum if DBL_MIN <= fabs(term_sum) < DBL_MAX or not has_shared_column else NAN
        if self.formula == COSINE:
            if has_shared_column:
                return min(0.5 * term_sum, 2.0) if 0.5 * term_sum >= DBL_MIN else NAN
            return 1 if term_sum > 0 else 0
        if not MIN_SAFE_SUM <= term_sum <= DBL_MAX:
            return NAN
        return sqrt(term_sum) if self.formula == EUCLIDEAN else term_sum

    cdef double compute_origin_distance(self, SparseVector vector) noexcept nogil:
        """Return the distance between `vector` and the zero vector."""
        cdef double term_sum = 0
        cdef Py_ssize_t i
        if not isnan(self.disjoint_distance):
            return self.disjoint_distance if vector.count else 0
        for i in range(vector.count):
            term_sum += self.compute_term(vector.values[i], vector.columns[i])
        cdef double distance = self.convert_sum(term_sum, False, vector.count)
        cdef SparseVector origin = SparseVector(vector.columns + vector.count, vector.values + vector.count, 0)
        return self.compute_rescaled(vector, origin) if isnan(distance) else distance

    cdef double compute_rescaled(self, SparseVector left, SparseVector right) noexcept nogil:
        """Return the distance for which `convert_sum` gives NaN, or a sentinel."""
        if self.formula == COSINE:
            return resolve_cosine_underflow(left, right)
        if self.formula == INNER_PRODUCT:
            return compute_unsafe_product(left, right)
        cdef VectorMerge merge = VectorMerge(left, right, 0, 0, 0)
        cdef double max_difference = 0
        while advance_merge(&merge):
            if self.get_term_weight(merge.column) > 0:
                max_difference = max(max_difference, fabs(merge.left_value - merge.right_value))
        if max_difference == 0:
            return 0
        cdef RescaledSum rescaled = begin_rescaled_sum(
            1 if self.formula == MANHATTAN else 2, max_difference, self.has_small_weight)
        merge = VectorMerge(left, right, 0, 0, 0)
        while advance_merge(&merge):
            if self.get_term_weight(merge.column) > 0:
                add_rescaled_term(&rescaled, merge.left_value, merge.right_value, self.get_term_weight(merge.column))
        return finish_rescaled_sum(&rescaled, self.is_squared, self.may_underflow)
