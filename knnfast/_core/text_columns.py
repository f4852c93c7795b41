"""Recognizes numbers and dates that are stored as text, so that a message can name the conversion."""

import contextlib
import datetime
import re
from typing import Literal, NamedTuple

from knnfast._core.arrays import Array

# Common spellings of a missing value, in lower case.
_MISSING_MARKERS = frozenset({"", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "nat", "none", "null"})
_INTEGER = re.compile(r"[+-]?[0-9]{1,40}")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


class TextConversion(NamedTuple):
    """The contents of a text column."""

    kind: Literal["numbers", "dates"]
    missing_markers: tuple[str, ...]  # the values that stand for a missing value, such as "?"

    def describe(self) -> str:
        """Return advice that names the conversion."""
        markers = " or ".join(map(repr, self.missing_markers))
        marker_note = markers and f", with {markers} for a missing value"
        return (
            f"The column contains {self.kind} stored as text{marker_note}. "
            f"Convert it with {describe_conversion_calls(self.kind)}."
        )


def describe_conversion_calls(kind: Literal["numbers", "dates"]) -> str:
    pandas_call, polars_call = (
        ('pd.to_numeric(column, errors="coerce")', "column.cast(pl.Float64, strict=False)")
        if kind == "numbers"
        else (
            'pd.to_datetime(column, format="ISO8601", errors="coerce")',
            "column.str.to_datetime(strict=False)",
        )
    )
    return f"{pandas_call}, or in Polars with {polars_call}"


def to_text(value: object) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def is_zero_padded(text: str) -> bool:
    """Return True for digits with a leading zero, which are an identifier such as a postal code."""
    return len(text) > 1 and text.startswith("0") and text.isdigit()


def parse_number(text: str) -> int | float | None:
    """Return the value of a decimal literal, or None for any other text."""
    text = text.strip()
    return int(text) if _INTEGER.fullmatch(text) else float(text) if _NUMBER.fullmatch(text) else None


def parse_date(text: str) -> datetime.datetime | None:
    """Return the value of an ISO 8601 date or timestamp, or None for any other text."""
    if _ISO_DATE.match(text := text.strip()):
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(text)
    return None


def find_text_conversion(values: Array) -> TextConversion | None:
    """Return the conversion of a column whose strings are all numbers, or all ISO dates, or missing markers.

    Return None if the column has no strings, or has other text.
    """
    if values.dtype.kind not in "OUST":
        return None
    kinds: set[Literal["numbers", "dates"]] = set()
    markers = []
    items = values.tolist()
    for text in map(to_text, dict.fromkeys(item for item in items if isinstance(item, str | bytes))):
        if text.strip().lower() in _MISSING_MARKERS:
            markers.append(text)
        elif parse_number(text) is not None and not is_zero_padded(text):
            kinds.add("numbers")
        elif parse_date(text):
            kinds.add("dates")
        else:
            return None
    if markers and any(isinstance(item, int | float) and item == item for item in items):
        kinds.add("numbers")
    return TextConversion(kinds.pop(), tuple(markers)) if len(kinds) == 1 else None


def describe_text_conversion(values: Array) -> str | None:
    """Return the advice for a column that stores numbers or ISO dates as text, or None for any other."""
    conversion = find_text_conversion(values)
    return conversion.describe() if conversion else None
