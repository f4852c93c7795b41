"""The base class and the fitted state of the classifiers that vote."""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if

from knnfast._core.arrays import FloatArray, IndexArray, TableLike
from knnfast._core.denormals import preserve_denormals
from knnfast._core.filters import Where
from knnfast._core.serialization import State
from knnfast._core.voting import VoteLabels, Weights
from knnfast._preprocessing.class_weights import ClassWeight, create_weighted_labels
from knnfast._preprocessing.feature_space import FeatureSpace
from knnfast._preprocessing.targets import (
    ArrayOutput,
    ClassList,
    LabelTargets,
    TargetLike,
    encode_label_targets,
)
from knnfast.estimators._base import check_can_add_rows
from knnfast.estimators._parameters import RandomState
from knnfast.estimators._scoring import NeighborAccuracyMixin
from knnfast.estimators._state import Attributes
from knnfast.estimators._supervised import SupervisedNeighborsEstimator
from knnfast.estimators._training_set import NeighborsState, TrainingSet


@dataclasses.dataclass(frozen=True, eq=False)
class ClassifierState(NeighborsState[LabelTargets]):
    vote_labels: list[VoteLabels]
    parameters: tuple[object, ...]  # the `class_weight`, `multiclass` and `outlier_label` of `fit`
    seed: int  # for `tie_break="random"`
    partition_classes: IndexArray | None = None  # one-vs-one: the class code of each partition of the rows
    outlier_labels: list[Any] | None = None  # within a radius: the prediction for each output of an outlier
    thresholds: FloatArray | None = None  # tuned: the lowest probability at which each label is predicted

    def to_dict(self) -> State:
        return super().to_dict() | {
            "class_weights": [(labels.class_weights, labels.rest_weights) for labels in self.vote_labels],
            "parameters": self.parameters,
            "seed": self.seed,
            "partition_classes": self.partition_classes,
            "outlier_labels": self.outlier_labels,
            "thresholds": self.thresholds,
        }

    @classmethod
    def from_dict(cls, state: State) -> Self:
        training: TrainingSet[LabelTargets] = TrainingSet.from_dict(state["training"])
        outputs = zip(training.targets.create_vote_labels(), state["class_weights"], strict=True)
        vote_labels = [
            labels._replace(class_weights=class_weights, rest_weights=rest_weights)
            for labels, (class_weights, rest_weights) in outputs
        ]
        return cls(
            training,
            vote_labels,
            state["parameters"],
            state["seed"],
            state["partition_classes"],
            state["outlier_labels"],
            state["thresholds"],
        )


class VotingClassifier(NeighborAccuracyMixin, SupervisedNeighborsEstimator[ClassifierState]):
    _state_type = ClassifierState

    weights: Weights
    bandwidth: float | None
    class_weight: ClassWeight
    tie_break: str
    random_state: RandomState
    multiclass: str
    outlier_label: object = None  # a parameter only within a radius

    classes_: ArrayOutput
    outputs_2d_: bool

    @preserve_denormals
    def fit(self, X: TableLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> Self:
        """Store and index the training rows.

        The scaling and the feature weights are learned here. If the call fails, the estimator is unchanged.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows. With ``metric="precomputed"``, their distances, of shape (n_samples,
            n_samples), and each query is then a row of distances to the training rows.
        y : array-like or sparse matrix of shape (n_samples,) or (n_samples, n_outputs)
            The targets: one or several columns of classes, a 0/1 matrix of labels, or a set of labels per
            row.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight w counts as w copies: it takes max(w, 1) of the k neighbour slots, or those that
            remain, and votes with that share of w. A row of weight 0 is never a neighbour.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight)

    @available_if(check_can_add_rows)
    @preserve_denormals
    def partial_fit(
        self,
        X: TableLike,
        y: TargetLike,
        classes: ClassList | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add training rows, with the same result as one `fit` on all rows.

        The first call is equivalent to `fit`. Later calls extend the index, or rebuild it if the distance
        depends on the training data, as it does with `scale`.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The rows to add. They receive the next row indices.
        y : array-like or sparse matrix of shape (n_samples,) or (n_samples, n_outputs)
            The targets, in the same format as before. They may contain new classes.
        classes : array-like, or list of array-like for several outputs, default=None
            Classes to include in `classes_` even if they do not occur in `y`. It is never required.
        sample_weight : array-like of shape (n_samples,), default=None
            A row of weight w counts as w copies: it takes max(w, 1) of the k neighbour slots, or those that
            remain, and votes with that share of w. A row of weight 0 is never a neighbour.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter that defines the distance has changed since the first fit.

        Examples
        --------
        >>> from knnfast import KNeighborsClassifier
        >>> model = KNeighborsClassifier(1).partial_fit([[0], [1]], [0, 1])
        >>> model.partial_fit([[9]], [2]).predict([[8]])
        array([2])
        """
        return self._partial_fit(X, y, sample_weight, classes)

    @preserve_denormals
    def predict(self, X: TableLike | None, *, where: Where | None = None) -> ArrayOutput:
        """Predict the class or the labels of each query.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        predictions : ndarray, sparse matrix or list of sets
            The predicted targets in the format of `y`, of shape (n_queries,) or (n_queries, n_outputs).

        Raises
        ------
        ValueError
            If k exceeds the number of rows that can be neighbours, if a query has no row within `radius` and
            `outlier_label` is None, or if `X` is None and the feature weights were learned from `y`.
        """
        return self._call_predictor("predict", X, where)

    @preserve_denormals
    def predict_proba(self, X: TableLike | None, *, where: Where | None = None) -> ArrayOutput:
        """Compute each class's fraction of the weighted vote.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes), or list of those
            The probabilities, in the order of `classes_`. For multi-output or multilabel targets, a list with
            one array for each output. The array of a label has two columns: absent and present.
        """
        return self._call_predictor("predict_proba", X, where, with_probabilities=True)

    @preserve_denormals
    def label_proba(self, X: TableLike | None, *, where: Where | None = None) -> FloatArray:
        """Compute each label's fraction of the weighted vote, as one array.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_labels)
            The probability that each label is present.

        Raises
        ------
        ValueError
            If `y` was not multilabel. A single column of 0 and 1 counts as one label.

        Examples
        --------
        >>> from knnfast import KNeighborsClassifier
        >>> model = KNeighborsClassifier(2).fit([[0], [1], [9]], [{"red", "round"}, {"red"}, set()])
        >>> model.classes_.tolist()
        ['red', 'round']
        >>> model.label_proba([[0]])
        array([[1. , 0.5]])
        """
        return self._call_predictor("label_proba", X, where, with_probabilities=True)

    def _encode_targets(self, y: TargetLike, classes: ClassList | None, space: FeatureSpace) -> LabelTargets:
        return encode_label_targets(y).add_classes(classes)

    def _create_state(self, training: TrainingSet[LabelTargets]) -> tuple[ClassifierState, Attributes]:
        vote_labels = self._create_vote_labels(training, self.class_weight)
        # An int is read even if it is not needed yet, since tie_break can be set to "random" after fit.
        uses_seed = self.tie_break == "random" or isinstance(self.random_state, int | np.integer)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1)) if uses_seed else 0
        attributes = {"classes_": training.targets.public_classes, "outputs_2d_": not training.targets.is_1d}
        parameters = self.class_weight, self.multiclass, self.outlier_label
        return ClassifierState(training, vote_labels, parameters, seed), attributes

    def _apply_current_parameters(self, state: ClassifierState) -> ClassifierState:
        """Return the state for the current parameters, which as in scikit-learn may be set after `fit`."""
        class_weight, multiclass, outlier_label = state.parameters
        if (
            class_weight is self.class_weight
            and multiclass is self.multiclass
            and outlier_label is self.outlier_label
        ):
            return state
        self._check_parameters()
        if self.multiclass == "ovo" and state.partition_classes is None:
            raise ValueError('multiclass="ovo" was set after fit: call fit again.')
        return dataclasses.replace(
            self._create_state(state.training)[0], seed=state.seed, thresholds=state.thresholds
        )

    def _create_vote_labels(
        self, training: TrainingSet[LabelTargets], class_weight: ClassWeight
    ) -> list[VoteLabels]:
        return create_weighted_labels(
            training.targets, class_weight, training.sample_weight, self.multiclass == "ovr"
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = self.multiclass != "ovo"
        # scikit-learn's checks pass a kernel matrix as pairwise input, in which near rows have large values.
        tags.classifier_tags.poor_score = tags.input_tags.pairwise
        return tags
