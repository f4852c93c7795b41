"""The base class of the CV estimators: it scores a grid of candidates, and delegates to the best one."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import ParameterGrid
from sklearn.utils import Tags, get_tags

from knnfast._core.arrays import FloatArray, TableLike
from knnfast._core.denormals import preserve_denormals
from knnfast._core.filters import Where
from knnfast._core.planner.planner import defer_builds
from knnfast._core.progress import iter_with_progress
from knnfast._core.table_batches import Table
from knnfast._preprocessing.feature_space import to_table
from knnfast._preprocessing.targets import MultilabelTargets, TargetLike, Targets
from knnfast._results import Batch, Explanation
from knnfast.estimators._cv_results import CVResults
from knnfast.estimators._filtered_split import FilteredSplit, select_scored_rows
from knnfast.estimators._folds import (
    VOTE_PARAMETERS,
    Fold,
    FoldSplit,
    KNeighborsModel,
    count_available_neighbors,
    list_fold_splits,
)
from knnfast.estimators._graphs import Graph
from knnfast.estimators._parameter_grid import (
    DISTANCE_PARAMETERS,
    Candidates,
    Grid,
    filter_parameters,
    list_default_k_values,
    parse_grid,
    validate_grid,
)
from knnfast.estimators._parameters import check_parameter
from knnfast.estimators._scoring import Scoring, bind_filter, create_scorer
from knnfast.estimators._splits import CrossValidator, GroupRoutingMixin, Split
from knnfast.estimators._state import FittedState, StatefulEstimator
from knnfast.estimators._thresholds import tune_thresholds
from knnfast.estimators._tuning_warnings import (
    report_failed_candidates,
    warn_if_class_is_never_predicted,
    warn_if_k_is_largest,
)
from knnfast.estimators.classification import KNeighborsClassifier

_SEARCH_PARAMETERS = ("cv", "scoring", "tune_thresholds")


@dataclasses.dataclass(frozen=True, eq=False)
class GridSearchState[ModelT: KNeighborsModel](FittedState):
    best_estimator: ModelT


def has_model_method(name: str) -> Callable[[NeighborsGridSearch[Any]], bool]:
    """Return an `available_if` check for a method of the best estimator or, before `fit`, of a candidate."""
    return lambda search: hasattr(vars(search).get("best_estimator_") or search._create_model(), name)


class NeighborsGridSearch[ModelT: KNeighborsModel](
    GroupRoutingMixin, StatefulEstimator[GridSearchState[ModelT]]
):
    _state_type: type[Any] = GridSearchState
    _model_type: type[ModelT]
    _leaves_groups_out = True

    n_neighbors: Candidates[int | str] | None
    cv: CrossValidator
    scoring: Scoring
    progress: bool
    tune_thresholds = False  # a parameter only of the classifier

    best_estimator_: ModelT
    best_params_: dict[str, Any]
    best_score_: float
    best_index_: int
    cv_results_: dict[str, Any]
    n_splits_: int

    @preserve_denormals
    def fit(
        self,
        X: TableLike,
        y: TargetLike,
        groups: ArrayLike | None = None,
        *,
        where: Where | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Cross-validate every candidate, and fit the best on all rows.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows. With ``metric="precomputed"``, their distances, of shape (n_samples,
            n_samples), and each query is then a row of distances to the training rows.
        y : array-like or sparse matrix of shape (n_samples,) or (n_samples, n_outputs)
            The targets, in any format that the underlying estimator accepts.
        groups : array-like of shape (n_samples,), default=None
            The group of each row. With ``cv=None``, each row is predicted from the other groups. Otherwise it
            is for a splitter such as `GroupKFold`.
        where : boolean mask of shape (n_samples,), or filter, default=None
            With ``cv=None``, the rows that each row may be predicted from: a mask, a `KeyFilter`, a
            `WindowFilter`, an `ExclusionFilter`, or several joined by ``&``. If some rows have fewer allowed
            rows than the smallest k, as the first rows of a time series do, only the rows that have enough
            for every k are scored. They must be at least half of all rows.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight >= 0 for each row, in the fits and in the scores, so `scoring` must accept
            `sample_weight`. With ``cv=None``, a row is left out with its whole weight.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        ValueError
            If no candidate can be scored.

        Warns
        -----
        FitFailedWarning
            If some candidates cannot be scored. They get the score NaN and the last rank.
        UserWarning
            If the best k is the largest that was tried, if the best classifier never predicts some class, or
            if `where` leaves some rows unscored.
        """
        check_parameter("tune_thresholds", self.tune_thresholds)
        grid = validate_grid(vars(self))
        create_scorer(self._create_model(), self.scoring)  # an invalid scorer raises before any search
        with defer_builds():
            full_model = self._fit_first_valid_model(grid, X, y, sample_weight)
        table, training = to_table(X, full_model.metric), full_model._get_state().training
        if self.tune_thresholds and not isinstance(training.targets, MultilabelTargets):
            raise ValueError(
                "tune_thresholds=True needs a multilabel y, which is a 0/1 matrix or sets. For two classes, "
                "use scikit-learn's TunedThresholdClassifierCV."
            )
        scoring, weights = self._get_selection_scoring(training.targets), training.sample_weight
        weight_method = next(
            (value for value in grid.get("feature_weights", []) if isinstance(value, str)), None
        )
        splits = list_fold_splits(full_model, table, y, self.cv, groups, where, weight_method)
        max_k = int(4 * math.sqrt(training.slot_total))
        if isinstance(split := splits[0], FilteredSplit):
            k_values = None if self.n_neighbors is None else grid.get("n_neighbors", [self.n_neighbors])
            splits = [select_scored_rows(split, full_model, k_values, max_k)]
        if self.n_neighbors is None:
            available_count = min(count_available_neighbors(table, split, full_model) for split in splits)
            grid["n_neighbors"] = list_default_k_values(max(1, min(max_k, available_count)))
        candidates = list(ParameterGrid(grid))
        results = self._cross_validate(candidates, table, y, weights, splits, scoring).to_dict()
        best_index = int(results["rank_test_score"].argmin())
        best_estimator = self._create_model(**candidates[best_index])
        best_estimator.fit(X, y, weights)
        if self.tune_thresholds:
            assert isinstance(best_estimator, KNeighborsClassifier)
            folds = (self._create_fold(candidates[best_index], table, y, weights, split) for split in splits)
            best_estimator._set_thresholds(
                tune_thresholds(folds, vars(best_estimator), training.targets, weights)
            )
        warn_if_k_is_largest(best_estimator, grid.get("n_neighbors", []))
        warn_if_class_is_never_predicted(best_estimator)
        attributes = {
            "cv_results_": results,
            "best_index_": best_index,
            "best_params_": candidates[best_index],
            "best_score_": float(results["mean_test_score"][best_index]),
            "best_estimator_": best_estimator,
            "n_splits_": len(splits),
        }
        self._set_state(GridSearchState(best_estimator), attributes)
        return self

    @preserve_denormals
    def score(
        self,
        X: TableLike | None,
        y: TargetLike,
        sample_weight: ArrayLike | None = None,
        *,
        where: Where | None = None,
    ) -> float:
        """Score the best estimator with `scoring`, which by default is accuracy or R².

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        y : array-like or sparse matrix of shape (n_queries,) or (n_queries, n_outputs)
            The true targets, in the format that `fit` accepts.
        sample_weight : array-like of shape (n_queries,), default=None
            The weight of each query in the score.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        score : float
            The score. Higher is better.
        """
        model = bind_filter(self._get_best_estimator(), where)
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        return create_scorer(model, self.scoring)(model, X, y, **options)

    def kneighbors(
        self,
        X: TableLike | None = None,
        n_neighbors: int | str | None = None,
        return_distance: bool = True,
        *,
        where: Where | None = None,
    ) -> Any:
        """Find the k nearest training rows of each query with the best estimator.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        n_neighbors : int or "sqrt", default=None
            The number of neighbours, k. None uses `n_neighbors_`.
        return_distance : bool, default=True
            Whether to return the distances as well as the indices.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        distances : ndarray of shape (n_queries, k), dtype=float64
            The distances, in ascending order. Returned only with ``return_distance=True``.
        indices : ndarray of shape (n_queries, k), dtype=int64
            The training row indices. Rows at the same distance are in ascending order.

        Examples
        --------
        >>> from knnfast import KNeighborsClassifierCV
        >>> model = KNeighborsClassifierCV([1, 3]).fit([[0], [1], [8], [9]], [0, 0, 1, 1])
        >>> model.kneighbors([[6]], 2)
        (array([[2., 3.]]), array([[2, 3]]))
        """
        return self._get_best_estimator().kneighbors(X, n_neighbors, return_distance, where=where)

    def kneighbors_graph(
        self,
        X: TableLike | None = None,
        n_neighbors: int | str | None = None,
        mode: str = "connectivity",
        *,
        symmetrize: str | None = None,
        where: Where | None = None,
    ) -> Graph:
        """Compute the sparse graph from each query to its k nearest training rows with the best estimator.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        n_neighbors : int or "sqrt", default=None
            The number of neighbours, k. None uses `n_neighbors_`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the graph contains ones or distances. A distance of 0 is stored explicitly.
        symmetrize : {"union", "mutual"}, default=None
            Whether to make the graph symmetric: "union" links two rows if either is a neighbour of the other,
            and "mutual" if both are. It requires ``X=None``.
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        graph : sparse matrix of shape (n_queries, n_samples_fit)
            The neighbours in CSR format, with each row sorted by distance. It is a `csr_matrix` or a
            `csr_array`, according to scikit-learn's ``sparse_interface`` setting.

        Examples
        --------
        >>> from knnfast import KNeighborsClassifierCV
        >>> model = KNeighborsClassifierCV([1, 3]).fit([[0], [1], [8], [9]], [0, 0, 1, 1])
        >>> model.kneighbors_graph([[6]], 2).toarray()
        array([[0., 0., 1., 1.]])
        """
        return self._get_best_estimator().kneighbors_graph(
            X, n_neighbors, mode, symmetrize=symmetrize, where=where
        )

    def predict_batches(
        self,
        source: TableLike | Iterable[TableLike],
        batch_size: int | None = None,
        output: str | Sequence[str] = ("prediction",),
    ) -> Iterator[Batch]:
        """Predict one batch of queries at a time with the best estimator.

        All outputs of a batch come from one search. The result for a row does not depend on its batch.

        Parameters
        ----------
        source : table or iterable of tables
            The queries: an array, memory map, sparse matrix or data frame, or an iterable of those, which is
            read one item at a time.
        batch_size : int, default=None
            The largest number of rows in a batch. None splits a single table into batches of 65,536 rows, and
            does not split the items of an iterable.
        output : str or sequence of str, default=("prediction",)
            Any of "prediction", "distances", "indices" and, if the model has `predict_proba`, "proba".

        Yields
        ------
        batch : Batch
            A tuple of the outputs in the order of `output`, each with one row for each query of the batch. An
            output is also available by name, as ``batch.prediction`` or ``batch["prediction"]``.

        Examples
        --------
        >>> from knnfast import KNeighborsClassifierCV
        >>> model = KNeighborsClassifierCV([1, 3]).fit([[0], [1], [8], [9]], [0, 0, 1, 1])
        >>> [batch.prediction for batch in model.predict_batches([[1], [7], [9]], batch_size=2)]
        [array([0, 1]), array([1])]
        """
        return self._get_best_estimator().predict_batches(source, batch_size, output)

    def explain(
        self, X: TableLike | None, *, by_feature: bool = False, where: Where | None = None
    ) -> Explanation:
        """List the best estimator's neighbours of each query, with their targets and fractions of the vote.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features), or None
            The queries. None makes each training row a query, and excludes it from its own neighbours.
        by_feature : bool, default=False
            Whether to add each feature's fraction of the sum that makes up each distance. For the Euclidean
            distance, that is its square. The metric must be a Minkowski distance with a finite `p`,
            "sqeuclidean", "nan_euclidean", "gower" or "hamming".
        where : boolean mask of shape (n_samples_fit,), or filter, default=None
            The training rows that each query may match: a mask, a `KeyFilter`, a `WindowFilter`, an
            `ExclusionFilter`, or several joined by ``&``.

        Returns
        -------
        explanation : Explanation
            A table with one entry for each query and neighbour, nearest first. Its columns are the arrays
            `query`, `rank`, `row`, `distance`, `target` and `share`, each of shape (n_entries,). For pandas
            input, `query` and `row` are index labels. Its `to_frame` method returns a pandas frame.
            With `by_feature`, it also has `feature_shares`, of shape (n_entries, n_features).

        Examples
        --------
        >>> from knnfast import KNeighborsClassifierCV
        >>> model = KNeighborsClassifierCV([1, 3]).fit([[0], [1], [8], [9]], [0, 0, 1, 1])
        >>> model.explain([[6]])
        query  rank  row  distance  target   share
            0     1    2         2       1  100.0%
        """
        return self._get_best_estimator().explain(X, by_feature=by_feature, where=where)

    def _get_best_estimator(self) -> ModelT:
        return self._get_state().best_estimator

    def _create_model(self, **parameters: Any) -> ModelT:
        """Return an unfitted estimator with these `parameters`, and the first candidate of any other list."""
        first_candidates = {name: values[0] for name, values in parse_grid(vars(self)).items() if values}
        parameters = self.get_params(deep=False) | first_candidates | parameters
        return self._model_type(
            **{name: value for name, value in parameters.items() if name not in _SEARCH_PARAMETERS}
        )

    def _create_search_model(self, distance_parameters: Mapping[str, Any]) -> ModelT:
        """Return an estimator for one distance. Its default vote parameters are always valid."""
        default_vote_parameters = filter_parameters(vars(self._model_type()), VOTE_PARAMETERS)
        return self._create_model(**default_vote_parameters, **distance_parameters, progress=False)

    def _create_fold(
        self,
        candidate: Mapping[str, Any],
        X: Table,
        y: TargetLike,
        sample_weight: FloatArray | None,
        split: FoldSplit,
    ) -> Fold:
        model = self._create_search_model(filter_parameters(candidate, DISTANCE_PARAMETERS))
        return Fold(model, X, y, split, sample_weight)

    def _fit_first_valid_model(
        self, grid: Grid, X: TableLike, y: TargetLike, sample_weight: ArrayLike | None
    ) -> ModelT:
        """Fit on all rows, so that an invalid element is reported by its index in `X`, not in a fold."""
        errors = []
        for distance_parameters in ParameterGrid(filter_parameters(grid, DISTANCE_PARAMETERS)):
            model = self._create_search_model(distance_parameters)
            try:
                model.fit(X, y, sample_weight)
            except ValueError as error:
                errors.append(error)
            else:
                return model
        raise errors[0]

    def _get_selection_scoring(self, targets: Targets) -> Scoring:
        class_weight, *other_candidates = parse_grid(vars(self)).get(
            "class_weight", [vars(self).get("class_weight")]
        )
        if other_candidates:
            return self.scoring
        if isinstance(class_weight, str) and targets.is_1d and self.scoring is None:
            # Accuracy would favor the k at which the weights have the least effect.
            return "balanced_accuracy"
        if isinstance(class_weight, Mapping) and targets.is_1d and self.scoring is None and self.cv is None:
            # Likewise, each row counts by the weight of its class.
            return lambda model, X, y, sample_weight=1: model.score(
                X, y, np.multiply([class_weight.get(label, 1) for label in np.ravel(y)], sample_weight)
            )
        return self.scoring

    def _cross_validate(
        self,
        candidates: list[dict[str, Any]],
        X: Table,
        y: TargetLike,
        sample_weight: FloatArray | None,
        splits: Sequence[FoldSplit],
        scoring: Scoring,
    ) -> CVResults:
        indices_by_distance: dict[tuple[int, ...], list[int]] = {}
        for index, candidate in enumerate(candidates):  # by identity, since a dict is not hashable
            key = tuple(id(candidate.get(name)) for name in DISTANCE_PARAMETERS)
            indices_by_distance.setdefault(key, []).append(index)
        searches = [
            (indices, *split) for indices in indices_by_distance.values() for split in enumerate(splits)
        ]
        results, error_messages = CVResults(candidates, len(splits)), []
        title = type(self).__name__ if self.progress else None
        for indices, split_index, split in iter_with_progress(searches, title, "search"):
            vote_parameters = [
                filter_parameters(vars(self) | candidates[index], VOTE_PARAMETERS) for index in indices
            ]
            try:
                with results.record_time("fit_time", split_index, indices):
                    fold = self._create_fold(candidates[indices[0]], X, y, sample_weight, split)
                with results.record_time("score_time", split_index, indices):
                    scores = fold.score_candidates(vote_parameters, scoring)
            except ValueError as error:
                scores = [error] * len(indices)
            prefix = f"in fold {split_index}, " if isinstance(split, Split) else ""
            error_messages += [f"{prefix}{score}" for score in scores if isinstance(score, ValueError)]
            results.scores[indices, split_index] = [
                np.nan if isinstance(score, ValueError) else score for score in scores
            ]
        report_failed_candidates(results, error_messages)
        return results

    def __getattr__(self, name: str) -> Any:
        """Forward fitted attributes, such as `classes_`, to the best estimator."""
        if name.endswith("_") and not name.startswith("_") and "best_estimator_" in vars(self):
            return getattr(self.best_estimator_, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self._create_model())
