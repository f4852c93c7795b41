"""The inner loops of metric learning, over the pairs of a query and one of its neighbours.

`queries` has one row index for each query, and `neighbors` has shape (queries, k). A minibatch takes about a
millisecond, so the loops are serial, and their sums do not depend on the thread count. The caller guarantees
that the shapes agree and that the indices are in range.
"""

from libc.math cimport exp, fabs, isnan, pow
from libc.stdint cimport int64_t

import numpy as np


def compute_column_terms(
    const double[:, ::1] query_rows,
    const double[:, ::1] rows,
    const int64_t[::1] queries,
    const int64_t[:, ::1] neighbors,
    double power,
    const double[::1] caps,
    const double[::1] missing_terms,
):
    """Return |difference| ** power for each pair and column. The power 0 gives 1 for unequal values, else 0.

    Unless `caps` is None, a term is at most its column's cap, and a NaN becomes the column's missing term.
    """
    cdef Py_ssize_t k = neighbors.shape[1], column_count = rows.shape[1], pair, j
    result = np.empty((neighbors.shape[0] * k, column_count))
    cdef double[:, ::1] output = result
    cdef const double* first
    cdef const double* second
    cdef double* terms
    cdef bint has_caps = caps is not None
    with nogil:
        for pair in range(output.shape[0]):
            first, second = &query_rows[queries[pair // k], 0], &rows[neighbors[pair // k, pair % k], 0]
            terms = &output[pair, 0]
            if power == 2:
                for j in range(column_count):
                    terms[j] = (first[j] - second[j]) * (first[j] - second[j])
            elif power == 1:
                for j in range(column_count):
                    terms[j] = fabs(first[j] - second[j])
            elif power == 0:
                for j in range(column_count):
                    terms[j] = first[j] != second[j]
            else:
                for j in range(column_count):
                    terms[j] = pow(fabs(first[j] - second[j]), power)
            if has_caps:
                for j in range(column_count):
                    terms[j] = missing_terms[j] if isnan(terms[j]) else min(terms[j], caps[j])
    return result


def compute_squared_distances(const double[:, ::1] rows, const int64_t[::1] queries, const int64_t[:, ::1] neighbors):
    """Return the squared Euclidean distance of each pair, in the shape of `neighbors`."""
    result = np.empty((neighbors.shape[0], neighbors.shape[1]))
    cdef double[:, ::1] distances = result
    cdef Py_ssize_t i, rank, j
    cdef const double* first
    cdef const double* second
    cdef double total
    with nogil:
        for i in range(neighbors.shape[0]):
            for rank in range(neighbors.shape[1]):
                first, second, total = &rows[queries[i], 0], &rows[neighbors[i, rank], 0], 0
                for j in range(rows.shape[1]):
                    total += (first[j] - second[j]) * (first[j] - second[j])
                distances[i, rank] = total
    return result


def compute_row_gradients(
    const double[:, ::1] rows,
    const int64_t[::1] queries,
    const int64_t[:, ::1] neighbors,
    const double[:, ::1] distance_gradients,
):
    """Propagate a gradient back through `compute_squared_distances`. The result has the shape of `rows`."""
    result = np.zeros((rows.shape[0], rows.shape[1]))
    cdef double[:, ::1] gradients = result
    cdef Py_ssize_t column_count = rows.shape[1], i, rank, j
    cdef int64_t first, second
    cdef const double* query
    cdef const double* neighbor
    cdef double* query_gradient
    cdef double* neighbor_gradient
    cdef double factor, term
    with nogil:
        for i in range(neighbors.shape[0]):
            for rank in range(neighbors.shape[1]):
                first, second, factor = queries[i], neighbors[i, rank], 2 * distance_gradients[i, rank]
                query, neighbor = &rows[first, 0], &rows[second, 0]
                query_gradient, neighbor_gradient = &gradients[first, 0], &gradients[second, 0]
                for j in range(column_count):
                    term = factor * (query[j] - neighbor[j])
                    query_gradient[j] += term
                    neighbor_gradient[j] -= term
    return result


cdef struct TargetMatrix:  # in CSR format
    const double* values
    const int64_t* columns
    const int64_t* offsets


cdef inline void add_target(TargetMatrix targets, int64_t row, double factor, double* vector) noexcept nogil:
    cdef int64_t entry
    for entry in range(targets.offsets[row], targets.offsets[row + 1]):
        vector[targets.columns[entry]] += factor * targets.values[entry]


cdef inline double multiply_target(TargetMatrix targets, int64_t row, const double* vector) noexcept nogil:
    cdef int64_t entry
    cdef double total = 0
    for entry in range(targets.offsets[row], targets.offsets[row + 1]):
        total += targets.values[entry] * vector[targets.columns[entry]]
    return total


cdef inline double pop_squared_norm(TargetMatrix targets, int64_t row, double* vector) noexcept nogil:
    """Return the sum of squares of `vector` over the row's columns, and set those elements to 0."""
    cdef int64_t entry
    cdef double total = 0
    for entry in range(targets.offsets[row], targets.offsets[row + 1]):
        total += vector[targets.columns[entry]] * vector[targets.columns[entry]]
        vector[targets.columns[entry]] = 0
    return total


def compute_prediction_losses(
    const double[:, ::1] distances,
    double sharpness,
    const int64_t[::1] queries,
    const int64_t[:, ::1] neighbors,
    const double[::1] target_values,
    const int64_t[::1] target_columns,
    const int64_t[::1] target_offsets,
    Py_ssize_t output_count,
):
    """Return each query's loss, its gradient by the distances, and the sum of the gradients by log(sharpness).

    The loss is the squared error of the neighbours' mean target, with the weights
    softmax(-sharpness * distance / the query's mean distance). The targets are the rows of a CSR matrix.
    """
    cdef Py_ssize_t query_count = distances.shape[0], k = distances.shape[1], i, rank
    loss_array, gradient_array = np.empty(query_count), np.empty((query_count, k))
    cdef double[::1] losses = loss_array, weights = np.empty(k), residual = np.zeros(output_count)
    cdef double[:, ::1] gradients = gradient_array
    cdef TargetMatrix targets = TargetMatrix(&target_values[0], &target_columns[0], &target_offsets[0])
    cdef double distance_sum, nearest, factor, total, normalizer, mean_product, logit_product, sharpness_gradient = 0
    with nogil:
        for i in range(query_count):
            distance_sum, nearest, total = 0, distances[i, 0], 0
            for rank in range(k):
                distance_sum += distances[i, rank]
                nearest = min(nearest, distances[i, rank])
            factor = sharpness * k / distance_sum if distance_sum > 1e-200 else 0
            for rank in range(k):
                weights[rank] = exp(factor * (nearest - distances[i, rank]))
                total += weights[rank]

            normalizer = 1 / total
            add_target(targets, queries[i], -1, &residual[0])
            for rank in range(k):
                weights[rank] *= normalizer
                add_target(targets, neighbors[i, rank], weights[rank], &residual[0])

            # `gradients` holds the gradient by the weights, then by the logits, and last by the distances.
            mean_product, logit_product = 0, 0
            for rank in range(k):
                gradients[i, rank] = 2 * multiply_target(targets, neighbors[i, rank], &residual[0])
                mean_product += weights[rank] * gradients[i, rank]
            for rank in range(k):
                gradients[i, rank] = weights[rank] * (gradients[i, rank] - mean_product)
                logit_product -= gradients[i, rank] * factor * distances[i, rank]
            sharpness_gradient += logit_product
            logit_product /= sharpness * k
            for rank in range(k):
                gradients[i, rank] = -factor * (gradients[i, rank] + logit_product)

            losses[i] = pop_squared_norm(targets, queries[i], &residual[0])
            for rank in range(k):
                losses[i] += pop_squared_norm(targets, neighbors[i, rank], &residual[0])
    return loss_array, gradient_array, sharpness_gradient
