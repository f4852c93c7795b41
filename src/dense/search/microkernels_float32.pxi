# Bounds from float32 panels: for small leaves, for norms that have no 8-bit codes, and for queries whose 8-bit bounds
# prune too few rows. The microkernel is `sum_float32_terms`.
#
# Uses: tags.pxi, distance/embedding.pxi, quantization/encoding.pxi, search/{candidate_buffer,collectors}.pxi.

ctypedef fused Term:
    SquaredDifference
    AbsoluteDifference
    MaxDifference
    IntegerPower
    RealPower
    SquaredDifferenceWithNan
    AbsoluteDifferenceWithNan

cdef enum:
    FLOAT32_MICROKERNEL_PANELS = 4  # independent accumulators, to hide the latency of addition

cdef float POWER_ERROR = 2e-3  # relative error of a surrogate distance after approximate_power and its inverse


# Consecutive float32 panels, relative to `center`.
cdef struct Float32Block:
    const float* panels
    const row_t* row_indices
    const double* center
    Py_ssize_t row_count


cdef inline f32v compute_mantissa_correction(i32v bits, float a, float b) noexcept nogil:
    """Return 2^23 f (1 - f) (a + b f), where f is the fraction of the mantissa."""
    cdef f32v f = f_sub(i_as_float(i_or(i_and(bits, i_set(0x7fffff)), i_set(0x3f800000))), f_set(1))
    return f_mul(f_fma(f, f_sub(f_set(0), f), f), f_fma(f, f_set(b * 2.0 ** 23), f_set(a * 2.0 ** 23)))


cdef inline f32v approximate_power(f32v x, float p) noexcept nogil:
    """Return x^p, clamped to 2^±120.

    The bit pattern of a float approximates its logarithm. A cubic correction gives log2 to within 9e-4, and another
    gives exp2 to within 1.5e-4.
    """
    cdef float bias = 127 * 2.0 ** 23
    cdef f32v log = i_to_float(i_sub(f_bits(x), i_set(127 << 23)))
    log = f_add(log, compute_mantissa_correction(f_bits(x), 0.42286538, -0.15922019))
    log = f_max(f_min(f_fma(log, f_set(p), f_set(bias)), f_set(247 * 2.0 ** 23)), f_set(7 * 2.0 ** 23))
    return i_as_float(f_round(f_add(log, compute_mantissa_correction(f_round(log), -0.30410988, -0.07924493))))


cdef inline void sum_float32_terms(Term* _, EmbeddingSpace space, const float* query, const float* panels,
                                   Py_ssize_t dims, float p, int panel_count, f32v* sums) noexcept nogil:
    cdef f32v differences[FLOAT32_MICROKERNEL_PANELS]
    cdef f32v powers[FLOAT32_MICROKERNEL_PANELS]
    cdef f32v shared_weights[FLOAT32_MICROKERNEL_PANELS]  # of the coordinates present in both vectors
    cdef Py_ssize_t j
    cdef int i, _power
    for i in range(panel_count):
        sums[i] = f_set(0)
        if Term is SquaredDifferenceWithNan:
            shared_weights[i] = f_set(0)
    for j in range(dims):
        for i in range(panel_count):
            differences[i] = f_sub(f_set(query[j]), f_load(panels + (i * dims + j) * LANES))
            if Term is SquaredDifference:
                sums[i] = f_fma(differences[i], differences[i], sums[i])
            elif Term is AbsoluteDifference:
                sums[i] = f_add(f_abs(differences[i]), sums[i])
            elif Term is MaxDifference:
                sums[i] = f_max(f_abs(differences[i]), sums[i])
            elif Term is RealPower:
                sums[i] = f_add(approximate_power(f_abs(differences[i]), p), sums[i])
            elif Term is SquaredDifferenceWithNan:
                sums[i] = f_add(f_max(f_mul(differences[i], differences[i]), f_set(0)), sums[i])
                weight = f_select_nan(differences[i], f_set(0), f_set(space.weight_fractions[j]))
                shared_weights[i] = f_add(weight, shared_weights[i])
            elif Term is AbsoluteDifferenceWithNan:
                capped = f_min(f_abs(differences[i]), f_set(space.max_differences[j]))
                sums[i] = f_add(f_select_nan(differences[i], f_set(space.missing_costs[j]), capped), sums[i])
            else:
                powers[i] = f_mul(differences[i], differences[i])
                differences[i] = f_abs(differences[i])
        if Term is IntegerPower:
            for _power in range(3, <int> p):
                for i in range(panel_count):
                    powers[i] = f_mul(powers[i], differences[i])
            for i in range(panel_count):
                sums[i] = f_fma(powers[i], differences[i], sums[i])
    if Term is SquaredDifferenceWithNan:
        for i in range(panel_count):
            sums[i] = f_min(f_div(sums[i], shared_weights[i]), f_set(INFINITY))  # 0/0 becomes inf


cdef inline float surrogate_to_sum(Term* _, float surrogate, float p) noexcept nogil:
    if Term is SquaredDifference or Term is SquaredDifferenceWithNan:
        return surrogate * surrogate
    elif Term is IntegerPower or Term is RealPower:
        return <float> pow(surrogate, p) if p > 1 else surrogate
    else:
        return surrogate


cdef inline f32v sums_to_surrogates(Term* _, f32v sums, float p) noexcept nogil:
    if Term is SquaredDifference or Term is SquaredDifferenceWithNan:
        return f_sqrt(sums)
    elif Term is IntegerPower or Term is RealPower:
        return approximate_power(f_min(sums, f_set(2.0 ** 120)), 1 / p) if p > 1 else sums
    else:
        return sums


cdef inline float center_query(const double* embedded, const double* center, Py_ssize_t dims,
                               float* output) noexcept nogil:
    """Write embedded - center as float32. Return its largest magnitude, ignoring NaN."""
    cdef Py_ssize_t j, vector_end = dims // LANES * LANES
    cdef f32v x, magnitudes = f_set(0)
    for j from 0 <= j < vector_end by LANES:
        x = d_to_float32(d_sub(d_load(embedded + j), d_load(center + j)))
        f_store(output + j, x)
        magnitudes = f_max(f_abs(x), magnitudes)
    cdef float max_magnitude = -f_reduce_min(f_sub(f_set(0), magnitudes)) if vector_end else 0
    for j in range(vector_end, dims):
        output[j] = <float> (embedded[j] - center[j])
        max_magnitude = max(max_magnitude, <float> fabs(output[j]))
    return max_magnitude


cdef void scan_float32_terms(Term* tag, CandidateCollector collector, Query** queries, int query_count,
                             const Float32Block* block, const ScanProgress* progress, float* centered) noexcept nogil:
    cdef Py_ssize_t start, dims = collector.space.dims
    cdef float p = collector.space.p, upper_bound_factor = collector.space.norm_ratio if Term is MaxDifference else 1
    cdef float relative_error = get_summation_error(ceil_div(dims, 4))
    cdef float max_magnitude, error, sum_threshold
    cdef f32v sums[FLOAT32_MICROKERNEL_PANELS]
    cdef f32v surrogates, min_sums
    cdef const float* panels
    cdef Query* query
    cdef int q, i, panel_count
    if Term is IntegerPower or Term is RealPower:
        relative_error += POWER_ERROR
    for q in range(query_count):
        query, start = queries[q], 0
        max_magnitude = center_query(query.embedded, block.center, dims, centered)
        # Converting a row's coordinate x to float32 has an error of 2^-24 |x| <= 2^-24 (|q| + |x - q|).
        error = collector.space.propagate_error(max_magnitude * <float> 2.0 ** -22) + query.error
        sum_threshold = surrogate_to_sum(tag, (query.threshold + error) * (1 + 2 * relative_error), p)
        while start < block.row_count:
            panel_count = min(ceil_div(block.row_count - start, LANES), FLOAT32_MICROKERNEL_PANELS)
            panels = block.panels + start * dims
            if panel_count == FLOAT32_MICROKERNEL_PANELS:
                sum_float32_terms(tag, collector.space, centered, panels, dims, p, FLOAT32_MICROKERNEL_PANELS, sums)
            else:
                for i in range(panel_count):
                    sum_float32_terms(tag, collector.space, centered, panels + i * LANES * dims, dims, p, 1, sums + i)
            min_sums = sums[0]
            for i in range(1, panel_count):
                min_sums = f_min(min_sums, sums[i])
            if f_less_equal(min_sums, f_set(sum_threshold)):
                for i in range(panel_count):
                    surrogates = sums_to_surrogates(tag, sums[i], p)
                    add_candidates(
                        collector.handler, query, f_fma(surrogates, f_set(1 - relative_error), f_set(-error)),
                        f_fma(surrogates, f_set(upper_bound_factor * (1 + relative_error)), f_set(error)),
                        block.row_indices + start + i * LANES,
                        f_less_equal(sums[i], f_set(sum_threshold))
                        & mask_first_lanes(block.row_count - start - i * LANES))
            start += panel_count * LANES
            # A small leaf is added in full before pruning, since one selection is cheaper than several.
            if query.count >= query.prune_count and (start % MAX_ADDED_ROWS == 0 or start >= block.row_count):
                collector.prune_candidates(query, get_expected_neighbors(progress, start))
                sum_threshold = surrogate_to_sum(tag, (query.threshold + error) * (1 + 2 * relative_error), p)


cdef void scan_float32_block(CandidateCollector collector, Query** queries, int count, const Float32Block* block,
                             const ScanProgress* progress, float* centered) noexcept nogil:
    """`centered` is scratch memory for one query."""
    cdef Norm norm = collector.space.norm
    if norm == L2:
        scan_float32_terms(<SquaredDifference*> NULL, collector, queries, count, block, progress, centered)
    elif norm == L1:
        scan_float32_terms(<AbsoluteDifference*> NULL, collector, queries, count, block, progress, centered)
    elif norm == L_INFINITY:
        scan_float32_terms(<MaxDifference*> NULL, collector, queries, count, block, progress, centered)
    elif norm == L2_WITH_NAN:
        scan_float32_terms(<SquaredDifferenceWithNan*> NULL, collector, queries, count, block, progress, centered)
    elif norm == L1_WITH_NAN:
        scan_float32_terms(<AbsoluteDifferenceWithNan*> NULL, collector, queries, count, block, progress, centered)
    elif collector.space.distance.integer_power:
        scan_float32_terms(<IntegerPower*> NULL, collector, queries, count, block, progress, centered)
    else:
        scan_float32_terms(<RealPower*> NULL, collector, queries, count, block, progress, centered)
