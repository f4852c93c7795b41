# The weighted mean, standard deviation and median of the neighbours' targets.
#
# Uses: voting/{neighbor_lists,weights}.pxi.

cdef enum:
    MAX_INSERTION_SORT_SIZE = 64


cdef struct WeightedValue:
    double value, weight

# A statistic of one or more samples with positive weights. It may reorder them.
ctypedef double (*Statistic)(WeightedValue* samples, Py_ssize_t count, double total_weight) noexcept nogil


cdef double compute_mean(WeightedValue* samples, Py_ssize_t count, double total_weight) noexcept nogil:
    cdef double weighted_sum = 0, mean = 0
    cdef Py_ssize_t i
    for i in range(count):
        weighted_sum += samples[i].weight * samples[i].value
    if isfinite(weighted_sum):
        return weighted_sum / total_weight
    for i in range(count):  # normalizing the weights first avoids the overflow
        mean += samples[i].weight / total_weight * samples[i].value
    return mean


cdef double compute_std(WeightedValue* samples, Py_ssize_t count, double total_weight) noexcept nogil:
    """Deviations are divided by the largest one, so that their squares neither overflow nor underflow."""
    cdef double deviation, max_deviation = 0, square_sum = 0, mean = compute_mean(samples, count, total_weight)
    cdef Py_ssize_t i
    for i in range(count):
        max_deviation = max(max_deviation, fabs(samples[i].value - mean))
    if max_deviation == 0:
        return 0
    for i in range(count):
        deviation = (samples[i].value - mean) / max_deviation
        square_sum += samples[i].weight * deviation * deviation
    return max_deviation * sqrt(square_sum / total_weight)


cdef double compute_median(WeightedValue* samples, Py_ssize_t count, double total_weight) noexcept nogil:
    """If the weight is split evenly between two values, return their midpoint, as np.median does."""
    cdef double cumulative_weight = 0
    cdef Py_ssize_t i
    sort_by_value(samples, count)
    for i in range(count - 1):
        cumulative_weight += samples[i].weight
        if is_tied(cumulative_weight, total_weight - cumulative_weight):
            return 0.5 * samples[i].value + 0.5 * samples[i + 1].value
        if cumulative_weight > total_weight - cumulative_weight:
            return samples[i].value
    return samples[count - 1].value


cdef void sort_by_value(WeightedValue* samples, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef WeightedValue sample
    if count > MAX_INSERTION_SORT_SIZE:
        qsort(samples, count, sizeof(WeightedValue), compare_values)
        return
    for i in range(1, count):
        sample, j = samples[i], i
        while j > 0 and samples[j - 1].value > sample.value:
            samples[j] = samples[j - 1]
            j -= 1
        samples[j] = sample


cdef int compare_values(const void* left, const void* right) noexcept nogil:
    cdef double left_value = (<const WeightedValue*> left).value, right_value = (<const WeightedValue*> right).value
    return (left_value > right_value) - (left_value < right_value)


@cython.final
cdef class AggregationLoop(NeighborListLoop):
    cdef Statistic statistic
    cdef const double* targets  # C-contiguous
    cdef Py_ssize_t row_count, column_count
    cdef double[:, ::1] samples  # by thread: a WeightedValue for each neighbour
    cdef double[:, ::1] output

    cdef void process_list(self, const NeighborList* neighbors, int thread) noexcept nogil:
        cdef WeightedValue* samples = <WeightedValue*> &self.samples[thread, 0]
        cdef Py_ssize_t column, rank, count, row_count = self.row_count, column_count = self.column_count
        cdef double weight, total_weight
        cdef int64_t row
        indices, weights, targets = neighbors.indices, neighbors.weights, self.targets
        for column in range(column_count):
            count, total_weight = 0, 0
            for rank in range(neighbors.count):
                row, weight = indices[rank], get_weight(weights, rank)
                if is_out_of_range(row, row_count):
                    self.set_row_index_error()
                    return
                samples[count] = WeightedValue(targets[row * column_count + column], weight)
                count += weight > 0  # branch-free append
                total_weight += weight
            self.output[neighbors.query_index, column] = self.statistic(samples, count, total_weight) if count else NAN


def aggregate_targets(votes, const double[:, ::1] targets not None, statistic, int thread_count):
    """Return the weighted "mean", "median" or "std" of the neighbours' `targets`, shape (queries, outputs).

    `targets` has shape (rows, outputs). The result is NaN for a query with no vote.
    """
    cdef AggregationLoop loop = AggregationLoop()
    loop.load_lists(votes, thread_count)
    if statistic == "mean":
        loop.statistic = compute_mean
    elif statistic == "median":
        loop.statistic = compute_median
    elif statistic == "std":
        loop.statistic = compute_std
    else:
        raise ValueError(f'statistic must be "mean", "median" or "std", got {statistic!r}')
    loop.row_count, loop.column_count = targets.shape[0], targets.shape[1]
    if loop.row_count > 0 and loop.column_count > 0:
        loop.targets = &targets[0, 0]
        loop.prefetch_address, loop.prefetch_stride = <size_t> loop.targets, targets.strides[0]
    loop.samples = np.empty((thread_count, 2 * loop.max_list_length + THREAD_PADDING))
    loop.output = statistics = np.empty((loop.list_count, loop.column_count))
    loop.process_lists()
    return statistics
