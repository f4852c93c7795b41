"""Reduces one batch of neighbour lists to predictions.

A predictor combines the fitted state with the estimator's current parameters, and lives for one call. Its
methods accept the result of its own query, or of a search for more neighbours.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from knnfast._core import voting
from knnfast._core.arrays import Array, FloatArray, IndexArray
from knnfast._core.exceptions import warn_caller
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.sparse_input import to_sparse
from knnfast._core.voting import TieBreak, VoteLabels
from knnfast._preprocessing.targets import (
    ArrayOutput,
    ClassTargets,
    LabelTargets,
    MultilabelTargets,
    RegressionTargets,
    create_indicators,
)
from knnfast.estimators._queries import Query

# A method of a predictor, such as `lambda predictor, neighbors: predictor.predict(neighbors)`.
type Reducer[T] = Callable[[Any, NeighborLists], T]


class Predictor:
    query: Query

    def predict(self, neighbors: NeighborLists) -> ArrayOutput:
        raise NotImplementedError

    def prepare_for_prediction(self) -> None:
        """Declare that the neighbours of `query` are only reduced to predictions or probabilities."""

    def get_neighbors(self, neighbors: NeighborLists) -> NeighborLists:
        """Return the neighbours as `kneighbors` or `radius_neighbors` would."""
        k = self.query.rule.k
        return neighbors if k is None else neighbors.truncate(k)

    def get_votes(self, neighbors: NeighborLists) -> NeighborLists:
        """Return the neighbours with the total weight of each one's vote, for `explain`."""
        return self.query.compute_vote_weights(neighbors)

    def get_output_bytes(self, with_probabilities: bool) -> int:
        return self.query.training.targets.get_output_bytes(with_probabilities)


class RegressionPredictor(Predictor):
    def __init__(self, query: Query, aggregate: str) -> None:
        self.query, self.aggregate = query, aggregate

    def get_votes(self, neighbors: NeighborLists) -> NeighborLists:
        if neighbors.offsets is not None and not neighbors.get_counts().all():
            warn_caller("One or more samples have no neighbors within specified radius; predicting NaN.")
        return self.query.compute_vote_weights(neighbors)

    def predict(self, neighbors: NeighborLists) -> FloatArray:
        return self._compute_statistic(self.get_votes(neighbors), self.aggregate)

    def predict_with_std(self, neighbors: NeighborLists) -> tuple[FloatArray, FloatArray]:
        votes = self.get_votes(neighbors)
        return self._compute_statistic(votes, self.aggregate), self._compute_statistic(votes, "std")

    def _compute_statistic(self, votes: NeighborLists, statistic: str) -> FloatArray:
        targets: RegressionTargets = self.query.training.targets
        values = voting.aggregate_targets(votes, targets.values, statistic, self.query.n_jobs)
        return values.ravel() if targets.is_1d else values


class VotePredictor(Predictor):
    """A weighted plurality vote among classes, or a majority vote on each label."""

    def __init__(
        self,
        query: Query,
        vote_labels: list[VoteLabels],
        tie_break: TieBreak,
        thresholds: FloatArray | None = None,
    ) -> None:
        self.query, self.vote_labels, self.tie_break = query, vote_labels, tie_break
        self.thresholds = thresholds  # of the labels' probabilities, in place of the majority
        self.targets: LabelTargets = query.training.targets

    def prepare_for_prediction(self) -> None:
        # Counts are exact in any order, but a sum of class weights is not.
        if self.tie_break.method == "lowest" and self.vote_labels[0].class_weights is None:
            self.query.omit_unused_distances()

    def get_output_bytes(self, with_probabilities: bool) -> int:
        return super().get_output_bytes(with_probabilities or self.thresholds is not None)

    def predict_codes(self, neighbors: NeighborLists) -> list[IndexArray]:
        """Return the code of the predicted class of each query, for each output."""
        votes, n_jobs = self.query.compute_vote_weights(neighbors), self.query.n_jobs
        return [voting.select_classes(votes, labels, self.tie_break, n_jobs) for labels in self.vote_labels]

    def predict(self, neighbors: NeighborLists) -> ArrayOutput:
        targets = self.targets
        if isinstance(targets, ClassTargets):
            return targets.decode(self.predict_codes(neighbors))
        if self.thresholds is not None:
            return targets.decode(to_sparse(self.label_proba(neighbors) >= self.thresholds))
        votes, (labels,) = self.query.compute_vote_weights(neighbors), self.vote_labels
        # A predicted label has half of the vote, and all labels' shares sum to at most `max_labels_per_row`.
        # With class weights, any label of any neighbour can be predicted.
        factor = 2 if labels.class_weights is None else int(votes.get_counts().max(initial=0))
        max_count = min(targets.output_count, targets.max_labels_per_row * factor)
        codes, counts = voting.select_labels(votes, labels, self.tie_break, max_count, self.query.n_jobs)
        return targets.decode(create_indicators(codes, counts, targets.output_count))

    def predict_proba(self, neighbors: NeighborLists) -> ArrayOutput:
        probabilities = self._compute_probabilities(neighbors)
        if isinstance(self.targets, MultilabelTargets):
            by_label = probabilities[0].T
            return list(np.stack([1 - by_label, by_label], axis=-1))
        return probabilities[0] if self.targets.is_1d else probabilities

    def label_proba(self, neighbors: NeighborLists) -> FloatArray:
        if isinstance(self.targets, MultilabelTargets):
            return self._compute_probabilities(neighbors)[0]
        classes: Array = self.targets.classes[0]
        if not self.targets.is_1d or not set(classes.tolist()) <= {0, 1}:
            raise create_label_proba_error()
        return self.predict_proba(neighbors) @ (classes == 1)[:, None]  # y is a single label

    def get_votes(self, neighbors: NeighborLists) -> NeighborLists:
        votes, labels = self.query.compute_vote_weights(neighbors), self.vote_labels[0]
        if not self.targets.is_1d or labels.class_weights is None:
            return votes
        if labels.rest_weights is not None and len(labels.rest_weights) > 2:
            raise ValueError(
                'explain lists one vote, but multiclass="ovr" with class_weight="balanced" weights one for '
                'each class. Use predict_proba for their results, or fit with multiclass="vote".'
            )
        class_weights = labels.class_weights[labels.codes[votes.indices]]
        return votes._replace(
            weights=class_weights if votes.weights is None else class_weights * votes.weights
        )

    def _compute_probabilities(self, neighbors: NeighborLists) -> list[FloatArray]:
        votes = self.query.compute_vote_weights(neighbors)
        return [voting.compute_probabilities(votes, labels, self.query.n_jobs) for labels in self.vote_labels]


def create_label_proba_error() -> ValueError:
    return ValueError("label_proba needs a multilabel y, which is a 0/1 matrix or sets. Use predict_proba.")
