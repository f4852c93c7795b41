# Reduces the class scores of each list to probabilities, to their argmax, or to the labels with a majority.
# `sum_votes` returns the raw sums, for lists whose indices are already class codes.
#
# Uses: voting/{neighbor_lists,vote_counter}.pxi.

cdef enum TieBreak:
    LOWEST, NEAREST, RANDOM

TIE_BREAKS = {"lowest": LOWEST, "nearest": NEAREST, "random": RANDOM}

cdef enum:
    MAX_SHORT_LIST_LENGTH = 64


@cython.final
cdef class VoteSumLoop(NeighborListLoop):
    cdef double[:, ::1] output

    cdef void process_list(self, const NeighborList* neighbors, int thread) noexcept nogil:
        cdef Py_ssize_t rank
        cdef int64_t code
        cdef double weight
        for rank in range(neighbors.count):
            code, weight = neighbors.indices[rank], get_weight(neighbors.weights, rank)
            if is_out_of_range(code, self.output.shape[1]) or not isfinite(weight):
                self.set_error("a class code is out of range, or a weight is not finite")
                return
            self.output[neighbors.query_index, code] += weight


def sum_votes(votes, Py_ssize_t class_count, int thread_count):
    """Return the total weight of each class, shape (queries, classes). `votes.indices` are class codes."""
    cdef VoteSumLoop loop = VoteSumLoop()
    loop.load_lists(votes, thread_count)
    loop.output = totals = np.zeros((loop.list_count, class_count))
    loop.process_lists()
    return totals


@cython.final
cdef class ProbaReducer(VoteCounter):
    cdef double[:, ::1] output

    cdef void reduce_scores(self, const NeighborList* neighbors, const double* scores, const int32_t* classes,
                            int count) noexcept nogil:
        cdef double total = 0
        cdef int i
        if self.is_multilabel:  # each score is already a fraction
            total = 1
        else:
            for i in range(count):
                total += scores[classes[i]]
        for i in range(count):
            self.output[neighbors.query_index, classes[i]] = scores[classes[i]] / total


def compute_probabilities(votes, labels, int thread_count):
    """Return each class's fraction of the vote, or each label's against its absence, shape (queries, classes)."""
    cdef ProbaReducer loop = ProbaReducer()
    loop.load_votes(votes, labels, thread_count)
    loop.output = probabilities = np.zeros((loop.list_count, loop.class_count))
    loop.process_lists()
    return probabilities


cdef inline uint64_t combine_hash(uint64_t state, uint64_t value) noexcept nogil:
    """Mix `value` into `state` with one step of SplitMix64."""
    state = (state ^ value) + 0x9E3779B97F4A7C15ULL
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ULL
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBULL
    return state ^ (state >> 31)


cdef class TieBreakingReducer(VoteCounter):
    cdef TieBreak tie_break
    cdef uint64_t seed

    cdef int set_tie_break(self, tie_break, uint64_t seed) except -1:
        self.tie_break, self.seed = TIE_BREAKS[tie_break], seed
        if self.tie_break == RANDOM and not self.has_distances:
            raise ValueError('tie_break="random" needs neighbors.distances')
        return 0

    cdef uint64_t hash_list(self, const NeighborList* neighbors) noexcept nogil:
        """Return random bits that depend only on the seed and the list, not on the query's index in its batch."""
        cdef uint64_t state = self.seed, distance_bits = 0
        cdef Py_ssize_t rank
        for rank in range(neighbors.count):
            memcpy(&distance_bits, &neighbors.distances[rank], sizeof(distance_bits))
            state = combine_hash(combine_hash(state, neighbors.indices[rank]), distance_bits)
        return state


@cython.final
cdef class ArgmaxReducer(TieBreakingReducer):
    """Comparisons with the maximum score are unpredictable, so they produce bit masks instead of branches."""

    cdef int64_t[::1] output

    cdef void process_list(self, const NeighborList* neighbors, int thread) noexcept nogil:
        if (0 < neighbors.count <= MAX_SHORT_LIST_LENGTH and self.tie_break == LOWEST
                and not self.is_one_vs_rest and not self.has_class_weights):
            self.output[neighbors.query_index] = self.select_in_short_list(neighbors[0], thread)
        else:
            VoteCounter.process_list(self, neighbors, thread)

    cdef inline uint32_t select_in_short_list(self, NeighborList neighbors, int thread) noexcept nogil:
        """The fast path. It keeps no list of distinct classes, which would make each vote depend on the last."""
        cdef double* scores = self.scores + thread * self.thread_stride
        cdef uint32_t[MAX_SHORT_LIST_LENGTH] codes
        cdef uint32_t min_code = UINT32_MAX, max_code = 0, selected = UINT32_MAX
        cdef double max_score = 0
        cdef Py_ssize_t rank, count = neighbors.count
        for rank in range(count):
            if is_out_of_range(neighbors.indices[rank], self.codes.shape[0]):
                self.set_row_index_error()
                return 0
            codes[rank] = self.codes[neighbors.indices[rank]]
            min_code, max_code = min(min_code, codes[rank]), max(max_code, codes[rank])
        if is_out_of_range(max_code, self.class_count):
            self.set_code_error()
            return 0
        if min_code == max_code:
            return min_code
        for rank in range(count):
            scores[codes[rank]] += get_weight(neighbors.weights, rank)
            max_score = max(max_score, scores[codes[rank]])
        for rank in range(count):
            selected = min(selected, codes[rank] | -<uint32_t> (scores[codes[rank]] != max_score))
            scores[codes[rank]] = 0
        return selected

    cdef void reduce_scores(self, const NeighborList* neighbors, const double* scores, const int32_t* classes,
                            int count) noexcept nogil:
        cdef uint64_t list_hash = self.hash_list(neighbors) if self.tie_break == RANDOM else 0
        cdef uint64_t priority, min_key = UINT64_MAX  # a key is the priority in a tie, then the class code
        cdef double max_score = 0
        cdef int i
        for i in range(count):
            max_score = max(max_score, scores[classes[i]])
        for i in range(count):
            priority = classes[i] if self.tie_break == LOWEST else i
            if self.tie_break == RANDOM:
                priority = combine_hash(list_hash, priority) >> 32
            min_key = min(min_key, priority << 32 | classes[i] | -<uint64_t> (scores[classes[i]] != max_score))
        self.output[neighbors.query_index] = <int32_t> min_key if count else 0


def select_classes(votes, labels, tie_break, uint64_t seed, int thread_count):
    """Return the code of the class with the highest score for each query, or 0 if the query has no vote."""
    cdef ArgmaxReducer loop = ArgmaxReducer()
    loop.load_votes(votes, labels, thread_count)
    loop.set_tie_break(tie_break, seed)
    loop.output = codes = np.empty(loop.list_count, np.int64)
    loop.process_lists()
    return codes


@cython.final
cdef class MajorityReducer(TieBreakingReducer):
    cdef int32_t[:, ::1] output
    cdef int64_t[::1] output_counts

    cdef void reduce_scores(self, const NeighborList* neighbors, const double* scores, const int32_t* classes,
                            int count) noexcept nogil:
        cdef int i, label, selected_count = 0
        for i in range(count):
            if selected_count == self.output.shape[1]:
                break
            label = classes[i]
            if scores[label] > 0.5 or (scores[label] == 0.5 and self.is_selected_in_tie(neighbors, label)):
                self.output[neighbors.query_index, selected_count] = label
                selected_count += 1
        self.output_counts[neighbors.query_index] = selected_count

    cdef bint is_selected_in_tie(self, const NeighborList* neighbors, int label) noexcept nogil:
        cdef int64_t entry, nearest_row = neighbors.indices[0]
        if self.tie_break == RANDOM:
            return combine_hash(self.hash_list(neighbors), label) & 1
        if self.tie_break == NEAREST:
            for entry in range(self.code_offsets[nearest_row], self.code_offsets[nearest_row + 1]):
                if self.codes[entry] == label:
                    return True
        return False


def select_labels(votes, labels, tie_break, uint64_t seed, Py_ssize_t max_count, int thread_count):
    """Return the flat codes of the labels with a majority, and their count (<= `max_count`) for each query."""
    cdef MajorityReducer loop = MajorityReducer()
    loop.load_votes(votes, labels, thread_count)
    loop.set_tie_break(tie_break, seed)
    if not loop.is_multilabel:
        raise ValueError("select_labels needs labels.offsets")
    loop.output = codes = np.empty((loop.list_count, max_count), np.int32)
    loop.output_counts = counts = np.empty(loop.list_count, np.int64)
    loop.process_lists()
    width = counts.max(initial=0)
    return codes[:, :width][np.arange(width) < counts[:, None]], counts
