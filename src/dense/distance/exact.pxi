# The definition of every distance. Each lane adds its terms in column order, in float64, without fused
# multiply-add, so a result depends neither on the instruction set nor on the other rows of the panel.
#
# Distances are computed between *scaled vectors*: rows after (value - offset) / divisor and, for cosine,
# normalization.
#
# Uses: tags.pxi, common/{extended_float,distance_range}.pxi, input/{panels,matrix}.pxi.

ctypedef fused NormTerm:
    SquaredDifference
    AbsoluteDifference
    Product

# The values of the MetricTraits fields of the same names, which knnfast/_core/metrics.py documents.
cdef enum Formula:
    EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI, COSINE, HAVERSINE,
    HAMMING, NAN_EUCLIDEAN, GOWER, CANBERRA, PACKED_HAMMING, JACCARD, INNER_PRODUCT

cdef enum Embedding:
    NO_EMBEDDING, P_NORM, UNIT_VECTORS, LATITUDE_LONGITUDE, MASKED_L2, MASKED_L1, CENTERED_ROWS

cdef enum MismatchCount:
    NO_MISMATCH_COUNT, UNEQUAL_VALUES, UNEQUAL_BITS, UNEQUAL_BITS_OVER_UNION

cdef enum RowMajorTerm:
    NO_ROW_MAJOR_TERM, SQUARED_DIFFERENCE, ABSOLUTE_DIFFERENCE, SQUARED_CHORD, PRODUCT

cdef dict FORMULAS = {
    "euclidean": EUCLIDEAN, "sqeuclidean": SQEUCLIDEAN, "manhattan": MANHATTAN, "chebyshev": CHEBYSHEV,
    "minkowski": MINKOWSKI, "cosine": COSINE, "haversine": HAVERSINE, "hamming": HAMMING,
    "nan_euclidean": NAN_EUCLIDEAN, "gower": GOWER, "canberra": CANBERRA,
    "packed_hamming": PACKED_HAMMING, "jaccard": JACCARD, "inner_product": INNER_PRODUCT,
}
cdef dict EMBEDDINGS = {
    None: NO_EMBEDDING, "p_norm": P_NORM, "unit_vectors": UNIT_VECTORS, "latitude_longitude": LATITUDE_LONGITUDE,
    "masked_l2": MASKED_L2, "masked_l1": MASKED_L1, "centered_rows": CENTERED_ROWS,
}
cdef dict MISMATCH_COUNTS = {
    None: NO_MISMATCH_COUNT, "values": UNEQUAL_VALUES, "bits": UNEQUAL_BITS, "bits_over_union": UNEQUAL_BITS_OVER_UNION,
}
cdef dict ROW_MAJOR_TERMS = {
    None: NO_ROW_MAJOR_TERM, "squared_difference": SQUARED_DIFFERENCE, "absolute_difference": ABSOLUTE_DIFFERENCE,
    "squared_chord": SQUARED_CHORD, "product": PRODUCT,
}

cdef enum:
    MAX_INTEGER_POWER = 16  # up to this p, a power is computed by repeated multiplication


cdef inline uint32_t mask_unsafe_sums(f64v sums, int count) noexcept nogil:
    """Return the lanes whose sum may have overflowed or underflowed, or is NaN."""
    return mask_first_lanes(count) & ~(d_less_equal(d_set(MIN_SAFE_SUM), sums) & d_less_equal(sums, d_set(DBL_MAX)))


cdef inline f64v weight_terms(f64v terms, const double* weights, Py_ssize_t j) noexcept nogil:
    """Multiply the terms of column j by its weight, unless `weights` is NULL. The compiler hoists the test."""
    return d_mul(terms, d_set(weights[j])) if weights else terms


cdef inline void sum_norm_terms(NormTerm* _, const double** queries, int query_count, const double* panel,
                                Py_ssize_t width, const double* weights, f64v* totals) noexcept nogil:
    """`query_count` must be a constant, so that `totals` stays in registers."""
    cdef Py_ssize_t j
    cdef int q
    for q in range(query_count):
        totals[q] = d_set(0)
    for j in range(width):
        for q in range(query_count):
            if NormTerm is Product:
                term = d_mul(d_load(panel + j * LANES), d_set(queries[q][j]))
            else:
                difference = subtract_column(panel, queries[q], j)
                term = d_abs(difference) if NormTerm is AbsoluteDifference else d_mul(difference, difference)
            totals[q] = d_add(totals[q], weight_terms(term, weights, j))


cdef inline uint32_t mask_disjoint_chords(f64v squared_chords, Py_ssize_t width) noexcept nogil:
    """Return the lanes that may share no nonzero column with the query. These are near 2, or near 1 if one is zero."""
    cdef f64v margin = d_abs(d_sub(d_abs(d_sub(squared_chords, d_set(1.5))), d_set(0.5)))
    return d_less(margin, d_set(width * 2.0 ** -48))


cdef inline f64v chords_to_cosine_distances(f64v squared_chords) noexcept nogil:
    return d_min(d_mul(squared_chords, d_set(0.5)), d_set(2))


cdef inline double compute_haversine(const double* query, double latitude, double longitude) noexcept nogil:
    cdef double sin_latitude = sin(0.5 * (latitude - query[0])), sin_longitude = sin(0.5 * (longitude - query[1]))
    cdef double cosines = cos(latitude) * cos(query[0])
    cdef double square = sin_latitude * sin_latitude + cosines * (sin_longitude * sin_longitude)
    if square >= MIN_SAFE_SUM:
        return 2 * asin(sqrt(min(square, 1.0)))
    if not (cosines > 0 and square >= 0) or latitude == query[0] and longitude == query[1]:
        return 0
    # The squares may have underflowed. At this scale the sphere is flat, and distinct points must not round to 0.
    return max(hypot(latitude - query[0], sqrt(cosines) * (longitude - query[1])), UNDERFLOW_SENTINEL)


cdef void resolve_cosine_underflow(double* distances, const double* query, const double* panel,
                                   Py_ssize_t width) noexcept nogil:
    """Replace each distance below DBL_MIN with 0 if the rows are parallel, and with UNDERFLOW_SENTINEL otherwise."""
    cdef f64v error, excess = d_set(0)
    cdef Py_ssize_t j
    for j in range(width):
        error = d_mul(d_max(d_abs(d_load(panel + j * LANES)), d_set(fabs(query[j]))), d_set(NORMALIZATION_ERROR))
        excess = d_max(d_sub(d_abs(subtract_column(panel, query, j)), error), excess)
    d_store(distances, mark_underflow(d_load(distances), excess))


cdef inline f64v mark_underflow(f64v distances, f64v magnitudes) noexcept nogil:
    """Replace each distance below DBL_MIN with UNDERFLOW_SENTINEL, or with 0 if its lane of `magnitudes` is 0."""
    replacements = d_min(magnitudes, d_set(UNDERFLOW_SENTINEL))
    return d_select_equal(d_max(distances, d_set(DBL_MIN)), distances, distances, replacements)


cdef inline uint32_t mask_unsafe_products(f64v totals, int count) noexcept nogil:
    return mask_first_lanes(count) & ~(d_less_equal(d_set(DBL_MIN), d_abs(totals))
                                       & d_less(d_abs(totals), d_set(DBL_MAX)))


cdef void negate_unsafe_products(double* totals, const double* query, const double* panel,
                                 Py_ssize_t width) noexcept nogil:
    cdef uint32_t underflow_mask = 0
    cdef Py_ssize_t j
    for j in range(width):
        if query[j] != 0:
            magnitudes = d_abs(d_load(panel + j * LANES))
            underflow_mask |= d_less(d_set(0), magnitudes) & d_less(d_mul(magnitudes, d_set(fabs(query[j]))),
                                                                    d_set(DBL_MIN))
    for j in range(LANES):
        totals[j] = negate_product(totals[j], underflow_mask >> j & 1)


cdef copy_column_values(values, Py_ssize_t width, double default):
    return np.full(width, default) if values is None else np.array(values, np.float64).reshape(width)


@cython.final
cdef class Distance:
    """A knnfast._core.metrics.Metric over rows of `width` elements, which are 32-bit words for packed bits."""

    cdef Formula formula
    cdef Embedding embedding
    cdef MismatchCount mismatch_count
    cdef RowMajorTerm row_major_term
    cdef bint allows_nan, is_squared, normalizes_rows, has_max_magnitudes
    cdef bint is_scaled, is_weighted
    cdef bint has_small_weight, may_underflow  # see distance_range.pxi
    cdef Py_ssize_t width
    cdef double p, total_weight, min_distance
    cdef int integer_power  # p, or 0 if it needs pow()
    cdef const double[::1] weights
    # The remaining arrays exist only if the metric reads them, since each can be as large as several rows.
    cdef const double[::1] offset, divisor, missing_costs, max_magnitudes
    cdef double[::1] max_differences  # by column: 0 if its weight is 0, 1 if it is categorical, else inf

    def __init__(self, metric, Py_ssize_t width):
        traits = metric.traits
        self.formula, self.embedding = FORMULAS[traits.formula], EMBEDDINGS[traits.embedding]
        self.mismatch_count = MISMATCH_COUNTS[traits.mismatch_count]
        self.row_major_term = ROW_MAJOR_TERMS[traits.row_major_term]
        self.allows_nan, self.is_squared = traits.allows_nan, traits.is_squared
        self.normalizes_rows, self.has_max_magnitudes = traits.normalizes_rows, traits.max_magnitudes is not None
        if self.has_max_magnitudes:
            self.max_magnitudes = copy_column_values(traits.max_magnitudes, width, DBL_MAX)
        self.width, self.p = width, metric.p
        self.integer_power = int(self.p) if self.p <= MAX_INTEGER_POWER and metric.p.is_integer() else 0
        self.is_weighted = metric.weights is not None
        self.is_scaled = metric.offset is not None or metric.divisor is not None
        self.weights = weights = copy_column_values(metric.weights, width, 1)
        self.has_small_weight = self.formula != CHEBYSHEV and contains_small_weight(metric.weights)
        self.may_underflow = (self.has_small_weight or self.is_squared or self.normalizes_rows
                              or self.formula == GOWER or self.formula == INNER_PRODUCT)
        self.min_distance = traits.min_distance
        if self.is_scaled:
            self.offset = copy_column_values(metric.offset, width, 0)
            self.divisor = copy_column_values(metric.divisor, width, 1)
        cdef Py_ssize_t j
        self.total_weight = 0
        for j in range(width):
            self.total_weight += self.weights[j]
        if self.formula == GOWER:
            self.missing_costs = copy_column_values(metric.missing_costs, width, 0)
        if self.formula == GOWER or self.formula == CHEBYSHEV:
            self.max_differences = copy_column_values(metric.categorical, width, 0)
            for j in range(width):
                self.max_differences[j] = (1 if self.max_differences[j] else INFINITY) if self.weights[j] > 0 else 0
        if self.normalizes_rows and self.is_weighted:
            self.weights = compute_value_weights(weights)

    cdef inline Matrix view_rows(self, array):
        """Return a Matrix of `array`, after checking that the kernels can read `width` elements of each row."""
        cdef Matrix rows = Matrix(array)
        if rows.width != self.width:
            raise ValueError(f"array has {rows.width} columns, but the metric has {self.width}")
        return rows

    cdef inline void load_scaled(self, Matrix rows, const row_t* row_indices, int count, double* panel) noexcept nogil:
        """Fill the first `count` lanes of `panel` with scaled vectors."""
        self.load_unnormalized(rows, row_indices, count, panel)
        if self.normalizes_rows:
            self.normalize_panel(panel, count)

    cdef inline void load_unnormalized(self, Matrix rows, const row_t* row_indices, int count,
                                       double* panel) noexcept nogil:
        cdef Py_ssize_t j
        rows.gather_panel(row_indices, count, panel)
        if self.is_scaled:
            for j in range(self.width):
                d_store(panel + j * LANES, d_div(subtract_column(panel, &self.offset[0], j), d_set(self.divisor[j])))

    cdef void normalize_panel(self, double* panel, int count) noexcept nogil:
        """Weight each lane and divide it by its L2 norm. Zero rows stay zero."""
        cdef double squared_norms[LANES]
        cdef f64v x, sums = d_set(0)
        cdef Py_ssize_t j, lane
        for j in range(self.width):
            x = d_load(panel + j * LANES)
            if self.is_weighted:
                x = d_mul(x, d_set(self.weights[j]))
            sums = d_add(sums, d_mul(x, x))
        cdef uint32_t unsafe_mask = mask_unsafe_sums(sums, count)
        cdef uint32_t zero_mask = mask_zero_rows(panel, self.width) if unsafe_mask else 0
        d_store(squared_norms, sums)
        while unsafe_mask:
            lane, unsafe_mask = find_lowest_bit(unsafe_mask), unsafe_mask & (unsafe_mask - 1)
            squared_norms[lane] = 1 if zero_mask >> lane & 1 else self.rescale_lane(panel + lane)
        cdef f64v norms = d_sqrt(d_load(squared_norms))
        for j in range(self.width):
            x = d_load(panel + j * LANES)
            d_store(panel + j * LANES, d_div(d_mul(x, d_set(self.weights[j])) if self.is_weighted else x, norms))

    cdef double rescale_lane(self, double* lane) noexcept nogil:
        """Scale a lane by a power of two, to a weighted magnitude near 1. Return its squared norm, or 1 for 0."""
        cdef double weighted, squared_norm = 0
        cdef Py_ssize_t j
        cdef int exponent = MIN_PRODUCT_EXPONENT
        for j in range(self.width):
            exponent = max(exponent, get_product_exponent(lane[j * LANES], self.weights[j]))
        if exponent == MIN_PRODUCT_EXPONENT:
            return 1
        for j in range(self.width):
            lane[j * LANES] = ldexp(lane[j * LANES], -exponent) if self.weights[j] > 0 else 0
            weighted = lane[j * LANES] * self.weights[j]
            squared_norm += weighted * weighted
        return squared_norm

    cdef f64v compute_distances(self, const double* query, const double* panel, int count) noexcept nogil:
        """Return the distances from one scaled vector to the first `count` scaled vectors of a panel."""
        # The slow paths take `lanes`: GCC keeps a vector in memory throughout if it is passed to a call by value.
        cdef double lanes[LANES]
        cdef const double* weights = &self.weights[0]
        cdef const double* optional_weights = weights if self.is_weighted else NULL
        cdef f64v difference, weight, zero = d_set(0), total = d_set(0), shared_weight = d_set(0), overlap = d_set(0)
        cdef Py_ssize_t j, width = self.width
        cdef uint32_t unsafe_mask
        if self.formula == EUCLIDEAN or self.formula == SQEUCLIDEAN:
            sum_norm_terms(<SquaredDifference*> NULL, &query, 1, panel, width, optional_weights, &total)
            return self.finish_norms(total, query, panel, count)
        if self.formula == MANHATTAN:
            sum_norm_terms(<AbsoluteDifference*> NULL, &query, 1, panel, width, optional_weights, &total)
            return self.finish_norms(total, query, panel, count)
        if self.formula == INNER_PRODUCT:
            sum_norm_terms(<Product*> NULL, &query, 1, panel, width, NULL, &total)
            return self.finish_products(total, query, panel, count)
        if self.formula == NAN_EUCLIDEAN:
            for j in range(width):
                difference, weight = subtract_column(panel, query, j), d_set(weights[j])
                term = d_mul(d_mul(difference, difference), weight)
                total = d_add(total, d_select_equal(difference, difference, term, zero))
                shared_weight = d_add(shared_weight, d_select_equal(difference, difference, weight, zero))
            scaled_total = d_mul(total, d_div(d_set(self.total_weight), shared_weight))
            unsafe_mask = mask_unsafe_sums(total, count) | mask_unsafe_sums(scaled_total, count)
            return self.fix_unsafe_sums(d_sqrt(scaled_total), unsafe_mask, query, panel)
        if self.formula == COSINE:  # half the squared chord; exactly 1 if no column is nonzero in both rows
            for j in range(width):
                difference = subtract_column(panel, query, j)
                total = d_add(total, d_mul(difference, difference))
                overlap = d_max(overlap, d_min(d_abs(d_load(panel + j * LANES)), d_set(fabs(query[j]))))
            distances = chords_to_cosine_distances(total)
            if not d_less(d_min(distances, overlap), d_set(DBL_MIN)):
                return distances
            distances = d_select_equal(overlap, zero, d_select_equal(total, zero, zero, d_set(1)), distances)
            if d_less(distances, d_set(DBL_MIN)) & mask_first_lanes(count):
                d_store(lanes, distances)
                resolve_cosine_underflow(lanes, query, panel, width)
                return d_load(lanes)
            return distances
        if self.formula == CHEBYSHEV:
            for j in range(width):
                total = d_max(total, d_min(d_abs(subtract_column(panel, query, j)), d_set(self.max_differences[j])))
        elif self.formula == HAMMING:
            for j in range(width):
                total = d_add(total, d_select_equal(subtract_column(panel, query, j), zero, zero, d_set(weights[j])))
            distances = d_div(total, d_set(self.total_weight))
            return mark_underflow(distances, total) if self.may_underflow else distances
        elif self.formula == GOWER:
            for j in range(width):
                total = d_add(total, weight_terms(self.compute_gower_terms(query, panel, j), optional_weights, j))
            unsafe_mask = mask_unsafe_sums(total, count)
            if not self.has_small_weight:  # then a sum is 0 only if every term is
                unsafe_mask &= d_less(zero, total)
            total = d_div(total, d_set(self.total_weight))
            if unsafe_mask:
                d_store(lanes, total)
                self.fix_unsafe_gower_sums(lanes, unsafe_mask, query, panel)
                total = d_load(lanes)
        elif self.formula == CANBERRA:  # only for pairwise distances, of values whose sums do not overflow
            for j in range(width):
                denominator = d_add(d_abs(d_load(panel + j * LANES)), d_set(fabs(query[j])))
                term = d_div(d_abs(subtract_column(panel, query, j)), denominator)
                total = d_add(total, d_max(term, zero))  # 0/0 counts as 0
        elif self.formula == MINKOWSKI:
            return self.compute_minkowski(query, panel, count)
        elif self.formula == HAVERSINE or self.formula == PACKED_HAMMING or self.formula == JACCARD:
            return self.compute_by_lane(query, panel, count)
        else:  # a formula without a branch raises, as an overflow does
            return d_set(DBL_MAX)
        return d_min(total, d_set(DBL_MAX))

    cdef inline f64v finish_norms(self, f64v sums, const double* query, const double* panel, int count) noexcept nogil:
        return self.fix_unsafe_sums(d_sqrt(sums) if self.formula == EUCLIDEAN else sums, mask_unsafe_sums(sums, count),
                                    query, panel)

    cdef inline f64v finish_products(self, f64v totals, const double* query, const double* panel,
                                     int count) noexcept nogil:
        cdef double lanes[LANES]
        if not mask_unsafe_products(totals, count):
            return d_sub(d_set(0), totals)
        d_store(lanes, totals)
        negate_unsafe_products(lanes, query, panel, self.width)
        return d_load(lanes)

    cdef f64v compute_minkowski(self, const double* query, const double* panel, int count) noexcept nogil:
        cdef double lanes[LANES]
        cdef f64v difference, term, total = d_set(0)
        cdef Py_ssize_t j
        cdef int lane, _
        for j in range(self.width):
            term = difference = d_abs(subtract_column(panel, query, j))
            if self.integer_power:
                for _ in range(1, self.integer_power):
                    term = d_mul(term, difference)
            else:
                d_store(lanes, difference)
                for lane in range(count):
                    lanes[lane] = pow(lanes[lane], self.p)
                term = d_load(lanes)
            total = d_add(total, d_mul(term, d_set(self.weights[j])))
        d_store(lanes, total)
        for lane in range(count):
            lanes[lane] = pow(lanes[lane], 1 / self.p)
        cdef uint32_t unsafe_mask = mask_unsafe_sums(total, count)
        cdef f64v distances = d_min(d_load(lanes), d_set(DBL_MAX))
        unsafe_mask |= d_less(distances, d_set(DBL_MIN)) & mask_first_lanes(count)  # the root, if p < 1
        return self.fix_unsafe_sums(distances, unsafe_mask, query, panel)

    cdef inline f64v compute_gower_terms(self, const double* query, const double* panel, Py_ssize_t j) noexcept nogil:
        """Return the unweighted terms of column j."""
        cdef f64v difference = d_abs(subtract_column(panel, query, j))
        return d_select_equal(difference, difference, d_min(difference, d_set(self.max_differences[j])),
                              d_set(self.missing_costs[j]))

    cdef f64v compute_by_lane(self, const double* query, const double* panel, int count) noexcept nogil:
        """Compute the formulas that have no vector form: haversine, and those of packed bits."""
        cdef double lanes[LANES]
        cdef int64_t unequal_bits, union_bits
        cdef Py_ssize_t j
        cdef int lane
        d_store(lanes, d_set(0))
        for lane in range(count):
            if self.formula == HAVERSINE:
                lanes[lane] = compute_haversine(query, panel[lane], panel[LANES + lane])
                continue
            unequal_bits = union_bits = 0
            for j in range(self.width):
                unequal_bits += count_bits(<uint32_t> query[j] ^ <uint32_t> panel[j * LANES + lane])
                union_bits += count_bits(<uint32_t> query[j] | <uint32_t> panel[j * LANES + lane])
            lanes[lane] = unequal_bits if self.formula == PACKED_HAMMING else <double> unequal_bits / max(union_bits, 1)
        return d_load(lanes)

    cdef inline f64v fix_unsafe_sums(self, f64v distances, uint32_t unsafe_mask, const double* query,
                                     const double* panel) noexcept nogil:
        """Return the p-norms `distances`, with the lanes of `unsafe_mask` recomputed."""
        cdef double lanes[LANES]
        if not unsafe_mask:
            return distances
        d_store(lanes, distances)
        while unsafe_mask:
            lanes[find_lowest_bit(unsafe_mask)] = self.recompute_rescaled(query, panel + find_lowest_bit(unsafe_mask))
            unsafe_mask &= unsafe_mask - 1
        return d_load(lanes)

    cdef double recompute_rescaled(self, const double* query, const double* lane) noexcept nogil:
        """Return a p-norm whose sum may have overflowed or underflowed, or a sentinel."""
        cdef double difference, max_difference = 0, shared_weight = 0
        cdef Py_ssize_t j
        for j in range(self.width):
            difference = fabs(lane[j * LANES] - query[j])
            if self.weights[j] > 0 and not isnan(difference):
                max_difference = max(max_difference, difference)
                shared_weight += self.weights[j]
        if max_difference == 0:
            return 0 if shared_weight else INFINITY
        cdef RescaledSum rescaled = begin_rescaled_sum(self.p, max_difference, self.has_small_weight)
        for j in range(self.width):
            if self.weights[j] > 0 and not isnan(lane[j * LANES] - query[j]):
                add_rescaled_term(&rescaled, lane[j * LANES], query[j], self.weights[j])
        rescaled.total = multiply_extended_pair(
            rescaled.total, divide_extended(to_extended(self.total_weight, 0), shared_weight))
        return finish_rescaled_sum(&rescaled, self.is_squared, self.may_underflow)

    cdef void fix_unsafe_gower_sums(self, double* distances, uint32_t unsafe_mask, const double* query,
                                    const double* panel) noexcept nogil:
        """Recompute the `distances` in the lanes of `unsafe_mask` with a wider exponent."""
        cdef double terms[LANES]
        cdef f64v max_terms = d_set(0)
        cdef ExtendedFloat term, total
        cdef int lane
        cdef Py_ssize_t j
        for j in range(self.width):
            if self.weights[j] > 0:
                max_terms = d_max(self.compute_gower_terms(query, panel, j), max_terms)
        unsafe_mask &= d_less(d_set(0), max_terms)  # the usual cause of a small sum is a duplicate row
        while unsafe_mask:
            lane, total = find_lowest_bit(unsafe_mask), to_extended(0, 0)
            for j in range(self.width):
                d_store(terms, self.compute_gower_terms(query, panel, j))
                if terms[lane] == INFINITY:
                    term = subtract_extended(panel[j * LANES + lane], query[j])
                else:
                    term = to_extended(terms[lane], 0)
                total = add_extended(total, multiply_extended(term, self.weights[j]))
            distances[lane] = round_distance(divide_extended(total, self.total_weight), True)
            unsafe_mask &= unsafe_mask - 1
