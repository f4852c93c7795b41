"""Cross-validation in which all candidates that differ only in how they vote share one search per fold."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.metrics import auc, roc_curve
from sklearn.model_selection import GroupKFold

from knnfast._backends.precomputed import PrecomputedBackend, remove_self_edges
from knnfast._core.arrays import Array, FloatArray, IndexArray, TableLike, is_sparse
from knnfast._core.filters import Where
from knnfast._core.planner.planner import defer_builds
from knnfast._core.table_batches import Table, count_rows
from knnfast._core.voting import VoteRule
from knnfast._preprocessing.labels import find_class_indices
from knnfast._preprocessing.tables import take_columns, take_rows
from knnfast._preprocessing.targets import ClassTargets, TargetLike, encode_label_targets
from knnfast.estimators._duplicates import find_copies
from knnfast.estimators._filtered_split import FilteredSplit, create_filtered_split, validate_groups
from knnfast.estimators._parameters import check_parameters
from knnfast.estimators._predictors import Predictor
from knnfast.estimators._scoring import CODE_SCORINGS, PREDICTION_METHODS, Scoring, create_scorer, score_codes
from knnfast.estimators._splits import DEFAULT_FOLD_COUNT, CrossValidator, Split, list_splits
from knnfast.estimators._training_set import NeighborsState
from knnfast.estimators.classification import KNeighborsClassifier
from knnfast.estimators.regression import KNeighborsRegressor

type KNeighborsModel = KNeighborsClassifier | KNeighborsRegressor
# Values for some of `VOTE_PARAMETERS`. The model's own values apply to the others.
type VoteParameters = Mapping[str, Any]

VOTE_PARAMETERS = ("n_neighbors", "weights", "bandwidth", "class_weight")


def can_share_searches(estimator: BaseEstimator) -> bool:
    """Return True if `Fold` supports the estimator. A subclass could predict in another way."""
    return type(estimator) in (KNeighborsClassifier, KNeighborsRegressor)


class LeaveOneOutSplit(NamedTuple):
    """Predicts each row from the others, and pools the predictions into one score."""

    copy_groups: IndexArray | None  # rows with the same index here are left out together


type FoldSplit = Split | LeaveOneOutSplit | FilteredSplit


def list_fold_splits(
    model: BaseEstimator,
    X: Table,
    y: TargetLike,
    cv: CrossValidator,
    groups: ArrayLike | None,
    where: Where | None = None,
    weight_method: str | None = None,
) -> Sequence[FoldSplit]:
    """Return the splits of `cv` for a `model` that is fitted on all of `X`.

    The default is leave-one-out, or shuffled folds if fitted feature weights would leak each row's target
    into its prediction. Both keep a group, or the copies of a row, together. `weight_method` is that of
    another candidate that shares the splits.
    """
    if cv is not None and where is not None:
        raise ValueError("where applies to leave-one-out validation: pass cv=None, or where=None.")
    if cv is not None or not can_share_searches(model):
        return list_splits(model, X, y, cv, groups)
    training, row_count = model._get_state().training, count_rows(X)
    group_codes = None if groups is None else validate_groups(groups, row_count)
    copy_groups = find_copies(training.rows.get_rows(), training.targets)
    if not (weight_method := training.space.weight_method or weight_method):
        if groups is None and where is None:
            return [LeaveOneOutSplit(copy_groups)]
        return [create_filtered_split(where, group_codes, copy_groups, row_count)]
    if where is not None:
        raise ValueError(
            f"feature_weights={weight_method!r} is fitted to every row's target, which would "
            "inflate a leave-one-out score under where. Pass groups or a cv instead, or pass fixed weights."
        )
    if group_codes is not None:
        fold_count = min(DEFAULT_FOLD_COUNT, max(len(np.unique(group_codes)), 2))
        return list_splits(model, X, y, GroupKFold(fold_count, shuffle=True, random_state=0), group_codes)
    if copy_groups is None:
        return list_splits(model, X, y, None, None)
    _, first_rows = np.unique(copy_groups, return_index=True)
    group_splits = list_splits(model, first_rows[:, None], take_rows(y, first_rows), None, None)
    return [Split(*(np.flatnonzero(np.isin(copy_groups, part)) for part in split)) for split in group_splits]


def count_available_neighbors(X: Table, split: FoldSplit, model: KNeighborsModel) -> int:
    """Return the largest k that every test row of the split supports."""
    if isinstance(split, FilteredSplit):
        return split.available_count
    training = model._get_state().training
    index, weights = training.rows.full_index, training.weights
    if isinstance(index, PrecomputedBackend) and is_sparse(X):
        if isinstance(split, Split):
            return int(index.select_rows(split.train).count_neighbors(X[split.test]).min())
        return int(index.count_neighbors(remove_self_edges(X, np.arange(X.shape[0]))).min())
    slots = np.ones(count_rows(X)) if weights is None or weights.slot_counts is None else weights.slot_counts
    if weights is not None:
        slots = np.where(weights.values > 0, slots, 0)  # a row of weight 0 is never a neighbour
    if isinstance(split, Split):
        return int(slots[split.train].sum())
    left_out = slots if split.copy_groups is None else np.bincount(split.copy_groups, slots)
    return int(slots.sum() - left_out.max())


class _Candidate(NamedTuple):
    parameters: VoteParameters
    state: NeighborsState[Any]
    predictor: Predictor
    search_k: int


class Fold:
    """A model that is fitted to one split, and the candidates that are scored on the split's test rows."""

    X_test: Any
    y_test: Any

    def __init__(
        self,
        model: KNeighborsModel,
        X: Table,
        y: TargetLike,
        split: FoldSplit,
        sample_weight: FloatArray | None = None,
    ) -> None:
        self.is_leave_one_out = not isinstance(split, Split)
        self._copy_groups = self._where = train_rows = test_rows = None
        train_weights = sample_weight
        if isinstance(split, Split):
            train_rows, test_rows = split
            train_weights = None if sample_weight is None else sample_weight[train_rows]
        elif isinstance(split, FilteredSplit):
            self._where, test_rows = split.get_test_filter(count_rows(X)), split.test_rows
        elif split.copy_groups is not None:  # one row represents its copies, which are thus left out with it
            self._copy_groups = split.copy_groups
            _, train_rows = np.unique(split.copy_groups, return_index=True)
            train_weights = np.bincount(split.copy_groups, sample_weight).astype(np.float64)
        self._tests_training_rows = test_rows is None
        self.X_test, self.y_test = (
            (X, y) if test_rows is None else (take_rows(X, test_rows), take_rows(y, test_rows))
        )
        self.test_rows = np.arange(count_rows(X)) if test_rows is None else test_rows
        self._test_weights = None if sample_weight is None else sample_weight[self.test_rows]
        if train_rows is not None:
            X, y = take_rows(X, train_rows), take_rows(y, train_rows)
            if model.metric == "precomputed":
                X = take_columns(X, train_rows)
                self.X_test = self.X_test if self.is_leave_one_out else take_columns(self.X_test, train_rows)
        with defer_builds():
            self.model = model.fit(X, y, train_weights)
        self._state = self.model._get_state()
        self._state_by_class_weight = {id(getattr(model, "class_weight", None)): self._state}
        self._candidates: list[_Candidate] = []
        self._outputs_by_method: dict[str, list[Any]] = {}

    def score_candidates(
        self, candidates: Sequence[VoteParameters], scoring: Scoring
    ) -> list[float | ValueError]:
        """Return each candidate's score, or the error that prevented it."""
        indices = [_try_call(self.add_candidate, parameters) for parameters in candidates]
        score_candidate = self._create_scorer(scoring)
        return [
            index if isinstance(index, ValueError) else _try_call(score_candidate, index) for index in indices
        ]

    def get_output(self, candidate_index: int, method: str) -> Any:
        """Return the result of a predictor's method for the test rows. The first call computes it for all."""
        if method not in self._outputs_by_method:
            self._outputs_by_method[method] = self._compute_outputs(method, self._candidates)
        if isinstance(output := self._outputs_by_method[method][candidate_index], ValueError):
            raise output
        return output if self._copy_groups is None else _expand_to_copies(output, self._copy_groups)

    def _compute_outputs(self, method: str, candidates: list[_Candidate]) -> list[Any]:
        """Return each candidate's output, or its error."""
        reducers = [getattr(candidate.predictor, method) for candidate in candidates]
        try:
            outputs = self.model._reduce_neighbors(
                max(candidates, key=lambda candidate: candidate.search_k).predictor,
                lambda neighbors: tuple(reduce(neighbors) for reduce in reducers),
                None if self._tests_training_rows else self.X_test,
                where=self._where,
            )
        except ValueError as error:
            if len(candidates) == 1:
                return [error]
            # One candidate can fail alone, through its weights function or a k that a sparse graph lacks.
            halves = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
            return [output for half in halves for output in self._compute_outputs(method, half)]
        return list(outputs)

    def add_candidate(self, parameters: VoteParameters) -> int:
        model, training = self.model, self._state.training
        values = {name: parameters.get(name, getattr(model, name, None)) for name in VOTE_PARAMETERS}
        class_weight = values["class_weight"]
        if id(class_weight) not in self._state_by_class_weight:  # a dict is not hashable
            vote_labels = model._create_vote_labels(training, class_weight)
            self._state_by_class_weight[id(class_weight)] = dataclasses.replace(
                self._state, vote_labels=vote_labels
            )
        check_parameters({"weights": values["weights"], "bandwidth": values["bandwidth"]})
        k, row_count = model._resolve_k(values["n_neighbors"], training), int(training.slot_total)
        if k > row_count - self.is_leave_one_out:
            size = f"n_samples={row_count}{', less one' if self.is_leave_one_out else ''}"
            raise ValueError(f"n_neighbors={k} needs more rows than a fold has: {size}.")
        state, rule = (
            self._state_by_class_weight[id(class_weight)],
            VoteRule(k, values["weights"], values["bandwidth"]),
        )
        predictor = model._create_predictor(state, rule)
        self._candidates.append(_Candidate(parameters, state, predictor, rule.get_search_k(row_count)))
        return len(self._candidates) - 1

    def _create_scorer(self, scoring: Scoring) -> Callable[[int], float]:
        """Return a function from a candidate's index to its score."""
        targets, weights = self._state.training.targets, self._test_weights
        if isinstance(targets, ClassTargets) and targets.is_1d:
            (model_classes,) = targets.classes
            test_targets: Any = encode_label_targets(self.y_test, warn=False).add_classes(model_classes)
            (classes,), (codes,) = test_targets.classes, test_targets.codes
            if scoring in CODE_SCORINGS:
                test_codes = find_class_indices(model_classes, classes)  # the test rows may have more classes
                return lambda index: score_codes(
                    scoring,
                    codes,
                    test_codes.take(self.get_output(index, "predict_codes")[0]),
                    len(classes),
                    weights,
                )
            is_binary = len(classes) == len(model_classes) == len(np.unique(codes)) == 2
            if scoring == "roc_auc" and is_binary and self.model.multiclass != "ovo":
                return functools.partial(self._compute_roc_auc, codes)
        scorer = create_scorer(self.model, scoring)
        options = {} if weights is None else {"sample_weight": weights}
        return lambda index: float(scorer(self._create_proxy(index), self.X_test, self.y_test, **options))

    def _compute_roc_auc(self, codes: Array, candidate_index: int) -> float:
        """Follow the steps of scikit-learn's scorer, without its repeated validation of the labels."""
        probabilities = self.get_output(candidate_index, "predict_proba")[:, 1]
        false_positive_rates, true_positive_rates, _ = roc_curve(
            codes, probabilities, sample_weight=self._test_weights
        )
        return auc(false_positive_rates, true_positive_rates)

    def _create_proxy(self, candidate_index: int) -> _CandidateProxy:
        candidate = self._candidates[candidate_index]
        estimator = copy.copy(self.model)
        estimator._set_state(candidate.state, candidate.parameters)
        return _CandidateProxy(estimator, self, candidate_index)


class _CandidateProxy:
    """A fitted estimator for a scorer, whose test predictions come from the fold's shared search."""

    def __init__(self, estimator: KNeighborsModel, fold: Fold, candidate_index: int) -> None:
        self._estimator, self._fold, self._candidate_index = estimator, fold, candidate_index

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._estimator)  # for isinstance checks

    def score(self, X: TableLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        return type(self._estimator).score(self, X, y, sample_weight)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._estimator, name)
        if name in PREDICTION_METHODS:
            return functools.wraps(attribute)(functools.partial(self._predict, name))
        if self._fold.is_leave_one_out and name in ("explain", "predict_batches"):
            return _raise_leave_one_out_error
        return attribute

    def _predict(self, method: str, X: TableLike, return_std: bool = False) -> Any:
        if return_std:
            method = "predict_with_std"
        if X is self._fold.X_test:
            return self._fold.get_output(self._candidate_index, method)
        if self._fold.is_leave_one_out:
            _raise_leave_one_out_error()
        return self._estimator._call_predictor(method, X, None, with_probabilities=method != "predict")


def _expand_to_copies(output: Any, copy_groups: IndexArray) -> Any:
    """Repeat each group's output for all of its rows. The output may be a sequence of several arrays."""
    if isinstance(output, list | tuple) and not isinstance(output[0], set):
        return type(output)(_expand_to_copies(item, copy_groups) for item in output)
    return take_rows(output, copy_groups)


def _raise_leave_one_out_error(*arguments: object, **options: object) -> NoReturn:
    """Any other query could find each row as its own neighbour."""
    raise ValueError(
        "With cv=None, a scorer must call a prediction method on the X that it received. Or pass a cv."
    )


def _try_call[T, R](function: Callable[[T], R], argument: T) -> R | ValueError:
    try:
        return function(argument)
    except ValueError as error:
        return error
