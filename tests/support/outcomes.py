"""Compares calls that may raise the error about a distance outside the float64 range."""

from numpy.testing import assert_array_equal


def call_or_none(function, *args):
    """Return the result, or None if the call raises the error about the float64 range."""
    try:
        return function(*args)
    except ValueError as error:
        if "cannot be represented in float64" not in str(error):
            raise
        return None


def assert_same_outcome(actual, expected):
    assert (actual is None) == (expected is None)
    for actual_array, expected_array in zip(actual or (), expected or (), strict=True):
        assert_array_equal(actual_array, expected_array, strict=True)
