"""Backward feature elimination."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.feature_selection import SelectorMixin
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags

from knnfast._core.arrays import BoolArray, ColumnNames, FloatArray, IndexArray, TableLike, is_sparse
from knnfast._core.columns import expand_by_column
from knnfast._core.dataframes import get_column_names, is_dataframe
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import InputError
from knnfast._core.sparse_input import to_rows
from knnfast._core.table_batches import Table
from knnfast._core.validation import check_column_names
from knnfast._preprocessing.column_output import convert_table
from knnfast._preprocessing.encoding import has_non_numeric_columns
from knnfast._preprocessing.metric_options import PER_COLUMN_PARAM_KEYS, align_metric_params
from knnfast._preprocessing.tables import count_columns, take_columns, to_dense_table
from knnfast._preprocessing.targets import ArrayOutput, TargetLike
from knnfast.estimators._folds import Fold, FoldSplit, KNeighborsModel, can_share_searches, list_fold_splits
from knnfast.estimators._scoring import Scoring, create_scorer
from knnfast.estimators._sklearn_internals import get_output_library
from knnfast.estimators._splits import CrossValidator, GroupRoutingMixin
from knnfast.estimators._state import AtomicTransformerMixin, FittedState, StatefulEstimator

type _ColumnScorer = Callable[[IndexArray], float]  # the cross-validated score of a subset of the columns


@dataclasses.dataclass(frozen=True, eq=False)
class _EliminatorState(FittedState):
    column_names: ColumnNames
    support: BoolArray


class FeatureEliminator(
    GroupRoutingMixin,
    AtomicTransformerMixin,
    SelectorMixin,
    MetaEstimatorMixin,
    StatefulEstimator[_EliminatorState],
):
    """Feature selector that runs backward elimination with any classifier or regressor.

    Each round cross-validates the estimator without each remaining column in turn, and removes the column
    whose removal gives the best score. It stops when every removal would lower the score, or when one column
    remains. With d columns, this takes up to about d²/2 cross-validations.

    Parameters
    ----------
    estimator : estimator
        The classifier or regressor to score. For `KNeighborsClassifier` and `KNeighborsRegressor`, per-column
        parameters such as `scale` and `feature_weights` are restricted to the remaining columns.
    cv : int, cross-validation splitter or iterable of splits, default=None
        The number of folds, or the splits. None scores the pooled leave-one-out predictions of
        `KNeighborsClassifier` and `KNeighborsRegressor`, unless they learn feature weights from `y`.
        Otherwise it uses 5 shuffled folds.
    scoring : str or callable, default=None
        The name of a scikit-learn scorer, or a function of ``(estimator, X, y)``. None uses the estimator's
        `score` method.

    Attributes
    ----------
    support_ : ndarray of shape (n_features,), dtype=bool
        The mask of the selected columns.
    eliminated_ : ndarray of shape (n_eliminated,)
        The indices of the removed columns, in order of removal.
    scores_ : ndarray of shape (n_eliminated + 1,)
        The cross-validated score with all columns, followed by the score after each removal.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> from knnfast import FeatureEliminator, KNeighborsClassifier
    >>> X, y = [[0, 10], [1, 50], [8, 12], [9, 52]], [0, 0, 1, 1]
    >>> selector = FeatureEliminator(KNeighborsClassifier(1)).fit(X, y)
    >>> selector.eliminated_, selector.scores_
    (array([1]), array([0., 1.]))
    >>> selector.transform([[3, 40]])
    array([[3]])
    """

    _state_type = _EliminatorState

    support_: BoolArray
    eliminated_: IndexArray
    scores_: FloatArray

    def __init__(self, estimator: BaseEstimator, cv: CrossValidator = None, scoring: Scoring = None) -> None:
        self.estimator = estimator
        self.cv = cv
        self.scoring = scoring

    @preserve_denormals
    def fit(self, X: TableLike, y: TargetLike, groups: ArrayLike | None = None) -> Self:
        """Select the columns by backward elimination.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like or sparse matrix of shape (n_samples,) or (n_samples, n_outputs)
            The targets, in any format that the underlying estimator accepts.
        groups : array-like of shape (n_samples,), default=None
            The group of each row, for a `cv` splitter such as `GroupKFold`. With ``cv=None``, a k-nearest
            estimator of knnfast predicts each row from the other groups.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        ValueError
            If the estimator takes precomputed distances, or if the score with all columns is NaN.
        """
        create_scorer(self.estimator, self.scoring)  # an invalid scorer raises before any fit
        full_model = clone(self.estimator).fit(X, y)
        table: Any = X.tocsc() if is_sparse(X) else to_dense_table(X)
        input_attributes = self._describe_input(table, y)
        if get_tags(full_model).input_tags.pairwise:
            raise ValueError("X contains distances, not features, so there is no column to eliminate.")
        splits = list_fold_splits(full_model, table, y, self.cv, groups)
        if can_share_searches(full_model):
            score_columns = _create_neighbors_scorer(full_model, y, splits, self.scoring)
        else:
            score_columns = _create_general_scorer(full_model, table, y, splits, self.scoring)
        eliminated, scores = _eliminate_columns(score_columns, count_columns(table))
        support = ~np.isin(np.arange(count_columns(table)), eliminated)
        attributes = {
            "support_": support,
            "eliminated_": np.array(eliminated, np.intp),
            "scores_": np.array(scores),
        }
        self._set_state(_EliminatorState(get_column_names(table), support), input_attributes | attributes)
        return self

    @preserve_denormals
    def transform(self, X: TableLike) -> ArrayOutput:
        """Reduce `X` to the selected columns.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
            The rows to transform.

        Returns
        -------
        X_selected : ndarray, sparse matrix or data frame of shape (n_rows, n_selected_features)
            The selected columns. A data frame with non-numeric columns remains a data frame with its dtypes.
        """
        selector = self._get_snapshot()
        state = selector._get_state()
        check_column_names(state.column_names, X, "X")
        table = X if is_sparse(X) else to_dense_table(X)
        is_mixed, library = has_non_numeric_columns(table), get_output_library(self)
        if not is_mixed and not is_dataframe(table):
            return SelectorMixin.transform(selector, table)
        selector._check_input(table)
        selected = take_columns(table, np.flatnonzero(state.support))
        if not is_mixed and library == "default":
            with contextlib.suppress(InputError):  # an integer that an array of floats would round
                return to_rows(selected, "X", keep_frame_sparse=True).copy()
        return convert_table(selected, library)

    def _get_support_mask(self) -> BoolArray:
        return self._get_state().support

    def __sklearn_tags__(self) -> Tags:
        tags, estimator_tags = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags, tags.target_tags = estimator_tags.input_tags, estimator_tags.target_tags
        tags.input_tags.allow_nan |= isinstance(self.estimator, Pipeline)  # its tags do not reveal an imputer
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _eliminate_columns(score_columns: _ColumnScorer, column_count: int) -> tuple[list[int], list[float]]:
    """Return the eliminated columns in order, and the score with all columns and after each elimination."""
    remaining, eliminated = np.arange(column_count), []
    scores = [score_columns(remaining)]
    if np.isnan(scores[0]):
        raise ValueError("The score with all the columns is NaN. Use another scoring, or larger folds.")
    while len(remaining) > 1:
        trial_scores = [
            _try_score(score_columns, np.delete(remaining, index)) for index in range(len(remaining))
        ]
        best = int(np.argmax(trial_scores))
        if trial_scores[best] < scores[-1]:
            break
        eliminated.append(int(remaining[best]))
        scores.append(trial_scores[best])
        remaining = np.delete(remaining, best)
    return eliminated, scores


def _try_score(score_columns: _ColumnScorer, columns: IndexArray) -> float:
    """Return -inf if the model is undefined on these columns, for example if a row has no observed value."""
    try:
        return float(np.nan_to_num(score_columns(columns), nan=-np.inf))
    except ValueError:
        return -np.inf


def _create_general_scorer(
    model: BaseEstimator, X: Table, y: TargetLike, splits: Sequence[FoldSplit], scoring: Scoring
) -> _ColumnScorer:
    options = {"cv": splits, "scoring": create_scorer(model, scoring), "error_score": "raise"}
    return lambda columns: cross_val_score(model, take_columns(X, columns), y, **options).mean()


def _create_neighbors_scorer(
    model: KNeighborsModel, y: TargetLike, splits: Sequence[FoldSplit], scoring: Scoring
) -> _ColumnScorer:
    """Use the rows as `model` encoded them, so that a data frame is converted only once."""
    rows = model._get_state().training.rows.get_rows()

    def score_columns(columns: IndexArray) -> float:
        subset_model, subset_rows, scores = _restrict_to_columns(model, columns), rows[:, columns], []
        for split in splits:
            (score,) = Fold(subset_model, subset_rows, y, split).score_candidates([{}], scoring)
            if isinstance(score, ValueError):
                raise score
            scores.append(score)
        return float(np.mean(scores))

    return score_columns


def _restrict_to_columns(model: KNeighborsModel, columns: IndexArray) -> KNeighborsModel:
    """Return an unfitted estimator in which each per-column parameter of `model` refers to `columns`."""
    space, parameters = model._get_state().training.space, model.get_params() | {"progress": False}
    if isinstance(space.scale, Mapping):
        methods = expand_by_column(space.scale, space.column_names, model.n_features_in_, "scale", None)
        parameters["scale"] = {index: methods[column] for index, column in enumerate(columns)}
    if model.feature_weights is not None and not space.weight_method and space.metric.weights is not None:
        parameters["feature_weights"] = space.metric.weights[columns]
    metric_params = align_metric_params(
        model.metric, model.metric_params or {}, space.column_names, model.n_features_in_
    )
    parameters["metric_params"] = {
        name: np.asarray(value)[np.ix_(*[columns] * np.ndim(value))]
        if name in PER_COLUMN_PARAM_KEYS and value is not None
        else value
        for name, value in metric_params.items()
    }
    if space.encoder:
        parameters["categorical_features"] = space.encoder.is_categorical[columns]
    return type(model)(**parameters)
