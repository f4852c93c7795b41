"""Reads and compares the time zones of date columns. A timestamp without one denotes no fixed instant."""

import datetime
import zoneinfo
from typing import Any

import numpy as np

from knnfast._core.arrays import get_element_types
from knnfast._core.column_input import ColumnData, is_missing
from knnfast._core.exceptions import InputError

_DATE_TYPES = (datetime.date, np.datetime64)
_REMEDY = "Set the missing time zone with dt.tz_localize, or in Polars with dt.replace_time_zone."


def get_time_zone(column: ColumnData) -> datetime.tzinfo | None:
    """Return the time zone of a column's first date. Raise if only some of its dates have one."""
    if column.values.dtype != object:
        return column.time_zone and _to_tzinfo(column.time_zone)
    if not any(issubclass(item_type, datetime.datetime) for item_type in get_element_types(column.values)):
        return None
    # NaT is an instance of `datetime`, but is unequal to itself.
    dates = (value for value in column.values if isinstance(value, _DATE_TYPES) and value == value)
    zones = [getattr(value, "tzinfo", None) for value in dates]
    if any(zones) and not all(zones):
        template = "{argument} mixes dates with and without a time zone in {location}. {remedy}"
        raise InputError(template, "X", remedy=_REMEDY)
    return next(iter(zones), None)


def check_time_zone(actual: datetime.tzinfo | None, expected: datetime.tzinfo | None) -> None:
    """Raise if exactly one of the query and the training rows has a time zone."""
    if (actual is None) != (expected is None):
        template = (
            "{argument} has dates with {actual} in {location}, but the training rows had {expected}. {remedy}"
        )
        described = [
            "no time zone" if zone is None else f"the time zone {zone}" for zone in (actual, expected)
        ]
        raise InputError(template, "X", actual=described[0], expected=described[1], remedy=_REMEDY)


def convert_to_utc(value: object) -> Any:
    """Return a value that NumPy can convert: None if it is missing, and naive UTC if it has a time zone."""
    if is_missing(value):
        return None
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.astimezone(datetime.UTC).replace(tzinfo=None)
    return value


def convert_from_utc(value: datetime.datetime, time_zone: Any) -> datetime.datetime:
    """Return the timestamp in `time_zone` of a naive UTC timestamp."""
    return value.replace(tzinfo=datetime.UTC).astimezone(_to_tzinfo(time_zone))


def _to_tzinfo(time_zone: Any) -> Any:
    """Arrow and Polars identify a time zone by its IANA name, or by an offset such as "+09:00"."""
    if not isinstance(time_zone, str):
        return time_zone
    if time_zone.startswith(("+", "-")):
        return datetime.time.fromisoformat(f"00:00{time_zone}").tzinfo
    return zoneinfo.ZoneInfo(time_zone)
