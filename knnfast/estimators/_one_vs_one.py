"""One-vs-one classification from a single search of each class.

Each pair of classes votes among its own k nearest rows, which are among the k nearest of the two classes.
"""

import numpy as np

from knnfast._core import voting
from knnfast._core.arrays import Array, FloatArray, IndexArray
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.voting import TieBreak, VoteLabels
from knnfast._preprocessing.targets import ClassTargets, LabelTargets
from knnfast.estimators._predictors import VotePredictor, create_label_proba_error
from knnfast.estimators._queries import PartitionedQuery
from knnfast.estimators._training_rows import merge_partitions


def get_class_codes(targets: LabelTargets) -> Array:
    """Return the class of each row, which is the key of its partition."""
    if not (isinstance(targets, ClassTargets) and targets.is_1d):
        raise ValueError('multiclass="ovo" needs one column of classes in y. Use multiclass="vote".')
    return targets.codes[0]


class OneVsOnePredictor(VotePredictor):
    """Its neighbour lists have shape (classes that have rows, queries, k)."""

    query: PartitionedQuery

    def __init__(
        self,
        query: PartitionedQuery,
        vote_labels: list[VoteLabels],
        tie_break: TieBreak,
        partition_classes: IndexArray,
    ) -> None:
        """`partition_classes` has the class code of each partition."""
        super().__init__(query, vote_labels, tie_break)
        self.partition_classes = partition_classes

    def predict_codes(self, neighbors: NeighborLists) -> list[IndexArray]:
        scores = self._score_classes(neighbors)
        if self.tie_break.method == "lowest":
            return [self.partition_classes[scores.argmax(axis=1)]]
        # Each class casts one vote, with its score as the weight, at the position of its nearest row.
        nearest_distances = neighbors.distances[:, :, 0].T
        order = np.lexsort((neighbors.indices[:, :, 0].T, nearest_distances))
        distances, weights = (
            np.take_along_axis(values, order, 1) for values in (nearest_distances, scores + 1)
        )
        votes, labels = (
            NeighborLists(distances, order, None, weights),
            _create_identity_labels(scores.shape[1]),
        )
        return [
            self.partition_classes[voting.select_classes(votes, labels, self.tie_break, self.query.n_jobs)]
        ]

    def decision_function(self, neighbors: NeighborLists) -> FloatArray:
        class_count = self.vote_labels[0].class_count
        scores = np.full((neighbors.indices.shape[1], class_count), -1.0)  # a class without rows is last
        scores[:, self.partition_classes] = self._score_classes(neighbors)
        if class_count != 2:
            return scores
        # The second class scores below 1/3 if it loses. scikit-learn expects a negative score then.
        return np.where(scores[:, 1] > 0.5, scores[:, 1], scores[:, 1] - 0.5)

    def label_proba(self, neighbors: NeighborLists) -> FloatArray:
        raise create_label_proba_error()

    def get_neighbors(self, neighbors: NeighborLists) -> NeighborLists:
        return super().get_neighbors(merge_partitions(neighbors, self.query.n_jobs))

    def get_votes(self, neighbors: NeighborLists) -> NeighborLists:
        if len(self.partition_classes) > 2:
            raise ValueError(
                'explain lists one vote, but multiclass="ovo" has one for each pair of classes. '
                'Use decision_function for the pairwise results, or fit with multiclass="vote".'
            )
        return super().get_votes(merge_partitions(neighbors, self.query.n_jobs))

    def _score_classes(self, neighbors: NeighborLists) -> FloatArray:
        """Return shape (queries, partitions): the pairs that each class won, plus under 1/3 for its margins.

        The margins are summed in the order of scikit-learn's OneVsOneClassifier, since rounding breaks ties.
        """
        class_count, query_count, search_k = neighbors.indices.shape
        self.query.check_distances_defined(np.fmin.reduce(neighbors.distances[:, :, :1]))
        n_jobs, class_weights = self.query.n_jobs, self.vote_labels[0].class_weights
        # Within a pair, the overall balanced weights have the same ratio as the pair's own.
        class_weights = None if class_weights is None else class_weights[self.partition_classes]
        labels = _create_identity_labels(class_count)._replace(class_weights=class_weights)
        wins, margins = np.zeros((2, class_count, query_count))
        # The buffers are reused, since allocating them costs more than the merge that fills them.
        shape = (class_count - 1) * query_count, search_k
        buffers = np.empty(shape), np.empty(shape, np.int64), np.empty(shape, np.int64)
        for first in range(class_count - 1):
            # Class `first` is paired with each later class. `sides` is 0 for its rows and 1 for the other's.
            distances, indices, sides = (buffer[first * query_count :] for buffer in buffers)
            voting.merge_class_pairs(
                neighbors.distances[first:], neighbors.indices[first:], (distances, indices, sides), n_jobs
            )
            votes = self.query.rule.compute_vote_weights(
                NeighborLists(distances, indices), self.query.training.weights, n_jobs
            )
            votes = votes._replace(indices=sides[:, : votes.indices.shape[1]])
            totals = voting.sum_votes(votes, 2, n_jobs).T.reshape(2, class_count - 1 - first, query_count)
            first_totals, second_totals = totals
            if class_weights is not None:
                first_totals *= class_weights[first]
                second_totals *= class_weights[first + 1 :, None]
            second_shares = second_totals / np.maximum(first_totals + second_totals, np.finfo(float).tiny)
            if self.tie_break.method == "lowest" and class_weights is None:
                second_wins = second_totals > first_totals
            elif class_weights is None:
                second_wins = (
                    voting.select_classes(votes, _create_identity_labels(2), self.tie_break, n_jobs) == 1
                )
            else:  # the kernel recognizes a tie despite the rounding of the class weights
                class_offsets = np.arange(1, class_count - first).repeat(query_count)[:, None]
                class_votes = votes._replace(indices=first + votes.indices * class_offsets)
                second_wins = voting.select_classes(class_votes, labels, self.tie_break, n_jobs) != first
            second_wins = second_wins.reshape(second_shares.shape)
            wins[first] += len(second_wins) - second_wins.sum(axis=0)
            wins[first + 1 :] += second_wins
            margins[first + 1 :] += second_shares
            for share in second_shares:
                margins[first] -= share
        return (wins + margins / (3 * (np.abs(margins) + 1))).T


def _create_identity_labels(class_count: int) -> VoteLabels:
    """Return labels for votes whose indices are class codes."""
    return VoteLabels(np.arange(class_count, dtype=np.int32), class_count)
