# Converts distances to vote weights. Only the ratios within a list matter, so each scheme is scaled to keep the
# nearest neighbour's weight far from overflow and underflow.
#
# Uses: voting/neighbor_lists.pxi.

cdef enum WeightScheme:
    UNIFORM, INVERSE, INVERSE_SQUARED, GAUSSIAN, SOFTMAX, TRIANGULAR, EPANECHNIKOV, PRECOMPUTED

WEIGHT_SCHEMES = {
    "uniform": UNIFORM,
    "distance": INVERSE,
    "distance_squared": INVERSE_SQUARED,
    "gaussian": GAUSSIAN,
    "softmax": SOFTMAX,
    "triangular": TRIANGULAR,
    "epanechnikov": EPANECHNIKOV,
}


cdef inline bint is_tied(double weight_sum, double other_sum) noexcept nogil:
    """Return True if two sums of weights differ by no more than their rounding error."""
    return abs(weight_sum - other_sum) <= 4e-15 * (weight_sum + other_sum)


cdef inline double select_scale(double value) noexcept nogil:
    """Return `value` if its magnitude is extreme. Otherwise return 1, which preserves the unscaled formula's ties."""
    return 1 if 1e-30 < value < 1e30 or value == 0 else value


cdef inline double compute_weight(WeightScheme scheme, double distance, double min_distance,
                                  double bandwidth) noexcept nogil:
    """Return 0 where the scheme is undefined, so that the nearest rows share the vote."""
    cdef double ratio
    if scheme == UNIFORM:
        return 1
    if scheme == INVERSE or scheme == INVERSE_SQUARED:
        if min_distance <= 0:
            return 0
        ratio = select_scale(min_distance) / distance
        return ratio if scheme == INVERSE else ratio * ratio
    if bandwidth <= 0:
        return 0
    if scheme == GAUSSIAN:
        if distance == min_distance:
            return 1
        return exp(-0.5 * ((distance - min_distance) / bandwidth) * ((distance + min_distance) / bandwidth))
    if scheme == SOFTMAX:
        return exp((min_distance - distance) / bandwidth)
    ratio = min(distance / bandwidth, 1)
    return 1 - ratio if scheme == TRIANGULAR else 1 - ratio * ratio


@cython.final
cdef class WeightLoop(NeighborListLoop):
    cdef WeightScheme scheme
    cdef double bandwidth
    cdef const double[:] bandwidths  # by query
    cdef const double[::1] sample_weight
    cdef bint has_bandwidths, has_sample_weight
    cdef double[::1] output  # flat

    cdef void process_list(self, const NeighborList* neighbors, int thread) noexcept nogil:
        cdef Py_ssize_t rank, query_index = neighbors.query_index, count = neighbors.count
        if count == 0:
            return
        cdef Py_ssize_t start = self.offsets[query_index] if self.is_ragged else query_index * self.max_list_length
        cdef double* weights = &self.output[start]
        cdef const double* distances = neighbors.distances
        cdef double bandwidth = self.bandwidths[query_index] if self.has_bandwidths else self.bandwidth
        cdef double total = 0, max_weight = 0, min_distance = distances[0]
        cdef WeightScheme scheme = self.scheme
        if isnan(bandwidth):
            bandwidth = distances[count - 1]
        if scheme == PRECOMPUTED:
            for rank in range(count):
                max_weight = max(max_weight, neighbors.weights[rank])
            for rank in range(count):
                weights[rank] = neighbors.weights[rank] / select_scale(max_weight)
                total += weights[rank]
        else:
            for rank in range(count):
                weights[rank] = compute_weight(scheme, distances[rank], min_distance, bandwidth)
                total += weights[rank]
        if not total > 0:
            for rank in range(count):
                weights[rank] = 1 if distances[rank] == min_distance else 0
        if self.has_sample_weight:
            self.apply_sample_weight(neighbors.indices, count, weights)

    cdef inline void apply_sample_weight(self, const int64_t* indices, Py_ssize_t count,
                                         double* weights) noexcept nogil:
        cdef double max_weight = 0
        cdef Py_ssize_t rank
        for rank in range(count):
            if is_out_of_range(indices[rank], self.sample_weight.shape[0]):
                self.set_row_index_error()
                return
            max_weight = max(max_weight, self.sample_weight[indices[rank]])
        cdef double scale = select_scale(max_weight)
        for rank in range(count):
            weights[rank] *= self.sample_weight[indices[rank]] / scale


def compute_weights(neighbors, scheme, bandwidth, sample_weight, int thread_count):
    """Return the weight of each entry of `neighbors`, multiplied by the `sample_weight` of its row.

    `scheme` is a key of WEIGHT_SCHEMES, or None to start from `neighbors.weights`. `bandwidth` is a number, or an
    array with one element per query, in which NaN selects the query's largest defined distance.
    """
    cdef WeightLoop loop = WeightLoop()
    loop.load_lists(neighbors, thread_count)
    if not loop.has_distances:
        raise ValueError("compute_weights needs neighbors.distances")
    if scheme is None and not loop.has_weights:
        raise ValueError("scheme=None needs neighbors.weights")
    loop.scheme = PRECOMPUTED if scheme is None else WEIGHT_SCHEMES[scheme]
    loop.has_bandwidths, loop.has_sample_weight = isinstance(bandwidth, np.ndarray), sample_weight is not None
    if loop.has_bandwidths:
        loop.bandwidths = bandwidth
        if loop.bandwidths.shape[0] != loop.list_count:
            raise ValueError(f"bandwidth must have one element per query, {loop.list_count}, got {len(bandwidth)}")
    else:
        loop.bandwidth = bandwidth or 0
    if loop.has_sample_weight:
        loop.sample_weight = sample_weight
        if loop.sample_weight.shape[0] > 0:
            loop.prefetch_address, loop.prefetch_stride = <size_t> &loop.sample_weight[0], sizeof(double)
    loop.output = weights = np.zeros(loop.indices.shape[0] * loop.indices.shape[1])
    loop.process_lists()
    return weights if loop.is_ragged else weights.reshape(loop.list_count, loop.max_list_length)
