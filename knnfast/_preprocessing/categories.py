"""Matches a category to a training category of another type, such as the integer 4 to the string "4"."""

import datetime
import decimal
import enum
import numbers
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from knnfast._core.exceptions import InputError
from knnfast._core.text_columns import parse_date, parse_number, to_text

_BOOLEAN_BY_TEXT = frozendict(true=True, false=False)
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MIDNIGHT = datetime.time()
# A value of the first type can be an unseen category of a column of the second. Two CSV files give
# such pairs, as with the categories 2 and 4 in one file and "5more" in the other.
_COMPATIBLE_TYPES = frozenset({(str, float), (float, bool), (bool, float)})


def normalize_category(value: Any) -> Hashable:
    """Return the string, number, boolean, datetime or timedelta that `value` represents."""
    if isinstance(value, enum.Enum):
        return normalize_category(value.value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        return _normalize_number(value)
    if isinstance(value, datetime.datetime | datetime.timedelta):
        return value
    if isinstance(value, datetime.date):
        return datetime.datetime.combine(value, _MIDNIGHT)
    text = to_text(value)
    if (number := parse_number(text)) is not None:
        return _normalize_number(number)
    return _BOOLEAN_BY_TEXT.get(text.lower(), parse_date(text) or text)


def _normalize_number(value: Any) -> int | float:
    if abs(value) >= _MAX_FLOAT32:
        return value
    if value == int(value):
        return int(value)
    number = float(value)
    narrowed = np.float32(number)  # 0.1 in a float32 column is the category 0.1
    return float(str(narrowed)) if float(narrowed) == number else number


def get_category_type(value: object) -> object:
    """Classify a normalized category. A timestamp with a time zone has the type `tzinfo`."""
    if isinstance(value, datetime.datetime):
        return datetime.tzinfo if value.tzinfo else datetime.datetime
    return next((base for base in (str, bool, datetime.timedelta) if isinstance(value, base)), float)


def get_calendar_date(value: object) -> datetime.date | None:
    """Return the date of a normalized category that is midnight in its own time zone."""
    return value.date() if isinstance(value, datetime.datetime) and value.time() == _MIDNIGHT else None


def _fold_text(text: str | bytes) -> str:
    return to_text(text).strip().casefold()


class CategoryMatcher:
    """Finds the category that represents the same value as a value that equals no category."""

    def __init__(self, categories: Iterable[Hashable]) -> None:
        self._by_value: dict[Hashable, list[Hashable]] = {}
        self._by_folded_text: dict[str, list[Hashable]] = {}
        self._by_date: dict[datetime.date, list[Hashable]] = {}
        self._example_by_type: dict[object, Hashable] = {}
        for category in categories:
            self.add(category)

    def add(self, category: Hashable) -> None:
        value = normalize_category(category)
        self._by_value.setdefault(value, []).append(category)
        self._example_by_type.setdefault(get_category_type(value), category)
        if isinstance(category, str | bytes):
            self._by_folded_text.setdefault(_fold_text(category), []).append(category)
        if date := get_calendar_date(value):
            self._by_date.setdefault(date, []).append(category)

    def find_equivalents(self, item: Hashable) -> list[Hashable]:
        """Return the categories that differ from `item` only in their type."""
        value = normalize_category(item)
        matches = self._by_value.get(value, [])
        if isinstance(item, str | bytes):  # "1" and "01" are different strings
            text = to_text(item)
            matches = [
                match for match in matches if not isinstance(match, str | bytes) or to_text(match) == text
            ]
        if not matches and (date := get_calendar_date(value)):
            # A date has no time zone, so it matches midnight in any.
            value_type, candidates = get_category_type(value), self._by_date.get(date, [])
            return [
                match for match in candidates if get_category_type(normalize_category(match)) != value_type
            ]
        return matches

    def find(self, item: Hashable) -> Hashable | None:
        """Return the category of a query's `item`, or None if it is unseen. Raise if that is uncertain."""
        matches = self.find_equivalents(item)
        if not matches and isinstance(item, str | bytes):
            matches = self._by_folded_text.get(_fold_text(item), [])
        if len(matches) > 1:
            template = (
                "{argument} contains {item} in {location}, which could be any of the training categories "
                "{matches}. Give the column the same type and letter case as in the training rows."
            )
            raise InputError(template, "X", item=repr(item), matches=repr(matches[:5]))
        if not matches:
            self.check_type(item)
        return matches[0] if matches else None

    def check_type(self, item: Hashable) -> None:
        """Raise if no value of the type of `item` can match a category."""
        value = normalize_category(item)
        item_type, known_types = get_category_type(value), self._example_by_type
        if not known_types or item_type in known_types:
            return
        if any((item_type, known_type) in _COMPATIBLE_TYPES for known_type in known_types):
            return
        if isinstance(item, str | bytes) and (self._by_folded_text or str in known_types):
            return
        if self._by_date and get_calendar_date(value):
            return
        template = (
            "{argument} contains {item} in {location}, but the training rows had categories of another type "
            "there, such as {example}. Give the column the same type as in the training rows."
        )
        raise InputError(template, "X", item=repr(item), example=repr(next(iter(known_types.values()))))
