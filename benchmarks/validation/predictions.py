"""Validators of votes, averages and centroid classifiers."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
lazy from scipy import sparse, stats
lazy from scipy.spatial import KDTree
lazy from scipy.spatial.distance import cdist
lazy from sklearn.neighbors import kneighbors_graph

from benchmarks.datasets import Dataset
from benchmarks.validation.distances import DistanceFunction, iter_euclidean_distances
from benchmarks.validation.outputs import (
    RELATIVE_TOLERANCE,
    Validator,
    create_choice_validator,
    create_value_validator,
)
from benchmarks.validation.searches import find_nearest


@dataclass(frozen=True)
class ReferenceModel:
    """A neighbour model that predicts one query at a time from its distances to all training rows.

    Every `create_*_validators` method is a `ValidatorFactory`.
    """

    k: int = 5
    weights: str = "uniform"
    radius: float | None = None
    is_balanced: bool = False
    iter_distances: DistanceFunction = iter_euclidean_distances

    def find_neighbors(self, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the weights of one query's neighbours."""
        indices = np.flatnonzero(distances <= self.radius) if self.radius else find_nearest(distances, self.k)
        if self.weights == "gaussian":
            bandwidth = np.partition(distances, self.k)[self.k]
            return indices, np.exp(-0.5 * (distances[indices] / bandwidth) ** 2)
        return indices, compute_weights(distances[indices], self.weights)

    def _iter_class_totals(self, dataset: Dataset, query_indices: np.ndarray) -> Iterator[np.ndarray]:
        _, codes, class_sizes = np.unique(np.asarray(dataset.y), return_inverse=True, return_counts=True)
        for distances in self.iter_distances(dataset, query_indices):
            indices, weights = self.find_neighbors(distances)
            totals = np.bincount(codes[indices], weights, len(class_sizes))
            yield totals / class_sizes if self.is_balanced else totals

    def create_class_validators(self, dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
        """Expect the lowest class among those with most votes, also for a query that has no neighbour."""
        classes = np.unique(np.asarray(dataset.y))
        for totals in self._iter_class_totals(dataset, query_indices):
            yield create_value_validator(values=classes[totals.argmax()])

    def create_proba_validators(self, dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
        for totals in self._iter_class_totals(dataset, query_indices):
            yield create_value_validator(values=totals / totals.sum())

    def create_mean_validators(self, dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
        y = np.asarray(dataset.y, float)
        for distances in self.iter_distances(dataset, query_indices):
            indices, weights = self.find_neighbors(distances)
            mean = np.average(y[indices], weights=weights) if len(indices) else np.nan
            yield create_value_validator(values=mean)

    def create_explanation_validators(
        self, dataset: Dataset, query_indices: np.ndarray
    ) -> Iterator[Validator]:
        for distances in self.iter_distances(dataset, query_indices):
            indices, weights = self.find_neighbors(distances)
            yield create_value_validator(
                rank=1 + np.arange(len(indices)),
                row=indices,
                distance=distances[indices],
                target=np.asarray(dataset.y)[indices],
                share=weights / weights.sum(),
            )

    def create_one_vs_one_validators(
        self, dataset: Dataset, query_indices: np.ndarray
    ) -> Iterator[Validator]:
        """Score as `OneVsOneClassifier` does: by pairs won, and then by the sum of the probabilities."""
        classes, codes = np.unique(np.asarray(dataset.y), return_inverse=True)
        for distances in self.iter_distances(dataset, query_indices):
            order = np.argsort(distances, kind="stable")
            # The ranks of each class's k nearest rows. The other rows cannot vote in any pair.
            ranks = [np.flatnonzero(codes[order] == code)[: self.k] for code in range(len(classes))]
            wins, confidences = np.zeros((2, len(classes)))
            for first, second in itertools.combinations(range(len(classes)), 2):
                neighbors = order[np.union1d(ranks[first], ranks[second])[: self.k]]
                second_share = np.mean(codes[neighbors] == second)
                wins[second if second_share > 0.5 else first] += 1
                confidences[[first, second]] += [-second_share, second_share]
            scores = wins + confidences / (3 * (abs(confidences) + 1))
            yield create_choice_validator(classes[np.isclose(scores, scores.max(), RELATIVE_TOLERANCE, 0)])

    def _iter_label_counts(self, dataset: Dataset, query_indices: np.ndarray) -> Iterator[np.ndarray]:
        assert isinstance(dataset.y, sparse.csr_matrix)
        labels = sparse.csr_array(dataset.y)
        for distances in self.iter_distances(dataset, query_indices):
            yield labels[find_nearest(distances, self.k)].sum(axis=0)

    def create_multilabel_validators(
        self, dataset: Dataset, query_indices: np.ndarray
    ) -> Iterator[Validator]:
        for label_counts in self._iter_label_counts(dataset, query_indices):
            yield _create_label_validator(label_counts > self.k / 2)

    def create_ml_knn_validators(self, dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
        """Follow the formula in docs/multilabel.md, with a smoothing of 1."""
        assert isinstance(dataset.y, sparse.csr_matrix)
        labels = sparse.csc_array(dataset.y)
        training_counts = (kneighbors_graph(np.asarray(dataset.X, float), self.k) @ labels).tocsc()
        is_predicted = np.empty((labels.shape[1], self.k + 1), bool)  # by label and number of neighbours
        for label in range(labels.shape[1]):
            has_label = labels[:, [label]].toarray().ravel() == 1
            counts = training_counts[:, [label]].toarray().ravel().astype(int)
            present, absent = (
                (1 + len(group)) * (1 + np.bincount(group, minlength=self.k + 1)) / (self.k + 1 + len(group))
                for group in (counts[has_label], counts[~has_label])
            )
            is_predicted[label] = present > absent
        for label_counts in self._iter_label_counts(dataset, query_indices):
            yield _create_label_validator(is_predicted[np.arange(len(label_counts)), label_counts])


def compute_weights(distances: np.ndarray, weights: str) -> np.ndarray:
    """Return "uniform" or "distance" weights. Neighbours at distance 0 take all of the latter."""
    if weights == "uniform":
        return np.ones(len(distances))
    return 1 / distances if distances.all() else (distances == 0).astype(float)


def _create_label_validator(is_predicted: np.ndarray) -> Validator:
    """Return a validator of one row of a sparse indicator matrix."""
    return create_value_validator(indices=np.flatnonzero(is_predicted), values=is_predicted[is_predicted])


def create_vote_validators(dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
    labels = np.asarray(dataset.Q)
    class_count = labels.max() + 1
    for query_labels in labels[query_indices]:
        yield create_value_validator(values=np.bincount(query_labels, minlength=class_count))


def create_stream_validators(
    batch_count: int, dataset: Dataset, query_indices: np.ndarray
) -> list[Validator]:
    """Validate the batch count and the CRC of the predictions for all queries, with k = 5."""
    _, neighbors = KDTree(np.asarray(dataset.X), balanced_tree=False).query(np.asarray(dataset.Q), 5)
    predictions = stats.mode(np.asarray(dataset.y)[neighbors], axis=1).mode
    return [create_value_validator(values=[batch_count, zlib.crc32(predictions)])] * len(query_indices)


def create_centroid_validators(dataset: Dataset, query_indices: np.ndarray) -> Iterator[Validator]:
    X, y = np.asarray(dataset.X, float), np.asarray(dataset.y)
    classes = np.unique(y)
    centroids = [X[y == label].mean(axis=0) for label in classes]
    for distances in cdist(np.asarray(dataset.Q)[query_indices], centroids):
        yield create_value_validator(values=classes[distances.argmin()])
