"""The base class of the neighbour estimators: it fits the training set and validates queries."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.neighbors import BallTree, KDTree
from sklearn.utils import Tags, assert_all_finite

from knnfast._backends.external_metric import MetricOption
from knnfast._core.arrays import Array, FloatArray, Rows, TableLike, to_read_only
from knnfast._core.dataframes import get_column_names, get_row_labels, is_dataframe, normalize_frame
from knnfast._core.exceptions import label_error_columns
from knnfast._core.metrics import get_metric_traits
from knnfast._core.search import SearchRequest
from knnfast._core.table_batches import Table, count_rows
from knnfast._core.validation import to_matrix
from knnfast._preprocessing.encoding import CategoricalFeatures
from knnfast._preprocessing.feature_space import DistanceOptions, FeatureSpace, FeatureWeights, to_table
from knnfast._preprocessing.metric_options import supports_sparse_rows
from knnfast._preprocessing.scaling import ScaleOption
from knnfast._preprocessing.tables import count_columns
from knnfast._preprocessing.targets import ClassList, ClassTargets, RegressionTargets, TargetLike, Targets
from knnfast.estimators._batches import MAX_UNBATCHED_QUERIES
from knnfast.estimators._queries import QueryTable
from knnfast.estimators._sklearn_internals import FittedDataMixin
from knnfast.estimators._state import Attributes, StatefulEstimator
from knnfast.estimators._training_set import IndexOptions, NeighborsState, TrainingSet, create_sample_weights
from knnfast.estimators.trees import BinaryTree

_TREE_TYPES = (KDTree, BallTree, BinaryTree)
_TREE_CHECK_ROWS = 16


class NeighborsEstimator[StateT: NeighborsState[Any]](FittedDataMixin, StatefulEstimator[StateT]):
    """A subclass defines its targets in `_encode_targets`, and fits anything further in `_create_state`."""

    _state_type: type[Any] = NeighborsState

    algorithm: str
    metric: MetricOption
    p: float | None
    metric_params: Mapping[str, Any] | None
    scale: ScaleOption
    feature_weights: FeatureWeights
    categorical_features: CategoricalFeatures
    n_jobs: int | None
    progress: bool

    feature_names_in_: Array
    n_samples_fit_: int
    effective_metric_: MetricOption
    effective_metric_params_: dict[str, Any]
    feature_weights_: FloatArray | None

    # scikit-learn's neighbour estimators all have both attributes.
    radius: float | None = None
    n_neighbors: int | str | None = None

    def _get_raw_training_set(self) -> TrainingSet[Any]:
        training = self._get_state().training
        options = [
            name for name in ("scale", "feature_weights") if getattr(training.options, name) is not None
        ]
        if training.space.encoder is not None:
            options.append(f"the column encoding of metric={training.options.metric!r}")
        if options:
            raise AttributeError(
                f"This {type(self).__name__} does not expose its training data, since scikit-learn would "
                f"ignore {' and '.join(options)}. Use its own methods, or transform X before fit."
            )
        return training

    def _get_raw_rows(self) -> Rows:
        rows = self._get_raw_training_set().rows.get_rows()
        return to_read_only(rows) if isinstance(rows, np.ndarray) else rows

    def _get_raw_targets(self) -> Array:
        targets = self._get_raw_training_set().targets
        if targets is None:
            raise AttributeError(f"This {type(self).__name__} has no targets.")
        if isinstance(targets, RegressionTargets):
            columns: Array = targets.values
        else:
            columns = targets.codes.T if isinstance(targets, ClassTargets) else targets.matrix.toarray()
            columns = columns.astype(np.intp)
        return columns[:, 0] if targets.is_1d else columns

    def _encode_targets(self, y: Any, classes: ClassList | None, space: FeatureSpace) -> Targets | None:
        """An estimator that predicts nothing uses `y` only to fit the feature weights."""
        return space.encode_weight_targets(y)

    def _get_partition_keys(self, targets: Any) -> Array | None:
        """Return the partition of each row, or None if all active rows are in one."""
        return None

    def _create_state(self, training: TrainingSet[Any]) -> tuple[StateT, Attributes]:
        """Return the fitted state, and the public attributes that are specific to the subclass."""
        return self._state_type(training), {}

    def _fit(
        self,
        X: TableLike,
        y: TargetLike | None,
        sample_weight: ArrayLike | None = None,
        classes: ClassList | None = None,
    ) -> Self:
        self._check_parameters()
        options = self._get_distance_options()
        if isinstance(X, NeighborsEstimator):
            space, rows, input_attributes = self._read_fitted_estimator(X._get_snapshot(), y)
        else:
            table = to_table(
                _get_tree_rows(X) if isinstance(X, (*_TREE_TYPES, BaseEstimator)) else X, self.metric
            )
            input_attributes = self._describe_input(table, y)
            space, rows = FeatureSpace.create(table, options)
        targets = self._encode_targets(y, classes, space)
        weights = create_sample_weights(sample_weight, rows.shape[0])
        with label_error_columns(space.column_names):
            training = TrainingSet.create(
                options, space, rows, targets, weights, get_row_labels(X), self._get_index_options()
            )
        if isinstance(X, _TREE_TYPES):
            _check_tree_metric(X, training)
        return self._set_fitted_state(training, input_attributes)

    def _read_fitted_estimator(
        self, source: NeighborsEstimator[Any], y: TargetLike | None
    ) -> tuple[FeatureSpace, Rows, Attributes]:
        """Return the feature space, the encoded rows and the input attributes of another estimator."""
        training = source._get_state().training
        if name := self._find_changed_option(training.options):
            raise ValueError(
                f"X is an estimator fitted with {name}={getattr(training.options, name)!r}, "
                f"but this one has {name}={getattr(self, name)!r}. "
                "Pass the same value, or pass the rows as X."
            )
        rows = training.rows.get_rows()
        names = (
            {"feature_names_in_": source.feature_names_in_} if hasattr(source, "feature_names_in_") else {}
        )
        return training.space, rows, self._describe_input(rows, y) | names

    def _find_changed_option(self, options: DistanceOptions) -> str | None:
        """Return the name of a distance parameter whose current value differs from `options`."""
        return next(
            (name for name, value in options._asdict().items() if not _is_equal(getattr(self, name), value)),
            None,
        )

    def _partial_fit(
        self,
        X: TableLike,
        y: TargetLike | None,
        sample_weight: ArrayLike | None = None,
        classes: ClassList | None = None,
    ) -> Self:
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, sample_weight, classes)
        self._check_parameters()
        training = self._get_state().training
        if name := self._find_changed_option(training.options):
            raise ValueError(
                f"{name} has changed since the first fit, which partial_fit does not support: call fit."
            )
        table = self._validate_table(to_table(X, self.metric), training)
        with label_error_columns(training.space.column_names):
            training = training.append(
                table, y, classes, sample_weight, get_row_labels(X), self._get_index_options()
            )
        return self._set_fitted_state(training, {})

    def _set_fitted_state(self, training: TrainingSet[Any], input_attributes: Attributes) -> Self:
        state, attributes = self._create_state(training)
        self._set_state(state, {**input_attributes, **self._describe_training_set(training), **attributes})
        return self

    def _get_distance_options(self) -> DistanceOptions:
        return DistanceOptions._make(getattr(self, name) for name in DistanceOptions._fields)

    def _get_index_options(self) -> IndexOptions:
        return IndexOptions(self.algorithm, self.n_jobs, self._get_partition_keys, self._get_progress_title())

    def _describe_training_set(self, training: TrainingSet[Any]) -> Attributes:
        """Return scikit-learn's fitted attributes, and `feature_weights_`."""
        metric = training.space.metric
        effective_metric, params = self.metric, dict(self.metric_params or {})
        if self.metric == "minkowski":
            params = {"p": params.get("p", self.p), "w": params.get("w")}
            if params["w"] is None and metric.name != "minkowski":
                effective_metric, params = metric.name, {}
        return {
            "n_samples_fit_": training.rows.row_count,
            "effective_metric_": effective_metric,
            "effective_metric_params_": params,
            "feature_weights_": None if metric.weights is None else metric.weights.copy(),
        }

    def _validate_queries(self, X: TableLike | None, training: TrainingSet[Any]) -> QueryTable:
        return range(training.rows.row_count) if X is None else self._validate_table(X, training)

    def _validate_table(self, X: object, training: TrainingSet[Any]) -> Table:
        # scikit-learn's check takes longer than a one-row search, so it is skipped where it must pass.
        space = training.space
        if type(X) is np.ndarray:
            if space.column_names is None and X.shape[1:] == (self.n_features_in_,):
                return X
        elif space.column_names and get_column_names(X) == space.column_names and is_dataframe(X):
            is_small = space.encoder is None and count_rows(X) <= MAX_UNBATCHED_QUERIES
            return to_matrix(X, "X") if is_small else normalize_frame(X)
        table = to_table(self._expand_empty_vectors(X), training.options.metric)
        if training.options.metric == "precomputed" and count_columns(table) != self.n_features_in_:
            assert_all_finite(table, input_name="X")  # scikit-learn's checks expect this error first
        self._check_input(table)
        return table

    def _get_progress_title(self) -> str | None:
        return type(self).__name__ if self.progress else None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = supports_sparse_rows(self.metric, self.p, self.metric_params)
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = get_metric_traits(self.metric).allows_nan
        tags.input_tags.string = tags.input_tags.categorical = self.metric == "gower"
        tags.target_tags.multi_output = True
        return tags


def check_can_add_rows(estimator: NeighborsEstimator[Any]) -> bool:
    """The `available_if` check of `partial_fit`."""
    if estimator.metric == "precomputed":
        raise AttributeError('metric="precomputed" cannot add rows: call fit with the whole square matrix.')
    return True


def _is_equal(first: object, second: object) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_equal(first[key], second[key]) for key in first)
    return first is second or np.array_equal(first, second)  # type: ignore[arg-type]


def _get_tree_rows(X: Any) -> Array:
    if isinstance(X, BaseEstimator):
        raise TypeError(
            f"X is a {type(X).__name__} from another library. Pass the rows that it was fitted on."
        )
    return np.asarray(X.data)


def _check_tree_metric(tree: Any, training: TrainingSet[Any]) -> None:
    """Raise if the tree measures other distances than the estimator. A tree does not expose its metric."""
    queries, k = np.asarray(tree.data)[:_TREE_CHECK_ROWS], min(training.rows.active_count, _TREE_CHECK_ROWS)
    if training.rows.active_count == training.rows.row_count and not training.space.depends_on_rows:
        actual = training.rows.search(SearchRequest(queries, k), None).distances
        if not np.allclose(actual, tree.query(queries, k)[0], rtol=1e-6, atol=0):
            raise ValueError(
                f"X is a {type(tree).__name__} with another metric than this estimator's. "
                "Pass the tree's metric as metric, or pass np.asarray(X.data) as X."
            )
