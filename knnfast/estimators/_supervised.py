"""The base class of the neighbour classifiers and regressors: batched prediction, streaming and `explain`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from knnfast._core.arrays import Array, TableLike
from knnfast._core.dataframes import get_row_labels
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import ParameterError, offset_error_rows
from knnfast._core.filters import Where
from knnfast._core.neighbor_lists import NeighborLists
from knnfast._core.progress import show_progress
from knnfast._core.resource_limits import check_result_size
from knnfast._core.table_batches import Table, count_rows, split_source
from knnfast._preprocessing.column_terms import compute_column_shares, get_term_power
from knnfast._preprocessing.feature_space import to_table
from knnfast._results import Batch, Explanation
from knnfast.estimators._base import NeighborsEstimator
from knnfast.estimators._batches import run_query
from knnfast.estimators._predictors import Predictor, Reducer
from knnfast.estimators._queries import Query
from knnfast.estimators._training_set import NeighborsState

_BYTES_PER_EXPLANATION_ENTRY = 72  # six columns and their temporaries
_BYTES_PER_FEATURE_SHARE = 32  # with the neighbours' rows and temporaries


def _get_distances(predictor: Predictor, neighbors: NeighborLists) -> Array:
    nearest = predictor.get_neighbors(neighbors)
    return nearest.split_by_query(nearest.distances)


def _get_indices(predictor: Predictor, neighbors: NeighborLists) -> Array:
    nearest = predictor.get_neighbors(neighbors)
    return nearest.split_by_query(nearest.indices)


_REDUCER_BY_OUTPUT: Mapping[str, Reducer[Any]] = frozendict(
    prediction=lambda predictor, neighbors: predictor.predict(neighbors),
    distances=_get_distances,
    indices=_get_indices,
    proba=lambda predictor, neighbors: predictor.predict_proba(neighbors),
)


class SupervisedNeighborsEstimator[StateT: NeighborsState[Any]](NeighborsEstimator[StateT]):
    def _create_predictor(self, state: StateT) -> Predictor:
        """Return the predictor for the fitted state and the current parameters."""
        raise NotImplementedError

    def _call_overridden_search(
        self, X: TableLike | None, query: Query, where: Where | None
    ) -> NeighborLists | None:
        """Return the result of a subclass's own `kneighbors` or `radius_neighbors`, if it has one."""
        raise NotImplementedError

    def _call_predictor(
        self, method: str, X: TableLike | None, where: Where | None, with_probabilities: bool = False
    ) -> Any:
        """Apply the predictor's method of this name to the neighbours of `X`."""
        model = self._get_snapshot()
        predictor = model._create_predictor(model._get_state())
        predictor.prepare_for_prediction()
        return model._reduce_neighbors(
            predictor, getattr(predictor, method), X, with_probabilities, model._get_progress_title(), where
        )

    def _reduce_neighbors[T](
        self,
        predictor: Predictor,
        reduce: Callable[[NeighborLists], T],
        X: TableLike | None,
        with_probabilities: bool = False,
        progress_title: str | None = None,
        where: Where | None = None,
    ) -> T:
        training = predictor.query.training
        if X is None and training.space.weight_method:
            raise ValueError(
                f"X=None leaves one row out at a time, but feature_weights={training.space.weight_method!r} "
                "was fitted to every row's target, which would inflate the score. Use cross_val_predict."
            )
        if (neighbors := self._call_overridden_search(X, predictor.query, where)) is not None:
            return reduce(neighbors)
        table = self._validate_queries(X, training)
        predictor.query.set_filter(where, table)
        return run_query(
            predictor.query,
            table,
            reduce,
            lambda: predictor.get_output_bytes(with_probabilities),
            progress_title,
        )

    def predict_batches(
        self,
        source: TableLike | Iterable[TableLike],
        batch_size: int | None = None,
        output: str | Sequence[str] = ("prediction",),
    ) -> Iterator[Batch]:
        """Predict one batch of queries at a time, for inputs or outputs that do not fit in memory.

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
        >>> from knnfast import KNeighborsClassifier
        >>> model = KNeighborsClassifier(1).fit([[0], [9]], [0, 1])
        >>> for batch in model.predict_batches([[1], [7], [9]], 2, output=("prediction", "distances")):
        ...     print(batch.prediction, batch.distances.ravel())
        [0 1] [1. 2.]
        [1] [0.]
        """
        self._get_state()
        available = [name for name in _REDUCER_BY_OUTPUT if name != "proba" or hasattr(self, "predict_proba")]
        names = [output] if isinstance(output, str) else list(dict.fromkeys(output))
        if not names or not set(names) <= set(available):
            raise ParameterError(f"output must name some of {available} for this model; got {output!r}.")
        batches, row_count = split_source(
            source, batch_size, lambda item: to_table(self._expand_empty_vectors(item), self.metric)
        )
        return self._iter_predictions(batches, names, row_count)

    def _iter_predictions(
        self, batches: Iterable[Table], names: list[str], row_count: int | None
    ) -> Iterator[Batch]:
        first_row = 0
        with show_progress(self._get_progress_title(), row_count) as advance:
            for batch in batches:
                with offset_error_rows(first_row):
                    outputs = self._get_snapshot()._compute_outputs(batch, names)
                first_row += count_rows(batch)
                advance(count_rows(batch))
                yield Batch(outputs, names)

    @preserve_denormals
    def _compute_outputs(self, X: TableLike, names: list[str]) -> tuple[Any, ...]:
        predictor = self._create_predictor(self._get_state())
        return self._reduce_neighbors(
            predictor,
            lambda neighbors: tuple(_REDUCER_BY_OUTPUT[name](predictor, neighbors) for name in names),
            X,
            with_probabilities="proba" in names,
        )

    @preserve_denormals
    def explain(
        self, X: TableLike | None, *, by_feature: bool = False, where: Where | None = None
    ) -> Explanation:
        """List the neighbours of each query, with their distances, targets and fractions of the vote.

        For several outputs, the fractions do not include `class_weight`.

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

        Raises
        ------
        ValueError
            If the prediction combines several differently weighted votes. That is the case for more than two
            classes with ``multiclass="ovo"``, or with ``multiclass="ovr"`` and ``class_weight="balanced"``.

        Examples
        --------
        >>> from knnfast import KNeighborsClassifier
        >>> model = KNeighborsClassifier(2, weights="distance").fit([[0], [4], [9]], ["a", "b", "b"])
        >>> model.explain([[1]])
        query  rank  row  distance  target  share
            0     1    0         1       a  75.0%
            0     2    1         3       b  25.0%
        """
        return self._get_snapshot()._create_explanation(X, by_feature, where)

    def _create_explanation(self, X: TableLike | None, by_feature: bool, where: Where | None) -> Explanation:
        predictor = self._create_predictor(self._get_state())
        training, k = predictor.query.training, predictor.query.rule.k
        weights, space = training.weights, training.space
        power = get_term_power(space.metric, "by_feature=True") if by_feature else None
        X = self._expand_empty_vectors(X)
        if k is not None:
            query_count = (
                training.rows.row_count if X is None else count_rows(to_table(X, training.options.metric))
            )
            entry_count = query_count * min(k, training.rows.active_count)
            check_result_size(entry_count * _BYTES_PER_EXPLANATION_ENTRY, "explain fewer rows at a time")

        def list_votes(neighbors: NeighborLists) -> tuple[Array, ...]:
            votes = predictor.get_votes(neighbors)
            if votes.offsets is None and weights and weights.slot_counts is not None:
                # A neighbour that filled none of the k slots has the distance NaN.
                votes = votes.to_ragged().filter_entries(~np.isnan(votes.distances.ravel()))
            entries = votes.indices, votes.distances, votes.get_vote_shares()
            return votes.get_counts(), *map(votes.split_by_query, entries)

        counts, *lists = self._reduce_neighbors(
            predictor, list_votes, X, progress_title=self._get_progress_title(), where=where
        )
        indices, distances, shares = (
            entries.ravel() if entries.ndim == 2 else np.concatenate([[], *entries]) for entries in lists
        )
        indices = indices.astype(np.int64)
        query_labels = training.row_labels if X is None else get_row_labels(X)
        feature_shares = feature_names = None
        if power is not None:
            check_result_size(
                len(indices) * self.n_features_in_ * _BYTES_PER_FEATURE_SHARE, "explain fewer rows at a time"
            )
            rows = training.rows.get_rows()
            query_rows = rows if X is None else space.encode(self._validate_table(X, training))
            queries = np.repeat(np.arange(len(counts)), counts)
            feature_shares = compute_column_shares(query_rows, rows[indices], queries, space.metric, power)
            feature_names = tuple(space.column_names or range(rows.shape[1]))
        return Explanation(
            query=np.repeat(np.arange(len(counts)) if query_labels is None else query_labels, counts),
            rank=np.arange(1, len(indices) + 1) - np.repeat(counts.cumsum() - counts, counts),
            row=indices if training.row_labels is None else training.row_labels[indices],
            distance=distances,
            target=training.targets.describe_rows(indices),
            share=shares,
            feature_shares=feature_shares,
            feature_names=feature_names,
        )
