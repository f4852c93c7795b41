"""Imputation from the nearest rows."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Self

import numpy as np
from narwhals.typing import IntoDataFrame
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin
from sklearn.impute import MissingIndicator
from sklearn.utils import Tags, check_consistent_length

from knnfast._backends.external_metric import ExternalMetric
from knnfast._backends.factory import create_backend
from knnfast._core.arrays import Array, BoolArray, FloatArray, IndexArray, TableLike
from knnfast._core.column_input import is_missing
from knnfast._core.dataframes import get_column_names
from knnfast._core.denormals import preserve_denormals
from knnfast._core.exceptions import ParameterError, label_error_columns
from knnfast._core.search import SearchBackend
from knnfast._core.serialization import State
from knnfast._core.sparse_input import to_dense
from knnfast._core.validation import check_integers_representable, reject_elements, to_matrix
from knnfast._core.voting import Weights
from knnfast._preprocessing.column_output import convert_table
from knnfast._preprocessing.encoding import CategoricalFeatures, ColumnEncoder, ColumnKind, to_column_mask
from knnfast._preprocessing.feature_space import DistanceOptions, FeatureSpace, FeatureWeights
from knnfast._preprocessing.missing_values import (
    find_numeric_text_columns,
    mask_missing,
    parse_numeric_text,
    write_imputed,
)
from knnfast._preprocessing.scaling import ScaleOption
from knnfast._preprocessing.tables import count_columns, to_dense_table
from knnfast._preprocessing.targets import ArrayOutput, TargetLike
from knnfast.estimators._donors import DonorImputer
from knnfast.estimators._parameters import is_valid_k, resolve_k
from knnfast.estimators._sklearn_internals import get_output_library
from knnfast.estimators._state import AtomicTransformerMixin, FittedState, StatefulEstimator


@dataclasses.dataclass(frozen=True, eq=False)
class _ImputerState(FittedState):
    space: FeatureSpace
    index: SearchBackend
    is_observed: BoolArray  # shape (columns, rows)
    has_donors: BoolArray  # for each column
    indicator: MissingIndicator | None

    @classmethod
    def create(
        cls, space: FeatureSpace, rows: Array, indicator: MissingIndicator | None, n_jobs: int | None
    ) -> Self:
        index, is_observed = (
            create_backend(rows, space.metric, "auto", n_jobs),
            np.ascontiguousarray(~np.isnan(rows.T)),
        )
        return cls(space, index, is_observed, is_observed.any(axis=1), indicator)

    def to_dict(self) -> State:
        return {"space": self.space.to_dict(), "rows": self.index.rows, "indicator": self.indicator}

    @classmethod
    def from_dict(cls, state: State) -> Self:
        return cls.create(FeatureSpace.from_dict(state["space"]), state["rows"], state["indicator"], None)


class KNNImputer(AtomicTransformerMixin, StatefulEstimator[_ImputerState]):
    """Transformer that imputes missing values from the nearest training rows.

    Each missing value is imputed from its donors: the k nearest training rows that have a value in that
    column, or all such rows if there are fewer than k. If a row has no observed column in common with any
    donor, the column's mean, median or mode is used.

    Parameters
    ----------
    missing_values : int, float, str, np.nan or None, default=np.nan
        The marker of a missing value. If it is a string, such as "?", numbers stored as text are converted.
    n_neighbors : int or "sqrt", default=5
        The number of donors, k. "sqrt" is round(√n) for n training rows.
    weights : str or callable, default="uniform"
        The weight of a neighbour at distance d: "uniform", "distance" (1/d), "distance_squared" (1/d²), a
        kernel ("gaussian", "softmax", "triangular" or "epanechnikov"), or a function that maps the distances
        to non-negative weights of the same shape.
    metric : {"nan_euclidean", "gower"} or callable, default="nan_euclidean"
        The distance. "gower" also accepts dates, and categories, strings and booleans, which are imputed with
        the mode of the donors. A callable has the signature ``(row, other_row, *, missing_values)``.
    copy : bool, default=True
        Accepted for compatibility with scikit-learn, and ignored. `X` is never modified.
    add_indicator : bool, default=False
        Whether to append a missing-value indicator for each column that had missing values in `fit`.
    keep_empty_features : bool, default=False
        Whether a column that had no observed value in `fit` is filled with 0 instead of being dropped.
    aggregate : {"mean", "median"}, default="mean"
        The weighted statistic of the donors' numbers and dates.
    bandwidth : float, default=None
        The kernel bandwidth, > 0, if `weights` is a kernel. None is the distance to neighbour k + 1.
    scale : {"standard", "minmax", "robust"} or dict, default=None
        The column scaling to learn in `fit`. A dict maps column names or indices to these methods. It affects
        only the distances: the output is in the units of `X`.
    feature_weights : array-like of shape (n_features,), dict or str, default=None
        A factor for each column's term in the distance, after scaling. A dict maps column names or indices to
        weights. "nca", "relief" and "mutual_info" learn the weights from `y`.
    categorical_features : array-like of str, int or bool, default=None
        The names, indices or mask of the columns to treat as unordered categories. It requires the metric
        "gower".
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    progress : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    indicator_ : sklearn.impute.MissingIndicator or None
        The fitted indicator, or None if `add_indicator` is False.
    n_neighbors_ : int
        The number of donors in use.
    feature_weights_ : ndarray of shape (n_features,) or None
        The feature weights in use, or None if the columns are not weighted.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from knnfast import KNNImputer
    >>> KNNImputer(n_neighbors=2).fit_transform([[1, 2], [2, np.nan], [3, 6], [9, 9]])
    array([[1., 2.],
           [2., 4.],
           [3., 6.],
           [9., 9.]])
    """

    _state_type = _ImputerState

    feature_weights_: FloatArray | None
    indicator_: MissingIndicator | None

    def __init__(
        self,
        *,
        missing_values: object = np.nan,
        n_neighbors: int | str = 5,
        weights: Weights = "uniform",
        metric: str | Callable[..., float] = "nan_euclidean",
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        aggregate: str = "mean",
        bandwidth: float | None = None,
        scale: ScaleOption = None,
        feature_weights: FeatureWeights = None,
        categorical_features: CategoricalFeatures = None,
        n_jobs: int | None = None,
        progress: bool = False,
    ) -> None:
        self.missing_values = missing_values
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.metric = metric
        self.copy = copy
        self.add_indicator = add_indicator
        self.keep_empty_features = keep_empty_features
        self.aggregate = aggregate
        self.bandwidth = bandwidth
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.n_jobs = n_jobs
        self.progress = progress

    @property
    def n_neighbors_(self) -> int:
        """The number of donors in use, which differs from `n_neighbors` only if that is "sqrt"."""
        return resolve_k(self.n_neighbors, len(self._get_state().index))

    @preserve_denormals
    def fit(self, X: TableLike, y: TargetLike | None = None) -> Self:
        """Store and index the rows of `X` as donors.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The training rows, which may have missing values.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            The targets. They are used only if `feature_weights` names a method that learns the weights.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self._check_parameters()
        table = to_dense_table(X)
        input_attributes = self._describe_input(table)
        space, rows = self._create_feature_space(self._mask_missing(self._parse_text(table, None)))
        if (targets := space.encode_weight_targets(y)) is not None:
            check_consistent_length(rows, y)
        with label_error_columns(space.column_names):
            space = space.fit(rows, targets, n_jobs=self.n_jobs)
            state = _ImputerState.create(space, rows, None, self.n_jobs)
        if self.add_indicator:
            indicator = MissingIndicator(error_on_new=False).set_output(transform="default").fit(rows)
            state = dataclasses.replace(state, indicator=indicator)
        weights = None if space.metric.weights is None else space.metric.weights.copy()
        self._set_state(
            state, input_attributes | {"feature_weights_": weights, "indicator_": state.indicator}
        )
        return self

    @preserve_denormals
    def transform(self, X: TableLike) -> ArrayOutput:
        """Return a copy of `X` in which the missing values are imputed.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_features)
            The rows to impute.

        Returns
        -------
        X_imputed : ndarray or data frame of shape (n_rows, n_features_out)
            The imputed columns, followed by any indicators. A data frame with non-numeric columns remains a
            data frame. Each column keeps its dtype, unless an imputed value needs a wider one.

        Raises
        ------
        ValueError
            If `X` contains infinity.
        """
        return self._get_snapshot()._impute_table(X)

    def _impute_table(self, X: TableLike) -> ArrayOutput:
        state, table = self._get_state(), to_dense_table(self._expand_empty_vectors(X))
        self._check_input(table)
        table, encoder = self._parse_text(table, state.space), state.space.encoder
        rows = to_dense(state.space.encode(self._mask_missing(table)))
        with label_error_columns(state.space.column_names):
            check_integers_representable(rows, "X")
            rows = rows if rows.dtype.kind == "f" else rows.astype(np.float64)
            reject_elements(np.isinf(rows), rows, "X", "Write missing values as NaN, not infinity.")
        is_missing_value, output_columns = np.isnan(rows), self._get_output_columns(state)
        progress_title = type(self).__name__ if self.progress else None
        imputed = self._create_imputer(state).impute(
            rows, is_missing_value & state.has_donors, progress_title
        )
        imputed[:, ~state.has_donors] = 0
        indicators = is_missing_value[:, state.indicator.features_ if state.indicator else slice(0)]
        if encoder and any(column.kind not in (ColumnKind.NUMBER, None) for column in encoder.columns):
            names = self._get_output_names(state, table)
            fitted = zip(encoder.columns, state.has_donors, strict=True)
            encoders = [column if has_donors else ColumnEncoder() for column, has_donors in fitted]
            is_imputed = is_missing_value | ~state.has_donors
            output = write_imputed(table, encoders, imputed, is_imputed, output_columns, names, indicators)
            return convert_table(output, get_output_library(self))
        imputed = imputed if len(output_columns) == imputed.shape[1] else imputed[:, output_columns]
        return np.hstack([imputed, indicators]) if state.indicator else imputed

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the names of the columns that `transform` returns.

        Parameters
        ----------
        input_features : array-like of str of shape (n_features,), default=None
            The input column names, which must equal `feature_names_in_` if that is defined. None uses
            `feature_names_in_`, or else "x0", "x1" and so on.

        Returns
        -------
        names : ndarray of shape (n_features_out,), dtype=object
            The names of the imputed columns, followed by "missingindicator_<name>" for each indicator.
        """
        state, names = self._get_state(), OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        indicator_names = state.indicator.get_feature_names_out(names) if state.indicator else []
        return np.array([*names[self._get_output_columns(state)], *indicator_names], dtype=object)

    def _check_parameters(self) -> None:
        if not is_valid_k(self.n_neighbors):
            raise ParameterError(f'n_neighbors must be "sqrt" or an integer >= 1; got {self.n_neighbors!r}.')
        super()._check_parameters()

    def _create_feature_space(self, table: Array | IntoDataFrame) -> tuple[FeatureSpace, Array]:
        is_function = callable(self.metric)
        if not is_function and self.metric not in ("nan_euclidean", "gower"):
            raise ParameterError(f'metric must be "nan_euclidean", "gower" or callable, not {self.metric!r}.')
        if is_function and self.feature_weights is not None:
            raise ParameterError(
                "A metric function does not support feature_weights: pass feature_weights=None."
            )
        options = DistanceOptions(
            "nan_euclidean" if is_function else self.metric,
            scale=self.scale,
            feature_weights=self.feature_weights,
            categorical_features=self.categorical_features,
        )
        space, rows = FeatureSpace.create(table, options)
        if is_function:  # under this name, the backend accepts NaN
            metric = ExternalMetric("nan_euclidean", function=self.metric, params={"missing_values": np.nan})
            space = dataclasses.replace(space, metric=metric)
        return space, to_dense(rows)

    def _create_imputer(self, state: _ImputerState) -> DonorImputer:
        """Use the current parameters, which as in scikit-learn may have been set after `fit`."""
        self._check_parameters()
        encoder = state.space.encoder
        kinds = [column.kind for column in encoder.columns] if encoder else [None] * len(state.has_donors)
        is_categorical = np.array([kind == ColumnKind.CATEGORY for kind in kinds])
        k = resolve_k(self.n_neighbors, len(state.index))
        return DonorImputer(
            state.index,
            state.is_observed,
            is_categorical,
            k,
            self.weights,
            self.bandwidth,
            self.aggregate,
            self.n_jobs,
        )

    def _get_output_columns(self, state: _ImputerState) -> IndexArray:
        return np.flatnonzero(state.has_donors | self.keep_empty_features)

    def _get_output_names(self, state: _ImputerState, table: Array | IntoDataFrame) -> list[Hashable]:
        """Keep the labels of `table`, unless indicators would add strings to labels of another type."""
        names, output_columns = get_column_names(table), self._get_output_columns(state)
        if names is None or (state.indicator and len(state.indicator.features_)):
            return self.get_feature_names_out().tolist()
        return [names[index] for index in output_columns]

    def _parse_text(self, table: Array | IntoDataFrame, space: FeatureSpace | None) -> Array | IntoDataFrame:
        """Convert the numeric columns that a string marker has made text. `space` is None during `fit`."""
        if not isinstance(marker := self.missing_values, str | bytes):
            return table
        names, column_count = get_column_names(table), count_columns(table)
        if space is None:
            is_numeric = find_numeric_text_columns(table, marker, is_mixed=self.metric == "gower")
            is_numeric &= ~to_column_mask(self.categorical_features, names, column_count)
        elif space.encoder:
            is_numeric = np.array([column.kind == ColumnKind.NUMBER for column in space.encoder.columns])
        else:
            is_numeric = np.ones(column_count, bool)
        return parse_numeric_text(table, is_numeric, marker)

    def _mask_missing(self, table: Array | IntoDataFrame) -> Array | IntoDataFrame:
        """Return the table with each `missing_values` marker replaced by NaN or null."""
        if is_missing(self.missing_values):
            return table
        if self.metric != "gower" and not isinstance(self.missing_values, str | bytes):
            rows = to_matrix(table, "X")
            remedy = f"Missing values are marked by missing_values={self.missing_values!r}: use one marker."
            with label_error_columns(get_column_names(table)):
                check_integers_representable(rows, "X")
                reject_elements(np.isnan(rows), rows, "X", remedy)
        return mask_missing(table, self.missing_values, keep_booleans=self.metric == "gower")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = is_missing(self.missing_values)
        tags.input_tags.string = tags.input_tags.categorical = self.metric == "gower"
        if self.metric != "gower":
            tags.transformer_tags.preserves_dtype += ["float32"]
        return tags
