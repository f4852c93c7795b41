"""Encodes a table of numbers, dates, categories and missing values as a float64 matrix.

A missing value becomes NaN, and a date or duration becomes a count of microseconds. A category becomes its
rank by first appearance, so that additional training rows never change the encoding of earlier ones. An
ordered category can instead become its rank in the declared order.
"""

import dataclasses
import datetime
import decimal
import enum
import functools
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from knnfast._core import dataframes
from knnfast._core.array_input import to_microseconds
from knnfast._core.arrays import (
    Array,
    BoolArray,
    ColumnNames,
    FloatArray,
    IndexArray,
    get_element_types,
    is_sparse,
)
from knnfast._core.column_input import ColumnData, is_missing
from knnfast._core.columns import find_column
from knnfast._core.exceptions import InputError, InputTypeError, set_error_column
from knnfast._core.serialization import State
from knnfast._core.text_columns import describe_text_conversion, find_text_conversion
from knnfast._core.validation import (
    STRING_ARRAY_REMEDY,
    check_column_names,
    check_integers_representable,
    to_matrix,
)
from knnfast._preprocessing.categories import CategoryMatcher
from knnfast._preprocessing.labels import factorize
from knnfast._preprocessing.tables import read_columns, to_dense_table
from knnfast._preprocessing.time_zones import check_time_zone, convert_from_utc, convert_to_utc, get_time_zone

# The `categorical_features` parameter: one column or several, by label or index, or a boolean mask.
type CategoricalFeatures = Hashable | Iterable[Hashable]


class ColumnKind(enum.StrEnum):
    NUMBER = "numbers"
    DATE = "dates"
    DURATION = "durations"
    CATEGORY = "categories"


UNSEEN_CATEGORY = -1.0

# The first match applies: a bool is also a number, and so is a `np.timedelta64`.
_KIND_BY_TYPE = (
    ((str, bytes, bool, np.bool_, enum.Enum), ColumnKind.CATEGORY),
    ((datetime.date, np.datetime64), ColumnKind.DATE),
    ((datetime.timedelta, np.timedelta64), ColumnKind.DURATION),
    ((numbers.Real, decimal.Decimal), ColumnKind.NUMBER),
)
_MICROSECOND = np.timedelta64(1, "us")
_MIN_DEDUPLICATED_ROWS = 512
_EPOCH = np.datetime64(0, "us")


@dataclasses.dataclass(frozen=True)
class ColumnEncoder:
    """The encoding of one column. `kind` is None as long as all of its training values are missing."""

    kind: ColumnKind | None = None
    codes: Mapping[Hashable, int] = frozendict()
    is_ranked: bool = False  # the codes are the ranks of ordered categories
    time_zone: datetime.tzinfo | None = None  # of the training dates
    is_calendar_date: bool = False  # the type of the training dates has no time of day
    # False in a model from pickle format 1, which reads every timestamp as UTC and matches only equal values.
    checks_types: bool = True

    def extend(self, column: ColumnData) -> ColumnEncoder:
        """Return an encoder that is also fitted to `column`."""
        kind = self.kind or _infer_kind(column.values)
        if kind == ColumnKind.DATE and self.kind is None and self.checks_types:
            return ColumnEncoder(
                kind, time_zone=get_time_zone(column), is_calendar_date=_is_calendar_date(column.values)
            )
        if kind != ColumnKind.CATEGORY:
            return dataclasses.replace(self, kind=kind)
        categories = list(self.codes)
        if not self.is_ranked:
            items = _get_unique(_to_list(_deduplicate_numbers(column.values)[0]))
            observed = [self._apply_time_zone(item, column) for item in items if not is_missing(item)]
            categories = list(dict.fromkeys([*categories, *observed]))
            if self.checks_types and len(set(map(type, categories))) > 1:
                categories = _drop_equivalents(categories, len(self.codes))
        elif (column.ordered_categories or [])[: len(categories)] == categories:
            categories = column.ordered_categories or []
        return dataclasses.replace(self, kind=kind, codes=_assign_category_codes(categories))

    def encode(self, column: ColumnData) -> Array:
        values = column.values
        if self.kind == ColumnKind.CATEGORY:
            values, value_indices = _deduplicate_numbers(values)
            items = _to_list(values)
            codes = {
                item: np.nan if is_missing(item) else self._find_code(self._apply_time_zone(item, column))
                for item in _get_unique(items)
            }
            return np.fromiter(map(codes.__getitem__, items), np.float64, len(items))[value_indices]
        if self.kind is None or (actual_kind := _infer_kind(values)) is None:
            return np.full(len(values), np.nan)
        if actual_kind != self.kind and not (self.kind == ColumnKind.NUMBER and _is_boolean(values)):
            raise _create_kind_error(values, actual_kind, self.kind)
        if self.kind == ColumnKind.NUMBER:
            matrix = to_matrix(values[:, None], "X")
            check_integers_representable(matrix, "X")
            return matrix[:, 0]
        if self.kind == ColumnKind.DATE and self.checks_types:
            check_time_zone(get_time_zone(column), self.time_zone)
        if values.dtype == object and not get_element_types(values) <= {datetime.date, type(None)}:
            values = np.array([convert_to_utc(value) for value in values], dtype=object)
        if self.kind == ColumnKind.DATE:
            return (values.astype(_EPOCH.dtype) - _EPOCH) / _MICROSECOND
        return (values.astype(_MICROSECOND.dtype) if values.dtype == object else values) / _MICROSECOND

    def decode(self, encoded: FloatArray) -> list[Any]:
        """Invert `encode` for values that are neither missing nor an unseen category."""
        if self.kind == ColumnKind.CATEGORY:
            categories = list(self.codes)
            return [categories[int(code)] for code in encoded]
        if self.kind in (ColumnKind.DATE, ColumnKind.DURATION):
            elapsed = np.rint(encoded).astype(_MICROSECOND.dtype)
            times = (_EPOCH + elapsed if self.kind == ColumnKind.DATE else elapsed).tolist()
            return [convert_from_utc(time, self.time_zone) for time in times] if self.time_zone else times
        return encoded.tolist()

    @functools.cached_property
    def _matcher(self) -> CategoryMatcher:
        return CategoryMatcher(self.codes)

    def _apply_time_zone(self, item: Any, column: ColumnData) -> Hashable:
        return convert_from_utc(item, column.time_zone) if column.time_zone and self.checks_types else item

    def _find_code(self, item: Hashable) -> float:
        if (code := self.codes.get(item)) is not None:
            return code
        if self.checks_types and (category := self._matcher.find(item)) is not None:
            return self.codes[category]
        if self.is_ranked:
            template = (
                "{argument} contains {item} in {location}, which is not among the ordered categories of the "
                "training rows, so it has no rank. Add it to the categories before fit, or list the "
                "column in categorical_features."
            )
            raise InputError(template, "X", item=repr(item))
        return UNSEEN_CATEGORY

    def to_dict(self) -> State:
        return {
            "kind": self.kind and self.kind.value,
            "categories": list(self.codes),
            "is_ranked": self.is_ranked,
            "time_zone": self.time_zone,
            "is_calendar_date": self.is_calendar_date,
            "checks_types": self.checks_types,
        }

    @classmethod
    def from_dict(cls, state: State) -> Self:
        kind, codes = state["kind"] and ColumnKind(state["kind"]), _assign_category_codes(state["categories"])
        return cls(
            kind,
            codes,
            state["is_ranked"],
            state["time_zone"],
            state["is_calendar_date"],
            state["checks_types"],
        )


@dataclasses.dataclass(frozen=True)
class TableEncoder:
    """The immutable encoding of all columns of a table."""

    column_names: ColumnNames
    columns: tuple[ColumnEncoder, ...]

    @classmethod
    def fit(
        cls, X: object, categorical_features: CategoricalFeatures = None, uses_order: bool = False
    ) -> TableEncoder:
        """Fit an encoder. `categorical_features` adds to the columns whose type is categorical.

        With `uses_order`, the metric compares magnitudes, so ordered categories are ranked unless listed.
        """
        table = to_dense_table(X)
        names, columns = dataframes.get_column_names(table), read_columns(table)
        is_listed = to_column_mask(categorical_features, names, len(columns))
        is_string_array = isinstance(table, np.ndarray) and table.dtype.kind in "UST"
        encoders = []
        for name, column, is_nominal in zip(names or range(len(columns)), columns, is_listed, strict=True):
            with set_error_column(name):
                if is_string_array and uses_order and not is_nominal:
                    _reject_converted_text(column.values)
                encoder = ColumnEncoder(
                    ColumnKind.CATEGORY if is_nominal or column.is_categorical else None,
                    is_ranked=uses_order and not is_nominal and bool(column.ordered_categories),
                )
                encoders.append(encoder.extend(column))
        return cls(names, tuple(encoders))

    def extend(self, X: object) -> TableEncoder:
        """Return an encoder that also knows the categories of the additional training rows `X`."""
        return TableEncoder(self.column_names, tuple(self._map_columns(ColumnEncoder.extend, X)))

    def encode(self, X: object) -> FloatArray:
        return np.array(self._map_columns(ColumnEncoder.encode, X), dtype=np.float64).T

    @property
    def is_categorical(self) -> BoolArray:
        """Marks the columns whose codes have no order."""
        return np.array(
            [column.kind == ColumnKind.CATEGORY and not column.is_ranked for column in self.columns]
        )

    def _map_columns[T](self, function: Callable[[ColumnEncoder, ColumnData], T], X: object) -> list[T]:
        check_column_names(self.column_names, X, "X")
        columns = read_columns(X)
        if len(columns) != len(self.columns):
            raise ValueError(
                f"X has {len(columns)} features, but the model is expecting {len(self.columns)} features "
                "as input."
            )
        results = []
        for name, encoder, column in zip(
            self.column_names or range(len(columns)), self.columns, columns, strict=True
        ):
            with set_error_column(name):
                results.append(function(encoder, column))
        return results

    def to_dict(self) -> State:
        return {"column_names": self.column_names, "columns": [column.to_dict() for column in self.columns]}

    @classmethod
    def from_dict(cls, state: State) -> Self:
        return cls(state["column_names"], tuple(map(ColumnEncoder.from_dict, state["columns"])))


def has_non_numeric_columns(X: object) -> bool:
    """Return True if a column contains anything other than numbers, booleans and missing values."""
    if (
        is_sparse(X)
        or (isinstance(X, np.ndarray) and X.dtype.kind in "biuf")
        or dataframes.is_sparse_frame(X)
    ):
        return False
    columns = read_columns(X)
    for name, column in zip(dataframes.get_column_names(X) or range(len(columns)), columns, strict=True):
        with set_error_column(name):
            if column.is_categorical or column.values.dtype.kind in "Mm":
                return True
            if column.values.dtype != bool and _infer_kind(column.values) not in (ColumnKind.NUMBER, None):
                return True
    return False


def to_column_mask(features: Any, names: ColumnNames, column_count: int) -> BoolArray:
    keys = [] if features is None else [features] if np.isscalar(features) else list(features)
    if len(keys) == column_count and all(isinstance(key, bool | np.bool_) for key in keys):
        return np.array(keys)
    mask = np.zeros(column_count, dtype=bool)
    for key in keys:
        mask[find_column(key, names, column_count, "categorical_features")] = True
    return mask


def _infer_kind(values: Array) -> ColumnKind | None:
    """Return the kind of a column's values, or None if all of them are missing."""
    if values.dtype.kind in "OT":
        examples = [_find_example(values, value_type) for value_type in dict.fromkeys(map(type, values))]
    else:
        first = values[:1]
        examples = list(first if (first == first).all() else values[np.flatnonzero(values == values)[:1]])
    example_by_kind = {}
    for example in examples:
        if example is not None:
            kind = next((kind for types, kind in _KIND_BY_TYPE if isinstance(example, types)), None)
            if kind is None:
                raise _create_type_error(example)
            example_by_kind[kind] = example
    if len(example_by_kind) > 1:
        template = "{argument} mixes {kinds} in {location}. {remedy}"
        remedy = "Write missing values as None or NaN, or list the column in categorical_features."
        kinds = " and ".join(f"{kind} ({example!r})" for kind, example in example_by_kind.items())
        raise InputError(template, "X", kinds=kinds, remedy=describe_text_conversion(values) or remedy)
    return next(iter(example_by_kind), None)


def _find_example(values: Array, value_type: type) -> object:
    return next((value for value in values if type(value) is value_type and not is_missing(value)), None)


def _is_calendar_date(values: Array) -> bool:
    return values.dtype == "M8[D]" or (values.dtype == object and datetime.date in get_element_types(values))


def _is_boolean(values: Array) -> bool:
    return values.dtype == bool or all(
        isinstance(item, bool | np.bool_) or is_missing(item) for item in values
    )


def _create_kind_error(values: Array, actual: ColumnKind, expected: ColumnKind) -> InputError:
    template = (
        "{argument} contains {actual} in {location}, but the training rows had {expected} there. {remedy}"
    )
    remedy = describe_text_conversion(values) or (
        "Give the column the same type as in the training rows, or list it in categorical_features."
    )
    return InputError(template, "X", actual=actual.value, expected=expected.value, remedy=remedy)


def _reject_converted_text(values: Array) -> None:
    """Raise for a column of a string array whose numbers or dates NumPy may have converted to text."""
    if conversion := find_text_conversion(values):
        template = (
            "{argument} contains {kind} stored as text in {location}. {remedy} If they are categories, "
            "list the column in categorical_features."
        )
        raise InputError(template, "X", kind=conversion.kind, remedy=STRING_ARRAY_REMEDY)


def _assign_category_codes(categories: Iterable[Hashable]) -> dict[Hashable, int]:
    return {category: code for code, category in enumerate(categories)}


def _drop_equivalents(categories: list[Hashable], fitted_count: int) -> list[Hashable]:
    """Drop each category after the first `fitted_count` that is an earlier one in another type."""
    distinct = categories[:fitted_count]
    matcher = CategoryMatcher(distinct)
    for category in categories[fitted_count:]:
        if not matcher.find_equivalents(category):
            matcher.add(category)
            distinct.append(category)
    return distinct


def _create_type_error(value: object) -> InputTypeError:
    # scikit-learn's estimator checks require the phrase "argument must be a string".
    template = (
        "{argument} contains {value}, of type {type}, in {location}, but each argument must be a string, "
        "a number, a boolean, a date or a category. Convert or drop the column."
    )
    return InputTypeError(template, "X", value=repr(value), type=type(value).__name__)


def _deduplicate_numbers(values: Array) -> tuple[Array, IndexArray | slice]:
    """Return the distinct numbers of a long column in order of first appearance, and indices that restore it.

    Other columns are returned unchanged. Hashing every element as a Python object is ten times slower.
    """
    if values.dtype.kind not in "biuf" or len(values) < _MIN_DEDUPLICATED_ROWS:
        return values, slice(None)
    distinct, ranks = factorize(np.ascontiguousarray(values))
    first_rows = np.full(len(distinct), len(values))
    np.minimum.at(first_rows, ranks, np.arange(len(values)))
    order = first_rows.argsort()
    return values[first_rows[order]], order.argsort()[ranks]


def _get_unique(items: list[Any]) -> dict[Hashable, None]:
    """Return the distinct items in order of first appearance."""
    try:
        return dict.fromkeys(items)
    except TypeError:
        raise _create_type_error(
            next((item for item in items if not isinstance(item, Hashable)), items[0])
        ) from None


def _to_list(values: Array) -> list[Any]:
    return to_microseconds(values).tolist()
