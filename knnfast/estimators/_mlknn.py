"""The ML-kNN rule (Zhang and Zhou 2007): a label's posterior, given how many of the k neighbours have it."""

import dataclasses
from typing import Self

import numpy as np
from scipy import sparse

from knnfast._core.arrays import Array, CsrMatrix, FloatArray
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.serialization import State
from knnfast._core.voting import VoteRule
from knnfast._preprocessing.targets import (
    ArrayOutput,
    ClassTargets,
    LabelTargets,
    MultilabelTargets,
    create_indicators,
)
from knnfast.estimators._batches import run_query
from knnfast.estimators._predictors import Predictor
from knnfast.estimators._queries import NearestQuery
from knnfast.estimators._training_set import NeighborsState, TrainingSet


@dataclasses.dataclass(frozen=True, eq=False)
class MLkNNState(NeighborsState[LabelTargets]):
    indicators: CsrMatrix  # the int32 label matrix, shape (rows, labels)
    posteriors: FloatArray  # shape (labels, k + 1)

    @classmethod
    def fit(
        cls,
        training: TrainingSet[LabelTargets],
        k: int,
        smoothing: float,
        n_jobs: int | None,
        progress_title: str | None,
    ) -> Self:
        row_count, indicators = training.rows.row_count, _to_indicators(training.targets)
        if row_count == 1:
            raise ValueError(
                "MLkNN is fitted to each row's neighbours, but X has 1 sample. Fit on more rows."
            )
        query = NearestQuery(training, VoteRule(min(k, row_count - 1)), n_jobs)
        counts = run_query(
            query,
            range(row_count),
            lambda neighbors: _count_labels(neighbors, indicators),
            lambda: _get_count_bytes(query, indicators),
            progress_title,
        )
        positive_counts = indicators.sum(axis=0)
        positive_histograms = _compute_histograms(counts * indicators, positive_counts, k)
        negative_histograms = _compute_histograms(counts, row_count, k) - positive_histograms

        def compute_joint(class_counts: Array, histograms: Array) -> FloatArray:
            """Return the smoothed prior times the likelihood, up to a common factor."""
            return (
                (smoothing + class_counts) * (smoothing + histograms) / (smoothing * (k + 1) + class_counts)
            )

        positive = compute_joint(positive_counts[:, None], positive_histograms)
        negative = compute_joint(row_count - positive_counts[:, None], negative_histograms)
        return cls(training, indicators, positive / (positive + negative))

    def to_dict(self) -> State:
        return super().to_dict() | {"posteriors": self.posteriors}

    @classmethod
    def from_dict(cls, state: State) -> Self:
        training: TrainingSet[LabelTargets] = TrainingSet.from_dict(state["training"])
        return cls(training, _to_indicators(training.targets), state["posteriors"])


class MLkNNPredictor(Predictor):
    query: NearestQuery

    def __init__(self, query: NearestQuery, state: MLkNNState) -> None:
        self.query, self.state = query, state

    def predict(self, neighbors: NeighborLists) -> ArrayOutput:
        targets = self.state.training.targets
        if isinstance(targets, ClassTargets):
            return targets.decode([self.predict_proba(neighbors).argmax(axis=1)])
        # Start from the labels that are predicted at a count of 0, and flip those that their counts change.
        counts, posteriors = self._look_up_posteriors(neighbors)
        is_default = self.state.posteriors[:, 0] > 0.5
        counts.data = (posteriors > 0.5) != is_default[counts.indices]
        defaults = sparse.csr_array(is_default[None])[np.zeros(counts.shape[0], int)]
        return targets.decode(sparse.csr_array(defaults != counts))

    def predict_proba(self, neighbors: NeighborLists) -> FloatArray:
        counts, posteriors = self._look_up_posteriors(neighbors)
        probabilities = np.tile(self.state.posteriors[:, 0], (counts.shape[0], 1))
        probabilities[counts.tocoo().row, counts.indices] = posteriors
        if self.state.training.targets.is_1d:
            return probabilities / probabilities.sum(axis=1, keepdims=True)
        return probabilities

    def get_output_bytes(self, with_probabilities: bool) -> int:
        targets = self.state.training.targets
        probability_bytes = 16 * len(self.state.posteriors) if targets.is_1d else 0
        count_bytes = _get_count_bytes(self.query, self.state.indicators)
        return targets.get_output_bytes(with_probabilities) + count_bytes + probability_bytes

    def _look_up_posteriors(self, neighbors: NeighborLists) -> tuple[CsrMatrix, FloatArray]:
        """Return the label counts, and the posterior for each stored count."""
        if self.query.k + 1 != self.state.posteriors.shape[1]:
            raise ValueError("n_neighbors has changed since the posteriors were fitted: call fit again.")
        counts = _count_labels(self.query.compute_vote_weights(neighbors), self.state.indicators)
        return counts, self.state.posteriors[counts.indices, counts.data]


def _to_indicators(targets: LabelTargets) -> CsrMatrix:
    if isinstance(targets, MultilabelTargets):
        return targets.matrix.astype(np.int32)
    if not targets.is_1d:
        raise ValueError("MLkNN needs a y of 0 and 1. For other outputs, use KNeighborsClassifier.")
    return create_indicators(targets.codes[0], np.ones(len(targets)), len(targets.classes[0])).astype(
        np.int32
    )


def _count_labels(neighbors: NeighborLists, indicators: CsrMatrix) -> CsrMatrix:
    """Return how many of each query's neighbours have each label, shape (queries, labels)."""
    is_defined = ~np.isnan(neighbors.distances)
    return (
        create_indicators(neighbors.indices[is_defined], is_defined.sum(axis=1), indicators.shape[0])
        @ indicators
    )


def _get_count_bytes(query: NearestQuery, indicators: CsrMatrix) -> int:
    return query.get_bytes_per_query() * (indicators.nnz // indicators.shape[0])


def _compute_histograms(counts: CsrMatrix, row_counts: int | Array, k: int) -> Array:
    """Return shape (labels, k + 1): in how many of a label's `row_counts` rows its count is 0, 1, ..., k."""
    bins = counts.indices.astype(np.int64) * (k + 1) + counts.data
    histograms = np.bincount(bins, minlength=counts.shape[1] * (k + 1)).reshape(-1, k + 1)
    histograms[:, 0] = row_counts - histograms[:, 1:].sum(axis=1)
    return histograms
