# Counts the weighted votes of a list for classes, or for the labels of a multilabel target.
#
# Each thread has a sparse accumulator: a zeroed score for every class, and a list of the classes that received a
# vote. Only those are read and reset, so the cost of a list does not depend on the number of classes.
#
# Uses: voting/{neighbor_lists,weights}.pxi.

# Up to this many codes stay in the cache, where prefetching only adds instructions.
cdef Py_ssize_t MAX_CACHED_CODES = 65536


cdef class VoteCounter(NeighborListLoop):
    # The fields of knnfast._core.voting.VoteLabels.
    cdef const int32_t[::1] codes
    cdef Py_ssize_t class_count
    cdef const int64_t[::1] code_offsets
    cdef const double[::1] class_weights, rest_weights
    cdef bint is_multilabel, has_class_weights, is_one_vs_rest
    # Indexed [thread * thread_stride + i]. Two memoryviews would add over a microsecond to a one-row prediction.
    cdef double* scores
    cdef int32_t* voted_classes
    cdef Py_ssize_t thread_stride

    def __dealloc__(self):
        free(self.scores)
        free(self.voted_classes)

    cdef void reduce_scores(self, const NeighborList* neighbors, const double* scores, const int32_t* classes,
                            int count) noexcept nogil:
        """Write a list's result. Subclasses override this.

        `classes` contains the `count` classes that received a vote, in the order of their nearest neighbours.
        """

    cdef int load_votes(self, votes, labels, int thread_count) except -1:
        self.load_lists(votes, thread_count)
        self.codes, self.class_count, offsets, class_weights, rest_weights = labels
        if not 0 <= self.class_count <= INT32_MAX:
            raise ValueError(f"labels.class_count must be from 0 to {INT32_MAX}, got {self.class_count}")
        self.is_multilabel, self.has_class_weights = offsets is not None, class_weights is not None
        self.is_one_vs_rest = self.is_multilabel or rest_weights is not None
        if self.has_class_weights:
            self.class_weights = self.load_class_values(class_weights, "class_weights")
            if self.is_one_vs_rest:
                self.rest_weights = self.load_class_values(rest_weights, "rest_weights")
        if self.is_multilabel:
            self.code_offsets = offsets
            if self.code_offsets.shape[0] == 0:
                raise ValueError("labels.offsets must not be empty")
            self.prefetch_address, self.prefetch_stride = <size_t> &self.code_offsets[0], sizeof(int64_t)
        elif self.codes.shape[0] > MAX_CACHED_CODES:
            self.prefetch_address, self.prefetch_stride = <size_t> &self.codes[0], sizeof(int32_t)
        self.thread_stride = self.class_count + THREAD_PADDING
        self.scores = <double*> calloc(thread_count * self.thread_stride, sizeof(double))
        self.voted_classes = <int32_t*> calloc(thread_count * self.thread_stride, sizeof(int32_t))
        if self.scores == NULL or self.voted_classes == NULL:
            raise MemoryError(f"knnfast could not allocate the scores of {self.class_count} classes")
        return 0

    cdef const double[::1] load_class_values(self, const double[::1] values, str name):
        if values is None or values.shape[0] != self.class_count:
            raise ValueError(f"labels.{name} must have one element per class, {self.class_count}")
        return values

    cdef void process_list(self, const NeighborList* neighbors, int thread) noexcept nogil:
        cdef double* scores = self.scores + thread * self.thread_stride
        cdef int32_t* classes = self.voted_classes + thread * self.thread_stride
        cdef double total_weight = 0
        cdef int i, count
        if not self.is_multilabel:
            count = self.accumulate_votes(neighbors, scores, classes, &total_weight, False)
        elif self.check_code_offsets(neighbors):
            count = self.accumulate_votes(neighbors, scores, classes, &total_weight, True)
        else:
            return
        if self.is_one_vs_rest:
            self.score_one_vs_rest(scores, classes, count, total_weight)
        if self.has_class_weights and not self.is_multilabel:
            self.apply_class_weights(scores, classes, count)
        self.reduce_scores(neighbors, scores, classes, count)
        for i in range(count):
            scores[classes[i]] = 0

    cdef inline bint check_code_offsets(self, const NeighborList* neighbors) noexcept nogil:
        """Return True if the labels of every neighbour lie within `codes`. Also prefetch them."""
        cdef Py_ssize_t rank
        cdef int64_t row, start, stop
        for rank in range(neighbors.count):
            row = neighbors.indices[rank]
            if is_out_of_range(row, self.code_offsets.shape[0] - 1):
                self.set_row_index_error()
                return False
            start, stop = self.code_offsets[row], self.code_offsets[row + 1]
            if not <uint64_t> start <= <uint64_t> stop <= <uint64_t> self.codes.shape[0]:
                self.set_error("labels.offsets must be non-decreasing, from 0 to len(labels.codes)")
                return False
            with cython.boundscheck(False):  # the last row may have no labels
                prefetch(&self.codes[start])
        return True

    cdef inline int accumulate_votes(self, const NeighborList* neighbors, double* scores, int32_t* classes,
                                     double* total_weight, bint is_multilabel) noexcept nogil:
        """Add each weight to the scores of its row's classes, and set `total_weight`. Return the count of `classes`."""
        cdef Py_ssize_t rank, entry, code_count = self.codes.shape[0], class_count = self.class_count
        cdef int64_t row, start, stop
        cdef double weight, weight_sum = 0
        cdef int code, count = 0
        indices, weights = neighbors.indices, neighbors.weights
        for rank in range(neighbors.count):
            row, weight = indices[rank], get_weight(weights, rank)
            if weight <= 0:
                if weight < 0:  # a score could return to 0, and its class would be listed twice
                    self.set_error("neighbors.weights contains a negative weight")
                continue
            if is_multilabel:
                start, stop = self.code_offsets[row], self.code_offsets[row + 1]
            elif is_out_of_range(row, code_count):
                self.set_row_index_error()
                continue
            else:
                start, stop = row, row + 1
            weight_sum += weight
            for entry in range(start, stop):
                code = self.codes[entry]
                if is_out_of_range(code, class_count):
                    self.set_code_error()
                    continue
                classes[count] = code
                count += scores[code] == 0  # branch-free append
                scores[code] += weight
        total_weight[0] = weight_sum
        return count

    cdef inline void set_code_error(self) noexcept nogil:
        self.set_error("labels.codes contains a code that is negative or not below labels.class_count")

    cdef inline void score_one_vs_rest(self, double* scores, const int32_t* classes, int count,
                                       double total_weight) noexcept nogil:
        """Replace each score with the class's fraction of a binary vote against all other classes."""
        cdef double positive = 0, negative = 0
        cdef int i, code
        for i in range(count):
            code = classes[i]
            if self.has_class_weights:
                positive = scores[code] * self.class_weights[code]
                negative = (total_weight - scores[code]) * self.rest_weights[code]
            if not self.has_class_weights or positive + negative == 0:
                positive, negative = scores[code], total_weight - scores[code]
            scores[code] = 0.5 if is_tied(positive, negative) else positive / (positive + negative)

    cdef inline void apply_class_weights(self, double* scores, const int32_t* classes, int count) noexcept nogil:
        """Class weights such as 1/3 are rounded, so a score within rounding error of the maximum is set to it.

        The scores are unchanged if every weighted score is 0.
        """
        cdef double score, max_score = 0
        cdef int i
        for i in range(count):
            max_score = max(max_score, self.get_weighted_score(scores, classes[i]))
        if max_score > 0:
            for i in range(count):
                score = self.get_weighted_score(scores, classes[i])
                scores[classes[i]] = max_score if is_tied(score, max_score) else score

    cdef inline double get_weighted_score(self, const double* scores, int code) noexcept nogil:
        """A one-vs-rest score already includes its class weight."""
        return scores[code] if self.is_one_vs_rest else scores[code] * self.class_weights[code]
