# The normed space in which lower and upper bounds are computed.
#
# An *embedded vector* is a scaled vector that is centered, weighted and multiplied by a power of two, so that the
# metric becomes a monotone function of an unweighted p-norm (for cosine and haversine, of the chord length).
# A *surrogate distance* is that norm; for p < 1 it is the norm to the power p, which satisfies the triangle
# inequality. All bounds and thresholds are float32 surrogate distances. For a metric without an embedding, embedded
# vectors are the scaled vectors and the surrogate is a multiple of the distance.
#
# The inner product has no norm. Its rows are centered and scaled, its queries are only scaled, and its surrogate is an
# increasing function of the distance that is positive: see products_to_surrogates.
#
# Uses: common/arena.pxi, input/{panels,matrix}.pxi, distance/exact.pxi.

cdef enum Norm:
    NO_NORM, L1, L2, LP, L_INFINITY, L2_WITH_NAN, L1_WITH_NAN

# Coordinates are clamped to ±MAX_COORDINATE, which keeps float32 finite and never increases a distance. A clamped row
# is at least MAX_VALID_BOUND from any query within half that range, so smaller upper bounds are valid.
cdef double MAX_COORDINATE = 2.0 ** 40
cdef double MAX_VALID_BOUND = 2.0 ** 38
cdef float UNDERFLOW_ERROR = 2.0 ** -48  # absolute; covers every float32 underflow
cdef float SURROGATE_ERROR = 2.0 ** -20  # relative; covers rounding in an exact distance and its conversion to float32

cdef double MIN_BOUNDED_P = 0.1  # below this, float32 cannot bound a power usefully
cdef double MIN_L_INFINITY_P = 12  # from here powers overflow float32, and the L-infinity norm is a tight bound

# A frequent fill value, such as 9.97e36, must not set the scale: all other differences would underflow. A spread that
# exceeds what the typical step between its values suggests by this ratio is ignored, and the fill value is clamped.
cdef double MAX_SPREAD_RATIO = 2.0 ** 30

# The surrogate of an inner product of 0. Products of a smaller magnitude are not resolved.
cdef float ZERO_PRODUCT_SURROGATE = 2.0 ** -28
cdef double MAX_PRODUCT_CENTER = 2.0 ** 60
cdef double DOMINANT_FRACTION = 0.999
cdef double MIN_DOMINANT_COORDINATE = 2.0 ** 12

cdef enum:
    TYPICAL_SPREAD_EXPONENT = 4  # the widest interquartile range is scaled to about 2^4
    MAX_PRODUCT_EXPONENT = 10  # for the inner product, the largest coordinate is scaled to about 2^10
    MAX_PRODUCT_GAIN_EXPONENT = 200  # so that no bounded product overflows float64
    MAX_QUANTILE_SAMPLE = 63
    MIN_QUANTILE_SAMPLE = 5
    MAX_QUANTILE_SAMPLE_ELEMENTS = 1 << 18


cdef compute_median_steps(sorted_columns):
    """Return each column's median nonzero difference of consecutive values, or inf if it has none."""
    steps = np.diff(sorted_columns, axis=0)
    steps = np.sort(np.where(steps > 0, steps, np.inf), axis=0)
    return steps[np.maximum(np.isfinite(steps).sum(axis=0) - 1, 0) // 2, np.arange(steps.shape[1])]


cdef inline f64v embed_values(f64v values, double half_center, double double_gain, bint keeps_nan) noexcept nogil:
    cdef f64v x = d_mul(d_sub(d_mul(values, d_set(0.5)), d_set(half_center)), d_set(double_gain))
    cdef f64v clamped = d_max(d_min(x, d_set(MAX_COORDINATE)), d_set(-MAX_COORDINATE))
    return d_select_equal(x, x, clamped, x) if keeps_nan else clamped


cdef inline f32v products_to_surrogates(f32v distances) noexcept nogil:
    """With z = ZERO_PRODUCT_SURROGATE, map d >= 0 to z + d, and d < 0 to z² / (z - d). Both keep relative precision."""
    cdef f32v zero = f_set(ZERO_PRODUCT_SURROGATE)
    return f_add(f_div(f_mul(zero, zero), f_sub(zero, f_min(distances, f_set(0)))), f_max(distances, f_set(0)))


cdef inline double surrogate_to_product(double surrogate) noexcept nogil:
    """Invert products_to_surrogates."""
    cdef double zero = ZERO_PRODUCT_SURROGATE
    return surrogate - zero if surrogate >= zero else zero - zero * zero / surrogate


@cython.final
cdef class EmbeddingSpace:
    cdef Distance distance
    cdef Norm norm
    cdef bint keeps_nan
    cdef readonly bint bounds_inner_product  # then `norm` is NO_NORM
    cdef readonly Py_ssize_t dims
    cdef Py_ssize_t stride  # of a vector stored as a row, zero-padded for SIMD loads
    cdef double p
    cdef double scale  # surrogate distance per unit of the metric's own norm
    cdef float max_valid_bound  # larger upper bounds may be too small
    cdef float absolute_error  # of any surrogate distance
    cdef float norm_ratio  # surrogate distance <= norm_ratio × the largest coordinate difference
    cdef float min_surrogate_step  # between two unequal surrogate distances; 0 unless the metric counts mismatches
    cdef int max_sample_size  # in rows, for sort_sample
    # A coordinate is (value / 2 - half_center) × double_gain. Halving first prevents overflow.
    cdef double[::1] half_center, double_gain
    cdef float[::1] weight_fractions, max_differences, missing_costs  # by coordinate, if keeps_nan

    def __init__(self, Distance distance, rows, bint has_zero_row):
        """Fit the center and the scale to `rows`.

        If `rows` is None, the space is Euclidean and nothing is fitted. If it is empty, there is no embedding.
        """
        self.distance, self.dims = distance, distance.width
        self.p = 1 if distance.embedding == MASKED_L1 else distance.p
        self.clear_embedding()
        if distance.embedding == LATITUDE_LONGITUDE or distance.embedding == UNIT_VECTORS and has_zero_row:
            self.dims += 1
        self.stride = round_up(self.dims, REGISTER_LANES)
        self.max_sample_size = max(min(MAX_QUANTILE_SAMPLE_ELEMENTS // self.dims, MAX_QUANTILE_SAMPLE),
                                   MIN_QUANTILE_SAMPLE)
        if rows is None:
            self.norm, self.half_center, self.double_gain = L2, np.zeros(self.dims), np.full(self.dims, 2.0)
        elif distance.embedding == CENTERED_ROWS and len(rows):
            with np.errstate(all="ignore"):
                self.fit_inner_product(rows)
        elif distance.embedding != NO_EMBEDDING and self.p >= MIN_BOUNDED_P and len(rows):
            with np.errstate(all="ignore"):
                if not self.try_fit(distance.view_rows(rows)):
                    self.clear_embedding()

    cdef void clear_embedding(self) noexcept:
        self.norm, self.keeps_nan = NO_NORM, False
        self.scale = self.distance.width if self.distance.mismatch_count == UNEQUAL_VALUES else 1
        self.max_valid_bound, self.absolute_error, self.norm_ratio = INFINITY, UNDERFLOW_ERROR, 1
        if self.distance.embedding == CENTERED_ROWS:
            self.absolute_error = 2.0 ** -120
        if self.distance.mismatch_count == UNEQUAL_BITS_OVER_UNION:
            self.min_surrogate_step = (32.0 * self.distance.width) ** -2
        elif self.distance.mismatch_count != NO_MISMATCH_COUNT and not self.distance.is_weighted:
            self.min_surrogate_step = 1

    @property
    def has_embedding(self):
        """Whether float32 bounds and bounding boxes are available."""
        return self.norm != NO_NORM

    @property
    def is_euclidean(self):
        return self.norm == L2

    cdef bint try_fit(self, Matrix rows) except -1:
        """Return False if the magnitudes of the rows or weights are too extreme for float32 bounds."""
        cdef Embedding embedding = self.distance.embedding
        is_spherical = embedding == UNIT_VECTORS or embedding == LATITUDE_LONGITUDE
        weights = np.ones(self.dims) if is_spherical else np.asarray(self.distance.weights)
        gain = np.where(weights > 0, weights ** (1 / self.p), 0)
        if gain[weights > 0].min() < DBL_MIN:
            return False
        center, spread = self.estimate_half_center_and_spread(rows, gain)
        # A squared distance cannot resolve very small norms. Haversine's error grows with the scale.
        max_exponent = 450 if self.distance.is_squared else 900
        max_exponent = {UNIT_VECTORS: 400, LATITUDE_LONGITUDE: 48}.get(embedding, max_exponent)
        scale = 2.0 ** max(min(TYPICAL_SPREAD_EXPONENT - math.frexp(spread)[1], max_exponent), -1000)
        gain *= 2 * scale
        if not (gain[weights > 0].min() > 2 * DBL_MIN and gain.max() < 2.0 ** 1000):
            return False
        self.half_center, self.double_gain, self.scale = center, gain, scale
        self.norm = {1: L1, 2: L2}.get(self.p, LP if self.p < MIN_L_INFINITY_P else L_INFINITY)
        self.norm_ratio = self.dims ** (1 / max(self.p, 1)) * (1 + SURROGATE_ERROR)
        if embedding == MASKED_L2:
            self.weight_fractions = fractions = (weights / self.distance.total_weight).astype(np.float32)
            self.norm_ratio = (1 + SURROGATE_ERROR) / sqrt(fractions[weights > 0].min())
            self.norm = L2_WITH_NAN
            if not self.norm_ratio < 2 ** 20:
                return False
        elif embedding == MASKED_L1:
            self.max_differences = np.where(weights > 0, gain / 2 * self.distance.max_differences, 0).astype(np.float32)
            self.missing_costs = (gain / 2 * self.distance.missing_costs).astype(np.float32)
            self.norm, self.scale = L1_WITH_NAN, scale * self.distance.total_weight
        self.keeps_nan = self.norm == L2_WITH_NAN or self.norm == L1_WITH_NAN
        self.absolute_error = self.propagate_error(UNDERFLOW_ERROR) + (
            1e-14 * scale if embedding == LATITUDE_LONGITUDE else 0)
        self.max_valid_bound = MAX_VALID_BOUND ** min(self.p, 1)
        if self.norm == LP:  # approximate_power saturates at 2^±120
            self.absolute_error += (self.dims * 2.0 ** -119) ** (1 / max(self.p, 1))
            self.max_valid_bound = min(self.max_valid_bound, 2.0 ** (119 / max(self.p, 1)))
        # The bounds are for true distances, which a sentinel understates. No threshold may therefore lie among the
        # distances that overflow, and absolute_error must cover all that underflow.
        if embedding != LATITUDE_LONGITUDE:
            self.max_valid_bound = min(self.max_valid_bound, self.to_surrogate(DBL_MAX / 2))
        return self.to_surrogate(DBL_MIN) < self.absolute_error / 2

    cdef int fit_inner_product(self, rows) except -1:
        """A clamped row would have no valid bound, so the scale follows the extrema of all rows."""
        center = self.estimate_half_center_and_spread(self.distance.view_rows(rows), np.ones(self.dims))[0]
        extrema = np.array([[rows.min()], [rows.max()]], np.float64)
        if self.distance.is_scaled:
            extrema = (extrema - self.distance.offset) / self.distance.divisor
        max_magnitude = np.abs(extrema - 2 * center).max()
        exponent = MAX_PRODUCT_EXPONENT - math.frexp(max_magnitude)[1]
        if abs(exponent) > MAX_PRODUCT_GAIN_EXPONENT or max_magnitude == INFINITY:
            return 0
        if np.abs(center).max() * 2.0 ** exponent < MAX_PRODUCT_CENTER:
            self.half_center, self.double_gain = center, np.full(self.dims, 2.0 ** (exponent + 1))
            self.bounds_inner_product, self.scale = True, 4.0 ** exponent
        return 0

    cdef tuple estimate_half_center_and_spread(self, Matrix rows, gain):
        """Return half of each coordinate's median in a sample, and half of the widest spread times its `gain`."""
        cdef int size = min(rows.count, self.max_sample_size)
        cdef row_t[::1] row_indices = (np.arange(size) * rows.count // size).astype(np.int32)
        cdef double[:, ::1] sample = np.zeros((size, round_up(self.dims, LANES)))
        arena = Arena()
        self.sort_sample(rows, &row_indices[0], size, size, False, arena.allocate_panel(self.dims), &sample[0, 0])
        arena, halves = None, np.asarray(sample)[:, :self.dims]
        halves /= 2
        present_counts = np.isfinite(halves).sum(axis=0)
        halves[0, present_counts == 0] = 0
        max_ranks, columns = np.maximum(present_counts - 1, 0), np.arange(self.dims)
        lowest, lower, center, upper, highest = [halves[max_ranks * quartile // 4, columns] for quartile in range(5)]
        spreads = (upper - lower) * gain
        spread = spreads.max()
        if spread > MAX_SPREAD_RATIO * spreads.min(initial=gain.max(), where=spreads > 0):
            step_spreads = size * compute_median_steps(halves) * gain
            spread = np.where(spreads > MAX_SPREAD_RATIO * step_spreads, step_spreads, spreads).max()
        return center, spread or ((highest - lowest) * gain).max() or 1.0

    cdef inline float propagate_error(self, float coordinate_error) noexcept nogil:
        """Return the largest change in a surrogate distance if every coordinate changes by `coordinate_error`."""
        return self.norm_ratio * (coordinate_error if self.p >= 1 else <float> pow(coordinate_error, self.p))

    cdef inline f32v to_surrogates(self, f64v distances, int count) noexcept nogil:
        cdef Embedding embedding = self.distance.embedding
        cdef double lanes[LANES]
        cdef int lane
        if embedding == UNIT_VECTORS:
            distances = d_sqrt(d_add(distances, distances))
        elif self.distance.is_squared:
            distances = d_sqrt(distances)
        elif embedding == CENTERED_ROWS:
            return products_to_surrogates(d_to_float32(d_mul(distances, d_set(self.scale))))
        elif embedding == LATITUDE_LONGITUDE or self.p < 1:
            d_store(lanes, distances)
            for lane in range(count):
                lanes[lane] = (2 * sin(0.5 * min(lanes[lane], M_PI)) * self.scale if embedding == LATITUDE_LONGITUDE
                               else pow(lanes[lane], self.p) * pow(self.scale, self.p))
            return d_to_float32(d_load(lanes))
        return d_to_float32(d_mul(distances, d_set(self.scale)))

    cdef inline f32v to_lower_bounds(self, f32v surrogates) noexcept nogil:
        return f_max(f_fma(surrogates, f_set(1 - SURROGATE_ERROR), f_set(-self.absolute_error)), f_set(0))

    cdef inline f32v to_upper_bounds(self, f32v surrogates) noexcept nogil:
        return f_fma(surrogates, f_set(1 + SURROGATE_ERROR), f_set(self.absolute_error))

    cdef inline float to_surrogate(self, double distance) noexcept nogil:
        cdef float lanes[LANES]
        f_store(lanes, self.to_surrogates(d_set(distance), 1))
        return lanes[0]

    cdef inline float to_threshold(self, double distance) noexcept nogil:
        """Return an upper bound on the surrogate distance of every row within `distance`."""
        if distance >= DBL_MAX:
            return INFINITY
        return self.to_surrogate(distance) * (1 + SURROGATE_ERROR) + self.absolute_error

    cdef inline double to_precise_threshold(self, double distance) noexcept nogil:
        """to_threshold in float64 for a p-norm with p >= 1, which separates the boxes of a distant query. Else inf."""
        if self.distance.embedding != P_NORM or self.norm == NO_NORM or self.p < 1 or distance >= DBL_MAX:
            return INFINITY
        # The roots of other norms magnify the rounding of 1 / p by the exponent of the sum, which is up to 2^10.
        cdef double relative_error = (self.dims + (16 if self.p == 1 or self.p == 2 else 1024)) * 2.0 ** -50
        return (sqrt(distance) if self.distance.is_squared else distance) * self.scale * (1 + relative_error)

    cdef int32_t find_dominant_column(self, const double* scaled, double surrogate) noexcept nogil:
        """For a p-norm, return a column whose distance from the center is most of `surrogate`, or -1."""
        cdef Py_ssize_t j
        for j in range(self.dims):
            if fabs(scaled[j] / 2 - self.half_center[j]) * self.double_gain[j] > max(
                    DOMINANT_FRACTION * surrogate, MIN_DOMINANT_COORDINATE):
                return j
        return -1

    cdef void map_to_sphere(self, double* panel, int count) noexcept nogil:
        """Map (latitude, longitude) to 3-d unit vectors, and cosine's zero rows to an extra axis."""
        cdef double latitude, longitude
        cdef uint32_t zero_mask
        cdef int lane
        if self.distance.embedding == LATITUDE_LONGITUDE:
            for lane in range(count):
                latitude, longitude = panel[lane], panel[LANES + lane]
                panel[lane] = cos(latitude) * cos(longitude)
                panel[LANES + lane] = cos(latitude) * sin(longitude)
                panel[2 * LANES + lane] = sin(latitude)
        elif self.dims > self.distance.width:
            zero_mask = mask_zero_rows(panel, self.distance.width)
            for lane in range(count):
                panel[self.distance.width * LANES + lane] = zero_mask >> lane & 1

    cdef inline void embed_panel(self, double* panel, int count) noexcept nogil:
        """Convert scaled vectors to embedded vectors, in place."""
        cdef Py_ssize_t j
        if self.norm == NO_NORM and not self.bounds_inner_product:
            return
        cdef const double* center = &self.half_center[0]
        cdef const double* gain = &self.double_gain[0]
        cdef bint keeps_nan = self.keeps_nan
        if self.dims > self.distance.width:
            self.map_to_sphere(panel, count)
        for j in range(self.dims):
            d_store(panel + j * LANES, embed_values(d_load(panel + j * LANES), center[j], gain[j], keeps_nan))

    cdef void embed_as_float32(self, double* panel, const double* origin, float* output) noexcept nogil:
        """Write a full panel's embedded vectors minus `origin`. One pass is faster if the panel exceeds the cache."""
        cdef const double* center = &self.half_center[0]
        cdef const double* gain = &self.double_gain[0]
        cdef bint keeps_nan = self.keeps_nan
        cdef Py_ssize_t j
        if self.dims > self.distance.width:
            self.map_to_sphere(panel, LANES)
        for j in range(self.dims):
            x = embed_values(d_load(panel + j * LANES), center[j], gain[j], keeps_nan)
            f_store(output + j * LANES, d_to_float32(d_sub(x, d_set(origin[j]))))

    cdef uint32_t embed_queries(self, double* panel, int count, float* errors) noexcept nogil:
        """Embed queries and write each one's error bound. Return the lanes for which no upper bound is valid."""
        cdef bint lacks_zero_axis = self.distance.embedding == UNIT_VECTORS and self.dims == self.distance.width
        cdef uint32_t zero_mask = mask_zero_rows(panel, self.dims) if lacks_zero_axis else 0
        cdef f64v max_magnitudes = d_set(0)
        cdef Py_ssize_t j
        if self.bounds_inner_product:
            for j in range(self.dims):
                d_store(panel + j * LANES, embed_values(d_load(panel + j * LANES), 0, self.double_gain[j], False))
        else:
            self.embed_panel(panel, count)
        if self.norm != NO_NORM or self.bounds_inner_product:
            for j in range(self.dims):
                max_magnitudes = d_max(d_abs(d_load(panel + j * LANES)), max_magnitudes)
        # A row's coordinate x has an error of 2^-51 |x| <= 2^-51 (|q| + |x - q|). SURROGATE_ERROR covers the last term.
        f_store(errors, d_to_float32(d_mul(max_magnitudes, d_set(2.0 ** -49))))
        for j in range(LANES):
            errors[j] = self.propagate_error(errors[j]) + self.absolute_error
        return zero_mask | d_less(d_set(MAX_COORDINATE / 2), max_magnitudes)

    cdef inline void load_embedded(self, Matrix rows, const row_t* row_indices, int count,
                                   double* panel) noexcept nogil:
        self.distance.load_scaled(rows, row_indices, count, panel)
        self.embed_panel(panel, count)

    cdef void sort_sample(self, Matrix rows, const row_t* row_indices, Py_ssize_t count, int sample_size,
                          bint is_fitted, double* panel, double* output) noexcept nogil:
        """Write evenly spaced rows, padded to whole SIMD vectors, and sort each column. NaN becomes inf.

        The rows are embedded if `is_fitted`, and otherwise only mapped to the sphere.
        """
        cdef Py_ssize_t j, stride = round_up(self.dims, LANES)
        cdef row_t sampled[LANES]
        cdef int i, lane, lane_count, previous
        cdef f64v x, other
        for i in range(sample_size):
            if i % LANES == 0:
                lane_count = min(sample_size - i, LANES)
                for lane in range(lane_count):
                    sampled[lane] = row_indices[(i + lane) * count // sample_size]
                self.distance.load_scaled(rows, sampled, lane_count, panel)
                if is_fitted:
                    self.embed_panel(panel, lane_count)
                else:
                    self.map_to_sphere(panel, lane_count)
            unpack_lane(panel, i % LANES, self.dims, output + i * stride)
            for j from 0 <= j < stride by LANES:  # insertion sort with min and max, LANES columns at a time
                x = d_min(d_load(output + i * stride + j), d_set(INFINITY))
                for previous in range(i):
                    other = d_load(output + previous * stride + j)
                    d_store(output + previous * stride + j, d_min(x, other))
                    x = d_max(x, other)
                d_store(output + i * stride + j, x)


def embed_rows(EmbeddingSpace space, rows):
    """Return the float32 embedded vectors of a small sample of rows."""
    cdef Matrix source = space.distance.view_rows(rows)
    cdef float[:, ::1] output = np.empty((source.count, space.dims), np.float32)
    cdef row_t row_indices[LANES]
    cdef Py_ssize_t i, j
    arena = Arena()
    cdef double* panel = arena.allocate_panel(space.dims)
    for i in range(source.count):
        if i % LANES == 0:
            space.load_embedded(source, fill_consecutive(i, row_indices), min(source.count - i, LANES), panel)
        for j in range(space.dims):
            output[i, j] = <float> panel[j * LANES + i % LANES]
    return np.asarray(output)
